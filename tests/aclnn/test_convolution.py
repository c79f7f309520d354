"""ConvolutionBackward against ATen's in float64."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch

from gradkernels import aclnn, hifloat8
from tests.support.checks import assert_accurate, refuses
from tests.support.data import BFLOAT16, FLOAT16, FLOAT32, make, widened

ALL = (True, True, True)


class Layer(NamedTuple):
    input: tuple
    weight: tuple
    stride: tuple = (1,)
    padding: tuple = (0,)
    dilation: tuple = (1,)
    transposed: bool = False
    output_padding: tuple = (0,)
    groups: int = 1

    def arrays(self, dtype=FLOAT32):
        x, w = (torch.empty(shape, dtype=torch.float64, device="cpu") for shape in self[:2])
        shape = tuple(torch.convolution(x, w, None, *self[2:]).shape)
        shapes = {"dy": shape, "x": self.input, "w": self.weight}
        return [make(name, shape, dtype, {}) for name, shape in shapes.items()]

    def expected(self, dy, x, w):
        tensors = [torch.from_numpy(widened(array)) for array in (dy, x, w)]
        return torch.ops.aten.convolution_backward(*tensors, [dy.shape[1]], *self[2:], ALL)

    def arguments(self, arrays, mask, outputs):
        return [*arrays, [arrays[0].shape[1]], *self[2:], mask, 0, *outputs]


LAYERS = {
    "1d": Layer((2, 4, 19), (6, 2, 3), (2,), (1,), (2,), groups=2),
    "2d": Layer((2, 3, 9, 11), (5, 3, 3, 2), (1, 2), (2, 0), (1, 3)),
    "3d": Layer((2, 4, 5, 6, 7), (6, 4, 3, 3, 3), padding=(1,)),
    "1d transposed": Layer((2, 4, 9), (4, 3, 4), (3,), (1,), (1,), True, (2,), 2),
    "2d transposed": Layer((2, 3, 5, 6), (3, 5, 3, 2), (2, 1), (1, 0), (1, 2), True, (1, 0)),
    "3d transposed": Layer(
        (1, 4, 3, 4, 5), (4, 2, 2, 3, 2), (2,), (0, 1, 0), (1,), True, (0, 1, 1)
    ),
    "output padding beyond the stride": Layer(
        (2, 2, 5, 6), (2, 3, 2, 3), (1, 2), (0, 1), (3, 4), True, (2, 3)
    ),
    "beyond Conv3DBackpropFilterV2's limits": Layer((1, 1, 700), (2, 1, 520), (70,), (260,)),
    "empty batch": Layer((0, 2, 5, 5), (3, 2, 3, 3)),
}


def check(guarded, layer, mask=ALL, dtype=FLOAT32, output_type=None):
    dy, x, w = arrays = layer.arrays(dtype)
    shapes = x.shape, w.shape, dy.shape[1:2]
    outputs = [guarded.output(shape, output_type or dtype) for shape in shapes]
    guarded.run("ConvolutionBackward", *layer.arguments(arrays, mask, outputs))
    for output, asked, expected in zip(outputs, mask, layer.expected(*arrays), strict=True):
        if asked:
            assert_accurate(output, expected)
        else:
            assert np.isnan(widened(output)).all()


@pytest.mark.parametrize("layer", LAYERS)
def test_every_rank_transposed_or_not(guarded, layer):
    check(guarded, LAYERS[layer])


@pytest.mark.parametrize("layer", ["2d", "3d transposed"])
def test_every_mask_fills_only_what_it_asks_for(guarded, layer):
    for mask in itertools.product((False, True), repeat=3):
        check(guarded, LAYERS[layer], mask)


@pytest.mark.parametrize(
    ("dtype", "output_type"),
    [(BFLOAT16, BFLOAT16), (FLOAT16, FLOAT32), (FLOAT32, FLOAT16)],
    ids=str,
)
def test_outputs_keep_the_type_they_were_given_in(guarded, dtype, output_type):
    check(guarded, LAYERS["2d"], dtype=dtype, output_type=output_type)


@pytest.mark.parametrize("layer", ["2d", "output padding beyond the stride"])
def test_hifloat8_gives_the_weight_gradient_alone(guarded, layer):
    layer = LAYERS[layer]
    dy, x, w = layer.arrays()
    dy, x = hifloat8.encode(dy), hifloat8.encode(x)
    dw = guarded.output(w.shape, FLOAT32)
    arguments = layer.arguments((dy, x, w), (False, True, False), (None, dw, None))
    guarded.run("ConvolutionBackward", *arguments)
    assert_accurate(dw, layer.expected(hifloat8.decode(dy), hifloat8.decode(x), w)[1])

    db = np.empty(dy.shape[1], FLOAT32)
    arguments = layer.arguments((dy, x, w), (False, True, True), (None, dw, db))
    with refuses("gradOutput", "HiFloat8"):
        aclnn.aclnnConvolutionBackwardGetWorkspaceSize(*arguments)


def plan(layer="2d", **changes):
    layer = LAYERS[layer]
    dy, x, w = arrays = layer.arrays()
    outputs = np.empty_like(x), np.empty_like(w), np.empty(dy.shape[1], FLOAT32)
    function = aclnn.aclnnConvolutionBackwardGetWorkspaceSize
    names = function.__code__.co_varnames
    arguments = dict(zip(names, layer.arguments(arrays, ALL, outputs), strict=False))
    for name, change in changes.items():
        arguments[name] = change(arguments) if callable(change) else change
    return function(**arguments)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("input", {"input": np.ones((2, 3), FLOAT32)}),
        ("input", {"input": None}),
        ("weight", {"weight": np.ones((5, 3, 3), FLOAT32)}),
        ("weight", {"weight": np.ones((5, 2, 3, 2), FLOAT32), "outputMask": [1, 0, 0]}),
        ("weight", {"weight": lambda given: given["weight"].astype(FLOAT16)}),
        ("gradOutput", {"gradOutput": np.ones((2, 5, 3, 3), FLOAT32)}),
        ("gradOutput", {"gradOutput": np.ones((2, 5, 3, 3), FLOAT32), "outputMask": [0, 0, 1]}),
        ("gradOutput", {"layer": "2d transposed", "outputPadding": [0, 0]}),
        ("outputPadding", {"layer": "2d transposed", "outputPadding": [2, 0]}),
        ("stride", {"stride": [1, 1, 1]}),
        ("stride[0]", {"stride": [0, 1]}),
        ("padding[1]", {"padding": [0, -1]}),
        ("groups", {"groups": 2}),
        ("biasSizes", {"biasSizes": [4]}),
        ("outputMask", {"outputMask": [True, True]}),
        ("cubeMathType", {"cubeMathType": 5}),
        ("transposed", {"transposed": "no"}),
        ("gradInput", {"gradInput": None}),
        ("gradInput", {"gradInput": np.empty((2, 3, 9, 12), FLOAT32)}),
        ("gradBias", {"gradBias": np.empty(4, FLOAT32)}),
        ("gradInput", {"gradInput": lambda given: given["input"]}),
        ("gradWeight", {"gradWeight": lambda given: given["weight"]}),
        ("gradBias", {"gradBias": lambda given: given["gradWeight"].ravel()[:5]}),
    ],
)  # fmt: skip
def test_the_first_phase_names_a_bad_argument(name, changes):
    with refuses(name):
        plan(**changes)


@pytest.mark.parametrize("cube_math_type", [0, 1])
def test_ones_give_whole_numbers(guarded, cube_math_type):
    layer = Layer((2, 32, 12, 12, 12), (32, 32, 3, 3, 3), padding=(1,))
    arrays = [np.ones_like(array) for array in layer.arrays()]
    outputs = [guarded.output(shape, FLOAT32) for shape in (*layer[:2], (32,))]
    guarded.run("ConvolutionBackward", *arrays, [32], *layer[2:], ALL, cube_math_type, *outputs)
    assert all(map(np.array_equal, outputs, layer.expected(*arrays)))


def test_cube_math_type_0_is_a_direct_sum(guarded):
    layer = Layer((2, 48, 12, 12, 12), (48, 48, 3, 3, 3), padding=(1,))
    arrays, errors = layer.arrays(), []
    for kind in 0, 1:
        outputs = [guarded.output(shape, FLOAT32) for shape in (*layer[:2], (48,))]
        guarded.run("ConvolutionBackward", *arrays, [48], *layer[2:], ALL, kind, *outputs)
        errors.append(np.linalg.norm(outputs[0] - layer.expected(*arrays)[0].numpy()))
    assert 2 * errors[0] < errors[1]
