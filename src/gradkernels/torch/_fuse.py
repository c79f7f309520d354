"""Finding the layers of a model that one kernel can stand in for."""

import itertools
from typing import TypeVar

from torch import nn

from gradkernels._core.errors import invalid
from gradkernels.torch import _dataflow, _internals
from gradkernels.torch._modules import AutoencoderBlock, EmbeddingActivation, GroupNormSwish
from gradkernels.torch._padded import PADDED

Model = TypeVar("Model", bound=nn.Module)

_NORMS = "norm1", "norm2"
_BLOCKS = {
    "diffusers.ResnetBlock2D": ("nonlinearity", 2),
    "diffusers.TemporalResnetBlock": ("nonlinearity", 3),
    "diffusers.CogVideoXResnetBlock3D": ("nonlinearity", 2),
    "diffusers.HunyuanVideoResnetBlockCausal3D": ("nonlinearity", None),
    "monai.DiffusionUNetResnetBlock": ("nonlinearity", 2),
    "monai.ResBlock": ("act", None),
}
"""Each block's activation, and the rank of the time embedding that goes through it too, if any.

Only a block's own `forward` calls its children. A name here is not the proof that they can be
fused: `_dataflow` reads the `forward` of the installed version.
"""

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


def _name(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _is_untouched(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not _internals.has_hooks(module)


def _is_group_norm(module: nn.Module | None) -> bool:
    if type(module) is not nn.GroupNorm or not _is_untouched(module):
        return False
    affine = {name for name in ("weight", "bias") if getattr(module, name) is not None}
    return affine == set(module.state_dict()) == set(dict(module.named_parameters()))


def _swish_scale(module: nn.Module | None) -> float | None:
    """s if the module computes z * sigmoid(s * z)."""
    if module is None or not _is_untouched(module):
        return None
    if type(module) is nn.SiLU:
        return 1.0
    alpha = getattr(module, "alpha", None) if _name(type(module)) == "monai.Swish" else None
    return float(alpha) if isinstance(alpha, (int, float)) else None


def _replace_norm(parent: nn.Module, name: str, swish_scale: float) -> None:
    """A new module on the same parameters: the old one may be in use elsewhere, unactivated."""
    norm = getattr(parent, name)
    attributes = norm.num_groups, norm.num_channels, norm.eps, norm.affine
    fused = GroupNormSwish(*attributes, device="meta", swish_scale=swish_scale)
    for parameter in "weight", "bias":
        delattr(fused, parameter)
        fused.register_parameter(parameter, getattr(norm, parameter))
    setattr(parent, name, fused.train(norm.training))


def _fuse_neighbours(sequence: nn.Module) -> None:
    for (first, norm), (second, activation) in itertools.pairwise(_internals.children(sequence)):
        if _is_group_norm(norm) and (scale := _swish_scale(activation)) is not None:
            _replace_norm(sequence, first, scale)
            # This slot has no other caller, even if the module in it has.
            setattr(sequence, second, nn.Identity().train(sequence.training))


def _has_plain_norms(block: nn.Module) -> bool:
    return all(_is_group_norm(getattr(block, name, None)) for name in _NORMS)


def _fuse_block(block: nn.Module, activation: str, embedding_rank: int | None) -> None:
    shared = dict(_internals.children(block)).get(activation)
    scale = _swish_scale(shared)
    if shared is None or scale is None or not _has_plain_norms(block):
        return
    embeddings = ("temb", "emb") if embedding_rank else ()
    if _dataflow.activates_only(block, _NORMS, activation, embeddings):
        for name in _NORMS:
            _replace_norm(block, name, scale)
        rest = EmbeddingActivation(shared, embedding_rank) if embedding_rank else nn.Identity()
        rest.training = shared.training
        setattr(block, activation, rest)


def _fuse_autoencoder_block(block: nn.Module) -> None:
    """Its SiLU is a function call and not a child, so the `forward` itself has to change."""
    if _has_plain_norms(block) and _dataflow.reads(block, _AUTOENCODER_FORWARD):
        for name in _NORMS:
            _replace_norm(block, name, 1.0)
        block.__class__ = AutoencoderBlock


def _fuse_padding(convolution: nn.Module) -> None:
    """It computes the same as before, so it may change in place wherever else it is in use."""
    overridden = "_conv_forward" in vars(convolution)
    if convolution.padding_mode != "zeros" and _is_untouched(convolution) and not overridden:
        convolution.__class__ = PADDED[type(convolution)]


def fuse(model: Model) -> Model:
    """Replace each GroupNorm that feeds only a SiLU by `GroupNormSwish`, in place; return `model`.

    That covers neighbours in an `nn.Sequential`, and the residual blocks of diffusers and MONAI.
    Convolutions whose `padding_mode` is not "zeros" then pad as they read, without a copy.
    Anything else stays as it is, and so does a layer that is a subclass or has hooks.
    The parameters stay the same objects under the same names, so optimisers and checkpoints hold.

    Raises:
        InvalidArgumentError: `model` is not an `nn.Module`.

    Example:
        >>> model = fuse(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.GroupNorm(2, 8)))
        >>> [type(layer).__name__ for layer in model]
        ['GroupNormSwish', 'Identity', 'GroupNorm']
    """
    if not isinstance(model, nn.Module):
        raise invalid("model", type(model).__name__, "be a torch.nn.Module")
    for module in list(model.modules()):
        if "forward" in vars(module):
            continue
        if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
            _fuse_neighbours(module)
        elif block := _BLOCKS.get(_name(type(module))):
            _fuse_block(module, *block)
        elif _name(type(module)) == "monai.AEKLResBlock":
            _fuse_autoencoder_block(module)
        elif type(module) in PADDED:
            _fuse_padding(module)
    return model
