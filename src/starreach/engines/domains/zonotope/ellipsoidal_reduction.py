"""Ellipsoidal order reduction: it encloses the small noise symbols in one ellipsoid.

A recurrent state has a few hundred values, and soon thousands of noise symbols. Boxed, their errors
would grow at every later step, which is the wrapping effect. An ellipsoid needs only one symbol for
each live value, and an affine map takes it to another ellipsoid with no loss. docs/parameters.md
has the derivation.
"""

from typing import Any

import numpy as np

from starreach.base.arrays import Array, Bools, Ints
from starreach.base.rounding import gamma
from starreach.engines.domains.zonotope.order_reduction import block_of, live_ops, slots_of
from starreach.engines.domains.zonotope.passes import ZonotopePass
from starreach.engines.domains.zonotope.rows import extent
from starreach.engines.domains.zonotope.state import FRESH, NO_COLUMN, PENDING, REDUCE, State
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.packed import Packed
from starreach.jit.simd import TILE
from starreach.relaxations.balls import ORDER, SHARED, START, STOP
from starreach.relaxations.vectors import ellipsoids


def pays(program: Packed) -> bool:
    """Tell whether a program is large enough for this reduction to save time."""
    return bool(
        float(program.work[-1]) * program.slots["shared"].sum() >= HEURISTICS.ellipsoid_min_work
    )


class EllipsoidalPass(ZonotopePass):
    """A pass that reduces its order to ellipsoids: a little looser, at a constant cost a step."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.state.control["reduce_at"] = self.columns + HEURISTICS.ellipsoid_first

    def serve(self, status: int) -> None:
        work, control = self.packed.work, self.state.control
        if (
            status == REDUCE
            and work[-1] - work[self.op] < HEURISTICS.ellipsoid_last_share * work[-1]
        ):
            control["reduce_at"] = 2 * self.columns
            return
        if status == REDUCE and self._fewer_values_follow():
            control["excess"] = 2**60  # The kernel then pauses again at the next product.
            return
        with np.errstate(all="ignore"):
            reduced = status == REDUCE and reduce_to_ellipsoid(self.packed, self.state)
        if not reduced:
            super().serve(status)

    def _fewer_values_follow(self) -> bool:
        """Tell whether to wait for as large a product, a few time steps on, with fewer live values.

        In the middle of a step all its gates are alive, which may be too many for an ellipsoid.
        """
        ops, work, i = self.packed.ops, np.diff(self.packed.work), self.op
        if self.state.blocks["width"][i] >= 2 * self.state.control["reduce_at"][0]:
            return False
        sizes = ops["size"] * (ops["read_count"] > 0)  # Any other operation has no generators.
        alive = np.cumsum(sizes - np.bincount(ops["last_use"], sizes, len(ops) + 1)[:-1])
        ahead = np.arange(
            i + 1, np.searchsorted(ops["step"], ops["step"][i] + HEURISTICS.ellipsoid_wait)
        )
        fewest = alive[ahead[work[ahead] >= work[i] / 2] - 1].min(initial=np.inf)
        return bool(fewest < alive[i - 1] and fewest <= HEURISTICS.ellipsoid_max_values)


def _rows(program: Packed, state: State, ops: Ints) -> Array:
    """Stack these operations' blocks into one matrix that has every column."""
    sizes = program.ops["size"][ops]
    rows = np.zeros((sizes.sum(), state.control["columns"][0] + TILE))
    for op, top in zip(ops, np.cumsum(sizes) - sizes, strict=True):
        block, held = block_of(program, state, op)
        run = slice(len(held)) if held[-1] == len(held) - 1 else held  # a slice is much faster
        rows[top : top + len(block), run] = block
    return rows[:, :-TILE]


def _kept(state: State, rows: Array, owning: Ints) -> Bools:
    """Choose the noise symbols that stay outside the ellipsoid.

    They are the parameters, the values' own symbols, and as many of the largest others as there are
    values.
    """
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
    """Write the stacked rows back to the arena, as the blocks of these operations."""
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


def reduce_to_ellipsoid(program: Packed, state: State) -> bool:
    """Reduce the zonotope's order, or put that off if it has too few noise symbols to pay.

    Returns:
        False if the method does not apply. Nothing has then changed, and the caller should box
        instead.
    """
    control, values, live = state.control[0], state.values, live_ops(program, state)
    ops, balls = live[state.blocks["width"][live] > 0], state.balls[: control["balls"]]
    slots, dense = slots_of(program, live), slots_of(program, ops)
    n, owning = len(dense), slots[values["own"][slots] != 0]
    # Later inputs join the head's columns and the noise's ball, so those must be complete.
    if (
        n > HEURISTICS.ellipsoid_max_values
        or balls[:, SHARED].any()
        or control["op"] < control["parameter_ops"]
    ):
        return False
    enough = control["head"] + (1 + HEURISTICS.ellipsoid_period) * n
    if not n or control["columns"] < enough:
        control["reduce_at"] = max(enough, control["reduce_at"])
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
    control["balls"], control["columns"], control["reduce_at"] = (
        1,
        k + n,
        k + (1 + HEURISTICS.ellipsoid_period) * n,
    )
    return True
