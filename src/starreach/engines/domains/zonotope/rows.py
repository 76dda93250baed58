"""The sparse storage of generators: tiles, the arena, and vectorised loops over one row.

Columns come in tiles, and a block holds any set of tiles. So a pixel of a convolution pays only for
its receptive field, and a frame of audio only for its own noise and the set's parameters. In the
arena, a block is its rows and then the numbers of its tiles in rising order, which are exact in
either floating-point type.
"""

import math
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.state import State
from starreach.ir.packed import Packed
from starreach.jit.compiler import kernel, summing_kernel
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


#: Sums in the generators' own type are this short, so their error stays small in float32.
CHUNK = 512


@kernel
def inflation(width: int, unit: float) -> float:
    """Return the factor that turns a computed sum of magnitudes along a row into an upper bound."""
    return 1.0 + 1.01 * (min(width, CHUNK) + 8) * unit + (width // CHUNK + 8) * 2 * UNIT


@summing_kernel
def norm(x: Array) -> float:
    """Return Σ|x|, before rounding. `inflation` covers that."""
    total = 0.0
    for start in range(0, len(x), CHUNK):
        chunk, part = x[start : start + CHUNK], x.dtype.type(0)
        for k in range(len(chunk)):
            part += abs(chunk[k])
        total += part
    return total


@summing_kernel
def diagonal_norms(x: Array, y: Array, kx: float, ky: float) -> tuple[float, float]:
    """Return Σ|kx·x + ky·y| and Σ|kx·x − ky·y|, before rounding."""
    plus = minus = 0.0
    a, b = x.dtype.type(kx), x.dtype.type(ky)
    for start in range(0, len(x), CHUNK):
        xs, ys = x[start : start + CHUNK], y[start : start + CHUNK]
        part_plus = part_minus = x.dtype.type(0)
        for k in range(len(xs)):
            part_plus += abs(a * xs[k] + b * ys[k])
            part_minus += abs(a * xs[k] - b * ys[k])
        plus += part_plus
        minus += part_minus
    return plus, minus


@summing_kernel
def combine(out: Array, a: float, x: Array, b: float, y: Array) -> None:
    """Write a·x + b·y to `out`, in the type of `out`."""
    p, q = out.dtype.type(a), out.dtype.type(b)
    for k in range(len(out)):
        out[k] = p * x[k] + q * y[k]


@summing_kernel
def add_scaled(out: Array, a: float, x: Array) -> None:
    p = out.dtype.type(a)
    for k in range(len(x)):
        out[k] += p * x[k]


@kernel
def clear(x: Array) -> None:
    for k in range(len(x)):
        x[k] = 0


@kernel
def copy(out: Array, row: Array) -> None:
    for k in range(len(row)):
        out[k] = row[k]


@kernel
def is_dead(slot: Any, value: Any) -> bool:
    """Tell whether a value's one reader is constant on its interval, so that it needs no row."""
    return bool(value.upper <= slot.floor)


@kernel
def settle(values: Array, slot: int, row: Array, unit: float) -> bool:
    """Sum a value's row for its radius, and narrow its interval by that. False means overflow."""
    radius = (norm(row) + abs(values[slot].own)) * inflation(len(row), unit)
    return set_radius(values, slot, radius)


@kernel
def set_radius(values: Array, slot: int, radius: float) -> bool:
    """Store a value's radius, and narrow its interval by it. False means overflow."""
    v = values[slot]
    v.radius = radius
    half_width = v.radius + v.error
    half_width += 4 * UNIT * (abs(v.centre) + half_width) + TINY
    if not math.isfinite(half_width):
        return False
    v.lower, v.upper = max(v.lower, v.centre - half_width), min(v.upper, v.centre + half_width)
    return True


@kernel
def reserve(
    ops: Array, blocks: Array, live: Ints, count: int, i: int, size: int
) -> tuple[int, int]:
    """Drop the blocks that operation i has outlived, and find the first gap of this size.

    Returns the new number of live blocks and the gap's place among them; blocks[i] gets its offset.
    """
    kept, place, end = 0, -1, 0
    for n in range(count):
        j = live[n]
        if ops[j].last_use >= i:
            if place < 0 and blocks[j].offset - end >= size:
                place = kept
            if place < 0:
                end = blocks[j].offset + extent(ops[j].size, blocks[j].width)
            live[kept] = j
            kept += 1
    blocks[i].offset = end
    return kept, kept if place < 0 else place
