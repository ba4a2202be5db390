"""Loads, stores and products of tiles. A row of -1 is absent: it is never read or written, and loads as zeros."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
# Above every row. The back end refuses longer tensors, so a row plus a tile or a grid's stride fits int32.
LAST_ROW = tl.constexpr(1 << 30)
# A merge reads the partial results of all splits as one tile.
MOST_SPLITS = tl.constexpr(64)


@triton.jit
def span(first: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return the rows from `first` on, absent from `end` on."""
    rows = first + tl.arange(0, SIZE)
    return tl.where(rows < end, rows, -1)


@triton.jit
def look_up(table: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Return the rows that a table of rows holds at `rows`."""
    return tl.load(table + rows, rows >= 0, other=-1).to(tl.int32)


@triton.jit
def at(matrices: tl.tensor, index: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Return the address of one matrix of a stack."""
    return matrices + index.to(tl.int64) * height * width


@triton.jit
def load_row(matrix: tl.tensor, row: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(matrix + row.to(tl.int64) * width + columns, columns < tl.where(row >= 0, width, 0), other=0)


@triton.jit
def load(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    inside = (rows >= 0)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * width + columns[None, :], inside, other=0)


@triton.jit
def store(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, values: tl.tensor) -> None:
    inside = (rows >= 0)[:, None] & (columns < width)[None, :]
    tl.store(matrix + rows.to(tl.int64)[:, None] * width + columns[None, :], values, inside)


@triton.jit
def centred(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, centre: tl.tensor) -> tl.tensor:
    """Return a tile less `centre` (columns,); absent rows stay zero."""
    return tl.where((rows >= 0)[:, None], load(matrix, rows, columns, width) - centre[None, :], 0.0)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return total + left @ right at float32 accuracy: three tensor-core products of the operands' halves."""
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def anywhere(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) != 0
