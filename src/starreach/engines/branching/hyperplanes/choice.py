"""Where to split a branch. Every choice here is a heuristic: any split is sound."""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.engines.branching.hyperplanes.bands import BandCut, band_cuts
from starreach.engines.branching.hyperplanes.duals import Slabs, tighten
from starreach.engines.branching.hyperplanes.passes import CutPass
from starreach.engines.branching.hyperplanes.slabs import column_metric, reaches
from starreach.engines.domains.zonotope.order_reduction import live_ops, slots_of
from starreach.engines.domains.zonotope.state import FRESH, VALUE
from starreach.relaxations.balls import STOP
from starreach.relaxations.planes import box_bounds
from starreach.relaxations.polygon import XL, XU

#: Errors compound, so every step that makes any counts about the same, however little it makes.
BLAME_POWER = 0.05
#: What a cut is worth before the branch's latest one, and beside it, against one after it.
BEFORE, BESIDE = 0.3, 0.85
#: An input is halved instead if it makes up this share of what the inputs contribute.
DOMINANT = 0.3


class Plan(NamedTuple):
    """Halve input `position` or, if `direction` is given, cut along it just before `op`."""

    position: int = 0
    op: int = 0
    direction: Array | None = None
    #: The middle of the direction's range under all the slabs, as a share of its radius.
    at: float = 0.0
    #: If there are any, split a band by these cuts instead.
    bands: tuple[BandCut, ...] = ()


def _main_direction(rows: Array, balls: Ints, slabs: Slabs | None) -> Array:
    """The combination of rows that varies most, counting each slab as a noisy measurement."""
    root = np.sqrt(column_metric(rows, balls))
    scaled = rows * root
    covariance = (scaled @ scaled.T).astype(np.float64)
    if slabs is not None:
        n = min(len(root), slabs.normals.shape[1])
        normals = (slabs.normals[:, :n] * root[:n]).astype(np.float64)
        gram, along = normals @ normals.T, scaled[:, :n] @ normals.T
        left = (
            np.clip(
                np.ptp(np.clip(slabs.limits / slabs.radii[:, None], -1, 1), axis=1) / 2, 1e-3, 0.99
            )
            ** 2
        )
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
    """The radius of the direction's first so many columns, and their range under the slabs."""
    rows = direction * (np.arange(len(direction)) < columns[:, None])
    values = np.zeros(len(rows), VALUE)
    radius = values["radius"] = reaches(rows, balls)
    regions = box_bounds(-radius, radius)
    if slabs is not None:
        tighten(slabs, rows, balls, values, np.arange(len(rows)), regions, 0.0, 0.0)
    return radius, regions[:, [XL, XU]]


def _blame(walk: CutPass, mass: Array, ops: Ints) -> Floats:
    """The part of these generators' mass that was made between each operation and the next."""
    forward = walk.forward
    fresh = np.flatnonzero(forward.state.origins[: len(mass)] <= FRESH)
    makers = forward.makers(fresh)
    # Errors made by a front end are out of a cut's reach, so they do not count.
    mass = mass[fresh] * (forward.state.blocks["local"][makers] == 0)
    stretch = np.searchsorted(ops, makers, "right")
    return np.bincount(stretch, mass, len(ops) + 1)[1:].astype(np.float64)


@np.errstate(all="ignore")
def plan(walk: CutPass, widths: Floats, last_cut: int) -> Plan:
    """How to split the branch of a finished walk, whose inputs have these widths.

    A cut narrows only later steps, but sees only earlier variables. Its gain is the share of each
    later step's width that it can halve.
    """
    widest = Plan(int(widths.argmax()))
    if walk.trouble is None or not walk.marks or not np.isfinite(walk.trouble.rows).all():
        return widest
    (rows, slabs), balls = walk.trouble, walk.forward.balls
    balls = balls[balls[:, STOP] <= rows.shape[1]]
    rows = rows / (np.abs(rows).sum(axis=1).max() + 1e-30)
    if bands := band_cuts(walk.forward, rows):
        return Plan(bands=bands)
    mass, origins = np.abs(rows).sum(axis=0), walk.forward.state.origins[: rows.shape[1]]
    inputs = np.where(origins <= FRESH, 0, mass)
    if not inputs.any():
        return widest
    ops, columns = np.array([mark for mark in walk.marks if mark[1] <= len(mass)]).reshape(-1, 2).T
    inputs *= walk.forward.state.sources["order"][origins.clip(0)] == 0  # a ball is not halved
    if inputs.max() > DOMINANT * np.where(origins <= FRESH, 0, mass).sum() or not len(ops):
        return Plan(int(origins[inputs.argmax()]))
    # Cut right after a matrix product, where the step's new inputs have joined the state.
    _, first = np.unique(np.cumsum(walk.forward.packed.ops["dense"])[ops], return_index=True)
    ops, columns = ops[first], columns[first]
    _, ends = _prefix_ranges(_main_direction(rows, balls, slabs), columns, balls, slabs)
    width = np.maximum(ends[:, 1] - ends[:, 0], 1e-30)
    steps = _blame(walk, mass, ops) ** BLAME_POWER / np.maximum.accumulate(width)
    gain = width * np.cumsum(steps[::-1])[::-1]
    k = np.argmax(gain * np.select([ops < last_cut, ops == last_cut], [BEFORE, BESIDE], 1.0))
    direction = _main_direction(rows[:, : columns[k]], balls, slabs)
    padded = np.pad(direction, (0, len(mass) - len(direction)))
    (radius,), (ends,) = _prefix_ranges(padded, columns[k : k + 1], balls, slabs)
    return Plan(op=int(ops[k]), direction=direction, at=float(ends.mean() / radius))


@np.errstate(all="ignore")
def in_live_values(walk: CutPass, direction: Array) -> tuple[Ints, Floats, Array]:
    """The live values, the combination of them that is nearest to the direction, and their rows."""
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
