"""Runs of the deployed model at points of one sample's sets, judged against the goal.

Every counterexample, random draw and case of a finite set goes through a `Replayer`. A batch may
round differently from a single run, so a point fails only if it also fails when it is run alone.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from starreach.base.arrays import Array, Bools, Floats
from starreach.claims.cases import Case
from starreach.model.base import Model
from starreach.model.trace_cache import unchanging
from starreach.properties.decisions import Decision
from starreach.properties.goals import Goal


@dataclass(frozen=True, eq=False)
class Replayer:
    """The deployed model and the goal, for one sample. Points have the model's shape and type.

    Attributes:
        model: The model, fed with the sample's further inputs.
        goal: What must hold of its output.
        case: The sample, with what the goal holds it to.
        run: The model is taken not to change while this object is in use.
    """

    model: Model
    goal: Goal
    case: Case
    run: object

    def output(self, x: Array) -> Floats:
        """Return the watched values of the output at one point."""
        with unchanging(self.run):
            y = self.model.replay(x, logits=False)
        return np.asarray(y, np.float64).ravel()[self.case.watched]

    def is_wrong(self, y: Floats) -> bool:
        """Tell whether these watched values break the goal. NaN is no answer, right or wrong."""
        return not np.isnan(y).any() and self.goal.broken(self.case.expected, y)

    def violates(self, x: Array) -> bool:
        return self.is_wrong(self.output(x))

    def wrong_steps(self, x: Array) -> Bools:
        """Tell at which steps the output breaks a goal that is about classes."""
        y = self.output(x)
        return cast(Decision, self.goal).wrong_steps(self.case.expected, y) & ~np.isnan(y).any()

    def failing(self, points: Array) -> Bools:
        """Run points in a batch, and tell at which the goal fails.

        Args:
            points: [points, *the model's input shape].
        """
        with unchanging(self.run):
            run = self.model.run_batch(points)
        if run.narrowed:
            return np.array([self.violates(x) for x in points])
        ys = np.asarray(run.output, np.float64).reshape(len(points), -1)[:, self.case.watched]
        pairs = zip(points, ys, strict=True)
        return np.array([self.is_wrong(y) and self.violates(x) for x, y in pairs])
