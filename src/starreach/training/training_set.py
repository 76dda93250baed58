"""A study's samples, sets and goal, made into what the trainer takes."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice

import numpy as np
import torch

from starreach.base.errors import InputError
from starreach.claims.cases import Case
from starreach.ir.nodes import Graph
from starreach.model.trace_cache import graph_digest
from starreach.perturbations import Perturbation
from starreach.perturbations.signal import Signal
from starreach.properties.decisions import Held
from starreach.properties.linear import Property
from starreach.studies.study import Study
from starreach.training.batches import Item
from starreach.training.network import Network, Parameters
from starreach.training.parameterisation import behind_front_end, split
from starreach.training.regions import region
from starreach.training.weight_map import Example, Linker, linkable, needs_point, trace
from starreach.training.weights import Weights, candidates

#: A sample may lose this share of its length, to share the graph of a shorter one.
CROP = 0.04
#: Of a union, such as the shifts, training draws from this many members, out of its first so many.
MEMBERS, FIRST_MEMBERS = 16, 512
#: Items are kept for later epochs up to this many bytes.
KEPT_BYTES = 2**30


class TrainingSet:
    """`cases` are the samples that can teach, and positions count in that list."""

    def __init__(
        self, study: Study, perturbation: Perturbation, fix: Sequence[str], device: torch.device
    ) -> None:
        self._study, self._perturbation = study, perturbation
        self.cases = [case for case in map(_as_labelled, study.cases) if _teaches(case)]
        if not self.cases:
            raise InputError("no sample has an answer to learn from")
        if study.step_axis is None and not study.model.sample_inputs:
            self.cases = _cropped(self.cases)
        ends = {len(case.x): case for case in sorted(self.cases, key=lambda case: len(case.x))}
        examples = [self._example(ends[n]) for n in dict.fromkeys([min(ends), max(ends)])]
        self._at_point = needs_point(study.model, examples[0])
        self.weights = self._trainable(examples, fix)
        self._linker = Linker(self.weights, at_point=self._at_point)
        self.parameters = Parameters(len(self.weights.values), device)
        self._networks: dict[Hashable, tuple[Graph | None, Network]] = {}
        self._items: dict[tuple[int, int], Item] = {}
        self._room = KEPT_BYTES

    def _example(self, case: Case) -> Example:
        return Example(self._study.layout.to_model(case.x), case.extras)

    def _trainable(self, examples: list[Example], fix: Sequence[str]) -> Weights:
        model, found = self._study.model, candidates(self._study.model)
        for pattern in fix:
            if not any(fnmatchcase(tensor.name, pattern) for tensor in found):
                names = ", ".join(tensor.name for tensor in found[:40])
                raise InputError(f"`fix=` has {pattern!r}, which matches none of {names}")
        if found := linkable(model, found, examples, at_point=self._at_point):
            weights = Weights(model, found)
            linked = Linker(weights, at_point=self._at_point)(examples[-1])
            found = [found[k] for k in sorted(behind_front_end(linked, weights.owners))]
        if not (found := [t for t in found if not any(fnmatchcase(t.name, p) for p in fix)]):
            raise InputError("the model has no weight to train, behind its front end")
        return Weights(model, found)

    def key(self, position: int) -> Hashable:
        """Equal for the samples that probably share a graph."""
        case = self.cases[position]
        extras = hashlib.sha256(b"".join(array.tobytes() for array in case.extras.values()))
        return case.x.shape, extras.digest()

    def _network(self, position: int) -> tuple[Graph | None, Network]:
        example, key = self._example(self.cases[position]), self.key(position)
        if self._at_point:
            key = graph_digest(trace(self._study.model, example, at_point=True))
        if key not in self._networks:
            graph, links = linked = self._linker(example)
            front, rest = split(linked, graph.logits if self._study.goal.logits else graph.output)
            self._networks[key] = front, Network(rest, links, self.parameters)
        return self._networks[key]

    def item(self, position: int, rng: np.random.Generator) -> Item:
        """The sample with its set, or with a random member of a union."""
        case = self.cases[position]
        count = min(
            self._perturbation.combinations(case.seen_by(self._perturbation)), FIRST_MEMBERS
        )
        chosen = np.linspace(0, count - 1, min(count, MEMBERS)).round()
        if (item := self._items.get(key := (position, int(rng.choice(chosen))))) is None:
            *_, member = islice(case.members(self._perturbation), key[1] + 1)
            item = self._item(position, member)
            self._room -= sum(getattr(part, "nbytes", 0) for part in vars(item).values())
            if self._room > 0:
                self._items[key] = item
        return item

    def _item(self, position: int, member: Signal) -> Item:
        case, to_model = self.cases[position], self._study.layout.to_model
        front, network = self._network(position)
        prop: Property = self._study.goal.prop(case.expected, case.watched, case.outputs)
        return Item(network, prop, **region(front, member.inputs(to_model), to_model(case.x)))


def _as_labelled(case: Case) -> Case:
    """A query asks nothing of a misclassified sample, but training holds it to its label."""
    if not isinstance(case.expected, Held) or case.label is None:
        return case
    held = case.expected._replace(classes=np.array([case.label]), counted=np.array([True]))
    return replace(case, expected=held)


def _teaches(case: Case) -> bool:
    asks = not isinstance(case.expected, Held) or bool(case.expected.counted.any())
    return asks and case.verdict != "error"


def _cropped(cases: list[Case]) -> list[Case]:
    """Each without its first few steps, at one of a few lengths that other samples have."""
    shorter, kept = {}, 0
    for length in sorted({len(case.x) for case in cases}):
        shorter[length] = kept = kept if kept >= length * (1 - CROP) else length
    return [replace(case, x=case.x[-shorter[len(case.x)] :]) for case in cases]
