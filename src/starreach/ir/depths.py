"""How many non-linear layers lie before each operation, and which programs are deep and wide."""

from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Ints
from starreach.ir.ops import Program
from starreach.ir.packed import OpKind, Packed
from starreach.ir.packing import pack
from starreach.jit.compiler import allocating_kernel

#: A program is deep and wide from this depth on, if its depth times the values that may get a
#: generator is over VAST. One with under LAYER_STEPS steps for each layer is recurrent instead.
DEEP, VAST, LAYER_STEPS = 8, 2_500_000, 4

_depths: WeakKeyDictionary[Program, Ints] = WeakKeyDictionary()


@allocating_kernel
def _fill_depths(packed: Packed, depths: Ints) -> None:
    for i in range(len(depths)):
        op = packed.ops[i]
        for slot in packed.reads[op.reads : op.reads + op.read_count * (op.kind != OpKind.LOAD)]:
            depths[i] = max(depths[i], depths[packed.slots[slot].owner])
        depths[i] += op.kind == OpKind.ELEMENTWISE or op.kind == OpKind.VECTOR


def depths(program: Program) -> Ints:
    """For each operation, the most non-linear ones on a path to it, itself included."""
    if program not in _depths:
        _fill_depths(pack(program), found := np.zeros(len(program.ops), np.int64))
        _depths[program] = found
    return _depths[program]


def is_deep_and_wide(program: Program) -> bool:
    """Whether its layers make more errors than the star can keep generators for."""
    packed = pack(program)
    shared, steps = np.count_nonzero(packed.slots["shared"]), packed.ops["step"][-1] + 1
    if shared * steps <= VAST * LAYER_STEPS:
        return False
    depth = depths(program).max()
    return bool(DEEP <= depth <= steps / LAYER_STEPS and shared * depth > VAST)
