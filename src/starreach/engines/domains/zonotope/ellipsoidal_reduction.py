"""Replaces the columns of small errors by one ellipsoid, with a column for each live value.

A recurrent state has a few hundred values, and soon thousands of such columns. Folded into
intervals they would grow at every later step. docs/parameters.md has the derivation.
"""

from typing import Any

import numpy as np

from starreach.base.arrays import Array, Bools, Ints
from starreach.base.rounding import gamma
from starreach.engines.domains.zonotope.order_reduction import block_of, live_ops, slots_of
from starreach.engines.domains.zonotope.passes import Pass
from starreach.engines.domains.zonotope.state import FOLD, FRESH, NO_COLUMN, PENDING, TILE, State
from starreach.engines.domains.zonotope.tiles import extent
from starreach.ir.packed import Packed
from starreach.relaxations.balls import ORDER, SHARED, START, STOP
from starreach.relaxations.vectors import ellipsoids

#: An ellipsoid costs the cube of its live values, so it has at most this many.
MAX_VALUES = 512
#: New columns between two gatherings, for each live value, and before the first.
PERIOD, FIRST = 4, 800
#: It pays once a program's multiplications, times the errors that it makes, come to this.
WORTHWHILE = 4e9


def pays(program: Packed) -> bool:
    return bool(float(program.work[-1]) * program.slots["shared"].sum() >= WORTHWHILE)


class EllipsoidalPass(Pass):
    """A pass that is a few percent looser, and whose steps do not grow dearer."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.state.control["fold_at"] = self.columns + FIRST

    def serve(self, status: int) -> None:
        with np.errstate(all="ignore"):
            gathered = status == FOLD and gather(self.packed, self.state)
        if not gathered:
            super().serve(status)


def _rows(program: Packed, state: State, ops: Ints) -> Array:
    """These blocks one above the other, over all the columns."""
    sizes = program.ops["size"][ops]
    rows = np.zeros((sizes.sum(), state.control["columns"][0] + TILE))
    for op, top in zip(ops, np.cumsum(sizes) - sizes, strict=True):
        block, held = block_of(program, state, op)
        run = slice(len(held)) if held[-1] == len(held) - 1 else held  # a slice is much faster
        rows[top : top + len(block), run] = block
    return rows[:, :-TILE]


def _kept(state: State, rows: Array, owning: Ints) -> Bools:
    """The parameters, the values' own variables, and as many of the largest others as values."""
    control = state.control[0]
    keep: Bools = state.origins[: control["columns"]] > FRESH
    keep[: control["head"]] = keep[state.values["own_column"][owning]] = True
    score = np.where(keep, 0.0, np.einsum("ij,ij->j", rows, rows))
    for start, stop in state.balls[: control["balls"], :ORDER].tolist():
        score[start:stop] = 0.0
    largest = np.argsort(-score)[: len(rows)]
    keep[largest[score[largest] > 0]] = True
    return keep


def _lay_out(program: Packed, state: State, ops: Ints, rows: Array) -> None:
    control, blocks, width = state.control[0], state.blocks, rows.shape[1]
    offset = top = 0
    for op, size in zip(ops, program.ops["size"][ops], strict=True):
        state.arena[offset : offset + size * width] = rows[top : top + size].ravel()
        state.arena[offset + size * width :][: width // TILE] = np.arange(width // TILE)
        blocks["offset"][op], blocks["width"][op] = offset, width
        if blocks["earliest"][op] != NO_COLUMN:
            blocks["earliest"][op] = control["head"]
        offset, top = offset + extent(size, width), top + size
    state.live[: len(ops)], control["live"] = ops, len(ops)


def gather(program: Packed, state: State) -> bool:
    """Now, or later if there are too few columns. If False, it cannot, and has changed nothing."""
    control, values, live = state.control[0], state.values, live_ops(program, state)
    ops, balls = live[state.blocks["width"][live] > 0], state.balls[: control["balls"]]
    slots, dense = slots_of(program, live), slots_of(program, ops)
    n, owning = len(dense), slots[values["own"][slots] != 0]
    # Later inputs join the head's columns and the noise's ball, so those must be complete.
    if n > MAX_VALUES or balls[:, SHARED].any() or control["op"] < control["front"]:
        return False
    enough = control["head"] + (1 + PERIOD) * n
    if not n or control["columns"] < enough:
        control["fold_at"] = max(enough, control["fold_at"])
        return True
    rows, flat = _rows(program, state, ops), values["radius"][dense] == 0
    rows[flat] = 0.0
    keep = _kept(state, rows, owning)
    kept = np.flatnonzero(keep)
    k, width = len(kept), -(-(len(kept) + n) // TILE) * TILE
    room = sum(extent(size, width) for size in program.ops["size"][ops].tolist())
    if k + n >= len(keep) or room > len(state.arena):
        return False
    new = np.zeros((n, width), state.arena.dtype)
    new[:, :k], rows[:, kept] = rows[:, kept], 0.0
    factor = ellipsoids.factors(ellipsoids.around(rows[None], balls))[0]
    factor[flat] = 0.0
    new[:, k : k + n] = factor
    if not np.isfinite(new).all():
        return False
    rounded = control["unit"] * np.abs(factor).sum(axis=1) + n * control["tiny"]
    values["error"][dense] = (values["error"][dense] + rounded) * (1 + gamma(n + 4))
    values["radius"][dense[~flat]] = PENDING
    values["own_column"][owning] = np.cumsum(keep)[values["own_column"][owning]] - 1
    _lay_out(program, state, ops, new)
    latest = state.origins[: len(keep)].min()  # the search blames the ball as it does this error
    state.origins[:k], state.origins[k : k + n] = state.origins[kept], latest
    state.balls[0, [START, STOP, ORDER, SHARED]] = k, k + n, 2, 0
    control["balls"], control["columns"], control["fold_at"] = 1, k + n, k + (1 + PERIOD) * n
    return True
