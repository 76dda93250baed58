"""Asking an engine one question about one sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.claims.cases import Case
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.ir.nodes import Graph
from starreach.model.base import Model
from starreach.model.layout import Layout
from starreach.model.trace_cache import graph_digest, unchanging
from starreach.model.tracer import UndecidedError
from starreach.perturbations import Perturbation
from starreach.perturbations.inputs import InputSet
from starreach.perturbations.signal import Signal
from starreach.properties.decisions import NONE, Decision
from starreach.properties.goals import Goal
from starreach.results.rows import one_line
from starreach.sets.box import Box
from starreach.studies.answers import Answer, guarded
from starreach.studies.cross_check import (
    BROKEN,
    SECOND_OPINION,
    Disagreement,
    Probe,
    probes,
    real_outputs,
)
from starreach.studies.undecided import find_counterexample
from starreach.studies.unions import decide_union


class TraceDigest(NamedTuple):
    """The digest of a model's graph at the input x."""

    x: Array
    digest: str


@dataclass(frozen=True, eq=False)
class Context:
    """What every query of a study shares. It goes to each worker once."""

    model: Model
    layout: Layout
    goal: Goal
    settings: Settings
    #: What the goal's decisions are called.
    class_names: tuple[str, ...] = ()
    #: Of a model with a user's own code, which a worker may not get whole.
    trace: TraceDigest | None = None
    #: The model is taken not to change while this object is in use.
    run: object = field(default_factory=object)

    def model_for(self, case: Case) -> Model:
        """With the sample's further inputs. The last one is kept, as it holds the graphs."""
        if vars(self).get("_last", (None,))[0] != case.sample:
            vars(self)["_last"] = case.sample, self.model.given(case.extras)
        model: Model = vars(self)["_last"][1]
        return model

    @cached_property
    def _is_the_callers_model(self) -> bool:
        if self.trace is None:
            return True
        return graph_digest(self.model.given(None).graph_at(self.trace.x)) == self.trace.digest

    def output(self, case: Case, x: Array) -> Floats:
        """The watched values of the deployed model's output, for x in its shape and type."""
        with unchanging(self.run):
            y = self.model_for(case).replay(x, logits=False)
        return np.asarray(y, np.float64).ravel()[case.watched]

    def violates(self, case: Case) -> Callable[[Array], bool]:
        """Whether the deployed model answers wrongly on an input in its own shape and type."""

        def violates(x: Array) -> bool:
            y = self.output(case, x)
            return not np.isnan(y).any() and self.goal.broken(case.expected, y)

        return violates

    def becomes(self, case: Case, x: Array) -> str:
        """The class that a counterexample gets, at the first step that it changes."""
        if not isinstance(self.goal, Decision):
            return ""
        y = self.output(case, x)
        step = self.goal.wrong_steps(case.expected, y).argmax()
        decided = self.goal.decide(y.reshape(-1, self.goal.scores))[step]
        name = "no class" if decided == NONE else one_line(self.class_names[decided])
        return name if len(case.expected.classes) == 1 else f"{name} at step {step}"

    def finding(self, case: Case, answer: Answer) -> dict[str, Any]:
        """The columns that put an answer's counterexample into words."""
        if answer.counterexample is None or answer.member is None or answer.theta is None:
            return {}
        words = one_line(answer.member.words(answer.theta))
        return {"parameters": words, "becomes": self.becomes(case, answer.counterexample)}

    def query(self, case: Case, member: Signal) -> Query:
        """The question about one member of a set. Its graph holds on all of that member."""
        inputs = member.inputs(self.layout.to_model)
        with clock.paused(), unchanging(self.run):
            if not self._is_the_callers_model:
                raise RuntimeError(
                    "this worker's copy of the model differs from the caller's; keep its weights "
                    "in attributes, not in globals, or use one job"
                )
            graph = self.model_for(case).graph(inputs.shape, self._hull(member))
        return self._query(case, inputs, graph)

    def _query(self, case: Case, inputs: InputSet, graph: Graph) -> Query:
        with clock.paused():
            self.goal.check(graph, case.watched)
        prop, dtype = self.goal.prop(case.expected, case.watched, case.outputs), case.x.dtype.type
        return Query(graph, inputs, prop, self.violates(case), dtype, self.goal.logits)

    def refutation(
        self, case: Case, member: Signal, settings: Settings, why: UndecidedError
    ) -> Outcome:
        """A counterexample in a member that has no graph. If none is found, raises `why`."""
        with clock.paused():
            from starreach.engines.decide import decide

        inputs, violates = member.inputs(self.layout.to_model), self.violates(case)

        def replay(x: Array, theta: Floats) -> Outcome | None:
            return Outcome(-math.inf, "replay", x, parameters=theta) if violates(x) else None

        def attack(graph: Graph, seconds: float) -> Outcome | None:
            outcome = decide(self._query(case, inputs, graph), replace(settings, timeout=seconds))
            if (x := outcome.counterexample) is None:
                return None
            return Outcome(-math.inf, outcome.stage, x, parameters=outcome.parameters)

        found = find_counterexample(
            inputs,
            case.x.dtype.type,
            settings.timeout,
            replay=replay,
            graph_at=self.model_for(case).graph_at,
            attack=attack,
        )
        if found is None:
            raise why
        return found

    def _hull(self, member: Signal) -> Box:
        hull = member.box()
        return Box(self.layout.to_model(hull.lower), self.layout.to_model(hull.upper))

    def second_look(
        self, case: Case, member: Signal, query: Query, weakest: Floats | None
    ) -> list[tuple[Probe, Floats]]:
        """A few inputs, each with the watched values of its real output. Raises `Disagreement`."""
        inputs, sample = member.inputs(self.layout.to_model), self.layout.to_model(case.x)
        inside = self._hull(member).contains(sample)
        points = probes(inputs, weakest, query.dtype, sample if inside else None)
        with unchanging(self.run):
            outputs = real_outputs(self.model_for(case), query, [p.x for p in points])
        return [(p, y.ravel()[case.watched]) for p, y in zip(points, outputs, strict=True)]

    def _confirmed(self, case: Case, member: Signal, query: Query, proof: Outcome) -> Outcome:
        """The proof, if the second opinion lets it stand, or else a counterexample that it met."""
        seen = self.second_look(case, member, query, proof.weakest)
        wrong = [probe for probe, y in seen if self.goal.broken(case.expected, y)]
        for x, theta in wrong:
            if theta is not None and query.violates(x):
                return Outcome(-math.inf, SECOND_OPINION, x, parameters=theta)
        if wrong:
            raise Disagreement(BROKEN)
        return proof

    def ask(
        self,
        case: Case,
        perturbation: Perturbation,
        settings: Settings,
        engine: Callable[[Query, Settings], Outcome] | None = None,
    ) -> Answer:
        return guarded(
            lambda: self.answer(case, *self._decide(case, perturbation, settings, engine))
        )

    def answer(self, case: Case, outcome: Outcome, member: Signal | None) -> Answer:
        if math.isnan(margin := float(outcome.margin_lower)):
            raise ArithmeticError(f"stage {outcome.stage} gave a bound of NaN")
        answer = Answer(outcome.verdict, margin, stage=outcome.stage, timed_out=outcome.timed_out)
        if outcome.counterexample is None:
            return answer._replace(reason=outcome.note)
        return answer._replace(
            counterexample=outcome.counterexample.reshape(self.layout.shape(case.x.shape)),
            reason=BROKEN if outcome.stage == SECOND_OPINION else "",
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
            try:
                query = self.query(case, member)
            except UndecidedError as error:
                return self.refutation(case, member, replace(settings, timeout=seconds), error)
            outcome = (engine or decide)(query, replace(settings, timeout=seconds))
            proved = outcome.verdict == "verified"
            return self._confirmed(case, member, query, outcome) if proved else outcome

        def replay(member: Signal) -> Outcome | None:
            inputs = member.inputs(self.layout.to_model)
            if (theta := inputs.allowed(inputs.parameters.centre)) is None:
                return None
            x = inputs.point(theta, inputs.offset.centre, case.x.dtype)
            wrong = x is not None and self.violates(case)(x)
            return Outcome(-math.inf, "replay", x, parameters=theta) if wrong else None

        if len(first) == 1:
            return ask(first[0], settings.timeout), first[0]
        count = perturbation.combinations(case.seen_by(perturbation))
        members = partial(case.members, perturbation)
        return decide_union(members, max(count, 2), replay, ask, settings.timeout)
