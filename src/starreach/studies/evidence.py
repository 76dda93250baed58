"""What runs of the deployed model have shown about one query, where runs alone decide it.

The cases of a finite set and the code vectors of a quantised model are both judged here. A query
has one *part*, or one for each step if every step gets a verdict of its own.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from starreach.base.arrays import Array, Bools, Floats
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY
from starreach.engines.findings import SAMPLING
from starreach.engines.query import Outcome
from starreach.engines.sampling import Sampler
from starreach.perturbations.signal import Signal
from starreach.properties.decisions import Decision
from starreach.studies.replays import Replayer

#: This many corners and draws are run of a set that nothing decides, if there is time.
TEST_POINTS = 2000


class Judgement(NamedTuple):
    """How some runs stand against the goal.

    Attributes:
        doubtful: [runs, parts], whether the output is wrong there, or is not finite.
        margins: [runs], the margin of the goal's property.
    """

    doubtful: Bools
    margins: Floats

    def worst(self, other: "Judgement") -> "Judgement":
        """Join two judgements of the same points, such as those of two kernel sets."""
        return Judgement(self.doubtful | other.doubtful, np.minimum(self.margins, other.margins))


class Evidence:
    """Collects the runs of one query, and ends as its `Outcome`.

    Args:
        replayer: The deployed model and the goal.
        each_step: Whether each step of the output is a part.

    Attributes:
        refuted: For each part, whether a point of the set was seen to fail there.
        doubted: For each part, whether something stands in the way of its proof.
        least: The least margin of the runs that passed.
    """

    def __init__(self, replayer: Replayer, each_step: bool) -> None:
        self.replayer, self._each_step, case = replayer, each_step, replayer.case
        self._prop = replayer.goal.prop(case.expected, case.selected, case.outputs)
        self._counted = case.expected.counted if each_step else np.ones(1, np.bool_)
        self.refuted, self.doubted = np.zeros((2, len(self._counted)), np.bool_)
        self.least = np.inf
        self._found: Outcome | None = None

    @property
    def settled(self) -> bool:
        """Whether every part is refuted, so that no further run can change the outcome."""
        return bool(self.refuted[self._counted].all())

    def judge(self, outputs: Array, logits: Array | None = None) -> Judgement:
        """Judge whole outputs, stacked on a first axis. Any `logits` serve for the margins."""
        goal, case = self.replayer.goal, self.replayer.case
        ys = np.asarray(outputs, np.float64).reshape(len(outputs), -1)
        values = logits.reshape(ys.shape) if goal.logits and logits is not None else ys
        with np.errstate(invalid="ignore", over="ignore"):
            margins = self._prop.clause_margins((self._prop.weight @ values.T).T + self._prop.bias)
        selected = ys[:, case.selected]
        wrong = cast(Decision, goal).wrong_steps if self._each_step else goal.broken
        # A quantised model gives the same few outputs many times over.
        keys = [y.tobytes() for y in selected]
        known = {key: wrong(case.expected, np.frombuffer(key)) for key in set(keys)}
        doubtful = np.reshape([known[key] for key in keys], (len(ys), -1))
        undefined = ~np.isfinite(selected).all(axis=1, keepdims=True)
        return Judgement((doubtful | undefined) & self._counted, margins.min(axis=1))

    def rounding(self, error: Floats) -> Floats:
        """Bound how far a margin moves if every value is off by up to this error."""
        atoms, _, weights = self._prop.entries
        return error * float(np.bincount(atoms, np.abs(weights)).max(initial=0))

    def passed(self, margins: Floats) -> None:
        """Record the margins of runs at which the goal held."""
        self.least = min(self.least, float(np.fmin.reduce(margins, initial=np.inf)))

    def wrong_parts(self, x: Array) -> Bools:
        """Run one input alone, from end to end and under every kernel set."""
        if self._each_step:
            return self.replayer.wrong_steps(x)
        return np.array([self.replayer.violates(x)])

    def replay(self, x: Array, theta: Floats, member: Signal, stage: str) -> Bools:
        """Run a point of a member alone, keep it if it is a counterexample, and say where it is."""
        wrong = self.wrong_parts(x)
        if wrong.any() and self._found is None:
            self._found = Outcome(-np.inf, stage, x, parameters=theta, member=member)
        self.refuted |= wrong
        return wrong

    def sample(self, sampler: Sampler, member: Signal, deadline: Deadline, most: int) -> None:
        """Run up to `most` further corners and draws of a member, and replay those that fail."""
        for point in sampler.failures(deadline, most):
            self.replay(point.x, point.theta, member, SAMPLING)
            if self.settled:
                break

    def outcome(self, stage: str, *, complete: bool) -> Outcome:
        """Return what is known. `complete` says that every input of the set has been judged."""
        proved = ~(self.refuted | self.doubted) & complete
        # A run that meets the goal may have no margin, as at the very end of a tolerance.
        lower = np.where(proved, np.clip(self.least, TINY, np.finfo(float).max), -np.inf)
        outcome = self._found or Outcome(float(lower[self._counted].min()), stage)
        if not self._each_step:
            return outcome
        lower[~self._counted] = -np.inf
        return replace(outcome, clause_lower=lower, clause_refuted=self.refuted.copy())
