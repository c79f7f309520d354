"""A cache of transformed filters, so that inference need not pack the same filter on every call.

Nothing cheaper than the bytes tells whether a filter has changed: `weight.data += 1` leaves its
address and its version as they were. So each call compares them with a copy.
"""

import threading
from collections.abc import Hashable
from dataclasses import dataclass

from gradkernels._core.arrays import NumpyArray, empty_bytes

_MOST_BYTES = 16 << 20
"""One cache's capacity. Past the last-level cache, reading a filter is no faster than making it."""

_FORGOTTEN_AFTER = 4096
"""Requests after which an unused item is dropped. Layers must not evict each other in turn."""


@dataclass
class Item:
    """Memory for a transformed filter."""

    memory: NumpyArray
    size: int
    """The bytes of `memory` and of `made_from` together."""
    made_from: bytes = b""
    """A copy of the filter's bytes; empty unless `memory` is complete."""
    last_request: int = 0


class FilterCache:
    """The transformed filters of one thread."""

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
    cache: FilterCache | None = None


current = _Current()
"""The cache in use. A front end sets one while this thread's filters are likely to come again."""
