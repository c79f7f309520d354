"""Letting one kernel stand in for a normalisation and the activation after it.

The two layers stay as they are. What changes is the module that calls them: `act(norm(x))` becomes
`in_turn(x, norm, act)`, which means the same whatever the layers are, and looks at them anew on
each call. So a wrong guess about what a layer is costs only speed. What a program can notice is
that module's class, which is a subclass of the one it had.
"""

from typing import TypeVar

from torch import nn

from gradkernels._core.arguments import flag
from gradkernels._core.errors import invalid
from gradkernels.torch import _internals
from gradkernels.torch._fuse import classes, roles, swish
from gradkernels.torch._fuse.account import account
from gradkernels.torch._padded import PADDED

Model = TypeVar("Model", bound=nn.Module)


def _fuse_padding(convolution: nn.Module) -> None:
    """Let a convolution pad as it reads.

    It computes the same as before, so it may change in place wherever else it is in use.
    """
    is_changed = "_conv_forward" in vars(convolution) or _internals.has_hooks(convolution)
    if convolution.padding_mode != "zeros" and not is_changed:
        convolution.__class__ = PADDED[type(convolution)]


def _fuse_calls(module: nn.Module, told_apart: set[str]) -> None:
    stock = classes.stock_class(type(module))
    if stock.__name__ not in told_apart:
        fused = classes.fused_class(stock, roles.roles_in(module, stock))
        if fused is not stock:
            module.__class__ = fused


def fuse(model: Model, *, verbose: bool = False) -> Model:
    """Run each normalisation that feeds only an activation as one kernel with it; return `model`.

    That covers group, instance, batch and RMS norm before ReLU, LeakyReLU, PReLU, GELU or SiLU, in
    an `nn.Sequential` or in any module's own methods. The model changes in place.
    Convolutions whose `padding_mode` is not "zeros" then pad as they read, without a copy.
    Anything else stays as it is, and so does a layer that is a subclass or has hooks.
    The parameters stay the same objects under the same names, so optimisers and checkpoints hold.
    With `verbose` it prints what it fused, what it left, and why.

    Raises:
        InvalidArgumentError: `model` is not an `nn.Module`, or `verbose` not a bool.

    Example:
        >>> model = fuse(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.GroupNorm(2, 8)))
        >>> [type(layer).__name__ for layer in model]
        ['GroupNormSwish', 'Identity', 'GroupNorm']
    """
    if not isinstance(model, nn.Module):
        raise invalid("model", type(model).__name__, "be a torch.nn.Module")
    verbose = flag("verbose", verbose)
    # Leaves come first, since an RMS norm over channels is known as a norm only once it is fused.
    modules = sorted(model.modules(), key=lambda module: len(_internals.children(module)))
    told_apart = classes.told_apart({type(module) for module in modules})
    for module in modules:
        if "forward" in vars(module):
            continue
        if type(module) in PADDED:
            _fuse_padding(module)
        else:
            swish.replace_pairs(module)
            _fuse_calls(module, told_apart)
    if verbose:
        print(account(model, told_apart))
    return model
