"""The one trainer: AdamW on the weights of an ONNX file, through its graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor

from starreach.base.arrays import Floats
from starreach.training.batches import Item, batches
from starreach.training.losses import Loss, Margins
from starreach.training.network import Parameters
from starreach.training.weights import Weights


@dataclass(frozen=True)
class Tally:
    """Sums over samples."""

    count: int = 0
    right: int = 0
    #: Those that are right, and stay so at the worst that the loss fears.
    held: int = 0
    loss: float = 0.0

    @classmethod
    def of(cls, margins: Margins) -> "Tally":
        right = (margins.clean > 0).all(1)
        held = right & (margins.worst > 0).all(1)
        return cls(len(right), int(right.sum()), int(held.sum()), margins.loss.sum().item())

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Trainer:
    """A step moves each weight by about the learning rate.

    If `relative`, that rate is a share of the size of the weight's tensor, and each tensor, row and
    column also has a gain to learn. A provable network needs some parts many times smaller and
    others larger, which steps on single weights are slow to reach.
    """

    def __init__(
        self, weights: Weights, parameters: Parameters, *, relative: bool, weight_decay: float = 0.0
    ) -> None:
        self._parameters, self._start = parameters, parameters.tensor(weights.values)
        self._scale = parameters.tensor(weights.sizes() if relative else np.ones(1))
        groups = weights.groups() if relative else np.empty((0, len(weights.values)), np.int64)
        self._groups = torch.tensor(groups, device=parameters.device)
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

    def margins(self, items: Sequence[Item], loss: Loss) -> Iterator[Margins]:
        for batch in batches(items):
            self._parameters.set(self._weights() - self._start)
            yield loss(batch)

    def step(self, items: Sequence[Item], loss: Loss, rate: float) -> Tally:
        """The weights stay as they are if the gradient is not finite."""
        self._optimiser.zero_grad()
        total = Tally()
        for margins in self.margins(items, loss):
            torch.autograd.backward(margins.loss.sum() / len(items), inputs=self._learned)
            total += Tally.of(margins)
        if torch.nn.utils.clip_grad_norm_(self._learned, 1.0).isfinite():
            self._optimiser.param_groups[0]["lr"] = rate
            self._optimiser.step()
        return total

    def assess(self, items: Sequence[Item], loss: Loss) -> Tally:
        with torch.no_grad():
            return sum(map(Tally.of, self.margins(items, loss)), Tally())


@contextmanager
def one_thread() -> Iterator[None]:
    """More are no faster on tensors this small, and would reorder the sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
