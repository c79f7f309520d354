"""From LLVM IR to a function in this process."""

import ctypes
import functools
from typing import Any

import llvmlite.binding as llvm

from gradkernels._cpu.jit import cache
from gradkernels._cpu.jit.module import Module
from gradkernels._cpu.target import Target

_OPTIONS = {"opt": 2, "reloc": "pic", "codemodel": "small", "jit": True}

_engines: list[Any] = []
"""Own the loaded code, which plans point into for the rest of the process's life."""


@functools.cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def _features(target: Target) -> str:
    """A virtual machine may lack features that its CPU's name implies, so those are turned off."""
    try:
        absent = {name for name, on in llvm.get_host_cpu_features().items() if not on}
    except RuntimeError:
        absent = set()
    signed = [f"+{name}" for name in target.features] + [f"-{name}" for name in absent]
    return ",".join(sorted(signed))


def _machine(target: Target) -> Any:
    _initialise()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        target.cpu, _features(target), **_OPTIONS
    )


def object_code(source: str, target: Target) -> bytes:
    """Optimise and assemble. Kernels vectorise and unroll themselves, so LLVM does neither."""
    machine = _machine(target)
    parsed = llvm.parse_assembly(source, llvm.create_context())
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def load(written: Module) -> int:
    """The address of a module's function, which is compiled unless the cache has it."""
    source, target = str(written), written.target
    compiler = f"{llvm.llvm_version_info} {llvm.get_process_triple()} {target.cpu} {_OPTIONS}"
    entry = cache.Entry(written.function, f"{compiler} {_features(target)}\n{source}")
    code = entry.read()
    if code is None:
        code = object_code(source, target)
        entry.write(code)
    # llvmlite's memory manager keeps code and constants together, as the small code model needs.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append((engine, code))
    for address, name in written.callees.items():
        ctypes.c_void_p.from_address(engine.get_global_value_address(name)).value = address
    return int(engine.get_function_address(written.function))
