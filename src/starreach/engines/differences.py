"""The stage that bounds two runs by their difference, for a property that subtracts their outputs.

It restates the problem with `ir.differences`, and then bounds and branches as on any other. On a
sequence, trace partitioning takes turns with that search. The attack and the replays stay with the
problem as it was given.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY, up
from starreach.engines.attack import Attack
from starreach.engines.domains import Bounds, zonotope
from starreach.engines.domains.trace_partitioning import TracePartitioning
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.engines.findings import Findings
from starreach.engines.problem import Problem
from starreach.ir.differences import Limits, twins, with_differences
from starreach.ir.ops import Affine, Program
from starreach.properties.linear import Property
from starreach.sets.box import Box

if TYPE_CHECKING:
    from starreach.engines.branching.driver import BranchAndBound

#: The share of the time for branching on the differences, if an exact search is the alternative.
SHARE_BESIDE_EXACT = 0.3
#: The width of the branch on which the two bounds are compared, as a share of the whole.
PROBE = 0.25
#: The seconds of the first turn of trace partitioning, and how many times longer each next one is.
FIRST_TURN, TURN_GROWTH = 0.25, 6
#: A bound has blown up if it lacks over this share of what the runs side by side lack.
BLOWN_UP = 0.1
#: The search leads if it lacks under this many times as much, as it closes the last gap faster.
HANDICAP = 2


class _Subtractions(NamedTuple):
    """Pairs of entries w and −w of one atom, as positions in the property's `entries`."""

    first: Ints
    second: Ints


def _subtractions(problem: Problem) -> _Subtractions:
    """Find the entries that subtract the results at one place of two different operations."""
    program, (atoms, outputs, weights) = problem.program, problem.prop.entries
    slots = program.outputs.ravel()[outputs]
    owners = np.searchsorted(program.first, slots, "right") - 1
    places = slots - program.first[owners]
    order = np.lexsort((owners, np.abs(weights), places, atoms))
    a, b = order[:-1], order[1:]
    meets = (atoms[a] == atoms[b]) & (places[a] == places[b]) & (weights[a] == -weights[b])
    meets &= owners[a] != owners[b]
    meets[1:] &= ~meets[:-1].copy()  # No entry may be in two pairs.
    return _Subtractions(a[meets], b[meets])


def compares_runs(problem: Problem) -> bool:
    """Tell whether an atom subtracts two values that are computed alike, and not linearly."""
    if problem.program.outputs.size < 2 or not len((pairs := _subtractions(problem)).first):
        return False
    slots = problem.program.outputs.ravel()[problem.prop.entries[1]]
    paired = twins(problem.program, slots[pairs.first], slots[pairs.second])
    return any(not isinstance(problem.program.ops[i], Affine) for i in paired)


def _limits(problem: Problem) -> Limits:
    """Bound differences of outputs at the points where some clause fails.

    All that clause's atoms are at most 0 there, so an atom w·(t − s) + b gives t − s ≤ −b/w.
    """
    prop, (atoms, outputs, weights) = problem.prop, problem.prop.entries
    slots = problem.program.outputs.ravel()[outputs]
    found: dict[tuple[int, int], dict[int, float]] = {}
    for k in np.flatnonzero((atoms[:-1] == atoms[1:]) & (np.bincount(atoms)[atoms[1:]] == 2)):
        if weights[k] == -weights[k + 1]:
            s, t = (k + 1, k) if weights[k] > 0 else (k, k + 1)
            limit = float(up(-prop.bias[atoms[k]] / weights[t]))
            each, clause = found.setdefault((slots[s], slots[t]), {}), prop.clause[atoms[k]]
            each[clause] = min(each.get(clause, math.inf), limit)
    whole = {key: each for key, each in found.items() if len(each) == prop.clause_count}
    return {key: max(each.values()) for key, each in whole.items()}


def restated(problem: Problem, deadline: Deadline) -> tuple[Problem, bool] | None:
    """Put the subtractions in the atoms in terms of differences that the program computes.

    Returns:
        The new problem, and whether its margins are the old one's. If they are not, it still fails
        wherever the old one does. None means that the runs themselves have no finite bounds, or no
        twins.
    """
    program, prop, pairs = problem.program, problem.prop, _subtractions(problem)
    ranges = star_ranges(program, problem.box, problem.settings.arithmetic, deadline=deadline)
    if not np.isfinite(ranges.slack).all():
        return None
    atoms, outputs, weights = prop.entries
    slots = program.outputs.ravel()[outputs]
    # Other subtractions, such as those of input constraints, must keep their values.
    owners = np.searchsorted(program.first, slots[[pairs.first, pairs.second]], "right") - 1
    paired = twins(program, slots[pairs.first], slots[pairs.second])
    kept = np.array([paired.get(i) == j for i, j in owners.T.tolist()], np.bool_)
    if not kept.any():
        return None
    first, second = pairs.first[kept], pairs.second[kept]
    ends, which = np.unique(slots[[first, second]], axis=1, return_inverse=True)
    compared = set(ends.ravel().tolist())
    limits = {key: most for key, most in _limits(problem).items() if compared.isdisjoint(key)}
    new = with_differences(program, ends[0], ends[1], ranges.slack, limits)

    outputs, rest = outputs.copy(), np.delete(np.arange(len(atoms)), first)
    outputs[second] = program.outputs.size + which.ravel()
    entries = atoms[rest], outputs[rest], weights[rest]
    prop = Property.from_entries(*entries, new.outputs.size, prop.bias, prop.clause)
    return replace(problem, program=new, prop=prop, own_prop=None), not limits


class _RestatedFindings(Findings):
    """Findings on a restated problem, which pass their bounds and replays on to the query's."""

    def __init__(self, findings: Findings, problem: Problem, same_margins: bool) -> None:
        vars(self).update(vars(findings))
        self._given, self._same_margins = findings, same_margins
        self.problem = self.unguarded = problem
        self.sampler, self.branches = None, 0

    @property
    def settled(self) -> bool:
        return self._given.settled

    def concrete_program(self) -> Program:
        assert not self.problem.program.is_fused
        return self.problem.program

    def add(self, bounds: Bounds, *, guarded: bool = True) -> None:
        self.lower = np.maximum(self.lower, bounds.lower)
        if not self._same_margins:  # Only the sign carries over.
            bounds = Bounds(np.where(bounds.lower > 0, TINY, -np.inf))
        self._given.add(bounds)

    def replay(self, point: Floats) -> bool:
        is_new = self._given.replay(point)
        self.refuted = self._given.refuted
        return is_new


def _take_turns(own: Findings, search: "BranchAndBound", apart: float, deadline: Deadline) -> None:
    """Give the search and trace partitioning ever longer turns, unless the search takes the lead.

    The search can end a query with few inputs, and it finds counterexamples. Trace partitioning
    gives the better bound on a longer sequence, but starts afresh at each turn. While the bounds
    blow up, neither leads.

    Args:
        own: The findings on the restated problem.
        search: The search that adds to them.
        apart: The weakest bound from the two runs side by side.
        deadline: When to stop.
    """
    search.run(Deadline(min(FIRST_TURN, deadline.left / TURN_GROWTH)))
    if own.settled or not (partitioning := TracePartitioning(own.problem)).suits:
        return
    turn, earlier = FIRST_TURN, -math.inf
    while not (own.settled or deadline.passed):
        is_last = deadline.left < (1 + TURN_GROWTH / 2) * turn
        bounds = partitioning.bound(deadline if is_last else Deadline(turn))
        known, new = own.lower[own.open].min(), bounds.lower[own.open].min()
        # A turn that ran out of time shows nothing, and nor does a bound from an earlier turn.
        search_leads = new > -math.inf and known > max(HANDICAP * new, BLOWN_UP * apart, earlier)
        own.add(bounds)
        earlier = max(earlier, new)
        if is_last or (search_leads and deadline.left < TURN_GROWTH**2 * turn):
            return
        search.run(Deadline(turn * TURN_GROWTH if search_leads else turn / TURN_GROWTH))
        turn *= TURN_GROWTH


def bound_differences(findings: Findings, attack: Attack, deadline: Deadline) -> None:
    """Bound the restated problem, and branch on it if it is the tighter one."""
    problem = findings.problem
    if len(problem.mesh_axes):  # The mesh domain takes no fused operations.
        problem = replace(problem, program=findings.concrete_program())
    if (found := restated(problem, deadline)) is None:
        return
    if np.isneginf(findings.lower).all():
        findings.add(zonotope.bound(findings.problem, deadline))
    own = _RestatedFindings(findings, *found)
    before, bounds = findings.lower, zonotope.bound(own.problem, deadline)
    own.add(bounds)
    if own.settled:
        return
    if bounds.lower[own.open].min() <= (apart := before[own.open].min()):
        # Both may have blown up. What counts then is which is tighter on a branch.
        box = problem.box
        part = Box(*(box.centre * (1 - PROBE) + end * PROBE for end in (box.lower, box.upper)))
        new, old = (
            zonotope.bound(replace(each, box=part, ball=None), deadline).lower[own.open].min()
            for each in (own.problem, problem)
        )
        if problem.is_piecewise_linear or new <= old:
            return
    with clock.paused():
        from starreach.engines.branching.selection import search_for
    if findings.problem.is_piecewise_linear:
        deadline = deadline.share(SHARE_BESIDE_EXACT)
    search = search_for(own, attack, deadline)
    _take_turns(own, search, apart, deadline)
    search.run(deadline)
    findings.branches += own.branches
