"""The matrix product under every convolution kernel, and its register tile.

The left matrix is never stored as such: its element (row, k) lies at rows[row] + steps[k]. With
one table for a brick's positions and one for the taps and channels, that is a convolution.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from gradkernels._core.arrays import CACHE_LINE, NumpyArray
from gradkernels._core.dtypes import DType
from gradkernels._cpu import target
from gradkernels._cpu.ahead import Ahead, Fetcher
from gradkernels._cpu.indexing import ceil_div, even_step, grid, round_up
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Var,
    Vector,
    branch,
    cases,
    fma,
    loop,
    maximum,
    minimum,
    module,
    outlined,
    pinned,
    select,
    splat,
    vector_lanes,
    when,
)
from gradkernels._cpu.pairs import add_products
from gradkernels._cpu.program import table

SHORT_SUM = 128
"""The most terms that are added up in a register. So many rows of a panel fit in 32 KiB."""

ROW_MULTIPLE = 2
"""A tile has an even number of rows. Of an odd number, the last is computed twice."""

MOST_ROWS = 8
"""Enough sums to hide the multiply-add's latency, and few enough to have a pointer each."""

MOST_COLUMNS = 4
"""Vectors in a row of a tile, with 32 registers."""

_UNROLLED = 4
"""Steps in one turn of a tile's main loop."""


class Lanes(Enum):
    """What the lanes of a vector run along. Every element of the result is a vector."""

    COLUMNS = auto()
    """The left's elements are scalars and the right's are vectors."""
    ROWS = auto()
    """The left's are vectors and the right's are scalars."""
    DEPTH = auto()
    """Both are vectors, and the caller adds up each result's lanes."""


class Gathered(NamedTuple):
    """The left matrix."""

    memory: Pointer
    rows: Pointer
    places: Pointer
    """For each row, the row of the result that it makes."""
    row_count: int
    steps: Pointer
    depth: int

    @staticmethod
    def of(memory: Pointer, rows: NumpyArray, steps: NumpyArray) -> "Gathered":
        """A plan's matrix, from the offsets of its rows and along its depth."""
        places = np.minimum(np.arange(round_up(len(rows), ROW_MULTIPLE)), len(rows) - 1)
        tables = table(rows[places]), table(places), len(places), table(steps)
        return Gathered(memory, *tables, len(steps))


class Panels(NamedTuple):
    """The right matrix or the result: blocks of columns side by side. All three are strides."""

    memory: Pointer
    panel: int
    row: int
    column: int


def panel_width(lanes: Lanes, columns: int) -> int:
    """The columns of a register tile, for a matrix that has `columns` in all."""
    return even_step(columns, _most_columns(lanes, target.current().registers))


def _most_columns(lanes: Lanes, registers: int) -> int:
    """With 16 registers, 6 × 2 leaves one to spare. Thin layers need 4 × 3's fewer left loads."""
    return MOST_COLUMNS if registers == 32 else 2 if lanes is Lanes.COLUMNS else 3


def _tile_rows(columns: int, registers: int) -> int:
    """Besides the sums, a row of the right matrix and one element of the left take registers."""
    rows = min((registers - columns - 1) // columns, MOST_ROWS)
    return rows - rows % ROW_MULTIPLE


@dataclass(frozen=True)
class Arithmetic:
    """What is compiled into a product."""

    lanes: Lanes
    in_pairs: bool = False
    """Both factors hold pairs of bfloat16."""

    def add_product(self, a: Vector, b: Vector, sum_: Vector) -> Vector:
        return (add_products if self.in_pairs else fma)(a, b, sum_)


class Product(NamedTuple):
    """result = left × right, in panels of `width` columns."""

    arithmetic: Arithmetic
    left: Gathered
    right: Panels
    result: Panels
    width: int
    columns: int = 0
    """A plan leaves it to `on`."""
    bias: int = 0
    """The address of a row of vectors that a fresh result starts from, or 0."""

    @property
    def lanes(self) -> Lanes:
        return self.arithmetic.lanes

    def on(self, left: Pointer, right: Pointer, result: Pointer, outputs: int) -> "Product":
        """The same product of matrices that lie elsewhere, for so many scalar columns."""
        return self._replace(
            left=self.left._replace(memory=left),
            right=self.right._replace(memory=right),
            result=self.result._replace(memory=result),
            columns=ceil_div(outputs, vector_lanes() if self.lanes is Lanes.COLUMNS else 1),
        )


@outlined
def multiply(product: Product, fresh: bool, ahead: Ahead) -> None:
    """Add the product to its result, or if `fresh`, overwrite that.

    Each element is summed in order of k, in equal parts of at most `SHORT_SUM`. The lines `ahead`
    are fetched meanwhile.
    """
    arithmetic, left, right, result, width, columns, bias = product
    lanes, registers = arithmetic.lanes, module.current().target.registers
    part = even_step(left.depth, SHORT_SUM)
    panels, parts = ceil_div(columns, width), ceil_div(left.depth, part)
    for panel, index in grid(panels, parts):
        first = index * part
        sums = result._replace(memory=result.memory + panel * result.panel)
        biases = Pointer.to(DType.FLOAT32, bias) + panel * width * vector_lanes()
        starts = (first == 0) & fresh
        earlier = _Addends(
            select(starts, select(bias == 0, 0, biases.integer()), sums.memory.integer()),
            select(starts, 0, result.row),
        )
        operands = (
            left._replace(steps=left.steps + first, depth=minimum(part, left.depth - first)),
            right._replace(memory=right.memory + (panel * right.panel + first * right.row)),
            sums,
            earlier,
            ahead.share(panel * parts + index, panels * parts),
        )
        count = minimum(width, columns - panel * width)
        for known in cases(count, range(_most_columns(lanes, registers), 0, -1)):
            _multiply_panel(_Tile(arithmetic, _tile_rows(known, registers), known), *operands)


class _Addends(NamedTuple):
    """What a tile's sums are added to as they are stored. At address 0, nothing."""

    address: int
    row: int


@dataclass(frozen=True)
class _Tile:
    arithmetic: Arithmetic
    rows: Const[int]
    columns: Const[int]


@outlined
def _multiply_panel(
    tile: _Tile, left: Gathered, right: Panels, result: Panels, addends: _Addends, ahead: Ahead
) -> None:
    def compute(tile: _Tile, first_row: int, ahead: Ahead | None) -> None:
        sums = _tile_sums(tile, left._replace(rows=left.rows + first_row), right, ahead)
        _store(tile, sums, left.places + first_row, result, addends)

    tiles, rest = left.row_count // tile.rows, left.row_count % tile.rows
    for index in loop(tiles):
        compute(tile, index * tile.rows, ahead.share(index, tiles))
    with when(rest > 0):
        for rows in cases(rest, range(ROW_MULTIPLE, tile.rows, ROW_MULTIPLE)):
            compute(replace(tile, rows=rows), tiles * tile.rows, None)


def _tile_sums(
    tile: _Tile, left: Gathered, right: Panels, ahead: Ahead | None
) -> list[list[Vector]]:
    """The register tile: rows of the right matrix stay in registers while the left's go by."""
    lanes = tile.arithmetic.lanes
    rows = [left.memory + left.rows[row] for row in range(tile.rows)]
    column = {Lanes.ROWS: 1, Lanes.DEPTH: right.column}.get(lanes, vector_lanes())
    sums = [[Var(splat(0.0)) for _ in range(tile.columns)] for _ in range(tile.rows)]

    def element(memory: Pointer, offset: int, is_scalar: bool) -> Vector:
        return splat(memory[offset]) if is_scalar else memory.load(offset)

    def step(k: int) -> None:
        line, offset = right.memory + k * right.row, left.steps[k]
        held = [element(line, c * column, lanes is Lanes.ROWS) for c in range(tile.columns)]
        for row, own in zip(rows, sums, strict=True):
            factor = element(row, offset, lanes is Lanes.COLUMNS)
            for other, sum_ in zip(held, own, strict=True):
                sum_.value = pinned(tile.arithmetic.add_product(factor, other, sum_.value))

    done = 0
    if ahead:
        following = minimum(ahead.following, left.depth)
        for k in loop(following):
            Pointer.to(DType.FLOAT32, ahead.start + k * CACHE_LINE).prefetch(0)
            step(k)
        if tile.columns == 1:  # Loads limit such a tile, so it has no slots for a fetcher's spills.
            done = minimum(following + ahead.listed, left.depth)
            for k in loop(following, done):
                ahead.fetch(k - following)
                step(k)
            for line in loop(done - following, ahead.listed):
                ahead.fetch(line)
        else:
            done = left.depth - (left.depth - following) % _UNROLLED
            turns = (done - following) // _UNROLLED
            fetcher = Fetcher(ahead, ceil_div(ahead.listed, maximum(turns, 1)))
            for k in loop(following, done, _UNROLLED):
                fetcher.fetch()
                for i in range(_UNROLLED):
                    step(k + i)
            fetcher.fetch()
    for k in loop(done, left.depth):
        step(k)
    return [[sum_.value for sum_ in row] for row in sums]


def _store(
    tile: _Tile, sums: list[list[Vector]], places: Pointer, result: Panels, addends: _Addends
) -> None:
    """Two rows may be the same one, so both read their addends before either is stored."""
    column = result.column if tile.arithmetic.lanes is Lanes.ROWS else vector_lanes()
    earlier = Pointer.to(DType.FLOAT32, addends.address)
    for adds in branch(addends.address != 0):
        for first in range(0, tile.rows, ROW_MULTIPLE):
            totals = []
            for row in range(first, first + ROW_MULTIPLE):
                line, other = result.memory + places[row] * result.row, places[row] * addends.row
                for c, sum_ in enumerate(sums[row]):
                    total = earlier.load(other + c * column) + sum_ if adds else sum_
                    totals.append((line + c * column, total))
            for place, total in totals:
                place.store(0, total)
