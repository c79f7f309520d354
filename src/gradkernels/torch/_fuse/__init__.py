"""`fuse`: one kernel in the place of a normalisation and the activation after it.

Every module keeps its class and its children. What changes is the method that calls the two layers:
for a module that `fuse` has marked, `act(norm(x))` becomes `in_turn([norm, act], x)`. That means
the same whatever the layers are, and looks at them anew on each call. So a wrong guess about what a
layer is costs only speed.
"""

from typing import TypeVar

from torch import nn

from gradkernels._core.arguments import flag
from gradkernels._core.errors import invalid
from gradkernels.torch._fuse import marks
from gradkernels.torch._fuse.account import account

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, *, verbose: bool = False) -> Model:
    """Run each normalisation that feeds only an activation as one kernel with it; return `model`.

    That covers group, instance, batch, layer and RMS norm before any activation of `norm`'s, in
    an `nn.Sequential` or in any module's own methods. The first three also take a residual that is
    added in between. Convolutions whose `padding_mode` is not "zeros" then pad as they read.
    The model's modules, their classes and their parameters stay, and a call that anything watches,
    such as a hook, runs layer by layer as before.
    With `verbose` it prints what it fused, what it left, and why.

    Raises:
        InvalidArgumentError: `model` is not an `nn.Module`, or `verbose` not a bool.

    Example:
        >>> model = fuse(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()), verbose=True)
        layer  class      is
        0      GroupNorm  fused  with swish
    """
    if not isinstance(model, nn.Module):
        raise invalid("model", type(model).__name__, "be a torch.nn.Module")
    verbose = flag("verbose", verbose)
    for kind in {type(module) for module in model.modules()}:
        marks.learn(kind)
    for module in model.modules():
        marks.mark(module)
    if verbose:
        print(account(model))
    return model
