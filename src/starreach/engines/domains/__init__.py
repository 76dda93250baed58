"""The ways to bound a program over one set of inputs, without splitting it.

Each `AbstractDomain` keeps its state to itself. `relu` is compiled into the search that uses it.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.clock import Deadline
from starreach.engines.problem import Problem


class Bounds(NamedTuple):
    """A lower bound on each clause, which is −inf where none was found and never NaN."""

    lower: Floats
    #: For each parameter, −1, 0 or 1: the corner where the lowest bound is met, if that is known.
    corner: Array | None = None
    #: A way to go on from the bounder's state: better bounds for these clauses, in this order.
    improve: Callable[[Ints, Deadline], Floats] | None = None


class AbstractDomain(Protocol):
    def bound(self, problem: Problem, deadline: Deadline) -> Bounds:
        """Bounds that hold for all the problem's parameters, rounding included."""
