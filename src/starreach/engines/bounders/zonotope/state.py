"""What a pass knows. Each value, for some α in [−1, 1]ᵐ shared by all, satisfies

    |value − centre − row·α − own·α[own_column]| ≤ error    and    lower ≤ value ≤ upper.

The rows of one operation form a dense block over a range of columns. `own` is the value's fresh
variable, kept out of the blocks so that no matrix product spends time on a diagonal. `error`
stays private, as an interval, until the value is shared and the error is worth a variable.

The first columns, the *head*, belong to a set's parameters, which reach every time step. A block
holds those and then one range of later columns, so that a frame still does not pay for the others.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints

#: `radius` bounds Σ|row| + |own|, or is PENDING. The model's value is within `slack` of its
#: operation's formula. `mass` bounds the sum of the magnitudes of that formula's terms.
VALUE = np.dtype(
    [(name, "f8") for name in ("centre", "error", "own", "radius", "lower", "upper")]
    + [("slack", "f8"), ("mass", "f8"), ("own_column", np.int64)]
)
PENDING = -1.0
#: A block's rows are `width` long, from `offset` in the arena. Column c is at c in a row if it is
#: in the head, and otherwise at c − start.
#: `rough` is the share of a non-linear operation's output that is its own error.
BLOCK = np.dtype([("offset", np.int64), ("start", np.int64), ("width", np.int64), ("rough", "f8")])
#: Each input: its interval, and its centre, own generator and error as in VALUE.
SOURCE = np.dtype([(name, "f8") for name in ("centre", "own", "error", "lower", "upper")])

CONTROL = np.dtype(
    [
        ("op", np.int64),  # the next operation
        ("columns", np.int64),
        ("head", np.int64),  # columns in the head
        ("front", np.int64),  # the head ends with the columns of this many operations
        ("live", np.int64),  # entries of State.live in use
        ("needed", np.int64),  # the arena size that the next operation needs
        ("fold_at", np.int64),  # pause for folding at this many columns
        ("measured", np.int64),  # the operation whose regions or bands are already filled in
        ("variables", np.bool_),  # false for the interval method
        ("keep_regions", np.bool_),
        ("unit", "f8"),  # unit roundoff and underflow of the generators
        ("tiny", "f8"),
        ("model_unit", "f8"),  # the same for the model's execution; 0 over the reals
        ("model_tiny", "f8"),
    ],
    align=True,
)
DONE, FAILED, FULL, FOLD, BANDS = range(5)
FRESH = -1
SCRATCH_ROWS = 16


class Scratch(NamedTuple):
    """Room for one operation's intermediate results, since kernels do not allocate."""

    numbers: Floats  # SCRATCH_ROWS rows, a little longer than the widest operation
    indices: Array  # two such rows
    workspace: Floats  # for the relaxations
    gradient: Array  # the current ENERGY's linear part, in the generators' type
    transposed: Floats  # the same, transposed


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
    gradients: Floats  # each ENERGY's linear part
    energies: Floats  # for each slot of an ENERGY, the rest of its EnergyStrip
    scratch: Scratch
