"""The LLVM module being written, as text. It holds one function."""

import itertools
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from gradkernels._cpu.target import Target

_tracing = threading.local()


class Module:
    """The text of one LLVM function, which returns nothing, and of the globals that it needs."""

    def __init__(self, target: Target, name: str, parameters: str) -> None:
        self.target = target
        self.globals: dict[Hashable, str] = {}
        """Declarations and constants, each under a key that keeps it from appearing twice."""
        self.function = name
        self.callees: dict[int, str] = {}
        """The address of each function that this one calls, and the variable that will hold it."""
        self._head = f"define void @{name}({parameters}) #0 {{"
        self._variables: list[str] = []
        self._body: list[str] = []
        self._numbers = itertools.count()

    def name(self, prefix: str) -> str:
        """A name that nothing else in the module has."""
        return f"{prefix}{next(self._numbers)}"

    def write(self, line: str) -> None:
        """Append to the function."""
        self._body.append(line)

    def variable(self, type_name: str) -> str:
        """The address of a new local variable, which LLVM will keep in a register if it can."""
        name = self.name("%var")
        self._variables.append(f"{name} = alloca {type_name}")
        return name

    def link(self, address: int) -> str:
        """A global variable that the loader sets to `address`, which differs between processes."""
        name = self.callees.setdefault(address, f"callee{len(self.callees)}")
        self.globals[name] = f"@{name} = dso_local global ptr null"
        return f"@{name}"

    def __str__(self) -> str:
        # No calls to memset for short rows, and no splitting of 512-bit vectors in two.
        attributes = 'attributes #0 = { nounwind "no-builtins" "min-legal-vector-width"="512" }'
        function = self._head, *self._variables, *self._body, "ret void", "}"
        return "\n".join([*self.globals.values(), *function, attributes])


@contextmanager
def tracing(target: Target, name: str, parameters: str) -> Iterator[Module]:
    """Make a new module the one that this thread's traced operations write to."""
    outer = getattr(_tracing, "module", None)
    _tracing.module = Module(target, name, parameters)
    try:
        yield _tracing.module
    finally:
        _tracing.module = outer


def current() -> Module:
    """The module that this thread is tracing."""
    module: Module = _tracing.module
    return module
