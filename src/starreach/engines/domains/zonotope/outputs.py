"""A pass that hands over each output as soon as it is there, and then forgets it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Bools, Ints
from starreach.base.clock import Deadline
from starreach.engines.domains.zonotope.clauses import released
from starreach.engines.domains.zonotope.passes import Pass
from starreach.ir.ops import Program
from starreach.ir.packing import pack
from starreach.sets.box import Box


class OutputPass(Pass):
    """A pass for `reach`, whose memory does not grow with the number of outputs."""

    def __init__(self, program: Program, sources: Array | Box, **options: Any) -> None:
        packed = pack(program)
        #: The outputs' slots, each once and in order.
        self.slots = np.unique(packed.outputs)
        self._owners = packed.slots["owner"][self.slots]
        self.finished = False
        self._names, self._named = np.empty(0, np.int64), 0
        packed = released(packed, self.slots, self._owners)
        super().__init__(program, sources, packed=packed, **options)

    def names(self) -> Ints:
        """Return a number for each noise symbol that stays with it through order reduction."""
        new = np.arange(self.columns - len(self._names))
        return np.concatenate([self._names, self._named + new])

    def _reduce(self) -> Bools:
        names = self.names()
        self._named += len(names) - len(self._names)
        kept = super()._reduce()
        self._names = names[kept]
        return kept

    def outputs(self, deadline: Deadline) -> Iterator[tuple[Ints, Array]]:
        """Yield the slots and the generators of each operation's outputs, in order.

        Unless the pass is `finished` afterwards, what was yielded is incomplete.
        """
        owners, starts = np.unique(self._owners, return_index=True)
        for owner, slots in zip(owners.tolist(), np.split(self.slots, starts[1:]), strict=True):
            if not self.finish(deadline, owner + 1):
                return
            yield slots, self.rows(slots)
        self.finished = self.finish(deadline)
