"""DeepPoly's back-substitution, which bounds many linear forms from below at once.

A form is a column of coefficients, with the one for slot s in row homes[s]. Each operation, last
first, trades its own rows for rows of its operands and a constant. An elementwise function uses its
lower or upper plane by the sign of the coefficient. A vector operation uses the `Linearisation`
that the zonotope pass made.
"""

import math
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.rows import add_scaled, clear, copy
from starreach.ir.matrices import add_row, apply_part
from starreach.ir.packed import OpKind, Packed
from starreach.jit.blas import add_product
from starreach.jit.compiler import allocating_kernel, kernel, summing_kernel
from starreach.jit.structs import by_address
from starreach.relaxations.balls import LOST_ROOT
from starreach.relaxations.polygon import HIGH, LOW, OVER, SLOPE, UNDER
from starreach.relaxations.vectors import Linearisation, ellipsoids

LENGTH = 2


@by_address
class Linearisations(NamedTuple):
    """The relaxations of all of a program's vector operations, as flat tables."""

    #: From each operation's `linear` on: its gradient, any mixing, and any ellipsoids' factors.
    matrices: Floats
    #: For each slot of a VECTOR: `low`, `high`, and the length of its row of the factor, or its
    #: generator in a budget.
    remainders: Floats

    @classmethod
    def blank(cls, program: Packed) -> "Linearisations":
        slots = len(program.slots) if program.gradient_size else 0
        return cls(np.empty(program.gradient_size), np.empty((slots, 3)))

    @np.errstate(all="ignore")
    def keep(self, program: Packed, i: int, linear: Linearisation) -> None:
        """Store the relaxation of operation i. `unpack` reads it back."""
        op, parts, lengths = program.ops[i], [linear.gradient], linear.ball_radii()
        if linear.mixing is not None:
            parts.append(linear.mixing)
        if linear.shapes is not None:
            parts.append(ellipsoids.factors(linear.shapes))
            lengths = np.abs(parts[-1]).sum(axis=2)
        numbers = np.concatenate(parts, axis=None)
        self.matrices[op["linear"] :][: len(numbers)] = numbers
        remainders = np.stack([linear.low, linear.high, lengths], axis=-1)
        self.remainders[op["first"] :][: op["size"]] = remainders.reshape(-1, 3)


@allocating_kernel
def unpack(
    program: Packed, i: int, vectors: Linearisations
) -> tuple[int, int, Floats, Floats, Floats]:
    """Decode what `Linearisations.keep` stored for vector operation i.

    Returns:
        The number of results and of operands k in a row, and three flat arrays: the gradient [row,
        result, k], the mixing matrix [row, k] and the ellipsoids' factors [row, result, result].
        The last two have a meaning only if the operation has `columns` or `balls`.
    """
    op = program.ops[i]
    width, k = op.size // op.rows, op.read_count // (op.rows + op.columns)
    gradient = vectors.matrices[op.linear :]
    mixing = gradient[op.size * k :]
    return width, k, gradient, mixing, mixing[op.rows * k if op.columns else 0 :]


@allocating_kernel
def _substitute_vector(
    program: Packed, i: int, vectors: Linearisations, forms: Floats, bounds: Floats
) -> None:
    """Add operation i's rows of the forms to its operands' rows, and its balls to the bounds."""
    op, homes, q = program.ops[i], program.homes, forms.shape[1]
    width, k, gradient, mixing, factors = unpack(program, i, vectors)
    own, x = forms.reshape(-1)[homes[op.first] * q :], program.reads[op.reads :]
    spare = np.empty((max(k * max(op.columns, 1), width), q))
    flat = spare.reshape(-1)
    for r in range(op.rows):
        row = own[r * width * q :]
        spare[:k] = 0.0
        add_product(flat, q, gradient[r * width * k :], k, row, q, k, q, width, True)
        for j in range(k):
            add_row(forms, homes[x[r * k + j]], 1.0, spare, j)
        if op.balls:
            spare[:width] = 0.0
            add_product(flat, q, factors[r * width * width :], width, row, q, width, q, width, True)
            for form in range(q):
                squares = 0.0
                for j in range(width):
                    squares += spare[j, form] ** 2
                bounds[form] -= math.sqrt(squares) + LOST_ROOT
    for form in range(q if op.budget else 0):
        peak = 0.0
        for j in range(width):
            peak = max(peak, abs(own[j * q + form]) * vectors.remainders[op.first + j, LENGTH])
        bounds[form] -= peak
    if op.columns:
        spare[:] = 0.0
        add_product(flat, width * q, mixing, k, own, width * q, k, width * q, op.rows, True)
        for j in range(k):
            for c in range(width):
                add_row(forms, homes[x[(op.rows + c) * k + j]], 1.0, spare, j * width + c)


@by_address
class RelaxedProgram(NamedTuple):
    """What stands in for a program's non-linear operations, and each value's range."""

    values: Array
    planes: Floats
    vectors: Linearisations
    #: A SOURCE for each input, which says whether it is in the ball of a set's noise.
    sources: Array


class Rounding(NamedTuple):
    """The relative errors of the longest sums that make a coefficient, and a bound."""

    coefficient: float
    bound: float


@summing_kernel
def _add_by_sign(out: Floats, coefficients: Floats, if_positive: float, otherwise: float) -> None:
    for k in range(len(out)):
        out[k] += coefficients[k] * (if_positive if coefficients[k] > 0 else otherwise)


@kernel
def _add_to_dual_norms(duals: Floats, coefficients: Floats, radius: float, order: int) -> None:
    """Keep each form's sum of squares for a 2-ball, and its peak for a 1-ball."""
    for k in range(len(duals)):
        term = abs(coefficients[k]) * radius
        duals[k] = duals[k] + term * term if order == 2 else max(duals[k], term)


@kernel
def _use(program: Packed, slots: Ints, used_from: Ints, used_to: Ints) -> None:
    """Note that the rows of these slots may be in use."""
    for slot in slots:
        i = program.slots[slot].owner
        used_from[i], used_to[i] = min(used_from[i], slot), max(used_to[i], slot + 1)


@allocating_kernel
def substitute(
    program: Packed,
    relaxed: RelaxedProgram,
    opaque: Bools,
    start: Ints,
    forms: Floats,
    bounds: Floats,
    rounding: Rounding,
    kept: Floats,
    kept_rows: Ints,
) -> None:
    """Add each form's lower bound to `bounds`, and leave `forms` zero.

    An error in a coefficient matters only in proportion to the value that it multiplies, so each
    value pays for it through its mass.

    Args:
        program: The packed program.
        relaxed: The relaxations and the values' intervals.
        opaque: For each finished operation, whether its intervals replace it.
        start: The slots on which the forms have coefficients.
        forms: The coefficients, [home, form].
        bounds: The constant of each form.
        rounding: The relative errors to charge.
        kept: Gets the coefficients on chosen slots, [row, form].
        kept_rows: For each slot, its row of `kept` or −1. It may be empty.
    """
    values, planes, vectors = relaxed.values, relaxed.planes, relaxed.vectors
    sources, part = relaxed.sources, np.zeros(len(bounds))
    duals, order = np.zeros(len(bounds)), 0
    homes, reads, slots = program.homes, program.reads, program.slots
    # For each operation, the run of its slots whose rows may be in use.
    used_from, used_to = np.full(len(opaque), len(slots)), np.zeros(len(opaque), np.int64)
    _use(program, start, used_from, used_to)
    for i in range(len(opaque) - 1, -1, -1):
        if not used_to[i]:
            continue
        op = program.ops[i]
        first, last = used_from[i] - op.first, used_to[i] - op.first
        stop = opaque[i] or op.kind == OpKind.LOAD
        if not stop and op.dense:
            _use(program, reads[op.reads : op.reads + op.read_count], used_from, used_to)
        for at in range(op.reads, op.reads + (0 if stop or op.dense else op.read_count), op.size):
            _use(program, reads[at + first : at + last], used_from, used_to)
        if not stop and op.kind == OpKind.AFFINE:
            apply_part(program, i, first, last, program.weights, forms, homes, True)
        elif not stop and op.kind == OpKind.VECTOR:
            _substitute_vector(program, i, vectors, forms, part)
        for r in range(first, last):
            slot = op.first + r
            v, row = values[slot], forms[homes[slot]]
            mass, slack = v.mass, v.slack
            if op.kind == OpKind.LOAD and sources[reads[op.reads + r]].order:
                source = sources[reads[op.reads + r]]
                low, high, mass, slack, order = source.centre, source.centre, 0.0, 0.0, source.order
                _add_to_dual_norms(duals, row, source.own, order)
            elif stop:
                low, high, mass, slack = v.lower, v.upper, 0.0, 0.0
            elif op.kind == OpKind.AFFINE:
                low = high = slots[slot].bias
            elif op.kind == OpKind.VECTOR:
                low, high, length = vectors.remainders[slot]
                mass, slack = mass + length, rounding.bound * length
            else:
                at = op.elements + r
                low, high, mass = planes[at, UNDER, LOW], planes[at, OVER, HIGH], 0.0
                for side in range(op.read_count // op.size):
                    x = reads[op.reads + side * op.size + r]
                    below, above = planes[at, UNDER, SLOPE + side], planes[at, OVER, SLOPE + side]
                    if below != 0 or above != 0:
                        _add_by_sign(forms[homes[x]], row, below, above)
                    mass += max(abs(below), abs(above)) * max(-values[x].lower, values[x].upper)
            constant = slack + abs(low) + abs(high)
            slack += rounding.coefficient * mass + rounding.bound * constant
            slack *= 1 + rounding.bound
            _add_by_sign(part, row, low - slack, high + slack)
            if len(kept_rows) and kept_rows[slot] >= 0:
                copy(kept[kept_rows[slot]], row)
            clear(row)
        # One operation at a time, so that no term goes through as many sums as there are slots.
        add_scaled(bounds, 1.0, part)
        clear(part)
    for k in range(len(bounds) if order else 0):
        dual = math.sqrt(duals[k]) + LOST_ROOT if order == 2 else duals[k] + TINY
        bounds[k] -= dual * (1 + 2 * rounding.bound + 2 * (len(sources) + 8) * UNIT)
