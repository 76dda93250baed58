"""Planes chosen for one rival, as α-CROWN's are. docs/convolutions.md has the derivation.

Each step finds the point where the rival's bound is met, and turns every plane part of the way
towards the one that is tightest there.
"""

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.engines.domains.deeppoly.analysis import DeepPoly
from starreach.engines.domains.deeppoly.witness import witness
from starreach.ir.packed import Kind, Packed
from starreach.jit.compiler import allocating_kernel, kernel
from starreach.relaxations.envelope import SAMPLES, sample, tilt_at
from starreach.relaxations.functions import TWO
from starreach.relaxations.outline import X, Y, region_at
from starreach.relaxations.parallel_planes import residual
from starreach.relaxations.polygon import HIGH, LOW, OVER, SLOPE, UNDER, PreActivationBounds
from starreach.relaxations.products import WORKSPACE

#: Planes are fitted at most this share of the way to the edge, where the hull is upright.
REACH = 0.97
#: Step k turns the planes by the share TURN / (k + DELAY).
TURN, DELAY = 1.0, 3.0
#: The share of the points so far in the one that planes are turned towards.
MEMORY = 0.5
#: A plane that can cost under this share of the bound is left alone.
NEGLIGIBLE = 1e-6
#: A rival is given up if it would stay open at this many times the gain of the last few steps.
HOPE, FEW = 4.0, 4


@kernel
def _inside(
    f: int, region: PreActivationBounds, samples: Floats, x: float, y: float
) -> tuple[float, float]:
    """The point, moved towards the samples' centre until it is within REACH of the edge."""
    centre = SAMPLES // 2 if f < TWO else SAMPLES - 1
    cx, cy, share = samples[centre, X], samples[centre, Y], 1.0
    dx, dy = x - cx, 0.0 if f < TWO else y - cy
    for a, b, low, high in (
        (1.0, 0.0, region.xl, region.xu),
        (0.0, 1.0, region.yl, region.yu),
        (region.kx, region.ky, region.sl, region.su),
        (region.kx, -region.ky, region.dl, region.du),
    ):
        move = a * dx + b * dy
        if move != 0:
            share = min(share, REACH * ((high if move > 0 else low) - a * cx - b * cy) / move)
    return cx + max(share, 0.0) * dx, cy + max(share, 0.0) * dy


@allocating_kernel
def _turn(
    program: Packed,
    regions: Floats,
    planes: Floats,
    pulls: Floats,
    point: Floats,
    share: float,
    least: float,
) -> None:
    work, samples = np.empty(WORKSPACE), np.empty((SAMPLES, 3))
    for op in program.ops:
        for r in range(op.size if op.kind == Kind.ELEMENTWISE else 0):
            pull, f = pulls[op.first + r], op.function
            plane = planes[op.curves + r, UNDER if pull > 0 else OVER]
            a, b, low, high = plane[SLOPE], plane[SLOPE + 1], plane[LOW], plane[HIGH]
            if not abs(pull) * (high - low) > least:
                continue
            region = region_at(regions, op.curves + r)
            x = point[program.reads[op.reads + r]]
            y = point[program.reads[op.reads + op.read_count - op.size + r]]
            sample(f, region, a, b, op.p, op.q, work, samples)
            x, y = _inside(f, region, samples, x, y)
            da, db = tilt_at(region, samples, low, high, -np.sign(pull), x, y)
            a, b = a + share * da, b + share * db
            low, high = residual(f, region, a, b, op.p, op.q, work)
            if high - low < np.inf:
                plane[SLOPE], plane[SLOPE + 1], plane[LOW], plane[HIGH] = a, b, low, high


class Slopes:
    """One atom's own planes, and the regions that they hold on. Made after `analysis.run`."""

    def __init__(self, analysis: DeepPoly, atom: int) -> None:
        self._analysis, self._atom, self._opaque = analysis, np.array([atom]), analysis.opaque()
        self.regions, self.planes = analysis.forward.state.regions.copy(), analysis.planes.copy()
        self._relaxed = analysis.relaxation()._replace(planes=self.planes)
        self._every = np.arange(len(analysis.forward.packed.slots))
        #: The coefficient that the last substitution had on each slot.
        self.pulls = np.zeros(len(self._every))

    @np.errstate(all="ignore")
    def optimise(self, steps: range, deadline: Deadline, enough: float) -> float:
        """The best bound on the atom in these steps. It stops once that is above `enough`."""
        packed, history, point = self._analysis.forward.packed, [-np.inf], None
        for step in steps:
            bounds, pulls = self._analysis.traced(self._atom, self._every, self._relaxed)
            self.pulls = pulls[:, 0]
            history.append(best := max(history[-1], float(bounds[0])))
            hope = best + HOPE * (best - history[max(len(history) - 1 - FEW, 0)])
            if not -np.inf < best <= enough < hope or step == steps[-1] or deadline.passed:
                break
            met = witness(packed, self._relaxed, self._opaque, self.pulls)
            point = met if point is None else MEMORY * point + (1 - MEMORY) * met
            share, least = TURN / (step + DELAY), NEGLIGIBLE * abs(best)
            _turn(packed, self.regions, self.planes, self.pulls, point, share, least)
        return history[-1]
