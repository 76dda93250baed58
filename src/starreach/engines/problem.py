"""A query as the engines see it: a program, a box of its inputs, and a property."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.engines.settings import Settings
from starreach.ir.levels import with_levels
from starreach.ir.lowering import lower
from starreach.ir.nodes import Graph
from starreach.ir.ops import Program
from starreach.properties.linear import Property
from starreach.sets.ball import Ball
from starreach.sets.box import Box

#: A range under this share of the widest is the rounding of a fixed value, not worth splitting.
SLIVER = 1e-9
#: A ball of up to this many values is also a guard, so that halving them closes in on it.
MAX_GUARDED = 8


def program_for(graph: Graph, logits: bool, settings: Settings, *, levels: bool = False) -> Program:
    """`levels` suits a set that is noise alone."""
    if graph.not_float32 and settings.arithmetic == "float32":
        raise UnsupportedError(graph.not_float32)
    baseline = settings.method == "deeppoly" and settings.transformers == "dac"
    program = lower(graph, logits=logits, bands=not baseline, real=settings.arithmetic == "real")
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

    @property
    def in_ball(self) -> slice:
        count = self.box.lower.size
        return slice(count - (self.ball.core.lower.size if self.ball else 0), count)

    @cached_property
    def free(self) -> Ints:
        """The parameters that have a range to speak of."""
        widths = self.box.upper / 2 - self.box.lower / 2
        return np.flatnonzero(widths > SLIVER * widths.max(initial=0.0))

    @property
    def has_large_ball(self) -> bool:
        """Whether the box is so much larger than the ball that a search over it is of no use."""
        return self.ball is not None and self.ball.core.lower.size > MAX_GUARDED

    def at_corner(self, corner: Floats) -> Floats:
        """The parameters at the lower end for −1, in the middle for 0 and at the upper for 1."""
        box = self.box
        return np.where(corner < 0, box.lower, np.where(corner > 0, box.upper, box.centre))

    def guarded(self, guards: Property) -> "Problem":
        """The problem in which a clause also holds wherever one of these atoms does.

        That is how constraints on the parameters are kept: a guard says that they are broken.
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
        return replace(self, prop=joined)
