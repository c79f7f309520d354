"""What the release of format version 1 stored opens whole. `write_v1.py` wrote the files.

A failure here is a reason to change the library, and never the files.
"""

import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradkernels.torch as gkt
from gradkernels import hifloat8
from tests.support.checks import assert_accurate, assert_all_accurate, assert_equal_values
from tests.support.data import to_numpy
from tests.torch.helpers import run_python

FOLDER = Path(__file__).parent / "v1"

MODELS = {
    "sequential": ["GroupNormSwish"] * 3,
    "autoencoder_block": ["AutoencoderBlock", "GroupNormSwish", "GroupNormSwish"],
    "diffusion_block": ["GroupNormSwish", "EmbeddingActivation", "GroupNormSwish"],
}
"""The library's modules in each pickle."""

GRAPHS = {
    "layers": {
        "_broadcast",
        "avg_pool2d",
        "avg_pool3d",
        "conv3d",
        "conv3d_backprop_input",
        "group_norm_swish",
        "resize_bicubic",
    },
    "gradients": {
        "_channel_sum",
        "avg_pool2d_grad",
        "avg_pool3d_grad",
        "conv3d_backprop_filter",
        "conv3d_backprop_input",
        "group_norm_swish",
        "group_norm_swish_grad",
        "resize_bicubic_grad",
    },
}
"""The library's operators in each graph: between them, all that the release has."""

CODES = np.arange(256, dtype=np.uint8).reshape(16, 16)


def unpickled(file):
    path = FOLDER / file
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


def opened(name):
    if name in GRAPHS:
        return torch.export.load(FOLDER / f"{name}.pt2").module()
    if name == "diffusion_block":
        pytest.importorskip("monai")
    return unpickled(f"{name}.pt")


def expected_of(name):
    return torch.load(FOLDER / f"{name}.expected.pt", weights_only=True)


def assert_computes(model, expected):
    """Forward and backward, against stock PyTorch's results in float64."""
    inputs = [tensor.requires_grad_() for tensor in expected["inputs"]]
    results = model(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    assert {result.dtype for result in results} == {torch.float32}
    assert_all_accurate(results, expected["results"])
    torch.autograd.backward(results, expected["cotangents"])
    for index, (x, wanted) in enumerate(zip(inputs, expected["input_gradients"], strict=True)):
        if x.grad is None:  # Only its shape is read.
            assert wanted is None or not wanted.any()
        else:
            assert_accurate(x.grad, wanted, context=f"input {index}")
    for key, wanted in expected["parameter_gradients"].items():
        assert_accurate(model.get_parameter(key).grad, wanted, context=key)


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_is_still_fused(name):
    kinds = [type(module) for module in opened(name).modules()]
    assert [k.__name__ for k in kinds if k.__module__.startswith("gradkernels")] == MODELS[name]


def test_pickled_norms_keep_their_attributes():
    norms = [m for m in opened("sequential").modules() if isinstance(m, gkt.GroupNormSwish)]
    assert [(n.num_groups, n.num_channels, n.eps, n.affine, n.swish_scale) for n in norms] == [
        (2, 4, 1e-5, True, 1.0),
        (3, 6, 1e-2, True, 1.702),
        (1, 6, 1e-5, False, 1.0),
    ]
    assert "swish_scale=1.702" in repr(norms[1])


def test_a_pickled_embedding_activation_activates_only_embeddings():
    activation = unpickled("embedding_activation.pt")
    features, embedding = expected_of("diffusion_block")["inputs"]
    assert_accurate(activation(embedding), nn.functional.silu(embedding.double()))
    assert_equal_values(activation(features), features)


@pytest.mark.parametrize("name", GRAPHS)
def test_an_exported_graph_names_its_operators(name):
    targets = {str(node.target) for node in opened(name).graph.nodes}
    ours = {target for target in targets if target.startswith("gradkernels.")}
    assert ours == {f"gradkernels.{operator}.default" for operator in GRAPHS[name]}


@pytest.mark.parametrize("name", [*MODELS, *GRAPHS])
def test_the_state_dict_is_whole(name):
    state, expected = opened(name).state_dict(), expected_of(name)["state_dict"]
    torch.testing.assert_close(dict(state), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*MODELS, *GRAPHS])
def test_results_and_gradients(name):
    assert_computes(opened(name), expected_of(name))


def test_a_state_dict_loads_into_a_model_that_is_fused_today():
    model = nn.Sequential(
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.Conv3d(4, 6, 3, padding=1),
        nn.Sequential(gkt.GroupNormSwish(3, 6, 1e-2, swish_scale=1.702)),
        nn.GroupNorm(1, 6, affine=False),
        nn.SiLU(),
    )
    expected = expected_of("sequential")
    gkt.fuse(model).load_state_dict(expected["state_dict"], strict=True)
    assert_computes(model, expected)


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("hifloat8_numpy.pickle", np.ndarray),
        ("hifloat8_torch.pickle", torch.Tensor),
        ("hifloat8_torch.pt", torch.Tensor),
    ],
)
def test_a_pickled_hifloat8_array_keeps_every_code_and_value(file, kind):
    array = unpickled(file)
    assert isinstance(array, hifloat8.Array)
    assert array.shape == CODES.shape
    assert isinstance(hifloat8.to_bits(array), kind)
    np.testing.assert_array_equal(to_numpy(hifloat8.to_bits(array)), CODES, strict=True)
    assert_equal_values(hifloat8.decode(array), np.loadtxt(FOLDER / "hifloat8_values.txt"))


def test_every_hifloat8_value_keeps_its_code():
    encoded = hifloat8.encode(np.loadtxt(FOLDER / "hifloat8_values.txt"))
    np.testing.assert_array_equal(hifloat8.to_bits(encoded), CODES, strict=True)


def test_no_file_holds_a_path_of_the_machine_that_wrote_it():
    for path in filter(Path.is_file, FOLDER.parent.glob("v*/**/*")):
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        found = re.findall(rb"\w+\.py\b|site-packages|/(?:home|tmp|usr|work)/", b"".join(contents))
        assert not found, path.name


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("avg_pool", "avg_pool3d_grad"),
        ("conv3d", "same_pads"),
        ("group_norm_swish", "group_norm_swish"),
        ("resize_bicubic", "resize_bicubic"),
    ],
)
def test_a_pickled_function_opens_in_a_new_process(folder, name):
    stored = f"cgradkernels._ops.{folder}.api\n{name}\n.".encode()
    code = f"import pickle; f = pickle.loads({stored})\n"
    code += f"import gradkernels; print(f is gradkernels.{name})"
    assert run_python("-c", code) == "True\n"
