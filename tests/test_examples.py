"""The scripts in examples/."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GRADIENTS = (
    "conv3d_backprop_filter",
    "avg_pool3d_grad",
    "resize_bicubic_grad",
    "group_norm_swish_grad",
)


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_three_ways(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    errors = dict(re.findall(r"(\S+) +error against float64: (\S+)", capsys.readouterr().out))
    assert list(errors) == ["plain", "two-phase", "graph"]
    assert all(float(error) <= 1e-5 for error in errors.values())


def check_training(output, plot):
    losses = {
        name: [float(loss) for loss in re.findall(rf"^{name} +step .* loss (\S+)", output, re.M)]
        for name in ("PyTorch", "gradkernels")
    }
    first, last = losses["gradkernels"]
    assert last < first / 2
    assert [first, last] == pytest.approx(losses["PyTorch"], rel=1e-3)
    assert re.search(r"convolution_backward +gradkernels", output)
    assert plot.read_bytes().startswith(b"\x89PNG")


def training(plot):
    return [str(ROOT / "examples" / "train.py"), "--steps=10", "--size=8", f"--plot={plot}"]


def test_training_follows_stocks_loss_curve(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", training(tmp_path / "loss.png"))
    runpy.run_path(sys.argv[0], run_name="__main__")
    check_training(capsys.readouterr().out, tmp_path / "loss.png")


def test_the_flax_unet_learns(monkeypatch, capsys):
    script = str(ROOT / "examples" / "flax_unet.py")
    monkeypatch.setattr(sys, "argv", [script, "--steps=12", "--size=8"])
    runpy.run_path(script, run_name="__main__")
    losses = [float(it) for it in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.stress
def test_training_under_torchrun(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    done = subprocess.run(
        [
            *torchrun,
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            *training(tmp_path / "a.png"),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    check_training(done.stdout, tmp_path / "a.png")
