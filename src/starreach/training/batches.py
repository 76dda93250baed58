"""Samples as a network takes them, and batches of those that share one."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from starreach.base.arrays import Array, Ints
from starreach.properties.linear import Property
from starreach.solvers.matrices import dense
from starreach.training.network import Network, atoms

Thing = TypeVar("Thing")
#: A batch computes at most this many values, so that its gradients take about a gigabyte.
MOST_VALUES = 10_000_000
#: By the ball's order, the dual norm over the ℓ1 norm of a typical row of 16 weights.
BALL_AS_BOX = {1: 1 / 6, 2: 1 / 3}


@dataclass(frozen=True, eq=False)
class Item:
    """One flat input, the set around it, and what must hold there.

    The set is centre + box·a + directions @ b + ball·c, with |a|, |b| ≤ 1 and c in the unit ball
    of the norm `order`.
    """

    network: Network
    prop: Property
    clean: Array
    centre: Array
    box: Array
    directions: Array | None = None
    ball: Array | None = None
    order: int = 2

    @property
    def kind(self) -> Hashable:
        shapes = (None if part is None else part.shape for part in (self.directions, self.ball))
        return self.network, self.prop.clause.tobytes(), self.order, *shapes


class Batch:
    """Items of one kind, along the second axis of their inputs and the first of their atoms."""

    def __init__(self, items: Sequence[Item]) -> None:
        first = items[0]
        self.network, self.size, self._order = first.network, len(items), first.order
        tensor = self.network.parameters.tensor

        def joined(name: str) -> Tensor:
            return tensor(np.stack([getattr(item, name) for item in items], 1))

        self.clean, self.centre, self.box = map(joined, ("clean", "centre", "box"))
        self._directions = None if first.directions is None else joined("directions")
        self._ball = None if first.ball is None else joined("ball")
        self.weight = tensor(np.array([dense(item.prop.weight) for item in items]))
        self.bias = tensor(np.array([item.prop.bias for item in items]))
        self._clauses = first.prop.clause_count
        self._clause = tensor(first.prop.clause).long().expand_as(self.bias)

    def clauses(self, values: Tensor) -> Tensor:
        """[batch, clause]: the best of each clause's atoms."""
        if values.shape[1] == self._clauses:
            return values
        empty = values.new_zeros(self.size, self._clauses)
        return empty.scatter_reduce(1, self._clause, values, "amax", include_self=False)

    def margins(self, output: Tensor) -> Tensor:
        return self.clauses(atoms(output, self.weight, self.bias))

    def radius(self) -> Tensor:
        """A box that moves a layer's values about as far as the set does."""
        total = self.box if self._ball is None else self.box + self._ball * BALL_AS_BOX[self._order]
        return total if self._directions is None else total + self._directions.abs().sum(-1)

    def support(self, gradient: Tensor) -> Tensor:
        """For each sample, how far a linear function moves on its set."""
        total = (gradient.abs() * self.box).sum(0)
        if self._directions is not None:
            total = total + (gradient[..., None] * self._directions).sum(0).abs().sum(-1)
        if self._ball is not None:
            dual = 2 if self._order == 2 else np.inf
            total = total + torch.linalg.vector_norm(gradient * self._ball, dual, 0)
        return total


def grouped(keys: Iterable[Hashable], things: Iterable[Thing]) -> list[list[Thing]]:
    groups: dict[Hashable, list[Thing]] = {}
    for key, thing in zip(keys, things, strict=True):
        groups.setdefault(key, []).append(thing)
    return list(groups.values())


def batches(items: Sequence[Item]) -> Iterator[Batch]:
    for group in grouped([item.kind for item in items], items):
        most = max(MOST_VALUES // group[0].network.size, 1)
        yield from (Batch(group[start : start + most]) for start in range(0, len(group), most))


def epoch(keys: Sequence[Hashable], size: int, rng: np.random.Generator) -> list[Ints]:
    """Each position once, about `size` to a step. Equal keys go together, as they share a graph."""
    order = rng.permutation(len(keys)).tolist()
    groups = grouped([keys[i] for i in order], order)
    parts = [part for group in groups for part in np.array_split(group, -(-len(group) // size))]
    steps: list[Ints] = []
    for k in rng.permutation(len(parts)):
        if steps and 2 * len(steps[-1]) < size:
            steps[-1] = np.concatenate([steps[-1], parts[k]])
        else:
            steps.append(parts[k])
    return steps
