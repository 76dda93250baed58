"""A program as flat tables, which compiled kernels can read. `packing.pack` makes them."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.jit.structs import by_address


class Kind(IntEnum):
    LOAD = 0
    AFFINE = 1
    VECTOR = 2
    ELEMENTWISE = 3  # a function of one or two variables, element by element


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    return np.dtype([(n, np.int64) for n in integers.split()] + [(n, "f8") for n in floats.split()])


#: `reads`, `terms` and `curves` are where the operation's rows start in those tables. A VECTOR has
#: `rows` rows, reads as a `Vector` with `columns` does, and has `balls` if its remainder has
#: ellipsoids, or `budget` if it may have a 1-ball. Its linearisation starts at `linear` in a table
#: of `gradient_size` numbers.
#: `last_read` is the last operation that reads its values, and `last_use` is the same but that
#: outputs live to the end. `whole` is that of an `Affine`.
OP = _record(
    "kind first size reads read_count terms term_count dense last_read last_use function curves "
    "step whole rows columns balls budget linear",
    "p q",
)
#: `width` is 0 for a diagonal. `signed` is 0 if no weight is negative.
TERM = _record("reads width weights signed")
#: A `shared` value reaches several others, so its error is worth a variable. Up to its `floor`
#: a value makes no difference: its one reader, a ReLU or a clip, is constant there.
SLOT = _record("owner shared", "bias bias_size slack floor")


@by_address
class Packed(NamedTuple):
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
