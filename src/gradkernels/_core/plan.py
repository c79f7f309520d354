"""The contract between the dispatcher and a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from gradkernels._core.dtypes import DType

ProblemT = TypeVar("ProblemT")


class Buffer(NamedTuple):
    """A dense, aligned array as a kernel will find it."""

    slot: int
    """Its place among the addresses given to `Plan.run`."""
    dtype: DType
    channels_last: bool


@dataclass(frozen=True)
class Setting:
    """All that a plan depends on besides its problem."""

    buffers: dict[str, Buffer]
    """By port name. Absent inputs and unwanted results are left out."""
    threads: int
    forced: bool
    """The caller named this implementation, so it declines only what it cannot compute."""


class Plan(Protocol):
    """An immutable recipe that owns no scratch memory and runs on the buffers it is given."""

    @property
    def tiling(self) -> str:
        """How the work is cut up, for people."""

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that `run` needs."""

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        """Compute the results. `workspace` is the address of scratch memory on a cache line."""


@dataclass(frozen=True)
class Implementation(Generic[ProblemT]):
    """A named way to solve a kind of problem: `plan` returns a plan or raises `DeclinedError`."""

    name: str
    plan: Callable[[ProblemT, Setting], Plan]
