"""What the compilers make of the kernels, in the configurations that the benchmark selects."""

import functools
import json
import os
import subprocess
import sys

import pytest

from tests.gpu import catalogue

SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
"""For one program. An A100 has 163 KiB, but sm_86 and sm_89 run the same plans with 99."""

UNALIGNED_ROWS = (
    *("global", "overlap 3/2, grad", "DINOv2 position", "aligned corners", "DeepLab bilinear"),
    *("adaptive 3D", "ViT-B layer", "7x7"),
)
"""With channels first, these have rows of 196, 28, 37, 33, 129, 30, 197 or 49 elements."""

WIDE_LAYERS = ("nnU-Net 64", "nnU-Net 32", "Wan VAE 96", "CogVideoX 128")

configurations = functools.cache(catalogue.configurations)


def compile_for(chip, options, root):
    """In a process of its own, since it replaces Triton's driver."""
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compiling", chip, *options]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    reports = map(json.loads, done.stdout.splitlines())
    return [(configurations(chip)[report["number"]], report) for report in reports]


def main_access(configuration):
    """Of a kernel that streams activations: "load" or "store", and its bytes for each thread."""
    arguments = configuration.launch.arguments
    match configuration.kernel:
        case "normalise" | "differentiate" if arguments["SUM"] or arguments["WRITE"]:
            return "load", arguments["VECTOR"] * arguments["x_ptr"].dtype.size
        case "normalise_positions" | "sum_positions" | "differentiate_positions":
            return "load", arguments["VECTOR"] * arguments["x_ptr"].dtype.size
        case "visit_windows" if arguments["CHANNELS_LAST"]:
            return "load", arguments["VECTOR"] * arguments["source_ptr"].dtype.size
        case "average_whole":
            return "load", arguments["VECTOR"] * arguments["source_ptr"].dtype.size
        case "spread":
            return "store", arguments["VECTOR"] * arguments["result_ptr"].dtype.size
        case "apply_bands" if arguments["blocks_ptr"] or arguments["CHANNELS_LAST"]:
            return "load", arguments["SOURCE_VECTOR"] * arguments["source_ptr"].dtype.size
        case "apply_bands" if arguments["result_ptr"].size > arguments["source_ptr"].size:
            return "store", arguments["RESULT_VECTOR"] * arguments["result_ptr"].dtype.size
    return None


def faults(configuration, report, chip):
    if report["spills"]:
        yield "spills registers"
    if report["shared_bytes"] > SHARED_BYTES[chip]:
        yield "takes too much shared memory"
    if report["atomics"]:
        yield "has atomics"
    if report["float64s"]:
        yield "computes in float64"
    if configuration.kernel == "correlate_on_matrix_units" and not report["matrix_instructions"]:
        yield "has no matrix instructions"
    is_wide = configuration.name.startswith(WIDE_LAYERS) and "matrix" in configuration.kernel
    has_one_product = report["tf32"] or not configuration.name.endswith("float32")
    if chip == "sm_90" and is_wide and has_one_product and not report["is_pipelined"]:
        yield "waits for each matrix product"
    if access := main_access(configuration):
        kind, size = access
        if report[f"{kind}_bytes"] < size:
            yield f"should {kind} {size} bytes at once"


@pytest.mark.parametrize(
    "options",
    [pytest.param(["--sample"], id="sample"), pytest.param([], id="all", marks=pytest.mark.stress)],
)
@pytest.mark.parametrize("chip", SHARED_BYTES)
def test_compiles_to_sound_code(chip, options, pytestconfig):
    compiled = compile_for(chip, options, pytestconfig.rootpath)
    assert {built.kernel for built, _ in compiled} == {it.kernel for it in configurations(chip)}
    found = [
        f"{fault}: {report}" for built, report in compiled for fault in faults(built, report, chip)
    ]
    assert not found, "\n".join(found)


def test_the_catalogue_has_every_kernel(pytestconfig):
    sources = (pytestconfig.rootpath / "src").rglob("*.py")
    count = sum(source.read_text("utf-8").count("\n@kernel\n") for source in sources)
    assert len({configuration.kernel for configuration in configurations()}) == count


def test_plans_ask_for_16_bytes_at_once_wherever_rows_are_aligned():
    narrow = [
        configuration.name
        for configuration in configurations()
        if (access := main_access(configuration)) and access[1] < 16
    ]
    assert [n for n in narrow if not (n.startswith(UNALIGNED_ROWS) and ", first" in n)] == []
