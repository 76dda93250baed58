"""The generators of an affine operation's results. `affine` pays for their rounding."""

from starreach.base.arrays import Array, Floats, Ints
from starreach.engines.domains.zonotope.rows import clear, copy, is_dead
from starreach.engines.domains.zonotope.state import TILE, State
from starreach.engines.domains.zonotope.tiles import (
    add_row,
    extent,
    locate,
    position,
    row_at,
    tiles_at,
    union,
)
from starreach.ir.packed import Packed
from starreach.jit.blas import add_product
from starreach.jit.compiler import kernel
from starreach.jit.simd import PANEL, add_panel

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
    """out += weight @ rows, by a product for each run of tiles that stay neighbours in `out`."""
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
    """out[results] += weight[results, used] @ rows[used], for a whole number of panels."""
    for t in range(len(tiles)):
        target, source = out[places[int(tiles[t])] :], rows[t * TILE :]
        for n in range(0, len(results), PANEL):
            add_panel(target, width, results[n:], weight, stride, source, len(tiles) * TILE, used)


@kernel
def _add_gathered(program: Packed, state: State, i: int, x: Ints, count: int) -> None:
    """Add the part of these operands, whose columns of the weight follow the block as rows."""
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
    """Add weight @ (the operands' own variables) to operation i's block."""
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
