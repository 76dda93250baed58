"""The sparse storage of generators. Columns come in tiles, and a block holds any set of tiles.

So a pixel of a convolution pays only for its receptive field, and a frame of audio only for its own
noise and the set's parameters. In the arena, a block is its rows and then the numbers of its tiles
in rising order, which are exact in either floating-point type.
"""

from typing import Any

import numpy as np

from starreach.base.arrays import Array, Ints
from starreach.engines.domains.zonotope.state import State
from starreach.ir.packed import Packed
from starreach.jit.compiler import kernel
from starreach.jit.simd import TILE, add_tile


@kernel
def extent(size: int, width: int) -> int:
    """Return the length in the arena of a block with `size` rows of this width."""
    return size * width + (width // TILE + TILE - 1) // TILE * TILE


@kernel
def row_at(block: Any, r: int) -> slice:
    """Return where a block's row r is in the arena."""
    return slice(block.offset + r * block.width, block.offset + (r + 1) * block.width)


@kernel
def tiles_at(block: Any, size: int) -> slice:
    """Return where the tiles of a block with this many rows are listed in the arena."""
    end = block.offset + size * block.width
    return slice(end, end + block.width // TILE)


@kernel
def locate(tiles: Array, places: Ints) -> None:
    """Fill in where each of these tiles starts in a row that holds just them."""
    for t in range(len(tiles)):
        places[int(tiles[t])] = t * TILE


@kernel
def position(column: int, places: Ints) -> int:
    """Return where a column is in a row whose tiles start at `places`."""
    return int(places[column // TILE] + column % TILE)


@kernel
def add_row(out: Array, a: float, row: Array, tiles: Array, places: Ints) -> None:
    """Add a·row to `out`. The row holds these tiles, and `out` has them at `places`."""
    if len(row) == len(out):
        for at in range(0, len(row), TILE):
            add_tile(out, at, a, row, at)
    else:
        for t in range(len(tiles)):
            add_tile(out, places[np.uintp(np.intp(tiles[t]))], a, row, t * TILE)


@kernel
def add_columns(out: Array, a: float, row: Array, tiles: Array) -> None:
    """Add a·row to an `out` that has every column, and so may end within a tile."""
    for t in range(len(tiles)):
        at = int(tiles[t]) * TILE
        if at + TILE <= len(out):
            add_tile(out, at, a, row, t * TILE)
        else:
            for k in range(len(out) - at):
                out[at + k] += a * row[t * TILE + k]


@kernel
def entry(row: Array, tiles: Array, column: int) -> float:
    """Return a row's generator in one column, which is 0 if the row lacks that tile."""
    low, high = 0, len(tiles)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if tiles[middle] < column // TILE else (low, middle)
    held = low < len(tiles) and tiles[low] == column // TILE
    return float(row[low * TILE + column % TILE]) if held else 0.0


@kernel
def union(program: Packed, state: State, slots: Ints, own: bool, out: Array) -> int:
    """List in `out` the tiles of these values' rows, and return their number.

    With `own`, the tiles of their own noise symbols count too.
    """
    marks, last = state.scratch.marks, -1
    low, high = len(marks), 0
    for slot in slots:
        owner, v = program.slots[slot].owner, state.values[slot]
        if owner != last and state.blocks[owner].width:
            tiles = state.arena[tiles_at(state.blocks[owner], program.ops[owner].size)]
            for tile in tiles:
                marks[np.uintp(np.intp(tile))] = True
            low, high, last = min(low, int(tiles[0])), max(high, int(tiles[-1]) + 1), owner
        if own and v.own != 0:
            marks[v.own_column // TILE] = True
            low, high = min(low, v.own_column // TILE), max(high, v.own_column // TILE + 1)
    count = 0
    for tile in range(low, high):
        if marks[tile]:
            marks[tile], out[count] = False, tile
            count += 1
    return count
