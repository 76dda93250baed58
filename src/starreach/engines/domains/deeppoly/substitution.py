"""Back-substitution: lower bounds on many linear forms at once.

A form is a column of coefficients, with the one for slot s in row homes[s]. Each operation, last
first, trades its own rows for rows of its operands and a constant.
"""

import math
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.deeppoly.vectors import Linearisations, substitute_vector
from starreach.engines.domains.zonotope.rows import add_scaled, clear, copy
from starreach.ir.matrices import apply_part
from starreach.ir.packed import Kind, Packed
from starreach.jit.compiler import allocating_kernel, kernel, summing_kernel
from starreach.jit.structs import by_address
from starreach.relaxations.balls import LOST_ROOT
from starreach.relaxations.polygon import HIGH, LOW, OVER, SLOPE, UNDER


@by_address
class Relaxation(NamedTuple):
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
def _add_to_duals(duals: Floats, coefficients: Floats, radius: float, order: int) -> None:
    """Keep each form's sum of squares for a 2-ball, and its peak for a 1-ball."""
    for k in range(len(duals)):
        reach = abs(coefficients[k]) * radius
        duals[k] = duals[k] + reach * reach if order == 2 else max(duals[k], reach)


@kernel
def _use(program: Packed, slots: Ints, used_from: Ints, used_to: Ints) -> None:
    for slot in slots:
        i = program.slots[slot].owner
        used_from[i], used_to[i] = min(used_from[i], slot), max(used_to[i], slot + 1)


@allocating_kernel
def substitute(
    program: Packed,
    relaxed: Relaxation,
    opaque: Bools,
    start: Ints,
    forms: Floats,
    bounds: Floats,
    rounding: Rounding,
    kept: Floats,
    kept_rows: Ints,
) -> None:
    """Add each form's lower bound to `bounds`, leaving `forms` zero.

    `start` has the slots with rows in use. An `opaque` operation is replaced by its intervals.
    An error in a coefficient matters only in proportion to the value that it multiplies, so each
    value pays for it through its mass. Unless `kept_rows` is empty or has −1 for slot s, that row
    of `kept` gets the coefficients on s.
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
        stop = opaque[i] or op.kind == Kind.LOAD
        if not stop and op.dense:
            _use(program, reads[op.reads : op.reads + op.read_count], used_from, used_to)
        for at in range(op.reads, op.reads + (0 if stop or op.dense else op.read_count), op.size):
            _use(program, reads[at + first : at + last], used_from, used_to)
        if not stop and op.kind == Kind.AFFINE:
            apply_part(program, i, first, last, program.weights, forms, homes, True)
        elif not stop and op.kind == Kind.VECTOR:
            substitute_vector(program, i, vectors, forms, part)
        for r in range(first, last):
            slot = op.first + r
            v, row = values[slot], forms[homes[slot]]
            mass, slack = v.mass, v.slack
            if op.kind == Kind.LOAD and sources[reads[op.reads + r]].order:
                source = sources[reads[op.reads + r]]
                low, high, mass, slack, order = source.centre, source.centre, 0.0, 0.0, source.order
                _add_to_duals(duals, row, source.own, order)
            elif stop:
                low, high, mass, slack = v.lower, v.upper, 0.0, 0.0
            elif op.kind == Kind.AFFINE:
                low = high = slots[slot].bias
            elif op.kind == Kind.VECTOR:
                low, high, length = vectors.strips[slot]
                mass, slack = mass + length, rounding.bound * length
            else:
                at = op.curves + r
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
