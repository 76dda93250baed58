"""The table of methods: each is a list of stages, cheapest first."""

from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.domains import AbstractDomain, Bounds, zonotope
from starreach.engines.findings import Findings
from starreach.ir.depths import is_deep_and_wide
from starreach.ir.packing import pack

if TYPE_CHECKING:
    from starreach.engines.branching.driver import Search

#: Up to this many free parameters, a search is often over before DeepPoly and a long attack would
#: be, and gets a turn first. With half as many, a few more halvings gain more than those do.
FEW_PARAMETERS = 16


def load(name: str) -> Any:
    """A part of the engines, imported when first used: solvers and kernels are slow to load."""
    with clock.paused():
        return import_module(f"starreach.engines.{name}")


class Work:
    """What the stages of one query share."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.search: Search | None = None
        self.improve: Callable[[Ints, Deadline], Floats] | None = None

    @cached_property
    def attack(self) -> Attack:
        return Attack(self.findings)

    @cached_property
    def is_smooth(self) -> bool:
        """Whether the program or the set has a curve, so that no exact search can end."""
        problem = self.findings.problem
        return problem.has_large_ball or not problem.program.is_piecewise_linear()

    @cached_property
    def goes_backward(self) -> bool:
        """Whether the star's generators would not fit, so that DeepPoly must take its place."""
        problem = self.findings.problem
        return problem.settings.uses_star and is_deep_and_wide(problem.program)


class Stage(NamedTuple):
    #: What a row calls it. The empty name stands for the method's.
    name: str
    run: Callable[[Work, Deadline], None]
    #: The most that it may take of the time left.
    share: float = 1.0
    suits: Callable[[Work], bool] = lambda _: True
    #: Whether it runs even after a proof, for the sake of a better margin.
    refines: bool = False


class Method(NamedTuple):
    stages: tuple[Stage, ...]
    #: The module whose `refine` improves on the star's reachable set, if any.
    refiner: str | None = None
    #: What it does with noise in a ball, if it cannot hold that.
    enclosure: str = ""


def _star(work: Work, deadline: Deadline) -> None:
    findings = work.findings
    if work.goes_backward:
        _deeppoly(work, deadline)
        return
    findings.add(zonotope.bound(findings.unguarded, deadline), guarded=False)
    if findings.problem is not findings.unguarded and not findings.settled:
        findings.add(zonotope.bound(findings.problem, deadline))


def _bound(name: str, work: Work, deadline: Deadline) -> None:
    bounder: AbstractDomain = load(f"domains.{name}")
    bounds = bounder.bound(work.findings.problem, deadline)
    work.findings.add(bounds)
    work.improve = bounds.improve


_deeppoly = partial(_bound, "deeppoly")


def _improve(work: Work, deadline: Deadline) -> None:
    """The weakest clause goes first, as the rest are of no use without it, unless each counts."""
    findings, improve, work.improve = work.findings, work.improve, None
    if improve is not None:
        clauses = np.flatnonzero(findings.open)
        clauses = clauses[np.argsort(findings.lower[clauses])[:: -1 if findings.each else 1]]
        findings.add(Bounds(improve(clauses, deadline)))


def _attack(rounds: int, steps: int, work: Work, deadline: Deadline) -> None:
    for _ in range(rounds):
        work.attack.round(steps, deadline)
        if work.findings.settled or deadline.passed:
            break


def _search(work: Work, deadline: Deadline) -> None:
    work.search = work.search or load("branching.strategies").search_for(
        work.findings, work.attack, deadline
    )
    work.search.run(deadline)


def _is_smooth(work: Work) -> bool:
    return work.is_smooth


def _has_few_parameters(work: Work) -> bool:
    return work.is_smooth and len(work.findings.problem.free) <= FEW_PARAMETERS


def _has_many_parameters(work: Work) -> bool:
    return work.is_smooth and len(work.findings.problem.free) > FEW_PARAMETERS // 2


def _suits_deeppoly(work: Work) -> bool:
    return _has_many_parameters(work) and not work.goes_backward


def _is_large_relu(work: Work) -> bool:
    """A smaller one has a compiled search that does what DeepPoly and the slopes would, faster."""
    problem = work.findings.problem
    if work.is_smooth or work.goes_backward or len(problem.free) <= FEW_PARAMETERS:
        return False
    rows = len(problem.free) + pack(problem.program).elementwise_count
    return bool(rows > load("domains.relu.network").MAX_ROWS)


def _wants_backward(work: Work) -> bool:
    findings = work.findings
    return not (work.goes_backward or (findings.settled and findings.problem.settings.uses_star))


_FIRST = Stage("", _star)
_LP = Stage("", partial(_bound, "star_lp"), refines=True)
_BOXED = "the linear programs bound the box around the ball of noise, and only the star holds it"
#: The attack alone, for the upper end of a radius.
ATTACK_ALONE = (Stage("attack", partial(_attack, 1, 15)),)

METHODS = {
    "interval": Method((_FIRST,), enclosure="intervals bound the box around the ball of noise"),
    "star": Method((_FIRST,)),
    "deeppoly": Method(
        (_FIRST, Stage("", _deeppoly, suits=_wants_backward, refines=True)),
        "domains.deeppoly",
    ),
    "star-lp": Method((_FIRST, _LP), "domains.star_lp", _BOXED),
    "exact-star": Method((_FIRST, _LP, Stage("", _search)), "branching.unions", _BOXED),
    # The star goes first where it costs no more than the attack, as it gives every query a bound.
    "auto": Method(
        (
            Stage("star", _star, suits=lambda work: not work.goes_backward),
            Stage("attack", partial(_attack, 1, 10)),
            Stage("deeppoly", _deeppoly, suits=lambda work: work.goes_backward),
            Stage("branch-and-bound", _search, 0.1, _has_few_parameters),
            Stage("deeppoly", _deeppoly, 0.25, _suits_deeppoly),
            Stage("deeppoly", _deeppoly, 0.5, _is_large_relu),
            Stage("slopes", _improve, 0.25, lambda work: work.improve is not None),
            Stage("attack", partial(_attack, 6, 40), 0.1, _has_many_parameters),
            Stage("branch-and-bound", _search, suits=_is_smooth),
            Stage("exact-star", _search, suits=lambda work: not work.is_smooth),
        ),
        "domains.deeppoly",
    ),
}
