"""A program as flat tables, which compiled kernels can read.

`packing.pack` makes them. The two modules are apart so that a kernel's cache key, which covers all
that its module imports, does not cover lowering.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.jit.structs import by_address


class OpKind(IntEnum):
    """The kinds of operation in a packed program."""

    LOAD = 0
    AFFINE = 1
    VECTOR = 2
    ELEMENTWISE = 3  # a function of one or two variables, element by element


#: The record of one operation.
OP = np.dtype(
    [
        ("kind", np.int64),
        ("first", np.int64),  # its first slot
        ("size", np.int64),  # the number of its results
        ("reads", np.int64),  # where its operands start in `Packed.reads`
        ("read_count", np.int64),
        ("terms", np.int64),  # where an AFFINE's terms start in `Packed.terms`
        ("term_count", np.int64),
        ("dense", np.int64),  # whether a result may read many operands
        ("last_read", np.int64),  # the last operation that reads its values
        ("last_use", np.int64),  # the same, except that outputs live to the end
        ("function", np.int64),  # an ELEMENTWISE's code, whose parameters are p and q
        ("elements", np.int64),  # the number of elementwise results before its own
        ("step", np.int64),  # its time step
        ("whole", np.int64),  # as in an `Affine`
        ("rows", np.int64),  # this and `columns` are as in a `Vector`
        ("columns", np.int64),
        ("balls", np.int64),  # whether a VECTOR's remainder has ellipsoids
        ("budget", np.int64),  # whether it may have a 1-ball
        ("linear", np.int64),  # where its relaxation starts, among `gradient_size` numbers
        ("p", "f8"),
        ("q", "f8"),
    ]
)
#: The record of one term of an AFFINE.
TERM = np.dtype(
    [
        ("reads", np.int64),  # where its operands start in `Packed.reads`
        ("width", np.int64),  # the number of its matrix's columns, or 0 for a diagonal
        ("weights", np.int64),  # where its matrix starts in `Packed.weights`
        ("signed", np.int64),  # whether some weight is negative
    ]
)
#: The record of one slot.
SLOT = np.dtype(
    [
        ("owner", np.int64),  # the operation that writes it
        ("shared", np.int64),  # whether several values read it, so that its error could cancel
        ("bias", "f8"),  # this and `bias_size` are as in an `Affine`
        ("bias_size", "f8"),
        ("slack", "f8"),  # as in a `Program`
        ("floor", "f8"),  # up to this value its one reader, a ReLU or a clip, is constant
    ]
)


@by_address
class Packed(NamedTuple):
    """The tables of a program. `ops`, `terms` and `slots` hold OP, TERM and SLOT records."""

    ops: Array
    terms: Array
    slots: Array
    reads: Ints  # operand slots; for a LOAD, positions in the input
    weights: Floats
    transposed: Floats  # the same, with each matrix transposed in its place
    outputs: Ints
    work: Ints  # multiplications, for one column, in the operations before each
    homes: Ints  # for each slot, a row that no other uses while it is alive
    elementwise_count: int
    gradient_size: int
    widest: int  # the most results, or operands, of one operation
