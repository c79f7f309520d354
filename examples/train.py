"""Train a small 3D denoiser twice, on stock PyTorch and on the kernels, and plot both loss curves.

python examples/train.py
torchrun --nproc-per-node 2 examples/train.py
"""

import argparse
import contextlib
import os
import statistics
import time

import torch
from matplotlib.figure import Figure
from torch import distributed, nn

import gradkernels.torch

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def denoiser(width=32):
    def block(layer):
        return nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), layer)

    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv3d(1, width, 3, padding=1),
        block(nn.Conv3d(width, width, 3, padding=1)),
        nn.AvgPool3d(2),
        block(nn.Conv3d(width, width, 3, padding=1)),
        block(nn.ConvTranspose3d(width, width, 2, stride=2)),
        block(nn.Conv3d(width, 1, 3, padding=1)),
    )


def batch(step, size):
    """Smooth random volumes, with and without noise. Each rank gets its own."""
    generator = torch.Generator().manual_seed(step * RANKS + RANK)
    coarse = torch.randn(2, 1, 4, 4, 4, generator=generator)
    clean = nn.functional.interpolate(coarse, size, mode="trilinear")
    return clean + 0.5 * torch.randn(clean.shape, generator=generator), clean


def train(name, model, steps, size):
    """Return each step's loss, and a label with the median time of a step."""
    if RANKS > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    losses, times = [], []
    for step in range(1, steps + 1):
        noisy, clean = batch(step, size)
        start = time.perf_counter()
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(noisy), clean)
        loss.backward()
        optimiser.step()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
        if RANK == 0 and (step % 10 == 0 or step in (1, steps)):
            print(f"{name:11} step {step:3}/{steps}  loss {losses[-1]:.5f}", flush=True)
    return losses, f"{name}, {1e3 * statistics.median(times):.0f} ms a step"


def plot(curves, path):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for (losses, label), style in zip(curves, ("-", "--"), strict=True):
        axes.semilogy(range(1, len(losses) + 1), losses, style, label=label)
    axes.set(xlabel="step", ylabel="mean squared error")
    axes.legend()
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--size", type=int, default=24, help="voxels along each axis, even")
    parser.add_argument("--plot", default="loss.png", help="where to write the curves")
    options = parser.parse_args()
    if options.steps < 1 or options.size < 4 or options.size % 2:
        parser.error("--steps must be at least 1, and --size even and at least 4")

    with contextlib.ExitStack() as cleanup:
        if RANKS > 1:
            distributed.init_process_group("gloo")
            cleanup.callback(distributed.destroy_process_group)
        stock = train("PyTorch", denoiser(), options.steps, options.size)
        with gradkernels.torch.enable():
            model = gradkernels.torch.fuse(denoiser())
            ours = train("gradkernels", model, options.steps, options.size)

    if RANK == 0:
        plot((stock, ours), options.plot)
        print(gradkernels.torch.report(), stock[1], ours[1], f"wrote {options.plot}", sep="\n")


if __name__ == "__main__":
    main()
