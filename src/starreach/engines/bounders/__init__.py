"""The ways to bound a program over one set of inputs, without splitting it.

Each folder here is a `Bounder`, and keeps its state to itself.
"""

from typing import NamedTuple, Protocol

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.engines.problem import Problem


class Bounds(NamedTuple):
    """A lower bound on each clause, which is −inf where none was found and never NaN."""

    lower: Floats
    #: For each parameter, −1, 0 or 1: the corner where the lowest bound is met, if that is known.
    corner: Array | None = None


class Bounder(Protocol):
    def bound(self, problem: Problem, deadline: Deadline) -> Bounds:
        """Bounds that hold for all the problem's parameters, rounding included."""
