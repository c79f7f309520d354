"""Marking a module as fused, and giving its class's methods a branch for marked modules.

    def forward(self, x):                    # was: return self.act(self.norm(x))
        if "_gradkernels_fused" in self.__dict__:
            return self._gradkernels_fused.in_turn([self.norm, self.act], x)
        else:
            return self.act(self.norm(x))

Only a method's code is exchanged. The class and the function stay the same objects, so a program
that compares types or patches methods finds what it would without `fuse`, and an unmarked module of
the same class runs the statements that it always ran.
"""

import ast
import copy
import sys
import weakref
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from gradkernels.torch._fuse import chain, layers, residuals, roles, source, waits, written
from gradkernels.torch._fuse.dataflow import MARK, Roles
from gradkernels.torch._ops.spellings import MODULES, NO_GAIN

_served: weakref.WeakKeyDictionary[FunctionType, Roles] = weakref.WeakKeyDictionary()
"""The roles that each method has been rewritten for. Modules of one class may differ in them."""


class Mark:
    """The attribute of a fused module, through which its rewritten methods reach the library.

    Making one rewrites the methods of `kind`, and so does unpickling it in another process. Pickles
    name this class, so its place and its arguments never change.
    """

    in_turn, shortcut = staticmethod(chain.in_turn), staticmethod(chain.shortcut)
    waiting, settled = staticmethod(waits.waiting), staticmethod(waits.settled)
    past, plus, ended = (
        staticmethod(waits.past),
        staticmethod(waits.plus),
        staticmethod(waits.ended),
    )
    bound = layers.Bound

    def __init__(self, kind: type[nn.Module], found: Iterable[tuple[str, str]]) -> None:
        self.kind, self.roles = kind, frozenset(found)
        for method in source.methods_of(kind) if self.roles else ():
            _add_chains(method, self.roles)
        learn(kind)
        if (known := layers.fusable(kind)) and known.gain_alone is not NO_GAIN:
            _add_shortcut(known.method)

    def __reduce__(self) -> tuple[Any, ...]:
        """The pickle, with the class looked up anew: a notebook may have reloaded its module."""
        kind = getattr(sys.modules.get(self.kind.__module__), self.kind.__qualname__, None)
        return Mark, (kind if isinstance(kind, type) else self.kind, sorted(self.roles))


torch.serialization.add_safe_globals([Mark])  # It changes what no method computes.


def learn(kind: type) -> None:
    """Enter a class in `MODULES`, if its source writes one of the operators out."""
    if not layers.fusable(kind) and (found := written.fusable(kind)):
        MODULES[kind] = found


def _if_marked(method: FunctionType, tree: ast.FunctionDef, body: str = "pass") -> ast.If:
    """A statement that runs `body` for a marked module. Tracebacks place it at the method's top."""
    receiver = method.__code__.co_varnames[0]
    statement = ast.parse(f"if {MARK!r} in getattr({receiver}, '__dict__', ()):\n {body}").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, tree.body[0])
    assert isinstance(statement, ast.If)
    return statement


def _add_chains(method: FunctionType, found: Roles) -> None:
    served = _served.get(method, frozenset())
    if found <= served or (tree := source.tree_of(method)) is None:
        return
    _served[method], branch = served | found, _if_marked(method, tree)
    branch.orelse = copy.deepcopy(tree.body)
    if residuals.rewrite(tree, source.code_of(method), served | found):
        branch.body, tree.body = tree.body, [branch]
        source.replace_code(method, tree)


def _add_shortcut(method: FunctionType) -> None:
    """Let a method first offer its call to the mark's `shortcut`, which may decline with None."""
    if method not in _served and (tree := source.tree_of(method)):
        _served[method], code = frozenset(), method.__code__
        arguments = ", ".join(code.co_varnames[: code.co_argcount])
        call = f"{code.co_varnames[0]}.{MARK}.shortcut({arguments})"
        offer = f"if (result := {call}) is not None: return result"
        tree.body.insert(0, _if_marked(method, tree, offer))
        source.replace_code(method, tree)


def mark(module: nn.Module) -> None:
    """Mark the module, if it has anything to fuse."""
    kind = parametrize.type_before_parametrizations(module)  # The other one cannot be pickled.
    if (found := roles.roles_in(module)) or layers.gain_alone(module):
        vars(module)[MARK] = Mark(kind, found)
