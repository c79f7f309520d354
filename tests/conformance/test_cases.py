"""The cases that are drawn, and `gradkernels cases`."""

import json
import math
import shlex

import numpy as np
import pytest

from gradkernels import reference, testing
from gradkernels._conformance import files
from gradkernels._conformance.case import GRADIENTS, operators, widened


def contents(folder):
    return {it.relative_to(folder): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def test_the_same_seed_gives_the_same_files(command, tmp_path):
    lines = {"a": "AvgPool3dGrad --seed 3", "b": "avg_pool3d_grad --seed 3", "c": "AvgPool3dGrad"}
    for name, line in lines.items():
        outcome = command(f"cases {line} --count 4 --output", tmp_path / name)
        assert outcome.status == 0
        assert "4/4" in outcome.out + outcome.err
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")


@pytest.mark.parametrize("operator", operators())
def test_every_operators_cases_come_back_from_their_files(operator, tmp_path):
    for case in testing.cases(operator, 5):
        files.write(case, tmp_path / case.name)
        again = files.read(tmp_path / case.name)
        assert again.attributes == case.attributes
        for name, array in case.inputs.items():
            np.testing.assert_array_equal(widened(again.inputs[name]), widened(array))


def test_the_files_are_what_the_manual_says(command, tmp_path):
    command("cases GroupNormSwishGrad --count 1 --dtypes float16 --output", tmp_path)
    (folder,) = tmp_path.iterdir()
    case = json.loads((folder / "case.json").read_text())
    assert list(case) == ["format_version", "operator", "attributes", "inputs", "outputs"]
    assert list(case["outputs"]) == ["dx", "dgamma", "dbeta"]
    inputs = {
        name: np.fromfile(folder / "input" / f"{name}.bin", it["dtype"]).reshape(it["shape"])
        for name, it in case["inputs"].items()
    }
    wide = {name: it.astype(np.float64) for name, it in inputs.items()}
    results = getattr(reference, case["operator"])(**wide, **case["attributes"])
    for name, result in zip(case["outputs"], results, strict=True):
        stored = np.fromfile(folder / "expected" / f"{name}.bin", "<f8")
        np.testing.assert_array_equal(stored, result.ravel())


def test_48_cases_have_every_kind_in_every_type_and_layout():
    names = {case.name.split("-", 2)[2] for case in testing.cases("Conv3DBackpropFilterV2", 48)}
    assert len(names) == 6 * 4 * 2


@pytest.mark.parametrize("operator", GRADIENTS)
def test_each_large_array_passes_16_bit_offsets_in_a_default_case(operator):
    sizes = [
        {n: math.prod(it.shape) for n, it in case._specs.items()}
        for case in testing.cases(operator)
    ]
    for name in sizes[0].keys() - {"mean", "rstd", "gamma", "beta", "dgamma", "dbeta"}:
        assert sum(it[name] > 65536 for it in sizes) >= 2, name


@pytest.mark.parametrize(("operator", "most"), [(GRADIENTS[0], 63), (GRADIENTS[1], 255)])
def test_the_longest_stride_leads_to_the_input_along_each_axis(operator, most):
    cases = testing.cases(operator, 5, kinds=["edges"])
    found = [(n, it) for case in cases for n, it in enumerate(case._problem.axes)]
    assert {n for n, it in found if it.stride == most} == {0, 1, 2}
    assert all(it.output > 1 and it.input > most for _, it in found if it.stride == most)


def test_a_large_case_can_have_any_wanted_stride():
    case = next(testing.cases("avg_pool2d_grad", kinds=["large"], attributes={"stride": [2, 2]}))
    assert case.expected["dx"].size > 65536


TYPED = [
    "--dtypes fp32,bf16 --shape 2x3x4x5x6 --only ceil_mode=False --only stride=1,1,1",
    "--dtypes fp32, bf16 --shape 2, 3, 4, 5, 6 --only ceil_mode=FALSE --only stride=[1, 1, 1]",
    "--dtypes='f32, bf16' --shape '(2, 3.0, 4, 5, 6)' --only 'ceil_mode = false' "
    "--only='stride=(1.0, 1, 1)'",
]


@pytest.mark.parametrize("typed", TYPED)
def test_options_as_people_type_them(command, tmp_path, typed):
    clean = (
        "--dtypes float32,bfloat16 --shape 2,3,4,5,6 --only ceil_mode=false --only stride=[1,1,1]"
    )
    assert command(f"cases AvgPool3dGrad --count 2 {clean} --output", tmp_path / "a").status == 0
    assert (
        command(
            "cases --count 2", *shlex.split(typed), "--output", tmp_path / "b", "AvgPool3dGrad"
        ).status
        == 0
    )
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_integer_cases_have_whole_answers():
    for case in testing.cases("conv3d_backprop_filter", 4, kinds=["integer"]):
        assert (case.expected["dw"] == case.expected["dw"].round()).all()


def test_one_shape_is_kept_in_both_layouts():
    cases = testing.cases("ResizeBicubicV2Grad", 2, shape=[1, 3, 8, 9])
    assert [case.expected["dx"].shape for case in cases] == [(1, 3, 8, 9), (1, 8, 9, 3)]


def test_attributes_narrow_the_cases(command, tmp_path):
    command("cases ResizeBicubicV2Grad --count 10 --only antialias=false --output", tmp_path)
    assert [files.read(it).attributes["antialias"] for it in tmp_path.iterdir()] == [False] * 10


def test_a_folder_with_files_is_left_alone(command, tmp_path):
    (tmp_path / "mine").write_text("kept")
    outcome = command("cases AvgPool3dGrad --output", tmp_path)
    assert (outcome.status, [it.name for it in tmp_path.iterdir()]) == (2, ["mine"])
    assert "new or empty" in outcome.err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Softmax", "avg_pool3d_grad"),
        ("", "OPERATOR --shrink is required"),
        ("--shrink missing", "one case's folder"),
        ("--shrink missing --dtypes float32", "takes only"),
        ("norm --kinds huge --shape 2,3,4 --only kind=batch", "batch norm has no huge cases"),
        ("AvgPool3dGrad --shape 2,3.5,4,5,6", "must be sizes"),
        ("AvgPool3dGrad --count 0", "count"),
        ("AvgPool3dGrad --only colour=red", "colour was no attribute"),
        ("AvgPool3dGrad --seed -1", "seed"),
        ("AvgPool3dGrad --dtypes hifloat8", "dtypes"),
        ("AvgPool3dGrad --shape 2,3,4", "shape"),
        ("AvgPool3dGrad --shape 99,999,999,999,999", "at most"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing(command, tmp_path, line, words):
    outcome = command(f"cases {line} --output", tmp_path / "new")
    assert outcome.status == 2
    assert words in outcome.err
    assert not (tmp_path / "new").exists()
