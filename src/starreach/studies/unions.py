"""Shares one time-out among the members of a union, and joins their outcomes into one.

A perturbation's set may be a union, such as every shift of a sample, and so may the unsafe region
of a VNN-LIB file. The union is proved if every member is, and refuted if any is.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeVar

import numpy as np

from starreach.base.clock import Deadline
from starreach.base.rounding import gamma
from starreach.engines.query import Outcome

Member = TypeVar("Member")

#: The share of the time for replaying each member once, which is far cheaper than a proof.
REPLAY_SHARE = 0.5
#: A member's first turn gets at least this share of the time, since many need next to none.
LEAST_SHARE = 1 / 16
#: Members that were never reached are counted for at most this share of the time.
COUNT_SHARE = 0.02


def decide_union(
    members: Callable[[], Iterable[Member]],
    count: int,
    decide: Callable[[Member, float], Outcome],
    timeout: float,
    *,
    replay: Callable[[Member], Outcome | None] | None = None,
    each_clause: bool = False,
) -> Outcome:
    """Decide the members in turn, and give those that ran out of time a longer turn afterwards.

    Args:
        members: Makes the members, of which there is at least one. It is called for each round,
            since together they may not fit in memory.
        count: About how many members there are. It only serves to share out the time.
        decide: Decides one member within the given number of seconds.
        timeout: The seconds for all members together.
        replay: Tries one point of a member, and gives an outcome if that is a counterexample. All
            members are replayed before any is decided.
        each_clause: Whether every clause is to get an answer of its own, so that a counterexample
            does not end the work.

    Returns:
        The outcome of the first member with a counterexample, or else of the weakest one, with
        bounds that hold for the whole union. In the proved share, all members weigh the same.
    """
    deadline = Deadline(timeout)
    replays = deadline.share(REPLAY_SHARE)
    if replay is not None:
        for member in members():
            if (outcome := replay(member)) is not None:
                return outcome
            if replays.passed:
                break
    outcomes: list[Outcome] = []
    #: The members that ran out of time, with the seconds that each had.
    waiting: dict[int, float] = {}
    least, count = timeout * LEAST_SHARE, max(count, 1)
    while count:
        for i, member in enumerate(later := iter(members())):
            is_new, left = i == len(outcomes), deadline.left
            if is_new and i and not left:
                total = i + 1 + _count(later, Deadline(COUNT_SHARE * timeout))
                return joined([Outcome(timed_out=True), *outcomes], each_clause, total)
            if not (is_new or i in waiting):
                continue
            seconds, count = min(left, max(left / max(count, 1), least)), count - 1
            if not is_new and seconds <= waiting.pop(i):
                continue
            outcome = replace(decide(member, max(seconds, 1e-3)), weakest=None)
            if outcome.counterexample is not None and not each_clause:
                return replace(outcome, margin_lower=-np.inf, clause_lower=None)
            outcomes[i : i + 1] = [outcome if is_new else _after(outcome, outcomes[i])]
            if outcome.timed_out and outcome.verdict == "unknown":
                waiting[i] = seconds
        least, count = 2 * least, len(waiting)
    return joined(outcomes, each_clause, len(outcomes))


def _count(members: Iterator[object], deadline: Deadline) -> float:
    """Count the members that are left, or return infinity if that takes too long."""
    count = 0
    for _ in members:
        if deadline.passed:
            return math.inf
        count += 1
    return count


def _after(outcome: Outcome, earlier: Outcome) -> Outcome:
    """Keep the grade of a member's earlier turn if it was better. Both drew the same points."""
    share = max(outcome.proved_share, earlier.proved_share)
    return replace(outcome, proved_share=share, draws=max(outcome.draws, earlier.draws))


def joined(outcomes: Sequence[Outcome], each_clause: bool, total: float) -> Outcome:
    """Join the outcomes of some members of a union that has `total` in all."""
    shares = [1.0 if each.verdict == "verified" else each.proved_share for each in outcomes]
    weakest = min(outcomes, key=lambda outcome: (outcome.margin_lower, not outcome.note))
    found = next((o for o in outcomes if o.counterexample is not None), weakest)
    result = replace(
        found,
        margin_lower=weakest.margin_lower,
        timed_out=any(outcome.timed_out for outcome in outcomes),
        proved_share=math.fsum(shares) / total * (1 - gamma(4)),
        draws=sum(outcome.draws for outcome in outcomes),
        clause_lower=None,
        clause_refuted=None,
    )
    if not each_clause:
        return result
    lower = [o.clause_lower for o in outcomes if o.clause_lower is not None]
    refuted = [o.clause_refuted for o in outcomes if o.clause_refuted is not None]
    return replace(
        result,
        clause_lower=reduce(np.minimum, lower) if len(lower) == len(outcomes) else None,
        clause_refuted=reduce(np.logical_or, refuted) if refuted else None,
    )
