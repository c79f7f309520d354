"""Take every configuration of the Triton kernels for an Ascend 910B as far as open tools go.

`make ascend` runs this in an environment where triton-ascend stands in for Triton. It needs neither
an NPU nor Ascend's toolkit. triton-ascend lowers a kernel to Linalg IR; no public call stops there,
so this uses its stages directly. `bishengir-compile` then plans buffers and instructions, up to its
last stage, `hivmc`, which is not published. Any refusal before that sets the exit status.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

sys.path.insert(0, str(Path(__file__).parents[1]))

from gradkernels._gpu.chips import ASCEND_910B
from gradkernels._gpu.launch import Extent, TritonLaunch
from gradkernels._gpu.tables import Table
from tests.gpu.catalogue import configurations

TARGET = GPUTarget("npu", "Ascend910B3", 0)

FLAGS = [f"--enable-{part}-compile=true" for part in ("hfusion", "hivm", "triton-kernel")]
ONLY_THE_LAST_STAGE_IS_MISSING = "External hivmc run fails"
PATIENCE_SECONDS = 120

ELEMENT_TYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "hifloat8": "u8",
    "int32": "i32",
    "int64": "i64",
}


def type_of(argument: Any) -> str:
    """In the notation of Triton's signatures."""
    if isinstance(argument, (Extent, Table)):
        return f"*{ELEMENT_TYPES[argument.dtype.label]}"
    if isinstance(argument, float):
        return "fp32"
    return "i32" if -(2**31) <= argument < 2**31 else "i64"


def lower(launch: TritonLaunch) -> str:
    """The launch's kernel as Linalg IR."""
    keywords = launch.keywords(ASCEND_910B, lambda place: place)
    arguments = {name: keywords.pop(name) for name in launch.kernel.arg_names}
    constants = {
        name: value
        for name, value in arguments.items()
        if name.isupper() or value is None or (name.endswith("_loops") and value == 1)
    }
    signature = {name: type_of(value) for name, value in arguments.items() if name not in constants}

    backend = make_backend(TARGET)
    options, context = backend.parse_options(keywords), ir.context()
    ir.load_dialects(context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options)
    module = ASTSource(launch.kernel, signature, constants).make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    metadata = {"target": TARGET, **vars(options)}
    linalg: str = stages["ttadapter"](stages["ttir"](module, metadata), metadata)
    if left := re.search(r"= tt\.\w+|^\s*tt\.\w+", linalg, re.MULTILINE):
        raise ValueError(f"{left[0].strip('= ')} is left in the result")
    return linalg


def telling_line(text: str) -> str:
    """The line of a compiler's complaint that says most."""
    lines = [line for line in text.strip().splitlines() if "hivmc" not in line] or ["no message"]
    telling = [line for line in lines if re.search("error|assert|unreachable", line, re.IGNORECASE)]
    return (telling or lines[-1:])[0][-200:]


def lowering_refusal(launch: TritonLaunch, name: str, path: Path) -> str:
    """Write the launch's IR. Gives the reason if that fails, else nothing."""
    try:
        path.write_text(f"// {name}\n{lower(launch)}")
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        is_process = isinstance(cause, subprocess.CalledProcessError)
        return telling_line(cause.stderr.decode() if is_process else repr(cause))
    return ""


def compiling_refusal(compiler: Path, path: Path) -> str:
    """Why the open stages refuse the IR, or nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [compiler, path.resolve(), f"--target={TARGET.arch}", *FLAGS, "-o", "kernel"]
        try:
            done = subprocess.run(
                command, cwd=scratch, capture_output=True, text=True, timeout=PATIENCE_SECONDS
            )
        except subprocess.TimeoutExpired:
            return f"no answer in {PATIENCE_SECONDS} s"
    said = done.stdout + done.stderr
    if "overflow" in said:  # It may get further on a second try, with optimisations switched off.
        return "its tiles overflow the buffer"
    return (
        "" if done.returncode == 0 or ONLY_THE_LAST_STAGE_IS_MISSING in said else telling_line(said)
    )


def check(match: str, folder: Path, compiler: Path) -> bool:
    """Print a verdict for each configuration, and say whether there were any, and all passed."""
    chosen = [it for it in configurations("910B") if re.search(match, it.title)]
    tried, passed, verdicts = Counter[str](), Counter[str](), []
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        for configuration in chosen:
            tried[configuration.kernel] += 1
            path = folder / f"{configuration.kernel}-{tried[configuration.kernel]}.mlir"
            refusal = lowering_refusal(configuration.launch, configuration.name, path)
            verdicts.append(refusal or compilers.submit(compiling_refusal, compiler, path))
        for configuration, verdict in zip(chosen, verdicts, strict=True):
            refusal = verdict if isinstance(verdict, str) else verdict.result()
            passed[configuration.kernel] += not refusal
            print("REFUSED " if refusal else "passed  ", configuration.title, flush=True)
            if refusal:
                print("        ", refusal, flush=True)
    print()
    for kernel, count in tried.items():
        print(f"{kernel:28} {passed[kernel]:3} of {count:3} configurations passed")
    return bool(chosen) and passed == tried


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--match", default="", help="a regular expression for 'kernel: call'")
    parser.add_argument("--output", type=Path, help="a folder to write the IR to")
    options = parser.parse_args()
    package = importlib.util.find_spec("ascendnpuir")
    if package is None or package.origin is None:
        parser.error("the package ascendnpu-ir is missing: `make ascend` installs it")
    compiler = Path(package.origin).parent / "bin" / "bishengir-compile"
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.output or Path(scratch)).mkdir(parents=True, exist_ok=True)
        return int(not check(options.match, folder, compiler))


if __name__ == "__main__":
    sys.exit(main())
