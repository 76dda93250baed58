"""The compiled loop of a zonotope pass.

For each operation, `run` finds the columns of its block, makes room in the arena, applies the
operation's transformer, and turns errors into noise symbols. Kernels can neither allocate nor call
numpy, so it returns to `passes` when it needs that, and is then called again.
"""

import math

from starreach.base.arrays import Array, Ints
from starreach.base.rounding import TINY, UNIT
from starreach.engines.domains.zonotope.affine import GATHERED, affine, map_generators
from starreach.engines.domains.zonotope.balls import (
    has_balls,
    narrow,
    share_column,
    widen,
)
from starreach.engines.domains.zonotope.elementwise import apply_elementwise
from starreach.engines.domains.zonotope.monomials import MAX_SQUARED
from starreach.engines.domains.zonotope.rows import (
    add_columns,
    clear,
    copy,
    extent,
    is_dead,
    locate,
    reserve,
    row_at,
    set_radius,
    settle,
    tiles_at,
    union,
)
from starreach.engines.domains.zonotope.state import (
    DONE,
    FAILED,
    FRESH,
    FULL,
    NO_COLUMN,
    PENDING,
    REDUCE,
    VECTOR,
    State,
)
from starreach.ir.packed import OpKind, Packed
from starreach.jit.compiler import kernel
from starreach.jit.simd import TILE
from starreach.relaxations.functions import FLOAT32_RANGE

#: An error under this share of the operation's values is rounding, and not yet worth a symbol.
#: The second figure is for float32 generators.
NEGLIGIBLE = (1e-9, 1e-6)
#: A mask adds up to the largest float32. Terms under half its spacing, 1e31, cannot overflow it.
LARGEST, ABSORBED = (2 - 2.0**-23) * 2.0**127, 1e30


@kernel
def _shape(program: Packed, state: State, i: int) -> None:
    """Give operation i's block its width, and leave its tiles in the scratch space."""
    control, op, block = state.control[0], program.ops[i], state.blocks[i]
    count, earliest = 0, NO_COLUMN
    if op.kind == OpKind.LOAD:
        count = (state.source_rows.shape[1] + TILE - 1) // TILE
        for tile in range(count):
            state.scratch.tiles[tile] = tile
    elif control.columns:
        x = program.reads[op.reads : op.reads + op.read_count]
        count = union(program, state, x, True, state.scratch.tiles)
        for slot in x[: len(x) if i >= control.parameter_ops else 0]:
            v, owner = state.values[slot], program.slots[slot].owner
            earliest = min(earliest, state.blocks[owner].earliest)
            if v.own != 0 and v.own_column >= control.head:
                earliest = min(earliest, v.own_column)
    block.offset, block.width, block.earliest = 0, count * TILE, earliest
    block.local = control.head < earliest < NO_COLUMN


@kernel
def _should_reduce(program: Packed, state: State, i: int) -> bool:
    """Tell whether to pause for order reduction before operation i, and count its cost."""
    control, op = state.control[0], program.ops[i]
    # Before a matrix product few values are alive, which makes order reduction cheap.
    wide = control.reduce_at if op.dense or op.term_count > 2 else 2 * control.reduce_at
    width, held = state.blocks[i].width, 0
    if control.reduced == i or (width < wide and control.columns < control.sweep * wide):
        return False
    control.excess += max(width, TILE) * (program.work[i + 1] - program.work[i])
    for j in state.live[: control.live]:
        held += state.blocks[j].width * program.ops[j].size
    return bool(
        control.excess >= control.payback * held or held + width * op.size > control.crowded
    )


@kernel
def _place(program: Packed, state: State, i: int) -> bool:
    """Find room for operation i's block, and for its work after it. False if the arena is full."""
    ops, blocks, live = program.ops, state.blocks, state.live
    control, op, width = state.control[0], ops[i], blocks[i].width
    if not width:
        return True
    size = extent(op.size, width) + (2 * width if op.kind == OpKind.ELEMENTWISE else 0)
    if op.dense and op.kind == OpKind.AFFINE:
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
def _load(program: Packed, state: State, i: int) -> bool:
    """Start a load's values, with a noise symbol for each that varies. False means overflow."""
    op, control, block = program.ops[i], state.control[0], state.blocks[i]
    for r in range(op.size):
        position = program.reads[op.reads + r]
        source, v = state.sources[position], state.values[op.first + r]
        v.centre, v.own, v.error = source.centre, source.own, source.error
        v.lower, v.upper, v.radius, v.slack = source.lower, source.upper, PENDING, 0.0
        v.mass = max(-v.lower, v.upper)
        if v.mass * control.model_tiny > FLOAT32_RANGE:
            return False
        if v.own != 0:
            v.own_column, state.origins[control.columns] = control.columns, position
            if source.order:
                share_column(state, control.columns, source.order)
            control.columns += 1
        row = state.arena[row_at(block, r)]
        clear(row)
        copy(row, state.source_rows[position])
    if i == 0 and control.parameter_ops:  # a set's parameters
        k = control.squared = control.columns if control.columns <= MAX_SQUARED else 0
        for _ in range(k * (k + 1) // 2):
            state.origins[control.columns] = FRESH
            control.columns += 1
    return True


@kernel
def _finish(program: Packed, state: State, i: int) -> bool:
    """Give a noise symbol to each shared result whose error matters. False means overflow."""
    op, control, values = program.ops[i], state.control[0], state.values
    flat = state.blocks[i].width == 0
    scale, largest, share = 0.0, 0.0, NEGLIGIBLE[int(state.arena.itemsize == 4)]
    for slot in range(op.first, op.first + op.size):
        v = values[slot]
        if not math.isfinite(v.centre + v.error + v.lower + v.upper):
            return False
        if max(v.mass, -v.lower, v.upper) * control.model_tiny > FLOAT32_RANGE:
            bias = abs(program.slots[slot].bias)
            rest = v.mass - bias * (1 - 4 * UNIT)
            is_mask = op.kind == OpKind.AFFINE and bias <= LARGEST and rest < ABSORBED
            if not (is_mask and rest * control.model_tiny <= FLOAT32_RANGE):
                return False
        v.own, v.radius = (
            0.0,
            0.0 if flat else v.radius if op.kind == OpKind.ELEMENTWISE else PENDING,
        )
        scale, largest = max(scale, min(abs(v.lower), abs(v.upper))), max(largest, v.error)
    wanted = control.symbols and largest > share * scale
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
    """Run the operations before `stop`, from where the pass stands.

    Args:
        program: The packed program.
        state: The pass, which is changed in place.
        stop: The index of the first operation that is not run.
        measure: Whether also to fill in the pre-activation bounds of operation `stop`, which must
            be elementwise. The caller may narrow them before it goes on.

    Returns:
        DONE, FAILED, or the reason for a pause: FULL, REDUCE or VECTOR.
    """
    ops, slots, control, blocks = program.ops, program.slots, state.control[0], state.blocks
    values, arena = state.values, state.arena
    while control.op < stop + measure:
        i = control.op
        op = ops[i]
        if op.kind != OpKind.ELEMENTWISE and op.kind != OpKind.LOAD:
            for slot in program.reads[op.reads : op.reads + op.read_count]:
                if values[slot].radius != PENDING:
                    continue
                owner = slots[slot].owner
                row = arena[row_at(blocks[owner], slot - ops[owner].first)]
                if not settle(values, slot, row, control.unit):
                    return FAILED
        if control.measured != i:
            _shape(program, state, i)
            if _should_reduce(program, state, i):
                control.reduced, control.excess = i, 0
                return REDUCE
            if has_balls(program, state, i):
                widen(program, state, i)
            if not _place(program, state, i):
                return FULL
            if op.kind == OpKind.ELEMENTWISE or op.kind == OpKind.VECTOR:
                narrow(program, state, program.reads[op.reads : op.reads + op.read_count])
        locate(arena[tiles_at(blocks[i], op.size)], state.scratch.places)
        if op.kind == OpKind.LOAD:
            if not _load(program, state, i):
                return FAILED
        elif op.kind == OpKind.VECTOR:
            if control.measured != i:
                control.measured = i
                return VECTOR
        elif op.kind != OpKind.ELEMENTWISE:
            affine(program, state, i)
            if blocks[i].width:
                map_generators(program, state, i)
        elif not apply_elementwise(program, state, i, i < stop):
            return FAILED
        elif i == stop:
            control.measured = i
            return DONE
        if op.kind != OpKind.LOAD and not _finish(program, state, i):
            return FAILED
        control.op += 1
        if control.op == control.parameter_ops:
            control.head = control.columns
    return DONE


@kernel
def copy_rows(program: Packed, state: State, slots: Ints, out: Array) -> bool:
    """Write these values' whole rows to `out` [value, noise symbol]. False means overflow.

    The rows include the values' own noise symbols.
    """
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
