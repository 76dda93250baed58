"""Copies of a pass between two operations, from which both halves of a branch go on."""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.engines.domains.zonotope.rows import copy
from starreach.engines.domains.zonotope.state import State
from starreach.engines.domains.zonotope.tiles import extent
from starreach.jit.compiler import kernel
from starreach.jit.structs import by_address

#: What the search notes of a pass: the last time step that was lost, the next clause to bound (in
#: their order of readiness), and the lowest plane under an open clause.
NOTES = np.dtype([("lost_step", np.int64), ("next_clause", np.int64), ("lowest", "f8")])
#: And of each parameter: the range of its α in which a clause is open, the end that the lowest
#: plane points to, its blame for the open clauses, and its blame for all errors so far.
TALLY = np.dtype([(name, "f8") for name in ("low", "high", "corner", "score", "history")])


@by_address
class Checkpoint(NamedTuple):
    """The parts of a `State` that a pass changes, and what the search has noted of it."""

    control: Array
    values: Array
    blocks: Array
    live: Ints
    origins: Ints
    balls: Ints
    arena: Array
    notes: Array
    tally: Array
    found: Floats  # the pass's bound on each clause

    @classmethod
    def of(cls, state: State, parameters: int, clauses: int) -> "Checkpoint":
        """One with nothing noted, that shares the state's memory."""
        notes, tally = np.array([(-2, 0, np.inf)], NOTES), np.zeros(parameters, TALLY)
        tally["low"], tally["high"] = 1.0, -1.0
        shared = {name: getattr(state, name) for name in cls._fields if name in State._fields}
        return cls(**shared, notes=notes, tally=tally, found=np.full(clauses, -np.inf))

    def blank(self) -> "Checkpoint":
        return Checkpoint(*map(np.empty_like, self))


@kernel
def restore(ops: Array, target: Checkpoint, source: Checkpoint) -> None:
    """Make the target what the source is, in all that later operations and clauses can read."""
    control = source.control[0]
    target.control[0], target.notes[0] = control, source.notes[0]
    for p in range(len(source.tally)):
        target.tally[p] = source.tally[p]
    copy(target.found, source.found)
    copy(target.live, source.live[: control.live])
    copy(target.origins, source.origins[: control.columns])
    for b in range(control.balls):
        copy(target.balls[b], source.balls[b])
    for i in range(control.op):
        op, block = ops[i], source.blocks[i]
        target.blocks[i] = block
        if op.last_use >= control.op - 1:
            for slot in range(op.first, op.first + op.size):
                target.values[slot] = source.values[slot]
            end = block.offset + extent(op.size, block.width)
            copy(target.arena[block.offset :], source.arena[block.offset : end])
