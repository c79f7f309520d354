"""`torch.compile` over the functions, and over a model under `enable`."""

import pytest
import torch
from torch import nn

import gradkernels.torch as gkt
from gradkernels.torch._graph import motion
from tests.support.checks import assert_all_accurate
from tests.torch.helpers import assert_matches_float64, both_formats, step
from tests.torch.layers import Layer, every_layer


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@every_layer
def test_a_full_graph_with_dynamic_sizes(layer):
    compiled = torch.compile(layer.ours, fullgraph=True, dynamic=True, backend="aot_eager")
    tensors = layer.tensors(channels_last=True)
    results = step(compiled, tensors)
    assert_matches_float64(results, layer, tensors)
    assert gkt.report().count() >= 2


def network(f, x, weight, bias, gamma, up, up_bias):
    y = f.group_norm_swish(f.conv3d(x, weight, bias, padding="same"), 2, gamma)
    y = f.conv_transpose3d(f.avg_pool3d(y, 2), up, up_bias, stride=2)
    return f.avg_pool2d(f.interpolate_bicubic(y[:, :, 1], scale_factor=1.5), 2)


NETWORK = Layer(network, ((2, 3, 4, 6, 8), (4, 3, 3, 3, 3), (4,), (4,), (4, 2, 2, 2, 2), (2,)))


# Inductor needs a C++ compiler, and seconds for each graph.
backends = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.stress)]
)


@backends
@both_formats
def test_a_network_of_all_the_functions(channels_last, backend):
    tensors = NETWORK.tensors(channels_last=channels_last)
    results = step(torch.compile(NETWORK.ours, fullgraph=True, backend=backend), tensors)
    assert_matches_float64(results, NETWORK, tensors)
    assert gkt.report().count("conv3d_backprop_filter") == 2


def test_autocast_in_a_full_graph():
    tensors = NETWORK.tensors()
    compiled = torch.compile(NETWORK.ours, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        assert_all_accurate(step(compiled, tensors), step(NETWORK.ours, tensors))


@backends
@both_formats
def test_a_compiled_model_calls_the_convolution_overrides(no_rules, channels_last, backend):
    layers = nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv3d(4, 6, 3), nn.ConvTranspose3d(6, 2, 2, 2)
    model = gkt.fuse(nn.Sequential(*layers))
    if channels_last:
        model.to(memory_format=torch.channels_last_3d)
    tensors = [torch.randn(2, 4, 5, 6, 7, requires_grad=True), *model.parameters()]
    expected = step(lambda x, *_: model(x), tensors)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with gkt.enable():
        results = step(lambda x, *_: compiled(x), tensors)
    assert gkt.report().count("convolution") == gkt.report().count("convolution_backward") == 2
    assert_all_accurate(results, expected)


def test_the_graph_of_a_fused_model_is_open_to_the_back_ends_passes():
    model, graphs = gkt.fuse(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU())), []
    torch.compile(model, backend=lambda it, _: graphs.append(it.graph) or it)(torch.randn(2, 4, 5))
    assert list(map(motion.can_be_read, graphs)) == [True]


def test_dynamo_does_not_trace_into_a_kernel(no_rules):
    @torch.compiler.disable(recursive=False)
    def between_graphs(x):
        return nn.functional.avg_pool2d(torch.ops.gradkernels.avg_pool2d(x, [2]), 2)

    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    with gkt.enable():
        y = torch.compile(lambda x: between_graphs(x + 1) + 1, backend=backend)(torch.ones(1, 4, 4))
    assert (y.item(), len(graphs), gkt.report().count("avg_pool2d")) == (3, 2, 2)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_network_has_every_gradient(strict):
    class Network(nn.Module):
        def forward(self, *tensors):
            return NETWORK.ours(*tensors)

    tensors = NETWORK.tensors()
    program = torch.export.export(Network(), tuple(tensors), strict=strict)
    assert_matches_float64(step(program.module(), tensors), NETWORK, tensors)


@every_layer
@pytest.mark.parametrize("route", ["ours", "stock"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_jit_trace_holds_pytorchs_own_operators(no_rules, layer, route):
    with gkt.enable():
        traced = torch.jit.trace(lambda *t: getattr(layer, route)(*t), tuple(layer.tensors()))
    assert "gradkernels::" not in str(traced.graph)
    tensors = layer.tensors()
    assert_matches_float64(step(traced, tensors), layer, tensors)


@pytest.mark.parametrize("table", [None, {}], ids=["core", "whole"])
def test_enable_does_not_change_what_export_takes_apart(table):
    model = nn.Sequential(nn.MaxPool2d(2), nn.RMSNorm(4), nn.Flatten(1, 2), nn.MaxPool1d(2))

    def operators():
        program = torch.export.export(model, (torch.randn(2, 3, 8, 8),))
        return [node.target for node in program.run_decompositions(table).graph.nodes]

    with gkt.enable():
        found = operators()
    assert found == operators()
