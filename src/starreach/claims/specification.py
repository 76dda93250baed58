"""The specification: from the options, the data and the graph to a goal, and to each sample's part.

`ClassSpecification` serves the goals that are about classes, and `ValueSpecification` a tolerance
or a user's property. Each asks for what the files leave open, such as a score's threshold.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError
from starreach.claims.labels import Labelling
from starreach.claims.options import VerifyOptions
from starreach.claims.output_selection import selected_scores, selected_values
from starreach.claims.tolerances import within
from starreach.datasets import Dataset
from starreach.engines.settings import Settings
from starreach.ir.nodes import Graph
from starreach.model.base import Model
from starreach.properties.decisions import (
    NONE,
    Accepted,
    Decision,
    Detector,
    NeverTop,
    TopK,
)
from starreach.properties.goals import Goal, Holds, Within
from starreach.properties.output_kind import OutputKind, output_kind

#: A bound on the error of a runtime's sigmoid, in machine epsilons. onnxruntime's reaches 1.5.
_SIGMOID_ERROR = 2
#: Twice the bound that proofs in float32 arithmetic assume of any runtime (docs/guarantees.md).
_FLOAT32_SIGMOID_ERROR = 2.0**-18
#: A bound on the relative error of a softmax's score, in machine epsilons for each unit by which
#: its logit is under the highest. It also covers the roundings of exp and of the quotient.
_SOFTMAX_ERROR = 2


@dataclass(frozen=True)
class Expectation:
    """What one sample's run without noise showed. Its fields go into the sample's `Case`."""

    selected: Ints
    expected: Any
    verdict: str | None
    label: int | None = None
    predicted: int | None = None
    class_name: str = ""


def _output_names(data: Dataset, options: VerifyOptions) -> list[list[str]]:
    """List what a regression's outputs may be called. A forecast has the features' names."""
    listed = options.classes.split(",") if isinstance(options.classes, str) else options.classes
    namings = listed, [data.target_name] if data.target_name else None, data.feature_names
    return [[str(name).strip() for name in names] for names in namings if names is not None]


class ValueSpecification:
    """A tolerance or a property, which is about the output's values as they are."""

    labels = None
    threshold = None
    decided_names: tuple[str, ...] = ()

    def __init__(self, data: Dataset, step_axis: int | None, options: VerifyOptions) -> None:
        self._data, self._step_axis, self._step = data, step_axis, options.output_step
        self.goal: Goal
        if options.prop is not None:
            self.goal = Holds(options.prop)
        elif options.around == "target" and data.targets is None:
            raise InputError("the data has no targets for the tolerance to lie around")
        else:
            self.goal = within(options.tolerance, options.around, _output_names(data, options))
        self.words = str(self.goal)
        self.remarks, self.warnings = list[str](), list[str]()
        #: For each sample that was compared with its target: the outputs less the targets.
        self._errors: list[Floats] = []

    def expect(self, i: int, output: Array) -> Expectation:
        """Return what sample i is held to, given the model's whole output without noise."""
        selected = selected_values(output.shape, self._step_axis, self._step)
        y, expected = output.astype(float).ravel()[selected.ravel()], None
        if isinstance(self.goal, Within):
            target = self._target(i, selected)
            if target is not None and np.isfinite(y).all():
                self._errors.append(y - target.ravel())
            expected = y.reshape(selected.shape) if self.goal.around == "output" else target
            if expected is None:
                shape = list(np.squeeze((self._data.targets or [])[i]).shape)
                advice = "if the target is that of one step, name it with `output_step=`"
                if np.prod(shape) > selected.size:
                    advice = "give each sample one target, such as that of its last step"
                raise InputError(
                    f"the target has the shape {shape} and the output {list(selected.shape)}; "
                    + advice
                )
            if self.goal.positions and self._step is None:
                expected = self._outputs_last(expected, output.shape)
        verdict = "error" if not np.isfinite(y).all() else None
        verdict = verdict or ("misclassified" if self.goal.broken(expected, y) else None)
        return Expectation(selected.ravel(), expected, verdict)

    def _outputs_last(self, expected: Floats, shape: tuple[int, ...]) -> Floats:
        """Give back a last axis of one output, so that no tolerance's position counts steps."""
        long = [axis for axis, size in enumerate(shape) if size > 1]
        if long[-1:] == [self._step_axis] and len(long) > 1:
            raise InputError(
                "a tolerance by name is for the output's last axis, but that counts steps; "
                "give an array of the output's shape, or choose a step with `output_step=`"
            )
        is_forecast = len(long) == 1 and len(shape) > 2 and shape[-1] == 1
        is_forecast &= isinstance(self.goal, Within) and list(self.goal.positions) == [0]
        return expected[:, None] if long == [self._step_axis] or is_forecast else expected

    def _target(self, i: int, selected: Ints) -> Floats | None:
        """Return sample i's target in the shape of the selected outputs, if it fits them."""
        if self._data.targets is None:
            return None
        target = np.asarray(self._data.targets[i], np.float64).squeeze()
        step, steps = self._step, len(self._data.sequences[i])
        if step is not None and target.shape == (steps, *selected.shape) and -steps <= step < steps:
            target = target[step]
        return next((t for t in (target, target.T) if t.shape == selected.shape), None)

    def regression_error(self) -> str | None:
        """Say how far the outputs that `expect` has seen were from their targets."""
        if not self._errors:
            if isinstance(self.goal, Within) and self._data.targets is not None:
                return "The targets do not have the output's shape, so they were not compared."
            return None
        errors = np.abs(np.concatenate(self._errors))
        return (
            f"Without noise, the error against the targets of {len(self._errors)} samples has the "
            f"mean absolute value {errors.mean():.4g}, the RMS {np.sqrt(np.mean(errors**2)):.4g} "
            f"and the maximum {errors.max():.4g}."
        )


class ClassSpecification:
    """A goal about classes.

    Args:
        model: The model, for its type and the class names that it states.
        graph: Its graph for one sample.
        data: The samples, with any labels.
        step_axis: The axis of the output that counts steps, if it has one.
        options: What the user asked for.
        settings: The method, for its arithmetic.
        frame_axis: The axis of a stream's output that counts steps within a window.

    Attributes:
        goal: The rule of decision.
        words: The goal in words, for the claim.
        threshold: Where class 1 ends and where it starts, if one score decides.
        decided_names: What each of the rule's decisions is called.
    """

    def __init__(
        self,
        model: Model,
        graph: Graph,
        data: Dataset,
        step_axis: int | None,
        options: VerifyOptions,
        settings: Settings,
        *,
        frame_axis: int | None = None,
    ) -> None:
        self._options = options
        self._table = partial(
            selected_scores, step_axis=step_axis, options=options, frame_axis=frame_axis
        )
        self.threshold: list[float] | None = None
        table = self._table(graph.output.shape)
        self._scores = table.shape[1]
        self.labelling = classes = Labelling(data, self._scores, model, options)
        self.labels, self.names = classes.labels, classes.names
        self.remarks, self.warnings = classes.remarks, classes.warnings
        #: The one output that is compared with a threshold, of several.
        self._column = None if options.score is None else classes.output("score", options.score)
        self._barred = None if options.never is None else classes.output("never", options.never)
        if self._scores == 1 and options.score is not None:
            raise InputError("the model has one score only; leave `score=` out")
        if self._scores > 1 and self._barred is not None and options.threshold is not None:
            self._column = self._barred
        self._check_is_classifier(model, graph)
        self.goal = self._rule(graph, self._narrowed(table), model.dtype, settings)
        self.words = self._words()
        self.decided_names = self.names
        if self._column is not None or isinstance(self.goal, NeverTop):
            name = self.names[(self._barred if self._column is None else self._column) or 0]
            self.decided_names = f"not {name}", name

    def _check_is_classifier(self, model: Model, graph: Graph) -> None:
        """Ask for the goal where nothing tells the output from a reconstruction of the input."""
        options, stream = self._options, model.provenance()["stream"]
        named = (self.labels, model.class_names, options.classes, options.score, options.never)
        if self._scores == 1 or graph.rows is not None or any(each is not None for each in named):
            return
        size, whole = graph.output.size, graph.input_size
        if stream and not stream["after_front_end"]:
            size, whole = graph.output[0].size, stream["window"] * _features(graph.input_shape)
        if size == whole and options.top_k is None:
            raise InputError(
                "the output is shaped like the input and the data has no labels, so it may be a "
                "reconstruction; give `tolerance=` for how far its values may move, or `classes=` "
                "if it is one score for each class"
            )

    def _narrowed(self, table: Ints) -> Ints:
        return table if self._column is None else table[:, [self._column]]

    def _rule(self, graph: Graph, table: Ints, dtype: Any, settings: Settings) -> Decision:
        """Choose the rule of decision for the outputs at the flat positions [steps, scores]."""
        options, scores = self._options, table.shape[1]
        if options.top_k is not None and options.top_k >= max(scores, 2):
            raise InputError(f"`top_k=` must be under the number of classes, {max(scores, 2)}")
        logits = all(map(graph.keeps_order, table)) and _has_whole_rows(graph, table)
        rule: dict[str, Any] = {"scores": scores, "logits": logits, "head": graph.head}
        if graph.head == "sigmoid":
            least = _FLOAT32_SIGMOID_ERROR if settings.arithmetic == "float32" else 0.0
            rule["sigmoid_error"] = max(least, _SIGMOID_ERROR * float(np.finfo(dtype).eps))
        if options.average > 1:  # A mean of scores is no function of the mean of their logits.
            rule |= {"average": options.average, "logits": False, "head": None}
        if scores == 1:
            return self._detector(output_kind(graph, table.ravel()), rule)
        if options.band is not None:
            exclusive = graph.head == "softmax" and logits
            self._check_acceptance(*options.band, output_kind(graph, table.ravel()), exclusive)
            rule |= {"logits": False, "head": None}
            return Accepted(threshold=options.band[1], exclusive=exclusive, **rule)
        if self._barred is not None:
            return NeverTop(barred=self._barred, **rule)
        if (options.top_k or 1) > 1 and graph.rows is not None and rule["logits"]:
            rule |= _softmax_room(dtype, scores)
        return TopK(k=options.top_k or 1, **rule)

    def _detector(self, kind: OutputKind, rule: dict[str, Any]) -> Detector:
        given = self._options.band
        if given is None and not kind.is_probability:
            raise InputError(
                f"the model's one score is no probability from a sigmoid or a softmax "
                f"({_range(kind)}); say where class 1 starts, as in `threshold=0` for a logit or "
                "`threshold=0.5` for a score fitted to 0 and 1, or give `tolerance=` for a "
                "regression"
            )
        off, on = given or (0.5, 0.5)
        _check_crossed(kind, off, on)
        # A stream starts in class 0. To keep that out, its first step must cross the whole band.
        stays_on = self._barred == 0 and self._column is None
        if self._barred is not None and not stays_on:
            off = on
        self.threshold = [off, on]
        stream = self._options.every_step or stays_on
        return Detector(off=off, on=on, stream=stream, by_default=given is None, **rule)

    def _check_acceptance(self, off: float, on: float, kind: OutputKind, exclusive: bool) -> None:
        fix = "to compare one class's score with it, name that class with `score=`"
        if off < on:
            raise InputError(f"a band of hysteresis is for one score; {fix}")
        if exclusive and on < 1 / self._scores:
            raise InputError(f"the highest of {self._scores} scores is always above {on:g}; {fix}")
        _check_crossed(kind, off, on)

    def _words(self) -> str:
        if self._barred is not None:
            words = f"class {self.names[self._barred]} (output {self._barred}) never fires"
            words += "" if self._column is None else " by its own score"
        elif self._column is not None:
            name = f"{self.names[self._column]} (output {self._column})"
            words = f"the score of {name} stays on its side"
        else:
            words = str(self.goal)
        return words + (" at every step" if self._options.every_step else "")

    def scores_of(self, shape: tuple[int, ...]) -> Ints:
        """Return the flat positions [steps, scores] that the goal reads in an output."""
        return self._narrowed(self._table(shape))

    def answers(self, output: Array) -> Ints:
        """Return the output that the model chooses at each step, whatever the goal is."""
        y = output.astype(float).ravel()[self._table(output.shape)]
        y = self.goal.means(y, len(y) if self._options.output_step is None else 1)
        return self.goal.decide(y) if self._scores == 1 else np.asarray(y.argmax(axis=1))

    def expect(self, i: int, output: Array, steps: int | None = None) -> Expectation:
        """Return what sample i is held to, given the model's whole output without noise.

        If that is the output for only the start of the sample, the whole has so many `steps`.
        """
        goal, table = self.goal, self.scores_of(output.shape)
        y = output.astype(float).ravel()[table]
        finite = bool(np.isfinite(y).all())
        y = goal.means(y, len(y) if self._options.output_step is None else 1)
        decided, (given, name) = goal.decide(y), self.labels_of(i, steps or len(y))
        labels = decided if given is None else given[: len(y)]
        counted = (held := goal.hold(labels, y)).counted
        verdict = "error" if not finite else None if counted.all() else "misclassified"
        if self._options.every_step or self._barred is not None:
            return Expectation(table.ravel(), held, verdict)
        label = None if labels[0] == NONE or not (finite or self.labels) else int(labels[0])
        predicted = int(decided[0]) if finite and decided[0] != NONE else None
        name = "" if label is None else name or str(label)
        return Expectation(table.ravel(), held, verdict, label, predicted, name)

    def labels_of(self, i: int, steps: int) -> tuple[Ints | None, str]:
        """Return the decision that is right at each step of sample i, and the first one's name.

        The decisions are None where they are those without noise.
        """
        if self._barred is not None:
            stays_on = self._scores == 1 and self._barred == 0
            return np.full(steps, int(stays_on)), ""
        if (labels := self.labelling.of(i, steps)) is None:
            return None, ""
        name = self.names[labels[0]]
        return (labels if self._column is None else (labels == self._column).astype(int)), name


def _has_whole_rows(graph: Graph, table: Ints) -> bool:
    """Whether each step has all of its softmax's row. Otherwise all its scores may underflow."""
    if graph.rows is None:
        return True
    rows = graph.rows.ravel()
    labels, widths = np.unique(rows, return_counts=True)
    return bool((widths[np.searchsorted(labels, rows[table[:, 0]])] <= table.shape[1]).all())


def _softmax_room(dtype: Any, scores: int) -> dict[str, float]:
    """Return the `lead` and the `depth` within which a softmax keeps the order of lower scores.

    The denominator is at most `scores`, so down to that depth a score is a normal number.
    """
    info = np.finfo(dtype)
    depth = max(0.9 * -math.log(float(info.tiny)) - math.log(scores), 1.0)
    lead = _SOFTMAX_ERROR * float(info.eps) * (depth + 4)
    return {"lead": lead, "depth": depth} if lead else {}


def _features(shape: tuple[int, ...]) -> int:
    """Return the features of a stream's clip, which is [1, samples] or [1, time, feature]."""
    return shape[2] if len(shape) == 3 else 1


def _range(kind: OutputKind) -> str:
    return f"by the graph's structure it lies from {kind.low + 0:g} to {kind.high + 0:g}"


def _check_crossed(kind: OutputKind, *thresholds: float) -> None:
    for threshold in thresholds:
        if not kind.low <= threshold < kind.high or (kind.is_probability and not threshold):
            raise InputError(
                f"the score cannot cross the threshold {threshold:g} ({_range(kind)}); give "
                "`threshold=` on the scale of the model's output"
            )
