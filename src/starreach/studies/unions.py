"""One answer for a set that is a union of members, such as every shift of a sample."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from starreach.base.clock import Deadline
from starreach.engines.query import Outcome
from starreach.perturbations.signal import Signal

#: The share of the time for replaying each member's centre, which is far cheaper than a proof.
REPLAY_SHARE = 0.5
#: A member's first turn gets at least this share of the time, as many need next to none.
LEAST_SHARE = 1 / 16


def decide_union(
    members: Callable[[], Iterator[Signal]],
    count: int,
    replay: Callable[[Signal], Outcome | None],
    decide: Callable[[Signal, float], Outcome],
    timeout: float,
) -> tuple[Outcome, Signal | None]:
    """The outcome, with the member that holds any counterexample.

    `decide` takes the seconds that it may use. Members are made anew for each round, as together
    they may not fit in memory. `count` only shares out the time.
    """
    deadline = Deadline(timeout)
    replays = deadline.share(REPLAY_SHARE)
    for member in members():
        if (outcome := replay(member)) is not None:
            return outcome, member
        if replays.passed:
            break
    outcomes: dict[int, Outcome] = {}
    while count:
        for i, member in enumerate(members()):
            if (before := outcomes.get(i)) is not None and not _hurried(before):
                continue
            if not (left := deadline.left):
                bound = -math.inf if before is None else _weakest(outcomes).margin_lower
                return Outcome(bound, "", timed_out=True), None
            outcome = decide(member, min(left, max(left / max(count, 1), timeout * LEAST_SHARE)))
            if outcome.counterexample is not None:
                return replace(outcome, margin_lower=-math.inf), member
            outcomes[i], count = outcome, count - 1
        count = sum(map(_hurried, outcomes.values()))
        timeout *= 2  # A member that ran out of time gets more in the next round.
    return _weakest(outcomes), None


def _hurried(outcome: Outcome) -> bool:
    return outcome.timed_out and outcome.verdict == "unknown"


def _weakest(outcomes: dict[int, Outcome]) -> Outcome:
    # A NaN comes first, so that it cannot hide behind a proof.
    return min(outcomes.values(), key=lambda o: (not math.isnan(o.margin_lower), o.margin_lower))
