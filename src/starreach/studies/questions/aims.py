"""From the options, the data and the graph to a goal, and to what it holds each sample to."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError
from starreach.datasets import Dataset, LabelMap, map_labels
from starreach.datasets.labels import listed_classes
from starreach.engines.settings import Settings
from starreach.graph.nodes import Graph
from starreach.layers.model import Model, real_array
from starreach.studies.questions.decisions import (
    NONE,
    Accepted,
    Decision,
    Detector,
    Held,
    NeverTop,
    TopK,
)
from starreach.studies.questions.goals import Goal, Holds, Within
from starreach.studies.questions.meanings import USUAL_THRESHOLD, Meaning, meaning
from starreach.studies.questions.options import Options
from starreach.studies.questions.watching import watched_scores, watched_values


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


class ValueAim:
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


class ClassAim:
    """A goal about classes. `words` name it in the manifest, with `threshold` for one score."""

    def __init__(
        self,
        model: Model,
        graph: Graph,
        data: Dataset,
        step_axis: int | None,
        options: Options,
        settings: Settings,
    ) -> None:
        self._data, self._step_axis, self._options = data, step_axis, options
        self.remarks: list[str] = []
        self.warnings: list[str] = []
        self.threshold: list[float] | None = None
        table = watched_scores(graph.output.shape, step_axis, options)
        self._scores = table.shape[1]
        self.labels = self._map_labels(model.class_names)
        self.names = self.labels.names if self.labels else self._names(model.class_names)
        #: The one output that is compared with a threshold, of several.
        self._column = None if options.score is None else self._output("score", options.score)
        self._barred = None if options.never is None else self._output("never", options.never)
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
        if self.words != str(TopK(scores=0, logits=True, head=None)):
            self.remarks.append(f"property: {self.words}")

    def _narrowed(self, table: Ints) -> Ints:
        return table if self._column is None else table[:, [self._column]]

    def _map_labels(self, stated: Sequence[str] | None) -> LabelMap | None:
        data, options = self._data, self._options
        if options.never is not None:
            return None
        if options.every_step:
            if not (steps := [self._step_labels(i) for i in range(len(data))])[0].size:
                self.remarks.append("the data has no labels for steps, so each is the model's")
                return None
            self._values = np.unique(np.concatenate(steps))
            data = Dataset(np.zeros((len(self._values), 1)), self._values)
        elif data.labels is None:
            self.warnings.append("the data has no labels, so each sample's is the model's answer")
            return None
        classes = max(self._scores, 2)
        labels = map_labels(data, classes, classes=options.classes, model_classes=stated)
        self.remarks.append(str(labels))
        self.warnings += filter(None, [labels.warning])
        return labels

    def _step_labels(self, i: int) -> Floats:
        """Sample i's label for each step, or nothing if the data has one for each sample."""
        targets = self._data.targets
        if targets is None or all(target.size == 1 for target in targets):
            return np.empty(0)
        target = np.atleast_1d(targets[i].squeeze())
        if target.ndim == 2 and np.isin(target, (0, 1)).all() and (target.sum(axis=1) == 1).all():
            target = target.argmax(axis=1)
        if target.ndim > 1 or (target != np.round(target)).any():
            raise InputError(
                f"the targets of sample {i} are not one class for each step; give whole numbers "
                "[steps], or data with no labels to hold each step to the run without noise"
            )
        return np.asarray(target, np.float64)

    def _names(self, stated: Sequence[str] | None) -> tuple[str, ...]:
        """The classes' names, where no labels are matched with them."""
        data, given, classes = self._data, self._options.classes, max(self._scores, 2)
        if given is not None:
            return listed_classes(given, classes)
        if stated is not None and len(stated) == classes:
            return tuple(stated)
        if data.labels is not None:
            with suppress(InputError):  # Clips that must not fire often have a label of their own.
                return map_labels(data, classes).names
        return tuple(map(str, range(classes)))

    def _output(self, option: str, name: object) -> int:
        """The output of a class, given by its name or, where names are words, by its position."""
        text, folded = str(name).strip(), [each.casefold() for each in self.names]
        if text in self.names:
            return self.names.index(text)
        if folded.count(text.casefold()) == 1:
            return folded.index(text.casefold())
        words = not any(each.isdecimal() for each in self.names)
        if words and text.isdecimal() and int(text) < len(self.names):
            return int(text)
        raise InputError(
            f"`{option}=` names the class {text!r}, but the model's are "
            f"{', '.join(self.names[:40])}; `classes=` lists them in the order of the outputs"
        )

    def _rule(self, graph: Graph, table: Ints, dtype: Any, settings: Settings) -> Decision:
        options, scores = self._options, table.shape[1]
        if options.top_k is not None and options.top_k >= max(scores, 2):
            raise InputError(f"`top_k=` must be under the number of classes, {max(scores, 2)}")
        logits = all(map(graph.keeps_order, table))
        if scores == 1:
            # The proof leaves a sigmoid out, and float32 can move it by much near 0 or 1.
            logits &= options.threshold is None or settings.arithmetic == "real"
            return self._detector(meaning(graph, table.ravel()), graph.head, logits)
        if options.threshold is not None:
            return self._accepted(meaning(graph, table.ravel()), graph.head == "softmax" and logits)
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
        if self._barred is not None:  # Class 1 starts above the band, and holds down to its foot.
            off = on = off if self._barred == 0 and self._column is None else on
        self.threshold = [off, on]
        what = read.kind if band == usual else "score"
        if off < on:
            self.remarks.append(f"one score: class 1 starts above {on:g}, and ends at {off:g}")
        else:
            self.remarks.append(f"one {what}: above {on:g} is class 1, and the rest class 0")
        if usual not in (None, band):
            self._moved = f" at the threshold {' to '.join(dict.fromkeys(map(repr, (off, on))))}"
        kind = None if self._options.band else read.kind
        stream = self._options.every_step
        return Detector(
            scores=1, logits=logits, head=head, off=off, on=on, stream=stream, kind=kind
        )

    def _accepted(self, read: Meaning, exclusive: bool) -> Accepted:
        off, on = self._options.band or ()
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
            words = f"the score of {self.names[self._column]} stays on its side"
        else:
            words = str(self.goal)
        return words + self._moved + (" at every step" if self._options.every_step else "")

    def expect(self, i: int, output: Array) -> Expectation:
        goal = self.goal
        table = self._narrowed(watched_scores(output.shape, self._step_axis, self._options))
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
        if self.labels is None:
            return decided, ""
        at = np.array([i])
        if self._options.every_step:
            at = np.searchsorted(self._values, self._step_labels(i))
            if len(at) != len(decided):
                raise InputError(
                    f"it has {len(at)} labels, but the model decides {len(decided)} steps; give "
                    "one for each, or no labels to hold each step to the run without noise"
                )
        labels = self.labels.labels[at]
        name = self.labels.names[labels[0]]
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
