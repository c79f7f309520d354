"""`gradkernels bench`."""

import argparse
import os
import sys
from pathlib import Path

from _gradkernels_hook import VARIABLE
from gradkernels._bench import benchmark
from gradkernels._bench.layers import GRAD
from gradkernels._bench.peers import PEERS
from gradkernels._cli.selection import add_selection, list_of, selected

SUMMARY = "check the operators against float64, and time them beside their peers"

_EXAMPLES = """examples:
  gradkernels bench --quick
  gradkernels bench bicubic --peers eager,jax --chart bicubic.png
  gradkernels bench conv3d x=2,64,24,24,24 out_channels=64 kernel=3 padding=1
  gradkernels bench models --peers eager,compile
  gradkernels bench inference --route compile --dtypes float32"""


def _thread_count(word: str) -> int:
    if not (word.isdecimal() and 1 <= int(word) <= 1024):
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to 1024, got {word!r}")
    return int(word)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser, [GRAD])
    add, parser.epilog = parser.add_argument, f"{parser.epilog}\n\n{_EXAMPLES}"
    add(
        "--peers",
        type=list_of(PEERS, empty="none"),
        metavar="LIST",
        help=f"of {','.join(PEERS)}, or none; default: eager, in inference the runtimes too",
    )
    add(
        "--route",
        choices=("eager", "compile"),
        default="eager",
        help="how models get the kernels: enable() and fuse, or torch.compile",
    )
    add("--threads", type=_thread_count, metavar="N", help="for us and the peers alike")
    add(
        "--device", choices=("cpu", "cuda", "npu"), default="cpu", help="cuda runs full model sizes"
    )
    add("--tf32", action="store_true", help="on a GPU, allow it in float32, for us and cuDNN alike")
    add("--quick", action="store_true", help="one layer of each suite, in float32")
    add("--json", type=Path, metavar="FILE", help="write every figure")
    add("--chart", type=Path, metavar="FILE", help="draw the speed-ups, as .png, .svg or .pdf")
    add("--list", action="store_true", help="show the suites and their layers, and run nothing")


def run(given: argparse.Namespace) -> int:
    """Run the benchmark. The exit status is 1 if a result is wrong."""
    os.environ.pop(VARIABLE, None)  # Or PyTorch would race with our kernels under it.
    if given.list:
        print(benchmark.listing())
        return 0
    options = benchmark.Options(
        given.device, given.peers, given.threads, given.json, given.chart, given.route, given.tf32
    )
    if benchmark.run(selected(given)._replace(quick=given.quick), options):
        return 0
    print("gradkernels bench: some results are too far from float64", file=sys.stderr)
    return 1
