"""The zonotope transformer for affine operations.

`affine` computes the centres, errors and intervals of the results, and `map_generators` their rows
of generators, which takes most of a pass's time. `affine` pays for the rounding of both, as
docs/rounding.md counts it.
"""

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.rows import (
    add_row,
    clear,
    copy,
    extent,
    is_dead,
    locate,
    position,
    row_at,
    tiles_at,
    union,
)
from starreach.engines.domains.zonotope.state import State
from starreach.ir.packed import Packed
from starreach.jit.blas import add_product
from starreach.jit.compiler import kernel, summing_kernel
from starreach.jit.simd import PANEL, TILE, add_panel

#: The roundings that are paid beyond one for each term, for the coefficients' own error and for
#: merged biases (docs/rounding.md).
SPARE = 128
# The scratch table has three groups of rows: facts of a term's operands, the term's sums of those,
# and the totals over the terms.
OPERAND, SUM, TOTAL = 0, 5, 10
CENTRE, ERROR, MIDDLE, HALF, MASS = range(5)
LOWER, UPPER, CANCELS = MIDDLE, HALF, 5


@summing_kernel
def _sums(transposed: Floats, k: int, size: int, table: Floats, row: int) -> None:
    """Multiply a matrix W by the operands' CENTRE or MIDDLE, and |W| by the rows that go with it.

    `transposed` is Wᵀ, flat, for k operands and `size` results. `row` says which of the two it is.
    """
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
    """Add [low, high] to [lower, upper], rounding outward. Unless `signed`, the sum stays ≥ 0.

    Each end pays for its own rounding alone, so a huge upper end leaves the lower one intact.
    """
    signed |= lower < 0
    lower += low - (2 * UNIT * SPARE * (abs(low) + abs(lower)) + TINY)
    upper += high + (2 * UNIT * SPARE * (abs(high) + abs(upper)) + TINY)
    return 0.0 if not signed and lower < 0 else lower, upper


@kernel
def _gather(
    values: Array, x: Ints, table: Floats, exact: float, rounded: float, underflow: float
) -> tuple[bool, float]:
    """Fill in the scratch table's rows for the operands x.

    Their errors take in the rounding of the product: `exact` times the centre, `rounded` times the
    radius, and `underflow`.

    Returns:
        Whether an operand may be negative, and the sum of their radii.
    """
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
    """Add a diagonal term to the totals. `lost` covers its underflow."""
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
    """Fill in the VALUE records of affine operation i, but for their radii."""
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


# The next three tuning values are compiled into the kernels, and cannot affect soundness.
#: Operands that lie in a row in one block go to BLAS in place if there are this many.
SHORTEST_RUN = 8
#: Other operands are copied together, this many at a time.
GATHERED = 64
#: A product skips the dead rows, as on either side of a ReLU, if under this share of it is left.
SIFT = 0.6


@kernel
def _product(
    out: Array,
    width: int,
    places: Ints,
    weight: Array,
    stride: int,
    flip: bool,
    rows: Array,
    tiles: Array,
    size: int,
    count: int,
) -> None:
    """Add weight @ rows to a block, by one BLAS call for each run of tiles that stay adjacent.

    Args:
        out: The block, flat, with `size` rows.
        width: The length of its rows.
        places: Where each tile starts in them.
        weight: The matrix [size, count], flat.
        stride: The distance between its rows.
        flip: Whether it is stored transposed.
        rows: The operands' `count` rows, flat.
        tiles: The tiles that those hold.
        size: The number of results.
        count: The number of operands.
    """
    start, length = 0, len(tiles) * TILE
    for stop in range(1, len(tiles) + 1):
        at, n = places[int(tiles[start])], (stop - start) * TILE
        if stop == len(tiles) or places[int(tiles[stop])] != at + n:
            part = rows[start * TILE :]
            add_product(out[at:], width, weight, stride, part, length, size, n, count, flip)
            start = stop


@kernel
def _sifted_product(
    out: Array,
    width: int,
    places: Ints,
    weight: Array,
    stride: int,
    rows: Array,
    tiles: Array,
    results: Ints,
    used: Ints,
) -> None:
    """Do as `_product`, for only the rows `results` and the operands `used`.

    The results must fill a whole number of SIMD panels.
    """
    for t in range(len(tiles)):
        target, source = out[places[int(tiles[t])] :], rows[t * TILE :]
        for n in range(0, len(results), PANEL):
            add_panel(target, width, results[n:], weight, stride, source, len(tiles) * TILE, used)


@kernel
def _add_gathered(program: Packed, state: State, i: int, x: Ints, count: int) -> None:
    """Add the part of scattered operands, by copying their rows together for one product.

    Their columns of the weight must already follow the block in the arena, as rows.
    """
    ops, blocks, arena, scratch = program.ops, state.blocks, state.arena, state.scratch
    out, size, width = arena[blocks[i].offset :], ops[i].size, blocks[i].width
    weight = out[extent(size, width) :]
    tiles = scratch.tiles[: union(program, state, x[:count], False, scratch.tiles)]
    rows, length = weight[GATHERED * size :], len(tiles) * TILE
    locate(tiles, scratch.gathered_places)
    for n in range(count):
        owner, target = program.slots[x[n]].owner, rows[n * length :][:length]
        row = arena[row_at(blocks[owner], x[n] - ops[owner].first)]
        clear(target)
        held = arena[tiles_at(blocks[owner], ops[owner].size)]
        add_row(target, 1.0, row, held, scratch.gathered_places)
    _product(out, width, scratch.places, weight, size, True, rows, tiles, size, count)


@kernel
def _multiply(
    program: Packed, state: State, i: int, x: Ints, weight: Array, transposed: Floats, results: Ints
) -> None:
    """Add weight @ (the operands' rows) to operation i's block, or at least to its `results`."""
    ops, slots, values, places = program.ops, program.slots, state.values, state.scratch.places
    blocks, arena, k, size = state.blocks, state.arena, len(x), ops[i].size
    out, width = arena[blocks[i].offset :], blocks[i].width
    spare, waiting = out[extent(size, width) :], state.scratch.gathered
    used = state.scratch.used
    j = count = 0
    while j < k:
        owner, run, alive = slots[x[j]].owner, 0, 0
        while j + run < k and x[j + run] == x[j] + run and slots[x[j + run]].owner == owner:
            used[alive] = run
            alive += values[x[j + run]].radius != 0
            run += 1
        block = blocks[owner]
        if block.width and (run >= SHORTEST_RUN or run == k):
            rows = arena[block.offset + (x[j] - ops[owner].first) * block.width :]
            tiles = arena[tiles_at(block, ops[owner].size)]
            if alive * len(results) > SIFT * run * size:
                _product(out, width, places, weight[j:], k, False, rows, tiles, size, run)
            elif alive:
                _sifted_product(
                    out, width, places, weight[j:], k, rows, tiles, results, used[:alive]
                )
        elif block.width:
            for n in range(j, j + run):
                if values[x[n]].radius != 0:
                    copy(spare[count * size :], transposed[n * size :][:size])
                    waiting[count] = x[n]
                    count += 1
                if count == GATHERED:
                    _add_gathered(program, state, i, waiting, count)
                    count = 0
        j += run
    if count:
        _add_gathered(program, state, i, waiting, count)


@kernel
def add_own(program: Packed, state: State, i: int, x: Ints, weight: Array) -> None:
    """Add weight @ (the operands' own noise symbols) to operation i's block."""
    block, k, count = state.blocks[i], len(x), 0
    places, columns = state.scratch.indices[0], state.scratch.indices[1]
    owns = state.scratch.numbers[0]
    for j in range(k):
        v = state.values[x[j]]
        if v.own != 0:
            places[count], owns[count] = j, v.own
            columns[count] = position(v.own_column, state.scratch.places)
            count += 1
    for r in range(program.ops[i].size if count else 0):
        row, w = state.arena[block.offset + r * block.width :], weight[r * k :]
        for n in range(count):
            row[columns[n]] += w[places[n]] * owns[n]


@kernel
def map_generators(program: Packed, state: State, i: int) -> None:
    """Fill in the block of affine operation i. A row that its ReLU will zero is skipped."""
    ops, slots, blocks, arena = program.ops, program.slots, state.blocks, state.arena
    op, places = ops[i], state.scratch.places
    terms = program.terms[op.terms : op.terms + op.term_count]
    results, count = state.scratch.results, 0
    if op.dense:
        for r in range(op.size):
            results[count] = r
            count += not is_dead(slots[op.first + r], state.values[op.first + r])
        while count % PANEL:
            results[count] = results[count - 1]
            count += 1
        clear(arena[blocks[i].offset :][: op.size * blocks[i].width])
    for term in terms:
        if term.width:
            x = program.reads[term.reads : term.reads + term.width]
            weight, transposed = state.weights[term.weights :], program.transposed[term.weights :]
            _multiply(program, state, i, x, weight, transposed, results[:count])
            add_own(program, state, i, x, weight)
    for r in range(op.size):
        out = arena[row_at(blocks[i], r)]
        dead = is_dead(slots[op.first + r], state.values[op.first + r])
        if dead or not op.dense:
            clear(out)
        if dead:
            continue
        for term in terms:
            if term.width:
                continue
            w, slot = program.weights[term.weights + r], program.reads[term.reads + r]
            owner, u = slots[slot].owner, state.values[slot]
            if u.radius == 0:
                continue
            row = arena[row_at(blocks[owner], slot - ops[owner].first)]
            add_row(out, w, row, arena[tiles_at(blocks[owner], ops[owner].size)], places)
            if u.own != 0:
                out[position(u.own_column, places)] += w * u.own
