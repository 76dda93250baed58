"""The training set: a study's samples, sets and goal, made into the items that the trainer takes.

A fixed spectral front end is not run during training. Each set of inputs is carried through it
once, and becomes a box, a few directions and a ball at the input of the network behind it.
"""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import numpy as np
import torch

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.claims.cases import Case
from starreach.engines.domains.zonotope.passes import problem_sources
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.engines.parameterisation import composed
from starreach.engines.problem import Problem
from starreach.engines.settings import Settings
from starreach.ir.lowering import lower
from starreach.ir.nodes import Graph
from starreach.model.base import Model
from starreach.model.trace_cache import graph_digest
from starreach.perturbations import Perturbation
from starreach.perturbations.conversion import input_set
from starreach.perturbations.inputs import InputSet
from starreach.perturbations.signal import Signal
from starreach.properties.decisions import Decision, ExpectedClasses
from starreach.properties.linear import Property
from starreach.relaxations.norms import Norm
from starreach.sets.ball import Ball
from starreach.sets.box import Box
from starreach.studies.study import Study
from starreach.training.front_end import behind_front_end, split
from starreach.training.network import TorchCoefficients, TorchNetwork
from starreach.training.trainer import TrainingItem
from starreach.training.weight_map import TracedInput, WeightMapper, mappable, needs_point, trace
from starreach.training.weights import WeightVector, candidates

#: Where a front end's value has no bound, as under a logarithm of 0, it moves this far.
UNBOUNDED = 10.0
#: Neighbouring bands overlap, so a noise's energy counts about twice.
OVERLAP = 2**0.5


def _item_fields(front: Graph | None, inputs: InputSet, clean: Array) -> dict[str, Any]:
    """Returns the fields of a `TrainingItem` that follow a set. They need not enclose it.

    Each parameter is a direction: the chord between its two ends, through the front end and any
    saturation. What the chords miss, at those ends and at two corners, joins the box of the noise.

    Args:
        front: The fixed front end, if the model has one.
        inputs: The set, at the model's input.
        clean: The sample, in the model's input shape.
    """
    middle, count = inputs.parameters.centre, inputs.parameters.lower.size
    signs = np.vstack(
        [np.zeros(count), np.eye(count), -np.eye(count), *np.outer([1, -1], np.ones(count))]
    )
    moves = np.zeros((1, *inputs.shape))
    if count:
        thetas = middle + signs * (inputs.parameters.upper - middle)
        for a, phase in inputs.phasors:  # Its two directions are the sine and the cosine.
            z = inputs.parameters.upper[a] * (signs[:, a] + 1j * signs[:, phase])
            thetas[:, a], thetas[:, phase] = np.abs(z), np.angle(z)
        moves = inputs.moved(thetas)
    points = np.concatenate([clean[None], inputs.offset.centre + moves])
    values = (points if front is None else front.evaluate(points)).reshape(len(points), -1)
    point, centre = values[:2]
    fields: dict[str, Any] = {"clean": point, "centre": centre, "box": np.zeros(len(centre))}
    if count:
        directions = (values[2 : 2 + count] - values[2 + count : 2 + 2 * count]) / 2
        missed = values[1:] - signs @ directions
        low, high = missed.min(axis=0), missed.max(axis=0)
        fields |= {"directions": directions.T, "centre": (low + high) / 2, "box": (high - low) / 2}
    core = inputs.offset if inputs.ball is None else inputs.ball.core
    noise = Box(core.lower + moves[0], core.upper + moves[0])
    low, high = _front_end_bounds(front, InputSet(noise), centre)
    fields["centre"] = fields["centre"] + (low + high) / 2 - centre
    fields["box"] += (high - low) / 2
    if inputs.ball is not None:
        fields["ball"] = _ball(front, points[1], inputs.ball.norm, centre)
    order = inputs.ball.norm.order if inputs.ball and front is None else 2
    return {name: np.asarray(value, np.float32) for name, value in fields.items()} | {
        "order": order
    }


def _ball(front: Graph | None, x: Floats, norm: Norm, centre: Floats) -> Floats:
    """Returns how far the ball moves each value. Bands and frames share its energy."""
    if front is None:
        return np.full(len(centre), norm.radius)
    ball = Ball(Box(x, x), norm)
    low, high = _front_end_bounds(front, InputSet(ball.hull, ball=ball), centre)
    return OVERLAP * (high - low) / 2


def _front_end_bounds(
    front: Graph | None, noise: InputSet, centre: Floats
) -> tuple[Floats, Floats]:
    """Returns the zonotope's bounds on the front end's outputs, which are near `centre`."""
    if front is None:
        return noise.offset.lower.ravel(), noise.offset.upper.ravel()
    if (noise.offset.lower == noise.offset.upper).all():
        return centre, centre
    over = composed(lower(front), noise, "real")
    problem = Problem(over.program, over.box, Property.classified_as(0, 1), Settings(), over.ball)
    ranges = star_ranges(over.program, problem_sources(problem))
    low, high = (ends[over.program.outputs[: len(centre)]] for ends in ranges[:2])
    return (
        np.where(np.isfinite(low), low, centre - UNBOUNDED),
        np.where(np.isfinite(high), high, centre + UNBOUNDED),
    )


#: A sample may lose this share of its length, to share the graph of a shorter one.
CROP = 0.04
#: Of a union, such as the shifts, training draws from this many members, out of its first so many.
MEMBERS, FIRST_MEMBERS = 16, 512
#: Items are kept for later epochs up to this many bytes.
KEPT_BYTES = 2**30


class TrainingSet:
    """The samples to train on, and the weights that training may change.

    Args:
        study: The model, the data and the goal.
        perturbation: The set around each sample.
        fix: Patterns of the names of tensors to leave as they are.
        device: Where PyTorch runs.

    Attributes:
        cases: The samples that have an answer to learn. Positions count in this list.
        weights: The trainable weights.
    """

    def __init__(
        self, study: Study, perturbation: Perturbation, fix: Sequence[str], device: torch.device
    ) -> None:
        self._study, self._perturbation = study, perturbation
        self.cases = [case for case in map(_as_labelled, study.cases) if _is_trainable(case)]
        if not self.cases:
            raise InputError("no sample has an answer to learn from")
        self._whole = self.cases
        if study.step_axis is None and not study.model.sample_inputs:
            self.cases = _cropped(self.cases)
        ends = {len(case.x): case for case in sorted(self.cases, key=lambda case: len(case.x))}
        examples = [self._example(ends[n]) for n in dict.fromkeys([min(ends), max(ends)])]
        self._at_point = needs_point(study.model, examples[0])
        self.weights = self._trainable(examples, fix)
        self._mapper = WeightMapper(self.weights, at_point=self._at_point)
        self.coefficients = TorchCoefficients(len(self.weights.values), device)
        self._networks: dict[Hashable, tuple[Graph | None, TorchNetwork]] = {}
        self._items: dict[tuple[int, int], TrainingItem] = {}
        self._room = KEPT_BYTES

    def _example(self, case: Case) -> TracedInput:
        return TracedInput(self._study.layout.to_model(case.x), case.extras)

    def _trainable(self, examples: list[TracedInput], fix: Sequence[str]) -> WeightVector:
        model, found = self._study.model, candidates(self._study.model)
        for pattern in fix:
            if not any(fnmatchcase(tensor.name, pattern) for tensor in found):
                names = ", ".join(tensor.name for tensor in found[:40])
                raise InputError(f"`fix=` has {pattern!r}, which matches none of {names}")
        if found := mappable(model, found, examples, at_point=self._at_point):
            weights = WeightVector(model, found)
            mapped = WeightMapper(weights, at_point=self._at_point)(examples[-1])
            found = [found[k] for k in sorted(behind_front_end(mapped, weights.owners))]
        if not (found := [t for t in found if not any(fnmatchcase(t.name, p) for p in fix)]):
            raise InputError("the model has no weight to train, behind its front end")
        return WeightVector(model, found)

    def accuracy(self, model: Model, positions: Sequence[int]) -> float:
        """Runs a model as it is deployed, and returns the percentage of its answers that are right.

        Without labels or targets, the right answers are those of the given model. A decision at
        each step counts by itself, where the given model has it right.
        """
        goal, wrong = self._study.goal, []
        for case in map(self._whole.__getitem__, positions):
            output = model.given(case.extras).replay(self._example(case).x, logits=False)
            y = np.asarray(output, np.float64).ravel()[case.selected]
            if isinstance(goal, Decision):
                steps = goal.wrong_steps(case.expected, y) | np.isnan(y).any()
                wrong += steps[case.expected.counted].tolist()
            else:
                wrong.append(np.isnan(y).any() or goal.broken(case.expected, y))
        return 100 * (1 - float(np.mean(wrong)))

    def key(self, position: int) -> Hashable:
        """Returns a key that is equal for the samples that probably share a graph."""
        case = self.cases[position]
        extras = hashlib.sha256(b"".join(array.tobytes() for array in case.extras.values()))
        return case.x.shape, extras.digest()

    def _network(self, position: int) -> tuple[Graph | None, TorchNetwork]:
        example, key = self._example(self.cases[position]), self.key(position)
        if self._at_point:
            key = graph_digest(trace(self._study.model, example, at_point=True))
        if key not in self._networks:
            graph, maps = mapped = self._mapper(example)
            front, rest = split(mapped, graph.logits if self._study.goal.logits else graph.output)
            self._networks[key] = front, TorchNetwork(rest, maps, self.coefficients)
        return self._networks[key]

    def item(self, position: int, rng: np.random.Generator) -> TrainingItem:
        """Returns the sample with its set, or with a random member of a union."""
        case = self.cases[position]
        count = self._perturbation.combinations(case.seen_by(self._perturbation))
        count = min(count, FIRST_MEMBERS)
        chosen = np.linspace(0, count - 1, min(count, MEMBERS)).round()
        if (item := self._items.get(key := (position, int(rng.choice(chosen))))) is None:
            *_, member = islice(case.members(self._perturbation), key[1] + 1)
            item = self._item(position, member)
            self._room -= sum(getattr(part, "nbytes", 0) for part in vars(item).values())
            if self._room > 0:
                self._items[key] = item
        return item

    def _item(self, position: int, member: Signal) -> TrainingItem:
        case, to_model = self.cases[position], self._study.layout.to_model
        front, network = self._network(position)
        prop: Property = self._study.goal.prop(case.expected, case.selected, case.outputs)
        return TrainingItem(
            network, prop, **_item_fields(front, input_set(member, to_model), to_model(case.x))
        )


def _as_labelled(case: Case) -> Case:
    """Holds a sample to its label, even if it is misclassified and a query would ask nothing."""
    if not isinstance(case.expected, ExpectedClasses) or case.label is None:
        return case
    held = case.expected._replace(classes=np.array([case.label]), counted=np.array([True]))
    return replace(case, expected=held)


def _is_trainable(case: Case) -> bool:
    asks = not isinstance(case.expected, ExpectedClasses) or bool(case.expected.counted.any())
    return asks and case.verdict != "error"


def _cropped(cases: list[Case]) -> list[Case]:
    """Drops the first few steps of samples, so that fewer lengths and so fewer graphs remain."""
    shorter, kept = {}, 0
    for length in sorted({len(case.x) for case in cases}):
        shorter[length] = kept = kept if kept >= length * (1 - CROP) else length
    return [replace(case, x=case.x[-shorter[len(case.x)] :]) for case in cases]
