"""How one time-out is shared among the members of a union, on a clock that the test moves."""

import numpy as np
import pytest

from starreach.base import clock
from starreach.engines.query import Outcome
from starreach.studies.unions import decide_union


@pytest.fixture
def decide(monkeypatch):
    """Decides members that each need the given seconds. Gives the outcome and the turns taken."""
    now = [0.0]
    monkeypatch.setattr(clock, "now", lambda: now[0])

    def union(needs, timeout):
        turns = []

        def member(i, seconds):
            turns.append((i, seconds))
            now[0] += min(needs[i], seconds)
            return Outcome(1.0 + i) if needs[i] <= seconds else Outcome(-1.0, timed_out=True)

        return decide_union(lambda: range(len(needs)), len(needs), member, timeout), turns

    return union


def test_time_that_easy_members_leave_goes_to_a_hard_one(decide):
    outcome, turns = decide([4, 0, 0, 0], 8)
    assert (outcome.verdict, outcome.margin_lower, outcome.timed_out) == ("verified", 1, False)
    assert (turns[0], turns[-1]) == ((0, 2), (0, 6))


def test_no_member_gets_a_second_turn_that_is_no_longer_than_its_first(decide):
    outcome, turns = decide([9, 1], 8)
    assert (outcome.verdict, outcome.margin_lower, outcome.timed_out) == ("unknown", -1, True)
    assert turns == [(0, 4), (1, 4)]


def test_a_member_that_was_never_reached_leaves_no_bound(decide):
    outcome, turns = decide([0.5] * 20, 8)
    assert (outcome.margin_lower, outcome.timed_out, len(turns)) == (-np.inf, True, 16)


def test_each_clause_is_proved_on_all_members_and_refuted_on_any():
    x = np.zeros(1)
    members = [
        Outcome(-1, "", x, clause_lower=np.array([-1, 3, 2]), clause_refuted=np.arange(3) == 0),
        Outcome(-2, clause_lower=np.array([4, -2, 5]), clause_refuted=np.zeros(3, bool)),
    ]
    outcome = decide_union(lambda: members, 2, lambda member, _: member, 10, each_clause=True)
    assert (outcome.verdict, outcome.margin_lower) == ("falsified", -2)
    assert outcome.clause_lower.tolist() == [-1, -2, 2]
    assert outcome.clause_refuted.tolist() == [True, False, False]
