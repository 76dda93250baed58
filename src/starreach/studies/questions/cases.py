"""Asking an engine one question about one sample."""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Ints
from starreach.base.errors import UnsupportedError
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.layers.layout import Layout
from starreach.layers.model import Model
from starreach.specs.box import Box
from starreach.specs.perturbations import Decibel, Perturbation
from starreach.specs.property import Property
from starreach.studies.folders.rows import one_line
from starreach.studies.questions.goals import Goal, SameClass, answer


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Case:
    """A sample in the model's own type, with what its run without noise showed."""

    sample: int
    name: str
    x: Array
    pcm_step: float
    #: Which of the model's `outputs` flattened outputs the goal is about.
    watched: Ints
    outputs: int
    expected: Any
    label: int | None
    predicted: int | None
    class_name: str
    #: The verdict at every ε, if the run without noise settles it.
    verdict: str | None

    def identity(self, perturbation: Perturbation, settings: Settings) -> dict[str, Any]:
        """The columns that say which query a row answers."""
        return {
            "sample": self.sample,
            "perturbation": perturbation.name,
            "options": perturbation.options,
            "label": self.label,
            "predicted": self.predicted,
            "timeout": float(settings.timeout),
            "name": one_line(self.name),
            "class_name": one_line(self.class_name),
        }

    def note(self, perturbation: Perturbation) -> str:
        """Says when a verdict means less than it seems to."""
        if self.verdict == "error":
            return "the model gives NaN or infinity on this sample, without noise"
        box = perturbation.box(self.x)
        if (box.lower == box.upper).all():
            if isinstance(perturbation, Decibel) and not self.x.any():
                return "the clip is silent, so the radius is 0 and only the clip itself is checked"
            return "the radius is 0, so only the sample itself is checked"
        if (
            self.pcm_step
            and (np.maximum(box.upper - self.x, self.x - box.lower) < self.pcm_step).all()
        ):
            return (
                "the radius is under one step of the file's PCM resolution, so no other file of "
                "that format lies in the set"
            )
        return ""


def describe(error: Exception) -> str:
    """One line, with the place that a bug report needs."""
    what = f"{type(error).__name__}: {error}"[:500].removesuffix(": ")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return one_line(f"{what} ({Path(frame.filename).name}, line {frame.lineno})")


class Answer(NamedTuple):
    verdict: str
    margin_lower: float = -math.inf
    seconds: float = 0.0
    stage: str = ""
    counterexample: Array | None = None
    timed_out: bool = False
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Context:
    """What every query of a study shares. It goes to each worker once."""

    model: Model
    layout: Layout
    goal: Goal
    #: The trailing softmax or sigmoid of the model, if any.
    head: str | None
    settings: Settings

    def violates(self, case: Case) -> Callable[[Array], bool]:
        """Whether the deployed model answers wrongly on an input in its own shape and type."""

        def violates(x: Array) -> bool:
            y = self.model.replay(x, logits=self.goal.logits).ravel()[case.watched]
            if np.isnan(y).any() or not self.goal.broken(case.expected, y):
                return False
            if not (self.head and isinstance(self.goal, SameClass)):
                return True
            # The softmax can round a narrow loss to a tie, which leaves the answer as it was.
            y = self.model.replay(x, logits=False).ravel()[case.watched]
            return not np.isnan(y).any() and answer(y, threshold=0.5) != case.label

        return violates

    def prop(self, case: Case) -> Property:
        prop = self.goal.prop(case.expected, case.watched.size)
        if case.watched.size == case.outputs:
            return prop
        weight = np.zeros((len(prop.weight), case.outputs))
        weight[:, case.watched] = prop.weight
        return Property(weight, prop.bias, prop.clause)

    def box(self, case: Case, perturbation: Perturbation) -> Box:
        """The set around a sample, in the model's input shape."""
        box = perturbation.box(case.x)
        return Box(self.layout.to_model(box.lower), self.layout.to_model(box.upper))

    def ask(
        self,
        case: Case,
        perturbation: Perturbation,
        settings: Settings,
        engine: Callable[[Query, Settings], Outcome] | None = None,
    ) -> Answer:
        """Whatever goes wrong inside, the answer is then `unknown` or `error`."""
        start = clock.now()
        try:
            with clock.paused():
                from starreach.engines.decide import decide

                box = self.box(case, perturbation)
                graph = self.model.graph(box.lower.shape, box)
            prop, dtype = self.prop(case), case.x.dtype.type
            query = Query(graph, box, prop, self.violates(case), dtype, self.goal.logits)
            outcome = (engine or decide)(query, settings)
            if math.isnan(outcome.margin_lower):
                raise ArithmeticError(f"stage {outcome.stage} gave a bound of NaN")
        except UnsupportedError as error:
            return Answer("unknown", seconds=clock.now() - start, reason=one_line(str(error)))
        except Exception as error:
            return Answer("error", seconds=clock.now() - start, reason=describe(error))
        seconds, found = clock.now() - start, outcome.counterexample
        if found is not None:
            found = found.reshape(box.lower.shape)
        margin = float(outcome.margin_lower)
        return Answer(outcome.verdict, margin, seconds, outcome.stage, found, outcome.timed_out)
