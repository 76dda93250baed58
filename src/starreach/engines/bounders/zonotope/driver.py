"""Runs a program's operations in order, until it is done or needs help from Python."""

import math

from starreach.base.arrays import Array, Ints
from starreach.base.jit import kernel
from starreach.base.rounding import UNIT
from starreach.engines.bounders.zonotope.affine import affine
from starreach.engines.bounders.zonotope.curves import curve
from starreach.engines.bounders.zonotope.generators import GATHERED, map_generators
from starreach.engines.bounders.zonotope.rows import copy, reserve, set_radius, settle, spread
from starreach.engines.bounders.zonotope.state import (
    BANDS,
    DONE,
    FAILED,
    FOLD,
    FRESH,
    FULL,
    PENDING,
    State,
)
from starreach.graph.packed import Kind, Packed

#: An error under this share of the operation's values is rounding, and not yet worth a variable.
#: The second figure is for float32 generators.
NEGLIGIBLE = (1e-9, 1e-6)
FLOAT32_MAX = 3e38


@kernel
def _place(program: Packed, state: State, i: int) -> bool:
    """Give operation i a block that spans its operands' columns. False if the arena is full."""
    ops, slots, values = program.ops, program.slots, state.values
    control, op, blocks, live = state.control[0], ops[i], state.blocks, state.live
    # The block needs the columns from `low` to `high`, and of the head those before `high`.
    low, high, spare, head = control.columns, 0, 0, control.head
    if op.kind == Kind.LOAD:
        high = state.source_rows.shape[1]
    elif control.columns:
        for slot in program.reads[op.reads : op.reads + op.read_count]:
            block, v = blocks[slots[slot].owner], values[slot]
            if block.width:
                high = max(high, block.start + block.width)
                low = min(low, block.start + head) if block.width > head else low
                spare = min(GATHERED, op.read_count) if op.dense else 0
            if v.own != 0:
                high = max(high, v.own_column + 1)
                low = min(low, v.own_column) if v.own_column >= head else low
    low = low - head if high > head and i >= control.front else 0
    blocks[i].start, blocks[i].width, blocks[i].offset = low, max(high - low, 0), 0
    if high <= low:
        return True
    size = (op.size + (2 if op.kind == Kind.CURVE else spare)) * (high - low)
    control.live, place = reserve(ops, blocks, live, control.live, i, size)
    control.needed = blocks[i].offset + size
    if control.needed > len(state.arena):
        return False
    for n in range(control.live, place, -1):
        live[n] = live[n - 1]
    live[place] = i
    control.live += 1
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
            control.columns += 1
        at = block.offset + r * block.width
        copy(state.arena[at : at + block.width], state.source_rows[position])


@kernel
def _finish(program: Packed, state: State, i: int) -> bool:
    """Turn the errors of shared values into variables. False on overflow."""
    op, control, values = program.ops[i], state.control[0], state.values
    scale, largest, share = 0.0, 0.0, NEGLIGIBLE[int(state.arena.itemsize == 4)]
    for slot in range(op.first, op.first + op.size):
        v = values[slot]
        if not math.isfinite(v.centre + v.error + v.lower + v.upper):
            return False
        if control.model_unit and max(v.mass, -v.lower, v.upper) > FLOAT32_MAX:
            return False
        v.own, v.radius = 0.0, PENDING
        scale, largest = max(scale, min(abs(v.lower), abs(v.upper))), max(largest, v.error)
    wanted, flat = control.variables and largest > share * scale, state.blocks[i].width == 0
    for slot in range(op.first, op.first + op.size):
        v = values[slot]
        least = share * scale + 256 * control.unit * (v.upper - v.lower) + 1e-30
        if wanted and program.slots[slot].shared and v.error > least:
            v.own, v.error = state.arena.dtype.type(v.error * (1 + 4 * control.unit)), 0.0
            v.own_column, state.origins[control.columns] = control.columns, FRESH - i
            control.columns += 1
        if flat and not set_radius(values, slot, v.own):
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
        if op.kind == Kind.LOAD and control.columns >= 2 * control.fold_at:
            return FOLD
        if op.kind != Kind.CURVE and op.kind != Kind.LOAD:
            # Before a matrix product few values are alive, which makes folding cheap.
            if control.columns >= control.fold_at and (op.dense or op.term_count > 2):
                return FOLD
            for slot in program.reads[op.reads : op.reads + op.read_count]:
                if values[slot].radius != PENDING:
                    continue
                owner = slots[slot].owner
                at = blocks[owner].offset + (slot - ops[owner].first) * blocks[owner].width
                if not settle(values, slot, arena[at : at + blocks[owner].width], control.unit):
                    return FAILED
        if control.measured != i and not _place(program, state, i):
            return FULL
        if op.kind == Kind.LOAD:
            _load(program, state, i)
        elif op.kind == Kind.ENERGY and control.measured != i:
            control.measured = i
            return BANDS
        elif op.kind != Kind.CURVE:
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
    for n, slot in enumerate(slots):
        owner, v = program.slots[slot].owner, state.values[slot]
        block = state.blocks[owner]
        at = block.offset + (slot - program.ops[owner].first) * block.width
        row = state.arena[at : at + block.width]
        if v.radius == PENDING and not settle(state.values, slot, row, state.control[0].unit):
            return False
        spread(out[n], block.start, row, state.control[0].head)
        if v.own != 0:
            out[n, v.own_column] = v.own
            if out[n, v.own_column] != v.own:  # an input's, rounded to the generators' type
                v.error = (v.error + abs(out[n, v.own_column] - v.own)) * (1 + 4 * UNIT)
                v.own = out[n, v.own_column]
    return True
