"""Runs of the deployed model at points of one sample's sets, judged against the goal.

Every counterexample, random draw and case of a finite set goes through a `Replayer`. A batch may
round differently from a single run, so a point fails only if it also fails when it is run alone.
A point fails if it does under any of the runtime's kernel sets that the claim covers.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from starreach.base.arrays import Array, Bools, Floats
from starreach.claims.cases import Case
from starreach.model.base import Model, RunResult
from starreach.model.runtimes import under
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
        kernel_sets: The kernel sets to run, or just None for a model that has no file.
    """

    model: Model
    goal: Goal
    case: Case
    run: object
    kernel_sets: tuple[str | None, ...]

    def output(self, x: Array, kernels: str | None = None) -> Floats:
        """Return the selected values of the output at one point, by default under the first set."""
        with unchanging(self.run), under(kernels):
            y = self.model.replay(x, logits=False)
        return np.asarray(y, np.float64).ravel()[self.case.selected]

    def is_wrong(self, y: Floats) -> bool:
        """Tell whether these selected values break the goal. NaN is no answer, right or wrong."""
        return not np.isnan(y).any() and self.goal.broken(self.case.expected, y)

    def violates(self, x: Array) -> bool:
        return any(self.is_wrong(self.output(x, kernels)) for kernels in self.kernel_sets)

    def wrong_outputs(self, x: Array) -> dict[str | None, Floats]:
        """Return the selected values under each kernel set that breaks the goal at x."""
        outputs = {kernels: self.output(x, kernels) for kernels in self.kernel_sets}
        return {kernels: y for kernels, y in outputs.items() if self.is_wrong(y)}

    def wrong_steps(self, x: Array) -> Bools:
        """Tell at which steps the output breaks a goal that is about classes."""
        goal, ys = cast(Decision, self.goal), (self.output(x, name) for name in self.kernel_sets)
        wrong = [goal.wrong_steps(self.case.expected, y) & ~np.isnan(y).any() for y in ys]
        return np.asarray(np.any(wrong, axis=0))

    def failing(self, points: Array) -> Bools:
        """Run points in a batch, and tell at which the goal fails.

        Args:
            points: [points, *the model's input shape].
        """
        failed = np.zeros(len(points), np.bool_)
        for run in self.batches(points):
            ys = np.asarray(run.output, np.float64).reshape(len(points), -1)[:, self.case.selected]
            failed |= [*map(self.is_wrong, ys)]
        failed[failed] = [*map(self.violates, points[failed])]
        return failed

    def batches(self, points: Array) -> list[RunResult]:
        """Run points [points, *the model's input shape] in one batch for each kernel set."""
        model, runs = self.model, []
        for kernels in self.kernel_sets:
            with unchanging(self.run), under(kernels):
                run = model.run_batch(points)
                if run.narrowed:  # `replay` then gives the model's own precision.
                    pairs = ((model.replay(x, logits=False), model.replay(x)) for x in points)
                    run = RunResult.stacked([RunResult(*pair) for pair in pairs])
            runs.append(run)
        return runs
