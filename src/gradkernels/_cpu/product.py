"""The matrix product under every convolution kernel, and its register tile.

The left matrix is never stored as such: its element (row, k) lies at rows[row] + steps[k]. With
one table for a brick's positions and one for the taps and channels, that is a convolution.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from gradkernels._core.arrays import NumpyArray
from gradkernels._cpu import target
from gradkernels._cpu.indexing import blocks, ceil_div, even_step, round_up
from gradkernels._cpu.jit import (
    Const,
    Pointer,
    Var,
    Vector,
    branch,
    cases,
    fma,
    loop,
    module,
    outlined,
    splat,
    vector_lanes,
    when,
)
from gradkernels._cpu.program import table

SHORT_SUM = 128
"""The most terms that are added up in a register. That much of a panel fits the first-level cache."""

ROW_MULTIPLE = 2
"""Rows come in pairs, so a result needs room for an even number."""

_MOST_ROWS = 8
"""Enough sums to hide the multiply-add's latency, and few enough to have a pointer each."""

_UNROLL = 2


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


def panel_width(columns: int) -> int:
    """The columns of a register tile, for a matrix that has `columns` in all."""
    return even_step(columns, _most_columns(target.current().registers))


def _most_columns(registers: int) -> int:
    return 4 if registers == 32 else 3


def _tile_rows(columns: int, registers: int) -> int:
    """Besides the sums, a row of the right matrix and one element of the left take registers."""
    rows = min((registers - columns - 1) // columns, _MOST_ROWS)
    return rows - rows % ROW_MULTIPLE


def product_cycles(lanes: Lanes, rows: Any, columns: int, depth: Any) -> Any:
    """A model of `multiply`: two multiply-adds or loads a cycle, an unaligned load counting twice."""
    width = panel_width(columns)
    left_loads = 1 if lanes is Lanes.COLUMNS else 2
    per_step = max(width, left_loads + width / _MOST_ROWS) / 2
    per_row = depth * per_step + ceil_div(depth, SHORT_SUM) * (2 * width + 4)
    return 100 + round_up(rows, ROW_MULTIPLE) * per_row * columns / width


@outlined
def multiply(
    lanes: Lanes,
    left: Gathered,
    right: Panels,
    result: Panels,
    columns: int,
    width: int,
    fresh: int,
) -> None:
    """Add left × right to `result`, or if `fresh` is not 0, overwrite it. A panel is `width` wide.

    Each element is summed in order of k, in equal parts of at most `SHORT_SUM`.
    """
    registers = module.current().target.registers
    for first_column, count in blocks(columns, width):
        panel = first_column // width
        for first, depth in blocks(left.depth, even_step(left.depth, SHORT_SUM)):
            operands = (
                left._replace(steps=left.steps + first, depth=depth),
                right._replace(memory=right.memory + (panel * right.panel + first * right.row)),
                result._replace(memory=result.memory + panel * result.panel),
                (fresh != 0) & (first == 0),
            )
            for known in cases(count, range(_most_columns(registers), 0, -1)):
                _multiply_panel(_Tile(lanes, _tile_rows(known, registers), known), *operands)


@dataclass(frozen=True)
class _Tile:
    lanes: Lanes
    rows: Const[int]
    columns: Const[int]


@outlined
def _multiply_panel(
    tile: _Tile, left: Gathered, right: Panels, result: Panels, fresh: bool
) -> None:
    rest = left.row_count % tile.rows
    for row in loop(0, left.row_count - rest, tile.rows):
        _multiply_tile(tile, row, left, right, result, fresh)
    with when(rest > 0):
        for rows in cases(rest, range(ROW_MULTIPLE, tile.rows, ROW_MULTIPLE)):
            short = _Tile(tile.lanes, rows, tile.columns)
            _multiply_tile(short, left.row_count - rest, left, right, result, fresh)


def _multiply_tile(
    tile: _Tile, first_row: int, left: Gathered, right: Panels, result: Panels, fresh: bool
) -> None:
    """The register tile: a row of the right matrix stays in registers while the left's go by."""
    rows = [left.memory + left.rows[first_row + row] for row in range(tile.rows)]
    column = {Lanes.COLUMNS: vector_lanes(), Lanes.ROWS: 1, Lanes.DEPTH: right.column}[tile.lanes]
    sums = [[Var(splat(0.0)) for _ in range(tile.columns)] for _ in rows]

    def element(memory: Pointer, offset: int, is_scalar: bool) -> Vector:
        return splat(memory[offset]) if is_scalar else memory.load(offset)

    def step(k: int) -> None:
        line, offset = right.memory + k * right.row, left.steps[k]
        held = [element(line, c * column, tile.lanes is Lanes.ROWS) for c in range(tile.columns)]
        for row, row_sums in zip(rows, sums, strict=True):
            factor = element(row, offset, tile.lanes is Lanes.COLUMNS)
            for other, sum_ in zip(held, row_sums, strict=True):
                sum_.value = fma(factor, other, sum_.value)

    unrolled = left.depth - left.depth % _UNROLL
    for k in loop(0, unrolled, _UNROLL):
        for i in range(_UNROLL):
            step(k + i)
    for k in loop(unrolled, left.depth):
        step(k)

    column = result.column if tile.lanes is Lanes.ROWS else vector_lanes()
    for overwrites in branch(fresh):
        for row, row_sums in enumerate(sums):
            line = result.memory + (first_row + row) * result.row
            for c, sum_ in enumerate(row_sums):
                total = sum_.value if overwrites else line.load(c * column) + sum_.value
                line.store(c * column, total)
