"""What each kind of operation does to the nodes of a mesh.

`transform` computes an operation's nodes, and then writes what the zonotope must do to its
deviations into the tables of the *deviation program*. In that program every operation but a load or
a vector operation is affine, with no bias, and its slack is the error that was found here.
"""

import math
from typing import Any

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.mesh.elementwise import enclose, relax
from starreach.engines.domains.mesh.rows import envelope_extremes, evaluate, extremes, fill
from starreach.engines.domains.mesh.state import NO_AXIS, Mesh
from starreach.engines.domains.zonotope.affine import SPARE
from starreach.engines.domains.zonotope.rows import copy
from starreach.engines.domains.zonotope.state import DONE, FAILED
from starreach.ir.matrices import apply_terms
from starreach.ir.packed import OpKind, Packed
from starreach.jit.compiler import kernel, summing_kernel
from starreach.relaxations import lookup
from starreach.relaxations.functions import FLOAT32_RANGE, TWO
from starreach.relaxations.unary import VALUE_ERROR, image


@kernel
def _finish_local(mesh: Mesh, v: Any, row: int, slack: float) -> None:
    """Widen a local value's radii by the slack and by rounding, and record its range."""
    radii = mesh.radii[row]
    low, high, widest = envelope_extremes(mesh.nodes[row], radii)
    # Half of this is spare, so that nodes ± radii can be computed with no further care.
    pad = slack + 2 * VALUE_ERROR * (max(-low, high) + slack) + TINY
    for n in range(len(radii)):
        radii[n] += pad
    beyond = pad + 8 * UNIT * (max(-low, high) + pad)
    v.low, v.high, v.deviation = low - beyond, high + beyond, widest + pad
    v.lower, v.upper, v.size = max(v.lower, v.low), min(v.upper, v.high), max(-v.low, v.high)


@kernel
def _load_nodes(program: Packed, mesh: Mesh, i: int) -> None:
    op = program.ops[i]
    for r in range(op.size):
        given, out = (
            mesh.inputs[program.reads[op.reads + r]],
            mesh.nodes[program.homes[op.first + r]],
        )
        if given.axis == NO_AXIS:
            fill(out, given.centre)
        else:
            copy(out, mesh.coordinates[given.axis])


@kernel
def _load(program: Packed, mesh: Mesh, i: int) -> None:
    op = program.ops[i]
    _load_nodes(program, mesh, i)
    for r in range(op.size):
        v, row = mesh.values[op.first + r], program.homes[op.first + r]
        v.lower, v.upper = -math.inf, math.inf
        if mesh.roles[i].local:
            fill(mesh.radii[row], mesh.inputs[program.reads[op.reads + r]].radius)
            _finish_local(mesh, v, row, 0.0)
        else:
            v.low, v.high = extremes(mesh.nodes[row])


@kernel
def _affine_nodes(program: Packed, mesh: Mesh, i: int) -> None:
    op = program.ops[i]
    for slot in range(op.first, op.first + op.size):
        fill(mesh.nodes[program.homes[slot]], program.slots[slot].bias)
    apply_terms(program, i, program.weights, mesh.nodes, program.homes, False)


@summing_kernel
def _dot(x: Floats, y: Floats) -> float:
    total = 0.0
    for n in range(len(x)):
        total += x[n] * y[n]
    return total


@kernel
def _add_sizes(program: Packed, mesh: Mesh, term: Any, results: Array, spare: Floats) -> None:
    """Add a term's magnitude to its results' `size`, and its least value to their `lower`.

    The least value is −inf unless every product in it is at least 0.
    """
    k = term.width or len(results)
    x, sizes, lowers = program.reads[term.reads :], spare[:k], spare[k : 2 * k]
    signed = term.signed != 0
    for j in range(k):
        sizes[j], lowers[j] = mesh.values[x[j]].size, mesh.values[x[j]].lower
        signed |= not lowers[j] >= 0
    for r in range(len(results)):
        start, stop = (0, k) if term.width else (r, r + 1)
        weight = mesh.magnitudes[term.weights + r * max(term.width, 1) :]
        results[r].size += _dot(sizes[start:stop], weight)
        results[r].lower += -math.inf if signed else _dot(lowers[start:stop], weight)


@kernel
def _affine(program: Packed, deviations: Packed, mesh: Mesh, i: int) -> bool:
    """Map the nodes exactly but for rounding, which is counted as the zonotope counts it."""
    op, control, local = program.ops[i], mesh.control[0], mesh.roles[i].local
    results, count = mesh.values[op.first : op.first + op.size], SPARE
    _affine_nodes(program, mesh, i)
    for r in range(op.size):
        results[r].size, results[r].lower = program.slots[op.first + r].bias_size, 0.0
        if local:
            fill(mesh.radii[program.homes[op.first + r]], 0.0)
    if local:
        apply_terms(program, i, mesh.magnitudes, mesh.radii, program.homes, False)
    for term in program.terms[op.terms : op.terms + op.term_count]:
        _add_sizes(program, mesh, term, results, mesh.operands)
        count += max(term.width, 1)
    exact, executed = 2 * count * UNIT, 2 * (count + op.whole) * control.model_unit
    if executed > 0.1:  # That is past the range of a first-order bound.
        return False
    lost = count * (control.model_tiny + TINY)
    for r in range(op.size):
        v, slot, row = results[r], program.slots[op.first + r], program.homes[op.first + r]
        if v.size * control.model_tiny > FLOAT32_RANGE:
            return False
        slack = ((executed + exact) * v.size + lost + slot.slack) * (1 + exact)
        least, v.lower, v.upper = v.lower, -math.inf, math.inf
        if least >= 0 and slot.bias == slot.bias_size and not slot.slack:
            # A sum of non-negative terms errs in proportion to itself, as log(E + floor) needs.
            v.lower = max((least + slot.bias) * (1 - executed - 2 * exact) - lost, 0.0)
        if local:
            _finish_local(mesh, v, row, slack)
        else:
            v.low, v.high = extremes(mesh.nodes[row])
            target = deviations.slots[op.first + r]
            target.slack, target.floor = slack, slot.floor - v.high
    return True


@kernel
def _elementwise(program: Packed, deviations: Packed, mesh: Mesh, i: int) -> bool:
    op, control, role, homes = program.ops[i], mesh.control[0], mesh.roles[i], program.homes
    f, terms = op.function, deviations.terms[deviations.ops[i].terms :]
    for r in range(op.size):
        slot, x_slot = op.first + r, program.reads[op.reads + r]
        y_slot = program.reads[op.reads + op.size + r] if f >= TWO else x_slot
        x, y, v = mesh.values[x_slot], mesh.values[y_slot], mesh.values[slot]
        xs, ys, out = mesh.nodes[homes[x_slot]], mesh.nodes[homes[y_slot]], mesh.nodes[homes[slot]]
        v.lower, v.upper = 0.0 if lookup.never_negative(f) else -math.inf, math.inf
        if f < TWO and not role.polygon:
            v.lower, v.upper = image(f, x.lower, x.upper, op.p, op.q)
        error = size = 0.0
        if role.local:
            rows = homes[x_slot], homes[y_slot], homes[slot]
            enclose(mesh, op, role.polygon, (x_slot, y_slot), rows)
            if control.model_unit:
                low, high, _ = envelope_extremes(out, mesh.radii[homes[slot]])
                size = max(-low, high)
        else:
            a, b, error, v.low, v.high = relax(mesh, op, x, y, xs, ys, out)
            size = max(-v.low, v.high) + abs(a) * x.deviation + abs(b) * y.deviation + error
            deviations.weights[terms[0].weights + r] = a
            if f >= TWO:
                deviations.weights[terms[1].weights + r] = b
        if control.model_unit:
            size = min(size * (1 + 4 * VALUE_ERROR), max(-v.lower, v.upper))
            sx, sy = max(-x.lower, x.upper), max(-y.lower, y.upper)
            units = lookup.float32_error(f, sx, sy, size, op.p)
            slack = 1.01 * (control.model_unit * units + (control.model_tiny if units else 0.0))
            if not (slack < math.inf and size * control.model_tiny <= FLOAT32_RANGE):
                return False
            floor = 0.0 if v.lower >= 0 and lookup.never_negative(f) else -math.inf
            v.lower, v.upper, error = max(v.lower - slack, floor), v.upper + slack, error + slack
        if role.local:
            _finish_local(mesh, v, homes[slot], error)
        else:
            deviations.slots[slot].slack = error
    return True


@kernel
def transform(program: Packed, deviations: Packed, mesh: Mesh, i: int) -> int:
    """Compute the nodes of operation i, and fill in its part of the deviation program.

    Returns:
        DONE, or FAILED if a value overflowed or left a function's domain.
    """
    op = program.ops[i]
    if op.kind == OpKind.LOAD:
        _load(program, mesh, i)
    elif op.kind == OpKind.AFFINE:
        if not _affine(program, deviations, mesh, i):
            return FAILED
    elif not _elementwise(program, deviations, mesh, i):
        return FAILED
    for slot in range(op.first, op.first + op.size):
        v = mesh.values[slot]
        if mesh.roles[i].local:
            deviations.slots[slot].slack = v.deviation
        if not math.isfinite(v.low + v.high + deviations.slots[slot].slack):
            return FAILED
        if max(-v.low, v.high) * mesh.control[0].model_tiny > FLOAT32_RANGE:
            return FAILED
    return DONE


@summing_kernel
def _add_changes(mesh: Mesh, slopes: Floats, changes: Floats) -> float:
    """Add how far the slopes change along each edge, and return their mean magnitude."""
    for axis in range(len(mesh.strides)):
        ahead, total = slopes[mesh.strides[axis] :], changes[axis]
        for n in range(len(ahead)):
            total[n] += abs(ahead[n] - slopes[n])
    size = 0.0
    for n in range(len(slopes)):
        size += abs(slopes[n])
    return size / len(slopes)


@kernel
def measure(program: Packed, mesh: Mesh, ops: Ints, changes: Floats, squares: Floats) -> None:
    """Evaluate these operations at the nodes, with no bounds, and see how their slopes change.

    Args:
        program: The packed program.
        mesh: The nodes.
        ops: The indices of the operations, none of which is a vector operation.
        changes: Work space, [axis, node].
        squares: This is [whether the operation is local, axis, node]. For the edge from each node,
            it gains the squared change of each operation's slopes, as a share of their size.
    """
    homes, a, b = program.homes, mesh.scratch[0], mesh.scratch[1]
    for i in ops:
        op = program.ops[i]
        if op.kind == OpKind.LOAD:
            _load_nodes(program, mesh, i)
        elif op.kind == OpKind.AFFINE:
            _affine_nodes(program, mesh, i)
        else:
            f, size = op.function, TINY
            for row in changes:
                fill(row, 0.0)
            for r in range(op.size):
                xs = mesh.nodes[homes[program.reads[op.reads + r]]]
                ys = mesh.nodes[homes[program.reads[op.reads + op.size * (f >= TWO) + r]]]
                evaluate(f, xs, ys, op.p, op.q, mesh.nodes[homes[op.first + r]], a, b)
                size += _add_changes(mesh, a, changes)
                size += _add_changes(mesh, b, changes) if f >= TWO else 0.0
            total = squares[1 if mesh.roles[i].local else 0]
            for axis in range(len(changes) if size < math.inf and not mesh.roles[i].polygon else 0):
                for n in range(len(a)):
                    total[axis, n] += (changes[axis, n] / size) ** 2
