"""The zonotope transformer for elementwise functions.

Each element is relaxed between parallel planes. Its row is then a·(the row of x) + b·(the row of
y), and half the gap between the planes joins its error. Elements are taken one at a time, so that
their operands' rows stay in cache.
"""

import math

from starreach.base.arrays import Array, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.balls import held_balls
from starreach.engines.domains.zonotope.monomials import GAIN, add_products, second_order
from starreach.engines.domains.zonotope.rows import (
    add_row,
    clear,
    combine,
    diagonal_norms,
    extent,
    inflation,
    position,
    row_at,
    settle,
    tiles_at,
)
from starreach.engines.domains.zonotope.state import PENDING, State
from starreach.ir.packed import Packed
from starreach.jit.compiler import kernel
from starreach.relaxations import lookup
from starreach.relaxations.balls import START, STOP, ball_saving
from starreach.relaxations.binary import bounds_at
from starreach.relaxations.elementwise import parallel_relaxation
from starreach.relaxations.functions import TWO, Fn2
from starreach.relaxations.narrow_gates import taylor_relaxation
from starreach.relaxations.parabolas import NO_PARABOLA, has_parabola
from starreach.relaxations.polygon import XL, XU, YL, YU, PreActivationBounds

#: Below this half-width, Taylor's bound on a gate is as good as the octagon's. It must stay
#: under ½, which `taylor_relaxation` needs.
NARROW = 1e-4


@kernel
def _saving(spare: Array, a: float, xs: Array, b: float, ys: Array, balls: Ints) -> float:
    """Bound from below what the balls take off Σ|a·xs + b·ys|. `spare` is a scratch row."""
    for n in range(len(balls)):
        run = slice(balls[n, START], balls[n, STOP])
        combine(spare[run], a, xs[run], b, ys[run])
    return ball_saving(spare, balls)


@kernel
def _measure(
    f: int, state: State, i: int, j: int, xs: Array, ys: Array, balls: Ints, spare: Array
) -> PreActivationBounds:
    """Return the joint bounds of the values in slots i and j, whose whole rows are xs and ys.

    For a function of two variables, the support functions along the two diagonals cut the box's
    corners.
    """
    x, y, inf = state.values[i], state.values[j], math.inf
    unit, tiny = state.control[0].unit, state.control[0].tiny
    if f < TWO:
        return PreActivationBounds(x.lower, x.upper, 0.0, 0.0, 1.0, 1.0, -inf, inf, -inf, inf)
    kx, ky = 2 / (x.upper - x.lower), 2 / (y.upper - y.lower)
    if lookup.bends_on_diagonal(f):
        kx = ky = min(kx, ky)
    if not (min(kx, ky) > 1e-30 and max(kx, ky) < 1e30):
        return PreActivationBounds(
            x.lower, x.upper, y.lower, y.upper, 1.0, 1.0, -inf, inf, -inf, inf
        )
    plus, minus = diagonal_norms(xs, ys, kx, ky)
    p, q, grow = kx * x.centre, ky * y.centre, inflation(len(xs), unit)
    rest = kx * (x.error + 8 * unit * x.radius) + ky * (y.error + 8 * unit * y.radius)
    rest += 8 * UNIT * (abs(p) + abs(q)) + 4 * (len(xs) + 1) * tiny * (1 + kx + ky)
    plus, minus = (plus + rest) * grow, (minus + rest) * grow
    if len(balls):  # These entries are rounded afresh, in the sum and in the dual norm.
        again = 8 * unit * (kx * x.radius + ky * y.radius) + 8 * len(xs) * tiny * (1 + kx + ky)
        plus -= _saving(spare, kx, xs, ky, ys, balls) - again
        minus -= _saving(spare, kx, xs, -ky, ys, balls) - again
    if not math.isfinite(plus + minus):
        return PreActivationBounds(x.lower, x.upper, y.lower, y.upper, kx, ky, -inf, inf, -inf, inf)
    s, d = p + q, p - q
    return PreActivationBounds(
        x.lower, x.upper, y.lower, y.upper, kx, ky, s - plus, s + plus, d - minus, d + minus
    )


@kernel
def apply_elementwise(program: Packed, state: State, i: int, relax: bool) -> bool:
    """Find operation i's pre-activation bounds and, if `relax`, fill in its results.

    It returns False on overflow. Bounds that were measured before are used again, as a caller may
    have narrowed them.
    """
    ops, slots, reads = program.ops, program.slots, program.reads
    control, op, values, blocks = state.control[0], ops[i], state.values, state.blocks
    arena, preactivations, unit = state.arena, state.preactivations, control.unit
    f, width, places = op.function, blocks[i].width, state.scratch.places
    gate = f == Fn2.GATE or f == Fn2.GATE_TANH
    spare, work = blocks[i].offset + extent(op.size, width), state.scratch.workspace
    xs = ys = arena[:0]
    errors, spans = 0.0, TINY
    first_tile = width > 0 and arena[tiles_at(blocks[i], op.size)][0] == 0
    squared = control.squared if first_tile and has_parabola(f) else 0
    balls = state.scratch.balls[: held_balls(state, arena[tiles_at(blocks[i], op.size)])]
    for r in range(op.size):
        x_slot = reads[op.reads + r]
        y_slot = reads[op.reads + op.size + r] if f >= TWO else x_slot
        for side in range(2 if f >= TWO else 1):
            slot = y_slot if side else x_slot
            if not width and values[slot].radius != PENDING:
                continue
            owner = slots[slot].owner
            block = blocks[owner]
            row = arena[row_at(block, slot - ops[owner].first)]
            if values[slot].radius == PENDING and not settle(values, slot, row, unit):
                return False
            if block.width < width or values[slot].own != 0:
                part, row = row, arena[spare + side * width : spare + (side + 1) * width]
                clear(row)
                add_row(row, 1.0, part, arena[tiles_at(block, ops[owner].size)], places)
                if values[slot].own != 0:
                    row[position(values[slot].own_column, places)] += values[slot].own
            xs, ys = xs if side else row, row
        x, y, v = values[x_slot], values[y_slot], values[op.first + r]
        if control.measured == i:  # someone may have narrowed the bounds since
            at = op.elements + r
            x.lower, x.upper = (
                max(x.lower, preactivations[at, XL]),
                min(x.upper, preactivations[at, XU]),
            )
            if f >= TWO:
                y.lower, y.upper = (
                    max(y.lower, preactivations[at, YL]),
                    min(y.upper, preactivations[at, YU]),
                )
        rx, ry = (
            max(x.upper - x.centre, x.centre - x.lower),
            max(y.upper - y.centre, y.centre - y.lower),
        )
        narrow = gate and max(rx, ry) < NARROW
        if control.measured == i:
            bounds = bounds_at(preactivations, op.elements + r)
        elif narrow:
            bounds = PreActivationBounds(
                x.lower, x.upper, y.lower, y.upper, 1.0, 1.0, -1e300, 1e300, -1e300, 1e300
            )
        else:
            bounds = _measure(f, state, x_slot, y_slot, xs, ys, balls, arena[row_at(blocks[i], r)])
        if control.keep_preactivations:
            for k in range(10):
                preactivations[op.elements + r, k] = bounds[k]
        if not relax:
            continue
        if narrow:
            rx, ry = rx * (1 + 4 * UNIT), ry * (1 + 4 * UNIT)
            v.centre, a, b, error = taylor_relaxation(f, x.centre, rx, y.centre, ry)
            half_width = (abs(a) * rx + abs(b) * ry + error) * (1 + 8 * UNIT) + 2 * UNIT * abs(
                v.centre
            )
            v.lower, v.upper = v.centre - half_width, v.centre + half_width
        else:
            a, b, low, high, v.lower, v.upper = parallel_relaxation(f, bounds, op.p, op.q, work)
            v.centre = a * x.centre + b * y.centre + (low / 2 + high / 2)
            size = abs(a * x.centre) + abs(b * y.centre) + abs(low) + abs(high)
            error = (high - low) / 2 + 8 * UNIT * size
        fit = NO_PARABOLA
        if squared and error > 64 * unit * (v.upper - v.lower):
            fit = second_order(op, x, y, xs, ys, squared, unit, control.tiny)
        bent = fit.error < GAIN * error
        if bent:
            v.centre, a, b, error = fit.value, fit.a, fit.b, fit.error
        v.mass, v.slack = max(-v.lower, v.upper), 0.0
        if control.model_unit:
            size_x, size_y = max(-x.lower, x.upper), max(-y.lower, y.upper)
            units = lookup.float32_error(f, size_x, size_y, v.mass, op.p)
            if not units < math.inf:
                return False
            v.slack = control.model_unit * units + (control.model_tiny if units else 0.0)
            floor = 0.0 if v.lower >= 0 and lookup.never_negative(f) else -math.inf
            v.lower, v.upper = max(v.lower - 1.01 * v.slack, floor), v.upper + 1.01 * v.slack
        error += abs(a) * (x.error + 4 * unit * x.radius) + abs(b) * (y.error + 4 * unit * y.radius)
        error += control.tiny * (4 * width * (1 + abs(a) + abs(b)) + x.radius + y.radius)
        v.error = (error + v.slack) * (1 + 16 * UNIT) + TINY
        v.radius = PENDING
        if bent:
            combine(arena[row_at(blocks[i], r)], a, xs, b, ys)
            add_products(arena[row_at(blocks[i], r)], fit, xs, ys, squared)
        elif (a == 0 or x.radius == 0) and (b == 0 or y.radius == 0):
            v.radius = 0.0
            clear(arena[row_at(blocks[i], r)])
        elif width:
            combine(arena[row_at(blocks[i], r)], a, xs, b, ys)
            if b == 0 and abs(a) * (1 + x.radius) < 1e30:  # a scaled row needs no new sum
                v.radius = (abs(a) + control.tiny) * x.radius * (1 + 4 * unit)
                v.radius += 2 * width * control.tiny * (1 + abs(a))
        errors, spans = errors + v.error, spans + (v.upper - v.lower) / 2
    blocks[i].error_share = errors / spans
    return True
