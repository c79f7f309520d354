"""The subclass that a module takes when its methods fuse, and how that is pickled."""

import abc
import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, Generic, SupportsIndex

from torch import nn

from gradkernels.torch._functional.activation import Activation
from gradkernels.torch._fuse import channels, dataflow, norms, source
from gradkernels.torch._fuse.chain import in_turn
from gradkernels.torch._fuse.dataflow import SEQUENCE, Roles

_STOCK: dict[type, type[nn.Module]] = {}
"""The class that each fused class was made from."""

_OWN_WAYS = {"__init_subclass__", "__new__", "__call__", "__getattribute__"}
_OWN_WAYS |= {"__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__"}


def stock_class(kind: type[nn.Module]) -> type[nn.Module]:
    """The class that `kind` was made from, or `kind` if it is not a fused one."""
    return _STOCK.get(kind, kind)


def may_subclass(kind: type) -> bool:
    """Whether a subclass goes unnoticed. PyTorch's tools know its own classes by identity."""
    if kind.__module__.partition(".")[0] == "torch" and kind is not nn.Sequential:
        return False
    bases = [base for base in kind.__mro__ if base not in (nn.Module, Generic, object)]
    has_own_ways = any(_OWN_WAYS & vars(base).keys() for base in bases)
    if has_own_ways or type(kind) not in (type, abc.ABCMeta):
        return False
    codes = (code for method in _methods_in(kind) for code in source.codes_in(method.__code__))
    return not any(map(_starts_from_own_class, codes))


def _methods_in(kind: type) -> Iterator[FunctionType]:
    """A class's methods, and those that it overrides."""
    for base in kind.__mro__:
        yield from map(source.undecorated, source.methods_of(base).values())


def _starts_from_own_class(code: CodeType) -> bool:
    """Whether it has `super(type(self), self)`, which in a subclass would find the method again."""
    operands = (str(it.argval) for it in dis.get_instructions(code))
    pattern = r"\bsuper (None )?(type|\w+ __class__) "
    return "super" in code.co_names and bool(re.search(pattern, " ".join(operands)))


def told_apart(kinds: Iterable[type]) -> set[str]:
    """The names of the classes that these may compare a class with.

    That is by name, as in `type(layer) is Block`, or through a table, as in `type(layer) in KINDS`.
    """
    found: set[str] = set()
    for kind, method in ((it, method) for it in kinds for method in _methods_in(it)):
        used = {name for code in source.codes_in(method.__code__) for name in code.co_names}
        for name in used if used & {"type", "__class__"} else ():
            value = method.__globals__.get(name, inspect.getattr_static(kind, name, None))
            members = value if isinstance(value, (tuple, list, set, frozenset, dict)) else [value]
            found |= {name, *(it.__name__ for it in members if isinstance(it, type))}
    return found


def _sequential_forward() -> Callable[..., Any]:
    @functools.wraps(nn.Sequential.forward)  # TorchScript reads the source that this points to.
    def forward(self: nn.Sequential, input: Any) -> Any:
        return in_turn(input, *self)

    return forward


def _channel_norm_forward(stock: Any, spelling: channels.Spelling) -> Callable[..., Any]:
    def by_kernel(self: nn.Module, inputs: tuple[Any, ...]) -> Any:
        is_taken = len(inputs) == 1 and norms.gains(self, inputs[0])
        return channels.apply(spelling, self, inputs[0], Activation()) if is_taken else None

    def forward(self: nn.Module, *inputs: Any, **named: Any) -> Any:
        y = None if named else by_kernel(self, inputs)
        return stock.forward(self, *inputs, **named) if y is None else y

    # TorchScript reads the source that the wrapper points to, in the wrapper's own globals.
    moved = FunctionType(forward.__code__, stock.forward.__globals__, closure=forward.__closure__)
    return functools.update_wrapper(moved, stock.forward)


def _fused_methods(stock: Any, roles: Roles) -> dict[str, Callable[..., Any]]:
    if spelling := channels.spelling_of(stock):
        return {"forward": _channel_norm_forward(stock, spelling)}
    if stock.forward is nn.Sequential.forward:
        return {"forward": _sequential_forward()} if ("self", SEQUENCE) in roles else {}
    methods: dict[str, Callable[..., Any]] = {}
    for name, method in source.methods_of(stock).items():
        inner = source.undecorated(method)
        tree = source.tree_of(inner)
        if tree is not None and dataflow.rewrite(tree, inner.__code__, roles):
            methods[name] = source.recompiled(method, tree, dataflow.HELPERS)
    return methods


def fused_class(stock: type, roles: Roles) -> type[nn.Module]:
    """A subclass of the same name that computes the same; `stock` if it has nothing to fuse."""
    if not roles and not channels.spelling_of(stock):
        return stock
    return _subclass(stock, roles, *source.methods_of(stock).values())


@functools.cache
def _subclass(stock: type, roles: Roles, *current_methods: object) -> type[nn.Module]:
    """The fused class, which is made once.

    The methods are part of the key, since a program may patch a class between two models.
    """
    methods = _fused_methods(stock, roles) if may_subclass(stock) else {}
    if not methods:
        return stock

    def __reduce_ex__(self: nn.Module, protocol: SupportsIndex) -> Any:
        reduced = object.__reduce_ex__(self, 2)
        return (blank, (stock, sorted(roles)), *reduced[2:]) if type(self) is fused else reduced

    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {**names, **methods, "__reduce_ex__": __reduce_ex__, "__slots__": ()}
    fused: type[nn.Module] = type(stock)(stock.__name__, (stock,), members)
    _STOCK[fused] = stock
    if spelling := channels.spelling_of(stock):
        apply = functools.partial(channels.apply, spelling)
        norms.NORMS[fused] = norms.Norm(apply, "fused channel norm")
    return fused


def blank(stock: type, roles: list[tuple[str, str]]) -> nn.Module:
    """An empty fused module for a pickle to fill, with the methods of the source installed now.

    Pickles name this function, so its place and its arguments never change.
    """
    kind = fused_class(stock, frozenset(roles))
    return kind.__new__(kind)
