"""From the options, the data and the graph to a goal, and to what it holds each sample to."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError
from starreach.claims.labels import Labelling
from starreach.claims.options import Options
from starreach.claims.output_kind import USUAL_THRESHOLD, Meaning, meaning
from starreach.claims.output_selection import watched_scores, watched_values
from starreach.datasets import Dataset
from starreach.engines.settings import Settings
from starreach.ir.nodes import Graph
from starreach.model.base import Model, real_array
from starreach.properties.decisions import (
    NONE,
    SAME_CLASS,
    Accepted,
    Decision,
    Detector,
    Held,
    NeverTop,
    TopK,
)
from starreach.properties.goals import Goal, Holds, Within


@dataclass(frozen=True)
class Expectation:
    """What one sample's run without noise showed."""

    watched: Ints
    expected: Any
    #: The verdict at every ε, if that run settles it.
    verdict: str | None
    label: int | None = None
    predicted: int | None = None
    class_name: str = ""


def _verdict(goal: Goal, expected: Any, y: Floats) -> str | None:
    if not np.isfinite(y).all():
        return "error"
    return "misclassified" if goal.broken(expected, y) else None


class ValueSpecification:
    """A tolerance or a property, which is about the output's values as they are."""

    labels = None
    threshold = None
    decided_names: tuple[str, ...] = ()

    def __init__(self, data: Dataset, step_axis: int | None, options: Options) -> None:
        self._data, self._step_axis, self._step = data, step_axis, options.output_step
        self.goal: Goal
        if options.prop is not None:
            self.goal = Holds(options.prop)
        elif options.around == "target" and data.targets is None:
            raise InputError("the data has no targets for the tolerance to lie around")
        else:
            tolerance: Any = options.tolerance
            self.goal = Within(real_array(tolerance, "the tolerance"), options.around)
        self.words = str(self.goal)
        self.remarks, self.warnings = [f"property: {self.goal}"], list[str]()

    def expect(self, i: int, output: Array) -> Expectation:
        watched = watched_values(output.shape, self._step_axis, self._step)
        y, expected = output.astype(float).ravel()[watched.ravel()], None
        if isinstance(self.goal, Within):
            own = self.goal.around == "output"
            expected = y.reshape(watched.shape) if own else self._target(i, watched)
        return Expectation(watched.ravel(), expected, _verdict(self.goal, expected, y))

    def _target(self, i: int, watched: Ints) -> Floats:
        target = np.asarray((self._data.targets or [])[i], np.float64).squeeze()
        step, steps = self._step, len(self._data.sequences[i])
        if step is not None and target.shape == (steps, *watched.shape) and -steps <= step < steps:
            target = target[step]
        if target.shape == watched.shape or target.T.shape == watched.shape:
            return target if target.shape == watched.shape else target.T
        raise InputError(
            f"the target has the shape {list(target.shape)} and the output {list(watched.shape)}; "
            "if the target is that of one step, name it with `output_step=`"
        )


class ClassSpecification:
    """A goal about classes. `words` name it in the manifest, with `threshold` for one score."""

    def __init__(
        self,
        model: Model,
        graph: Graph,
        data: Dataset,
        step_axis: int | None,
        options: Options,
        settings: Settings,
        *,
        frame_axis: int | None = None,
    ) -> None:
        self._options = options
        self._table = partial(
            watched_scores, step_axis=step_axis, options=options, frame_axis=frame_axis
        )
        self.threshold: list[float] | None = None
        table = self._table(graph.output.shape)
        self._scores = table.shape[1]
        self._classes = classes = Labelling(data, self._scores, model.class_names, options)
        self.labels, self.names = classes.labels, classes.names
        self.remarks, self.warnings = classes.remarks, classes.warnings
        #: The one output that is compared with a threshold, of several.
        self._column = None if options.score is None else classes.output("score", options.score)
        self._barred = None if options.never is None else classes.output("never", options.never)
        if self._scores == 1 and options.score is not None:
            raise InputError("the model has one score only; leave `score=` out")
        if self._scores > 1 and self._barred is not None and options.threshold is not None:
            self._column = self._barred
        self._moved = ""
        self.goal = self._rule(graph, self._narrowed(table), model.dtype, settings)
        self.words = self._words()
        #: What each of the rule's decisions is called.
        self.decided_names = self.names
        if self._column is not None or isinstance(self.goal, NeverTop):
            name = self.names[(self._barred if self._column is None else self._column) or 0]
            self.decided_names = f"not {name}", name
        if self.words != SAME_CLASS:
            self.remarks.append(f"property: {self.words}")

    def _narrowed(self, table: Ints) -> Ints:
        return table if self._column is None else table[:, [self._column]]

    def _rule(self, graph: Graph, table: Ints, dtype: Any, settings: Settings) -> Decision:
        options, scores = self._options, table.shape[1]
        if options.top_k is not None and options.top_k >= max(scores, 2):
            raise InputError(f"`top_k=` must be under the number of classes, {max(scores, 2)}")
        logits = all(map(graph.keeps_order, table))
        if scores == 1:
            # The proof leaves a sigmoid out, and float32 can move it by much near 0 or 1.
            logits &= options.threshold is None or settings.arithmetic == "real"
            return self._detector(meaning(graph, table.ravel()), graph.head, logits)
        if options.band is not None:
            exclusive = graph.head == "softmax" and logits
            return self._accepted(*options.band, meaning(graph, table.ravel()), exclusive)
        rule: dict[str, Any] = {"scores": scores, "logits": logits, "head": graph.head}
        if graph.head == "sigmoid":
            # Beyond it, under 8 numbers of the model's type are left between a sigmoid and 1.
            rule["saturation"] = limit = -math.log(4 * float(np.finfo(dtype).eps))
            self.remarks.append(
                f"the scores are sigmoids, so two logits beyond ±{limit:.0f} on one side are a tie"
            )
        if self._barred is not None:
            return NeverTop(barred=self._barred, **rule)
        return TopK(k=options.top_k or 1, **rule)

    def _detector(self, read: Meaning, head: str | None, logits: bool) -> Detector:
        usual = None if read.kind is None else (USUAL_THRESHOLD[read.kind],) * 2
        if (band := self._options.band or usual) is None:
            raise InputError(
                f"the model's score is neither a logit nor a probability for certain "
                f"({_range(read)}); say where class 1 starts with `threshold=`, or give "
                "`tolerance=` for a regression"
            )
        off, on = band
        _check_crossed(read, off, on)
        # A stream starts in class 0. To keep that out, its first step must cross the whole band.
        stays_on = self._barred == 0 and self._column is None
        if self._barred is not None and not stays_on:
            off = on
        self.threshold = [off, on]
        what = read.kind if band == usual else "score"
        if off < on:
            self.remarks.append(f"one score: class 1 starts above {on:g}, and ends at {off:g}")
        else:
            self.remarks.append(f"one {what}: above {on:g} is class 1, and the rest class 0")
        if usual not in (None, band):
            self._moved = f" at the threshold {' to '.join(dict.fromkeys(map(repr, (off, on))))}"
        kind = None if self._options.band else read.kind
        stream = self._options.every_step or stays_on
        return Detector(
            scores=1, logits=logits, head=head, off=off, on=on, stream=stream, kind=kind
        )

    def _accepted(self, off: float, on: float, read: Meaning, exclusive: bool) -> Accepted:
        fix = "to compare one class's score with it, name that class with `score=`"
        if off < on:
            raise InputError(f"a band of hysteresis is for one score; {fix}")
        if exclusive and on < 1 / self._scores:
            raise InputError(f"the highest of {self._scores} scores is always above {on:g}; {fix}")
        _check_crossed(read, off, on)
        return Accepted(
            scores=self._scores, logits=False, head=None, threshold=on, exclusive=exclusive
        )

    def _words(self) -> str:
        if self._barred is not None:
            words = f"class {self.names[self._barred]} (output {self._barred}) never fires"
            words += "" if self._column is None else " by its own score"
        elif self._column is not None:
            name = f"{self.names[self._column]} (output {self._column})"
            words = f"the score of {name} stays on its side"
        else:
            words = str(self.goal)
        return words + self._moved + (" at every step" if self._options.every_step else "")

    def expect(self, i: int, output: Array) -> Expectation:
        goal = self.goal
        table = self._narrowed(self._table(output.shape))
        y = output.astype(float).ravel()[table]
        finite, decided = bool(np.isfinite(y).all()), goal.decide(y)
        labels, name = self._labels(i, decided)
        counted = ~goal.wrong(labels, y)
        if isinstance(goal, Detector):
            counted &= labels != NONE
        held = Held(np.where(counted, labels, decided), counted, y)
        verdict = "error" if not finite else None if counted.all() else "misclassified"
        if self._options.every_step or self._barred is not None:
            return Expectation(table.ravel(), held, verdict)
        label = None if labels[0] == NONE or not (finite or self.labels) else int(labels[0])
        predicted = int(decided[0]) if finite and decided[0] != NONE else None
        name = "" if label is None else name or str(label)
        return Expectation(table.ravel(), held, verdict, label, predicted, name)

    def _labels(self, i: int, decided: Ints) -> tuple[Ints, str]:
        """The decision that is right at each step, and the name of a lone one."""
        if self._barred is not None:
            stays_on = self._scores == 1 and self._barred == 0
            return np.full(len(decided), int(stays_on)), ""
        if (labels := self._classes.of(i, len(decided))) is None:
            return decided, ""
        name = self.names[labels[0]]
        return (labels if self._column is None else (labels == self._column).astype(int)), name


def _range(read: Meaning) -> str:
    return f"by the graph's structure it lies from {read.low + 0:g} to {read.high + 0:g}"


def _check_crossed(read: Meaning, *thresholds: float) -> None:
    for threshold in thresholds:
        if not read.low <= threshold < read.high or (read.kind == "probability" and not threshold):
            raise InputError(
                f"the score cannot cross the threshold {threshold:g} ({_range(read)}); give "
                "`threshold=` on the scale of the model's output"
            )
