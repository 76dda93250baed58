"""The runs of columns whose variables lie in a unit ball: noise, and vector operations' remainders.

A ball is inside the box, so code that takes these variables for any others is sound, only looser.
"""

from starreach.base.arrays import Array, Ints
from starreach.base.jit import kernel
from starreach.base.rounding import TINY, UNIT
from starreach.engines.bounders.zonotope.rows import norm
from starreach.engines.bounders.zonotope.state import FRESH, TILE, State
from starreach.engines.bounders.zonotope.tiles import row_at, tiles_at
from starreach.graph.packed import Packed
from starreach.relaxations.balls import ORDER, SHARED, START, STOP, ball_norm


@kernel
def has_balls(program: Packed, state: State, i: int) -> bool:
    """Whether operation i, whose block has its width, makes a ball for each of its rows."""
    return bool(program.ops[i].balls and state.control[0].variables and state.blocks[i].width)


@kernel
def widen(program: Packed, state: State, i: int) -> None:
    """Add the tiles of the columns to come to those of a block that is being shaped."""
    block, tiles, columns = state.blocks[i], state.scratch.tiles, state.control[0].columns
    count = block.width // TILE
    for tile in range(columns // TILE, (columns + program.ops[i].size - 1) // TILE + 1):
        if tile > tiles[count - 1]:
            tiles[count] = tile
            count += 1
    block.width = count * TILE


@kernel
def _add_run(state: State, start: int, stop: int, order: int, shared: bool) -> None:
    run = state.balls[state.control[0].balls]
    run[START], run[STOP], run[ORDER], run[SHARED] = start, stop, order, shared
    state.control[0].balls += 1


@kernel
def add_balls(program: Packed, state: State, i: int) -> None:
    """Count the columns that the operation's ellipsoids have been written to."""
    op, control = program.ops[i], state.control[0]
    for _ in range(op.rows):
        start, stop = control.columns, control.columns + op.size // op.rows
        for column in range(start, stop):
            state.origins[column] = FRESH - i
        _add_run(state, start, stop, 2, False)
        control.columns = stop


@kernel
def share_column(state: State, column: int, order: int) -> None:
    """Put the newest column into the ball of the set's noise."""
    last = state.control[0].balls - 1
    if last >= 0 and state.balls[last, SHARED] and state.balls[last, STOP] == column:
        state.balls[last, STOP] += 1
    else:
        _add_run(state, column, column + 1, order, True)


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
    """Narrow these values' intervals by the balls."""
    last, count = -1, 0
    for slot in slots[: len(slots) if state.control[0].balls else 0]:
        owner, v = program.slots[slot].owner, state.values[slot]
        block, op = state.blocks[owner], program.ops[owner]
        if owner != last:
            last, count = owner, held_balls(state, state.arena[tiles_at(block, op.size)])
        if count:
            reach = ball_norm(
                state.arena[row_at(block, slot - op.first)], state.scratch.balls[:count]
            )
            reach += abs(v.own) + v.error
            reach += 8 * UNIT * (abs(v.centre) + reach) + TINY
            v.lower, v.upper = max(v.lower, v.centre - reach), min(v.upper, v.centre + reach)


@kernel
def reach_of(state: State, row: Array) -> float:
    """The greatest value of row·α, before rounding, for a row that has every column."""
    count = state.control[0].balls
    return ball_norm(row, state.balls[:count]) if count else norm(row)
