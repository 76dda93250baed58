"""Order reduction: it boxes the smallest noise symbols, so that cost grows linearly with time.

A removed symbol's generators are added to the values' interval errors. This is Girard's method
("Reachability of Uncertain Linear Systems Using Zonotopes", HSCC 2005), with symbols ranked by the
1-norms of their generators. A box can no longer cancel, so only symbols that have decayed are
removed, until a limit on memory forces more.
"""

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints, runs
from starreach.base.rounding import TINY, gamma
from starreach.engines.domains.zonotope.rows import extent
from starreach.engines.domains.zonotope.state import NO_COLUMN, State
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.packed import Packed
from starreach.jit.compiler import summing_kernel
from starreach.jit.simd import TILE
from starreach.relaxations.balls import ORDER, SHARED, START, STOP, ball_norm, ball_norms


def first_period(program: Packed) -> int:
    """Return how wide a block may grow before the first reduction.

    Attention reads every step to the end, so little decays, and reduction waits if memory allows.
    """
    if not program.gradient_size or not program.ops["columns"].any():
        return HEURISTICS.reduction_period
    return int(
        np.clip(
            HEURISTICS.max_generator_bytes // (2 * len(program.slots)),
            HEURISTICS.reduction_period,
            4 * HEURISTICS.reduction_period,
        )
    )


def live_ops(program: Packed, state: State) -> Ints:
    """Return the finished operations whose values are still to be read."""
    done = state.control["op"][0]
    return np.flatnonzero(program.ops["last_use"][:done] >= done)


def slots_of(program: Packed, ops: Ints) -> Ints:
    """Return all the slots that these operations write."""
    return runs(program.ops["first"][ops], program.ops["size"][ops])


def block_of(program: Packed, state: State, op: int) -> tuple[Array, Ints]:
    """Return a view of an operation's rows, and the column at each position in them."""
    block, size = state.blocks[op], program.ops["size"][op]
    rest, width = state.arena[block["offset"] :], block["width"]
    return rest[: size * width].reshape(size, width), _columns(rest[size * width :], width)


def _columns(tiles: Array, width: int) -> Ints:
    return np.ravel(tiles[: width // TILE, None].astype(np.int64) * TILE + np.arange(TILE))


@summing_kernel
def _add_magnitudes(total: Array, rows: Array) -> None:
    for row in rows:
        for k in range(len(row)):
            total[k] += abs(row[k])


@summing_kernel
def _sift(out: Array, places: Ints, rows: Array, kept: Ints, dropped: Floats, lost: Floats) -> None:
    """Write rows[:, kept] to out[:, places], and |rows| @ dropped to `lost`."""
    for r in range(len(rows)):
        target, row, total = out[r], rows[r], 0.0
        for k in range(len(row)):
            total += abs(row[k]) * dropped[k]
        for k in range(len(kept)):
            target[places[k]] = row[kept[k]]
        lost[r] = total


def _without(rows: Array, numbers: Ints) -> tuple[Array, int, Floats]:
    """Renumber a block's columns, and remove those whose number is −1.

    Returns:
        The new block as it goes in the arena, its width, and the sum of magnitudes that each row
        lost.
    """
    kept = np.flatnonzero(numbers >= 0)
    tiles, within = np.divmod(numbers[kept], TILE)
    starts = np.diff(tiles, prepend=-1) > 0
    size, width = len(rows), TILE * int(starts.sum())
    block, lost = np.zeros(extent(size, width), rows.dtype), np.empty(size)
    block[size * width :][: width // TILE] = tiles[starts]
    out, places = block[: size * width].reshape(size, width), (starts.cumsum() - 1) * TILE + within
    dropped = (numbers < 0).astype(np.float64)
    _sift(out, places.view(np.uint64), rows, kept.view(np.uint64), dropped, lost)
    return block, width, lost


def _scores(program: Packed, state: State, ops: Ints) -> Floats:
    """Return each column's total magnitude in these blocks, padded with zeros to a whole tile."""
    score = np.zeros(-(-state.control["columns"][0] // TILE) * TILE)
    for op in ops:
        rows, columns = block_of(program, state, op)
        total = np.zeros(len(columns), rows.dtype)
        _add_magnitudes(total, rows)
        score[columns] += total
    return score


def _drop(program: Packed, state: State, ops: Ints, keep: Bools) -> bool:
    """Lay these blocks out afresh with the columns to keep, unless they would then not fit."""
    before: Ints = np.cumsum(keep) - keep
    numbers, blocks = np.where(keep, before, -1), state.blocks
    old = [block_of(program, state, op) for op in ops]
    new = [_without(rows, numbers[columns]) for rows, columns in old]
    if sum(len(block) for block, _, _ in new) > len(state.arena):
        return False
    runs = state.balls[: state.control["balls"][0]]
    if (runs[:, SHARED] | (runs[:, ORDER] == 1)).any():  # far smaller than their boxes
        for (rows, columns), (_, _, lost) in zip(old, new, strict=True):
            gone = np.flatnonzero(~keep[columns])
            held = np.hstack([np.searchsorted(columns[gone], runs[:, :ORDER]), runs[:, ORDER:]])
            ball_norms(rows.take(gone, axis=1), held, lost)
    offset = 0
    for op, (block, width, lost) in zip(ops, new, strict=True):
        errors = state.values["error"][program.ops["first"][op] :][: len(lost)]
        errors[:] = (errors + lost) * (1 + gamma(blocks["width"][op]))
        state.arena[offset : offset + len(block)] = block
        blocks["offset"][op], blocks["width"][op] = offset, width
        if blocks["earliest"][op] != NO_COLUMN:
            blocks["earliest"][op] = before[blocks["earliest"][op]]
        offset += len(block)
    state.live[: len(ops)], state.control["live"] = ops, len(ops)
    return True


def reduce_order(program: Packed, state: State, max_columns: int | None = None) -> Bools:
    """Box the smallest noise symbols of all live values, and renumber the others.

    The set's parameters and the values' own symbols always stay.

    Args:
        program: The packed program.
        state: A pass that has paused with REDUCE, so the next operation's tiles are in its scratch
            space.
        max_columns: A limit on a block's width, in place of `Heuristics.max_symbols`.

    Returns:
        For each old noise symbol, whether it was kept.
    """
    control, values, widths = state.control[0], state.values, state.blocks["width"]
    columns, i, everything = control["columns"], control["op"], np.ones(control["columns"], bool)
    control["reduce_at"] = columns + HEURISTICS.reduction_period
    if i < control["parameter_ops"]:  # the head is not complete
        return everything
    ops = live_ops(program, state)
    slots = slots_of(program, ops)
    owning = slots[values["own"][slots] != 0]
    dense = ops[widths[ops] > 0]
    score = _scores(program, state, dense)
    runs = state.balls[: control["balls"]]
    for start, stop, _, _ in runs[(runs[:, ORDER] == 1) & (runs[:, SHARED] == 0)].tolist():
        part = score[start:stop]
        part *= min(HEURISTICS.budget_weight * part.max() / (part.sum() + TINY), 1.0)
    total = ball_norm(score, runs[runs[:, SHARED] > 0]) + np.abs(values["own"][owning]).sum()
    score[values["own_column"][owning]] = np.inf
    score[: control["head"]] = np.inf  # later steps use these
    order = np.argsort(score)
    dropped = int(np.searchsorted(np.cumsum(score[order]), HEURISTICS.reduction_share * total))
    # If every block lost the same share of its columns, the widest could have this many.
    counted = np.append(dense, i)
    widest, held = max(widths[counted].max(), 1), widths[counted] @ program.ops["size"][counted]
    room = HEURISTICS.max_generator_bytes * widest // max(held * state.arena.itemsize, 1)
    limit = min(max_columns or HEURISTICS.max_symbols, room)
    affordable = int(3 * limit * np.count_nonzero(score) // (4 * widest))
    dropped = min(max(dropped, len(score) - affordable), int(np.isfinite(score).sum()))
    keep = np.ones(len(score), np.bool_)
    keep[order[:dropped]] = keep[columns:] = False
    coming = int(keep[_columns(state.scratch.tiles, widths[i])].sum())
    if not _drop(program, state, dense, keep):
        return everything
    keep = keep[:columns]
    values["own_column"][owning] = np.cumsum(keep)[values["own_column"][owning]] - 1
    runs[:, :ORDER] = np.append(0, np.cumsum(keep))[runs[:, :ORDER]]
    balls = runs[runs[:, STOP] - runs[:, START] + runs[:, SHARED] > 1]
    state.balls[: len(balls)], control["balls"] = balls, len(balls)
    left = control["columns"] = keep.sum()
    state.origins[:left] = state.origins[:columns][keep]
    wide = max(widths[dense].max(initial=0), coming, left // HEURISTICS.reduction_sweep)
    control["reduce_at"] = wide + max(
        min(max(HEURISTICS.reduction_period, wide // 2), limit - wide), 64
    )
    return keep
