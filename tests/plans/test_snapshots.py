"""The plans that are chosen for the benchmark's layers, on four kinds of processor.

A change here is a change in speed, and often in the last bits of results. Measure it, and then run
`python -m tests.plans.test_snapshots` to write the files again.
"""

import itertools
from pathlib import Path

import pytest

import gradkernels as gk
from gradkernels._bench.suites import SUITES
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from tests.gpu.catalogue import invocation
from tests.support.checks import threads

X86 = {"triple": "x86_64-unknown-linux-gnu"}
AVX2 = frozenset({"avx", "avx2", "fma", "f16c"})
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512bf16", "sse4a"}
PROCESSORS = {
    "avx2": X86 | {"features": AVX2, "lanes": 8, "cache_bytes": 512 << 10},
    "avx512": X86 | {"features": AVX512, "lanes": 16, "cache_bytes": 1 << 20},
    "xeon": X86
    | {"features": AVX512 - {"avx512bf16", "sse4a"}, "lanes": 16, "cache_bytes": 1280 << 10},
    "neon": {
        "triple": "aarch64-unknown-linux-gnu",
        "features": frozenset({"neon"}),
        "lanes": 4,
        "cache_bytes": 1 << 20,
    },
}


def plans(processor):
    entries = [entry for suite in SUITES.values() if suite.by_default for entry in suite.entries]
    with target.use(**PROCESSORS[processor]), threads(2):
        for name, layer, _ in entries:
            for direction, last in itertools.product(layer.directions, (False, True)):
                # bfloat16 may use dot instructions. A filter gradient stands for the others.
                types = [DType.FLOAT32] + [DType.BFLOAT16] * layer.takes_hifloat8(direction)
                for dtype in types:
                    call = invocation(layer, direction, dtype, last)
                    plan = gk.explain(call.func, *call.args, **call.keywords)
                    case = f"{name}, {direction}, {'last' if last else 'first'}, {dtype}"
                    yield f"{layer.operator} {case}: {plan.implementation}, {plan.tiling}"


def snapshot(processor):
    return Path(__file__).with_name(f"{processor}.txt")


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_plans_are_the_pinned_ones(processor, monkeypatch):
    monkeypatch.delenv("GRADKERNELS_WINOGRAD", raising=False)
    assert list(plans(processor)) == snapshot(processor).read_text("utf-8").splitlines()


if __name__ == "__main__":
    for each in PROCESSORS:
        snapshot(each).write_text("".join(f"{line}\n" for line in plans(each)), "utf-8")
