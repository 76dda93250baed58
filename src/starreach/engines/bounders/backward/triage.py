"""Deep, wide networks: which programs outgrow the star, and where substitution pays in them.

Each layer of such a network has more errors than a pass has columns. Those that are folded grow
as intervals do, several times a layer. The pass then serves only to find the signs of most
neurons, and substitution bounds the rest and the outputs.
"""

from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.jit import allocating_kernel
from starreach.graph.ops import Program
from starreach.graph.packed import Kind, Packed
from starreach.graph.packing import pack
from starreach.relaxations.polygon import XL, XU

#: A program outgrows the star from this depth on, if its depth times the values that may get a
#: column is over OUTGROWN. One with under LAYER_STEPS steps for each layer is recurrent.
DEEP, OUTGROWN, LAYER_STEPS = 8, 2_500_000, 4
#: A layer is substituted for once this share of it is open.
OPEN = 0.01
#: From this share on all its ranges are, which keeps the next few layers' intervals narrow.
MOSTLY_OPEN = 0.5
#: A layer is left alone if its first TRIALS ranges have kept over KEPT of their width on average.
TRIALS, KEPT = 8, 0.5

_depths: WeakKeyDictionary[Program, Ints] = WeakKeyDictionary()


@allocating_kernel
def _fill_depths(packed: Packed, depths: Ints) -> None:
    for i in range(len(depths)):
        op = packed.ops[i]
        for slot in packed.reads[op.reads : op.reads + op.read_count * (op.kind != Kind.LOAD)]:
            depths[i] = max(depths[i], depths[packed.slots[slot].owner])
        depths[i] += op.kind == Kind.CURVE or op.kind == Kind.VECTOR


def depths(program: Program) -> Ints:
    """For each operation, the most non-linear ones on a path to it, itself included."""
    if program not in _depths:
        _fill_depths(pack(program), found := np.zeros(len(program.ops), np.int64))
        _depths[program] = found
    return _depths[program]


def outgrows_star(program: Program) -> bool:
    packed = pack(program)
    shared, steps = packed.slots["shared"].sum(), packed.ops["step"][-1]
    if shared * steps <= OUTGROWN * LAYER_STEPS:
        return False
    depth = depths(program).max()
    return bool(DEEP <= depth <= steps / LAYER_STEPS and shared * depth > OUTGROWN)


@dataclass
class _Layer:
    seen: int = 0
    open: int = 0
    tried: int = 0
    kept: float = 0.0


class Triage:
    """Chooses the ranges to narrow, layer by layer, by how the layer has fared so far."""

    max_columns = 12_000

    def __init__(self, program: Program, deadline: Deadline) -> None:
        #: Nothing is chosen after this.
        self.deadline = deadline
        self._depths = depths(program)
        self._layers: dict[int, _Layer] = defaultdict(_Layer)
        self._chosen, self._widths = np.empty(0, np.bool_), np.empty(0)

    def choose(self, i: int, regions: Floats, is_open: Bools) -> Bools | None:
        layer, count = self._layers[self._depths[i]], np.count_nonzero(is_open)
        layer.seen, layer.open = layer.seen + len(regions), layer.open + count
        futile = layer.tried >= TRIALS and layer.kept > KEPT * layer.tried
        if not count or futile or layer.open < OPEN * layer.seen + 2 or self.deadline.passed:
            return None
        if layer.tried < TRIALS:
            is_open = is_open & (np.cumsum(is_open) <= TRIALS)
        self._chosen = is_open | (layer.tried >= TRIALS and layer.open > MOSTLY_OPEN * layer.seen)
        self._widths = regions[:, XU] - regions[:, XL]
        return self._chosen

    @np.errstate(all="ignore")
    def note(self, i: int, regions: Floats) -> None:
        """Take note of what became of the chosen ranges."""
        kept = ((regions[:, XU] - regions[:, XL]) / self._widths)[self._chosen]
        layer = self._layers[self._depths[i]]
        layer.tried, layer.kept = layer.tried + len(kept), layer.kept + np.fmin(kept, 1).sum()
