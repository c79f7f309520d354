"""`gradkernels info` and `gradkernels warmup`."""

import os
import subprocess
import sys

import gradkernels as gk
from gradkernels._cpu import target


def test_info_describes_the_target_the_threads_and_the_cache(command, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADKERNELS_CACHE_DIR", str(tmp_path))
    gk.set_num_threads(7)
    with target.use(lanes=4):
        status, out, _ = command("info")
    assert status == 0
    assert "vector width  4 × float32\nthreads       7 (" in out
    assert f"{tmp_path} (0 kernels)" in out


def test_info_says_how_to_get_the_gpu_back_end(command, uninstall):
    uninstall("triton")
    assert "Triton is not installed. PyTorch's CUDA and ROCm builds" in command("info").out
    uninstall("torch")
    assert 'pip install ".[gpu]"' in command("info").out


def test_after_warmup_another_process_compiles_nothing(tmp_path):
    def python(*arguments):
        environment = os.environ | {"GRADKERNELS_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    layer = ["group-norm", "x=2,8,6,6", "groups=2", "--dtypes=float16", "--layouts=first"]
    out = python("-m", "gradkernels", "warmup", *layer)
    kernels = set(tmp_path.iterdir())
    assert kernels
    assert f"{len(kernels)} of them new" in out
    python(
        "-c",
        """import numpy as np, gradkernels as gk
x, gamma = np.ones((3, 8, 7, 5), np.float16), np.ones(8, np.float16)
y, mean, rstd = gk.group_norm_swish(x, gamma, gamma, 2)
gk.group_norm_swish_grad(y, mean, rstd, x, gamma, gamma, 2, activate=False)""",
    )
    assert set(tmp_path.iterdir()) == kernels


def test_warmup_refuses_a_cache_that_it_cannot_write(command, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADKERNELS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    status, _, err = command("warmup")
    assert status == 2
    assert "Set GRADKERNELS_CACHE_DIR" in err
