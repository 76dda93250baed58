"""From a model, data, perturbations and options to exactly what will be proved.

`VerificationProblem` calls the other modules of this folder in turn: it prepares the inputs,
selects the outputs, builds the specification, and runs each sample without noise. Whatever is wrong
or unsettled in the input shows here, before the first query and before any file is made.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from starreach.base import spool
from starreach.base.arrays import Array, Ints
from starreach.base.errors import InputError, MismatchError, NoBoundError, UnsupportedError
from starreach.claims import input_preparation
from starreach.claims.cases import Case
from starreach.claims.claim import Claim, model_facts, recorded_settings, set_facts
from starreach.claims.input_preparation import naming
from starreach.claims.options import VerifyOptions
from starreach.claims.output_selection import (
    check_are_classes,
    ends_in_stream,
    find_frame_axis,
    find_step_axis,
)
from starreach.claims.pieces import DividedRecording, piece_windows, short_length
from starreach.claims.specification import ClassSpecification, ValueSpecification
from starreach.claims.stream_steps import check_stream_step
from starreach.engines.settings import TEST, Settings
from starreach.importers import load_model
from starreach.ir.nodes import Graph
from starreach.model.base import Model
from starreach.model.layout import runs_along_features
from starreach.model.quantised import is_enumerable
from starreach.model.runtimes import ONLY_RUNS, has_graph, opaque_graph, with_runtime
from starreach.model.stream import Stream
from starreach.model.trace_cache import graph_digest, snapshot, unchanging
from starreach.perturbations import Perturbation
from starreach.perturbations.whole import WholeSample
from starreach.properties.decisions import Detector

#: The number of lengths at which a model with a user's own code is traced for its digest.
TRACED_LENGTHS = 4
#: From this many samples on, an accuracy near chance is no accident.
_ENOUGH_SAMPLES = 20


class VerificationProblem:
    """A model and its data, made ready for queries.

    Args:
        model: A `Model`, or what `load_model` takes.
        data: A `Dataset`, or what `load_dataset` takes.
        perturbations: The sets around each sample.
        options: How to read the two, and what to prove.
        settings: The method.
        divides: Whether the caller can decide a stream's recording in pieces. Only then may a case
            have a `recording`.

    Attributes:
        perturbations: Those given, tied to the data and its full scale.
        cases: The chosen samples, each with what it is held to.
        step_axis: The axis of the output that counts steps, if it has one.
        by_step: Whether each step of the output gets a verdict of its own.
        traces: For a model with a user's own code, some inputs and the digest of each one's graph.
        run: The model is taken not to change while this object is in use.
        remarks: What the runs without noise showed, and how the data was read.
        warnings: Why that reading may be wrong.

    Raises:
        InputError: The input cannot be used, or it allows several readings. The message names the
            options to choose from.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        perturbations: Iterable[Perturbation],
        options: VerifyOptions,
        settings: Settings,
        *,
        divides: bool = False,
    ) -> None:
        self.options, self.settings = options, settings
        model = model if isinstance(model, Model) else load_model(model)
        model = with_runtime(model, options.kernels, options.input_rounding)
        extras = model.for_data(None).sample_inputs
        self.data = input_preparation.data_for(data, options, extras, model=model)
        model = model.for_data(self.data.extras)
        self.model: Model = input_preparation.along_recordings(model, self.data, options)
        if settings.arithmetic == "float32" and self.model.dtype is np.float16:
            raise InputError("the model runs in float16, which float32 arithmetic does not cover")
        if self.model.picks_class and (options.band or not options.classifies):
            raise InputError(
                "the model's output is a class, from an ArgMax, so a threshold, tolerance or "
                "property has no scores to be about; export them, and name them with `output=`"
            )
        never = options.never is not None and ends_in_stream(self.model)
        self.by_step = options.every_step or never
        self._divides = divides and self.by_step and isinstance(self.model, Stream)
        self.remarks: list[str] = []
        self.warnings: list[str] = []
        self.run = object()
        with unchanging(self.run):
            chosen = self._prepare_inputs()
            graph = self._specify(chosen)
            self.traces = [] if snapshot(self.model) is not None else self._trace()
            self._run_without_noise(chosen)
            self._prepare_sets(perturbations, graph)
        self._judge_accuracy()

    def _prepare_inputs(self) -> list[int]:
        """Fit the data to the model, and return the positions of the chosen samples."""
        options, shapes_only = self.options, self.model.given(None)
        self.data, self.sample_rate = input_preparation.fitted(shapes_only, self.data, options)
        self.layout = input_preparation.choose_layout(shapes_only, self.data, options.layout)
        if names := self.data.feature_names:
            self.remarks.append(f"features: {', '.join(names)}")
        return input_preparation.chosen_samples(len(self.data), options.samples)

    def _specify(self, chosen: list[int]) -> Graph:
        """Settle the steps of the output and the goal, and return the longest sample's graph."""
        options, data, layout = self.options, self.data, self.layout
        shapes_only = self.model.given(None)
        by_length = sorted(chosen, key=lambda i: len(data.sequences[i]))
        shortest, longest = by_length[0], by_length[-1]
        with naming(data, longest):  # It meets any limit first.
            graph = self._graph(self._model_for(longest), layout.to_model(self._cast(longest)))
        check_stream_step(shapes_only, layout, graph, self._cast(shortest))
        self.step_axis: int | None = 0
        self._frame_axis = None
        if not ends_in_stream(self.model):
            with naming(data, shortest):
                x = self._cast(shortest)
                self.step_axis = find_step_axis(shapes_only, graph, x, layout, options)
        elif not has_graph(self.model):
            check_are_classes(graph, options)
        elif options.classifies and (axis := find_frame_axis(graph, layout)):
            self._frame_axis = axis
            self.remarks.append(f"each window decides {graph.output.shape[axis]} steps")
        self._specification = specification = (
            self._class_specification(longest, graph)
            if options.classifies
            else ValueSpecification(data, self.step_axis, options)
        )
        self.goal, self.labels = specification.goal, specification.labels
        self.decided_names = specification.decided_names
        self.remarks += specification.remarks
        self.warnings += specification.warnings
        if self.labels is None and options.around != "target":
            self._ask_for_rate("no labels confirm it")
        return graph

    def _graph(self, model: Model, x: Array) -> Graph:
        """Trace the model at x. If it has no graph and the method needs none, stand one in."""
        settings = self.settings
        try:
            return model.graph_at(x)
        except UnsupportedError as error:
            if isinstance(error, MismatchError) or not model.has_runtime:
                raise
            if settings.method != TEST and not is_enumerable(model):
                reason = str(error).removesuffix(f"; {ONLY_RUNS}")
                raise type(error)(f"{reason}; {ONLY_RUNS}") from None
        if settings.method not in ("auto", TEST) or settings.arithmetic != "real":
            raise NoBoundError(
                "the model is quantised, so it has no bounds; leave `method=` and `arithmetic=` "
                f"out to run every input that a set can give it, or else {ONLY_RUNS}"
            )
        return opaque_graph(model, x)

    def _class_specification(self, i: int, graph: Graph) -> ClassSpecification:
        """`graph` is sample i's. It may show only one side of a comparison, such as a constant."""

        def specify(graph: Graph) -> ClassSpecification:
            given = self.model, graph, self.data, self.step_axis, self.options, self.settings
            specification = ClassSpecification(*given, frame_axis=self._frame_axis)
            specification.goal = replace(specification.goal, ties_fail=not has_graph(self.model))
            return specification

        try:
            return specify(graph)
        except InputError:
            with suppress(UnsupportedError):
                graph = self._model_for(i).graph(graph.input_shape)
        return specify(graph)

    def _ask_for_rate(self, why: str) -> None:
        """Stop if the clips' own rate is all that says which rate the model expects."""
        data = self.data
        is_audio = data.recordings is not None or data.sequences[0].ndim == 1
        stated = input_preparation.stated_rate(self.model, data) or self.options.sample_rate
        if (rate := data.sample_rate) and is_audio and not stated:
            raise InputError(
                f"the model states no sample rate, and {why}; give the rate that it was trained "
                f"at, as in `sample_rate={rate}` if that is the rate of these clips"
            )

    def _cast(self, i: int) -> Array:
        """Return sample i in the model's type, or only its start if it is long and is divided."""
        x = self.data.sequences[i]
        if self._divides and isinstance(self.model, Stream):
            x = spool.excerpt(x, 0, short_length(self.model, x[0].size, self.options.average))
        return input_preparation.cast(x, self.model, self.layout)

    def _division(self, i: int, x: Array, output: Array) -> DividedRecording | None:
        """Say how sample i is divided, if it is. `x` is from `_cast`, and `output` is for x."""
        stream, specification = self._model_for(i), self._specification
        whole = self.data.sequences[i]
        if not (self._divides and isinstance(stream, Stream)):
            return None
        assert isinstance(specification, ClassSpecification)
        goal, table = specification.goal, specification.scores_of(output.shape)
        frames = len(table) // len(output)
        has_memory = isinstance(goal, Detector) and goal.stream and goal.off < goal.on
        is_sequential = has_memory or bool(stream.first_states(x.shape[1:]))
        size, is_short = piece_windows(stream, x[0].size, goal.average), len(x) == len(whole)
        if is_short and (is_sequential or len(output) <= size):
            return None
        input_preparation.cast(np.array([spool.peak(whole)]), stream, self.layout)
        recording = DividedRecording(
            WholeSample(whole, stream.dtype),
            stream.window,
            stream.hop,
            stream.pad,
            table=table[:frames],
            outputs=output[0].size,
            size=size,
            lead=-(-(goal.average - 1) // frames),
            is_sequential=is_sequential,
            is_short=is_short,
        )
        return replace(recording, labels=specification.labels_of(i, recording.steps)[0])

    def _extras(self, i: int) -> dict[str, Array]:
        return {name: self.data.extras[name][i] for name in self.model.sample_inputs}

    def _model_for(self, i: int) -> Model:
        return self.model.given(self._extras(i))

    def _output(self, i: int, x: Array) -> Array:
        return np.asarray(self._model_for(i).replay(self.layout.to_model(x), logits=False))

    def _trace(self) -> list[tuple[Array, str]]:
        """A user's code may read weights from anywhere, so only its graphs tell two models apart.

        The samples are from all the data, so that the digest does not depend on the chosen ones.
        """
        _, samples = np.unique(list(map(len, self.data.sequences)), return_index=True)
        traces = []
        for k in np.unique(np.linspace(0, len(samples) - 1, TRACED_LENGTHS).astype(int)):
            with suppress(InputError):  # If that sample is chosen, it is named then.
                x = self.layout.to_model(self._cast(int(samples[k])))
                traces.append((x, graph_digest(self.model.given(None).graph_at(x))))
        return traces

    def _run_without_noise(self, chosen: list[int]) -> None:
        """Make the cases, and check the order of the classes against the model's answers."""
        data, specification = self.data, self._specification
        self.cases: list[Case] = []
        answers: dict[int, Ints] = {}
        for i in chosen:
            with naming(data, i):
                output = self._output(i, x := self._cast(i))
                recording = self._division(i, x, output)
                steps = {"steps": recording.steps} if recording else {}
                case = Case(
                    sample=i,
                    name=data.names[i],
                    x=x,
                    extras=self._extras(i),
                    pcm_step=0.0 if data.pcm_steps is None else float(data.pcm_steps[i]),
                    rate=self.sample_rate,
                    flat=x.ndim > data.sequences[i].ndim,
                    outputs=output.size,
                    recording=recording,
                    **vars(specification.expect(i, output, **steps)),
                )
            self.cases.append(case)
            if isinstance(specification, ClassSpecification) and case.verdict != "error":
                answers[i] = specification.answers(output)
        if isinstance(specification, ValueSpecification):
            self.remarks += filter(None, [specification.regression_error()])
            return
        for i in specification.labelling.further_evidence(answers):
            with suppress(InputError):  # A fault in a sample that is not chosen stops nothing.
                answers[i] = specification.answers(self._output(i, self._cast(i)))
        specification.labelling.check_order(answers)

    def _prepare_sets(self, perturbations: Iterable[Perturbation], graph: Graph) -> None:
        """Tie the perturbations to the data, and try each on every sample at its largest ε."""
        options, data, layout = self.options, self.data, self.layout
        self.perturbations = [
            each.bound(data.sequences, self.sample_rate, options.full_scale, data.feature_names)
            for each in perturbations
        ]
        about = [each.description for each in self.perturbations]
        if options.full_scale is not None and about and not any(each.audio for each in about):
            raise InputError("`full_scale=` is for the audio kinds, such as gain; leave it out")
        if options.layout is None and self.sample_rate is None:
            input_preparation.check_time_axis(self.model, data, layout, self.perturbations)
        by_feature = any(each.by_feature for each in about)
        if by_feature and options.layout and runs_along_features(layout, graph):
            self.warnings.append(
                f'the model runs along the axis that `layout="{layout}"` calls the features, so '
                "the perturbations take steps for features; store samples as [time, feature]"
            )
        largest = {(p.name, p.options): p for p in sorted(self.perturbations, key=lambda p: p.eps)}
        for case in self.cases:
            with naming(data, case.sample):
                for perturbation in largest.values():
                    # This also takes the measurements that a set needs of a whole recording.
                    part = case.recording and case.cut(case.recording.piece(0, 1), perturbation)
                    if member := next((part or case).members(perturbation), None):
                        member.box()  # It refuses an infinite set.

    def _judge_accuracy(self) -> None:
        """Say how many samples are right without noise, and doubt a result that is near chance."""
        cases = [case for case in self.cases if case.recording is None or case.recording.is_short]
        if long := len(self.cases) - len(cases):
            self.remarks.append(f"long recordings, which are run piece by piece: {long}")
        if not (count := len(cases)):
            return
        right = sum(case.verdict is None for case in cases)
        compared = self.labels is not None or self.options.around == "target"
        what = "right" if compared else "meeting the goal"
        self.remarks.append(
            f"{what} without noise: {right} of {count} ({100 * right / count:.1f}%)"
        )
        if self.labels is None:
            return
        if self.options.every_step:
            steps = np.concatenate([case.expected.counted for case in cases])
            self.remarks.append(f"steps right without noise: {steps.sum()} of {len(steps)}")
            return
        chance = 1 / len(self.labels.names)
        near_chance = right / count <= chance + (1 - chance) / 5
        # On unbalanced data, one answer to everything scores well above 1/classes.
        constant = len({case.predicted for case in cases}) == 1 and right < count
        enough = count >= _ENOUGH_SAMPLES
        if (near_chance and (count >= 5 or not right)) or (constant and enough):
            finding = f"the clean accuracy, {100 * right / count:.1f}%, is near chance"
            if enough:
                self._ask_for_rate(finding)
            self.warnings.append(
                f"{finding}; check the layout (`layout=`), the order of the labels (`classes=`) "
                "and the scaling of the data"
            )

    def step_seconds(self) -> list[float] | None:
        """For a stream on audio, return when its first window ends, and the time between two."""
        model, rate = self.model, self.sample_rate
        if self._frame_axis or not (rate and isinstance(model, Stream)):
            return None
        return [(model.window - model.pad) / rate, model.hop / rate]

    def claim(self, command: str, precision: float | None = None) -> Claim:
        """Return what a run of this problem proves.

        Args:
            command: "verify", or "radius", for which a perturbation's ε is only a first guess.
            precision: That of `radius`.
        """
        step, traced = self.options.output_step, "".join(digest for _, digest in self.traces)
        goal = self._specification.words + ("" if step is None else f" at step {step}")
        if (count := self.options.average) > 1:
            goal += f", on the mean scores of the last {count} steps (at first, of all so far)"
        claim = Claim(
            kind=command,
            **model_facts(self.model.provenance(), self.model.digest()),
            trace_sha256=hashlib.sha256(traced.encode()).hexdigest() if traced else None,
            data_sha256=self.data.digest(self.model.sample_inputs),
            samples=len(self.data),
            conversions=list(self.data.conversions),
            sample_rate=self.sample_rate,
            layout=self.layout.axes,
            classes=list(self.labels.names) if self.labels else None,
            goal=goal,
            threshold=self._specification.threshold,
            sets=set_facts(self.perturbations, sized=command != "radius"),
            settings=recorded_settings(self.settings),
            precision=precision,
        )
        # A claim must equal its stored copy, which has no tuples and no numpy types.
        return Claim.from_json(json.loads(json.dumps(claim.to_json(), default=lambda v: v.item())))
