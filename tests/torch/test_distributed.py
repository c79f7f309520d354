"""DistributedDataParallel on two ranks against one process. As a script, this file is a rank."""

import contextlib
import datetime
import os
import socket
import subprocess
import sys

import torch
from torch import distributed, nn

import gradkernels.torch as gkt

RANKS = 2


def model_and_batch():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv3d(8, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.AvgPool3d(2)),
        nn.ConvTranspose3d(16, 16, 4, 2),
    )
    return model, torch.randn(2 * RANKS, 8, 16, 16, 16)


def gradients(model, x):
    model(x).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def run_rank(rank, folder):
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(minutes=5), RANKS, rank
    )
    model, batch = model_and_batch()
    with gkt.enable():
        parallel = nn.parallel.DistributedDataParallel(gkt.fuse(model))
        results = gradients(parallel, batch.chunk(RANKS)[rank])
    assert gkt.report().count(ran_on="PyTorch") == 0, gkt.report()
    distributed._DEFAULT_FIRST_BUCKET_BYTES = 1000  # So Dynamo cuts the graph at each layer.
    compiled = torch.compile(model_and_batch()[0], backend="gradkernels")
    model = nn.parallel.DistributedDataParallel(compiled, bucket_cap_mb=0.01)
    before = gkt.report().count("convolution")
    results += gradients(model, batch.chunk(RANKS)[rank])
    assert gkt.report().count("convolution") == before + 2, gkt.report()
    torch.save(results, f"{folder}/{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path):
    from tests.support.checks import assert_all_accurate, same_bits

    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(RANKS):
            command = [sys.executable, __file__, str(rank), tmp_path]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(600) for rank in ranks] == [0] * RANKS
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS))
    model, batch = model_and_batch()
    assert same_bits(first, second)
    assert_all_accurate(first, gradients(model.double(), batch.double()) * 2)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
