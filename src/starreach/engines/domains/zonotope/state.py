"""What a pass knows. Each value, for some α in [−1, 1]ᵐ shared by all, satisfies

    |value − centre − row·α − own·α[own_column]| ≤ error    and    lower ≤ value ≤ upper.

The rows of one operation form a block over the columns that reach it (`tiles`). `own` is the
value's fresh variable, kept out of the blocks so that no matrix product spends time on a diagonal.
`error` stays private, as an interval, until the value is shared and the error is worth a variable.

Some runs of α also lie in unit balls (`balls`).

The first columns, the *head*, belong to a set's parameters, which reach every time step.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.jit.simd import TILE as TILE
from starreach.jit.structs import by_address

#: `radius` bounds Σ|row| + |own|, or is PENDING. The model's value is within `slack` of its
#: operation's formula. `mass` bounds the sum of the magnitudes of that formula's terms.
VALUE = np.dtype(
    [(name, "f8") for name in ("centre", "error", "own", "radius", "lower", "upper")]
    + [("slack", "f8"), ("mass", "f8"), ("own_column", np.int64)]
)
PENDING = -1.0
#: A block's rows are `width` long, from `offset` in the arena. `earliest` is the first column after
#: the head that it depends on, or NO_COLUMN. It is `local` if earlier ones pass it by, as they do a
#: frame's front end. `rough` is the share of a non-linear operation's output that is its own error.
BLOCK = np.dtype(
    [(name, np.int64) for name in ("offset", "width", "earliest", "local")] + [("rough", "f8")]
)
NO_COLUMN = 2**62
#: Each input: its interval, and its centre, own generator and error as in VALUE. The variables of
#: all those with an `order`, 1 or 2, share the unit ball of that norm.
SOURCE = np.dtype(
    [(name, "f8") for name in ("centre", "own", "error", "lower", "upper")] + [("order", np.int64)]
)

CONTROL = np.dtype(
    [
        ("op", np.int64),  # the next operation
        ("columns", np.int64),
        ("balls", np.int64),  # entries of State.balls in use
        ("head", np.int64),  # columns in the head
        ("front", np.int64),  # the head ends with the columns of this many operations
        ("squared", np.int64),  # how many of the first columns have their products in `monomials`
        ("live", np.int64),  # entries of State.live in use
        ("needed", np.int64),  # the arena size that the next operation needs
        ("fold_at", np.int64),  # pause for folding before a block this wide
        ("excess", np.int64),  # multiplications in such blocks since the last folding
        ("folded", np.int64),  # the last operation that paused for it
        (
            "measured",
            np.int64,
        ),  # the operation whose regions, or vector results, are already filled in
        ("variables", np.bool_),  # false for the interval method
        ("keep_preactivations", np.bool_),
        ("unit", "f8"),  # unit roundoff and underflow of the generators
        ("tiny", "f8"),
        ("model_unit", "f8"),  # the same for the model's execution; 0 over the reals
        ("model_tiny", "f8"),
    ],
    align=True,
)
#: However narrow the blocks are, folding sweeps up at this many times `fold_at` columns.
SWEEP = 16
DONE, FAILED, FULL, FOLD, VECTOR = range(5)
FRESH = -1
SCRATCH_ROWS = 16


@by_address
class Scratch(NamedTuple):
    """Room for one operation's intermediate results, since kernels do not allocate."""

    numbers: Floats  # SCRATCH_ROWS rows, a little longer than the widest operation
    indices: Array  # two such rows
    tiles: Array  # the tiles of a block that is being made
    marks: Bools  # one for each tile, all false
    places: Ints  # where each tile starts in the current operation's rows
    results: Ints  # the rows that a product makes
    used: Ints  # and those that it reads
    gathered: Ints  # operands that are copied together for one product
    gathered_places: Ints  # where each tile starts in those copies
    workspace: Floats  # for the relaxations
    balls: Ints  # where the balls start and stop in one block's rows


@by_address
class State(NamedTuple):
    control: Array  # one CONTROL
    values: Array  # a VALUE for each slot
    blocks: Array  # a BLOCK for each operation
    live: Ints  # operations whose blocks are in the arena, by offset
    arena: Array
    weights: Array  # the program's weights in the generators' type
    sources: Array  # a SOURCE for each input
    source_rows: Array  # the inputs' dense generators, [input, column]
    origins: Ints  # each column's input position, inputs + source column, or FRESH − its maker
    regions: Floats  # for each element of a CURVE, as in relaxations.polygon
    balls: Ints  # the runs of columns that lie in balls, as in relaxations.balls
    scratch: Scratch
