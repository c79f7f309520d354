"""An error about a common slip says how to mend it."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch

import gradkernels as gk
from tests.support.checks import refuses
from tests.support.data import BFLOAT16
from tests.support.examples import SMALL, every_operator
from tests.support.layers import Conv


def first_as(case, convert):
    name = next(iter(case.arrays))
    return name, case.map(convert, [name])


@every_operator
def test_float64_names_the_conversion(operator):
    case = SMALL[operator]()
    name = next(iter(case.arrays))
    with refuses(name, ".astype(np.float32)", "gradkernels.reference"):
        case.map(lambda array: array.astype(np.float64)).run()
    with refuses(name, ".float()"):
        case.map(lambda array: torch.from_numpy(array).double()).run()


@every_operator
def test_uint8_gets_hifloat8_advice_only_where_that_is_taken(operator):
    name, case = first_as(SMALL[operator](), lambda array: np.zeros(array.shape, np.uint8))
    with refuses(name, "uint8") as refusal:
        case.run()
    assert ("hifloat8.from_bits" in str(refusal.value)) == ("backprop_filter" in operator)


@every_operator
def test_bfloat16_from_a_npy_file(operator):
    def saved_and_loaded(array):
        np.save(file := io.BytesIO(), array)
        return np.load(io.BytesIO(file.getvalue()))

    name, case = first_as(SMALL[operator](BFLOAT16), saved_and_loaded)
    with refuses(name, "void16", ".view(ml_dtypes.bfloat16)"):
        case.run()


@pytest.mark.parametrize("direction", [Conv.forward, Conv.input_gradient, Conv.filter_gradient])
def test_channels_first_under_the_convolutions_default_format(direction):
    case = direction(Conv((2, 6, 4, 5, 7), 10))
    del case.arguments["data_format"]
    for attempt in case.run, case.reference:
        with pytest.raises(gk.InvalidArgumentError, match='pass data_format="NCDHW"'):
            attempt()


def test_no_format_is_suggested_where_none_fits():
    case = SMALL["conv3d"]()
    with pytest.raises(gk.InvalidArgumentError) as refusal:
        case.but(filter=case["filter"][:, :5]).run()
    assert "data_format" not in str(refusal.value)


def test_named_padding_points_to_same_pads():
    with refuses("pads", "'SAME'", "same_pads"):
        SMALL["conv3d"]().but(pads="SAME").run()


def test_names_that_need_an_import_of_their_own():
    code = """
import gradkernels
for name in "enable", "torch", "aclnn", "conv4d":
    try:
        getattr(gradkernels, name)
    except AttributeError as error:
        print(str(error).partition(":")[2].strip())
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert said.stdout.splitlines() == [
        "run `import gradkernels.torch`, and use `gradkernels.torch.enable`",
        "run `import gradkernels.torch` first",
        "run `import gradkernels.aclnn` first",
        "",
    ]
