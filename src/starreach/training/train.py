"""From a recipe and its data to an ONNX file."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.datasets import Dataset
from starreach.importers import load_model
from starreach.properties.linear import Property
from starreach.training.batches import Item, epoch
from starreach.training.examples import AudioExamples, Examples
from starreach.training.export import untrained
from starreach.training.losses import IntervalLoss, plain
from starreach.training.network import Network, Parameters
from starreach.training.recipes import Recipe
from starreach.training.trainer import Tally, Trainer, one_thread
from starreach.training.weight_map import Example, Linker
from starreach.training.weights import Weights, candidates


@dataclass(frozen=True)
class Score:
    """Shares of all the samples: classified correctly, and also kept so by intervals at `db`."""

    accuracy: float
    db: float | None = None
    provability: float = 0.0

    @classmethod
    def of(cls, tally: Tally, db: float | None) -> "Score":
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
    report: Callable[[int, Score], object] = lambda epoch, score: None,
) -> Score:
    """Write the last epoch's network to `out`, and return its score on `test`.

    The test data has no part in training. On one kind of processor and one version of PyTorch,
    the file depends only on the recipe and the training data.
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
    course = _Course(untrained(recipe, *statistics, names), len(names), recipe.weight_decay)
    db = recipe.defence.final_db if recipe.defence else None
    with one_thread():
        _fit(recipe, course, seen, report)
        tally = course.trainer.assess(course.items(unseen, db), IntervalLoss(1.0))
    trained = onnx.load_model_from_string(course.weights.file(course.trainer.values))
    values = {tensor.name: tensor for tensor in trained.graph.initializer}
    whole = untrained(recipe, *statistics, names, recipe.front_end)
    for tensor in whole.graph.initializer:
        tensor.raw_data = values.get(tensor.name, tensor).raw_data
    out.write_bytes(whole.SerializeToString())
    return Score.of(tally, db)


def _statistics(examples: Examples) -> tuple[Floats, Floats]:
    steps = np.concatenate([features.clean for features in examples.features()], dtype=float)
    deviation = steps.std(axis=0).clip(min=examples.jitter)
    return steps.mean(axis=0), np.where(deviation > 0, deviation, 1.0)


class _Course:
    """A classifier of features, with its trainer."""

    def __init__(self, proto: onnx.ModelProto, classes: int, weight_decay: float) -> None:
        if classes < 2:
            raise InputError("training needs two classes or more")
        model = load_model(proto)
        self.weights = weights = Weights(model, candidates(model))
        self._linker = Linker(weights, at_point=False)
        self._parameters = Parameters(len(weights.values), torch.device("cpu"))
        self._networks: dict[int, Network] = {}
        self._props = [Property.classified_as(label, classes) for label in range(classes)]
        self.trainer = Trainer(weights, self._parameters, relative=False, weight_decay=weight_decay)

    def items(
        self, examples: Examples, db: float | None, rng: np.random.Generator | None = None
    ) -> list[Item]:
        found = []
        for (x, lower, upper), label in zip(
            examples.features(db, rng), examples.labels, strict=True
        ):
            if len(x) not in self._networks:
                self._networks[len(x)] = Network(
                    *self._linker(Example(x[None], {})), self._parameters
                )
            clean, centre, box = map(np.ravel, (x, (upper + lower) / 2, (upper - lower) / 2))
            found.append(Item(self._networks[len(x)], self._props[label], clean, centre, box))
        return found


def _fit(
    recipe: Recipe, course: _Course, examples: Examples, report: Callable[[int, Score], object]
) -> None:
    rng, schedule, stage = np.random.default_rng(recipe.seed), recipe.defence, 0
    for done in range(recipe.epochs):
        db = schedule.db(stage) if schedule else None
        loss = IntervalLoss(schedule.kappa(stage)) if schedule else plain
        fall = (1 + math.cos(math.pi * done / recipe.epochs)) / 2 if recipe.anneal else 1.0
        items, tally = course.items(examples, db, rng), Tally()
        for at in epoch([item.network for item in items], recipe.batch_size, rng):
            tally += course.trainer.step([items[i] for i in at], loss, fall * recipe.learning_rate)
            if not math.isfinite(tally.loss):
                raise InputError(f"training diverged in epoch {done + 1}; lower the learning rate")
        report(done + 1, score := Score.of(tally, db))
        if schedule:
            stage = schedule.advance(stage, score.accuracy, score.provability)
