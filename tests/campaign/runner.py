"""Runs cases and counts what was checked. docs/soundness.md describes the campaign."""

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tests.campaign.cases import Case, Shaken
from tests.campaign.checks import BOX_CHECKS, SET_CHECKS, STAR_CHECKS
from tests.campaign.oracle import Escape
from tests.campaign.twins import TWIN_CHECKS
from tests.networks import heuristics

CHECKS = BOX_CHECKS | STAR_CHECKS | SET_CHECKS | TWIN_CHECKS


@dataclass
class Tally:
    """`bounded` counts the runs of a check that had a finite bound to test."""

    runs: Counter = field(default_factory=Counter)
    bounded: Counter = field(default_factory=Counter)
    cases: int = 0
    points: int = 0
    seconds: float = 0.0
    escapes: list = field(default_factory=list)
    crashes: list = field(default_factory=list)

    @property
    def findings(self):
        return self.escapes + self.crashes

    def __add__(self, other):
        return Tally(*(mine + vars(other)[name] for name, mine in vars(self).items()))


def as_if_large(draw):
    """Small networks get what only large ones would: float32 generators, and order reduction."""
    values = {"float32_min_work": 0} if draw.chance(0.4) else {}
    values["ellipsoid_min_work"] = np.inf
    if draw.chance(0.3):
        period, share = draw.count(1, 12), draw.pick([1e-3, 0.1, 0.6])
        values |= {"reduction_period": period, "reduction_share": share}
        values |= {"ellipsoid_min_work": 0, "ellipsoid_first": period}
    return heuristics(**values)


def _chosen(case, effort):
    """The checks for a case. A star that is no box gets only `reach`, but one method at least."""
    shares = {name: share for name, (_, share) in (BOX_CHECKS | STAR_CHECKS | TWIN_CHECKS).items()}
    if isinstance(case.inputs, Shaken):
        shares = {name: share for name, (_, share) in SET_CHECKS.items()}
    elif case.inputs.box is None:
        total = sum(shares[name] for name in STAR_CHECKS)
        turn = case.rng.choice(list(STAR_CHECKS), p=[shares[name] / total for name in STAR_CHECKS])
        shares = {name: 1.0 if name == turn else shares[name] for name in STAR_CHECKS}
    return [name for name, share in shares.items() if case.rng.random() < share * effort]


def run(seed, indices, *, effort=1.0, only=None):
    """Check these cases. `effort` multiplies each check's share; `only` names the ones to keep."""
    tally, began = Tally(cases=len(indices)), time.process_time()
    for index in indices:
        with np.errstate(all="ignore"):
            case = Case(seed, index)
            tally.points += len(case.oracle.points)
            for name in _chosen(case, effort):
                if only is None or name in only:
                    _check(tally, case, name, [seed, index, 2 + list(CHECKS).index(name)])
    tally.seconds = time.process_time() - began
    return tally


def _check(tally, case, name, entropy):
    # Each check has a stream of its own, so that it can be repeated alone.
    case.rng.bit_generator.state = np.random.PCG64(entropy).state
    where = f"seed {entropy[0]}, case {entropy[1]} ({case}), {name}"
    try:
        with as_if_large(case.draw):
            bounded = CHECKS[name][0](case)
        tally.runs[name] += bounded is not None
        tally.bounded[name] += bool(bounded)
    except Escape as escape:
        tally.escapes.append(f"{where}: {escape}")
    except Exception as error:  # a crash is a finding too, and must not end a long campaign
        tally.crashes.append(f"{where}: {error!r}")
