"""Every normalisation with every activation, as functions and under `enable`, against PyTorch."""

import itertools
import random

import pytest
import torch
from torch.nn import functional

import gradkernels as gk
import gradkernels.torch as gkt
from tests.support.checks import assert_all_accurate
from tests.torch.helpers import both_formats, cotangent, in_float64, last, penalty_step, step
from tests.torch.layers import ACTIVATIONS, STOCK


def running(like):
    ramp = torch.arange(len(like), dtype=like.dtype)
    return ramp / 8 - 0.25, ramp / 4 + 0.5


NORMS = {
    "group": lambda f, x, w, b, **a: f.group_norm(x, 3, w, b, **a),
    "instance": lambda f, x, w, b, **a: f.instance_norm(x, None, None, w, b, **a),
    "batch": lambda f, x, w, b, **a: f.batch_norm(x, None, None, w, b, True, **a),
    "running": lambda f, x, w, b, **a: f.batch_norm(x, *running(w), w, b, **a),
    "rms": lambda f, x, w, b, **a: f.rms_norm(x, [6], w + b, 1e-4, **a),
    "layer": lambda f, x, w, b, **a: f.layer_norm(x, [6], w, b, **a),
    "channel_layer": lambda f, x, w, b, **a: f.channel_layer_norm(x, w, b, 1e-4, **a),
    "channel_rms": lambda f, x, w, b, **a: f.channel_rms_norm(x, w, b, **a),
}
every_norm = pytest.mark.parametrize("norm", NORMS)


def sides(norm, activation, shape=(2, 6, 5, 6), dtype=torch.float32, is_last=False, slopes=6):
    """Our function, PyTorch's, and their tensors."""
    slope = {"leaky_relu": 0.2, "swish": 1.5}.get(activation)

    def on(library):
        return lambda x, w, b, s=slope: NORMS[norm](
            library, x, w, b, activation=activation, slope=s
        )

    shapes = shape, (6,), (6,), *[(slopes,)] * (activation == "prelu")
    tensors = [torch.randn(it).to(dtype) for it in shapes]
    return on(gkt), on(STOCK), [(last(t) if is_last else t).requires_grad_() for t in tensors]


@both_formats
@pytest.mark.parametrize("activation", ACTIVATIONS)
@every_norm
def test_values_gradients_and_strides(norm, activation, channels_last):
    ours, stock, tensors = sides(norm, activation, is_last=channels_last)
    results = step(ours, tensors)
    assert_all_accurate(results, step(stock, in_float64(tensors)))
    assert results[0].stride() == stock(*tensors).stride()
    assert gkt.report().count(ran_on="PyTorch") == 0


@pytest.mark.parametrize("activation", ["relu6", "hardswish", "sigmoid", "gelu_tanh"])
def test_a_nan_goes_where_pytorchs_does(activation):
    """The size is whole vectors, since PyTorch's scalar code treats a NaN in ReLU6 otherwise."""
    ours, stock, tensors = sides("layer", activation, (4, 8, 8, 6))
    tensors[0].data[1, 2, 3, 4] = torch.nan
    assert_all_accurate(step(ours, tensors), step(stock, in_float64(tensors)))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((3, 8), 1), ((3, 8), 2), ((3, 8, 8), 1), ((3, 8, 5), 2)]
)
def test_a_prelus_slopes_go_along_axis_1_whichever_axes_are_normalised(name, shape, axes):
    def on(library):
        norm = getattr(library, name)
        return lambda x, slopes: norm(x, shape[-axes:], eps=1e-5, activation="prelu", slope=slopes)

    tensors = [torch.randn(it, requires_grad=True) for it in (shape, (8,))]
    assert_all_accurate(step(on(gkt), tensors), step(on(STOCK), in_float64(tensors)))


@pytest.mark.parametrize("activation", ["prelu", "gelu"])
@every_norm
def test_second_derivatives(norm, activation):
    ours, stock, tensors = sides(norm, activation, slopes=1)
    expected = penalty_step(stock, in_float64(tensors))
    for found, wanted in zip(penalty_step(ours, tensors), expected, strict=True):
        assert (found - wanted).norm() < 2e-5 * wanted.norm()


@every_norm
def test_only_the_input_and_small_tensors_are_saved(norm):
    ours, _, tensors = sides(norm, "prelu", slopes=1)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours(*tensors)
    large = {t.data_ptr() for t in saved if t.numel() > tensors[0].numel() // 6}
    assert large == {tensors[0].data_ptr()}


@every_norm
def test_any_strides_give_the_values_and_strides_of_pytorch(no_rules, norm):
    draw = random.Random(0)
    for _ in range(25):
        shape = [draw.choice([1, 2]), 6, *draw.choices([1, 3], k=draw.randrange(3)), 6]
        order = draw.sample(range(len(shape)), len(shape))
        if draw.random() < 0.5:
            order = [0, *range(2, len(shape)), 1]
        gap = draw.choice([0, 0, 1])
        x = torch.randn([shape[axis] + gap for axis in order]).movedim(
            list(range(len(order))), order
        )
        ours, stock, (_, *parameters) = sides(norm, None)
        tensors = [x[tuple(map(slice, shape))].requires_grad_(), *parameters]
        expected, wanted = step(stock, in_float64(tensors)), stock(*tensors)
        with gkt.enable():
            both = step(ours, tensors), step(stock, tensors)
        for results in both:
            assert_all_accurate(results, expected)
            strides = zip(shape, results[0].stride(), wanted.stride(), strict=True)
            assert all(a == b for size, a, b in strides if size > 1), (shape, order, gap)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("route", ["function", "enable"])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_running_statistics_are_kept_as_pytorch_keeps_them(no_rules, name, route, dtype):
    kept, exact = (running(torch.ones(6, dtype=it)) for it in (dtype, torch.float64))
    for _ in range(3):  # A repeated call must not skip the update.
        x = (torch.randn(3, 6, 5, 4) * 2 + 1).to(dtype)
        for statistic, wide in zip(kept, exact, strict=True):
            wide.copy_(statistic)
        getattr(functional, name)(x.double(), *exact, None, None, True, 0.3)
        with gkt.enable():
            getattr(gkt if route == "function" else functional, name)(
                x, *kept, None, None, True, 0.3
            )
        assert gkt.report().count() == 1
        for statistic, wide in zip(kept, exact, strict=True):
            assert (statistic - wide).abs().max() <= 2 * torch.finfo(dtype).eps * wide.abs().max()


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@every_norm
def test_autocast_gives_the_types_of_pytorch(norm, dtype):
    for activation in "relu", "prelu":
        ours, stock, (x, *parameters) = sides(norm, activation)
        with torch.autocast("cpu"):
            found, wanted = (side(x.to(dtype), *parameters) for side in (ours, stock))
        assert found.dtype == wanted.dtype
        assert (found - wanted).norm() < 2e-2 * wanted.norm()


@every_norm
def test_a_whole_graph_compiles(norm):
    ours, stock, tensors = sides(norm, "prelu", is_last=True, slopes=1)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=norm == "rms")
    assert_all_accurate(step(compiled, tensors), step(stock, in_float64(tensors)))


def test_a_compiled_graph_keeps_running_statistics():
    x, kept, exact = torch.randn(3, 6, 5), running(torch.ones(6)), running(torch.ones(6))
    torch.compile(gkt.batch_norm, fullgraph=True, backend="aot_eager")(x, *kept, training=True)
    functional.batch_norm(x, *exact, training=True)
    torch.testing.assert_close(kept, exact)


@every_norm
def test_float64_and_vmap_go_to_pytorch(norm):
    for activation in ACTIVATIONS:
        ours, stock, tensors = sides(norm, activation, dtype=torch.float64)
        torch.testing.assert_close(ours(*tensors), stock(*tensors))
    ours, stock, (x, *parameters) = sides(norm, "relu")
    mapped = torch.vmap(lambda x: ours(x, *parameters))(x.unsqueeze(0))
    torch.testing.assert_close(mapped[0], stock(x, *parameters))
    assert gkt.report().count() == 0


@pytest.mark.parametrize("route", ["function", "enable"])
@pytest.mark.parametrize("shape", [(1, 6, 5, 6, 7), (1, 6, 50, 60, 7), (1, 6, 5, 6)])
def test_instance_norm_takes_a_channels_last_gradient(route, shape):
    x = torch.randn(shape, requires_grad=True)
    (wide,), dy = in_float64([x]), cotangent(x)
    mean, rstd = wide.flatten(2).mean(2, True), (wide.flatten(2).var(2, False, True) + 1e-5).rsqrt()
    expected = torch.autograd.grad((wide.flatten(2) - mean) * rstd, wide, dy.flatten(2).double())
    with gkt.enable():
        y = (gkt if route == "function" else functional).instance_norm(x)
        assert_all_accurate(torch.autograd.grad(y, x, last(dy)), expected)


@pytest.mark.parametrize("route", ["function", "enable"])
@pytest.mark.parametrize("size", [4, 12, 30, 100])
def test_channels_last_batch_norm_with_a_large_mean(route, size):
    x = last(torch.randn(1, 3, size, size, size) + 100)
    with gkt.enable():
        y = (gkt if route == "function" else functional).batch_norm(x, None, None, training=True)
    assert (y - functional.batch_norm(x.double(), None, None, training=True)).abs().max() < 3e-5


@pytest.mark.parametrize("route", ["function", "enable"])
def test_an_infinite_running_variance_stays_infinite(no_rules, route):
    mean, variance = torch.zeros(4), torch.full([4], torch.inf)
    with gkt.enable():
        side = gkt if route == "function" else functional
        side.batch_norm(torch.randn(3, 4, 5), mean, variance, training=True)
    assert (variance == torch.inf).all()


def test_running_statistics_of_another_type_raise_pytorchs_error(no_rules):
    kept = torch.zeros(4, dtype=torch.float64), torch.ones(4, dtype=torch.float64)
    with gkt.enable(), pytest.raises(RuntimeError, match="mixed dtype"):
        functional.batch_norm(torch.randn(3, 4, 5), *kept, training=True)


def test_a_large_tensor_changes_layout_by_the_kernel():
    for shape, dtype in itertools.product(
        [(2, 3, 150, 151), (1, 70, 13, 12, 15), (3, 9000, 5)], [torch.float32, torch.bfloat16]
    ):
        x = torch.randn(shape).to(dtype)
        for moved in x.movedim(1, -1), x.movedim(-1, 1):
            turned = gkt._tensors.contiguous(moved)
            assert turned.is_contiguous()
            assert torch.equal(turned, moved)
    assert gkt.report().count("_contiguous") == 12


X, ONES = torch.ones(2, 4, 3), torch.ones(4)
MISTAKES = {
    "activation must be one of": lambda: gkt.group_norm(X, 2, activation="tanh"),
    "slope must be None": lambda: gkt.instance_norm(X, activation="relu", slope=0.1),
    "slope must be a tensor": lambda: gkt.instance_norm(X, activation="prelu"),
    "slope must have shape": lambda: gkt.instance_norm(X, activation="prelu", slope=ONES[:3]),
    "running_var must be given": lambda: gkt.batch_norm(X, None, None),
    "running_var must have shape": lambda: gkt.batch_norm(X, ONES, ONES[:3], training=True),
    "running_mean must have shape": lambda: gkt.batch_norm(X, ONES[:3], ONES),
    "more than 1 value": lambda: gkt.batch_norm(X[:1, :, 0], None, None, training=True),
    "input must have 2 to 8 axes": lambda: gkt.batch_norm(ONES, None, None, training=True),
    "normalized_shape must list": lambda: gkt.rms_norm(X, [4]),
    "weight must have shape": lambda: gkt.rms_norm(X, [3], ONES),
    "normalized_shape must list the last": lambda: gkt.layer_norm(X, [4, 4]),
    "bias must have shape \\(3,\\)": lambda: gkt.layer_norm(X, [3], None, ONES),
    "weight must have shape \\(4,\\)": lambda: gkt.channel_layer_norm(X, ONES[:2]),
    "bias must have shape": lambda: gkt.channel_rms_norm(X, ONES, ONES[:2]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_and_change_nothing(message):
    with pytest.raises(gk.InvalidArgumentError, match=message):
        MISTAKES[message]()
    assert (ONES == 1).all()
