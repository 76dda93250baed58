"""`starreach train`: from a recipe and its data to an ONNX file.

The recipe's network is first written as ONNX with random weights, and then trained through its
graph, as a hardened model is. A front end has no weights, so it is applied to the data once and is
joined to the file at the end.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.base.files import write_atomically
from starreach.datasets import Dataset
from starreach.importers import load_model
from starreach.layers.mfcc_design import Design
from starreach.properties.linear import Property
from starreach.training.network import TorchCoefficients, TorchNetwork
from starreach.training.recipes import Recipe
from starreach.training.trainer import (
    IntervalLoss,
    Tally,
    Trainer,
    TrainingItem,
    epoch,
    one_thread,
    plain,
)
from starreach.training.weight_map import TracedInput, WeightMapper
from starreach.training.weights import WeightVector, candidates

#: A clip is framed from this many starting points, and each epoch draws one.
SHIFTS = 8
#: Each epoch also scales a clip, and so its noise, by a factor whose log has this deviation.
GAIN_SPREAD = 0.3


class FeatureBounds(NamedTuple):
    """A sample's features and their bounds under noise, each [time, feature]."""

    clean: Array
    lower: Array
    upper: Array


class Examples:
    """Labelled sequences. Each has one or more `views`, of which the first is the unaltered one."""

    #: How far augmentation moves a feature. Standardising by less would let it drown the data.
    jitter = 0.0

    def __init__(self, data: Dataset) -> None:
        if data.labels is None:
            raise InputError("training needs data with labels")
        self.labels = data.labels
        self.views = list(map(self._views, data.sequences, data.names))

    def _views(self, x: Array, name: str) -> list[Array]:
        if x.ndim != 2:
            raise InputError(f"this recipe takes [time, feature] sequences; sample {name} is not")
        return [x]

    def features(
        self, db: float | None = None, rng: np.random.Generator | None = None
    ) -> list[FeatureBounds]:
        """Returns each sample's features under noise at `db`. With `rng` they are augmented."""
        return [FeatureBounds(x, x, x) for x, *_ in self.views]


class AudioExamples(Examples):
    """Clips behind a front end. It has no weights, so it is applied once, up to the log.

    A view holds the bands' amplitudes ‖Ms‖.
    """

    jitter = 2 * GAIN_SPREAD

    def __init__(self, data: Dataset, design: Design) -> None:
        if data.sample_rate != design.sample_rate:
            found = f"is at {data.sample_rate} Hz" if data.sample_rate else "is not audio"
            raise InputError(f"this recipe takes {design.sample_rate} Hz audio; the data {found}")
        self.design = design
        self._spectrum, self._bands = design.spectrum(), design.bands()
        super().__init__(data)
        #: Noise at 0 dB moves each clip's amplitudes by at most this.
        self._reach = np.outer([np.abs(x).max() for x in data.sequences], noise_gain(design))

    def _views(self, x: Array, name: str) -> list[Array]:
        length, step = self.design.frame_length, self.design.frame_step
        if len(x) < length:
            raise InputError(f"clip {name} has {len(x)} samples, fewer than one frame of {length}")
        frames = sliding_window_view(x, length)
        return [
            np.sqrt((frames[start::step] @ self._spectrum.T) ** 2 @ self._bands.T).astype("f4")
            for start in range(0, min(step, len(frames)), -(-step // SHIFTS))
        ]

    def features(
        self, db: float | None = None, rng: np.random.Generator | None = None
    ) -> list[FeatureBounds]:
        """Takes the bounds from ‖Ms‖ − ‖Mδ‖ ≤ ‖M(s + δ)‖ ≤ ‖Ms‖ + ‖Mδ‖."""
        level, found = 0.0 if db is None else 10 ** (db / 20), []
        for views, reach in zip(self.views, level * self._reach, strict=True):
            view = views[rng.integers(len(views)) if rng else 0]
            gain = rng.lognormal(0, GAIN_SPREAD) if rng else 1.0
            amplitudes = gain * np.array([view, (view - reach).clip(min=0), view + reach])
            found.append(FeatureBounds(*np.log(amplitudes**2 + self.design.floor).astype("f4")))
        return found


def noise_gain(design: Design) -> Floats:
    """Bounds each band's ‖Mδ‖ over |δ| ≤ 1, bin by bin or by M's largest singular value."""
    matrices = np.sqrt(design.bands())[:, :, None] * design.spectrum()
    by_bins = np.linalg.norm(np.abs(matrices).sum(axis=2), axis=1)
    by_norm = np.linalg.norm(matrices, 2, axis=(1, 2)) * np.sqrt(design.frame_length)
    return np.asarray(np.minimum(by_bins, by_norm))


OPSET, IR_VERSION = 17, 8


class _NodeChain:
    """Nodes of which each takes the one before as its first operand."""

    def __init__(self, source: str) -> None:
        self.value = source
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def add(self, name: str, operator: str, *operands: Any, **attributes: Any) -> None:
        inputs = [self.value]
        for k, operand in enumerate(operands):
            if isinstance(operand, str):
                inputs.append(operand)
                continue
            array = np.asarray(operand)
            kind = np.int64 if array.dtype.kind == "i" else np.float32
            inputs.append(f"{name}.{k}")
            self.weights.append(numpy_helper.from_array(array.astype(kind), inputs[-1]))
        outputs = ["", name] if operator == "LSTM" else [name]  # The second is the last state.
        self.nodes.append(helper.make_node(operator, inputs, outputs, name, **attributes))
        self.value = name


def untrained(
    recipe: Recipe,
    mean: Floats,
    deviation: Floats,
    class_names: Sequence[str],
    front_end: Design | None = None,
) -> onnx.ModelProto:
    """Builds a recipe's network with random weights. The same arguments give the same bytes.

    Args:
        recipe: The layers and the seed.
        mean: The mean of each feature, for standardising.
        deviation: The standard deviation of each.
        class_names: One for each logit.
        front_end: With it the input is a waveform [1, samples], and else [1, time, feature].
    """
    source = "waveform" if front_end else "x"
    shape = (1, "samples") if front_end else (1, "time", len(mean))
    chain = _NodeChain(source)
    if front_end:
        _add_front_end(chain, front_end)
    _add_network(chain, recipe, mean, deviation, len(class_names))
    graph = helper.make_graph(
        chain.nodes,
        "classifier",
        [helper.make_tensor_value_info(source, TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(chain.value, TensorProto.FLOAT, [1, len(class_names)])],
        chain.weights,
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="starreach",
    )
    rate = {"sample_rate": str(front_end.sample_rate)} if front_end else {}
    helper.set_model_props(model, {"class_names": json.dumps(list(class_names))} | rate)
    return model


def _add_front_end(chain: _NodeChain, design: Design) -> None:
    chain.add("channel", "Unsqueeze", [1])
    chain.add("spectrum", "Conv", design.spectrum()[:, None], strides=[design.frame_step])
    chain.add("power", "Mul", "spectrum")
    chain.add("frames", "Transpose", perm=[0, 2, 1])
    chain.add("mel", "MatMul", design.bands().T)
    chain.add("floor", "Add", design.floor)
    chain.add("log", "Log")


def _add_network(
    chain: _NodeChain, recipe: Recipe, mean: Floats, deviation: Floats, classes: int
) -> None:
    """Adds standardisation, causal convolutions with ReLUs, an LSTM and a dense layer."""
    rng, width, units = np.random.default_rng(recipe.seed), len(mean), recipe.units

    def drawn(fan: int, *shapes: tuple[int, ...]) -> list[Floats]:
        """Draws weights as PyTorch initialises these layers."""
        return [rng.uniform(-1, 1, shape) / np.sqrt(fan) for shape in shapes]

    if recipe.standardise:
        chain.add("centre", "Sub", mean)
        chain.add("scale", "Div", deviation)
    if recipe.convolutions:
        chain.add("channels_first", "Transpose", perm=[0, 2, 1])
    for k, (filters, taps) in enumerate(recipe.convolutions):
        weights = drawn(width * taps, (filters, width, taps), (filters,))
        chain.add(f"conv{k}", "Conv", *weights, pads=[taps - 1, 0])
        chain.add(f"relu{k}", "Relu")
        width = filters
    chain.add("time_first", "Transpose", perm=[2, 0, 1] if recipe.convolutions else [1, 0, 2])
    weights = drawn(units, (1, 4 * units, width), (1, 4 * units, units), (1, 8 * units))
    chain.add("lstm", "LSTM", *weights, hidden_size=units)
    chain.add("state", "Squeeze", [0])
    chain.add("logits", "Gemm", *drawn(units, (classes, units), (classes,)), transB=1)


@dataclass(frozen=True)
class EpochScore:
    """The shares of the samples that are right, and that intervals also keep right at `db`."""

    accuracy: float
    db: float | None = None
    provability: float = 0.0

    @classmethod
    def of(cls, tally: Tally, db: float | None) -> "EpochScore":
        return cls(tally.right / tally.count, db, 0.0 if db is None else tally.held / tally.count)

    def __str__(self) -> str:
        proved = (
            ""
            if self.db is None
            else f", intervals hold {self.provability:.2%} at {self.db:.1f} dB"
        )
        return f"accuracy {self.accuracy:.2%}{proved}"


def train(
    recipe: Recipe,
    training: Dataset,
    test: Dataset,
    out: Path,
    *,
    report: Callable[[int, EpochScore], object] = lambda epoch, score: None,
) -> EpochScore:
    """Writes the last epoch's network to `out`, and returns its score on `test`.

    The test data has no part in training. On one kind of processor and one version of PyTorch,
    the file depends only on the recipe and the training data.

    Args:
        recipe: The network and how to train it.
        training: Labelled data.
        test: Labelled data with the same classes.
        out: The ONNX file to write.
        report: Is called with each epoch's number and its score on the training data.
    """
    if training.class_names != test.class_names:
        raise InputError(
            f"the training data has the classes {training.class_names}, "
            f"but the test data has {test.class_names}"
        )
    seen, unseen = (
        AudioExamples(data, recipe.front_end) if recipe.front_end else Examples(data)
        for data in (training, test)
    )
    names = training.class_names or tuple(map(str, range(seen.labels.max() + 1)))
    if (wanted := training.sequences[0].shape[1:]) != (found := test.sequences[0].shape[1:]):
        raise InputError(
            f"a step of the training data has the shape {list(wanted)}, and one of the test data "
            f"{list(found)}"
        )
    if (largest := int(unseen.labels.max())) >= len(names):
        raise InputError(f"the test data has the label {largest}, which the training data lacks")
    statistics = _statistics(seen)
    classifier = _Classifier(untrained(recipe, *statistics, names), len(names), recipe.weight_decay)
    db = recipe.defence.final_db if recipe.defence else None
    with one_thread():
        _fit(recipe, classifier, seen, report)
        tally = classifier.trainer.assess(classifier.items(unseen, db), IntervalLoss(1.0))
    trained = onnx.load_model_from_string(classifier.weights.file(classifier.trainer.values))
    values = {tensor.name: tensor for tensor in trained.graph.initializer}
    whole = untrained(recipe, *statistics, names, recipe.front_end)
    for tensor in whole.graph.initializer:
        tensor.raw_data = values.get(tensor.name, tensor).raw_data
    write_atomically(out, whole.SerializeToString())
    return EpochScore.of(tally, db)


def _statistics(examples: Examples) -> tuple[Floats, Floats]:
    steps = np.concatenate([features.clean for features in examples.features()], dtype=float)
    deviation = steps.std(axis=0).clip(min=examples.jitter)
    return steps.mean(axis=0), np.where(deviation > 0, deviation, 1.0)


class _Classifier:
    """A classifier of features, with its trainer."""

    def __init__(self, proto: onnx.ModelProto, classes: int, weight_decay: float) -> None:
        if classes < 2:
            raise InputError("training needs two classes or more")
        model = load_model(proto)
        self.weights = weights = WeightVector(model, candidates(model))
        self._mapper = WeightMapper(weights, at_point=False)
        self._coefficients = TorchCoefficients(len(weights.values), torch.device("cpu"))
        self._networks: dict[int, TorchNetwork] = {}
        self._props = [Property.classified_as(label, classes) for label in range(classes)]
        self.trainer = Trainer(
            weights, self._coefficients, relative=False, weight_decay=weight_decay
        )

    def items(
        self, examples: Examples, db: float | None, rng: np.random.Generator | None = None
    ) -> list[TrainingItem]:
        found = []
        for (x, lower, upper), label in zip(
            examples.features(db, rng), examples.labels, strict=True
        ):
            if len(x) not in self._networks:
                self._networks[len(x)] = TorchNetwork(
                    *self._mapper(TracedInput(x[None], {})), self._coefficients
                )
            clean, centre, box = map(np.ravel, (x, (upper + lower) / 2, (upper - lower) / 2))
            found.append(
                TrainingItem(self._networks[len(x)], self._props[label], clean, centre, box)
            )
        return found


def _fit(
    recipe: Recipe,
    classifier: _Classifier,
    examples: Examples,
    report: Callable[[int, EpochScore], object],
) -> None:
    rng, schedule, stage = np.random.default_rng(recipe.seed), recipe.defence, 0
    for done in range(recipe.epochs):
        db = schedule.db(stage) if schedule else None
        loss = IntervalLoss(schedule.kappa(stage)) if schedule else plain
        fall = (1 + math.cos(math.pi * done / recipe.epochs)) / 2 if recipe.anneal else 1.0
        items, tally = classifier.items(examples, db, rng), Tally()
        for at in epoch([item.network for item in items], recipe.batch_size, rng):
            tally += classifier.trainer.step(
                [items[i] for i in at], loss, fall * recipe.learning_rate
            )
            if not math.isfinite(tally.loss):
                raise InputError(f"training diverged in epoch {done + 1}; lower the learning rate")
        report(done + 1, score := EpochScore.of(tally, db))
        if schedule:
            stage = schedule.advance(stage, score.accuracy, score.provability)
