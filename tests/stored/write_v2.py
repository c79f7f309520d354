"""Writes `v2/` with the release of format version 2. Later code must never rewrite those files.

From the root of a checkout, with the `models` and `dev` extras installed:

    release=$(mktemp -d)
    git archive 7e24328 src | tar -x -C "$release"
    PYTHONPATH="$release/src" python -m tests.stored.write_v2

`<name>.expected.pt` is as in `write_v1.py`. For the graph it holds the release's own results.
"""

import inspect
import pickle
from pathlib import Path

import torch
from torch import nn

import gradkernels.torch as gkt
from gradkernels._core.arrays import Array, ArrayOrShape
from gradkernels._core.operator import OPERATORS
from tests.stored.write_v1 import exported, randomised, write_expected

FOLDER = Path(__file__).parent / "v2"


class EveryOperator(nn.Module):
    """Calls each registered operator on the example in its declaration."""

    def __init__(self):
        super().__init__()
        self.calls, self.inputs = [], []
        for function, operator in OPERATORS.items():
            parameters, attributes, places = inspect.signature(function).parameters, {}, {}
            for name, value in operator.example(1).items():
                if parameters[name].annotation not in (Array, Array | None, ArrayOrShape):
                    attributes[name] = value
                elif name == "indices":
                    attributes[name] = torch.zeros(value, dtype=torch.int64)
                else:
                    places[name] = len(self.inputs)
                    self.inputs.append(torch.randn(value) / 2 + (name == "rstd"))
            self.calls.append((operator.name, attributes, places))

    def forward(self, *inputs):
        results = [
            torch.ops.gradkernels._broadcast(inputs[0].flatten()[:3], [2, 3, 4], torch.float)
        ]
        for name, attributes, places in self.calls:
            tensors = {key: inputs[place] for key, place in places.items()}
            found = getattr(torch.ops.gradkernels, name)(**attributes, **tensors)
            results.append(found if isinstance(found, torch.Tensor) else found[0])
        return tuple(results)


def write_graph():
    model = EveryOperator()
    program = exported(model, tuple(model.inputs))
    named = {node.target.name() for node in program.graph.nodes if hasattr(node.target, "name")}
    defined = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("gradkernels::")}
    assert defined <= named
    program.example_inputs = None
    torch.export.save(program, FOLDER / "operators.pt2")
    leaves = [tensor.clone().requires_grad_() for tensor in model.inputs]
    results = model(*leaves)
    cotangents = [torch.randn(result.shape) for result in results]
    torch.autograd.backward(results, cotangents)
    expected = {
        "state_dict": {},
        "inputs": model.inputs,
        "cotangents": cotangents,
        "results": [result.detach() for result in results],
        "input_gradients": [leaf.grad for leaf in leaves],
        "parameter_gradients": {},
    }
    torch.save(expected, FOLDER / "operators.expected.pt")


def write_models():
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanResidualBlock
    from monai.networks.blocks import UnetResBlock

    def padded(rank, mode):
        return getattr(nn, f"Conv{rank}d")(4, 4, 3, padding=1, padding_mode=mode)

    def sequential():
        return nn.Sequential(
            *(padded(3, "replicate"), nn.GroupNorm(2, 4), nn.SiLU(), nn.Flatten(2, 3)),
            *(padded(2, "reflect"), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten(2, 3)),
            padded(1, "circular"),
        )

    x = torch.randn(2, 4, 3, 5, 4)
    for name, model in {
        "sequential": sequential(),
        "traced": sequential(),
        "monai_block": UnetResBlock(3, 4, 2, 3, 1, ("instance", {"affine": True})),
        "wan_block": WanResidualBlock(4, 4),
    }.items():
        write_expected(name, randomised(model), (x,), folder=FOLDER)
        gkt.fuse(model)
        stored = torch.fx.symbolic_trace(model) if name == "traced" else model
        torch.save(stored, FOLDER / f"{name}.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    write_graph()
    write_models()
    public = {name: getattr(gkt, name) for name in gkt.__all__}
    (FOLDER / "public_names.pickle").write_bytes(pickle.dumps(public))
