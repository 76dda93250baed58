"""Chooses where hyperplane splitting splits a branch: at the state, at an input or at a band.

Every choice here is a heuristic, since any split is sound.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.engines.branching.hyperplanes.duals import Slabs, tighten
from starreach.engines.branching.hyperplanes.passes import CutPass
from starreach.engines.branching.hyperplanes.slabs import BandCut, column_metric, supports
from starreach.engines.domains.zonotope.order_reduction import live_ops, slots_of
from starreach.engines.domains.zonotope.passes import ZonotopePass
from starreach.engines.domains.zonotope.state import FRESH, VALUE
from starreach.engines.heuristics import HEURISTICS
from starreach.relaxations.balls import STOP
from starreach.relaxations.planes import box_bounds
from starreach.relaxations.polygon import XL, XU


class SplitChoice(NamedTuple):
    """Bisect input `position` or, if `direction` is given, cut across it just before `op`."""

    position: int = 0
    op: int = 0
    direction: Array | None = None
    #: The middle of the direction's range under all the slabs, as a share of its radius.
    at: float = 0.0
    #: If there are any, split a band by these cuts instead.
    bands: tuple[BandCut, ...] = ()


def _main_direction(rows: Array, balls: Ints, slabs: Slabs | None) -> Array:
    """Return the combination of rows that varies most, by power iteration on their covariance.

    Each slab counts as a noisy measurement, and lowers the covariance as in a Kalman filter.
    """
    root = np.sqrt(column_metric(rows, balls))
    scaled = rows * root
    covariance = (scaled @ scaled.T).astype(np.float64)
    if slabs is not None:
        n = min(len(root), slabs.normals.shape[1])
        normals = (slabs.normals[:, :n] * root[:n]).astype(np.float64)
        gram, along = normals @ normals.T, scaled[:, :n] @ normals.T
        kept = np.ptp(np.clip(slabs.limits / slabs.radii[:, None], -1, 1), axis=1) / 2
        left = np.clip(kept, 1e-3, 0.99) ** 2
        noise = np.diag(np.diag(gram) * left / (1 - left) + 1e-30)
        covariance -= along @ np.linalg.solve(gram + noise, along.T)
    top = np.random.default_rng(0).normal(size=len(rows))
    for _ in range(12):
        top = covariance @ top
        top /= np.abs(top).max() + 1e-300
    return np.asarray(top.astype(rows.dtype) @ rows)


def _prefix_ranges(
    direction: Array, columns: Ints, balls: Ints, slabs: Slabs | None
) -> tuple[Floats, Floats]:
    """For each count of leading noise symbols, return the direction's radius and its range."""
    rows = direction * (np.arange(len(direction)) < columns[:, None])
    values = np.zeros(len(rows), VALUE)
    radius = values["radius"] = supports(rows, balls)
    preactivations = box_bounds(-radius, radius)
    if slabs is not None:
        tighten(slabs, rows, balls, values, np.arange(len(rows)), preactivations, 0.0, 0.0)
    return radius, preactivations[:, [XL, XU]]


def _error_by_step(walk: CutPass, mass: Array, ops: Ints) -> Floats:
    """Return the part of these generators' mass that each of `ops` and its successors made."""
    forward = walk.forward
    fresh = np.flatnonzero(forward.state.origins[: len(mass)] <= FRESH)
    makers = forward.makers(fresh)
    # Errors made by a front end are out of a cut's reach, so they do not count.
    mass = mass[fresh] * (forward.state.blocks["local"][makers] == 0)
    stretch = np.searchsorted(ops, makers, "right")
    return np.bincount(stretch, mass, len(ops) + 1)[1:].astype(np.float64)


def _band_cuts(forward: ZonotopePass, rows: Array) -> tuple[BandCut, ...]:
    """Return the two halves of the band whose error most widens these rows, if it dominates."""
    ops, values, columns = forward.packed.ops, forward.state.values, rows.shape[1]
    is_levels = (ops["budget"] > 0) & (np.arange(len(ops)) < forward.op)
    slots = np.flatnonzero(is_levels[forward.packed.slots["owner"]])
    slots = slots[(values["own"][slots] != 0) & (values["own_column"][slots] < columns)]
    if forward.reductions or not len(slots):  # Order reduction renumbers the noise symbols.
        return ()
    mass, origins = np.abs(rows).sum(axis=0), forward.state.origins[:columns]
    front = (origins > FRESH) | is_levels[(FRESH - origins).clip(0)]
    costs = mass[values["own_column"][slots]]
    slot = slots[costs.argmax()]
    lower, upper = values["lower"][slot], values["upper"][slot]
    middle, after = lower / 2 + upper / 2, int(forward.packed.slots["owner"][slot]) + 1
    total = supports((mass * front)[None], forward.balls)[0]
    if not (costs.max() > HEURISTICS.dominant_band_share * total and lower < middle < upper):
        return ()
    halves = (-np.inf, middle), (middle, np.inf)
    return tuple(BandCut(after, np.array([slot]), np.ones(1), *half) for half in halves)


@np.errstate(all="ignore")
def choose_split(walk: CutPass, widths: Floats, last_cut: int) -> SplitChoice:
    """Choose how to split a branch that its pass has left open.

    Splitting the state at step t tightens only later steps, and removes only error made before t.
    We split at the step where that should help most.

    Args:
        walk: The branch's finished pass.
        widths: The width of each parameter in the branch.
        last_cut: The operation at which the branch was last cut, or 0.
    """
    widest = SplitChoice(int(widths.argmax()))
    if walk.target is None or not walk.marks or not np.isfinite(walk.target.rows).all():
        return widest
    (rows, slabs), balls = walk.target, walk.forward.balls
    balls = balls[balls[:, STOP] <= rows.shape[1]]
    rows = rows / (np.abs(rows).sum(axis=1).max() + 1e-30)
    if bands := _band_cuts(walk.forward, rows):
        return SplitChoice(bands=bands)
    mass, origins = np.abs(rows).sum(axis=0), walk.forward.state.origins[: rows.shape[1]]
    inputs = np.where(origins <= FRESH, 0, mass)
    if not inputs.any():
        return widest
    ops, columns = np.array([mark for mark in walk.marks if mark[1] <= len(mass)]).reshape(-1, 2).T
    if not len(ops):
        inputs *= walk.forward.state.sources["order"][origins.clip(0)] == 0  # No ball is split.
        return SplitChoice(int(origins[inputs.argmax()]))
    # Cut right after a matrix product, where the step's new inputs have joined the state.
    _, first = np.unique(np.cumsum(walk.forward.packed.ops["dense"])[ops], return_index=True)
    ops, columns = ops[first], columns[first]
    _, ends = _prefix_ranges(_main_direction(rows, balls, slabs), columns, balls, slabs)
    width = np.maximum(ends[:, 1] - ends[:, 0], 1e-30)
    errors = _error_by_step(walk, mass, ops) ** HEURISTICS.step_error_power
    steps = errors / np.maximum.accumulate(width)
    gain = width * np.cumsum(steps[::-1])[::-1]
    worth = np.select([ops < last_cut, ops == last_cut], HEURISTICS.earlier_split_worth, 1.0)
    k = np.argmax(gain * worth)
    direction = _main_direction(rows[:, : columns[k]], balls, slabs)
    padded = np.pad(direction, (0, len(mass) - len(direction)))
    (radius,), (ends,) = _prefix_ranges(padded, columns[k : k + 1], balls, slabs)
    return SplitChoice(op=int(ops[k]), direction=direction, at=float(ends.mean() / radius))


@np.errstate(all="ignore")
def in_live_values(walk: CutPass, direction: Array) -> tuple[Ints, Floats, Array]:
    """Return the live slots, the weights on them that best give the direction, and their rows."""
    forward = walk.forward
    slots = slots_of(forward.packed, live_ops(forward.packed, forward.state))
    rows = forward.rows(slots)
    scale = np.abs(rows).sum(axis=1).max() + 1e-30
    root = np.sqrt(column_metric(rows / scale, forward.balls))
    a, target = rows * (root / scale), np.resize(direction, len(root)) * root
    # Conjugate gradients on the normal equations. Stopping early keeps the weights small.
    weight, slope = np.zeros(len(slots)), (a @ target).astype(np.float64)
    step = slope.copy()
    for _ in range(6):
        curved = a @ (step.astype(a.dtype) @ a)
        if not (rate := slope @ slope / (step @ curved)) < np.inf:
            break
        weight, before, slope = weight + rate * step, slope @ slope, slope - rate * curved
        step = slope + (slope @ slope / before) * step
    return slots, np.nan_to_num(weight / np.abs(weight).max()), rows
