"""The state of a mesh pass, as records that kernels can change in place.

Write I[p] for the multilinear interpolant of a row p of numbers, one for each node. At each point
of the mesh, every value is I[its nodes] plus a *deviation*, and lies from `lower` to `upper`.

The deviation of a *local* value is at most I[its radii] in magnitude, so it can be small in one
part of the mesh and large in another. The deviations of all other values lie in one zonotope, so
that they can cancel.
"""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.engines.domains.zonotope.state import VECTOR
from starreach.jit.structs import by_address

#: The record of one value.
VALUE = np.dtype(
    [
        ("low", "f8"),  # from this to `high` is the range of its nodes, with any radii
        ("high", "f8"),
        ("deviation", "f8"),  # a bound on its deviation's magnitude, all over the mesh
        ("lower", "f8"),
        ("upper", "f8"),
        ("size", "f8"),  # a bound on the magnitude of the value, and of a node with its deviation
    ]
)
#: The record of one operation.
ROLE = np.dtype(
    [
        ("local", np.bool_),  # whether its results are local values
        ("in_zonotope", np.bool_),  # whether the zonotope holds their deviations, perhaps as well
        ("polygon", np.bool_),  # whether it is the cosine or the sine of a phasor's phase
    ]
)
#: The record of one input. The mesh runs along it, or else it is centre ± radius.
INPUT = np.dtype([("axis", np.int64), ("centre", "f8"), ("radius", "f8")])
NO_AXIS = -1
#: The counters and settings of a pass.
CONTROL = np.dtype(
    [
        ("transformed", np.int64),  # the last operation whose nodes have been computed
        ("model_unit", "f8"),  # unit roundoff and underflow of the model; 0 over the reals
        ("model_tiny", "f8"),
        ("symbol_share", "f8"),  # `Heuristics.mesh_symbol_share`
        ("blow_up", "f8"),  # `Heuristics.mesh_blow_up`
    ]
)
#: Besides the zonotope's statuses, a pass may stop because its deviations have outgrown its values.
BLOWN_UP = VECTOR + 1
SCRATCH_ROWS = 6


@by_address
class Mesh(NamedTuple):
    """Everything that a pass changes or reads, apart from the program and the zonotope."""

    control: Array  # one CONTROL
    roles: Array  # a ROLE for each operation
    values: Array  # a VALUE for each slot
    slots: Ints  # 0, 1, 2 and so on, since kernels cannot make a range into an array
    inputs: Array  # an INPUT for each input
    nodes: Floats  # [row, node], where `Packed.homes` gives each slot's row
    radii: Floats  # the same shape, for local values
    coordinates: Floats  # [axis, node]
    strides: Ints  # from a node to the next one along each axis
    inner: Floats  # [axis, node]: 1 where there is such a next node, and otherwise 0
    magnitudes: Floats  # of the program's weights
    scratch: Floats  # [SCRATCH_ROWS, node]
    operands: Floats  # room for two numbers for each operand of one operation
    workspace: Floats  # for the relaxations
