"""Where to split a branch. Every choice here is a heuristic: any split is sound."""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.engines.branching.cuts import column_metric
from starreach.engines.branching.duals import Slabs
from starreach.engines.branching.walk import Walk
from starreach.engines.star.folding import live_ops, slots_of
from starreach.engines.star.state import FRESH

#: A cut narrows only later steps, but sees only earlier variables. It goes where this share of the
#: error has been made.
EARLY = 0.05
#: An input is halved instead if it makes up this share of what the inputs contribute.
DOMINANT = 0.3


class Plan(NamedTuple):
    """Halve input `position` or, if `direction` is given, cut along it just before `op`."""

    position: int = 0
    op: int = 0
    direction: Array | None = None


def _main_direction(rows: Array, slabs: Slabs | None) -> Array:
    """The combination of rows that varies most, counting each slab as a noisy measurement."""
    root = np.sqrt(column_metric(rows))
    scaled = rows * root
    covariance = (scaled @ scaled.T).astype(np.float64)
    if slabs is not None:
        n = min(len(root), slabs.normals.shape[1])
        normals = (slabs.normals[:, :n] * root[:n]).astype(np.float64)
        gram, along = normals @ normals.T, scaled[:, :n] @ normals.T
        left = np.clip(np.ptp(np.clip(slabs.limits, -1, 1), axis=1) / 2, 1e-3, 0.99) ** 2
        noise = np.diag(np.diag(gram) * left / (1 - left) + 1e-30)
        covariance -= along @ np.linalg.solve(gram + noise, along.T)
    top = np.random.default_rng(0).normal(size=len(rows))
    for _ in range(12):
        top = covariance @ top
        top /= np.abs(top).max() + 1e-300
    return np.asarray(top.astype(rows.dtype) @ rows)


@np.errstate(all="ignore")
def plan(walk: Walk, widths: Floats) -> Plan:
    """How to split the branch of a finished walk, whose inputs have these widths."""
    widest = Plan(int(widths.argmax()))
    if walk.trouble is None or not walk.marks or not np.isfinite(walk.trouble.rows).all():
        return widest
    rows, slabs = walk.trouble
    rows = rows / (np.abs(rows).sum(axis=1).max() + 1e-30)
    mass, origins = np.abs(rows).sum(axis=0), walk.forward.state.origins[: rows.shape[1]]
    inputs = np.where(origins <= FRESH, 0, mass)
    if not inputs.any():
        return widest
    if inputs.max() >= DOMINANT * inputs.sum():
        return Plan(int(origins[inputs.argmax()]))
    ops, columns = np.array([mark for mark in walk.marks if mark[1] <= len(mass)]).reshape(-1, 2).T
    if not len(ops):
        return Plan(int(origins[inputs.argmax()]))
    # Errors made by a front end are out of a cut's reach, so they do not count.
    packed, blocks = walk.forward.packed, walk.forward.state.blocks
    fresh = np.flatnonzero(origins <= FRESH)
    makers = walk.forward.makers(fresh)
    blame = np.cumsum(mass[fresh] * (blocks["start"][makers] == 0))
    last = makers[np.searchsorted(blame, EARLY * blame[-1])] if len(blame) else ops[0]
    # Cut right after a matrix product, where the step's new inputs have joined the state.
    products = np.cumsum(packed.ops["dense"])[ops]
    k = np.searchsorted(products, products[max(np.searchsorted(ops, last, "right") - 1, 0)])
    return Plan(op=int(ops[k]), direction=_main_direction(rows[:, : columns[k]], slabs))


@np.errstate(all="ignore")
def in_live_values(walk: Walk, direction: Array) -> tuple[Ints, Floats, Array]:
    """The live values, the combination of them that is nearest to the direction, and their rows."""
    forward = walk.forward
    slots = slots_of(forward.packed, live_ops(forward.packed, forward.state))
    rows = forward.rows(slots)
    scale = np.abs(rows).sum(axis=1).max() + 1e-30
    root = np.sqrt(column_metric(rows / scale))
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
