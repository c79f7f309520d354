"""Keeping what a plan makes of its filter from one call to the next, for inference.

Nothing cheaper than the bytes tells whether a filter has changed: `weight.data += 1` leaves its
address and its version as they were. So each call compares them with a copy.
"""

import threading
from collections.abc import Hashable
from dataclasses import dataclass

from gradkernels._core.arrays import NumpyArray, empty_bytes

_MOST_BYTES = 16 << 20
"""More would seldom still be in the last-level cache, and be no faster to read than to make."""

_FORGOTTEN_AFTER = 4096
"""Requests. Until then an item keeps its room, or layers that take turns would evict each other."""


@dataclass
class Item:
    """Memory for a transformed filter."""

    memory: NumpyArray
    size: int
    """With the copy."""
    made_from: bytes = b""
    """The filter; empty unless `memory` is complete."""
    last_request: int = 0


class Shelf:
    """The items of one thread."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Item] = {}
        self._requests = 0

    def item(self, key: Hashable, filter_bytes: int, transformed_bytes: int) -> Item | None:
        """The item under `key`, which is made if need be; None if there is no room."""
        self._requests += 1
        if key not in self._items:
            oldest, size = self._requests - _FORGOTTEN_AFTER, filter_bytes + transformed_bytes
            self._items = {k: it for k, it in self._items.items() if it.last_request > oldest}
            if size + sum(it.size for it in self._items.values()) > _MOST_BYTES:
                return None
            self._items[key] = Item(empty_bytes(transformed_bytes), size)
        self._items[key].last_request = self._requests
        return self._items[key]


class _Current(threading.local):
    shelf: Shelf | None = None


current = _Current()
"""A front end sets it while this thread's filters are likely to come again."""
