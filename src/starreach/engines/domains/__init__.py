"""The abstract domains: ways to bound a program over one set of inputs, without splitting it.

`zonotope`, `deeppoly` and `star_lp` are each an `AbstractDomain`. `relu` is the bound that is
compiled into ReLU splitting, and `mesh` the one that input splitting uses for few parameters.
`trace_partitioning` holds a sequence's states as a union of zonotopes, for the bound on two runs.
"""

from typing import Any, NamedTuple, Protocol

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.engines.problem import Problem


class Bounds(NamedTuple):
    """A lower bound on each clause, which is −inf where none was found and never NaN."""

    lower: Floats
    #: For each parameter, −1, 0 or 1: the corner where the lowest bound is met, if that is known.
    corner: Array | None = None
    #: The domain's own state, if a later stage can go on from it.
    analysis: Any = None


class AbstractDomain(Protocol):
    def bound(self, problem: Problem, deadline: Deadline) -> Bounds:
        """Return bounds that hold for all the problem's parameters, rounding included."""
