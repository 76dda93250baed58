"""Cuts, and the slabs that they become in one pass of the zonotope.

A *cut* limits a linear function of the model's values, so it means the same in every pass. A *slab*
is a cut written in one pass's noise symbols, lo ≤ d·α ≤ hi, with its rounding paid for.
"""

from dataclasses import dataclass, replace

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import TINY, gamma
from starreach.engines.branching.hyperplanes.duals import Slabs, tighten
from starreach.engines.domains.zonotope.passes import ZonotopePass
from starreach.engines.domains.zonotope.state import VALUE
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.nodes import Vector
from starreach.relaxations.balls import ORDER, SHARED, START, STOP, ball_norms
from starreach.relaxations.planes import box_bounds
from starreach.relaxations.polygon import XL, XU


@dataclass(frozen=True, eq=False)
class StateCut:
    """The constraint lower ≤ weight @ value[slots] ≤ upper, on values that live before `op`."""

    op: int
    slots: Ints
    weight: Floats
    lower: float
    upper: float


class BandCut(StateCut):
    """A cut on one log band energy, a result of the operation before `op`."""

    def impose(self, forward: ZonotopePass) -> None:
        """Make the pass relax that operation within the cut's limits."""
        i = self.op - 1
        op = forward.replaced.get(i, forward.program.ops[i])
        assert isinstance(op, Vector)
        band = int(self.slots[0] - forward.program.first[i])
        forward.replaced[i] = replace(
            op, function=op.function.limited(band, self.lower, self.upper)
        )


class EmptyBranch(Exception):
    """No input meets the branch's cuts."""


def supports(rows: Array, balls: Ints) -> Floats:
    """Return each row's support function, an upper bound on row·α. A row may end inside a ball."""
    runs, out = balls.copy(), np.empty(len(rows))
    runs[:, :ORDER] = runs[:, :ORDER].clip(0, rows.shape[1])
    ball_norms(np.ascontiguousarray(rows), runs, out)
    return out


def column_metric(rows: Array, balls: Ints) -> Array:
    """Return weights w such that √(Σ wⱼvⱼ²) mimics the support function of rows v like these."""
    size = np.einsum("ij,ij->j", rows, rows)
    if len(balls):  # The noise symbols of one ball count as one.
        group = np.arange(1, len(size) + 1)
        for start, stop, shared in balls[:, [START, STOP, SHARED]].tolist():
            group[start:stop] = 0 if shared else start + 1
        size = np.bincount(group, size)[group].astype(rows.dtype)
    size = np.sqrt(size)
    return np.asarray(1 / (size + 1e-6 * size.max(initial=0) + 1e-30))


@np.errstate(all="ignore")
def project(forward: ZonotopePass, slots: Ints, weight: Floats, rows: Array) -> tuple[Array, Array]:
    """Write linear functions of the pass's values in its noise symbols.

    Args:
        forward: The pass.
        slots: The values, of shape [n].
        weight: The functions, of shape [k, n].
        rows: The values' generators, of shape [n, symbols].

    Returns:
        The generators of weight @ value[slots], and a VALUE for each, whose error covers rounding.
    """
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


def with_cut(slabs: Slabs | None, forward: ZonotopePass, cut: StateCut) -> Slabs | None:
    """Add a cut to the slabs. Only the latest are kept, since forgetting one is sound."""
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
        normals = np.vstack([np.pad(slabs.normals, padding), normals])[-HEURISTICS.max_slabs :]
        limits = np.vstack([slabs.limits, limits])[-HEURISTICS.max_slabs :]
    typical = np.vstack([rows / np.abs(rows).sum(axis=1).max(), normals / 100])
    metric = column_metric(typical, forward.balls)
    weighted = np.ascontiguousarray((normals * metric).T)
    gram = (normals @ weighted).astype(np.float64)
    return Slabs(normals, limits, metric, weighted, gram, supports(normals, forward.balls))


def narrow(
    slabs: Slabs,
    forward: ZonotopePass,
    rows: Array,
    values: Array,
    slots: Ints,
    preactivations: Floats,
) -> None:
    """Tighten pre-activation bounds under the slabs, as `duals.tighten` does.

    Raises:
        EmptyBranch: No input lies in all the slabs.
    """
    # After an overflow the rows mean nothing, and must not make a branch look empty.
    if not forward.failed and not tighten(
        slabs, rows, forward.balls, values, slots, preactivations, *forward.limits
    ):
        raise EmptyBranch


def ranges(
    slabs: Slabs | None, forward: ZonotopePass, slots: Ints, weight: Floats, rows: Array
) -> Floats:
    """Bound weight @ value[slots] under the slabs. The result has the shape [k, 2]."""
    generators, v = project(forward, slots, weight, rows)
    reach = (v["error"] + supports(generators, forward.balls)) * (1 + gamma(2)) + gamma(2) * np.abs(
        v["centre"]
    )
    preactivations = box_bounds(v["centre"] - reach, v["centre"] + reach)
    if slabs is not None:
        narrow(slabs, forward, generators, v, np.arange(len(v)), preactivations)
    return preactivations[:, [XL, XU]]
