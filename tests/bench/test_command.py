"""`gradkernels bench`, from its command line to its table, JSON and chart."""

import json
import math

import numpy as np
import pytest
import torch

import gradkernels as gk
from gradkernels._bench import chart, peers
from gradkernels._bench.device import Device
from gradkernels._bench.results import StepResult

POOL = "bench avg-pool x=2,3,4,6,8 kernel=2 --dtypes float32"


@pytest.fixture
def report(command, tmp_path):
    """Runs a command line that must succeed, and returns its JSON and its table."""

    def run(line):
        outcome = command(f"{line} --json", tmp_path / "report.json")
        assert outcome.status == 0, outcome.err
        return json.loads((tmp_path / "report.json").read_text()), outcome.out

    return run


@pytest.mark.parametrize(
    ("layer", "functions"),
    [
        (
            "conv3d x=2,4,4,5,6 out_channels=3 kernel=3 padding=1",
            ["conv3d_backprop_filter", "conv3d", "conv3d_backprop_input"],
        ),
        ("avg-pool x=2,3,4,6,8 kernel=2", ["avg_pool3d_grad", "avg_pool3d"]),
        ("avg-pool x=2,3,6,8 kernel=2", ["avg_pool2d_grad", "avg_pool2d"]),
        ("bicubic x=2,3,6,8 size=9,11", ["resize_bicubic_grad", "resize_bicubic"]),
        ("group-norm x=2,6,5,4 groups=2", ["group_norm_swish_grad", "group_norm_swish"]),
    ],
)
def test_every_function_races_in_both_layouts(report, layer, functions):
    found, table = report(f"bench {layer} --dtypes float32 --directions grad,forward,input-grad")
    ran = [(result["function"], result["layout"]) for result in found["results"]]
    assert ran == [(function, layout) for function in functions for layout in ("first", "last")]
    for result in found["results"]:
        assert result["layer"] == layer
        assert result["error"] < 1e-5
        assert list(result["peer_seconds"]) == ["eager"]
        assert f"custom: {result['function']}\n" in table


def test_the_figures_follow_from_each_other(report):
    found, table = report(POOL)
    first, last = found["results"]
    assert first["traffic_bytes"] == 4 * (2 * 3 * 4 * 6 * 8) * 9 // 8
    assert first["share_of_limit"] == first["copy_seconds"] / first["seconds"]
    speedups = [r["peer_seconds"]["eager"] / r["seconds"] for r in (first, last)]
    (summary,) = found["summaries"]
    assert summary["geometric_mean"] == pytest.approx(math.sqrt(math.prod(speedups)))
    assert summary["worst"] == min(speedups)
    assert f"{min(speedups):.2f}x  {summary['worst_case']}" in table


def test_hifloat8_runs_where_the_library_takes_it(report):
    layer = "conv3d x=1,4,4,5,6 out_channels=3 kernel=3"
    found, _ = report(f"bench {layer} --dtypes hifloat8 --layouts last --directions grad,forward")
    (result,) = found["results"]
    assert (result["function"], result["dtype"]) == ("conv3d_backprop_filter", "hifloat8")
    assert result["flops"] == 2 * (2 * 3 * 4) * 27 * 4 * 3


def test_a_named_layer_is_found_by_part_of_its_name(report):
    found, _ = report("bench --layer GLOB --quick --layouts last --peers none")
    assert [(r["suite"], r["name"], r["dtype"]) for r in found["results"]] == [
        ("avg-pool", "global", "float32")
    ]


def test_threads_bind_the_peer_too(report):
    found, _ = report(f"{POOL} --threads 3")
    assert gk.get_num_threads() == torch.get_num_threads() == 3
    assert found["machine"]["hardware"].endswith("3 threads")


def test_without_torch_it_runs_alone(command, uninstall):
    uninstall("torch")
    status, out, err = command(POOL)
    assert status == 0
    assert "of limit" in out
    assert "speed-up" not in out
    assert 'pip install ".[bench]"' in err


def test_a_peer_without_the_type_runs_in_float32(report):
    found, _ = report(POOL.replace("float32", "bfloat16"))
    assert all("eager" in result["peer_seconds"] for result in found["results"])


def test_a_failing_peer_is_left_out_with_its_reason(command, monkeypatch):
    def broken(*_):
        raise RuntimeError("no compiler\nand a long story")

    monkeypatch.setitem(peers.PEERS, "compile", peers.PEERS["compile"]._replace(ways=broken))
    status, _, err = command(f"{POOL} --peers eager,compile")
    assert (status, err) == (0, "compile is left out where it fails: no compiler\n")


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_result_fails_the_run(command, monkeypatch, tmp_path, factor):
    right = Device.expected
    monkeypatch.setattr(Device, "expected", lambda *arguments: factor * right(*arguments))
    status, out, _ = command(f"{POOL} --json", tmp_path / "report.json")
    assert (status, out.count("WRONG")) == (1, 2)
    assert "NaN" not in (tmp_path / "report.json").read_text()


@pytest.mark.parametrize(
    ("rivals", "title"), [("eager", "Speed-up over PyTorch eager"), ("none", "Share of the")]
)
def test_the_chart_names_what_it_shows(command, tmp_path, rivals, title):
    assert command(f"{POOL} --peers {rivals} --chart", tmp_path / "chart.svg").status == 0
    drawing = (tmp_path / "chart.svg").read_text()
    assert title in drawing
    assert "custom: gradient" in drawing


def test_the_chart_of_models_has_a_bar_for_each_peer_that_ran(tmp_path):
    def raced(name, **peers):
        unused = 0, {}, 0, 0, {}
        return StepResult("inference", "step", name, "float32", "first", 2, peers, 0, 1, *unused)

    results = [raced("U-Net", eager=4, openvino=3), raced("VAE", eager=16)]
    chart.draw(results, "a CPU", tmp_path / "chart.svg")
    drawing = (tmp_path / "chart.svg").read_text("utf-8")
    for text in "2.0×", "8.0×", "geometric mean 4.0×, 1.5× (1 of them)", "over OpenVINO", "U-Net":
        assert text in drawing


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("bench conv", "there is no suite 'conv'; choose from conv-3x3x3"),
        ("bench --layer nothing", "no layer matches"),
        ("bench bicubic --directions input-grad", "no layer matches"),
        ("bench --dtypes float64", "'float64' is not one of float32"),
        ("bench --peers deterministic", "the peers on cpu are eager, compile, jax"),
        ("bench --threads 0", "from 1 to 1024"),
        ("bench --json no/such/folder.json", "in an existing folder"),
        ("bench --chart chart.txt", "must end in .png"),
        ("bench x=1,2,3", "a layer must start with one of conv3d"),
        ("bench conv3d", "missing x, out_channels, kernel"),
        ("bench bicubic x=1,1,4,4 scale=2", "unexpected 'scale=2'; the form is: bicubic x= size="),
        ("bench bicubic x=1,4,4 size=2", "x must have 4 axes"),
        ("bench bicubic x=1,0,4,4 size=2", "x must be comma-separated integers from 1"),
        ("bench bicubic x=1,1,4,4 size=2,2,2", "size must have 1 or 2 numbers"),
        ("bench bicubic x=1,1,4,4 size=2 antialias=1", "must be true or false"),
        ("bench bicubic x=1,1,4,4 size=99999999", "GiB of memory that"),
        ("bench group-norm x=999999999,999999999,999999999 groups=1", "GiB of memory that"),
        ("bench group-norm x=1,6,4 groups=4", "groups must divide x's 6 channels"),
        ("bench group-norm x=1,6,4 groups=1,2", "groups must be an integer"),
        ("bench avg-pool x=1,1,4,4 kernel=2 padding=2", "padding must"),
        ("bench conv3d x=1,1,2,2,2 out_channels=1 kernel=3", "must fit in x"),
        ("warmup models", "no layer matches"),
    ],
)
def test_a_bad_command_line_is_refused_before_anything_runs(command, line, message):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("package", "options", "extra"),
    [
        ("torch", "--peers eager", "bench"),
        ("matplotlib", "--chart chart.png", "bench"),
        ("jax", "--peers jax", "jax"),
        ("monai", "models", "models"),
        ("torch", "--device cuda", "gpu"),
    ],
)
def test_a_missing_extra_gives_its_command(command, uninstall, package, options, extra):
    uninstall(package)
    status, _, err = command(f"bench {options}")
    assert status == 2
    assert f'needs {package}: run `pip install ".[{extra}]"`' in err


def test_cuda_is_refused_without_a_gpu(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, _, err = command("bench --device cuda")
    assert status == 2
    assert "--device cuda needs a GPU" in err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_races_every_peer(report):
    layer = "conv3d x=2,16,8,8,8 out_channels=16 kernel=3"
    with torch.backends.cudnn.flags(enabled=True):
        found, _ = report(f"bench {layer} --device cuda --dtypes float16 --layouts last")
    assert list(found["results"][0]["peer_seconds"]) == ["eager", "compile", "deterministic"]
