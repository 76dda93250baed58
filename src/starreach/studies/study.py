"""A model and data made ready for queries: layout, goal, and each sample's run without noise.

All that can be wrong with the input shows here, before the first query and before any file is made.
"""

import hashlib
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.claims import input_preparation as feeding
from starreach.claims.cases import Case
from starreach.claims.claim import Claim, recorded_settings
from starreach.claims.options import Options
from starreach.claims.output_selection import ends_in_stream, find_frame_axis, find_step_axis
from starreach.claims.specification import ClassSpecification, ValueSpecification
from starreach.claims.stream_steps import check_chunk
from starreach.engines.settings import Settings
from starreach.importers import load_model
from starreach.ir.nodes import Graph
from starreach.layers.stream import Stream
from starreach.model.base import Model
from starreach.model.layout import runs_along_features
from starreach.model.trace_cache import graph_digest, snapshot, unchanging
from starreach.perturbations import Perturbation, described
from starreach.studies.context import Context, TraceDigest

#: The lengths at which a model with a user's own code is traced for its folder's digest.
TRACED_LENGTHS = 4


class Study:
    """`remarks` say how the input was read, and `warnings` why that may be wrong."""

    def __init__(
        self,
        model: Any,
        data: Any,
        perturbations: Iterable[Perturbation],
        options: Options,
        settings: Settings,
    ) -> None:
        self.options = options
        model = model if isinstance(model, Model) else load_model(model)
        self.data = feeding.data_for(data, options, model.for_data(None).sample_inputs)
        self.model: Model = model.for_data(self.data.extras)
        self.sample_rate = feeding.sample_rate(self.model, self.data, options.sample_rate)
        if settings.arithmetic == "float32" and self.model.dtype is np.float16:
            raise InputError("the model runs in float16, which float32 arithmetic does not cover")
        if self.model.picks_class and (options.band or not options.classifies):
            raise InputError(
                "the model's output is a class, from an ArgMax, so a threshold, tolerance or "
                "property has no scores to be about; export them, and name them with `output=`"
            )
        self.remarks: list[str] = []
        self.warnings: list[str] = []
        self._run = object()
        with unchanging(self._run):
            self._prepare(list(perturbations), settings)
        self._judge_accuracy()

    def _prepare(self, perturbations: list[Perturbation], settings: Settings) -> None:
        options, data, shapes_only = self.options, self.data, self.model.given(None)
        self.layout = layout = feeding.choose_layout(shapes_only, data, options.layout)
        self.remarks.append(f"layout: {layout}")
        if data.feature_names:
            self.remarks.append(f"features: {', '.join(data.feature_names)}")
        if self.model.sample_inputs:
            self.remarks.append(f"inputs from the data: {', '.join(self.model.sample_inputs)}")

        chosen = feeding.chosen_samples(len(data), options.samples)
        # The longest sample meets any limit first.
        by_length = sorted(chosen, key=lambda i: len(data.sequences[i]))
        with feeding.naming(data, longest := by_length[-1]):
            graph = self._model_for(longest).graph_at(layout.to_model(self._cast(longest)))
            self.warnings += filter(None, [check_chunk(shapes_only, layout, graph)])
        #: The axis of the output that counts steps, if it has one.
        self.step_axis: int | None = 0
        self._frame_axis = None
        if not ends_in_stream(self.model):
            with feeding.naming(data, by_length[0]):
                x = self._cast(by_length[0])
                self.step_axis = find_step_axis(shapes_only, graph, x, layout, options)
        elif options.classifies and (axis := find_frame_axis(graph, layout)):
            self._frame_axis = axis
            self.remarks.append(f"each window decides {graph.output.shape[axis]} steps")
        self._aim = (
            self._class_aim(longest, graph, settings)
            if options.classifies
            else ValueSpecification(data, self.step_axis, options)
        )
        self.goal, self.labels = self._aim.goal, self._aim.labels
        self.remarks += self._aim.remarks
        self.warnings += self._aim.warnings
        self._traces = [] if snapshot(self.model) is not None else self._trace()
        self.context = Context(
            self.model,
            layout,
            self.goal,
            settings,
            class_names=self._aim.decided_names,
            trace=next(iter(self._traces), None),
            run=self._run,
        )

        largest = {(p.name, p.options): p for p in sorted(perturbations, key=lambda p: p.eps)}
        by_feature = any(described(p).by_feature for p in perturbations)
        if by_feature and options.layout and runs_along_features(layout, graph):
            self.warnings.append(
                f'the model runs along the axis that `layout="{layout}"` calls the features, so '
                "the perturbations take steps for features; store samples as [time, feature]"
            )
        self.cases: list[Case] = []
        for i in chosen:
            with feeding.naming(data, i):
                self.cases.append(self._case(i))
                for perturbation in largest.values():
                    if member := next(self.cases[-1].members(perturbation), None):
                        member.box()  # refuses an infinite set

    def _class_aim(self, i: int, graph: Graph, settings: Settings) -> ClassSpecification:
        """`graph` is sample i's. It may show only one side of a comparison, such as a constant."""

        def aim(graph: Graph) -> ClassSpecification:
            given = self.model, graph, self.data, self.step_axis, self.options, settings
            return ClassSpecification(*given, frame_axis=self._frame_axis)

        try:
            return aim(graph)
        except InputError:
            with suppress(UnsupportedError):
                graph = self._model_for(i).graph(graph.input_shape)
        return aim(graph)

    def _cast(self, i: int) -> Array:
        return feeding.cast(self.data.sequences[i], self.model, self.layout)

    def _extras(self, i: int) -> dict[str, Array]:
        return {name: self.data.extras[name][i] for name in self.model.sample_inputs}

    def _model_for(self, i: int) -> Model:
        return self.model.given(self._extras(i))

    def _trace(self) -> list[TraceDigest]:
        """A user's code may read weights from anywhere, so only its graphs tell two models apart.

        The samples are from all the data, so that the digest does not depend on the chosen ones.
        """
        _, samples = np.unique(list(map(len, self.data.sequences)), return_index=True)
        traces = []
        for k in np.unique(np.linspace(0, len(samples) - 1, TRACED_LENGTHS).astype(int)):
            try:
                x = self.layout.to_model(self._cast(int(samples[k])))
                traces.append(TraceDigest(x, graph_digest(self.model.given(None).graph_at(x))))
            except InputError:
                continue  # If that sample is chosen, it is named then.
        return traces

    def _case(self, i: int) -> Case:
        x, data = self._cast(i), self.data
        output = np.asarray(self._model_for(i).replay(self.layout.to_model(x), logits=False))
        return Case(
            sample=i,
            name=data.names[i],
            x=x,
            extras=self._extras(i),
            pcm_step=0.0 if data.pcm_steps is None else float(data.pcm_steps[i]),
            rate=self.sample_rate,
            flat=x.ndim > data.sequences[i].ndim,
            outputs=output.size,
            **vars(self._aim.expect(i, output)),
        )

    def _judge_accuracy(self) -> None:
        count = len(self.cases)
        right = sum(case.verdict is None for case in self.cases)
        self.remarks.append(f"right without noise: {right} of {count} ({100 * right / count:.1f}%)")
        if self.labels is None:
            return
        if self.options.every_step:
            steps = np.concatenate([case.expected.counted for case in self.cases])
            self.remarks.append(f"steps right without noise: {steps.sum()} of {len(steps)}")
            return
        chance = 1 / len(self.labels.names)
        near_chance = right / count <= chance + (1 - chance) / 5
        # On unbalanced data, one answer to everything scores well above 1/classes.
        constant = len({case.predicted for case in self.cases}) == 1 and right < count
        if (near_chance and (count >= 5 or not right)) or (constant and count >= 20):
            self.warnings.append(
                f"the clean accuracy, {100 * right / count:.1f}%, is near chance; check the layout "
                "(`layout=`), the order of the labels (`classes=`) and the scaling of the data"
            )

    def announce(self) -> None:
        if self.options.progress:
            print(*self.remarks, sep="\n", flush=True)
        for warning in self.warnings:
            warnings.warn(warning, stacklevel=4)

    def step_seconds(self) -> list[float] | None:
        """Of a stream on audio: when its first window ends, and the time from one to the next."""
        model, rate = self.model, self.sample_rate
        if self._frame_axis or not (rate and isinstance(model, Stream)):
            return None
        return [(model.window - model.pad) / rate, model.hop / rate]

    def claim(self, command: str, precision: float | None = None) -> Claim:
        """Return what the command `verify` or `radius` proves in this study."""
        step = self.options.output_step
        traced = "".join(trace.digest for trace in self._traces)
        return Claim(
            kind=command,
            model_digest=self.model.digest(),
            trace_sha256=hashlib.sha256(traced.encode()).hexdigest() if traced else None,
            data_sha256=self.data.digest(self.model.sample_inputs),
            samples=len(self.data),
            sample_rate=self.sample_rate,
            layout=self.layout.axes,
            classes=list(self.labels.names) if self.labels else None,
            goal=self._aim.words + ("" if step is None else f" at step {step}"),
            threshold=self._aim.threshold,
            settings=recorded_settings(self.context.settings),
            precision=precision,
        )
