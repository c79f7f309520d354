"""A race is fair only if the peers compute what we do."""

import shutil

import numpy as np
import pytest
import torch

from gradkernels._bench import peers
from gradkernels._bench.cases import Case, arranged
from gradkernels._bench.device import Device, main_result
from gradkernels._bench.layers import GRAD, text
from gradkernels._core.dtypes import DType

CONVOLUTION = (
    "conv3d x=2,4,5,6,7 out_channels=6 kernel=1,2,3 stride=2,1,1 padding=0,1,2 dilation=1,2,1 "
    "groups=2 bias=true"
)
NORMALISATION = "group-norm x=2,6,3,4,5 groups=2"
LAYERS = [
    CONVOLUTION,
    "conv2d x=2,4,6,7 out_channels=6 kernel=2,3 stride=2,1 padding=1,2 groups=2 bias=true",
    "conv1d x=2,4,9 out_channels=6 kernel=3 padding=1 dilation=2 bias=true",
    "avg-pool x=2,3,5,6,7 kernel=3 stride=2,1,2 padding=1 count_include_pad=false",
    "avg-pool x=2,3,6,7 kernel=2,3",
    "bicubic x=2,3,9,7 size=5,12 antialias=true",
    NORMALISATION,
    "group-norm x=2,6,5 groups=3 activate=false",
    "norm x=2,6,5 kind=layer",
    "norm x=2,6,5,4 kind=layer activation=gelu",
    "norm x=2,6,5,4 kind=running activation=prelu",
    "max-pool x=2,3,6,7 kernel=3 stride=2 padding=1",
]
NOT_IN_JAX = ["bicubic x=2,3,9,7 size=5,12 align_corners=true"]


def check(peer, words, layout, directions=None):
    layer, last = text.parse(words.split()), layout == "last"
    for direction in directions or layer.directions:
        case = Case("", "", layer, direction, DType.FLOAT32)
        arrays = case.random()
        expected = Device().expected(case, arrays)
        ways = list(peers.PEERS[peer].ways(case, arranged(arrays, last), last, DType.FLOAT32))
        assert ways
        for way in ways:
            result = np.asarray(main_result(way()))
            result = np.moveaxis(result, -1, 1) if last and peer == "jax" else result
            np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize("words", LAYERS + NOT_IN_JAX)
def test_eager(words, layout):
    check("eager", words, layout)


@pytest.mark.parametrize("words", LAYERS)
def test_jax(words, layout):
    pytest.importorskip("jax")
    check("jax", words, layout)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compile():
    peers.forget_compilations(["compile"])
    check("compile", NORMALISATION, "last", [GRAD])


def test_deterministic_leaves_cudnn_as_it_was():
    check("deterministic", CONVOLUTION, "last", [GRAD])
    assert not torch.backends.cudnn.deterministic


def test_a_function_of_gradkernels_jax_races_jaxs_own(command):
    outcome = command("bench jax-others --layer average")
    assert outcome.status == 0
    assert "jax ms" in outcome.out
