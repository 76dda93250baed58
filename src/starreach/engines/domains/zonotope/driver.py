"""Runs a program's operations in order, until it is done or needs help from Python."""

import math

from starreach.base.arrays import Array, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.affine import affine
from starreach.engines.domains.zonotope.balls import (
    has_balls,
    narrow,
    share_column,
    widen,
)
from starreach.engines.domains.zonotope.elementwise import curve
from starreach.engines.domains.zonotope.generators import GATHERED, map_generators
from starreach.engines.domains.zonotope.monomials import MAX_SQUARED
from starreach.engines.domains.zonotope.rows import (
    clear,
    copy,
    is_dead,
    reserve,
    set_radius,
    settle,
)
from starreach.engines.domains.zonotope.state import (
    DONE,
    FAILED,
    FOLD,
    FRESH,
    FULL,
    NO_COLUMN,
    PENDING,
    SWEEP,
    TILE,
    VECTOR,
    State,
)
from starreach.engines.domains.zonotope.tiles import (
    add_columns,
    extent,
    locate,
    row_at,
    tiles_at,
    union,
)
from starreach.ir.packed import Kind, Packed
from starreach.jit.compiler import kernel

#: An error under this share of the operation's values is rounding, and not yet worth a variable.
#: The second figure is for float32 generators.
NEGLIGIBLE = (1e-9, 1e-6)
FLOAT32_MAX = 3e38
#: A mask adds up to the largest float32. Terms under half its spacing, 1e31, cannot overflow it.
LARGEST, ABSORBED = (2 - 2.0**-23) * 2.0**127, 1e30
#: Folding waits until wide blocks have cost this many multiplications for each entry that it must
#: look at, or there are so many entries that memory matters.
PAYBACK, CROWDED = 16, 2**24


@kernel
def _shape(program: Packed, state: State, i: int) -> None:
    """Give operation i's block its width, and leave its tiles in the scratch space."""
    control, op, block = state.control[0], program.ops[i], state.blocks[i]
    count, earliest = 0, NO_COLUMN
    if op.kind == Kind.LOAD:
        count = (state.source_rows.shape[1] + TILE - 1) // TILE
        for tile in range(count):
            state.scratch.tiles[tile] = tile
    elif control.columns:
        x = program.reads[op.reads : op.reads + op.read_count]
        count = union(program, state, x, True, state.scratch.tiles)
        for slot in x[: len(x) if i >= control.front else 0]:
            v, owner = state.values[slot], program.slots[slot].owner
            earliest = min(earliest, state.blocks[owner].earliest)
            if v.own != 0 and v.own_column >= control.head:
                earliest = min(earliest, v.own_column)
    block.offset, block.width, block.earliest = 0, count * TILE, earliest
    block.local = control.head < earliest < NO_COLUMN


@kernel
def _should_fold(program: Packed, state: State, i: int) -> bool:
    control, op = state.control[0], program.ops[i]
    # Before a matrix product few values are alive, which makes folding cheap.
    wide = control.fold_at if op.dense or op.term_count > 2 else 2 * control.fold_at
    width, held = state.blocks[i].width, 0
    if control.folded == i or (width < wide and control.columns < SWEEP * wide):
        return False
    control.excess += max(width, TILE) * (program.work[i + 1] - program.work[i])
    for j in state.live[: control.live]:
        held += state.blocks[j].width * program.ops[j].size
    return bool(control.excess >= PAYBACK * held or held + width * op.size > CROWDED)


@kernel
def _place(program: Packed, state: State, i: int) -> bool:
    """Find room for operation i's block, and for its work after it. False if the arena is full."""
    ops, blocks, live = program.ops, state.blocks, state.live
    control, op, width = state.control[0], ops[i], blocks[i].width
    if not width:
        return True
    size = extent(op.size, width) + (2 * width if op.kind == Kind.ELEMENTWISE else 0)
    if op.dense and op.kind == Kind.AFFINE:
        size += GATHERED * op.size + min(GATHERED, op.read_count) * width
    control.live, place = reserve(ops, blocks, live, control.live, i, size)
    control.needed = blocks[i].offset + size
    if control.needed > len(state.arena):
        return False
    for n in range(control.live, place, -1):
        live[n] = live[n - 1]
    live[place] = i
    control.live += 1
    copy(state.arena[tiles_at(blocks[i], op.size)], state.scratch.tiles[: width // TILE])
    return True


@kernel
def _load(program: Packed, state: State, i: int) -> None:
    op, control, block = program.ops[i], state.control[0], state.blocks[i]
    for r in range(op.size):
        position = program.reads[op.reads + r]
        source, v = state.sources[position], state.values[op.first + r]
        v.centre, v.own, v.error = source.centre, source.own, source.error
        v.lower, v.upper, v.radius, v.slack = source.lower, source.upper, PENDING, 0.0
        v.mass = max(-v.lower, v.upper)
        if v.own != 0:
            v.own_column, state.origins[control.columns] = control.columns, position
            if source.order:
                share_column(state, control.columns, source.order)
            control.columns += 1
        row = state.arena[row_at(block, r)]
        clear(row)
        copy(row, state.source_rows[position])
    if i == 0 and control.front:  # a set's parameters
        k = control.squared = control.columns if control.columns <= MAX_SQUARED else 0
        for _ in range(k * (k + 1) // 2):
            state.origins[control.columns] = FRESH
            control.columns += 1


@kernel
def _finish(program: Packed, state: State, i: int) -> bool:
    """Turn the errors of shared values into variables. False on overflow."""
    op, control, values = program.ops[i], state.control[0], state.values
    flat = state.blocks[i].width == 0
    scale, largest, share = 0.0, 0.0, NEGLIGIBLE[int(state.arena.itemsize == 4)]
    for slot in range(op.first, op.first + op.size):
        v = values[slot]
        if not math.isfinite(v.centre + v.error + v.lower + v.upper):
            return False
        if control.model_unit and max(v.mass, -v.lower, v.upper) > FLOAT32_MAX:
            bias = abs(program.slots[slot].bias)
            if not (op.kind == Kind.AFFINE and v.mass - ABSORBED < bias <= LARGEST):
                return False
        v.own, v.radius = 0.0, 0.0 if flat else v.radius if op.kind == Kind.ELEMENTWISE else PENDING
        scale, largest = max(scale, min(abs(v.lower), abs(v.upper))), max(largest, v.error)
    wanted = control.variables and largest > share * scale
    for slot in range(op.first, op.first + op.size):
        v = values[slot]
        least = share * scale + 256 * control.unit * (v.upper - v.lower) + 1e-30
        if wanted and program.slots[slot].shared and v.error > least:
            v.own, v.error = state.arena.dtype.type(v.error * (1 + 4 * control.unit)), 0.0
            v.own_column, state.origins[control.columns] = control.columns, FRESH - i
            control.columns += 1
        if not flat and is_dead(program.slots[slot], v):
            v.centre, v.radius = v.lower / 2 + v.upper / 2, 0.0
            v.error = (v.upper - v.lower) / 2 - 4 * UNIT * min(v.lower, -v.upper) + TINY
        if v.radius != PENDING and not set_radius(
            values, slot, (v.radius + v.own) * (1 + 4 * UNIT)
        ):
            return False
    return True


@kernel
def run(program: Packed, state: State, stop: int, measure: bool) -> int:
    """Run the operations before `stop`; then, if `measure`, fill in the regions of that one."""
    ops, slots, control, blocks = program.ops, program.slots, state.control[0], state.blocks
    values, arena = state.values, state.arena
    while control.op < stop + measure:
        i = control.op
        op = ops[i]
        if op.kind != Kind.ELEMENTWISE and op.kind != Kind.LOAD:
            for slot in program.reads[op.reads : op.reads + op.read_count]:
                if values[slot].radius != PENDING:
                    continue
                owner = slots[slot].owner
                row = arena[row_at(blocks[owner], slot - ops[owner].first)]
                if not settle(values, slot, row, control.unit):
                    return FAILED
        if control.measured != i:
            _shape(program, state, i)
            if _should_fold(program, state, i):
                control.folded, control.excess = i, 0
                return FOLD
            if has_balls(program, state, i):
                widen(program, state, i)
            if not _place(program, state, i):
                return FULL
            if op.kind == Kind.ELEMENTWISE or op.kind == Kind.VECTOR:
                narrow(program, state, program.reads[op.reads : op.reads + op.read_count])
        locate(arena[tiles_at(blocks[i], op.size)], state.scratch.places)
        if op.kind == Kind.LOAD:
            _load(program, state, i)
        elif op.kind == Kind.VECTOR:
            if control.measured != i:
                control.measured = i
                return VECTOR
        elif op.kind != Kind.ELEMENTWISE:
            affine(program, state, i)
            if blocks[i].width:
                map_generators(program, state, i)
        elif not curve(program, state, i, i < stop):
            return FAILED
        elif i == stop:
            control.measured = i
            return DONE
        if op.kind != Kind.LOAD and not _finish(program, state, i):
            return FAILED
        control.op += 1
        if control.op == control.front:
            control.head = control.columns
    return DONE


@kernel
def copy_rows(program: Packed, state: State, slots: Ints, out: Array) -> bool:
    """Write these values' whole rows, own variables included, to `out`. False on overflow."""
    narrow(program, state, slots)
    for n, slot in enumerate(slots):
        owner, v = program.slots[slot].owner, state.values[slot]
        block, op = state.blocks[owner], program.ops[owner]
        row = state.arena[row_at(block, slot - op.first)]
        if v.radius == PENDING and not settle(state.values, slot, row, state.control[0].unit):
            return False
        clear(out[n])
        add_columns(out[n], 1.0, row, state.arena[tiles_at(block, op.size)])
        if v.own != 0:
            out[n, v.own_column] = v.own
            if out[n, v.own_column] != v.own:  # an input's, rounded to the generators' type
                v.error = (v.error + abs(out[n, v.own_column] - v.own)) * (1 + 4 * UNIT)
                v.own = out[n, v.own_column]
    return True
