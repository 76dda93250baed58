"""A star pass under cuts: limits on linear functions of the values alive at some point."""

from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import TINY, gamma
from starreach.engines.branching.hyperplanes.duals import Slabs, tighten
from starreach.engines.domains.zonotope.passes import Pass
from starreach.engines.domains.zonotope.state import VALUE
from starreach.relaxations.balls import ORDER, SHARED, START, STOP, ball_norms
from starreach.relaxations.planes import box_bounds
from starreach.relaxations.polygon import XL, XU

#: Only the latest slabs are used. Forgetting one is sound.
MAX_SLABS = 12


@dataclass(frozen=True, eq=False)
class StateCut:
    """lower ≤ weight @ slot[slots] ≤ upper, among values that are alive just before `op`.

    It speaks of the model's values, not of variables, so it means the same in every pass.
    """

    op: int
    slots: Ints
    weight: Floats
    lower: float
    upper: float


class Empty(Exception):
    """No input meets the branch's cuts."""


def reaches(rows: Array, balls: Ints) -> Floats:
    """An upper bound on each row·α. The rows may end before some of the balls do."""
    runs, out = balls.copy(), np.empty(len(rows))
    runs[:, :ORDER] = runs[:, :ORDER].clip(0, rows.shape[1])
    ball_norms(np.ascontiguousarray(rows), runs, out)
    return out


def column_metric(rows: Array, balls: Ints) -> Array:
    """Weights w for which √(Σ wⱼvⱼ²) is about proportional to the reach of rows like these."""
    size = np.einsum("ij,ij->j", rows, rows)
    if len(balls):  # The columns of one ball count as one.
        group = np.arange(1, len(size) + 1)
        for start, stop, shared in balls[:, [START, STOP, SHARED]].tolist():
            group[start:stop] = 0 if shared else start + 1
        size = np.bincount(group, size)[group].astype(rows.dtype)
    size = np.sqrt(size)
    return np.asarray(1 / (size + 1e-6 * size.max(initial=0) + 1e-30))


@np.errstate(all="ignore")
def project(forward: Pass, slots: Ints, weight: Floats, rows: Array) -> tuple[Array, Array]:
    """The generators of weight @ slot[slots], and a VALUE for each of its rows."""
    v, size = forward.state.values[slots], np.abs(weight)
    unit, tiny = forward.limits
    generators = weight.astype(rows.dtype) @ rows
    rounding = 2 * (len(slots) + 4) * unit * v["radius"] + gamma(len(slots)) * np.abs(v["centre"])
    error = (size @ (v["error"] + rounding)) * (1 + gamma(len(slots)))
    error += tiny * (len(slots) * (rows.shape[1] + 1) * (1 + size.max()) + v["radius"].sum())
    radius = np.abs(generators).sum(axis=1, dtype=np.float64) * (1 + gamma(rows.shape[1]))
    out = np.zeros(len(weight), VALUE)
    out["centre"], out["error"], out["radius"] = weight @ v["centre"], error, radius
    return generators, out


def with_cut(slabs: Slabs | None, forward: Pass, cut: StateCut) -> Slabs | None:
    """The slabs, and this cut written in the pass's variables."""
    rows = forward.rows(cut.slots)
    (normal,), (v,) = project(forward, cut.slots, cut.weight[None], rows)
    centre, error, radius = v["centre"], v["error"], v["radius"]
    if not 1e-20 < radius < 1e20 or not np.isfinite(error):
        return slabs
    # Pay for the rounding of the normal's scaling, and of the limits.
    unit, tiny = forward.limits
    error += 4 * unit * radius + tiny * len(normal) * radius
    error += gamma(4) * (abs(centre) + min(abs(cut.lower), abs(centre) + 2 * radius + error))
    error += gamma(4) * min(abs(cut.upper), abs(centre) + 2 * radius + error) + TINY
    limits = np.array([[cut.lower - centre - error, cut.upper - centre + error]]) / radius
    normals, limits = (normal / radius).astype(normal.dtype)[None], np.clip(limits, -2, 2)
    if slabs is not None:
        padding = (0, 0), (0, len(normal) - slabs.normals.shape[1])
        normals = np.vstack([np.pad(slabs.normals, padding), normals])[-MAX_SLABS:]
        limits = np.vstack([slabs.limits, limits])[-MAX_SLABS:]
    typical = np.vstack([rows / np.abs(rows).sum(axis=1).max(), normals / 100])
    metric = column_metric(typical, forward.balls)
    weighted = np.ascontiguousarray((normals * metric).T)
    gram = (normals @ weighted).astype(np.float64)
    return Slabs(normals, limits, metric, weighted, gram, reaches(normals, forward.balls))


def narrow(
    slabs: Slabs, forward: Pass, rows: Array, values: Array, slots: Ints, regions: Floats
) -> None:
    """Tighten the regions of the operands in these slots: all the x, then any y."""
    # After an overflow the rows mean nothing, and must not make a branch look empty.
    if not forward.failed and not tighten(
        slabs, rows, forward.balls, values, slots, regions, *forward.limits
    ):
        raise Empty


def ranges(slabs: Slabs | None, forward: Pass, slots: Ints, weight: Floats, rows: Array) -> Floats:
    """The lower and upper bounds of each row of weight @ slot[slots], as two columns."""
    generators, v = project(forward, slots, weight, rows)
    reach = (v["error"] + reaches(generators, forward.balls)) * (1 + gamma(2)) + gamma(2) * np.abs(
        v["centre"]
    )
    regions = box_bounds(v["centre"] - reach, v["centre"] + reach)
    if slabs is not None:
        narrow(slabs, forward, generators, v, np.arange(len(v)), regions)
    return regions[:, [XL, XU]]
