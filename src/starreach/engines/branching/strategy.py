"""What the driver needs of a way to split."""

from typing import Any, NamedTuple, Protocol

from starreach.base.arrays import Floats
from starreach.base.clock import Deadline
from starreach.sets.box import Box


class Branch(NamedTuple):
    """A part of the set. Only its tree can read `content`, which says what part."""

    #: A lower bound on each clause. The driver raises it in place by what other trees prove.
    lower: Floats
    content: Any
    #: The share of its pass that was skipped, as its ranges had grown past use.
    lost: float = 0.0
    #: The lowest goes first. None puts the weakest bound first.
    rank: float | None = None


class Progress(NamedTuple):
    """What became of some branches. Every point of them is in `open` or is bounded by `closed`."""

    open: list[Branch]
    #: A lower bound on each clause, or on all, over the parts that are no longer open.
    closed: Floats | float
    #: How many branches.
    bounded: int
    #: Parameters at which the property may fail.
    suspects: list[Floats]


class Tree(Protocol):
    """One way to split. `explore` may run in several workers at once."""

    #: Whether it holds the interpreter's lock, so that its workers must be processes.
    needs_processes: bool
    #: Its share of the time, against the other trees', until their gains have been measured.
    prior: float
    branch_bytes: int

    def roots(self, lower: Floats, deadline: Deadline) -> Progress:
        """The whole set, for which these bounds on the clauses are known."""

    def explore(self, stack: list[Branch], seconds: float, deadline: Deadline) -> Progress:
        """Go depth first from the stack's last branch, for about `seconds` but for one at least."""

    def weak_spot(self, branch: Branch) -> tuple[Floats, Box] | None:
        """Where an attack on a branch should start, and a box around the branch."""
