"""The branching score of input splitting: which parameters a pass's errors are due to.

A relaxation's error grows with its operands' widths, so it is shared out as those widths are. Each
parameter gets the part of its own generator, and the rest is shared as the operands' errors were.
An error that an operand already had is passed on, and keeps the shares that it came with.
This is only a heuristic, since any split is sound.
"""

from starreach.base.arrays import Floats, Ints
from starreach.engines.domains.zonotope.rows import add_scaled, clear, entry, norm, row_at, tiles_at
from starreach.engines.domains.zonotope.state import FRESH, State
from starreach.ir.packed import OpKind, Packed
from starreach.jit.compiler import kernel

#: An error under this share of its value's range is rounding.
ROUNDING = 1e-7


@kernel
def _share_width(
    program: Packed, state: State, slot: int, error: float, columns: Ints, out: Floats
) -> float:
    """Add each parameter's part of the error to `out`, and return the part that none has."""
    owner, v, rest = program.slots[slot].owner, state.values[slot], error
    block, op = state.blocks[owner], program.ops[owner]
    row, tiles = state.arena[row_at(block, slot - op.first)], state.arena[tiles_at(block, op.size)]
    scale = error / (v.radius + v.error + 1e-300)
    for p in range(len(columns)):
        column = columns[p]
        part = abs(entry(row, tiles, column)) * scale
        if v.own != 0 and v.own_column == column:
            part += abs(v.own) * scale
        out[p] += part
        rest -= part
    return max(rest, 0.0)


@kernel
def _inherited(program: Packed, state: State, i: int, r: int, side: int) -> float:
    """Estimate how much of element r's error in operation i is one operand's private error."""
    op = program.ops[i]
    x, v = state.values[program.reads[op.reads + side * op.size + r]], state.values[op.first + r]
    return float(x.error * (v.upper - v.lower) / (2 * (x.radius + x.error) + 1e-300))


@kernel
def attribute_op(program: Packed, state: State, i: int, columns: Ints, shares: Floats) -> None:
    """Share out the error of operation i, just after it has run.

    Args:
        program: The program of the pass.
        state: The zonotope's state.
        i: The operation.
        columns: Each parameter's noise symbol, or −1.
        shares: Of shape [operations, parameters]. Row i is filled in, and sums to 1 or 0.
    """
    op, values, slots, out = program.ops[i], state.values, program.slots, shares[i]
    clear(out)
    if op.kind == OpKind.LOAD:
        return
    for side in range(op.read_count // op.size if op.kind == OpKind.ELEMENTWISE else 1):
        last, carried = -1, 0.0
        for r in range(op.size if op.kind == OpKind.ELEMENTWISE else op.read_count):
            slot = program.reads[op.reads + side * op.size + r]
            if slots[slot].owner != last:
                add_scaled(out, carried, shares[max(last, 0)])
                last, carried = slots[slot].owner, 0.0
            v = values[op.first + r if op.kind == OpKind.ELEMENTWISE else slot]
            error = v.error + abs(v.own)
            if op.kind == OpKind.VECTOR and (op.balls or op.columns):  # It bends in every operand.
                carried += _share_width(program, state, slot, v.radius + v.error, columns, out)
            elif op.kind != OpKind.ELEMENTWISE:
                carried += error
            elif error > ROUNDING * (v.upper - v.lower):
                sides, own = op.read_count // op.size, _inherited(program, state, i, r, side)
                both = own + (_inherited(program, state, i, r, 1 - side) if sides > 1 else 0.0)
                new = max(error - both, 0.0) / sides
                carried += own * error / max(both, error)
                carried += _share_width(program, state, slot, new, columns, out)
        add_scaled(out, carried, shares[max(last, 0)])
    total = norm(out)
    for p in range(len(out)):
        out[p] = out[p] / total if 0 < total < 1e300 else 0.0


@kernel
def attribute_row(origins: Ints, row: Floats, shares: Floats, out: Floats) -> float:
    """Add each parameter's part of a row's errors to `out`, and return those errors' sum."""
    maker, part, total = 0, 0.0, 0.0
    for k in range(len(row)):
        if origins[k] <= FRESH:
            if FRESH - origins[k] != maker:
                add_scaled(out, part, shares[maker])
                maker, part, total = FRESH - origins[k], 0.0, total + part
            part += abs(row[k])
    add_scaled(out, part, shares[maker])
    return total + part


@kernel
def attribute_products(row: Floats, k: int, columns: Ints, out: Floats) -> None:
    """Add half of each product's generator, as in `monomials`, to each of its two parameters."""
    column = k
    for i in range(k):
        for j in range(i, k):
            for p in range(len(columns)):
                out[p] += abs(row[column]) * (int(columns[p] == i) + int(columns[p] == j)) / 2
            column += 1
