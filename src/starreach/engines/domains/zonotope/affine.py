"""The centres, errors and intervals of an affine operation's results."""

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.state import State
from starreach.ir.packed import Packed
from starreach.jit.compiler import kernel, summing_kernel

#: Roundings allowed beyond one for each term: the coefficients' own error and merged biases.
SPARE = 128
# The scratch table has three groups of rows: facts of a term's operands, the term's sums of those,
# and the totals over the terms.
OPERAND, SUM, TOTAL = 0, 5, 10
CENTRE, ERROR, MIDDLE, HALF, MASS = range(5)
LOWER, UPPER, CANCELS = MIDDLE, HALF, 5


@summing_kernel
def _sums(transposed: Floats, k: int, size: int, table: Floats, row: int) -> None:
    """W @ the operands' CENTRE or MIDDLE, and |W| @ the other rows that go with it."""
    x, y, z = table[OPERAND + row], table[OPERAND + row + 1], table[OPERAND + MASS]
    plain, spread, mass = table[SUM + row], table[SUM + row + 1], table[SUM + MASS]
    for i in range(size):
        plain[i] = spread[i] = 0.0
    for i in range(size if row == MIDDLE else 0):
        mass[i] = 0.0
    for j in range(0, k, 4):  # the operands are padded with zeros
        wa, wb = transposed[j * size :], transposed[min(j + 1, k - 1) * size :]
        wc, wd = transposed[min(j + 2, k - 1) * size :], transposed[min(j + 3, k - 1) * size :]
        xa, xb, xc, xd = x[j], x[j + 1], x[j + 2], x[j + 3]
        ya, yb, yc, yd = y[j], y[j + 1], y[j + 2], y[j + 3]
        za, zb, zc, zd = z[j], z[j + 1], z[j + 2], z[j + 3]
        for i in range(size):
            a, b, c, d = wa[i], wb[i], wc[i], wd[i]
            plain[i] += a * xa + b * xb + c * xc + d * xd
            spread[i] += abs(a) * ya + abs(b) * yb + abs(c) * yc + abs(d) * yd
            if row == MIDDLE:
                mass[i] += abs(a) * za + abs(b) * zb + abs(c) * zc + abs(d) * zd


@kernel
def _plus(lower: float, upper: float, low: float, high: float, signed: bool) -> tuple[float, float]:
    """Each side pays for its own rounding alone, so a huge upper end leaves the lower intact."""
    signed |= lower < 0
    lower += low - (2 * UNIT * SPARE * (abs(low) + abs(lower)) + TINY)
    upper += high + (2 * UNIT * SPARE * (abs(high) + abs(upper)) + TINY)
    return 0.0 if not signed and lower < 0 else lower, upper


@kernel
def _gather(
    values: Array, x: Ints, table: Floats, exact: float, rounded: float, underflow: float
) -> tuple[bool, float]:
    """Fill in the operands' rows. Returns whether one may be negative, and their total radius."""
    signed, radii = False, 0.0
    for j in range(len(x)):
        v = values[x[j]]
        middle, magnitude = v.lower / 2 + v.upper / 2, max(-v.lower, v.upper)
        table[CENTRE, j], table[MIDDLE, j], table[MASS, j] = v.centre, middle, magnitude
        table[ERROR, j] = v.error + exact * abs(v.centre) + rounded * v.radius + underflow
        table[HALF, j] = max(v.upper - middle, middle - v.lower) + exact * magnitude
        signed |= v.lower < 0
        radii += v.radius
    for row in range(5):
        for j in range(len(x), len(x) + 3):
            table[row, j] = 0.0
    return signed, radii


@kernel
def _add_term(table: Floats, size: int, row: int, low: float, signed: bool, lost: float) -> None:
    """Add a matrix term's sums to the totals. `row` holds its centre, and it is at least `low`."""
    for r in range(size):
        table[TOTAL + CENTRE, r] += table[SUM + row, r]
        table[TOTAL + ERROR, r] += table[SUM + row + 1, r] + lost
        table[TOTAL + MASS, r] += table[SUM + MASS, r]
        table[TOTAL + CANCELS, r] += signed
    middle, half = table[SUM + MIDDLE], table[SUM + HALF]
    lower, upper = table[TOTAL + LOWER], table[TOTAL + UPPER]
    for r in range(size):
        least = middle[r] - half[r]
        least = low if least < low else least
        lower[r], upper[r] = _plus(lower[r], upper[r], least, middle[r] + half[r], signed)


@kernel
def _add_diagonal(
    table: Floats, weight: Floats, values: Array, x: Ints, row: int, lost: float
) -> None:
    for r in range(len(x)):
        w, u = weight[r], values[x[r]]
        signed = (w > 0 and u.lower < 0) or (w < 0 and u.upper > 0)
        table[TOTAL + CENTRE, r] += w * table[OPERAND + row, r]
        table[TOTAL + ERROR, r] += abs(w) * table[OPERAND + row + 1, r] + lost
        table[TOTAL + MASS, r] += abs(w) * table[OPERAND + MASS, r]
        table[TOTAL + CANCELS, r] += signed
        low, high = min(w * u.lower, w * u.upper), max(w * u.lower, w * u.upper)
        table[TOTAL + LOWER, r], table[TOTAL + UPPER, r] = _plus(
            table[TOTAL + LOWER, r], table[TOTAL + UPPER, r], low, high, signed
        )


@kernel
def affine(program: Packed, state: State, i: int) -> None:
    """Fill in the values of an AFFINE."""
    op, slots, values, control = program.ops[i], program.slots, state.values, state.control[0]
    size, width, table = op.size, state.blocks[i].width, state.scratch.numbers
    terms = program.terms[op.terms : op.terms + op.term_count]
    count = SPARE
    for term in terms:
        count += max(term.width, 1)
    exact, rounded = 2 * count * UNIT, 1.1 * (count - SPARE + 8) * control.unit
    executed = 2 * (count + op.whole) * control.model_unit
    if max(count * control.unit, executed / 2) > 0.05:
        exact = np.inf  # past the range of these first-order bounds
    underflow = control.tiny * (width + 1)
    for row in range(TOTAL, TOTAL + 6):
        for r in range(size):
            table[row, r] = 0.0
    row = CENTRE if width else MIDDLE  # with no generators, the interval is all that is known
    for term in terms:
        k = term.width or size
        x = program.reads[term.reads : term.reads + k]
        signed, radii = _gather(values, x, table, exact, rounded, underflow)
        lost = 2 * (k * underflow + control.tiny * radii)
        if not term.width:
            _add_diagonal(table, program.weights[term.weights :], values, x, row, lost)
            continue
        weight = program.transposed[term.weights :]
        _sums(weight, k, size, table, MIDDLE)
        if width:
            _sums(weight, k, size, table, CENTRE)
        signed |= term.signed != 0
        _add_term(table, size, row, -np.inf if signed else 0.0, signed, lost)
    for r in range(size):
        slot = op.first + r
        v, bias, bias_size = values[slot], slots[slot].bias, slots[slot].bias_size
        centre, error = table[TOTAL + CENTRE, r], table[TOTAL + ERROR, r]
        lower, upper, mass = (
            table[TOTAL + LOWER, r],
            table[TOTAL + UPPER, r],
            table[TOTAL + MASS, r],
        )
        floor = (lower + bias) * (1 - executed - exact) - count * control.model_tiny
        slack = (executed + exact) * (mass + bias_size) + count * control.model_tiny + TINY
        slack += slots[slot].slack * (1 + exact)
        v.centre, v.mass, v.slack = centre + bias, mass + bias_size, slack
        v.error = (error + exact * bias_size + slack) * (1 + exact)
        v.lower, v.upper = _plus(lower, upper, bias - slack, bias + slack, True)
        if not table[TOTAL + CANCELS, r] and bias == bias_size and not slots[slot].slack:
            # A sum of non-negative terms errs in proportion to itself, as log(E + floor) needs.
            v.lower = max(v.lower, floor * (1 - exact), 0.0)
