"""The whole-model suites."""

import itertools
import json
import re
import sys
import time
from unittest import mock

import pytest
import torch
from torch import nn

import gradkernels.torch as gkt
from gradkernels._bench.accelerator import Accelerator
from gradkernels._bench.networks import NETWORK_SUITES, Network
from tests.torch import card

SAMPLE = 8, 16, 16, 16


def small_model():
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.AvgPool3d(2), nn.GroupNorm(2, 8))
    nn.init.zeros_(model[3].weight)
    return model


def test_a_step_is_checked_timed_and_weighed(command, monkeypatch, tmp_path):
    inputs = []

    def predict(model, x):
        inputs.append((len(x), x.is_contiguous(), torch.is_autocast_enabled("cpu")))
        return model(x)

    small = Network((2, *SAMPLE), small_model, predict, is_inner=False)
    monkeypatch.setitem(NETWORK_SUITES["models"].entries, "small", small)
    status, out, _ = command("bench models --layer small --json", tmp_path / "report.json")
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert status == 0
    assert "eager peak" in out
    assert "serial" in out
    assert [(result["dtype"], result["layout"]) for result in results] == [
        (dtype, layout) for dtype in ("float32", "bfloat16") for layout in ("first", "last")
    ]
    assert set(inputs) == {(2, first, half) for first in (True, False) for half in (True, False)}
    activation_bytes = torch.empty(2, *SAMPLE).nbytes
    for result in results:
        assert 0 < result["error"] < 1e-3
        assert 0 <= result["serial_share"] <= 1
        for peak in result["peak_bytes"], result["peer_peak_bytes"]["eager"]:
            assert activation_bytes < peak < 20 * activation_bytes

    ran = gkt.report().count("avg_pool3d")
    assert ran > 0
    nn.AvgPool3d(2)(torch.ones(2, *SAMPLE))
    assert gkt.report().count("avg_pool3d") == ran, "the overrides stayed in place"


def test_compiled_inference_races_a_runtime(command, monkeypatch, tmp_path):
    small = Network((1, *SAMPLE), lambda: small_model()[:3], is_inner=False)
    monkeypatch.setitem(NETWORK_SUITES["inference"].entries, "small", small)
    words = (
        "bench inference --layer small --route compile --dtypes float32 --peers eager,onnxruntime"
    )
    before = gkt.report().count("group_norm_swish")
    status, out, _ = command(f"{words} --json", tmp_path / "report.json")
    first, last = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (status, first["direction"], "inference: forward" in out) == (0, "forward", True)
    assert [list(it["peer_seconds"]) for it in (first, last)] == [
        ["eager", "onnxruntime"],
        ["eager"],
    ]
    assert 0 < first["error"] < 1e-5
    assert gkt.report().count("group_norm_swish") > before


class Event:
    """A card's event, on the host's clock."""

    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


@pytest.fixture
def _backend_flags():
    """The command sets cuDNN's for good, which PyTorch forbids once its test kit is imported."""
    allowing = getattr(torch.backends, "__allow_nonbracketed_mutation")
    with torch.backends.cudnn.flags(enabled=True), allowing():
        yield


@pytest.mark.usefixtures("_backend_flags")
def test_a_step_on_a_gpu_comes_with_its_routes(command, monkeypatch, tmp_path):
    """Without a card, the CPU plays one."""
    if card.KIND == "cpu":
        module = mock.Mock(Event=Event, memory_allocated=lambda: 1, max_memory_allocated=lambda: 9)
        device = Accelerator("cpu", module, False)
        device.peak = device.bandwidth = lambda *_: 1e9
        monkeypatch.setattr("gradkernels._cli.bench._device", lambda *_: device)
    small = Network((2, 8, 4, 4, 4), lambda: small_model()[:3], is_inner=False)
    monkeypatch.setitem(NETWORK_SUITES["gpu-training"].entries, "small", small)
    words = "bench gpu-training --layer small --device cuda --layouts first --peers eager --json"
    with card.scripted(tmp_path):
        status, out, _ = command(f"{words} {tmp_path / 'report.json'} --dtypes float32")
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (status, 0 < result["error"] < 1e-4, result["peak_bytes"] > 0) == (0, True, True)
    assert re.search("group_norm_swish_grad +gradkernels +1\n", out)
    assert "needs --device cuda" in command("bench gpu-training")[2]


def test_a_runtime_is_refused_outside_inference(command):
    status, _, error = command("bench bicubic --peers openvino")
    assert (status, "only in the suites of inference" in error) == (2, True)


def test_inductor_is_refused_for_layers_and_without_a_compiler(command, monkeypatch, tmp_path):
    status, _, error = command("bench bicubic --peers inductor")
    assert (status, "only whole networks" in error) == (2, True)
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))
    status, _, error = command("bench thin-inference --peers inductor")
    assert (status, "needs a C++ compiler" in error, "CXX" in error) == (2, True, True)


@pytest.mark.parametrize("suite", ["thin-inference", "thin-training"])
def test_inductor_gets_images_channels_last_and_is_frozen_in_inference(
    command, monkeypatch, tmp_path, suite
):
    """The compiler is a stand-in that notes how it is called: the real one takes many seconds."""
    compiled, calls = [], set()

    def note(model, inputs):
        calls.add((inputs[0].is_contiguous(), torch._inductor.config.freezing))

    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(
        nn.Module, "compile", lambda it, **_: compiled.append(it.register_forward_pre_hook(note))
    )
    small = Network((1, 8, 6, 6), lambda: nn.AvgPool2d(3))
    monkeypatch.setitem(NETWORK_SUITES[suite].entries, "small", small)
    words = f"bench {suite} --layer small --dtypes float32 --peers inductor --json"
    status, out, _ = command(words, tmp_path / "report.json")
    assert (status, len(compiled), calls) == (0, 1, {(False, suite == "thin-inference")})
    assert not torch._inductor.config.freezing
    assert "inductor 1st s" in out
    for result in json.loads((tmp_path / "report.json").read_text())["results"]:
        assert min(result["first_seconds"], result["peer_first_seconds"]["inductor"]) > 0


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("ResNet-50", 25_557_032), ("EfficientNet-B0", 5_288_548), ("MobileNetV3", 5_483_032),
     ("ConvNeXt-nano", 15_593_560)],
)  # fmt: skip
def test_each_classifier_has_as_many_parameters_as_in_timm(name, parameters):
    network = NETWORK_SUITES["thin-inference"].entries[name]
    with torch.device("meta"):
        model = network.build().eval()
        assert model(torch.empty(network.x)).shape == (1, 1000)
    assert sum(it.numel() for it in model.parameters()) == parameters


@pytest.mark.parametrize("name", NETWORK_SUITES["inference"].entries)
def test_each_network_takes_its_input(name):
    network = NETWORK_SUITES["inference"].entries[name]
    with torch.device("meta"):
        assert len(network.predict(network.build().eval(), torch.empty(network.x))) == 1


@pytest.mark.stress
@pytest.mark.parametrize("name", NETWORK_SUITES["gpu-training"].entries)
def test_each_full_size_network_takes_its_input(name):
    network = NETWORK_SUITES["gpu-training"].entries[name]
    with torch.device("meta"):
        assert len(network.predict(network.build(), torch.empty(network.x))) == network.x[0]


@pytest.mark.parametrize("name", NETWORK_SUITES["models"].entries)
def test_each_model_takes_its_input(name):
    network = NETWORK_SUITES["models"].entries[name]
    for package in network.packages:
        pytest.importorskip(package)
    with torch.device("meta"):
        y = network.predict(network.build(), torch.empty(network.x))
    assert (len(y), *y.shape[2:]) == (2, *network.x[2:])


@pytest.mark.parametrize("name", NETWORK_SUITES["awkward"].entries)
def test_each_awkward_layer_takes_its_inputs(name):
    network = NETWORK_SUITES["awkward"].entries[name]
    first, second = itertools.islice(network.steps(), 2)
    assert len(set(first + second)) == network.shapes_per_step * (1 if network.recur else 2)
    with torch.device("meta"):
        for shape in first[:5]:
            assert len(network.build()(torch.empty(shape))) == shape[0]
