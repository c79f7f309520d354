"""From LLVM IR to a function in this process."""

import ctypes
import time
from typing import Any, NamedTuple

from gradkernels._core import ledger
from gradkernels._core.settings import LOG
from gradkernels._cpu import llvm
from gradkernels._cpu.jit import cache, coff
from gradkernels._cpu.jit.module import Module
from gradkernels._cpu.target import Target

_OPTIONS = {"opt": 2, "reloc": "pic", "codemodel": "small", "jit": True}


class Function(NamedTuple):
    """Compiled code in this process."""

    name: str
    address: int
    code: bytes
    engine: Any
    """LLVM's execution engine, which owns the code's memory."""


loaded: list[Function] = []
"""Every function loaded so far. None is ever freed, since plans hold their addresses."""

_QUIET_SECONDS = 1.0
"""The seconds of compiling after which a process tells the user about it, once."""

_seconds_compiling = 0.0


def _features(target: Target) -> str:
    signed = [f"+{name}" for name in target.features] + [f"-{name}" for name in target.absent]
    return ",".join(sorted(signed))


def _machine(target: Target) -> Any:
    llvm.binding().initialize_native_target()  # Repeating these does nothing.
    llvm.binding().initialize_native_asmprinter()
    kind = llvm.binding().Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, _features(target), **_OPTIONS)


def object_code(source: str, target: Target) -> bytes:
    """Optimise and assemble. Kernels vectorise and unroll themselves, so LLVM does neither."""
    binding, machine = llvm.binding(), _machine(target)
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    # After an error, the garbage collector would free the context before its module, and crash.
    with binding.create_context() as context, binding.parse_assembly(source, context) as parsed:
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        parsed.verify()
        with binding.create_pass_builder(machine, tuning) as passes:
            passes.getModulePassManager().run(parsed, passes)
        return bytes(machine.emit_object(parsed))


def _compile(written: Module, source: str, entry: cache.Entry) -> bytes:
    global _seconds_compiling
    start = time.perf_counter()
    with ledger.preparing("compiling"):
        code = object_code(source, written.target)
    seconds = time.perf_counter() - start
    try:
        entry.write(code)
        outlook = f"They are kept in {cache.folder()}, so only their first use waits."
    except OSError as error:
        outlook = f"Every process will, since {cache.trouble(error)}"
    LOG.debug("compiled %s in %.2f s", written.function, seconds)
    before, _seconds_compiling = _seconds_compiling, _seconds_compiling + seconds
    if before <= _QUIET_SECONDS < _seconds_compiling:
        LOG.warning("gradkernels is compiling kernels for this CPU. %s", outlook)
    return code


def load(written: Module) -> int:
    """The address of a module's function, which is compiled unless the cache has it."""
    return llvm.call(lambda binding: _load(binding, written))


def _load(binding: Any, written: Module) -> int:
    source, target = str(written), written.target
    compiler = f"{binding.llvm_version_info} {target.triple} {target.cpu} {_OPTIONS}"
    entry = cache.Entry(written.function, f"{compiler} {_features(target)}\n{source}")
    code = entry.read() or _compile(written, source, entry)
    # llvmlite's memory manager keeps code and constants together, as the small code model needs.
    empty = binding.parse_assembly("")
    engine = binding.create_mcjit_compiler(empty, _machine(target), use_lmm=True)
    engine.add_object_file(binding.ObjectFileRef.from_data(coff.repaired(code)))
    engine.finalize_object()
    for address, name in written.callees.items():
        ctypes.c_void_p.from_address(engine.get_global_value_address(name)).value = address
    start = int(engine.get_function_address(written.function))
    loaded.append(Function(written.function, start, code, engine))
    return start
