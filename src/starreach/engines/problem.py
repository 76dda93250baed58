"""A query as the abstract domains see it: a program, a box of its parameters, and a property.

`Findings` makes a `Problem` of each query. Whatever the set was, it has become a box here: an input
parameterisation is part of the program, and an input constraint is part of the property.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.settings import TEST, Settings
from starreach.ir.levels import with_levels
from starreach.ir.lowering import lower
from starreach.ir.nodes import Graph, Vector
from starreach.ir.ops import Program
from starreach.ir.packing import pack
from starreach.ir.scale_fusion import with_fused_scale
from starreach.properties.linear import Property
from starreach.relaxations.vectors import Primitive
from starreach.sets.ball import Ball
from starreach.sets.box import Box

#: A range under this share of the widest is the rounding of a fixed value, not worth splitting.
SLIVER = 1e-9


def program_for(graph: Graph, logits: bool, settings: Settings, *, levels: bool = False) -> Program:
    """Lower a graph in the way that the method needs.

    Args:
        graph: The model at one input shape.
        logits: Whether the program ends at the logits, before any final softmax or sigmoid.
        settings: The method and the arithmetic.
        levels: Whether to fuse each frame's log band energies, which suits a set of noise alone.

    Raises:
        UnsupportedError: A float32 proof is asked of a model that does not run in float32, or the
            method has no bounds.
    """
    if settings.method == TEST:
        raise UnsupportedError('`method="test"` gives no bounds, which this needs; use "auto"')
    if graph.not_float32 and settings.arithmetic == "float32":
        raise UnsupportedError(graph.not_float32)
    baseline = settings.method == "deeppoly" and settings.transformers == "dac"
    program = lower(graph, logits=logits, bands=not baseline, real=settings.arithmetic == "real")
    if settings.arithmetic == "float32":
        program = with_fused_scale(program, graph)
    return with_levels(program) if levels and not baseline else program


@dataclass(frozen=True, eq=False)
class Problem:
    """Does `prop` hold of the program's outputs, for all the parameters in the flat `box`?

    The parameters of a box of inputs are those inputs. Any other set is part of the program.
    """

    program: Program
    box: Box
    prop: Property
    settings: Settings
    #: The last parameters also lie in this ball around a point. To ignore it is to enclose it.
    ball: Ball | None = None
    #: If `prop` includes input constraints, this is the property without them.
    own_prop: Property | None = None
    #: These two are as in an `InputSet`, but `knees` also covers any noise.
    phasors: tuple[tuple[int, int], ...] = ()
    knees: Floats | float = np.inf
    #: How many of the first parameters are a set's own. Any others are noise, or a box's inputs.
    parameters: int = 0

    @property
    def in_ball(self) -> slice:
        """The positions of the parameters that lie in the ball."""
        count = self.box.lower.size
        return slice(count - (self.ball.core.lower.size if self.ball else 0), count)

    @cached_property
    def free(self) -> Ints:
        """The positions of the parameters whose range is more than rounding."""
        widths = self.box.upper / 2 - self.box.lower / 2
        return np.flatnonzero(widths > SLIVER * widths.max(initial=0.0))

    @property
    def has_few_parameters(self) -> bool:
        return len(self.free) <= HEURISTICS.few_parameters

    @cached_property
    def mesh_axes(self) -> Ints:
        """The parameters that a mesh can run along: all, or all but the noise, or none."""
        most = len(HEURISTICS.mesh_nodes)
        axes = self.free if len(self.free) <= most else self.free[self.free < self.parameters]
        if not 0 < len(axes) <= most:
            return axes[:0]
        fits = pack(self.program).homes.max() * min(HEURISTICS.mesh_nodes) < HEURISTICS.mesh_values
        return axes if fits else axes[:0]

    @cached_property
    def suits_mesh_alone(self) -> bool:
        """Whether no other strategy could gain on the mesh domain.

        That cannot split noise, mix a constraint's atom with a clause's, or follow the bend of an
        attention or a norm.
        """
        return (
            0 < len(self.mesh_axes) == len(self.free)
            and self.own_prop is None
            and not any(
                isinstance(op, Vector) and isinstance(op.function, Primitive)
                for op in self.program.ops
            )
        )

    @cached_property
    def is_piecewise_linear(self) -> bool:
        """Whether both the program and the set are, so that an exact search can end."""
        return not self.has_large_ball and self.program.is_piecewise_linear()

    @property
    def has_large_ball(self) -> bool:
        """Whether the box is so much larger than the ball that a search over it is of no use."""
        return self.ball is not None and self.ball.core.lower.size > HEURISTICS.few_parameters

    def at_corner(self, corner: Floats) -> Floats:
        """Return each parameter's lower end for −1, its middle for 0 and its upper end for 1."""
        box = self.box
        return np.where(corner < 0, box.lower, np.where(corner > 0, box.upper, box.centre))

    def guarded(self, guards: Property) -> "Problem":
        """Return the problem under input constraints.

        Args:
            guards: One atom for each constraint, which is above 0 only where that is broken. Each
                joins every clause, so that the clause holds trivially outside the set.
        """
        prop, count, n = self.prop, self.prop.clause_count, len(guards.bias)
        clause = np.concatenate([prop.clause, np.repeat(np.arange(count), n)])
        order = np.argsort(clause, kind="stable")
        (atoms, outputs, values), (rows, places, weights) = prop.entries, guards.entries
        copies = len(prop.bias) + (n * np.arange(count)[:, None] + rows).ravel()
        joined = Property.from_entries(
            np.argsort(order)[np.concatenate([atoms, copies])],
            np.concatenate([outputs, np.tile(places, count)]),
            np.concatenate([values, np.tile(weights, count)]),
            self.program.outputs.size,
            np.concatenate([prop.bias, np.tile(guards.bias, count)])[order],
            clause[order],
        )
        return replace(self, prop=joined, own_prop=prop)
