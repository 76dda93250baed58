"""Keeps track of the noise symbols that lie in unit norm balls.

They come from a set's noise, and from the remainders of vector operations. A ball lies inside the
box, so code that takes these symbols for free ones is sound, only looser. `relaxations.balls` has
the table's format and the support functions.
"""

import numpy as np

from starreach.base.arrays import Array, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.rows import norm, row_at, settle, tiles_at
from starreach.engines.domains.zonotope.state import FRESH, PENDING, State
from starreach.ir.packed import Packed
from starreach.jit.compiler import kernel
from starreach.jit.simd import TILE
from starreach.relaxations.balls import ORDER, SHARED, START, STOP, ball_norm, ball_saving


@kernel
def has_balls(program: Packed, state: State, i: int) -> bool:
    """Tell whether operation i, whose block has its width, may make a ball for each row."""
    op = program.ops[i]
    return bool((op.balls or op.budget) and state.control[0].symbols and state.blocks[i].width)


@kernel
def widen(program: Packed, state: State, i: int) -> None:
    """Add the tiles of the noise symbols to come to those of a block that is being shaped."""
    block, tiles, columns = state.blocks[i], state.scratch.tiles, state.control[0].columns
    count = block.width // TILE
    for tile in range(columns // TILE, (columns + program.ops[i].size - 1) // TILE + 1):
        if tile > tiles[count - 1]:
            tiles[count] = tile
            count += 1
    block.width = count * TILE


def add_balls(state: State, count: int, width: int, order: int) -> None:
    """Register `count` balls of `width` new noise symbols each, in the norm of this order."""
    control = state.control[0]
    first, starts = control["columns"], control["columns"] + width * np.arange(count)
    runs = state.balls[control["balls"] :][:count]
    runs[:, START], runs[:, STOP], runs[:, ORDER], runs[:, SHARED] = (
        starts,
        starts + width,
        order,
        0,
    )
    state.origins[first : first + count * width] = FRESH - control["op"]
    control["balls"], control["columns"] = control["balls"] + count, first + count * width


def trim(state: State, size: int, columns: int) -> int:
    """Undo `widen` but for so many new columns, before any row is written. Return the width."""
    control = state.control[0]
    block = state.blocks[control["op"]]
    tiles = state.arena[block["offset"] + size * block["width"] :][: block["width"] // TILE]
    tiles = tiles[tiles * TILE < control["columns"] + columns]
    block["width"] = width = len(tiles) * TILE
    state.arena[block["offset"] + size * width :][: len(tiles)] = tiles
    return width


@kernel
def share_column(state: State, column: int, order: int) -> None:
    """Put the newest noise symbol into the ball of the set's noise."""
    count = state.control[0].balls
    if count and state.balls[count - 1, SHARED] and state.balls[count - 1, STOP] == column:
        state.balls[count - 1, STOP] += 1
    else:
        run, state.control[0].balls = state.balls[count], count + 1
        run[START], run[STOP], run[ORDER], run[SHARED] = column, column + 1, order, 1


@kernel
def held_balls(state: State, tiles: Array) -> int:
    """Write where the balls lie in a row with these tiles to the scratch space, and count them.

    A row may hold only a part of a ball, which is in a ball too.
    """
    held, count, t = state.scratch.balls, 0, 0
    for b in range(state.control[0].balls):
        for side in (START, STOP):
            column = state.balls[b, side]
            while t < len(tiles) and tiles[t] < column // TILE:
                t += 1
            inside = t < len(tiles) and tiles[t] == column // TILE
            held[count, side] = t * TILE + (column % TILE if inside else 0)
        held[count, ORDER], held[count, SHARED] = state.balls[b, ORDER], state.balls[b, SHARED]
        count += held[count, START] < held[count, STOP]
    return count


@kernel
def narrow(program: Packed, state: State, slots: Ints) -> None:
    """Narrow these values' intervals by the dual norms of their balls."""
    last, count = -1, 0
    for slot in slots[: len(slots) if state.control[0].balls else 0]:
        owner, v = program.slots[slot].owner, state.values[slot]
        block, op = state.blocks[owner], program.ops[owner]
        if owner != last:
            last, count = owner, held_balls(state, state.arena[tiles_at(block, op.size)])
        if count:
            row = state.arena[row_at(block, slot - op.first)]
            if v.radius == PENDING and not settle(state.values, slot, row, state.control[0].unit):
                v.radius = PENDING  # for its reader to find the overflow
            if v.radius <= 0:
                continue
            half_width = v.radius - ball_saving(row, state.scratch.balls[:count]) + v.error
            half_width += 8 * UNIT * (abs(v.centre) + v.radius + v.error) + TINY
            v.lower, v.upper = (
                max(v.lower, v.centre - half_width),
                min(v.upper, v.centre + half_width),
            )


@kernel
def support(state: State, row: Array) -> float:
    """Return the greatest row·α, before rounding, for a row that has every column."""
    count = state.control[0].balls
    return ball_norm(row, state.balls[:count]) if count else norm(row)
