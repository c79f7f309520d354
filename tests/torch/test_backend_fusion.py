"""What `torch.compile(backend="gradkernels")` fuses and folds, and what it must leave."""

import pytest
import torch
from torch.nn import functional as F

from tests.torch.compiled import check, compiled, leaves
from tests.torch.helpers import last

IMAGE, FILTER, VECTOR = (2, 8, 6, 7), (8, 8, 3, 3), (8,)
MEAN, VARIANCE = torch.linspace(-1, 1, 8), torch.linspace(0.5, 2, 8)

both_jobs = pytest.mark.parametrize("trains", [False, True], ids=["infer", "train"])


def column(vector):
    return vector[:, None, None]


def in_place(x, w, b):
    z = F.instance_norm(x, weight=w, bias=b)
    F.leaky_relu_(z, 0.2)
    return z


def by_sigmoid(x, w, b):
    z = torch.group_norm(x, 2, w, b)
    return torch.sigmoid(1.7 * z) * z


def llama(x, w, b):
    h = x.float() if x.dtype != torch.float64 else x
    h = h * torch.rsqrt(h.pow(2).mean(1, keepdim=True) + 1e-6)
    return F.gelu(column(w) * h.to(x.dtype) + column(b))


SPELLINGS = {
    "a method": lambda x, w, b: F.group_norm(x, 2, w, b).relu(),
    "in place": in_place,
    "z * sigmoid(s * z)": by_sigmoid,
    "PReLU after an idle dropout": lambda x, w, b: F.prelu(
        F.dropout(F.batch_norm(x, None, None, w, training=True), 0.3, False), b
    ),
    "a scale and a shift": lambda x, w, b: F.silu(
        F.group_norm(x, 4, b, w) * column(w) * 2 + column(b) + 1, True
    ),
    "Wan's": lambda x, w, b: F.silu(F.normalize(x, dim=1) * 8**0.5 * column(w) + column(b)),
    "ATen's own": lambda x, w, b: torch.ops.aten.silu(
        self=torch.ops.aten.group_norm.default(x, 2, w, b)
    ),
    "keywords": lambda x, w, b: torch.relu(
        input=2 * torch.add(other=column(b), input=F.group_norm(x, 2, w))
    ),
    "Llama's": llama,
    "over the last axis": lambda x, w, b: torch.relu_(
        x / (1e-5 + torch.mean(x * x, -1, True)).sqrt() * w[:7] + b[1:]
    ),
    "rms_norm": lambda x, w, b: F.leaky_relu(F.rms_norm(x, [7], (w + b)[1:], 1e-5)),
}
SEPARATE = {
    "relu",
    "leaky_relu",
    "silu",
    "gelu",
    "sigmoid",
    "_prelu_kernel",
    "mean",
    "rsqrt",
    "div",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_norm_and_its_activation_however_they_are_spelled(graphs, name):
    x, *parameters = leaves(IMAGE, VECTOR, VECTOR)
    check(SPELLINGS[name], last(x) if len(name) % 2 else x, *parameters, trains=True)
    forward, _ = ([name.rstrip("_") for name in graph] for graph in graphs)
    assert forward.count("norm") + forward.count("group_norm_swish") == 1
    assert not SEPARATE & set(forward)


def read_twice(x, w):
    z = F.group_norm(x, 2, w)
    return z.relu() + z


def changed_meanwhile(x, w):
    x = x + 1
    z = F.group_norm(x, 2)
    x.mul_(x)
    return (z * column(w)).relu(), x


def without_gradient(x, w):
    z = F.group_norm(x, 2, w)
    with torch.no_grad():
        y = z.relu()
    return y * x


def seen_before_it_changes(x, w):
    z = F.group_norm(x, 2, w)
    view = z[:, 1:]
    return z.relu_(), view * 2


def added_to_another(x, w):
    total = w[None] * 2
    total += F.normalize(x[:1, :, 0, 0])
    return total


def reading_statistics(x, w):
    mean, variance = w.detach() * 0, w.detach() ** 2
    z = F.batch_norm(x, mean, variance, w, training=True)
    seen = mean.clone()
    return z.relu(), seen


def drawing_meanwhile(x, w):
    dropped = F.dropout(F.group_norm(x, 2, w), 0.5)
    noise = torch.rand(7, dtype=torch.float32)
    return dropped.relu() + noise


TRAPS = {
    "added to another in place": (added_to_another, False),
    "its statistics are read meanwhile": (reading_statistics, True),
    "random numbers are drawn meanwhile": (drawing_meanwhile, True),
    "reshaped in place": (lambda x, w: F.normalize(x[:1], dim=1).squeeze_(0), False),
    "a detached view": (lambda x, w: (y := x * column(w), y.detach()[0]), True),
    "resized from one position": (
        lambda x, w: F.interpolate(
            last(x[..., :1, :1] + 0).clone(memory_format=torch.channels_last), 5
        ),
        False,
    ),
    "read twice": (read_twice, True),
    "its input changes meanwhile": (changed_meanwhile, False),
    "activated without a gradient": (without_gradient, False),
    "a view sees the activation": (seen_before_it_changes, True),
    "a factor along another axis": (lambda x, w: (F.group_norm(x, 2) * w[1:]).relu(), True),
    "another mean": (lambda x, w: x * (x.square().mean(1, True) + w[0] ** 2).rsqrt(), True),
    "a length that is not Euclid's": (lambda x, w: F.normalize(x, 1) * column(w), True),
    "a sum with a factor": (lambda x, w: F.group_norm(x, 2).add(column(w), alpha=3), True),
    "a factor in the old place": (lambda x, w: torch.add(F.group_norm(x, 2), 2, column(w)), True),
    "a factor of one there": (lambda x, w: F.group_norm(x, 2).add(1, column(w)), True),
    "a rounded quotient": (
        lambda x, w: torch.div(x, (x.square().mean(1, True) + 1e-5).sqrt(), rounding_mode="floor"),
        False,
    ),
    "NumPy's names": (lambda x, w: x * (x.square().mean(axis=1, keepdims=True) + 1).rsqrt(), False),
    "a tiny eps": (lambda x, w: F.normalize(x * 0, dim=1, eps=1.2e-38), False),
    "a clamp from both sides": (lambda x, w: F.group_norm(x, 2, w).clamp(0, 1), True),
}


@pytest.mark.parametrize("name", TRAPS)
def test_what_only_resembles_that_keeps_its_meaning(graphs, name):
    function, trains = TRAPS[name]
    check(function, *leaves(IMAGE, VECTOR), trains=trains, runs=1)


def test_a_cast_that_changes_afterwards_is_not_looked_through(graphs):
    def function(x):
        h = x.float()
        h[:, :4] = 0
        return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)

    x = torch.randn(4, 16).bfloat16()
    torch.testing.assert_close(compiled(function)(x), function(x))


def test_a_varying_pad_of_nothing_still_gives_a_dense_tensor(graphs):
    def function(x):
        return F.pad(x.sin()[..., 1:], (0, x.shape[2] % 2)).view(2, -1).cos()

    ours = compiled(function, dynamic=True)
    for x in torch.randn(2, 5, 7), torch.randn(2, 5, 10):
        torch.testing.assert_close(ours(x), function(x))


def test_a_rectifier_overtakes_a_dropout_and_keeps_its_mask(graphs):
    def function(x):
        return F.leaky_relu(F.dropout2d(F.instance_norm(x), 0.5), 0.1)

    check(function, *leaves(IMAGE), trains=True, runs=1)
    assert "leaky_relu" not in "".join(graphs[0])


def conv(x, w, **options):
    return F.conv2d(x, w, padding=1, **options)


def evaluated(y, b):
    return F.batch_norm(y, MEAN.to(y.dtype), VARIANCE.to(y.dtype), b, b)


FOLDED = {
    "zeros": lambda x, w, b: conv(F.pad(x, (2, 0, 0, 1)), w, bias=b, stride=2),
    "reflection": lambda x, w, b: F.conv2d(F.pad(x, (1, 2, 1, 0), "reflect"), w, b).relu(),
    "channels": lambda x, w, b: conv(torch.cat([x, x.sin()], 1), torch.cat([w, -w], 1), bias=b),
    "a cache": lambda x, w, b: F.conv2d(F.pad(torch.cat([x.sin(), x], -2), (1, 1)), w, b),
    "residual": lambda x, w, b: ((x.sin() + conv(x, w, bias=b)) / 1.0).relu_(),
}


@both_jobs
@pytest.mark.parametrize("name", FOLDED)
def test_neighbours_fold_into_a_convolution(graphs, name, trains):
    x, *parameters = leaves(IMAGE, FILTER, VECTOR)
    function = FOLDED[name]
    check(
        lambda x, *rest: function(x.cos(), *rest),
        last(x) if trains else x,
        *parameters,
        trains=trains,
    )
    weights = ["neg", "cat"] if name == "channels" else []
    assert [it for it in graphs[0] if it not in ("cos", "sin")] == [*weights, "convolution"]
    assert "pad" not in "".join(graphs[-1]).replace("constant_pad_nd" * (name == "a cache"), "")


def causal(x, w, b):
    y = F.conv2d(torch.cat([x[:, :, :1]] * 2 + [x], 2), w, b, padding=(0, 1))
    return F.gelu(evaluated(y, b) + x)


def test_replicated_frames_and_a_batch_norm_fold_in_inference(graphs):
    check(causal, *leaves(IMAGE, FILTER, VECTOR))
    assert graphs == [["convolution"]]
    check(lambda x, *rest: causal(x.cos(), *rest), *leaves(IMAGE, FILTER, VECTOR), trains=True)


def used_elsewhere(x, w):
    padded = F.pad(x.cos(), (1, 1, 1, 1), "replicate")
    y = F.conv2d(padded, w)
    return y.relu(), y, padded


def ring_buffer(x, w):
    cache = x.detach()
    y = conv(torch.cat([cache, x.cos()], 2), w)
    return y * y


UNFOLDED = {
    "used elsewhere": used_elsewhere,
    "a cache from outside": ring_buffer,
    "a pad with a value": lambda x, w: conv(F.pad(x.cos(), (1, 1), value=2), w),
    "a crop": lambda x, w: conv(F.pad(x.cos(), (-1, 1)), w),
    "padded channels": lambda x, w: conv(F.pad(x[:, 1:].cos(), (0, 0, 0, 0, 1, 0)), w),
    "a pad of nothing": lambda x, w: conv(F.pad(x[:, :, :0].cos(), (0, 0, 2, 2)), w) + x[:, :, :4],
    "two modes": lambda x, w: conv(F.pad(x.cos(), (1, 1, 1, 1), "reflect"), w),
    "three parts": lambda x, w: conv(torch.cat([x.cos(), x.sin(), x.exp()], 3), w),
    "joined samples": lambda x, w: conv(torch.cat([x.cos(), x.sin()]), w),
    "the second frame": lambda x, w: conv(torch.cat([(y := x.cos())[:, :, 1:2], y], 2), w),
    "a broadcast addend": lambda x, w: conv(x, w) + x[:1],
    "added to itself": lambda x, w: (y := conv(x, w)) + y,
    "added after the activation": lambda x, w: conv(x, w).relu() + x,
    "subtracted": lambda x, w: torch.add(x, conv(x, w), alpha=-1),
    "transposed": lambda x, w: F.conv_transpose2d(F.pad(x, (1, 1)), w, None, 2, 1, 1).relu(),
}


@pytest.mark.parametrize("name", UNFOLDED)
def test_other_neighbours_keep_their_meaning(graphs, name):
    check(UNFOLDED[name], *leaves(IMAGE, FILTER), trains=True, runs=1)
    assert "convolution_backward" in graphs[1]


def sliced(x, w):
    y = conv(x, w).relu()
    return conv(y, w), y[:, :1].reshape(-1), y.split([7, 1], 1)[1]


STRIDED = {
    "a view of all": lambda x, w: conv(conv(x, w).tanh().view(2, 8, 7, 6), w),
    "as_strided": lambda x, w: conv(x, w).tanh().as_strided((4, 5), (3, 11), 2) * 1,
    "one channel": sliced,
    "a transposed sequence": lambda x, w: F.conv1d(x[..., 0].mT.contiguous().mT, w[..., 0]),
    "a dropout": lambda x, w: conv(F.dropout(conv(x, w), 0.5), w),
    "a pooling": lambda x, w: conv(F.max_pool2d(F.interpolate(conv(x, w), 9), 2), w).mean([2, 3]),
    "a padded volume": lambda x, w: F.conv3d(
        F.pad(last(x.cos().unflatten(2, (2, 3))), [1] * 6, "replicate"), w[:, :, None]
    ),
    "a view as a result": lambda x, w: ((y := conv(x, w).tanh()).transpose(1, 2)[1:], conv(y, w)),
}


@both_jobs
@pytest.mark.parametrize("name", STRIDED)
def test_the_choice_of_layout_cannot_be_seen(graphs, name, trains):
    x, w = leaves(IMAGE, FILTER)
    check(STRIDED[name], x, (w / 8).detach().requires_grad_(), trains=trains, runs=1)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_the_gradients_of_slices_between_convolutions(graphs, axis, layout):
    def slices(x, w):
        y, size = F.conv2d(x, w), x.shape[axis]
        cuts = (0, size, 1), (1, 99, 1), (-1, 99, 1), (-99, -1, 1), (0, size, 2)
        return tuple(torch.ops.aten.slice(y, axis, *cut).sin() for cut in cuts)

    x, w = leaves((2, 8, 5, 6), (8, 8, 1, 1))
    x = last(x.detach()).requires_grad_() if layout == "last" else x
    check(slices, x, (w / 8).detach().requires_grad_(), trains=True)
    assert graphs[1].count("slice_backward") == (5 if layout == "last" else 1)


def test_the_gradient_of_a_slice_of_everything_is_contiguous(graphs):
    def latest(x, w):
        return (x @ w)[:, -128:].transpose(1, 2).cumsum(2)

    check(latest, *leaves((2, 10, 16), (16, 16)), trains=True)


def test_an_infinity_passes_a_norm_and_its_swish(graphs):
    def layer(x):
        return F.silu(F.batch_norm(x, torch.zeros(4), torch.ones(4)))

    assert compiled(layer)(torch.full((1, 4, 2, 2), torch.inf)).isposinf().all()
