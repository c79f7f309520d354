"""Our operators' formulas for `FlopCounterMode`, registered once the program has imported it.

`torch.utils.flop_counter` imports Triton, which reads settings that a program may yet change.
"""

import copy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, cast

_COUNTER = "torch.utils.flop_counter"

_formulas: dict[object, Callable[..., int]] = {}


def register(operator: object, formula: Callable[..., int]) -> None:
    """Count an operator's calls by `formula`, which gets their arguments and `out_val`."""
    _formulas[operator] = formula
    if counter := sys.modules.get(_COUNTER):
        counter.flop_registry[operator] = formula


class _ImportHook:
    """A finder that adds the formulas to the counter's module, right after that has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _COUNTER:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (it.find_spec(name, path, target) for it in later)))
        spec.loader = copy.copy(loader := spec.loader)  # It may serve other modules too.

        def exec_module(module: Any) -> None:
            loader.exec_module(module)
            module.flop_registry.update(_formulas)

        spec.loader.exec_module = exec_module
        return cast("ModuleSpec", spec)


sys.meta_path.insert(0, _ImportHook())
