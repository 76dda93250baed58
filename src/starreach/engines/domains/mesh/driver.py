"""The compiled loop of a mesh pass, which takes the nodes and the zonotope through each operation.

It calls both large kernels by their addresses, so neither is compiled again for its sake.
"""

from starreach.base.rounding import UNIT
from starreach.engines.domains.mesh.state import BLOWN_UP, Mesh
from starreach.engines.domains.zonotope.balls import narrow
from starreach.engines.domains.zonotope.rows import row_at, settle
from starreach.engines.domains.zonotope.state import DONE, FAILED, FRESH, NO_COLUMN, PENDING, State
from starreach.ir.packed import OpKind, Packed
from starreach.jit.compiler import kernel
from starreach.jit.linking import call_at

#: An error under this share of its operation's values is rounding, and not yet worth a symbol.
NEGLIGIBLE = 1e-9


@kernel
def _has_blown_up(program: Packed, mesh: Mesh, i: int) -> bool:
    """Tell whether the deviations of operation i's operands have outgrown their values."""
    op, excess = program.ops[i], 0.0
    for slot in program.reads[op.reads : op.reads + op.size]:
        v = mesh.values[slot]
        excess += v.deviation - mesh.control[0].blow_up * (2.0 + max(-v.low, v.high))
    return excess > 0


@kernel
def _record(program: Packed, deviations: Packed, state: State, mesh: Mesh, i: int) -> bool:
    """Note the ranges of operation i's deviations, and give large shared errors noise symbols.

    The zonotope cannot choose those symbols itself, since it does not know the values' sizes.
    """
    op, control, block = program.ops[i], state.control[0], state.blocks[i]
    own, total, sizes = mesh.slots[op.first : op.first + op.size], 0.0, 0.0
    for slot in own:
        row = state.arena[row_at(block, slot - op.first)]
        if state.values[slot].radius == PENDING and not settle(
            state.values, slot, row, control.unit
        ):
            return False
    narrow(deviations, state, own)
    for slot in own:
        d, v = state.values[slot], mesh.values[slot]
        if not mesh.roles[i].local:
            v.deviation = max(-d.lower, d.upper)
            v.size = (max(-v.low, v.high) + v.deviation) * (1 + 4 * UNIT)
            v.lower = max(v.lower, v.low + d.lower - 4 * UNIT * v.size)
            v.upper = min(v.upper, v.high + d.upper + 4 * UNIT * v.size)
        total, sizes = total + v.deviation, sizes + v.size
    least = (mesh.control[0].symbol_share * total + NEGLIGIBLE * sizes) / op.size + 1e-30
    for slot in own:
        d = state.values[slot]
        if program.slots[slot].shared and least < d.error < 1e30 and d.own == 0:
            d.own, d.error = state.arena.dtype.type(d.error * (1 + 4 * control.unit)), 0.0
            d.own_column, state.origins[control.columns] = control.columns, FRESH - i
            d.radius = (d.radius + d.own) * (1 + 4 * UNIT)
            control.columns += 1
    return True


@kernel
def advance(
    program: Packed,
    deviations: Packed,
    state: State,
    mesh: Mesh,
    addresses: tuple[int, int],
    stop: int,
) -> int:
    """Run the operations before `stop`, from where the pass stands.

    Args:
        program: The packed program.
        deviations: The deviation program, which `transformers` fills in as the pass goes.
        state: The zonotope of the deviations.
        mesh: The nodes.
        addresses: Those of `transformers.transform` and of the zonotope's `run`.
        stop: The index of the first operation that is not run.

    Returns:
        DONE, FAILED, BLOWN_UP, or the reason for which the zonotope has paused.
    """
    control = state.control[0]
    while control.op < stop:
        i = control.op
        op, role = program.ops[i], mesh.roles[i]
        if mesh.control[0].transformed != i and op.kind != OpKind.VECTOR:
            if op.kind == OpKind.ELEMENTWISE and not role.local and _has_blown_up(program, mesh, i):
                return BLOWN_UP
            if call_at(addresses[0], (program, deviations, mesh, i)) != DONE:
                return FAILED
            mesh.control[0].transformed = i
        if role.in_zonotope:
            status = call_at(addresses[1], (deviations, state, i + 1, False))
            if status != DONE:
                return int(status)
            if not _record(program, deviations, state, mesh, i):
                return FAILED
        else:  # Order reduction looks at every live value.
            state.blocks[i].width, state.blocks[i].earliest, control.op = 0, NO_COLUMN, i + 1
            for slot in range(op.first, op.first + op.size):
                state.values[slot].own = 0.0
    return DONE
