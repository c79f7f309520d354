"""How a kernel earns its calls on a GPU. That is a card if there is one, with a scripted clock."""

import copy
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradkernels.torch as gkt
from gradkernels._core.recording import Recorder
from gradkernels._gpu import queue
from gradkernels.torch import _report, _trials
from gradkernels.torch._devices import cuda
from gradkernels.torch._trials import race, verdicts
from tests.support.checks import assert_all_accurate, same_bits
from tests.torch.card import KIND, deterministic, scripted
from tests.torch.helpers import cotangent, in_float64, last, step
from tests.torch.layers import STOCK


@pytest.fixture
def gpu(tmp_path):
    with scripted(tmp_path / "cache") as gpu:
        yield gpu


def randn(*shape):
    return torch.randn(shape, device=KIND, requires_grad=True)


def pool(*shape):
    """Pool under `enable`, check the result, and give the reason against the kernel, if any."""
    x = torch.randn(shape or (2, 4, 8, 8), device=KIND)
    with gkt.enable():
        y = functional.avg_pool2d(x, 2)
    assert_all_accurate([y.cpu()], [functional.avg_pool2d(x.double(), 2).cpu()])
    (row,) = gkt.report().rows
    assert (row.operator, row.calls, row.ran_on == "PyTorch") == ("avg_pool2d", 1, bool(row.reason))
    return row.reason


def reasons():
    return {row.operator: row.reason for row in gkt.report().rows}


def changing_results(monkeypatch, change, run=Recorder.run):
    monkeypatch.setattr(Recorder, "run", lambda *arguments: change(run(*arguments)))


def test_a_kind_is_timed_once_and_each_shape_compared_once(gpu):
    assert pool() == ""
    readings, gpu.launches = gpu.readings, 0
    assert (pool(), gpu.launches) == ("", 1)
    assert (pool(2, 4, 8, 10), gpu.launches, gpu.readings) == ("", 3, readings)
    assert pool(2, 4, 16, 32) == ""
    assert gpu.readings == 2 * readings


@pytest.mark.parametrize(("seconds", "reason"), [(0.5, ""), (0.99, "slower in its trial")])
def test_a_verdict_outlasts_the_process_but_not_the_card(gpu, seconds, reason):
    gpu.seconds = seconds
    assert pool() == reason
    _trials.forget()
    gpu.seconds, gpu.readings, gpu.launches = 3, 0, 0
    assert (pool(), gpu.readings, gpu.launches) == (reason, 0, 0 if reason else 2)
    _trials.forget()
    gpu.name = "another card"
    assert (pool(), gpu.readings > 0) == ("slower in its trial", True)


def test_a_damaged_verdict_or_a_useless_folder_only_costs_a_trial(gpu, tmp_path, monkeypatch):
    gpu.seconds = 2
    pool()
    (file,) = (tmp_path / "cache").glob("*.verdict")
    file.write_bytes(b"\xff" + file.read_bytes())
    for folder, gpu.seconds in (file.parent, 0.5), (file / "below a file", 2):
        monkeypatch.setenv("GRADKERNELS_CACHE_DIR", str(folder))
        _trials.forget()
        assert bool(pool()) == (gpu.seconds > 1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda y: y * 1.001, "other values"),
        (
            lambda y: y.flatten().index_fill(0, y.new_zeros(1).long(), torch.nan).view_as(y),
            "values",
        ),
        (last, "other types or strides"),
        (torch.Tensor.half, "other types or strides"),
    ],
)
def test_a_kernel_that_disagrees_is_never_timed(gpu, monkeypatch, change, reason):
    changing_results(monkeypatch, change)
    assert reason in pool()
    assert gpu.readings == 0


def test_a_kind_that_won_loses_a_shape_on_which_it_disagrees(gpu, monkeypatch):
    changing_results(monkeypatch, lambda y: y + (y.shape[-1] == 5))
    assert [pool(2, 4, 8, n) for n in (8, 10, 8)] == [
        "",
        "its trial gave other values than PyTorch",
        "",
    ]


@pytest.mark.parametrize(
    ("error", "reason", "lasts"),
    [
        (ValueError("no\n  such tile"), "its trial failed: ValueError: no such tile", False),
        (torch.OutOfMemoryError(), "too little memory for its trial", False),
        (RuntimeError("bad access"), "its trial failed: RuntimeError: bad access", True),
    ],
)
def test_a_failure_goes_to_pytorch_and_is_kept_if_it_ends_the_card(
    gpu, caplog, error, reason, lasts
):
    tries = []

    def failing(*_):
        tries.append(error)
        if lasts:
            patch.setattr(gpu, "wait", mock.Mock(side_effect=error))
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue.Queue, "run", failing)
        assert pool().startswith(reason)
        assert pool().startswith(reason)
    _trials.forget()
    assert (len(tries), bool(pool()), "unusable" in caplog.text) == (1, lasts, lasts)


def test_an_earlier_error_on_the_card_is_the_programs(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "wait", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            pool()
    assert pool() == ""


def test_a_card_that_the_kernels_were_not_made_for_stays_with_pytorch(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "obstacle", lambda device: "too old")
    assert pool() == "too old"
    assert gkt.instance_norm(randn(2, 4, 6)).shape == (2, 4, 6)
    assert (reasons()["instance_norm"], gpu.launches) == ("too old", 0)


def test_pytorch_refuses_bad_arguments_in_its_own_words(gpu):
    with gkt.enable(), pytest.raises(RuntimeError, match="pad should be at most half"):
        functional.avg_pool2d(randn(2, 4, 8, 8), 2, 2, 5)
    assert (reasons(), gpu.launches) == ({"avg_pool2d": "arguments that PyTorch refuses"}, 0)


def test_a_capture_takes_only_calls_that_were_warmed_up(gpu):
    pool()
    gpu.capturing, gpu.launches = True, 0
    assert [pool(), pool(2, 4, 8, 10)] == ["", "captured in a graph before any warm-up"]
    assert gpu.launches == 1
    gpu.capturing = False
    assert pool(2, 4, 8, 10) == ""


def test_small_calls_and_endless_shapes_are_not_tried(gpu, monkeypatch):
    monkeypatch.setattr(verdicts, "MOST_SHAPES", 2)
    assert [pool(2, 4, 8, n) for n in (8, 9, 10, 9)] == ["", "", "too many shapes of one kind", ""]
    monkeypatch.setattr(cuda, "FEWEST_ELEMENTS", 513)
    assert pool() == "too small to gain"


def test_threads_share_one_trial(gpu, monkeypatch):
    held, contest = [], _trials.Contest("twice", lambda x: x + x, lambda x: x * 2, [randn(3, 3)])
    monkeypatch.setattr(verdicts, "_tried", lambda *it: held.append(it) or "lost")
    threads = [threading.Thread(target=_trials.objection, args=[contest]) for _ in range(4)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert (len(held), _trials.objection(contest)) == (1, "lost")


class Block(nn.Module):
    def __init__(self, momentum=0.1):
        super().__init__()
        self.norm, self.last = (nn.BatchNorm3d(4, momentum=momentum) for _ in range(2))

    def forward(self, x):
        return functional.relu(self.last(functional.silu(self.norm(x))) + x)


def trained(model, x, steps=2):
    """The last result, the gradients and the running statistics after some steps."""
    for _ in range(steps):
        y = model(x)
        gradients = torch.autograd.grad(y, [x, *model.parameters()], cotangent(y).to(y.device))
    return [it.detach().cpu() for it in (y, *gradients, *model.buffers())]


def assert_trains_alike(model, stock, x):
    found = trained(model, x)
    gkt.disable()
    expected = trained(copy.deepcopy(stock).double(), *in_float64([x]))
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("way", "momentum"), [("enable", None), ("fuse", 0.1), ("fuse", None)])
def test_a_trial_moves_no_statistic_and_no_random_number(gpu, way, momentum):
    stock, x = Block(momentum).to(KIND), randn(2, 4, 2, 3, 4)
    model = copy.deepcopy(stock)
    gkt.enable() if way == "enable" else gkt.fuse(model)
    state = (generator := torch if KIND == "cpu" else torch.cuda).get_rng_state()
    assert_trains_alike(model, stock, x)
    assert torch.equal(generator.get_rng_state(), state)
    norms = 2 if (way, momentum) == ("fuse", None) else 4  # Only direct calls take a residual.
    assert gkt.report().rows == tuple(
        (it, "gradkernels", norms, "") for it in ("norm", "norm_grad")
    )


def test_a_fused_norm_that_loses_runs_layer_by_layer(gpu):
    gpu.seconds, stock = 2, Block().to(KIND)
    assert_trains_alike(gkt.fuse(copy.deepcopy(stock)), stock, randn(2, 4, 2, 3, 4))
    assert reasons() == {"norm": "slower in its trial"}


UNWISHED = "on a GPU, without GRADKERNELS_GPU=1"

EARNING = {
    "adaptive": lambda f, x: f.adaptive_avg_pool3d(x, 2),
    "max": lambda f, x: f.max_pool3d(x, 2, return_indices=True)[0],
    "resize": lambda f, x: f.interpolate(x, None, 1.5, "trilinear"),
    "group": lambda f, x: f.group_norm(x.contiguous(), 2, activation="relu"),
}


@pytest.mark.parametrize("name", EARNING)
def test_a_function_needs_the_users_wish_and_then_a_trial(gpu, name, monkeypatch):
    x = last(randn(1, 2, 2, 3, 4)).detach()
    expected = EARNING[name](STOCK, x)
    for wish, gpu.seconds, reason in (
        ("0", 0, UNWISHED),
        ("1", 2, "slower in its trial"),
        ("1", 0, ""),
    ):
        monkeypatch.setenv("GRADKERNELS_GPU", wish)
        gpu.name = reason
        _trials.forget(), _report.clear()
        torch.testing.assert_close(EARNING[name](gkt, x), expected, check_stride=True)
        assert (list(reasons().values()), gpu.launches > 0) == ([reason], wish == "1")


def test_in_deterministic_mode_neither_clock_nor_memory_routes_a_function(gpu, monkeypatch):
    x, gpu.seconds = randn(1, 2, 2, 3, 4), 9
    with deterministic():
        EARNING["max"](gkt, x).sum().backward()
        monkeypatch.setattr(race, "difference", mock.Mock(side_effect=torch.OutOfMemoryError))
        EARNING["adaptive"](gkt, x)
    assert (gkt.report().count(), gkt.report().count(ran_on="PyTorch"), gpu.readings) == (3, 0, 0)


def test_the_programs_values_have_no_say(gpu):
    x = torch.full((2, 4, 8, 8), torch.inf, device=KIND)
    with gkt.enable():
        assert functional.avg_pool2d(x, 2).isinf().all()
    assert reasons() == {"avg_pool2d": ""}


def test_hooks_modes_and_checkpoints_see_no_trial(gpu):
    model, x, saved = gkt.GroupNormSwish(2, 4, device=KIND), randn(2, 4, 6), []
    for _ in range(2):
        saved.append([])
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda it: saved[-1].append(it.shape) or it.detach(), lambda it: it
        )
        with hooks, FlopCounterMode(display=False):
            y = model(x)
    assert saved[0] == saved[1] != []
    assert reasons() == {"group_norm_swish": ""}
    with gkt.enable():
        y = checkpoint(functional.group_norm, x, 2, use_reentrant=False)
        with torch.inference_mode():
            functional.avg_pool2d(x, 2)
        y.sum().backward()
    assert gkt.report().count() == 4


REFUSED_IF_DETERMINISTIC = {
    "avg_pool3d": (lambda x: functional.avg_pool3d(x, 3, 2), (2, 2, 5, 5, 7)),
    "_adaptive_avg_pool2d": (lambda x: functional.adaptive_avg_pool2d(x, 3), (2, 2, 5, 7)),
    "_adaptive_avg_pool3d": (lambda x: functional.adaptive_avg_pool3d(x, 2), (2, 2, 3, 5, 3)),
    "max_pool3d_with_indices": (lambda x: functional.max_pool3d(x, 3, 2), (2, 2, 5, 5, 7)),
    "upsample_linear1d": (lambda x: functional.interpolate(x, 9, mode="linear"), (2, 2, 5)),
    "upsample_bicubic2d": (lambda x: functional.interpolate(x, 9, mode="bicubic"), (2, 2, 5, 7)),
    "_upsample_bilinear2d_aa": (
        lambda x: functional.interpolate(x, 3, mode="bilinear", antialias=True),
        (2, 2, 5, 7),
    ),
}


@pytest.mark.parametrize("name", REFUSED_IF_DETERMINISTIC)
def test_deterministic_mode_takes_a_gradient_with_no_clock(gpu, name, tmp_path, monkeypatch):
    (function, shape), gpu.seconds = REFUSED_IF_DETERMINISTIC[name], 9
    monkeypatch.setattr(cuda, "FEWEST_ELEMENTS", 1 << 30)
    x = torch.randn(shape, requires_grad=True)
    with gkt.enable(), deterministic():
        first, second = (step(lambda x: function(x.to(KIND)).cpu(), [x]) for _ in range(2))
    assert same_bits(first, second)
    assert_all_accurate(first, step(function, in_float64([x])))
    assert (gkt.report().count(), gkt.report().count(f"{name}_backward")) == (2, 2)
    assert (gpu.readings, (tmp_path / "cache").exists()) == (0, False)


def test_deterministic_mode_ignores_a_verdict_of_the_clock(gpu):
    assert pool() == ""
    with deterministic():
        assert pool() == "deterministic mode, in which no clock may choose"


@pytest.fixture
def inductor(gpu, monkeypatch):
    """In Inductor's place, the graph as it is. Gives each call's graph and settings."""
    calls = []
    monkeypatch.setattr(
        "torch._inductor.compile",
        lambda module, inputs, settings: calls.append((module.code, settings)) or module.forward,
    )
    torch.compiler.reset()
    return calls


@pytest.mark.parametrize(("seconds", "fused"), [(0.5, 2), (0.9, 0)])
def test_the_back_end_fuses_what_clearly_beats_inductor(gpu, inductor, seconds, fused):
    gpu.seconds, stock = seconds, Block().to(KIND)
    model = gkt.fuse(copy.deepcopy(stock))
    model.compile(backend="gradkernels", mode="reduce-overhead", fullgraph=True)
    assert_trains_alike(model, stock, randn(2, 4, 2, 3, 4))
    *rivals, (graph, settings) = inductor
    assert [(it.count("batch_norm("), "silu" in it) for it, _ in rivals] == [(1, True), (1, False)]
    assert (graph.count("batch_norm("), settings) == (2 - fused, {"triton.cudagraphs": True})
    assert reasons()["norm"] == ("" if fused else "slower in its trial")


@pytest.mark.parametrize(
    ("shape", "dynamic", "reason"),
    [
        ((2, 4, 6), True, "sizes that vary"),
        ((2, 4, 3, 3), False, "Inductor chooses the layout of images"),
    ],
)
def test_the_back_end_leaves_inductor_the_whole_graph(gpu, inductor, shape, dynamic, reason):
    function = torch.compile(
        lambda x: functional.group_norm(x, 2).relu(),
        backend="gradkernels",
        dynamic=dynamic,
        options={"max-autotune": False},
    )
    function(randn(*shape))
    ((graph, settings),) = inductor
    assert ("group_norm" in graph, settings) == (True, {"max_autotune": False})
    assert (reasons(), gpu.launches) == ({"norm": reason}, 0)


def test_the_back_end_needs_the_users_wish_even_for_inductor(gpu, inductor, monkeypatch):
    monkeypatch.delenv("GRADKERNELS_GPU")
    x = randn(2, 4, 6).detach()
    y = torch.compile(lambda x: functional.group_norm(x, 2).relu(), backend="gradkernels")(x)
    torch.testing.assert_close(y, functional.group_norm(x, 2).relu())
    assert (reasons(), inductor, gpu.launches) == ({"norm": UNWISHED}, [], 0)


@pytest.mark.stress
def test_inductor_itself_is_raced_and_then_calls_the_kernels(gpu, monkeypatch):
    from torch import _inductor

    monkeypatch.setattr(_inductor, "compile", spy := mock.Mock(wraps=_inductor.compile))
    torch.compiler.reset()
    stock = Block().to(KIND)
    (model := copy.deepcopy(stock)).compile(backend="gradkernels", fullgraph=True)
    assert_trains_alike(model, stock, randn(2, 4, 2, 3, 4))
    assert (gkt.report().count("norm"), gkt.report().count("norm_grad")) == (4, 4)
    assert spy.call_count == 3, "each norm's rival, and then the whole graph"
