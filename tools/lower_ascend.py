"""Lower every Triton kernel to Linalg IR for an Ascend NPU, and list what does not lower.

`make ascend` runs this in an environment where triton-ascend 3.2.0 stands in for Triton. It needs
neither an NPU nor Ascend's toolkit, and so stops before the stage that makes a binary. No public
call stops there, so this uses the stages of triton-ascend's back end directly.

Configurations that add in float64 are known not to lower. Any other failure sets the exit status.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

sys.path.insert(0, str(Path(__file__).parents[1]))

from gradkernels._gpu.program import Extent, TritonLaunch
from gradkernels._gpu.tables import Table
from tests.gpu.catalogue import configurations

TARGET = GPUTarget("npu", "Ascend910B3", 0)

ELEMENT_TYPES = {
    "float64": "fp64",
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
    keywords = launch.keywords(TARGET.backend, lambda place: place)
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


def reason(error: BaseException) -> str:
    """The line of a compiler's complaint that says most."""
    while error.__cause__:
        error = error.__cause__
    text = error.stderr.decode() if isinstance(error, subprocess.CalledProcessError) else str(error)
    lines = text.strip().splitlines() or [repr(error)]
    telling = [line for line in lines if re.search("error|assert|unreachable", line, re.IGNORECASE)]
    return (telling or lines[-1:])[0][-200:]


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--match", default="", help="a regular expression for 'kernel: call'")
    parser.add_argument("--output", type=Path, help="a folder to write the IR to")
    options = parser.parse_args()

    tried, lowered, surprises = Counter[str](), Counter[str](), 0
    for configuration in configurations():
        if not re.search(options.match, configuration.title):
            continue
        tried[configuration.kernel] += 1
        try:
            linalg = lower(configuration.launch)
        except Exception as error:
            if "fp64" in (why := reason(error)):
                print(f"float64  {configuration.title}", flush=True)
            else:
                print(f"FAILED   {configuration.title}\n         {why}", flush=True)
                surprises += 1
            continue
        print(f"lowered  {configuration.title}", flush=True)
        lowered[configuration.kernel] += 1
        if options.output:
            options.output.mkdir(parents=True, exist_ok=True)
            name = f"{configuration.kernel}-{tried[configuration.kernel]}.mlir"
            (options.output / name).write_text(f"// {configuration.name}\n{linalg}")

    print()
    for kernel, count in tried.items():
        print(f"{kernel:28} {lowered[kernel]:3} of {count:3} configurations lowered")
    print(f"{(tried - lowered).total() - surprises} need float64, which this NPU lacks")
    print(f"{surprises} failed for another reason")
    return int(surprises > 0 or not tried)


if __name__ == "__main__":
    sys.exit(main())
