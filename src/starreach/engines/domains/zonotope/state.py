"""The state of a zonotope pass, as records that kernels can change in place.

The invariant is that for each input of the set there are noise symbols α in [−1, 1]ᵐ with which
every value satisfies

    |value − centre − row·α − own·α[own_column]| ≤ error    and    lower ≤ value ≤ upper.

A *row* holds a value's generators, and has a *column* for each noise symbol. The rows of one
operation form a *block*, which stores only the columns that reach it. All live blocks lie in one
array, the *arena*.

`own` is the generator of the value's own new noise symbol. It is kept out of the blocks, so that no
matrix product spends time on a diagonal. `error` stays a private interval until the value is read
more than once, when a noise symbol lets it cancel.

Some runs of α also lie in unit balls (see `balls`). The first columns, the *head*, belong to a
set's parameters, which reach every time step.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Bools, Floats, Ints
from starreach.jit.structs import by_address

#: The record of one value. The first six fields and `own_column` are those of the invariant above.
VALUE = np.dtype(
    [
        ("centre", "f8"),
        ("error", "f8"),
        ("own", "f8"),
        ("radius", "f8"),  # a bound on Σ|row| + |own|, or PENDING
        ("lower", "f8"),
        ("upper", "f8"),
        ("slack", "f8"),  # how far the model's value may be from its operation's formula
        ("mass", "f8"),  # a bound on the sum of the magnitudes of that formula's terms
        ("own_column", np.int64),
    ]
)
#: The radius of a row that has not been summed yet. The value's first reader sums it.
PENDING = -1.0
#: The record of one operation's block of generators.
BLOCK = np.dtype(
    [
        ("offset", np.int64),  # where its rows start in the arena
        ("width", np.int64),  # the length of each row
        ("earliest", np.int64),  # the first column after the head that it uses, or NO_COLUMN
        ("local", np.int64),  # whether earlier columns pass it by, as they do a frame's front end
        ("error_share", "f8"),  # the share of a non-linear operation's width that is its own error
    ]
)
NO_COLUMN = 2**62
#: The record of one input, with fields as in VALUE. The noise symbols of all inputs that have an
#: `order`, 1 or 2, lie together in the unit ball of that norm.
SOURCE = np.dtype(
    [(name, "f8") for name in ("centre", "own", "error", "lower", "upper")] + [("order", np.int64)]
)

#: The counters and settings of a pass. They are a record, so that kernels can change them in place.
CONTROL = np.dtype(
    [
        ("op", np.int64),  # the next operation
        ("columns", np.int64),  # the number of noise symbols
        ("balls", np.int64),  # entries of State.balls in use
        ("head", np.int64),  # columns in the head
        ("parameter_ops", np.int64),  # the head ends with the columns of this many operations
        ("squared", np.int64),  # how many of the first columns have their products in `monomials`
        ("live", np.int64),  # entries of State.live in use
        ("needed", np.int64),  # the arena size that the next operation needs
        ("reduce_at", np.int64),  # pause for order reduction before a block this wide
        ("excess", np.int64),  # multiplications in such blocks since the last reduction
        ("reduced", np.int64),  # the last operation that paused for one
        ("payback", np.int64),  # `Heuristics.reduction_payback`
        ("crowded", np.int64),  # `Heuristics.reduction_max_entries`
        ("sweep", np.int64),  # `Heuristics.reduction_sweep`
        # The operation whose pre-activation bounds, or whose vector results, are filled in already.
        ("measured", np.int64),
        ("symbols", np.bool_),  # whether there are noise symbols; without, values are intervals
        ("keep_preactivations", np.bool_),
        ("unit", "f8"),  # unit roundoff and underflow of the generators
        ("tiny", "f8"),
        ("model_unit", "f8"),  # the same for the model's execution; 0 over the reals
        ("model_tiny", "f8"),
    ],
    align=True,
)
#: Why `driver.run` returned: it reached its stop, it overflowed or left a function's domain, the
#: arena is full, the order should be reduced, or a vector operation is next.
DONE, FAILED, FULL, REDUCE, VECTOR = range(5)
#: A noise symbol that operation i made has the origin FRESH − i.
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
    """Everything that a pass changes or reads, apart from the program."""

    control: Array  # one CONTROL
    values: Array  # a VALUE for each slot
    blocks: Array  # a BLOCK for each operation
    live: Ints  # operations whose blocks are in the arena, by offset
    arena: Array
    weights: Array  # the program's weights in the generators' type
    sources: Array  # a SOURCE for each input
    source_rows: Array  # the inputs' dense generators, [input, column]
    origins: Ints  # each column's input position, inputs + source column, or FRESH − its maker
    preactivations: Floats  # a row of `PreActivationBounds` for each elementwise result, if kept
    balls: Ints  # the runs of columns that lie in balls, as in relaxations.balls
    scratch: Scratch
