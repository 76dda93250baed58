"""Batches, losses and the optimiser: the one trainer behind `harden` and `starreach train`.

A `TrainingItem` is one input with its set and its property. Items that share a network make a
`TrainingBatch`, a loss turns a batch into `LossAndMargins`, and `Trainer` takes AdamW steps on the
weights of the ONNX file. Nothing here is a proof. docs/training-methods.md has the losses.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from starreach.base.arrays import Array, Floats, Ints
from starreach.properties.linear import Property
from starreach.solvers.matrices import dense
from starreach.training.network import TorchCoefficients, TorchNetwork, atoms
from starreach.training.weights import WeightVector

Thing = TypeVar("Thing")
#: A batch computes at most this many values, so that its gradients take about a gigabyte.
MOST_VALUES = 10_000_000
#: By the ball's order, the dual norm over the ℓ1 norm of a typical row of 16 weights.
BALL_AS_BOX = {1: 1 / 6, 2: 1 / 3}


@dataclass(frozen=True, eq=False)
class TrainingItem:
    """One flat input, the set around it, and what must hold there.

    The set is centre + box·a + directions @ b + ball·c, with |a|, |b| ≤ 1 and c in the unit ball
    of the norm `order`.
    """

    network: TorchNetwork
    prop: Property
    clean: Array
    centre: Array
    box: Array
    directions: Array | None = None
    ball: Array | None = None
    order: int = 2

    @property
    def kind(self) -> Hashable:
        """A key that is equal for items that can share a batch."""
        shapes = (None if part is None else part.shape for part in (self.directions, self.ball))
        return self.network, self.prop.clause.tobytes(), self.order, *shapes


class TrainingBatch:
    """Items of one kind, along the second axis of their inputs and the first of their atoms."""

    def __init__(self, items: Sequence[TrainingItem]) -> None:
        first = items[0]
        self.network, self.size, self._order = first.network, len(items), first.order
        tensor = self.network.coefficients.tensor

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
        """Takes the best of each clause's atoms, from [batch, atom] to [batch, clause]."""
        if values.shape[1] == self._clauses:
            return values
        empty = values.new_zeros(self.size, self._clauses)
        return empty.scatter_reduce(1, self._clause, values, "amax", include_self=False)

    def margins(self, output: Tensor) -> Tensor:
        return self.clauses(atoms(output, self.weight, self.bias))

    def radius(self) -> Tensor:
        """Returns a box that moves a layer's values about as far as the set does."""
        total = self.box if self._ball is None else self.box + self._ball * BALL_AS_BOX[self._order]
        return total if self._directions is None else total + self._directions.abs().sum(-1)

    def support(self, gradient: Tensor) -> Tensor:
        """Returns each set's support function, about its centre, at a gradient [slots, batch]."""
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


def batches(items: Sequence[TrainingItem]) -> Iterator[TrainingBatch]:
    for group in grouped([item.kind for item in items], items):
        most = max(MOST_VALUES // group[0].network.size, 1)
        yield from (
            TrainingBatch(group[start : start + most]) for start in range(0, len(group), most)
        )


def epoch(keys: Sequence[Hashable], size: int, rng: np.random.Generator) -> list[Ints]:
    """Shuffles the positions of the keys into optimiser steps of about `size` each.

    Equal keys go together, as their samples share a graph.
    """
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


class LossAndMargins(NamedTuple):
    """What a loss gives for a batch.

    Attributes:
        loss: [batch].
        clean: Each clause's margin without noise, [batch, clause].
        worst: The loss's estimate of its least margin on the set.
    """

    loss: Tensor
    clean: Tensor
    worst: Tensor


class Loss(Protocol):
    def __call__(self, batch: TrainingBatch) -> LossAndMargins: ...


def _cross_entropy(margins: Tensor) -> Tensor:
    """Returns log(1 + Σ exp(−margin)), which for a classifier is the cross-entropy."""
    return softplus((-margins).logsumexp(1))


def plain(batch: TrainingBatch) -> LossAndMargins:
    """The loss without noise."""
    clean = batch.margins(batch.network(batch.clean))
    return LossAndMargins(_cross_entropy(clean), clean, clean)


@dataclass(frozen=True)
class IntervalLoss:
    """κ times the clean loss, plus 1 − κ times the loss at the margins' interval bounds."""

    kappa: float

    def __call__(self, batch: TrainingBatch) -> LossAndMargins:
        loss, clean, _ = plain(batch)
        lower = batch.network.lower_bounds(batch.centre, batch.box, batch.weight, batch.bias)
        worst = batch.clauses(lower)
        return LossAndMargins(
            self.kappa * loss + (1 - self.kappa) * _cross_entropy(worst), clean, worst
        )


@dataclass(frozen=True, kw_only=True)
class TangentLoss:
    """The loss at the worst that the network's tangent allows, plus an interval-width penalty.

    The zonotope's bound is the tangent's, less the errors of its relaxations. Those are small where
    each non-linear function sees a narrow range.

    Attributes:
        share: The set is drawn towards the sample, to this share of its size.
        strength: The weight of the penalty.
        kappa: The weight of the clean loss. That at the worst margins has the rest.
        unit: The size of margin that counts as one logit.
        rng: If given, the tangent is that of one random clause and not a mean of all, in which the
            two sides of a tolerance would cancel.
    """

    share: float = 1.0
    strength: float = 0.0
    kappa: float = 0.3
    unit: float = 1.0
    rng: np.random.Generator | None = None

    def __call__(self, batch: TrainingBatch) -> LossAndMargins:
        training = torch.is_grad_enabled()
        with torch.enable_grad():
            x = batch.clean.lerp(batch.centre, self.share).requires_grad_()
            output, penalty = batch.network.with_width_penalty(x, self.share * batch.radius())
            middle = batch.margins(output) / self.unit
            weights = self._weights(-middle.detach()) if self.rng else (-middle).softmax(1)
            (gradient,) = torch.autograd.grad(middle, x, weights, create_graph=training)
        worst = middle - self.share * batch.support(gradient)[:, None]
        same = torch.allclose(batch.clean, batch.centre)
        clean = middle if same else batch.margins(batch.network(batch.clean)) / self.unit
        loss = self.kappa * _cross_entropy(clean) + (1 - self.kappa) * _cross_entropy(worst)
        return LossAndMargins(loss + self.strength * penalty, clean * self.unit, worst * self.unit)

    def _weights(self, danger: Tensor) -> Tensor:
        """Draws one clause of each sample by the softmax of `danger`, as a one-hot row."""
        assert self.rng is not None
        chosen = (danger + danger.new_tensor(self.rng.gumbel(size=danger.shape))).argmax(1, True)
        return torch.zeros_like(danger).scatter(1, chosen, 1.0)


@dataclass(frozen=True)
class Tally:
    """Sums over samples."""

    count: int = 0
    right: int = 0
    #: The samples that are right, and stay so at the loss's worst margins.
    held: int = 0
    loss: float = 0.0

    @classmethod
    def of(cls, margins: LossAndMargins) -> "Tally":
        right = (margins.clean > 0).all(1)
        held = right & (margins.worst > 0).all(1)
        return cls(len(right), int(right.sum()), int(held.sum()), margins.loss.sum().item())

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Trainer:
    """AdamW on a file's weights. A step moves each weight by about the learning rate.

    If `relative`, that rate is a share of the size of the weight's tensor, and each tensor, row and
    column also has a gain to learn. A provable network needs some parts many times smaller and
    others larger, which steps on single weights are slow to reach.
    """

    def __init__(
        self,
        weights: WeightVector,
        coefficients: TorchCoefficients,
        *,
        relative: bool,
        weight_decay: float = 0.0,
    ) -> None:
        self._coefficients, self._start = coefficients, coefficients.tensor(weights.values)
        self._scale = coefficients.tensor(weights.sizes() if relative else np.ones(1))
        groups = weights.groups() if relative else np.empty((0, len(weights.values)), np.int64)
        self._groups = torch.tensor(groups, device=coefficients.device)
        self._scaled = (self._start / self._scale).requires_grad_()
        self._log_gains = self._start.new_zeros(groups.max(initial=0) + 1).requires_grad_()
        self._learned = [self._scaled, self._log_gains]
        self._optimiser = torch.optim.AdamW(self._learned, weight_decay=weight_decay, fused=True)

    def _weights(self) -> Tensor:
        logs = self._log_gains.index_select(0, self._groups.flatten()).view_as(self._groups)
        return self._scaled * self._scale * logs.sum(0).exp()

    @property
    def values(self) -> Floats:
        return np.asarray(self._weights().numpy(force=True), np.float64)

    def margins(self, items: Sequence[TrainingItem], loss: Loss) -> Iterator[LossAndMargins]:
        for batch in batches(items):
            self._coefficients.set(self._weights() - self._start)
            yield loss(batch)

    def step(self, items: Sequence[TrainingItem], loss: Loss, rate: float) -> Tally:
        """Takes one step at this learning rate, unless the gradient is not finite."""
        self._optimiser.zero_grad()
        total = Tally()
        for margins in self.margins(items, loss):
            torch.autograd.backward(margins.loss.sum() / len(items), inputs=self._learned)
            total += Tally.of(margins)
        if torch.nn.utils.clip_grad_norm_(self._learned, 1.0).isfinite():
            self._optimiser.param_groups[0]["lr"] = rate
            self._optimiser.step()
        return total

    def assess(self, items: Sequence[TrainingItem], loss: Loss) -> Tally:
        with torch.no_grad():
            return sum(map(Tally.of, self.margins(items, loss)), Tally())


@contextmanager
def one_thread() -> Iterator[None]:
    """Keeps PyTorch to one thread. More are no faster on small tensors, and reorder the sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
