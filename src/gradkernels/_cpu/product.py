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
from gradkernels._cpu.ahead import Ahead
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
    minimum,
    module,
    outlined,
    splat,
    vector_lanes,
    when,
)
from gradkernels._cpu.pairs import add_products
from gradkernels._cpu.program import table

SHORT_SUM = 128
"""The most terms that are added up in a register. So many rows of a panel fit in 32 KiB."""

ROW_MULTIPLE = 2
"""A tile has an even number of rows, so a result needs room for one more."""

MOST_ROWS = 8
"""Enough sums to hide the multiply-add's latency, and few enough to have a pointer each."""


class Lanes(Enum):
    """What the lanes of a vector run along. Every element of the result is a vector."""

    COLUMNS = auto()
    """The left's elements are scalars and the right's are vectors."""
    ROWS = auto()
    """The left's are vectors and the right's are scalars."""
    DEPTH = auto()
    """Both are vectors, and the caller adds up each result's lanes."""
    DIAGONAL = auto()
    """Both are vectors, and each column has a left matrix of its own, one vector after the last."""

    @property
    def hold_columns(self) -> bool:
        """Whether the lanes of a result belong to different scalar columns."""
        return self in (Lanes.COLUMNS, Lanes.DIAGONAL)


class Gathered(NamedTuple):
    """The left matrix."""

    memory: Pointer
    rows: Pointer
    row_count: int
    steps: Pointer
    depth: int

    @staticmethod
    def of(memory: Pointer, rows: NumpyArray, steps: NumpyArray) -> "Gathered":
        """A plan's matrix, from the offsets of its rows and along its depth."""
        padded = np.resize(rows, round_up(len(rows), ROW_MULTIPLE))
        return Gathered(memory, table(padded), len(padded), table(steps), len(steps))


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
    if lanes is Lanes.DIAGONAL:
        return 1
    return 4 if registers == 32 else 2 if lanes is Lanes.COLUMNS else 3


def _tile_rows(columns: int, registers: int) -> int:
    """Besides the sums, a row of the right matrix and one element of the left take registers."""
    rows = min((registers - columns - 1) // columns, MOST_ROWS)
    return rows - rows % ROW_MULTIPLE


class Product(NamedTuple):
    """result = left × right, in panels of `width` columns."""

    lanes: Lanes
    left: Gathered
    right: Panels
    result: Panels
    width: int
    in_pairs: bool = False
    """Both factors hold pairs of bfloat16."""
    columns: int = 0
    """A plan leaves it to `on`."""

    def on(self, left: Pointer, right: Pointer, result: Pointer, outputs: int) -> "Product":
        """The same product of matrices that lie elsewhere, for so many scalar columns."""
        return self._replace(
            left=self.left._replace(memory=left),
            right=self.right._replace(memory=right),
            result=self.result._replace(memory=result),
            columns=ceil_div(outputs, vector_lanes() if self.lanes.hold_columns else 1),
        )


@outlined
def multiply(product: Product, fresh: bool, ahead: Ahead) -> None:
    """Add the product to its result, or if `fresh`, overwrite that.

    Each element is summed in order of k, in equal parts of at most `SHORT_SUM`. The lines `ahead`
    are fetched meanwhile.
    """
    lanes, left, right, result, width, in_pairs, columns = product
    registers, part = module.current().target.registers, even_step(left.depth, SHORT_SUM)
    panels, parts = ceil_div(columns, width), ceil_div(left.depth, part)
    for panel, index in grid(panels, parts):
        first = index * part
        own = left.memory + (panel * vector_lanes() if lanes is Lanes.DIAGONAL else 0)
        operands = (
            left._replace(
                memory=own, steps=left.steps + first, depth=minimum(part, left.depth - first)
            ),
            right._replace(memory=right.memory + (panel * right.panel + first * right.row)),
            result._replace(memory=result.memory + panel * result.panel),
            (first == 0) & fresh,
            ahead.share(panel * parts + index, panels * parts),
        )
        count = minimum(width, columns - panel * width)
        for known in cases(count, range(_most_columns(lanes, registers), 0, -1)):
            _multiply_panel(_Tile(lanes, in_pairs, _tile_rows(known, registers), known), *operands)


@dataclass(frozen=True)
class _Tile:
    lanes: Lanes
    in_pairs: bool
    rows: Const[int]
    columns: Const[int]


@outlined
def _multiply_panel(
    tile: _Tile, left: Gathered, right: Panels, result: Panels, fresh: bool, ahead: Ahead
) -> None:
    tiles, rest = left.row_count // tile.rows, left.row_count % tile.rows
    for index in loop(tiles):
        share = ahead.share(index, tiles)
        _multiply_tile(tile, index * tile.rows, left, right, result, fresh, share)
    with when(rest > 0):
        for rows in cases(rest, range(ROW_MULTIPLE, tile.rows, ROW_MULTIPLE)):
            short = replace(tile, rows=rows)
            _multiply_tile(short, tiles * tile.rows, left, right, result, fresh, None)


def _multiply_tile(
    tile: _Tile,
    first_row: int,
    left: Gathered,
    right: Panels,
    result: Panels,
    fresh: bool,
    ahead: Ahead | None,
) -> None:
    """The register tile: a row of the right matrix stays in registers while the left's go by."""
    rows = [left.memory + left.rows[first_row + row] for row in range(tile.rows)]
    column = {Lanes.ROWS: 1, Lanes.DEPTH: right.column}.get(tile.lanes, vector_lanes())
    sums = [[Var(splat(0.0)) for _ in range(tile.columns)] for _ in rows]

    def element(memory: Pointer, offset: int, is_scalar: bool) -> Vector:
        return splat(memory[offset]) if is_scalar else memory.load(offset)

    def step(k: int) -> None:
        line, offset = right.memory + k * right.row, left.steps[k]
        held = [element(line, c * column, tile.lanes is Lanes.ROWS) for c in range(tile.columns)]
        for row, row_sums in zip(rows, sums, strict=True):
            factor = element(row, offset, tile.lanes is Lanes.COLUMNS)
            for other, sum_ in zip(held, row_sums, strict=True):
                sum_.value = (add_products if tile.in_pairs else fma)(factor, other, sum_.value)

    # No loop is unrolled: LLVM would move loads ahead until the sums spill.
    fetching = 0
    if ahead:
        following = minimum(ahead.following, left.depth)
        fetching = minimum(following + ahead.listed, left.depth)
        for k in loop(following):
            Pointer.to(DType.FLOAT32, ahead.start + k * CACHE_LINE).prefetch(0)
            step(k)
        for k in loop(following, fetching):
            Pointer.to(DType.FLOAT32, ahead.addresses[k - following]).prefetch(0, level=2)
            step(k)
    for k in loop(fetching, left.depth):
        step(k)

    column = result.column if tile.lanes is Lanes.ROWS else vector_lanes()
    for overwrites in branch(fresh):
        for row, row_sums in enumerate(sums):
            line = result.memory + (first_row + row) * result.row
            for c, sum_ in enumerate(row_sums):
                total = sum_.value if overwrites else line.load(c * column) + sum_.value
                line.store(c * column, total)
