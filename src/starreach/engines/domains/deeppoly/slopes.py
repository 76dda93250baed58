"""Optimised slopes: relaxations that are chosen for one atom of the property.

This is the idea of α-CROWN (Xu, Zhang, Wang, Wang, Jana, Lin and Hsieh, "Fast and Complete", ICLR
2021), here for any elementwise function. Each step finds the *witness*, the point of the relaxed
program where the atom's bound is met, and turns every plane part of the way towards the one that is
tightest there. The witness is only a guide, since every plane's offset is bounded afresh.
docs/convolutions.md has the derivation.
"""

import math

import numpy as np

from starreach.base.arrays import Array, Bools, Floats
from starreach.base.clock import Deadline
from starreach.engines.domains.deeppoly.analysis import DeepPoly
from starreach.engines.domains.deeppoly.substitution import RelaxedProgram, unpack
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.matrices import apply_terms
from starreach.ir.packed import OpKind, Packed
from starreach.jit.compiler import allocating_kernel
from starreach.relaxations.binary import WORKSPACE, bounds_at
from starreach.relaxations.elementwise import SAMPLE_SPACE, turn_plane
from starreach.relaxations.polygon import HIGH, LOW, OVER, SLOPE, UNDER


@allocating_kernel
def _vector_witness(
    program: Packed, i: int, relaxed: RelaxedProgram, coefficients: Floats, point: Floats
) -> None:
    """Fill in vector operation i's results, with the remainder that lowers the form most."""
    op, x = program.ops[i], program.reads[program.ops[i].reads :]
    width, k, gradient, mixing, factors = unpack(program, i, relaxed.vectors)
    direction = np.zeros(width)
    for r in range(op.rows):
        first, factor, length = op.first + r * width, factors[r * width * width :], 1e-300
        for j in range(width if op.balls else 0):
            direction[j] = 0.0
            for c in range(width):
                direction[j] += factor[c * width + j] * coefficients[first + c]
            length += direction[j] ** 2
        for c in range(width):
            total = relaxed.vectors.remainders[first + c, 0 if coefficients[first + c] > 0 else 1]
            for j in range(k):
                total += gradient[(r * width + c) * k + j] * point[x[r * k + j]]
                total += mixing[r * k + j] * point[x[(op.rows + c) * k + j]] if op.columns else 0.0
            for j in range(width if op.balls else 0):
                total -= factor[c * width + j] * direction[j] / math.sqrt(length)
            point[first + c] = total


@allocating_kernel
def _dual_norm(program: Packed, sources: Array, coefficients: Floats) -> float:
    """Return the dual norm of the coefficients on the inputs that are in a ball."""
    squares, peak = 1e-300, 0.0
    for op in program.ops:
        for r in range(op.size if op.kind == OpKind.LOAD else 0):
            order, coefficient = (
                sources[program.reads[op.reads + r]].order,
                abs(coefficients[op.first + r]),
            )
            squares, peak = (
                squares + coefficient * coefficient * (order == 2),
                max(peak, coefficient * (order == 1)),
            )
    return max(math.sqrt(squares), peak)


@allocating_kernel
def _witness(
    program: Packed, relaxed: RelaxedProgram, opaque: Bools, coefficients: Floats
) -> Floats:
    """Return a value for each slot, given the coefficient that the form had on it."""
    point, rows = np.zeros(len(coefficients)), np.arange(len(coefficients))
    dual = _dual_norm(program, relaxed.sources, coefficients)
    for i in range(len(opaque)):
        op = program.ops[i]
        stop = opaque[i] or op.kind == OpKind.LOAD
        for r in range(op.size):
            slot = op.first + r
            v, coefficient = relaxed.values[slot], coefficients[slot]
            if op.kind == OpKind.LOAD and relaxed.sources[program.reads[op.reads + r]].order:
                source = relaxed.sources[program.reads[op.reads + r]]
                moves = source.order == 2 or abs(coefficient) == dual
                point[slot] = source.centre - source.own * moves * coefficient / dual
            elif stop:
                point[slot] = (
                    v.lower if coefficient > 0 else v.upper if coefficient < 0 else v.centre
                )
            elif op.kind == OpKind.AFFINE:
                point[slot] = program.slots[slot].bias
            elif op.kind == OpKind.ELEMENTWISE:
                plane = relaxed.planes[op.elements + r, UNDER if coefficient > 0 else OVER]
                point[slot] = plane[LOW if coefficient > 0 else HIGH]
                for side in range(op.read_count // op.size):
                    x = program.reads[op.reads + side * op.size + r]
                    point[slot] += plane[SLOPE + side] * point[x]
        if not stop and op.kind == OpKind.AFFINE:
            apply_terms(program, i, program.weights, point.reshape(-1, 1), rows, False)
        elif not stop and op.kind == OpKind.VECTOR:
            _vector_witness(program, i, relaxed, coefficients, point)
    return point


@allocating_kernel
def _turn(
    program: Packed,
    preactivations: Floats,
    planes: Floats,
    coefficients: Floats,
    point: Floats,
    share: float,
    least: float,
) -> None:
    """Turn each plane by this share towards the one that is tightest at `point`.

    A plane that can cost the bound no more than `least` is left alone.
    """
    work, samples = np.empty(WORKSPACE), np.empty(SAMPLE_SPACE)
    for op in program.ops:
        for r in range(op.size if op.kind == OpKind.ELEMENTWISE else 0):
            coefficient, f = coefficients[op.first + r], op.function
            plane = planes[op.elements + r, UNDER if coefficient > 0 else OVER]
            if abs(coefficient) * (plane[HIGH] - plane[LOW]) > least:
                x = point[program.reads[op.reads + r]]
                y = point[program.reads[op.reads + op.read_count - op.size + r]]
                bounds, sign = bounds_at(preactivations, op.elements + r), -np.sign(coefficient)
                turn_plane(f, bounds, plane, sign, x, y, share, op.p, op.q, work, samples)


class Slopes:
    """One atom's own relaxations, and the pre-activation bounds that they hold on.

    It copies both from an analysis that has run, so a branch may narrow them.
    """

    def __init__(self, analysis: DeepPoly, atom: int) -> None:
        self._analysis, self._atom, self._opaque = analysis, np.array([atom]), analysis.opaque()
        self.preactivations, self.planes = (
            analysis.forward.state.preactivations.copy(),
            analysis.planes.copy(),
        )
        self._relaxed = analysis.relaxation()._replace(planes=self.planes)
        self._every = np.arange(len(analysis.forward.packed.slots))
        #: The coefficient that the last substitution had on each slot.
        self.coefficients = np.zeros(len(self._every))

    @np.errstate(all="ignore")
    def optimise(self, steps: range, deadline: Deadline, enough: float) -> float:
        """Take these steps, and return the best bound on the atom.

        It stops early once the bound is above `enough`, or once it is unlikely to get there.
        """
        packed, history, point = self._analysis.forward.packed, [-np.inf], None
        for step in steps:
            bounds, coefficients = self._analysis.traced(self._atom, self._every, self._relaxed)
            self.coefficients = coefficients[:, 0]
            history.append(best := max(history[-1], float(bounds[0])))
            earlier = history[max(len(history) - 1 - HEURISTICS.slope_recent_steps, 0)]
            hope = best + HEURISTICS.slope_hope * (best - earlier)
            if not -np.inf < best <= enough < hope or step == steps[-1] or deadline.passed:
                break
            met = _witness(packed, self._relaxed, self._opaque, self.coefficients)
            momentum = HEURISTICS.slope_momentum
            point = met if point is None else momentum * point + (1 - momentum) * met
            share = HEURISTICS.slope_step / (step + HEURISTICS.slope_delay)
            least = HEURISTICS.slope_negligible * abs(best)
            _turn(packed, self.preactivations, self.planes, self.coefficients, point, share, least)
        return history[-1]
