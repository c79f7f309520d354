"""The contract between the dispatcher and a back end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeAlias

from gradkernels._core.arrays import Form
from gradkernels._core.dtypes import DType


class Buffer(NamedTuple):
    """A dense, aligned array as a kernel will find it."""

    slot: int
    """Its index among the addresses given to `Plan.run`."""
    dtype: DType
    channels_last: bool


class Caution(IntEnum):
    """Which shortcuts a plan may take. Each level rules out more than the one before."""

    NONE = 0
    DIRECT = 1
    """No Winograd: each result is a sum of its own terms."""
    STRICT = 2
    """No Winograd, and no products with zeros that only fill a tile: they turn infinity to NaN."""


@dataclass(frozen=True)
class Setting:
    """All that a plan depends on besides its problem."""

    buffers: dict[str, Buffer]
    """The call's arrays, by port name. Absent inputs and unwanted results are left out."""
    threads: int
    forced: bool
    """Whether the caller named the implementation, which then declines only what it cannot do."""
    device: str | None = None
    """torch's name for where the arrays are; None for NumPy arrays."""
    caution: Caution = Caution.NONE


class Plan(Protocol):
    """An immutable recipe that owns no scratch memory and runs on the buffers it is given."""

    @property
    def tiling(self) -> str:
        """A description of how the work is cut up, which `explain` prints."""

    @property
    def workspace_bytes(self) -> int:
        """The bytes of scratch memory that `run` needs."""

    @property
    def fallback(self) -> Caution | None:
        """If set, `run` may raise `DeclinedError` for values that need a plan of this caution."""

    def run(self, addresses: Sequence[int], workspace: int) -> None:
        """Compute the results. `workspace` is the address of scratch memory on a cache line."""


Implementations: TypeAlias = Mapping[str, Callable[[Any, Setting], Plan]]
"""Planners by name, the preferred first. Each returns a plan, or raises `DeclinedError`."""


class Stage(NamedTuple):
    """An array that is copied to or from `offset` in the workspace, where its form is `dense`."""

    name: str
    slot: int
    form: Form
    dense: Form
    offset: int
    is_result: bool


class BackEnd(Protocol):
    """What one kind of device offers for one kind of problem."""

    @property
    def implementations(self) -> Implementations:
        """The planners for the problem."""

    def staged(self, plan: Plan, stages: Sequence[Stage], plan_offset: int) -> Plan:
        """`plan` with the `stages` copied in and out. Its own scratch moves to `plan_offset`."""

    def zeros(self, results: dict[int, Form], device: str | None) -> Plan:
        """The plan that fills the arrays in these slots with zeros."""


class BackEnds(NamedTuple):
    """Where an operator's implementations are. Each function imports them, on first use."""

    cpu: Callable[[], Implementations]
    gpu: Callable[[], BackEnd] | None = None
