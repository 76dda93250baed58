"""Bounds on the values of a `ScalarProgram` in a box of its two variables, by affine arithmetic.

For every θ in the box, each value that has been bounded satisfies

    |value − constant − slope0·θ₀ − slope1·θ₁| ≤ error    and    lower ≤ value ≤ upper.

This is a zonotope whose only noise symbols are the variables, and it takes the zonotope's linear
relaxations. A value is bounded only when a feature needs it. One that is linear in the box keeps
its form in every part of the box. See de Figueiredo and Stolfi, "Affine Arithmetic: Concepts and
Applications", Numerical Algorithms, 2004.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import LIBM, TINY, UNIT
from starreach.engines.enumeration.scalar_program import AFFINE, PARAMETERS, ScalarProgram
from starreach.jit.compiler import kernel
from starreach.jit.structs import by_address
from starreach.relaxations.binary import WORKSPACE
from starreach.relaxations.elementwise import parallel_relaxation
from starreach.relaxations.functions import TWO, Fn, Fn2
from starreach.relaxations.polygon import PreActivationBounds

#: The record of one value. `size` bounds the sum of the magnitudes of its form's terms. A `smear`
#: is a slope in which nothing cancels, and serves only to choose the parameter to split.
FORM_FIELDS = (
    "constant",
    "slope0",
    "slope1",
    "error",
    "size",
    "lower",
    "upper",
    "smear0",
    "smear1",
)
FORM = np.dtype([(name, "f8") for name in FORM_FIELDS])
#: The stamp of a value whose form needs no new bound in any part of the box.
SETTLED = 2**62
#: A form is settled if its error is under this share of its size.
NEGLIGIBLE = 2.0**-40
#: A square of this does not underflow.
_SMALL = 1e-150

#: The middle of a box in each parameter, and then its half-width in each, rounded up.
Cell: TypeAlias = tuple[float, float, float, float]


@by_address
class FeatureForms(NamedTuple):
    """The values of a program, which kernels change in place.

    Attributes:
        values: A `FORM` for each slot.
        stamps: For each slot, the number of the box in which it was bounded, or `SETTLED`.
        trail: The settled slots in order, after their count, so that they can be unsettled.
        stack: [depth, 2], the slots that wait for an operand, and which one.
        workspace: For the relaxations.
    """

    values: Array
    stamps: Ints
    trail: Ints
    stack: Ints
    workspace: Floats


def new_forms(program: ScalarProgram) -> FeatureForms:
    """Make room for a program's values. Only the parameters are known."""
    size = len(program.functions)
    values, stamps = np.zeros(size, FORM), np.zeros(size, np.int64)
    values[:PARAMETERS] = [(0, 1, 0, 0, 0, 0, 0, 1, 0), (0, 0, 1, 0, 0, 0, 0, 0, 1)]
    stamps[:PARAMETERS] = SETTLED
    trail, stack = np.zeros(size + 1, np.int64), np.empty((size, 2), np.int64)
    return FeatureForms(values, stamps, trail, stack, np.empty(WORKSPACE))


@kernel
def enter(
    forms: FeatureForms, low0: float, high0: float, low1: float, high1: float, kept: int
) -> Cell:
    """Move to a box, and unsettle all but the first `kept` slots of the trail."""
    for k in range(kept, forms.trail[0]):
        forms.stamps[forms.trail[k + 1]] = 0
    forms.trail[0] = kept
    for d, low, high in ((0, low0, high0), (1, low1, high1)):
        theta = forms.values[d]
        theta.lower, theta.upper, theta.size = low, high, max(-low, high)
    m0, m1, grow = low0 / 2 + high0 / 2, low1 / 2 + high1 / 2, 1 + 4 * UNIT
    return m0, m1, max(high0 - m0, m0 - low0) * grow, max(high1 - m1, m1 - low1) * grow


@kernel
def middle(x: Any, cell: Cell) -> float:
    """Evaluate a form at the middle of the box."""
    return float(x.constant + x.slope0 * cell[0] + x.slope1 * cell[1])


@kernel
def span(x: Any, cell: Cell) -> tuple[float, float]:
    """Bound a value in this box, which is the one that its form is for or a part of that."""
    centre = middle(x, cell)
    radius = abs(x.slope0) * cell[2] + abs(x.slope1) * cell[3] + x.error + 16 * UNIT * x.size
    return max(x.lower, centre - radius), min(x.upper, centre + radius)


@kernel
def _finish(v: Any, cell: Cell) -> None:
    """Give a new form its size, and narrow its interval. Overflow leaves nothing known."""
    v.error = v.error * (1 + 16 * UNIT) + TINY
    terms = abs(v.slope0) * (abs(cell[0]) + cell[2]) + abs(v.slope1) * (abs(cell[1]) + cell[3])
    v.size = (abs(v.constant) + terms + v.error) * (1 + 16 * UNIT)
    if v.size < math.inf and v.lower <= v.upper:
        v.lower, v.upper = span(v, cell)
    else:
        v.constant = v.slope0 = v.slope1 = 0.0
        v.error = v.size = v.upper = math.inf
        v.lower = -math.inf


@kernel
def _affine(program: ScalarProgram, values: Array, slot: int) -> None:
    """Bound a weighted sum. Its weights' errors pay for the rounding here."""
    constant, error = program.constants[slot, 0], program.constants[slot, 1]
    lower, upper = constant - error, constant + error
    slope0 = slope1 = smear0 = smear1 = 0.0
    for k in range(program.starts[slot], program.starts[slot + 1]):
        x, w, doubt = values[program.operands[k]], program.weights[k, 0], program.weights[k, 1]
        constant += w * x.constant
        slope0 += w * x.slope0
        slope1 += w * x.slope1
        error += abs(w) * x.error + doubt * x.size
        first, last = w * x.lower, w * x.upper
        first_doubt, last_doubt = doubt * abs(x.lower), doubt * abs(x.upper)
        lower += min(first - first_doubt, last - last_doubt)
        upper += max(first + first_doubt, last + last_doubt)
        smear0 += abs(w) * x.smear0
        smear1 += abs(w) * x.smear1
    v = values[slot]
    v.constant, v.slope0, v.slope1, v.error = constant, slope0, slope1, error
    v.lower, v.upper, v.smear0, v.smear1 = lower, upper, smear0, smear1


@kernel
def _radius(x: Any, a: float, y: Any, b: float, cell: Cell) -> float:
    """Bound how far a·x + b·y is from its value at the middle of the box, but for rounding."""
    moves = abs(a * x.slope0 + b * y.slope0) * cell[2] + abs(a * x.slope1 + b * y.slope1) * cell[3]
    return float(moves + abs(a) * x.error + abs(b) * y.error)


@kernel
def _magnitude(x: Any, y: Any, cell: Cell) -> tuple[float, float, float, float, float, float]:
    """Relax √(x² + y²) at its tangent, as `parallel_relaxation` would, for a tenth of the work.

    With the components A along the middle point and P across it, the magnitude less A is
    √(A² + P²) − A. That is never negative, falls with A and rises with |P|.
    """
    x0, y0 = middle(x, cell), middle(y, cell)
    length, a, b = math.sqrt(x0 * x0 + y0 * y0), 1.0, 0.0
    if length > _SMALL:
        inverse = 1 / length
        a, b = x0 * inverse, y0 * inverse
    pad = 32 * UNIT * (x.size + y.size) + 4 * _SMALL
    along, across = _radius(x, a, y, b, cell) + pad, _radius(x, -b, y, a, cell) + pad
    least = length - along
    gap = math.sqrt(least * least + across * across) - least + 2 * pad
    return a, b, -pad, gap, max(least - pad, 0.0), length + along + gap


@kernel
def _logarithm(lower: float, upper: float) -> tuple[float, float, float, float, float, float]:
    """Relax log x at its tangent, on a narrow positive range, with one call of the logarithm.

    For x = m·(1 + s) with |s| ≤ r < 1, log x − log m − s lies from −r² / (2·(1 − r)) to 0.
    """
    m = lower / 2 + upper / 2
    slope, value = 1 / m, math.log(m)
    r = (upper - lower) / 2 * slope + 8 * UNIT
    pad = 2 * LIBM * (abs(value) + 1)
    gap = r * r / (2 - 2 * r) + pad
    return slope, 0.0, value - 1 - gap, value - 1 + pad, value - r - gap, value + r + pad


@kernel
def _relaxation(
    f: int, x: Any, y: Any, p: float, q: float, cell: Cell, workspace: Floats
) -> tuple[float, float, float, float, float, float]:
    """Relax a function of x, or of x and y, in the box. The result is `parallel_relaxation`'s."""
    (xl, xu), (yl, yu), low, high = span(x, cell), span(y, cell), -math.inf, math.inf
    if f == Fn.CLIP and p <= xl and xu <= q:
        return 1.0, 0.0, 0.0, 0.0, xl, xu
    if f == Fn.LOG and xl > _SMALL and xu < 1.5 * xl:
        return _logarithm(xl, xu)
    if f == Fn2.MAXIMUM:
        radius = _radius(x, 1.0, y, -1.0, cell) + 32 * UNIT * (x.size + y.size)
        lead = middle(x, cell) - middle(y, cell)
        low, high = lead - radius, lead + radius
        if low >= 0 or xl >= yu:
            return 1.0, 0.0, 0.0, 0.0, xl, xu
        if high <= 0 or yl >= xu:
            return 0.0, 1.0, 0.0, 0.0, yl, yu
    bounds = PreActivationBounds(xl, xu, yl, yu, 1.0, 1.0, -math.inf, math.inf, low, high)
    return parallel_relaxation(f, bounds, p, q, workspace)


@kernel
def _elementwise(program: ScalarProgram, forms: FeatureForms, slot: int, cell: Cell) -> None:
    f, values, operands = program.functions[slot], forms.values, program.operands
    x, y = values[operands[program.starts[slot]]], values[operands[program.starts[slot + 1] - 1]]
    if f == Fn2.HYPOT:
        a, b, low, high, lower, upper = _magnitude(x, y, cell)
        steep_x = steep_y = 1.0
    else:
        p, q = program.constants[slot, 0], program.constants[slot, 1]
        a, b, low, high, lower, upper = _relaxation(f, x, y, p, q, cell, forms.workspace)
        steep_x, steep_y = abs(a), abs(b)
        if f == Fn2.PRODUCT:
            steep_x, steep_y = max(-y.lower, y.upper), max(-x.lower, x.upper)
        elif f < TWO and a == 0 and x.lower < x.upper:  # A flat relaxation hides the slope.
            steep_x = (upper - lower) / (x.upper - x.lower)
    v = values[slot]
    v.constant = a * x.constant + b * y.constant + (low / 2 + high / 2)
    v.slope0, v.slope1 = a * x.slope0 + b * y.slope0, a * x.slope1 + b * y.slope1
    rounding = 8 * UNIT * (abs(a) * x.size + abs(b) * y.size + abs(low) + abs(high))
    v.error = abs(a) * x.error + abs(b) * y.error + (high - low) / 2 + rounding
    v.lower, v.upper = lower, upper
    v.smear0 = steep_x * x.smear0 + steep_y * y.smear0
    v.smear1 = steep_x * x.smear1 + steep_y * y.smear1


@kernel
def substitute(result: Any, v: Any, x: Any, y: Any, cell: Cell) -> None:
    """Rewrite the form v, whose own variables have the forms x and y, in the variables of those."""
    a, b = v.slope0, v.slope1
    result.constant = v.constant + a * x.constant + b * y.constant
    result.slope0, result.slope1 = a * x.slope0 + b * y.slope0, a * x.slope1 + b * y.slope1
    rounding = 8 * UNIT * (abs(v.constant) + abs(a) * x.size + abs(b) * y.size)
    result.error = v.error + abs(a) * x.error + abs(b) * y.error + rounding
    result.lower, result.upper = v.lower, v.upper
    result.smear0 = v.smear0 * x.smear0 + v.smear1 * y.smear0
    result.smear1 = v.smear0 * x.smear1 + v.smear1 * y.smear1
    _finish(result, cell)


@kernel
def bound(program: ScalarProgram, forms: FeatureForms, slot: int, cell: Cell, now: int) -> int:
    """Bound a slot in the box with the number `now`, after any operands that still need it.

    Returns:
        How many values were bounded.
    """
    starts, operands, stamps, stack = program.starts, program.operands, forms.stamps, forms.stack
    depth, count, k = int(stamps[slot] < now), 0, starts[slot]
    while depth:
        end = starts[slot + 1]
        while k < end and stamps[operands[k]] >= now:
            k += 1
        if k < end:
            stack[depth, 0], stack[depth, 1] = slot, k + 1
            slot, depth = operands[k], depth + 1
            k = starts[slot]
            continue
        v, settled = forms.values[slot], program.functions[slot] == AFFINE
        if settled:
            _affine(program, forms.values, slot)
            for k in range(starts[slot], end):
                if stamps[operands[k]] != SETTLED:
                    settled = False
                    break
        else:
            _elementwise(program, forms, slot, cell)
        _finish(v, cell)
        stamps[slot] = now
        if settled or v.error < NEGLIGIBLE * v.size:
            forms.trail[0] += 1
            stamps[slot], forms.trail[forms.trail[0]] = SETTLED, slot
        depth, count = depth - 1, count + 1
        slot, k = stack[depth, 0], stack[depth, 1]
    return count
