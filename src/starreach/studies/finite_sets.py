"""Decides the members of a union that are single points, by running the deployed model on each.

Every shift and every choice of dropped steps is such a member. The others get one run, at their
centre, which is the cheapest way to a counterexample. They are then left to the engines, as is a
point whose margin is too narrow to tell from the model's rounding.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from itertools import islice
from typing import NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.query import Outcome
from starreach.model.agreement import rounding_allowance
from starreach.perturbations.conversion import input_set
from starreach.perturbations.signal import Signal
from starreach.studies.evidence import Evidence, Judgement
from starreach.studies.unions import REPLAY_SHARE

#: The stages that a row names, for a member that is a point and for the centre of any other.
RUNS, REPLAY = "runs", "replay"
#: The inputs of one batch have at most about this many values.
BATCH_VALUES = 2**20


class Runs(NamedTuple):
    """What one run of each member has shown.

    Attributes:
        outcome: It has any counterexample, and its bounds are for the `decided` members alone.
        decided: The positions of the members that need no more.
        is_final: Whether no member is left, or the counterexample makes the rest needless.
    """

    outcome: Outcome
    decided: set[int]
    is_final: bool


class _Point(NamedTuple):
    position: int
    member: Signal
    x: Array
    theta: Floats
    is_whole: bool


def judge_points(evidence: Evidence, points: Array, *, has_graph: bool) -> Judgement:
    """Run inputs [points, *input shape] in a batch under every kernel set, and judge them.

    For a model with a graph, the margins are lowered by the rounding that its runtime is allowed,
    which covers the difference between a batch and a single run.
    """
    judgements = []
    for run in evidence.replayer.batches(points):
        doubtful, margins = evidence.judge(run.output, run.logits)
        if has_graph:
            values = run.logits if evidence.replayer.goal.logits else run.output
            errors = np.array([rounding_allowance(y, points.dtype) for y in values])
            margins = margins - evidence.rounding(errors)
        judgements.append(Judgement(doubtful, margins))
    return reduce(Judgement.worst, judgements)


def _candidate(
    position: int, member: Signal, arrange: Callable[[Array], Array], dtype: type[np.floating]
) -> _Point | None:
    """Return a member's only point or else its centre, if the model's type can hold it."""
    if (point := member.point) is not None:
        with np.errstate(over="ignore"):
            x = arrange(point).astype(dtype)
        return _Point(position, member, x, np.empty(0), True) if np.isfinite(x).all() else None
    inputs = input_set(member, arrange)
    if (theta := inputs.allowed(inputs.parameters.centre)) is None:
        return None
    centre = inputs.point(theta, inputs.offset.centre, dtype)
    return None if centre is None else _Point(position, member, centre, theta, False)


def run_members(
    evidence: Evidence,
    members: Iterable[Signal],
    arrange: Callable[[Array], Array],
    judge: Callable[[Array], Judgement],
    deadline: Deadline,
    *,
    proves: bool,
    leaves_narrow: bool,
) -> Runs:
    """Run one point of each member, in batches that grow.

    Args:
        evidence: Gets what is found.
        members: The members of a union.
        arrange: Moves an array of the sample's shape into the model's input shape.
        judge: Runs and judges inputs that are stacked on a first axis.
        deadline: The query's. Once a member is left to the engines, they keep a share of it.
        proves: Whether a run decides a member that is a point. If not, it can only refute.
        leaves_narrow: Whether a point whose margin is not above 0 is left to the engines.
    """
    case, decided, early = evidence.replayer.case, set[int](), deadline.share(REPLAY_SHARE)
    numbered, (size, most), seen = enumerate(members), HEURISTICS.sampling_batch, 0
    most = min(most, max(BATCH_VALUES // case.x.size, 1))
    while taken := list(islice(numbered, min(size, most))):
        if seen and (deadline if len(decided) == seen else early).passed:
            return Runs(evidence.outcome(RUNS, complete=True), decided, False)
        began, seen = clock.now(), seen + len(taken)
        batch = [c for pair in taken if (c := _candidate(*pair, arrange, case.x.dtype.type))]
        doubtful, margins = judge(np.array([c.x for c in batch])) if batch else ((), ())
        for (position, member, x, theta, is_whole), parts, margin in zip(
            batch, doubtful, margins, strict=True
        ):
            is_whole &= proves
            if (parts & ~evidence.refuted).any() or (is_whole and not (parts.any() or margin > 0)):
                evidence.replay(x, theta, member, RUNS if is_whole else REPLAY)
            if evidence.settled:
                return Runs(evidence.outcome(RUNS, complete=False), decided, True)
            is_clear = margin > 0 or not leaves_narrow or parts.any()
            if is_whole and is_clear and not (parts & ~evidence.refuted).any():
                decided.add(position)
                evidence.passed(np.array([margin] * (not parts.any())))
        if 4 * (clock.now() - began) < deadline.share(0.05).left:
            size *= 4
    return Runs(evidence.outcome(RUNS, complete=True), decided, len(decided) == seen)
