"""Turns one sample and one perturbation into queries, and their outcomes into one.

`Context.ask` is the way from a study to the engines. It splits the set into the members of its
union, traces the model for each, and decides each through the runtime cross-check.
"""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError, TooLargeError, UnsupportedError
from starreach.base.rounding import gamma
from starreach.base.text import one_line
from starreach.claims.cases import Case
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import TEST, Settings
from starreach.ir.nodes import Graph
from starreach.model.base import Model
from starreach.model.layout import Layout
from starreach.model.runtimes import ONLY_RUNS, has_graph, kernel_sets, under
from starreach.model.stream import Stream
from starreach.model.trace_cache import graph_digest, is_ours, unchanging
from starreach.model.tracer import UndecidedError
from starreach.perturbations import Perturbation
from starreach.perturbations.conversion import input_set
from starreach.perturbations.distribution import Distribution
from starreach.perturbations.inputs import InputSet
from starreach.perturbations.signal import Signal
from starreach.perturbations.weights import weight_noise
from starreach.properties.decisions import NONE, Decision
from starreach.properties.goals import Goal
from starreach.properties.linear import Property
from starreach.results.rows import Key
from starreach.sets.box import Box
from starreach.studies.cross_check import CrossCheck, Execution
from starreach.studies.replays import Replayer
from starreach.studies.undecided import find_counterexample
from starreach.studies.unions import decide_union, joined

if TYPE_CHECKING:
    from starreach.engines.methods import Stage
    from starreach.studies.enumeration import Enumeration


def describe(error: Exception) -> str:
    """An exception in one line, with the place that a bug report needs."""
    what = f"{type(error).__name__}: {error}"[:500].removesuffix(": ")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return one_line(f"{what} ({Path(frame.filename).name}, line {frame.lineno})")


class TraceDigest(NamedTuple):
    """The digest of a model's graph at the input x."""

    x: Array
    digest: str


@dataclass(frozen=True, eq=False)
class Context:
    """What every query of a study shares. It is sent to each worker once."""

    model: Model
    layout: Layout
    goal: Goal
    settings: Settings
    #: What the goal's decisions are called.
    class_names: tuple[str, ...] = ()
    #: For a model with a user's own code, the digest by which a worker checks its copy.
    trace: TraceDigest | None = None
    #: The sets, by the key of their rows less the sample. Tasks hold only these keys, since they
    #: travel with every call, and a set may hold a long recording.
    perturbations: Mapping[Key, Perturbation] = field(default_factory=dict)
    #: The model is taken not to change while this object is in use.
    run: object = field(default_factory=object)
    #: For a stream on audio: when its first step is decided, and the time between two.
    step_seconds: Sequence[float] | None = None

    def with_padding(self, pad: int) -> "Context":
        """The context for a piece of a stream's recording, before which come so many zeros."""
        with clock.paused():
            self._check_copy()
        if pad == cast(Stream, self.model).pad:
            return self
        if vars(self).get("_padded", (None,))[0] != pad:
            stream = copy(cast(Stream, self.model))
            stream.pad = pad
            vars(self)["_padded"] = pad, replace(self, model=stream, trace=None)
        context: Context = vars(self)["_padded"][1]
        return context

    def warm_up(self, model: Model, x: Array) -> None:
        """Run the model once for each shape, so that no query pays for tracing or loading it."""
        if x.shape not in (seen := vars(self).setdefault("_shapes", set())):
            seen.add(x.shape)
            with clock.paused():
                model.run(x)

    def moment(self, step: int) -> float | None:
        """The second of the recording at which a step is decided."""
        times = self.step_seconds
        return round(times[0] + step * times[1], 9) if times else None

    def model_for(self, case: Case) -> Model:
        """The model with this sample's further inputs. The last is kept, for its graphs."""
        if vars(self).get("_last", (None,))[0] != case.sample:
            vars(self)["_last"] = case.sample, self.model.given(case.extras)
        model: Model = vars(self)["_last"][1]
        return model

    @cached_property
    def has_graph(self) -> bool:
        return has_graph(self.model)

    @cached_property
    def _kernel_sets(self) -> tuple[str | None, ...]:
        return kernel_sets(self.model) or (None,)

    @cached_property
    def _is_the_callers_model(self) -> bool:
        if self.trace is None:
            return True
        return graph_digest(self.model.given(None).graph_at(self.trace.x)) == self.trace.digest

    def _check_copy(self) -> None:
        if not self._is_the_callers_model:
            raise RuntimeError(
                "this worker's copy of the model differs from the caller's; keep its weights "
                "in attributes, not in globals, or use one job"
            )

    def replayer(self, case: Case) -> Replayer:
        return Replayer(self.model_for(case), self.goal, case, self.run, self._kernel_sets)

    def violates(self, case: Case) -> Callable[[Array], bool]:
        """Whether the deployed model answers wrongly on an input in its own shape and type."""
        return self.replayer(case).violates

    def becomes(self, case: Case, x: Array) -> str:
        """The class that a counterexample gets, at the first step that it changes."""
        if not isinstance(self.goal, Decision):
            return ""
        replayer = self.replayer(case)
        y = next(iter(replayer.wrong_outputs(x).values()), None)
        y = replayer.output(x) if y is None else y
        step = int(self.goal.wrong_steps(case.expected, y).argmax())
        decided = self.goal.decide(self.goal.decided_scores(case.expected.classes, y))[step]
        return self.decision_words(case, decided, step)

    def decision_words(self, case: Case, decided: int, step: int) -> str:
        """Name a decision, and the step of the whole sample if that has several."""
        name = "no class" if decided == NONE else one_line(self.class_names[decided])
        is_alone = len(case.expected.classes) == 1 and case.recording is None
        return name if is_alone else f"{name} at step {case.first_step + step}"

    def note(self, case: Case, perturbation: Perturbation, reason: str) -> str:
        """A row's note: the reason for its verdict, if it needs one, and what its set covers."""
        try:
            coverage = "" if case.verdict else perturbation.coverage(case.seen_by(perturbation))
        except InputError:  # The query has met the same fault, and the reason names it.
            coverage = ""
        return "; ".join(filter(None, [reason, coverage]))

    def finding(self, case: Case, outcome: Outcome) -> dict[str, Any]:
        """The columns that put an outcome's counterexample into words."""
        if outcome.counterexample is None or outcome.member is None or outcome.parameters is None:
            return {}
        words = one_line(outcome.member.words(outcome.parameters))
        if outcome.model is not None:
            words = ", ".join(filter(None, [words, "a change of the weights"]))
        failing = self if outcome.model is None else replace(self, model=outcome.model)
        return {"parameters": words, "becomes": failing.becomes(case, outcome.counterexample)}

    def query(self, case: Case, member: Signal) -> Query:
        """The question about one member of a set. Its graph holds on all of that member."""
        inputs = input_set(member, self.layout.to_model)
        with clock.paused(), unchanging(self.run):
            self._check_copy()
            graph = self.model_for(case).graph(inputs.shape, self._hull(member))
        # A scan has run the pieces of a recording, and their rows keep no draws or shares.
        distribution = None if case.recording else Distribution(member, inputs)
        return replace(self._query(case, inputs, graph), distribution=distribution)

    def _query(self, case: Case, inputs: InputSet, graph: Graph) -> Query:
        with clock.paused():
            self.goal.check(graph, case.selected)
        prop, dtype = self.goal.prop(case.expected, case.selected, case.outputs), case.x.dtype.type
        replayer, logits = self.replayer(case), self.goal.logits
        return Query(
            graph, inputs, prop, replayer.violates, dtype, logits, failing=replayer.failing
        )

    def _hull(self, member: Signal) -> Box:
        hull = member.box()
        return Box(self.layout.to_model(hull.lower), self.layout.to_model(hull.upper))

    def ask(
        self,
        case: Case,
        perturbation: Perturbation,
        settings: Settings,
        *,
        stages: Sequence["Stage"] = (),
        each_step: bool = False,
    ) -> Outcome:
        """Decide one sample under one perturbation.

        Args:
            case: The sample.
            perturbation: The set around it.
            settings: The method, and the time-out for the whole set.
            stages: The stages to run in place of the method's own.
            each_step: Whether each step of the output gets an answer of its own. The outcome's
                `clause_lower` and `clause_refuted` then have one entry for each step.

        Returns:
            The outcome, with its time. A refusal becomes `unknown` and any other exception `error`,
            with the reason in the note.
        """
        start, members = clock.now(), partial(case.members, perturbation)
        decide = partial(self.decide_member, case, settings, stages, each_step)
        try:
            with clock.paused():
                first = list(islice(members(), 2))
            if not first:
                raise InputError(f"{perturbation.name} gives no set for this sample")
            only_runs = settings.method == TEST or not self.has_graph
            with unchanging(self.run):
                if weight_noise(perturbation):
                    outcome = self._under_weight_noise(case, perturbation, settings, stages)
                elif len(first) == 1 and not (only_runs and first[0].point is not None):
                    outcome = decide(first[0], settings.timeout)
                else:
                    count = max(perturbation.combinations(case.seen_by(perturbation)), len(first))
                    outcome = self._decide_members(
                        case, settings, each_step, members, count, decide
                    )
                outcome = self._naming_kernels(case, outcome)
        except (UndecidedError, TooLargeError) as error:
            outcome = Outcome(note=one_line(f"{error}; {ONLY_RUNS}"))
        except UnsupportedError as error:
            outcome = Outcome(note=one_line(str(error)))
        except Exception as error:
            outcome = Outcome(note=describe(error), fixed_verdict="error")
        return replace(outcome, seconds=clock.now() - start)

    def _under_weight_noise(
        self, case: Case, perturbation: Perturbation, settings: Settings, stages: Sequence["Stage"]
    ) -> Outcome:
        raise UnsupportedError("noise on the weights is not supported here")

    def _decide_members(
        self,
        case: Case,
        settings: Settings,
        each_step: bool,
        members: Callable[[], Iterator[Signal]],
        count: int,
        decide: Callable[[Signal, float], Outcome],
    ) -> Outcome:
        """Run one point of each of about `count` members, and `decide` those that this leaves."""
        with clock.paused():
            self._check_copy()
            from starreach.studies.evidence import Evidence
            from starreach.studies.finite_sets import judge_points, run_members

        deadline = clock.Deadline(settings.timeout)
        evidence = Evidence(self.replayer(case), each_step)
        judge: Callable[[Array], Any] = partial(judge_points, evidence, has_graph=self.has_graph)
        if not self.has_graph and settings.method != TEST:
            with clock.paused():
                from starreach.studies.enumeration import CodeRunner

            runner = CodeRunner(evidence, self.layout.shape(case.x.shape), settings.slack)
            judge = runner.judge_points if runner.front.has_front_end else judge
        outcome, decided, is_final = run_members(
            evidence,
            members(),
            self.layout.to_model,
            judge,
            deadline,
            # One run says nothing of another float32 execution.
            proves=settings.arithmetic == "real",
            leaves_narrow=self.has_graph and settings.method != TEST,
        )
        if is_final:
            return outcome
        rest, left = Outcome(timed_out=True), max(count - len(decided), 1)

        def others() -> Iterator[Signal]:
            nonlocal left
            for k, member in enumerate(members()):
                left = max(left, k + 1 - len(decided))  # A user's kind may not state its count.
                if k not in decided:
                    yield member

        if not (decided and deadline.passed):
            rest = decide_union(others, left, decide, deadline.left, each_clause=each_step)
        share = (len(decided) + rest.proved_share * left) / (len(decided) + left) * (1 - gamma(4))
        both = joined([rest, outcome], each_step, math.inf)
        return replace(both, proved_share=share if count > len(decided) else 0.0)

    def enumeration(self, case: Case, member: Signal, each_step: bool = False) -> "Enumeration":
        """Prepare to run every code vector of one member, for a statically quantised model."""
        with clock.paused():
            from starreach.studies.enumeration import Enumeration
            from starreach.studies.evidence import Evidence

        evidence = Evidence(self.replayer(case), each_step)
        inputs = input_set(member, self.layout.to_model)
        with unchanging(self.run):
            return Enumeration(evidence, member, inputs, self._hull(member), self.settings.slack)

    def _tested(self, case: Case, member: Signal, each_step: bool, seconds: float) -> Outcome:
        """Run corners and draws of one member, which can refute it but proves nothing."""
        with clock.paused():
            from starreach.engines.findings import SAMPLING
            from starreach.engines.sampling import Sampler
            from starreach.studies.evidence import TEST_POINTS, Evidence

        evidence = Evidence(self.replayer(case), each_step)
        inputs = input_set(member, self.layout.to_model)
        sampler = Sampler(
            Distribution(member, inputs), case.x.dtype.type, evidence.replayer.failing
        )
        evidence.sample(sampler, member, clock.Deadline(seconds), TEST_POINTS)
        return replace(evidence.outcome(SAMPLING, complete=False), draws=sampler.draws)

    def _naming_kernels(self, case: Case, outcome: Outcome) -> Outcome:
        """Add to a counterexample's note the kernel sets under which it fails."""
        if outcome.counterexample is None or len(self.replayer(case).kernel_sets) == 1:
            return outcome
        names = ", ".join(map(str, self.replayer(case).wrong_outputs(outcome.counterexample)))
        notes = filter(None, [outcome.note, f"it fails under these kernels: {names}"])
        return replace(outcome, note="; ".join(notes))

    def decide_member(
        self,
        case: Case,
        settings: Settings,
        stages: Sequence["Stage"],
        each_step: bool,
        member: Signal,
        seconds: float,
    ) -> Outcome:
        """Decide one member of a set, within these seconds. See `ask` for the other arguments."""
        settings, goal = replace(settings, timeout=seconds), cast(Decision, self.goal)
        if settings.method == TEST or (stages and not self.has_graph):
            return self._tested(case, member, each_step, seconds)
        if not self.has_graph:
            deadline = clock.Deadline(seconds)
            return self.enumeration(case, member, each_step).decide(deadline)
        try:
            query = self.query(case, member)
        except UndecidedError as error:
            outcome = self._refutation(case, member, settings, error)
        else:
            if each_step:
                steps = goal.clause_steps(case.expected)
                wrong_steps = self.replayer(case).wrong_steps
                query = replace(query, broken=lambda x: wrong_steps(x)[steps])
            outcome = self._cross_check(case, member, query, each_step).decide(settings, stages)
        outcome = self._located(case, member, outcome)
        return self._by_step(case, outcome) if each_step else outcome

    def _cross_check(
        self, case: Case, member: Signal, query: Query, each_step: bool = False
    ) -> CrossCheck:
        sample = self.layout.to_model(case.x)
        return CrossCheck(
            query,
            partial(self._execute, case, query.graph),
            partial(self._contradicts, case, each_step),
            sample=sample if self._hull(member).contains(sample) else None,
            has_runtime=self.model.has_runtime,
            pcm_step=case.pcm_step,
        )

    def two_sided(self, case: Case, member: Signal) -> tuple[Query, Property]:
        """The query for one member, and the ways to fail, both with room for the model's rounding.

        Raises:
            UnsupportedError: The runtime cross-check doubts the graph on this member.
        """
        query = self.query(case, member)
        failures = self.goal.failures(case.expected, case.selected, case.outputs)
        check = self._cross_check(case, member, query)
        holds, failures = check.with_clearance([query.prop, failures], self.settings)
        if doubt := check.doubt():
            raise UnsupportedError(doubt)
        return replace(query, prop=holds), failures

    def _execute(self, case: Case, graph: Graph, points: Array) -> list[Execution]:
        """Run the deployed model at each point. For our own layers, the graph is that model."""
        model = self.model_for(case)
        with unchanging(self.run):
            if model.has_runtime:
                executions: list[Execution] = []
                for kernels in self.replayer(case).kernel_sets:
                    with under(kernels):
                        run = model.run_batch(points)
                    executions += map(Execution, points, run.output, run.logits)
                return executions
            own = is_ours(model)
            outputs = graph.evaluate(points) if own else [model.replay(x, False) for x in points]
        return [Execution(x, y, y) for x, y in zip(points, outputs, strict=True)]

    def _contradicts(self, case: Case, each_step: bool, _: Array, y: Array, lower: Floats) -> bool:
        """Whether the deployed output y breaks the goal where the clause bounds claim it holds."""
        selected, goal = np.asarray(y, np.float64).ravel()[case.selected], cast(Decision, self.goal)
        if not each_step:
            return self.goal.broken(case.expected, selected)
        proved = goal.step_margins(case.expected, lower) > 0
        return bool((goal.wrong_steps(case.expected, selected) & proved).any())

    def _by_step(self, case: Case, outcome: Outcome) -> Outcome:
        """Turn the outcome's entries for each clause into entries for each step."""
        goal, lower = cast(Decision, self.goal), outcome.clause_lower
        refuted = np.zeros(len(case.expected.counted), bool)
        if outcome.clause_refuted is not None:
            refuted[goal.clause_steps(case.expected)[outcome.clause_refuted]] = True
        if outcome.counterexample is not None:
            refuted |= self.replayer(case).wrong_steps(outcome.counterexample)
        margins = None if lower is None else goal.step_margins(case.expected, lower)
        return replace(outcome, clause_lower=margins, clause_refuted=refuted)

    def _located(self, case: Case, member: Signal, outcome: Outcome) -> Outcome:
        """Give any counterexample the model's input shape, its member and its parameters."""
        if (x := outcome.counterexample) is None:
            return outcome
        theta = np.empty(0) if outcome.parameters is None else outcome.parameters
        x = x.reshape(self.layout.shape(case.x.shape))
        return replace(outcome, counterexample=x, parameters=theta, member=member)

    def _replay(self, case: Case, x: Array, theta: Floats) -> Outcome | None:
        return Outcome(-np.inf, "replay", x, parameters=theta) if self.violates(case)(x) else None

    def _refutation(
        self, case: Case, member: Signal, settings: Settings, why: UndecidedError
    ) -> Outcome:
        """Look for a counterexample in a member that has no graph, and raise `why` if none is."""
        with clock.paused():
            from starreach.engines.decide import decide

        inputs = input_set(member, self.layout.to_model)

        def attack(graph: Graph, seconds: float) -> Outcome | None:
            outcome = decide(self._query(case, inputs, graph), replace(settings, timeout=seconds))
            if (x := outcome.counterexample) is None:
                return None
            return Outcome(-np.inf, outcome.stage, x, parameters=outcome.parameters)

        found = find_counterexample(
            inputs,
            case.x.dtype.type,
            settings.timeout,
            replay=partial(self._replay, case),
            graph_at=self.model_for(case).graph_at,
            attack=attack,
        )
        if found is None:
            raise why
        return found
