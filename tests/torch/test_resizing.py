"""`interpolate` and adaptive pooling, through our functions and through `enable`."""

import contextlib
import functools
import random

import pytest
import torch
from torch.nn import functional

import gradkernels.torch as gkt
from gradkernels.torch import _report
from tests.support.checks import assert_accurate, assert_all_accurate
from tests.torch.helpers import both_formats, cotangent, in_float64, last, penalty_step, step
from tests.torch.test_opinfo import of_tensors, opinfo

MODES = "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"
OPINFOS = [f"interpolate.{mode}" for mode in MODES] + [f"adaptive_avg_pool{n}d" for n in (1, 2, 3)]


@pytest.fixture(params=["function", "enable"])
def ours(request):
    """A context that gives the module whose functions run the kernels."""

    @contextlib.contextmanager
    def route():
        with gkt.enable() if request.param == "enable" else contextlib.nullcontext():
            yield functional if request.param == "enable" else gkt

    return route


def by_cells(function, x, dy):
    """A nearest mode's result and its transpose, from the cells that PyTorch's forward reads."""
    cells = torch.empty_like(x).copy_(torch.arange(x.numel()).view(x.shape))
    read = function(cells.detach()).flatten().long()
    dx = torch.zeros(x.numel(), dtype=torch.float64).index_add(0, read, dy.flatten().double())
    return x.detach().flatten()[read].view(dy.shape), dx.view(x.shape)


@pytest.mark.parametrize("name", OPINFOS)
def test_samples_to_the_second_gradient(no_rules, ours, name):
    info, on_kernels = opinfo(name), 0
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=True))
    for sample in samples:
        stock, tensors = of_tensors(info.op, sample)
        if name.startswith("interpolate.nearest"):  # PyTorch's gradient may be another forward's.
            shape, index = stock(*tensors).shape, torch.arange(tensors[0].numel())
            read = stock(index.view(tensors[0].shape).float()).long()
            stock = lambda x, read=read, shape=shape: x.flatten()[read].view(shape)  # noqa: E731
        expected = [run(stock, in_float64(tensors)) for run in (step, penalty_step)]
        _report.clear()
        with ours() as module:
            function, _ = of_tensors(getattr(module, name.partition(".")[0]), sample)
            results = [run(function, tensors) for run in (step, penalty_step)]
        on_kernels += gkt.report().count() > 0
        for pair in zip(results, expected, strict=True):
            assert_all_accurate(*pair, context=sample.summary())
    assert on_kernels >= len(samples) / 2  # ATen's adaptive pooling to one cell is a `mean`.


def random_call(seed):
    """A name in `functional`, an input, and the other arguments."""
    draw = random.Random(seed)
    rank = draw.randint(1, 3)
    sizes = [draw.randint(1, most) for most in (4, 9, 90)[-rank:]]
    x = torch.randn(draw.randint(1, 2), draw.choice([1, 3, 4, 18]), *sizes)
    x = draw.choice(
        [x, last(x), x.movedim(1, -1).contiguous().movedim(-1, 1), x.mT.contiguous().mT]
    )
    size = [draw.choice([1, n, 2 * n, draw.randint(1, 2 * n + 2)]) for n in sizes]
    mode = draw.choice(["nearest", "nearest-exact", "linear", "pool"])
    if mode == "pool":
        return f"adaptive_avg_pool{rank}d", draw.choice([x, x, x[0]]), {"output_size": size}
    factors = [
        (after + draw.choice([1e-6, 0.3, 0.9])) / n for n, after in zip(sizes, size, strict=True)
    ]
    options = draw.choice([{"size": size}, {"scale_factor": factors}]) | {"mode": mode}
    if mode == "linear":
        options["mode"] = ("linear", "bilinear", "trilinear")[rank - 1]
        options["align_corners"] = draw.random() < 0.3
        options["antialias"] = rank == 2 and draw.random() < 0.4
    return "interpolate", x, options


def significant_strides(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def test_random_calls_have_pytorchs_result_and_its_transpose(no_rules, ours):
    for seed in range(200):
        name, x, options = random_call(seed)
        x, context = x.requires_grad_(), (seed, name, x.shape, x.stride(), options)
        stock = functools.partial(getattr(functional, name), **options)
        theirs = stock(x)
        dy = last(cotangent(theirs)) if seed % 2 and theirs.ndim > 3 else cotangent(theirs)
        (their_dx,) = torch.autograd.grad(theirs, x, dy)
        with ours() as module:
            y = getattr(module, name)(x, **options)
            (dx,) = torch.autograd.grad(y, x, dy)
        if module is functional:
            assert significant_strides(y) == significant_strides(theirs), context
            if y.grad_fn.name() == theirs.grad_fn.name():  # Else it has the input's format.
                assert significant_strides(dx) == significant_strides(their_dx), context
        if "nearest" in options.get("mode", ""):
            assert_all_accurate((y, dx), by_cells(stock, x, dy), context=context)
        else:
            exact, probe = stock(x.double()), torch.randn_like(x).double()
            assert_accurate(y, exact, terms=x if y.numel() < 4 else None, context=context)
            terms = stock(probe) * dy
            assert abs(terms.sum() - (dx * probe).sum()) <= 1e-5 * terms.abs().sum(), context


@pytest.mark.parametrize("shape", [(1, 1, 3), (64, 512, 3), (1, 1, 3, 3, 3), (2, 5, 3, 3, 3)])
def test_the_nearest_gradient_is_the_forwards_transpose_at_any_size(ours, shape):
    x = torch.ones(shape, requires_grad=True)
    with ours() as module:
        module.interpolate(x, scale_factor=2.3).sum().backward()
    counts = torch.tensor([3.0, 2.0, 1.0])
    expected = counts if x.ndim == 3 else counts[:, None, None] * counts[:, None] * counts
    assert torch.equal(x.grad, expected.expand(shape))


@both_formats
def test_the_inputs_layout_decides_the_cells_and_not_the_gradients(ours, channels_last):
    x = torch.randn(1, 4, 3, 3, 3)
    x = (last(x) if channels_last else x).requires_grad_()
    dy = torch.randn(1, 4, 6, 6, 6)
    dy = dy if channels_last else last(dy)
    with ours() as module:
        y = module.interpolate(x, scale_factor=2.3)
        results = y, *torch.autograd.grad(y, x, dy)
    stock = functools.partial(functional.interpolate, scale_factor=2.3)
    assert_all_accurate(results, by_cells(stock, x, dy))


@pytest.mark.parametrize("side", [8, 32])
@both_formats
def test_half_types_are_pooled_in_float32_at_any_size(ours, side, channels_last):
    x = torch.full((1, 2, side, side, side), 3, dtype=torch.bfloat16)
    with ours() as module:
        y = module.adaptive_avg_pool3d(last(x) if channels_last else x, 2)
    assert y.dtype == torch.bfloat16
    assert (y == 3).all()


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("interpolate", (1, 2, 3, 4), {}),
        ("interpolate", (1, 2, 3, 4), {"size": 5, "scale_factor": 2}),
        ("interpolate", (1, 2, 3, 4), {"size": (5, 0)}),
        ("interpolate", (1, 2, 3, 4), {"size": (5, 6, 7)}),
        ("interpolate", (1, 2, 3, 4), {"scale_factor": 0.1}),
        ("interpolate", (1, 2, 3, 4), {"size": 5, "mode": "trilinear"}),
        ("interpolate", (1, 2, 3, 4), {"size": 5, "align_corners": True}),
        ("interpolate", (1, 2, 3), {"size": 5, "mode": "linear", "antialias": True}),
        ("interpolate", (1, 2, 0, 4), {"size": 5}),
        ("adaptive_avg_pool1d", (1, 2, 3, 4), {"output_size": 2}),
        ("adaptive_avg_pool2d", (1, 2, 3, 4), {"output_size": (2, -1)}),
        ("adaptive_avg_pool3d", (1, 2, 0, 3, 4), {"output_size": 2}),
    ],
)
def test_errors_are_pytorchs(no_rules, ours, name, shape, options):
    with pytest.raises((ValueError, RuntimeError, NotImplementedError)) as theirs:
        getattr(functional, name)(torch.ones(shape), **options)
    with ours() as module, pytest.raises(theirs.type) as raised:
        getattr(module, name)(torch.ones(shape), **options)
    assert str(raised.value) == str(theirs.value)


@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8])
def test_other_types_go_to_pytorch(ours, dtype):
    x = torch.arange(24).view(1, 2, 3, 4).to(dtype)
    with ours() as module:
        y = module.interpolate(x, scale_factor=2)
    assert torch.equal(y, functional.interpolate(x, scale_factor=2))
    assert (gkt.report().count(), gkt.report().count(ran_on="PyTorch")) == (0, 1)


@pytest.mark.parametrize(
    ("shape", "handed_back"), [((1, 8, 3, 3), 0), ((1, 3, 90, 90), 1), ((1, 3, 300, 300), 0)]
)
def test_of_small_calls_only_the_resizing_of_one_image_goes_to_pytorch(shape, handed_back):
    x = torch.randn(shape, requires_grad=True)
    with gkt.enable():
        y = functional.interpolate(x, scale_factor=2)
        functional.adaptive_avg_pool2d(y, 5).sum().backward()
    counts = gkt.report().count(), gkt.report().count(ran_on="PyTorch")
    assert counts == (4 - handed_back, handed_back)


def test_transforms_and_compilation(ours):
    x = torch.randn(2, 4, 3, 5, 6)

    def loss(module, x):
        y = module.interpolate(x, scale_factor=2) + module.interpolate(
            x, (6, 10, 12), mode="trilinear"
        )
        return module.adaptive_avg_pool3d(y, (2, 3, 5)).square().sum()

    expected = torch.func.grad(functools.partial(loss, functional))(x.double())
    with ours() as module:
        function = functools.partial(loss, module)
        assert_accurate(torch.func.grad(function)(x), expected)
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
        assert_accurate(*torch.autograd.grad(compiled(x.requires_grad_()), x), expected)
