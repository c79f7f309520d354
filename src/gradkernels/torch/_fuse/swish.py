"""The places where a GroupNorm and its SiLU become the module `GroupNormSwish`.

Programs can see that module, so these places keep it. They need it for nothing else: a pair that is
not replaced here is fused where it is called, like any other.
"""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from gradkernels.torch import _internals
from gradkernels.torch._functional.activation import Activation
from gradkernels.torch._fuse import dataflow, layers, source
from gradkernels.torch._modules import AutoencoderBlock, EmbeddingActivation, GroupNormSwish

_NORMS = "norm1", "norm2"
_BLOCKS = {
    "diffusers.ResnetBlock2D": ("nonlinearity", 2),
    "diffusers.TemporalResnetBlock": ("nonlinearity", 3),
    "diffusers.CogVideoXResnetBlock3D": ("nonlinearity", 2),
    "diffusers.HunyuanVideoResnetBlockCausal3D": ("nonlinearity", None),
    "monai.DiffusionUNetResnetBlock": ("nonlinearity", 2),
    "monai.ResBlock": ("act", None),
}
"""Each block's activation, and the rank of the time embedding that goes through it too, if any."""

_AUTOENCODER_FORWARD = """
h = x
h = self.norm1(h)
h = F.silu(h)
h = self.conv1(h)
h = self.norm2(h)
h = F.silu(h)
h = self.conv2(h)
x = self.nin_shortcut(x)
return x + h
"""
"""What MONAI's AEKLResBlock must compute for `AutoencoderBlock` to stand in for it."""


def _is_replaceable(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not _internals.has_hooks(module)


def _is_group_norm(module: nn.Module | None) -> bool:
    if type(module) is not nn.GroupNorm or not _is_replaceable(module):
        return False
    affine = {name for name in ("weight", "bias") if getattr(module, name) is not None}
    return affine == set(module.state_dict()) == set(dict(module.named_parameters()))


def _swish_scale(module: nn.Module | None) -> float | None:
    """s if the module computes z * sigmoid(s * z)."""
    match module is not None and _is_replaceable(module) and layers.computed_by(module):
        case Activation("swish", float(scale)):
            return scale
    return None


def _replace_norm(parent: nn.Module, name: str, swish_scale: float) -> None:
    """A new module on the same parameters: the old one may be in use elsewhere, unactivated."""
    norm = getattr(parent, name)
    attributes = norm.num_groups, norm.num_channels, norm.eps, norm.affine
    fused = GroupNormSwish(*attributes, device="meta", swish_scale=swish_scale)
    for parameter in "weight", "bias":
        delattr(fused, parameter)
        fused.register_parameter(parameter, getattr(norm, parameter))
    setattr(parent, name, fused.train(norm.training))


def _replace_neighbours(sequence: nn.Module) -> None:
    for (first, norm), (second, activation) in itertools.pairwise(_internals.children(sequence)):
        if _is_group_norm(norm) and (scale := _swish_scale(activation)) is not None:
            _replace_norm(sequence, first, scale)
            # This slot has no other caller, even if the module in it has.
            setattr(sequence, second, nn.Identity().train(sequence.training))


def _can_run(branch: list[ast.stmt], test: ast.expr, outcome: bool, block: nn.Module) -> bool:
    """False if the block's configuration rules the branch out, or a GroupNorm would refuse it."""
    match test, branch:
        case _, [ast.Assign(_, ast.Call(ast.Attribute(_, "norm1" | "norm2"), [_, _, *_])), *_]:
            return False
        case ast.Compare(ast.Attribute(ast.Name("self"), name), [ast.Eq()], [ast.Constant(it)]), _:
            return bool(getattr(block, name, None) == it) == outcome
    return True


def _reachable(body: list[ast.stmt], block: nn.Module) -> Iterator[ast.AST]:
    for statement in body:
        if not isinstance(statement, ast.If):
            yield statement
            continue
        yield statement.test
        for branch, outcome in (statement.body, True), (statement.orelse, False):
            if _can_run(branch, statement.test, outcome, block):
                yield from _reachable(branch, block)


def _only_follows_norms(block: Any, activation: str, has_embedding: bool) -> bool:
    """Whether the norms feed the activation alone, and it takes nothing else but the embedding."""
    forward = type(block).forward
    roles = {(f"self.{name}", dataflow.NORM) for name in _NORMS}
    roles.add((f"self.{activation}", dataflow.ACTIVATION))
    tree = source.tree_of(forward)
    if tree is None or not dataflow.rewrite(tree, forward.__code__, frozenset(roles)):
        return False
    text = "\n".join(map(ast.unparse, _reachable(tree.body, block)))
    text = re.sub(rf"{dataflow.IN_TURN}\(\w+, self\.norm[12], self\.{activation}\)", "", text)
    text = re.sub(rf"self\.{activation}\(t?emb\)", "", text) if has_embedding else text
    return not re.search(rf"\.(norm1|norm2|{activation})\b", text)


def _has_plain_norms(block: nn.Module) -> bool:
    return all(_is_group_norm(getattr(block, name, None)) for name in _NORMS)


def _replace_in_block(block: nn.Module, activation: str, embedding_rank: int | None) -> None:
    shared = dict(_internals.children(block)).get(activation)
    scale = _swish_scale(shared)
    if shared is None or scale is None or not _has_plain_norms(block):
        return
    if _only_follows_norms(block, activation, embedding_rank is not None):
        for name in _NORMS:
            _replace_norm(block, name, scale)
        rest = EmbeddingActivation(shared, embedding_rank) if embedding_rank else nn.Identity()
        rest.training = shared.training
        setattr(block, activation, rest)


def _replace_autoencoder_block(block: Any) -> None:
    """Fuse MONAI's AEKLResBlock. Its SiLU is a call and not a child, so `forward` has to change."""
    tree = source.tree_of(type(block).forward) if _has_plain_norms(block) else None
    if tree and "\n".join(map(ast.unparse, tree.body)) == _AUTOENCODER_FORWARD.strip():
        for name in _NORMS:
            _replace_norm(block, name, 1.0)
        block.__class__ = AutoencoderBlock


def replace_pairs(module: nn.Module) -> None:
    """Put `GroupNormSwish` among the module's children, if it is one of these places."""
    kind = type(module)
    if isinstance(module, nn.Sequential) and kind.forward is nn.Sequential.forward:
        _replace_neighbours(module)
    elif block := _BLOCKS.get(layers.qualified(kind)):
        _replace_in_block(module, *block)
    elif layers.qualified(kind) == "monai.AEKLResBlock":
        _replace_autoencoder_block(module)
