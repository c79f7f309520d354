"""Taking from PyTorch the small steps that each norm leaves in a graph for training.

Those are the copies of its parameters, the updates of its running statistics, and its counter's.
Each would cost more in the dispatcher than a small layer's kernel takes, and would cut a stretch.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from gradkernels._core.recording import Recorder
from gradkernels._ops.normalisation.running import blend
from gradkernels.torch import _report
from gradkernels.torch._graph import nodes
from gradkernels.torch._graph.nodes import Kernel, value
from gradkernels.torch._ops.spellings import BEFORE_RUNNING, ops

aten = torch.ops.aten

_NORMS = ops.norm.default, ops._residual_norm.default, ops.group_norm_swish.default


@dataclass(frozen=True, kw_only=True)
class Blend(Kernel):
    """Of (found, share, running, kept): running = found · share + running · kept. Or a copy."""

    name: str = "norm_vectors"
    gives_activation = False

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) == 1:
            return arguments[0].clone()
        found, share, running, kept = arguments
        return running.mul_(kept).add_(found, alpha=share)

    def run(self, recorder: Recorder, *arguments: Any) -> Any:
        if len(arguments) == 1:
            return recorder.run_as_it_is(blend(arguments[0], 1.0))
        found, share, running, kept = arguments
        call = blend(found, float(share), running, float(kept))
        return recorder.run_as_it_is(call, is_in_place=True)


def _is_vector(node: Any) -> bool:
    return nodes.is_for_kernels(node) and nodes.equal(value(node).stride(), [1])


def _is_alone(*parts: fx.Node) -> bool:
    return all(len(it.users) == 1 for it in parts)


def _update(copy: Any) -> Any:
    """The node whose value `copy` writes to an input, if only one other step reads either."""
    kept, new = copy.args[:2]
    is_plain = not (copy.users or copy.kwargs) and kept.op == "placeholder" and len(kept.users) == 2
    return new if is_plain and _is_alone(new) and nodes.alike(kept, new) else None


def _blend_in_place(copy: Any, total: Any) -> None:
    """Replace `running.copy_(running * kept + share * found)`, where a norm found that."""
    running, (scaled, found), share = copy.args[0], total.args, total.kwargs.get("alpha", 1)
    if scaled.target is not aten.mul.Tensor or scaled.args[0] is not running:
        return
    is_found = _is_vector(found) and any(it.target in _NORMS for it in found.all_input_nodes)
    is_plain = _is_vector(running) and not isinstance(value(kept := scaled.args[1]), Tensor)
    if is_found and is_plain and _is_alone(scaled):
        copy.graph.erase_node(copy)
        nodes.replace(total, Blend(), found, share, running, kept)
        copy.graph.erase_node(scaled)


def take_over(graph: fx.Graph) -> None:
    """Give the vectors' steps to the kernels, and count all batches in one call at the end."""
    counters = []
    for node in list(graph.nodes):
        if node.target is aten.clone.default and _is_vector(node) and _is_vector(node.args[0]):
            if any(user.target in _NORMS for user in node.users):
                node.target, node.kwargs = Blend(), {}
        elif node.target is aten.copy_.default and (total := _update(node)):
            if total.target is not aten.add.Tensor:
                continue
            is_step = total.args == (node.args[0], 1) and not total.kwargs
            if is_step and value(total).dtype == torch.int64:
                counters.append(node.args[0])
                graph.erase_node(node)
                graph.erase_node(total)
            else:
                _blend_in_place(node, total)
    if counters:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(aten._foreach_add_.Scalar, (counters, 1))


_report.operators.add(Blend.name)
BEFORE_RUNNING.insert(0, take_over)  # Before the pass that would make chains of these steps.
