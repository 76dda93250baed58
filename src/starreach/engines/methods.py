"""The table of methods. Each method is a list of stages, cheapest first, which `decide` runs.

A stage bounds the problem with an abstract domain, attacks it, or runs branch and bound. It adds
what it learns to the query's `Findings`.
"""

from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.clock import Deadline
from starreach.engines.attack import Attack
from starreach.engines.domains import AbstractDomain, zonotope
from starreach.engines.domains.deep_networks import is_deep_and_wide
from starreach.engines.domains.zonotope.ellipsoidal_reduction import pays
from starreach.engines.findings import SAMPLING, Findings
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.packing import pack

if TYPE_CHECKING:
    from starreach.engines.branching.driver import BranchAndBound
    from starreach.engines.domains.deeppoly.analysis import DeepPoly


def load(name: str) -> Any:
    """Import a module of the engines on first use, since solvers and kernels are slow to load."""
    with clock.paused():
        return import_module(f"starreach.engines.{name}")


class SharedWork:
    """What one query's stages hand on to each other, besides their findings."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        #: A later stage resumes this search.
        self.search: BranchAndBound | None = None
        #: The slopes are optimised from this analysis.
        self.deeppoly: DeepPoly | None = None

    @cached_property
    def attack(self) -> Attack:
        return Attack(self.findings)

    @cached_property
    def skips_zonotope(self) -> bool:
        """Whether the zonotope's generators would not fit, so that DeepPoly must take its place."""
        problem = self.findings.problem
        return problem.settings.uses_star and is_deep_and_wide(problem.program)

    @cached_property
    def starts_with_mesh(self) -> bool:
        """Whether a zonotope or an attack would cost about as much as a whole proof on a mesh."""
        problem = self.findings.problem
        return _is_smooth(self) and problem.suits_mesh_alone and pays(pack(problem.program))


class Stage(NamedTuple):
    """One step of a method.

    Attributes:
        name: What a row calls the stage. The empty name stands for the method's.
        run: The step itself, which must end by its deadline.
        share: The most that it may take of the time that is left.
        suits: Whether it is to run on this query.
        refines: Whether it runs even after a proof, for the sake of a better margin.
    """

    name: str
    run: Callable[[SharedWork, Deadline], None]
    share: float = 1.0
    suits: Callable[[SharedWork], bool] = lambda _: True
    refines: bool = False


class Method(NamedTuple):
    """What `method=` chooses.

    Attributes:
        stages: The steps that answer a query.
        enclosure: A note for the row, if the method cannot represent noise in a norm ball.
    """

    stages: tuple[Stage, ...]
    enclosure: str = ""


def _zonotope(work: SharedWork, deadline: Deadline) -> None:
    """Bound without the input constraints first, as only that bound counts when it is below 0."""
    findings = work.findings
    if work.skips_zonotope:
        _deeppoly(work, deadline)
        return
    findings.add(zonotope.bound(findings.unguarded, deadline), guarded=False)
    if findings.problem is not findings.unguarded and not findings.settled:
        findings.add(zonotope.bound(findings.problem, deadline))


def _bound(name: str, work: SharedWork, deadline: Deadline) -> Any:
    """Bound by the abstract domain of this name, and return its analysis."""
    domain: AbstractDomain = load(f"domains.{name}")
    bounds = domain.bound(work.findings.problem, deadline)
    work.findings.add(bounds)
    return bounds.analysis


def _deeppoly(work: SharedWork, deadline: Deadline) -> None:
    work.deeppoly = _bound("deeppoly", work, deadline)


def _optimised_slopes(work: SharedWork, deadline: Deadline) -> None:
    """Optimise DeepPoly's slopes and split ReLUs for one clause after another, until one fails.

    The weakest clause goes first, since the rest are of no use without it. If each clause gets its
    own verdict, the strongest does.
    """
    findings, analysis, work.deeppoly = work.findings, work.deeppoly, None
    assert analysis is not None
    search = load("branching.driver").BranchAndBound
    strategy = load("branching.relu_splitting_deeppoly").DeepPolyReluSplitting
    clauses = np.flatnonzero(findings.open)
    for clause in clauses[np.argsort(findings.lower[clauses])[:: -1 if findings.per_clause else 1]]:
        atoms = np.flatnonzero(analysis.prop.clause == clause)
        best = int(atoms[analysis.atom_bounds[atoms].argmax()])
        search(findings, [strategy(analysis, best)], work.attack).run(deadline)
        if findings.open[clause] or deadline.passed:
            break


def _attack(work: SharedWork, deadline: Deadline, steps: int, batches: int = 1) -> None:
    for _ in range(batches):
        work.attack.round(steps, deadline)
        if work.findings.settled or deadline.passed:
            break


def _sample(work: SharedWork, deadline: Deadline) -> None:
    enough = HEURISTICS.samples_per_parameter * max(len(work.findings.problem.free), 1)
    work.findings.sample(deadline, min(enough, HEURISTICS.first_samples))


def _first_attack(work: SharedWork, deadline: Deadline) -> None:
    _attack(work, deadline, HEURISTICS.first_attack_steps)


def _long_attack(work: SharedWork, deadline: Deadline) -> None:
    batches, steps = HEURISTICS.long_attack
    _attack(work, deadline, steps, batches)


def _branch(work: SharedWork, deadline: Deadline) -> None:
    if work.search is None:
        work.search = load("branching.selection").search_for(work.findings, work.attack, deadline)
    work.search.run(deadline)


def _differences(work: SharedWork, deadline: Deadline) -> None:
    load("differences").bound_differences(work.findings, work.attack, deadline)


def _compares_runs(work: SharedWork) -> bool:
    return not work.skips_zonotope and load("differences").compares_runs(work.findings.problem)


def _is_smooth(work: SharedWork) -> bool:
    return not work.findings.problem.is_piecewise_linear


def _starts_with_zonotope(work: SharedWork) -> bool:
    return not (work.starts_with_mesh or work.skips_zonotope)


def _starts_with_deeppoly(work: SharedWork) -> bool:
    return not work.starts_with_mesh and work.skips_zonotope


def _is_near_few(work: SharedWork) -> bool:
    return len(work.findings.problem.free) <= 2 * HEURISTICS.few_parameters


def _branches_early(work: SharedWork) -> bool:
    """Whether branching may well end before DeepPoly and the long attack would."""
    return _is_smooth(work) and _is_near_few(work)


def _has_many_parameters(work: SharedWork) -> bool:
    return _is_smooth(work) and not work.findings.problem.has_few_parameters


def _suits_deeppoly(work: SharedWork) -> bool:
    return _has_many_parameters(work) and not work.skips_zonotope


def _is_large_relu_network(work: SharedWork) -> bool:
    """On a smaller one, compiled ReLU splitting does what DeepPoly and its slopes would, faster."""
    problem = work.findings.problem
    if _is_smooth(work) or work.skips_zonotope or _is_near_few(work):
        return False
    rows = len(problem.free) + pack(problem.program).elementwise_count
    return bool(rows > HEURISTICS.relu_max_neurons)


def _needs_deeppoly(work: SharedWork) -> bool:
    """Whether DeepPoly has not run yet, and the zonotope has not made it needless."""
    findings = work.findings
    return not (work.skips_zonotope or (findings.settled and findings.problem.settings.uses_star))


_FIRST = Stage("", _zonotope)
_LP = Stage("", partial(_bound, "star_lp"), refines=True)
_BOXED = "the linear programs bound the box around the ball of noise, and only the star holds it"
#: The attack alone gives the upper end of a radius.
ATTACK_ALONE = (Stage("attack", partial(_attack, steps=HEURISTICS.branch_attack_steps)),)

METHODS = {
    "interval": Method((_FIRST,), enclosure="intervals bound the box around the ball of noise"),
    "star": Method((_FIRST,)),
    "deeppoly": Method(
        (_FIRST, Stage("", _deeppoly, suits=_needs_deeppoly, refines=True)),
    ),
    "star-lp": Method((_FIRST, _LP), _BOXED),
    "exact-star": Method((_FIRST, _LP, Stage("", _branch)), _BOXED),
    # The zonotope goes first wherever it costs no more than the attack, as it always gives a bound.
    "auto": Method(
        (
            Stage("star", _zonotope, suits=_starts_with_zonotope),
            Stage(SAMPLING, _sample, 0.1, lambda work: work.findings.sampler is not None),
            Stage("attack", _first_attack, suits=lambda work: not work.starts_with_mesh),
            Stage("differences", _differences, 0.9, _compares_runs),
            Stage("deeppoly", _deeppoly, suits=_starts_with_deeppoly),
            Stage("branch-and-bound", _branch, 0.1, _branches_early),
            Stage("deeppoly", _deeppoly, 0.25, _suits_deeppoly),
            Stage("deeppoly", _deeppoly, 0.5, _is_large_relu_network),
            Stage("slopes", _optimised_slopes, 0.25, lambda work: work.deeppoly is not None),
            Stage("attack", _long_attack, 0.1, _has_many_parameters),
            Stage("branch-and-bound", _branch, suits=_is_smooth),
            Stage("exact-star", _branch, suits=lambda work: not _is_smooth(work)),
        ),
    ),
}
