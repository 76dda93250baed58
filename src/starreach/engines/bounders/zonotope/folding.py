"""Folds generators that have decayed into the values' errors, so cost grows linearly with time."""

import numpy as np

from starreach.base.arrays import Array, Bools, Ints
from starreach.base.rounding import gamma
from starreach.engines.bounders.zonotope.state import State
from starreach.graph.packed import Packed

#: The smallest columns go, up to this share of the live values' total radius.
DECAYED = 1e-3
#: Columns added between two foldings, at least.
PERIOD = 2048
#: Past either limit, columns that have not decayed go too.
MAX_COLUMNS = 24_000
MAX_BYTES = 300 * 2**20


def live_ops(program: Packed, state: State) -> Ints:
    """The finished operations whose values are still to be read."""
    done = state.control["op"][0]
    return np.flatnonzero(program.ops["last_use"][:done] >= done)


def slots_of(program: Packed, ops: Ints) -> Ints:
    first, size = program.ops["first"][ops], program.ops["size"][ops]
    return np.asarray(np.repeat(first - np.cumsum(size) + size, size) + np.arange(size.sum()))


def block_of(program: Packed, state: State, op: int) -> Array:
    (offset, _, width, _), size = state.blocks[op].item(), program.ops["size"][op]
    return state.arena[offset : offset + size * width].reshape(size, width)


def columns_of(state: State, op: int) -> Ints:
    """The column at each position in the rows of an operation's block."""
    _, start, width, _ = state.blocks[op].item()
    columns = np.arange(width)
    columns[state.control["head"][0] :] += start
    return columns


def fold(program: Packed, state: State, max_columns: int | None = None) -> Bools:
    """Returns which columns are kept."""
    control, values = state.control[0], state.values
    if control["op"] < control["front"]:  # the head is not complete
        control["fold_at"] = control["columns"] + PERIOD
        return np.ones(control["columns"], np.bool_)
    ops, columns = live_ops(program, state), int(control["columns"])
    slots = slots_of(program, ops)
    owning = slots[values["own"][slots] != 0]
    dense = ops[state.blocks["width"][ops] > 0]
    score = np.zeros(columns)
    for op in dense:
        score[columns_of(state, op)] += np.abs(block_of(program, state, op)).sum(axis=0)
    total = score.sum() + np.abs(values["own"][owning]).sum()
    score[values["own_column"][owning]] = np.inf
    head = int(control["head"])
    score[:head] = np.inf  # later steps use these
    order = np.argsort(score)
    rows = int(program.ops["size"][dense].sum() + program.ops["size"][control["op"]])
    limit = min(max_columns or MAX_COLUMNS, MAX_BYTES // (rows * state.arena.itemsize))
    dropped = int(np.searchsorted(np.cumsum(score[order]), DECAYED * total))
    dropped = min(max(dropped, columns - 3 * limit // 4), int(np.isfinite(score).sum()))
    keep = np.ones(columns, np.bool_)
    keep[order[:dropped]] = False
    renumbered = np.concatenate([[0], np.cumsum(keep)])
    for op in dense:
        offset, start, width, rough = state.blocks[op].item()
        block, kept = block_of(program, state, op), keep[columns_of(state, op)]
        lost = np.abs(block.compress(~kept, axis=1)).sum(axis=1, dtype=np.float64)
        errors = values["error"][program.ops["first"][op] :][: len(block)]
        errors[:] = (errors + lost) * (1 + gamma(width))
        block = block.compress(kept, axis=1)
        start = start if block.shape[1] > head else 0
        state.arena[offset : offset + block.size] = block.ravel()
        state.blocks[op] = offset, renumbered[start + head] - head, block.shape[1], rough
    values["own_column"][owning] = renumbered[values["own_column"][owning]]
    left = control["columns"] = renumbered[-1]
    state.origins[:left] = state.origins[:columns][keep]
    control["fold_at"] = left + max(min(max(PERIOD, left // 2), limit - left), 64)
    return keep
