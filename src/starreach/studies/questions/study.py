"""A model and data made ready for queries: layout, labels, and each sample's run without noise.

All that can be wrong with the input shows here, before the first query and before any file is made.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from starreach import __version__
from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError, UnsupportedError
from starreach.datasets import LabelMap, load_dataset, map_labels
from starreach.datasets.audio import check_format
from starreach.engines.settings import Settings
from starreach.graph.nodes import Graph
from starreach.importers import load_model
from starreach.layers.chunks import check_chunk, stream_advice
from starreach.layers.layout import Layout, resolve_layout, runs_along_features
from starreach.layers.model import Model, real_array
from starreach.specs.box import Box
from starreach.specs.perturbations import FRACTIONS, Perturbation
from starreach.studies.folders.folder import FORMAT
from starreach.studies.questions.cases import Case, Context
from starreach.studies.questions.goals import Goal, Holds, SameClass, Within, answer
from starreach.studies.questions.options import Options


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
        self.data = load_dataset(data, regression=options.tolerance is not None)
        self.model: Model = model if isinstance(model, Model) else load_model(model)
        self.goal = self._choose_goal()
        self._check_rate()
        if settings.arithmetic == "float32" and self.model.dtype is np.float16:
            raise InputError("the model runs in float16, which float32 arithmetic does not cover")
        self.layout = self._choose_layout()
        self.remarks = [f"layout: {self.layout}"]
        if self.data.feature_names:
            self.remarks.append(f"features: {', '.join(self.data.feature_names)}")
        self.warnings: list[str] = []

        chosen = self._chosen()
        # The longest sample meets any limit first.
        by_length = sorted(chosen, key=lambda i: len(self.data.sequences[i]))
        with self._naming(by_length[-1]):
            graph = self.model.graph_at(self.layout.to_model(self._cast(by_length[-1])))
            self.remarks += filter(None, [check_chunk(self.model, self.layout, graph)])
        with self._naming(by_length[0]):
            x = self._cast(by_length[0])
            y = self._replay(x)
        #: The axis of the output that counts steps, if it has one.
        self.step_axis = self._find_step_axis(x, y)
        if isinstance(self.goal, SameClass) and self.watched(y.shape).size == 1:
            self.goal = SameClass(self._threshold(graph, y))
        self.context = Context(self.model, self.layout, self.goal, graph.head, settings)
        self.labels = self._map_labels(y)

        largest = {(p.name, p.options): p for p in sorted(perturbations, key=lambda p: p.eps)}
        by_feature = any(name in FRACTIONS for name, _ in largest)
        if by_feature and options.layout and runs_along_features(self.layout, graph):
            self.warnings.append(
                f'the model runs along the axis that `layout="{self.layout}"` calls the features, '
                "so the perturbations take steps for features; store samples as [time, feature]"
            )
        self.cases: list[Case] = []
        for i in chosen:
            with self._naming(i):
                self.cases.append(self._case(i))
                for perturbation in largest.values():
                    perturbation.box(self.cases[-1].x)
        self._judge_accuracy()

    def _choose_goal(self) -> Goal:
        options = self.options
        if options.tolerance is None and options.around != "output":
            raise InputError("`around=` needs `tolerance=`")
        if options.prop is not None:
            if options.tolerance is not None:
                raise InputError("give a tolerance or a property, not both")
            return Holds(options.prop)
        if options.tolerance is not None:
            if self.data.targets is None and self.data.class_names is None:
                # Whole numbers, such as cycles left, load as labels.
                self.data = load_dataset(self.data, targets=self.data.labels)
            if options.around == "target" and self.data.targets is None:
                raise InputError("the data has no targets for the tolerance to lie around")
            return Within(real_array(options.tolerance, "the tolerance"), options.around)
        if self.data.labels is None and self.data.targets is not None:
            raise InputError(
                "the data has real-valued targets, not class labels; for a regression, say how "
                "far the output may move with `tolerance=`"
            )
        return SameClass()

    def _check_rate(self) -> None:
        stated, given = self.model.sample_rate, self.options.sample_rate
        if given is not None and given <= 0:
            raise InputError(f"the sample rate must be above 0, not {given}")
        if stated and given and stated != given:
            raise InputError(f"the model states a sample rate of {stated} Hz, not {given} Hz")
        check_format(self.data, stated or given)
        waveforms = self.data.sequences[0].ndim == 1
        self.sample_rate = self.data.sample_rate or (stated or given if waveforms else None)

    def _choose_layout(self) -> Layout:
        shapes = [x.shape for x in self.data.sequences]
        try:
            return resolve_layout(self.model, shapes, self.options.layout)
        except InputError as error:
            if isinstance(error, UnsupportedError):
                raise
            if advice := stream_advice(self.model, shapes):
                raise InputError(f"{error}{advice}") from error
            if names := self.data.feature_names:
                raise InputError(
                    f"{error}; the feature columns are {', '.join(names)}, and `features=` chooses "
                    "others"
                ) from error
            if self.data.sample_rate and len(shapes[0]) == 2:
                raise InputError(f"the clips have {shapes[0][1]} channels: {error}") from error
            if self.data.sample_rate and any({*"tf"} <= {*axes} for axes in self.model.layouts()):
                raise InputError(
                    f"{error}; the data is audio, so put an MFCC before the model (`MFCC.before`)"
                ) from error
            raise

    def _chosen(self) -> list[int]:
        every, samples = range(len(self.data)), self.options.samples
        try:
            at = slice(None) if samples is None else samples
            chosen = np.unique(np.array(every)[at if isinstance(at, slice) else list(at)])
        except (IndexError, TypeError, ValueError):
            raise InputError(
                f"the samples must be among 0 to {every[-1]}, as a list, a slice or a mask"
            ) from None
        if not chosen.size:
            raise InputError(f"none of the {len(every)} samples is chosen")
        return [int(i) for i in chosen]

    @contextmanager
    def _naming(self, i: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            name = "" if self.data.names[i] == str(i) else f" ({self.data.names[i]})"
            raise type(error)(f"sample {i}{name}: {error}") from error

    def _cast(self, i: int) -> Array:
        with np.errstate(over="ignore"):
            x = self.data.sequences[i].astype(self.model.dtype, copy=False)
        if not np.isfinite(x).all():
            raise InputError(f"a value is too large for the model's input type, {x.dtype}")
        return x if x.ndim > 1 or "t" in self.layout.axes else x[None]

    def _replay(self, x: Array) -> Array:
        return np.asarray(self.model.replay(self.layout.to_model(x), logits=self.goal.logits))

    def _find_step_axis(self, x: Array, y: Array) -> int | None:
        try:
            longer = (
                self._replay(np.concatenate([x, x])).shape if "t" in self.layout.axes else y.shape
            )
            grown = [k for k, (a, b) in enumerate(zip(y.shape, longer, strict=False)) if a != b]
            return grown[0] if grown else None
        except InputError:
            # The length is fixed, so only the shape can tell.
            axes = [k for k, size in enumerate(y.shape) if size > 1]
            steps = [k for k in axes if y.shape[k] == len(x)]
            lone_is_steps = self.options.output_step is not None or not (
                self.goal.logits or x.ndim == 1
            )
            return steps[0] if steps and (len(axes) > 1 or lone_is_steps) else None

    def watched(self, shape: tuple[int, ...]) -> Ints:
        """The flat positions of the outputs that the goal is about, with no unit axis."""
        positions: Ints = np.arange(int(np.prod(shape))).reshape(shape)
        step = self.options.output_step
        if step is not None:
            if self.step_axis is None:
                raise InputError(f"the output {list(shape)} has no steps; leave `output_step=` out")
            if not -(steps := shape[self.step_axis]) <= step < steps:
                raise InputError(f"there is no output step {step}: they are 0 to {steps - 1}")
            positions = positions.take([step], self.step_axis)
        elif isinstance(self.goal, SameClass) and self.step_axis is not None:
            raise InputError(
                f"the model gives an output at every step (shape {list(shape)}); name the step "
                "that classifies, as in `output_step=-1`, or give `tolerance=` for a regression"
            )
        if isinstance(self.goal, SameClass) and positions.squeeze().ndim > 1:
            raise InputError(
                f"the output has the shape {list(shape)}, not one score for each class; export a "
                "model that ends in those, or give `tolerance=` for a regression"
            )
        return positions.squeeze()

    def _threshold(self, graph: Graph, y: Array) -> float:
        """A single output is a logit, unless it cannot leave [0, 1], as a mean of sigmoids."""
        what, threshold = "logit", 0.0
        if graph.head is None and ((y >= 0) & (y <= 1)).all():
            from starreach.engines.forward import interval_bounds

            wide = np.full(graph.input_shape, 1e6)
            lower, upper = interval_bounds(graph, Box(-wide, wide))
            if lower.min() >= -1e-6 and upper.max() <= 1 + 1e-6:
                what, threshold = "probability", 0.5
        self.remarks.append(f"one {what}: above {threshold:g} is class 1, and the rest class 0")
        return threshold

    def _map_labels(self, y: Array) -> LabelMap | None:
        outputs = self.watched(y.shape).size
        if not isinstance(self.goal, SameClass):
            self.remarks.append(f"property: {self.goal}")
            return None
        if self.data.labels is None:
            self.warnings.append("the data has no labels, so each sample's is the model's answer")
            return None
        stated, given = self.model.class_names, self.options.classes
        labels = map_labels(self.data, max(outputs, 2), classes=given, model_classes=stated)
        self.remarks.append(str(labels))
        self.warnings += filter(None, [labels.warning])
        return labels

    def _case(self, i: int) -> Case:
        x = self._cast(i)
        output = self._replay(x)
        watched = self.watched(output.shape)
        y = output.ravel()[watched.ravel()]
        finite = bool(np.isfinite(y).all())
        label = predicted = None
        expected: Any = None
        if isinstance(self.goal, SameClass):
            predicted = answer(y, self.goal.threshold) if finite else None
            expected = label = int(self.labels.labels[i]) if self.labels else predicted
        elif isinstance(self.goal, Within):
            own = self.goal.around == "output"
            expected = y.astype(float).reshape(watched.shape) if own else self._target(i, watched)
        wrong = finite and self.goal.broken(expected, y)
        return Case(
            sample=i,
            name=self.data.names[i],
            x=x,
            pcm_step=0.0 if self.data.pcm_steps is None else float(self.data.pcm_steps[i]),
            rate=self.sample_rate,
            watched=watched.ravel(),
            outputs=output.size,
            expected=expected,
            label=label,
            predicted=predicted,
            class_name=""
            if label is None
            else self.labels.names[label]
            if self.labels
            else str(label),
            verdict="error" if not finite else "misclassified" if wrong else None,
        )

    def _target(self, i: int, watched: Ints) -> Floats:
        target = np.asarray((self.data.targets or [])[i], np.float64).squeeze()
        step, steps = self.options.output_step, len(self.data.sequences[i])
        if step is not None and target.shape == (steps, *watched.shape) and -steps <= step < steps:
            target = target[step]
        if target.shape == watched.shape or target.T.shape == watched.shape:
            return target if target.shape == watched.shape else target.T
        raise InputError(
            f"the target has the shape {list(target.shape)} and the output {list(watched.shape)}; "
            "if the target is that of one step, name it with `output_step=`"
        )

    def _judge_accuracy(self) -> None:
        count = len(self.cases)
        right = sum(case.verdict is None for case in self.cases)
        self.remarks.append(f"right without noise: {right} of {count} ({100 * right / count:.1f}%)")
        if self.labels is None:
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

    def manifest(self, command: str) -> dict[str, Any]:
        step = self.options.output_step
        settings = asdict(self.context.settings)
        return {
            "format": FORMAT,
            "starreach": __version__,
            "kind": command,
            "title": self.options.title,
            "model_sha256": self.model.digest(),
            "data_sha256": self.data.digest(),
            "samples": len(self.data),
            "sample_rate": self.sample_rate,
            "layout": self.layout.axes,
            "classes": list(self.labels.names) if self.labels else None,
            "goal": str(self.goal) + ("" if step is None else f" at step {step}"),
            # More time or more workers change no finished row; each row has its own timeout.
            "settings": {k: v for k, v in settings.items() if k not in ("timeout", "jobs")},
            "remarks": self.remarks + [f"warning: {warning}" for warning in self.warnings],
        }
