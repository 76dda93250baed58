"""A property laid out for a pass, which bounds each clause as soon as its outputs are there.

Outputs are then forgotten like any other value, so an output at every step costs linear time.
"""

from collections.abc import Iterator

import numpy as np

from starreach.base.arrays import Ints
from starreach.engines.domains.zonotope.margins import ClauseTable
from starreach.ir.ops import Program
from starreach.ir.packed import Packed
from starreach.ir.packing import pack
from starreach.properties.linear import Property


def released(packed: Packed, slots: Ints, until: Ints) -> Packed:
    """Return the program with outputs that live only as long as they are needed.

    Each of `slots` lives to the operation that `until` gives for it, or to its last reader.
    """
    ops = packed.ops.copy()
    last_use = ops["last_read"].copy()
    np.maximum.at(last_use, packed.slots["owner"][slots], until)
    ops["last_use"] = last_use
    return packed._replace(ops=ops)


class Clauses:
    """A property's clauses in terms of a program's slots, and when each can be bounded.

    Args:
        program: The program whose outputs the property reads.
        prop: The property.
        early: If False, all the outputs live to the end, and are bounded there.
    """

    def __init__(self, program: Program, prop: Property, *, early: bool = True) -> None:
        packed, count = pack(program), prop.clause_count
        atoms, outputs, weights = prop.entries
        slots, end = packed.outputs[outputs], len(packed.ops)
        ready, owners = np.full(count, end), packed.slots["owner"][slots]
        if early and owners.min(initial=end) < end - 1:
            ready[:] = 0
            np.maximum.at(ready, prop.clause[atoms], owners + 1)
            packed = released(packed, slots, ready[prop.clause[atoms]] - 1)
        self.packed = packed
        self.table = ClauseTable(
            atoms=np.searchsorted(prop.clause, np.arange(count + 1)),
            terms=np.searchsorted(atoms, np.arange(len(prop.bias) + 1)),
            slots=slots,
            weights=np.ascontiguousarray(weights),
            bias=np.array(prop.bias, np.float64),
            ready=ready,
            order=np.argsort(ready, kind="stable"),
        )
        ready = ready[self.table.order]
        self._edges = [0, *(np.flatnonzero(ready[1:] != ready[:-1]) + 1).tolist(), count]
        self._ready: list[int] = ready[self._edges[:-1]].tolist()
        #: How many operations must run before the last clause is ready.
        self.end = self._ready[-1]

    def groups(self, start: int, stop: int) -> Iterator[tuple[int, Ints]]:
        """Yield the clauses that become ready together, from group `start` to operation `stop`.

        Each group comes after the number of operations that must have run for it.
        """
        for k in range(start, len(self._ready)):
            if self._ready[k] > stop:
                break
            yield self._ready[k], self.table.order[self._edges[k] : self._edges[k + 1]]
