"""A cache of transformed filters, so that inference need not pack the same filter on every call.

Nothing cheaper than the bytes tells whether a filter has changed: `weight.data += 1` leaves its
address and its version as they were. So each call compares them with a copy.
"""

import weakref
from collections.abc import Hashable

from gradkernels._core.arrays import NumpyArray, empty_bytes

_MOST_BYTES = 16 << 20
"""The size of one cache. More would seldom stay in the processor's, and so gain nothing."""


class FilterCache:
    """The memory of one thread's transformed filters. An item lasts while a replay refers to it."""

    def __init__(self) -> None:
        self._items: weakref.WeakValueDictionary[Hashable, NumpyArray] = (
            weakref.WeakValueDictionary()
        )

    def item(self, key: Hashable, size: int) -> NumpyArray | None:
        """The `size` bytes under `key`, or None for lack of room. A new item's first word is 1."""
        found = self._items.get(key)
        if found is None and size + sum(map(len, self._items.values())) <= _MOST_BYTES:
            found = self._items[key] = empty_bytes(size)
            found[:8].view("int64")[0] = 1
        return found
