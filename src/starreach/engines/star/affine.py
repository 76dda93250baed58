"""The star through an affine operation."""

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.blas import add_product
from starreach.base.jit import kernel, summing_kernel
from starreach.base.rounding import TINY, UNIT
from starreach.engines.star.rows import add_scaled, clear, spread
from starreach.engines.star.state import State
from starreach.graph.packed import Kind, Packed

#: Operands that lie in a row in one block go to BLAS in place if there are this many.
SHORTEST_RUN = 8
#: Other operands are copied together, this many at a time.
GATHERED = 64
#: Roundings allowed beyond one for each term: the coefficients' own error and merged biases.
SPARE = 128


@summing_kernel
def _row_sums(weight: Floats, operands: Floats, sums: Floats) -> None:
    """For each row w: w·centre, |w|·error, w·middle, |w|·half-width and |w|·magnitude."""
    k = operands.shape[1]
    centre, error, middle = operands[0], operands[1], operands[2]
    half, size = operands[3], operands[4]
    for i in range(len(sums)):
        w = weight[i * k : (i + 1) * k]
        s0 = s1 = s2 = s3 = s4 = 0.0
        for j in range(k):
            s0 += w[j] * centre[j]
            s1 += abs(w[j]) * error[j]
            s2 += w[j] * middle[j]
            s3 += abs(w[j]) * half[j]
            s4 += abs(w[j]) * size[j]
        sums[i, 0], sums[i, 1], sums[i, 2], sums[i, 3], sums[i, 4] = s0, s1, s2, s3, s4


@kernel
def _multiply(program: Packed, state: State, i: int, x: Ints, weight: Array) -> None:
    """Add weight @ (the operands' generators) to operation i's block."""
    ops, slots, values = program.ops, program.slots, state.values
    blocks, arena, k, size = state.blocks, state.arena, len(x), ops[i].size
    start, width = blocks[i].start, blocks[i].width
    out = arena[blocks[i].offset :]
    spare = out[size * width :]
    j = 0
    while j < k:
        owner, run = slots[x[j]].owner, 1
        while j + run < k and x[j + run] == x[j] + run and slots[x[j + run]].owner == owner:
            run += 1
        if run >= SHORTEST_RUN or j + run == k:
            low, high = blocks[owner].start, blocks[owner].start + blocks[owner].width
            rows = arena[blocks[owner].offset + (x[j] - ops[owner].first) * (high - low) :]
        else:
            run, low, high, rows = min(GATHERED, k - j), start + width, start, spare
            for slot in x[j : j + run]:
                block = blocks[slots[slot].owner]
                if block.width:
                    low, high = min(low, block.start), max(high, block.start + block.width)
            for n in range(run if high > low else 0):
                owner = slots[x[j + n]].owner
                block = blocks[owner]
                at = block.offset + (x[j + n] - ops[owner].first) * block.width
                target = spare[n * (high - low) : (n + 1) * (high - low)]
                spread(target, block.start - low, arena[at : at + block.width])
        if high > low:
            n = high - low
            add_product(out[low - start :], width, weight[j:], k, rows, n, size, n, run, False)
        j += run
    places, columns, owns, count = np.empty(k, np.uint64), np.empty(k, np.uint64), np.empty(k), 0
    for j in range(k):
        if values[x[j]].own != 0:
            places[count], columns[count] = j, values[x[j]].own_column - start
            owns[count] = values[x[j]].own
            count += 1
    for r in range(size if count else 0):
        row, w = out[r * width : (r + 1) * width], weight[r * k : (r + 1) * k]
        for n in range(count):
            row[columns[n]] += w[places[n]] * owns[n]


@kernel
def _add_interval(values: Array, slot: int, low: float, high: float, signed: bool) -> None:
    """Widen by the sum's rounding on each side alone: a huge upper end leaves the lower intact."""
    v = values[slot]
    signed |= v.lower < 0
    v.lower += low - (2 * UNIT * SPARE * (abs(low) + abs(v.lower)) + TINY)
    v.upper += high + (2 * UNIT * SPARE * (abs(high) + abs(v.upper)) + TINY)
    if not signed and v.lower < 0:
        v.lower = 0.0


@kernel
def affine(program: Packed, state: State, i: int) -> None:
    """Fill in the values and the block of an AFFINE, or of an ENERGY whose strip is known."""
    ops, slots, values = program.ops, program.slots, state.values
    control, op, blocks, arena = state.control[0], ops[i], state.blocks, state.arena
    first, size, start, width = op.first, op.size, blocks[i].start, blocks[i].width
    terms = program.terms[op.terms : op.terms + op.term_count]
    count = SPARE
    for term in terms:
        count += max(term.width, 1)
    exact, rounded = 2 * count * UNIT, 1.1 * (count - SPARE + 8) * control.unit
    executed = 2 * count * control.model_unit
    if count * max(control.unit, control.model_unit) > 0.05:
        exact = np.inf  # past the range of these first-order bounds
    underflow = control.tiny * (width + 1)
    clear(arena[blocks[i].offset : blocks[i].offset + size * width])
    for slot in range(first, first + size):
        v = values[slot]
        v.centre = v.lower = v.upper = v.error = v.mass = 0.0
    sums, cancels = np.empty((size, 5)), np.zeros(size, np.bool_)
    for term in terms:
        k = term.width or size
        x = program.reads[term.reads : term.reads + k]
        operands = np.empty((5, k))
        signed, radii = term.signed != 0, 0.0
        for j in range(k):
            v = values[x[j]]
            middle, magnitude = v.lower / 2 + v.upper / 2, max(-v.lower, v.upper)
            operands[0, j], operands[2, j], operands[4, j] = v.centre, middle, magnitude
            operands[1, j] = v.error + exact * abs(v.centre) + rounded * v.radius + underflow
            operands[3, j] = max(v.upper - middle, middle - v.lower) + exact * magnitude
            signed |= v.lower < 0
            radii += v.radius
        lost = 2 * (k * underflow + control.tiny * radii)
        if term.width:
            table = state.gradients if op.kind == Kind.ENERGY else program.weights
            weight = table[term.weights : term.weights + size * k]
            _row_sums(weight, operands, sums)
            if width and op.kind == Kind.ENERGY:
                _multiply(program, state, i, x, weight.astype(arena.dtype))
            elif width:
                _multiply(program, state, i, x, state.weights[term.weights :])
        for r in range(size):
            v = values[first + r]
            if term.width:
                centre, error, mass = sums[r, 0], sums[r, 1], sums[r, 4]
                low, high = sums[r, 2] - sums[r, 3], sums[r, 2] + sums[r, 3]
                if not signed and low < 0:
                    low = 0.0
            else:
                w, u = program.weights[term.weights + r], values[x[r]]
                centre, error, mass = w * u.centre, abs(w) * operands[1, r], abs(w) * operands[4, r]
                low, high = min(w * u.lower, w * u.upper), max(w * u.lower, w * u.upper)
                signed = (w > 0 and u.lower < 0) or (w < 0 and u.upper > 0)
                owner = slots[x[r]].owner
                block, row = blocks[owner], blocks[i].offset + r * width - start
                if block.width:
                    at = block.offset + (x[r] - ops[owner].first) * block.width
                    add_scaled(arena[row + block.start :], w, arena[at : at + block.width])
                if u.own != 0:
                    arena[row + u.own_column] += w * u.own
            cancels[r] |= signed
            v.centre += centre
            v.error += error + lost
            v.mass += mass
            _add_interval(values, first + r, low, high, signed)
    for slot in range(first, first + size):
        v, bias, bias_size = values[slot], slots[slot].bias, slots[slot].bias_size
        if op.kind == Kind.ENERGY:
            low, high, v.lower, v.upper, v.slack = state.energies[slot]
            v.centre += low / 2 + high / 2
            v.error += (high - low) / 2 + exact * (abs(low) + abs(high) + v.mass)
            v.error *= 1 + exact
            continue
        signed = cancels[slot - first] or bias != bias_size
        floor = (v.lower + bias) * (1 - executed - exact) - count * control.model_tiny
        v.mass += bias_size
        v.slack = (executed + exact) * v.mass + count * control.model_tiny + TINY
        v.centre += bias
        v.error = (v.error + exact * bias_size + v.slack) * (1 + exact)
        _add_interval(values, slot, bias - v.slack, bias + v.slack, True)
        if not signed:
            # A sum of non-negative terms errs in proportion to itself, as log(E + floor) needs.
            v.lower = max(v.lower, floor * (1 - exact), 0.0)
