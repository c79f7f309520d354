"""Memory that compiled graphs use again in inference, from layer to layer and from call to call.

Fresh memory has to be faulted in, which takes about as long as a normalisation does.
"""

import contextlib
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import cast

import torch
from torch import Tensor

from gradkernels._core import filter_cache, replay
from gradkernels._core.arrays import Allocator
from gradkernels.torch import _internals

_FEWEST_BYTES = 256 << 10
"""The smallest block that is worth pooling. The C library keeps smaller ones mapped by itself."""

_MOST_KEPT_BYTES = 1 << 30
"""The most idle memory that a pool keeps from one call to the next."""

_numbers = itertools.count(1)


class Pool:
    """Storages, each of which is idle while no tensor refers to it.

    It never holds more bytes than were once in use at the same time.
    """

    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []
        self._most, self.number = 0, next(_numbers)
        self.filters = filter_cache.FilterCache()

    def maker(self, allocator: Allocator, may_be_larger: bool) -> Callable[[], Tensor]:
        """The function that gives a tensor as `allocator` does, in idle memory if there is some."""
        if allocator.bytes < _FEWEST_BYTES or allocator.form.device != "cpu":
            return allocator.maker()
        return functools.partial(_allocate, allocator, may_be_larger)

    def allocate(self, allocator: Allocator, may_be_larger: bool) -> Tensor:
        """A tensor in the smallest idle storage that suits, or else in a new one."""
        idle, size = list(filter(_internals.is_idle, self._storages)), allocator.bytes
        most = math.inf if may_be_larger else size
        if fitting := [it for it in reversed(idle) if size <= it.nbytes() <= most]:
            return cast("Tensor", allocator.on(min(fitting, key=torch.UntypedStorage.nbytes)))
        self._most = max(self._most, _bytes(self._storages) - _bytes(idle) + size)
        self._shrink(idle, self._most - size)
        tensor: Tensor = allocator.array()
        self._storages.append(tensor.untyped_storage())
        return tensor

    def _shrink(self, idle: list[torch.UntypedStorage], most: int) -> None:
        while idle and _bytes(self._storages) > most:
            dropped = idle.pop(0)
            self._storages = [it for it in self._storages if it is not dropped]

    def settle(self) -> None:
        """End a call: the storages that are still in use belong to the caller from now on."""
        self._storages = list(filter(_internals.is_idle, self._storages))
        self._shrink(list(self._storages), _MOST_KEPT_BYTES)


def _bytes(storages: list[torch.UntypedStorage]) -> int:
    return sum(storage.nbytes() for storage in storages)


class _Current(threading.local):
    pool: Pool | None = None


current = _Current()
"""Where this thread's replayed calls take their results from, if not from the system."""


@_internals.untraced
def _allocate(allocator: Allocator, may_be_larger: bool) -> Tensor:
    assert current.pool
    return current.pool.allocate(allocator, may_be_larger)


@_internals.untraced
def current_number() -> int:
    """A number for this thread's pool that no other pool has had; 0 if it has none."""
    return current.pool.number if current.pool else 0


class Pools:
    """The pools that no thread is using. They live as long as any compiled graph does."""

    _shared: "weakref.ref[Pools] | None" = None

    def __init__(self) -> None:
        self._spare: list[Pool] = []

    @classmethod
    def shared(cls) -> "Pools":
        """The one set of pools for all graphs, since a model with graph breaks has many."""
        pools = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(pools)
        return pools

    def clear(self) -> None:
        """Free all that the pools hold."""
        self._spare.clear()
        replay.forget_routes()  # They hold the filters.

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Make a spare pool this thread's current one."""
        try:
            pool = self._spare.pop()
        except IndexError:
            pool = Pool()
        outer, current.pool = current.pool, pool
        try:
            yield
        finally:
            current.pool = outer
            pool.settle()
            self._spare.append(pool)
