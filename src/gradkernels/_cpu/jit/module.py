"""The LLVM module being written, as text."""

import itertools
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gradkernels._cpu.target import Target

_tracing = threading.local()


@dataclass
class _Function:
    variables: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)


class Module:
    """Collects the functions of one kernel."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.globals: dict[Hashable, str] = {}
        """Declarations and constants, each under a key that keeps it from appearing twice."""
        self.outlined: dict[Hashable, str] = {}
        """The name of each outlined function, by what it was specialised on."""
        self._finished: list[str] = []
        self._open: list[_Function] = []
        self._numbers = itertools.count()

    def name(self, prefix: str) -> str:
        """A name that nothing else in the module has."""
        return f"{prefix}{next(self._numbers)}"

    def write(self, line: str) -> None:
        """Append to the innermost open function."""
        self._open[-1].body.append(line)

    def variable(self, type_name: str) -> str:
        """The address of a new local variable, which LLVM will keep in a register if it can."""
        name = self.name("%var")
        self._open[-1].variables.append(f"{name} = alloca {type_name}")
        return name

    @contextmanager
    def function(self, head: str) -> Iterator[None]:
        """Open a function that returns nothing. `head` stands between `define` and attributes."""
        self._open.append(_Function())
        yield
        function = self._open.pop()
        lines = [f"define {head} #0 {{", *function.variables, *function.body, "ret void", "}"]
        self._finished.append("\n".join(lines))

    def __str__(self) -> str:
        # No calls to memset for short rows, and no splitting of 512-bit vectors in two.
        attributes = 'noinline nounwind "no-builtins" "min-legal-vector-width"="512"'
        parts = [*self.globals.values(), *self._finished, f"attributes #0 = {{ {attributes} }}"]
        return "\n".join(parts)


@contextmanager
def tracing(target: Target) -> Iterator[Module]:
    """Make a new module the one that this thread's traced operations write to."""
    _tracing.module = Module(target)
    try:
        yield _tracing.module
    finally:
        del _tracing.module


def current() -> Module:
    """The module that this thread is tracing."""
    module: Module = _tracing.module
    return module
