"""The generators of an affine operation's results. `affine` pays for their rounding."""

from starreach.base.arrays import Array, Ints
from starreach.base.blas import add_product
from starreach.base.jit import kernel
from starreach.engines.bounders.zonotope.rows import add_spread, clear, position, spread
from starreach.engines.bounders.zonotope.state import State
from starreach.graph.packed import Kind, Packed

#: Operands that lie in a row in one block go to BLAS in place if there are this many.
SHORTEST_RUN = 8
#: Other operands are copied together, this many at a time.
GATHERED = 64


@kernel
def _multiply(program: Packed, state: State, i: int, x: Ints, weight: Array) -> None:
    """Add weight @ (the operands' rows) to operation i's block."""
    ops, slots = program.ops, program.slots
    blocks, arena, k, size = state.blocks, state.arena, len(x), ops[i].size
    start, width, head = blocks[i].start, blocks[i].width, state.control[0].head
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
            run, low, high, rows = min(GATHERED, k - j), start + width, 0, spare
            for slot in x[j : j + run]:
                block = blocks[slots[slot].owner]
                if block.width:
                    high = max(high, block.start + block.width)
                    low = min(low, block.start) if block.width > head else low
            low = low if high > head else 0
            for n in range(run if high > low else 0):
                owner = slots[x[j + n]].owner
                block = blocks[owner]
                at = block.offset + (x[j + n] - ops[owner].first) * block.width
                target = spare[n * (high - low) : (n + 1) * (high - low)]
                spread(target, block.start - low, arena[at : at + block.width], head)
        n, shift = high - low, low - start if high - low > head else 0
        apart = head if shift else 0  # the head's columns are then not next to the rest
        for part in range(2):
            first, count, at = (apart, n - apart, shift) if part else (0, apart, 0)
            add_product(
                out[first + at :], width, weight[j:], k, rows[first:], n, size, count, run, False
            )
        j += run


@kernel
def _add_own(program: Packed, state: State, i: int, x: Ints, weight: Array) -> None:
    """Add weight @ (the operands' own variables) to operation i's block."""
    block, k, count = state.blocks[i], len(x), 0
    places, columns = state.scratch.indices[0], state.scratch.indices[1]
    owns = state.scratch.numbers[0]
    for j in range(k):
        v = state.values[x[j]]
        if v.own != 0:
            places[count], owns[count] = j, v.own
            columns[count] = position(v.own_column, block.start, state.control[0].head)
            count += 1
    for r in range(program.ops[i].size if count else 0):
        row, w = state.arena[block.offset + r * block.width :], weight[r * k :]
        for n in range(count):
            row[columns[n]] += w[places[n]] * owns[n]


@kernel
def map_generators(program: Packed, state: State, i: int) -> None:
    ops, slots, blocks, arena = program.ops, program.slots, state.blocks, state.arena
    op, start, width = ops[i], blocks[i].start, blocks[i].width
    head = state.control[0].head
    terms = program.terms[op.terms : op.terms + op.term_count]
    if op.dense:
        clear(arena[blocks[i].offset : blocks[i].offset + op.size * width])
    for term in terms:
        if term.width:
            x = program.reads[term.reads : term.reads + term.width]
            weight = state.weights[term.weights :]
            weight = state.scratch.gradient if op.kind == Kind.ENERGY else weight
            _multiply(program, state, i, x, weight)
            _add_own(program, state, i, x, weight)
    for r in range(op.size):
        at = blocks[i].offset + r * width
        row = arena[at : at + width]
        if not op.dense:
            clear(row)
        for term in terms:
            if not term.width:
                w, slot = program.weights[term.weights + r], program.reads[term.reads + r]
                owner, u = slots[slot].owner, state.values[slot]
                block = blocks[owner]
                if block.width:
                    at = block.offset + (slot - ops[owner].first) * block.width
                    add_spread(row, block.start - start, w, arena[at : at + block.width], head)
                if u.own != 0:
                    row[position(u.own_column, start, head)] += w * u.own
