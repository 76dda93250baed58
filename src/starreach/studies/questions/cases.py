"""Asking an engine one question about one sample."""

import math
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.layers.layout import Layout
from starreach.layers.model import Model
from starreach.specs.box import Box
from starreach.specs.perturbations import Perturbation, Sample
from starreach.specs.property import Property
from starreach.specs.signal import Signal
from starreach.studies.folders.rows import one_line
from starreach.studies.questions.goals import Goal, SameClass, answer
from starreach.studies.questions.unions import decide_union


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Case:
    """A sample in the model's own type, with what its run without noise showed."""

    sample: int
    name: str
    x: Array
    pcm_step: float
    rate: int | None = None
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

    def members(self, perturbation: Perturbation) -> Iterator[Signal]:
        """The sets whose union is the set around the sample."""
        return perturbation.signals(Sample(self.x, self.rate))

    def note(self, perturbation: Perturbation) -> str:
        """Says when a verdict means less than it seems to."""
        if self.verdict == "error":
            return "the model gives NaN or infinity on this sample, without noise"
        radius = 0.0
        for box in map(Signal.box, self.members(perturbation)):
            radius = max(radius, np.maximum(box.upper - self.x, self.x - box.lower).max())
            if radius and radius >= self.pcm_step:
                return ""
        if radius:
            return (
                "the radius is under one step of the file's PCM resolution, so no other file of "
                "that format lies in the set"
            )
        if self.x.ndim == 1 and not self.x.any():
            return "the clip is silent, so the radius is 0 and only the clip itself is checked"
        return "the radius is 0, so only the sample itself is checked"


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
    #: Where the counterexample lies: the member of the set, and its parameters θ.
    member: Signal | None = None
    theta: Floats | None = None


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

    def query(self, case: Case, member: Signal) -> Query:
        """The question about one member of a set. Its graph holds on all of that member."""
        inputs, hull = member.inputs(self.layout.to_model), member.box()
        with clock.paused():
            region = Box(self.layout.to_model(hull.lower), self.layout.to_model(hull.upper))
            graph = self.model.graph(inputs.shape, region)
        prop, dtype = self.prop(case), case.x.dtype.type
        asked: Any = inputs.offset if inputs.is_box else inputs
        return Query(graph, asked, prop, self.violates(case), dtype, self.goal.logits)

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
            outcome, member = self._decide(case, perturbation, settings, engine)
            if math.isnan(outcome.margin_lower):
                raise ArithmeticError(f"stage {outcome.stage} gave a bound of NaN")
        except UnsupportedError as error:
            return Answer("unknown", seconds=clock.now() - start, reason=one_line(str(error)))
        except Exception as error:
            return Answer("error", seconds=clock.now() - start, reason=describe(error))
        margin, seconds = float(outcome.margin_lower), clock.now() - start
        answer = Answer(
            outcome.verdict, margin, seconds, outcome.stage, timed_out=outcome.timed_out
        )
        if outcome.counterexample is None:
            return answer
        return answer._replace(
            counterexample=outcome.counterexample.reshape(self.layout.shape(case.x.shape)),
            member=member,
            theta=np.empty(0) if outcome.parameters is None else outcome.parameters,
        )

    def _decide(
        self,
        case: Case,
        perturbation: Perturbation,
        settings: Settings,
        engine: Callable[[Query, Settings], Outcome] | None,
    ) -> tuple[Outcome, Signal | None]:
        with clock.paused():
            from starreach.engines.decide import decide

            first = list(islice(case.members(perturbation), 2))
        if not first:
            raise InputError(f"{perturbation.name} gives no set for this sample")

        def ask(member: Signal, seconds: float) -> Outcome:
            return (engine or decide)(self.query(case, member), replace(settings, timeout=seconds))

        def replay(member: Signal) -> Outcome | None:
            inputs = member.inputs(self.layout.to_model)
            if (theta := inputs.allowed(inputs.parameters.centre)) is None:
                return None
            x = inputs.point(theta, inputs.offset.centre, case.x.dtype)
            wrong = x is not None and self.violates(case)(x)
            return Outcome(-math.inf, "replay", x, parameters=theta) if wrong else None

        if len(first) == 1:
            return ask(first[0], settings.timeout), first[0]
        count = perturbation.combinations(Sample(case.x, case.rate))
        members = partial(case.members, perturbation)
        return decide_union(members, max(count, 2), replay, ask, settings.timeout)
