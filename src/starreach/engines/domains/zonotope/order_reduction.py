"""Folds generators that have decayed into the values' errors, so cost grows linearly with time."""

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints, runs
from starreach.base.rounding import TINY, gamma
from starreach.engines.domains.zonotope.state import NO_COLUMN, SWEEP, TILE, State
from starreach.engines.domains.zonotope.tiles import extent
from starreach.ir.packed import Packed
from starreach.jit.compiler import summing_kernel
from starreach.relaxations.balls import ORDER, SHARED, START, STOP, ball_norm, ball_norms

#: The smallest columns go, up to this share of the live values' total radius.
DECAYED = 1e-3
#: Blocks grow by at least this many columns between two foldings.
PERIOD = 2048
#: Past either limit, on one block and on them all, columns that have not decayed go too.
MAX_COLUMNS = 24_000
MAX_BYTES = 300 * 2**20


def first_period(program: Packed) -> int:
    """Attention reads every step to the end, so little decays: folding waits, if memory allows."""
    if not program.gradient_size or not program.ops["columns"].any():
        return PERIOD
    return int(np.clip(MAX_BYTES // (2 * len(program.slots)), PERIOD, 4 * PERIOD))


#: A 1-ball reaches each row's largest entry. Over all rows that is about this many times the mass
#: of its largest column.
BUDGET_REACH = 2.0


def live_ops(program: Packed, state: State) -> Ints:
    """The finished operations whose values are still to be read."""
    done = state.control["op"][0]
    return np.flatnonzero(program.ops["last_use"][:done] >= done)


def slots_of(program: Packed, ops: Ints) -> Ints:
    return runs(program.ops["first"][ops], program.ops["size"][ops])


def block_of(program: Packed, state: State, op: int) -> tuple[Array, Ints]:
    """An operation's rows, and the column at each position in them."""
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
    """out[:, places] = rows[:, kept], and lost = |rows| @ dropped."""
    for r in range(len(rows)):
        target, row, total = out[r], rows[r], 0.0
        for k in range(len(row)):
            total += abs(row[k]) * dropped[k]
        for k in range(len(kept)):
            target[places[k]] = row[kept[k]]
        lost[r] = total


def _without(rows: Array, numbers: Ints) -> tuple[Array, int, Floats]:
    """A block whose columns get these numbers, or go for −1; its width; what each row has lost."""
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
    """Each column's total magnitude in these blocks. The last tile is filled up with zeros."""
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
    if (runs[:, SHARED] | (runs[:, ORDER] == 1)).any():  # these reach far less than their boxes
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


def fold(program: Packed, state: State, max_columns: int | None = None) -> Bools:
    """Returns which columns are kept. The next operation's tiles are in the scratch space."""
    control, values, widths = state.control[0], state.values, state.blocks["width"]
    columns, i, everything = control["columns"], control["op"], np.ones(control["columns"], bool)
    control["fold_at"] = columns + PERIOD
    if i < control["front"]:  # the head is not complete
        return everything
    ops = live_ops(program, state)
    slots = slots_of(program, ops)
    owning = slots[values["own"][slots] != 0]
    dense = ops[widths[ops] > 0]
    score = _scores(program, state, dense)
    runs = state.balls[: control["balls"]]
    for start, stop, _, _ in runs[(runs[:, ORDER] == 1) & (runs[:, SHARED] == 0)].tolist():
        part = score[start:stop]
        part *= min(BUDGET_REACH * part.max() / (part.sum() + TINY), 1.0)
    total = ball_norm(score, runs[runs[:, SHARED] > 0]) + np.abs(values["own"][owning]).sum()
    score[values["own_column"][owning]] = np.inf
    score[: control["head"]] = np.inf  # later steps use these
    order = np.argsort(score)
    dropped = int(np.searchsorted(np.cumsum(score[order]), DECAYED * total))
    # If every block lost the same share of its columns, the widest could have this many.
    counted = np.append(dense, i)
    widest, held = max(widths[counted].max(), 1), widths[counted] @ program.ops["size"][counted]
    room = MAX_BYTES * widest // max(held * state.arena.itemsize, 1)
    limit = min(max_columns or MAX_COLUMNS, room)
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
    wide = max(widths[dense].max(initial=0), coming, left // SWEEP)
    control["fold_at"] = wide + max(min(max(PERIOD, wide // 2), limit - wide), 64)
    return keep
