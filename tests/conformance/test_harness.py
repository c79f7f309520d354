"""The example harness in C, the bugs that are planted in it, and huge cases."""

import json
import math
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import gradkernels as gk
from gradkernels import hifloat8, testing
from gradkernels._conformance import files
from gradkernels._conformance.case import GRADIENTS, HugeBatch
from tests.conformance import planted

FILTER, POOL, *_ = GRADIENTS

needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    flags = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"  # And no -lm, as in the manual.
    return planted.compiled(tmp_path_factory.mktemp("harness"), flags=flags)


@needs_c
@pytest.mark.parametrize("operator", GRADIENTS)
def test_the_harness_is_right_in_any_order_of_keys(command, harness, tmp_path, operator):
    command(f"cases {operator} --output", tmp_path)
    for path in sorted(tmp_path.glob("*/case.json"))[::2]:
        case = json.loads(path.read_text())
        path.write_text(json.dumps(case, sort_keys=True, separators=(",", ":")), "utf-8-sig")
    subprocess.run([harness, *tmp_path.iterdir()], check=True)
    outcome = command("check", tmp_path)
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, "30 right")


@needs_c
def test_the_harness_decodes_every_hifloat8(harness, tmp_path):
    (tmp_path / "case.json").write_text("""{"operator": "conv3d_backprop_filter",
        "attributes": {"strides": 1, "dilations": 1, "pads": 0, "groups": 1,
                       "data_format": "NCDHW", "filter_format": "NCDHW"},
        "inputs": {"x": {"shape": [1, 256, 1, 1, 1], "dtype": "hifloat8"},
                   "out_backprop": {"shape": [1, 1, 1, 1, 1], "dtype": "float32"}},
        "outputs": {"dw": {"shape": [1, 256, 1, 1, 1], "dtype": "float32"}}}""")
    for part in "input", "actual":
        (tmp_path / part).mkdir()
    (codes := np.arange(256, dtype=np.uint8)).tofile(tmp_path / "input/x.bin")
    np.float32(1).tofile(tmp_path / "input/out_backprop.bin")
    subprocess.run([harness, tmp_path], check=True)
    decoded = np.fromfile(tmp_path / "actual/dw.bin", np.float32)
    np.testing.assert_array_equal(decoded, hifloat8.decode(hifloat8.from_bits(codes)))


@needs_c
def test_a_harness_that_stops_says_why_and_leaves_no_old_answer(command, harness, tmp_path):
    command(f"cases {POOL} --count 2 --output", tmp_path)
    first, second = sorted(tmp_path.iterdir())
    subprocess.run([harness, first, second], check=True)
    assert subprocess.run([harness, first, second, tmp_path], check=False).returncode == 1
    assert command("check", tmp_path).status == 0  # A folder that it refuses costs no answers.
    (first / "input/grad_output.bin").write_bytes(b"short")
    done = subprocess.run([harness, first, second], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, f"{first}: cannot read all of grad_output\n")
    assert not list(tmp_path.glob("*/actual/*"))


def test_every_bug_can_still_be_planted():
    assert len({planted.kernels_with(bug.edits) for bug in planted.BUGS}) == len(planted.BUGS)


@needs_c
def test_a_planted_bug_is_explained(tmp_path):
    bug = next(it for it in planted.BUGS if it.name == "the sum is reset for each sample")
    assert planted.outcome(bug, planted.report_on(bug, tmp_path)).endswith("named")


@needs_c
@pytest.mark.stress
def test_the_manual_has_the_counts_of_planted_bugs():
    counted = planted.counted()
    manual = (planted.EXAMPLES.parent / "docs/conformance.md").read_text(encoding="utf-8")
    for counts in counted.values():
        assert f"| {' | '.join(map(str, counts))} |" in manual


def in_a_batch_of_seven(operator):
    """A huge case but for its size."""
    case = next(
        testing.cases(
            operator, kinds=["huge"], shape=[1, 4, 5, 6, 7][: 4 if "bicubic" in operator else 5]
        )
    )
    return replace(case, _huge=HugeBatch(7, (0, 4, 6)))


@needs_c
@pytest.mark.parametrize("operator", GRADIENTS)
def test_stored_samples_stand_for_their_whole_batch(command, harness, tmp_path, operator):
    testing.check(getattr(gk, operator), case := in_a_batch_of_seven(operator))
    files.write(case, tmp_path / "case")
    subprocess.run([harness, tmp_path / "case"], check=True)
    assert command("check", tmp_path).status == 0


def test_a_wrong_element_of_a_huge_case_has_its_true_index():
    def spoilt(**given):
        dx = gk.avg_pool3d_grad(**given)
        dx[6, 0, 0, 0, 0] += 1
        return dx

    with pytest.raises(AssertionError, match=r"at \[6, 0, 0, 0, 0\]"):
        testing.check(spoilt, in_a_batch_of_seven(POOL))


@pytest.mark.parametrize("operator", GRADIENTS)
def test_a_huge_case_stores_samples_on_both_sides_of_32_bit_offsets(command, tmp_path, operator):
    command(f"cases {operator} --kinds huge --count 1 --output", tmp_path)
    (path,) = tmp_path.glob("*/case.json")
    case = json.loads(path.read_text())
    for name, array in (case["inputs"] | case["outputs"]).items():
        if len(array["shape"]) > 2 and name != "dw":
            assert array["stored_samples"][-1] * math.prod(array["shape"][1:]) > 2**31
    assert sum(it.stat().st_size for it in tmp_path.rglob("*")) < 20e6
    assert command("check", tmp_path).out.splitlines()[-1] == "1 unanswered"


@pytest.mark.stress
def test_our_filter_gradient_passes_a_huge_case():
    testing.check(gk.conv3d_backprop_filter, next(testing.cases(FILTER, kinds=["huge"])))
