"""What training minimises. docs/training.md has the formulas."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from starreach.training.batches import Batch


class Margins(NamedTuple):
    """Each sample's loss, with its clauses' margins without noise and as the loss fears them."""

    loss: Tensor
    clean: Tensor
    worst: Tensor


class Loss(Protocol):
    def __call__(self, batch: Batch) -> Margins: ...


def _surprise(margins: Tensor) -> Tensor:
    """log(1 + Σ exp(−margin)), which for a classifier is the cross-entropy."""
    return softplus((-margins).logsumexp(1))


def plain(batch: Batch) -> Margins:
    clean = batch.margins(batch.network(batch.clean))
    return Margins(_surprise(clean), clean, clean)


@dataclass(frozen=True)
class IntervalLoss:
    """κ times the clean loss, and 1 − κ times that at the worst that intervals allow."""

    kappa: float

    def __call__(self, batch: Batch) -> Margins:
        loss, clean, _ = plain(batch)
        lower = batch.network.lower_bounds(batch.centre, batch.box, batch.weight, batch.bias)
        worst = batch.clauses(lower)
        return Margins(self.kappa * loss + (1 - self.kappa) * _surprise(worst), clean, worst)


@dataclass(frozen=True, kw_only=True)
class TangentLoss:
    """The same mix with the worst that the network's tangent allows, plus a penalty on ranges.

    The star's bound is the tangent's, less the errors of its relaxations. Those are small where
    each non-linear function sees a narrow range.
    """

    #: The set is drawn towards the sample, to this share of its size.
    share: float = 1.0
    strength: float = 0.0
    kappa: float = 0.3
    #: The size of margin that counts as one logit.
    unit: float = 1.0
    #: With it, the tangent is that of one random clause. The two sides of a tolerance would cancel.
    rng: np.random.Generator | None = None

    def __call__(self, batch: Batch) -> Margins:
        training = torch.is_grad_enabled()
        with torch.enable_grad():
            x = batch.clean.lerp(batch.centre, self.share).requires_grad_()
            output, strain = batch.network.strained(x, self.share * batch.radius())
            middle = batch.margins(output) / self.unit
            weights = self._weights(-middle.detach()) if self.rng else (-middle).softmax(1)
            (gradient,) = torch.autograd.grad(middle, x, weights, create_graph=training)
        worst = middle - self.share * batch.support(gradient)[:, None]
        same = torch.allclose(batch.clean, batch.centre)
        clean = middle if same else batch.margins(batch.network(batch.clean)) / self.unit
        loss = self.kappa * _surprise(clean) + (1 - self.kappa) * _surprise(worst)
        return Margins(loss + self.strength * strain, clean * self.unit, worst * self.unit)

    def _weights(self, danger: Tensor) -> Tensor:
        assert self.rng is not None
        chosen = (danger + danger.new_tensor(self.rng.gumbel(size=danger.shape))).argmax(1, True)
        return torch.zeros_like(danger).scatter(1, chosen, 1.0)
