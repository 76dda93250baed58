"""Attention and normalisation in PyTorch, with about the widths that intervals would give them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from starreach.training.steps import Operands, relative


@dataclass(frozen=True)
class VectorStep(ABC):
    """Inside, operands are matrices [batch, row, column]. `columns` has their widths."""

    columns: tuple[int, ...]

    @abstractmethod
    def _value(self, xs: Operands) -> Tensor: ...

    @abstractmethod
    def _radius(self, xs: Operands, radii: Operands) -> Tensor: ...

    def _matrices(self, xs: Operands) -> Operands:
        return [torch.unflatten(x.T, 1, (-1, n)) for x, n in zip(xs, self.columns, strict=False)]

    def value(self, xs: Operands) -> Tensor:
        return self._value(self._matrices(xs)).flatten(1).T

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        return self._radius(self._matrices(xs), self._matrices(radii)).flatten(1).T

    def strain(self, xs: Operands, radii: Operands) -> Operands:
        return radii


class Product(VectorStep):
    def _value(self, xs: Operands) -> Tensor:
        return xs[0] @ xs[1]

    def _radius(self, xs: Operands, radii: Operands) -> Tensor:
        return radii[0] @ (xs[1].abs() + radii[1]) + xs[0].abs() @ radii[1]


class Attention(VectorStep):
    """softmax(x) @ y, or the softmax alone."""

    def _value(self, xs: Operands) -> Tensor:
        weights = xs[0].softmax(-1)
        return weights @ xs[1] if len(xs) > 1 else weights

    def _radius(self, xs: Operands, radii: Operands) -> Tensor:
        weights = xs[0].softmax(-1)
        moves = weights * radii[0].tanh()  # However far the scores go, the weights sum to 1.
        return moves @ xs[1].abs() + weights @ radii[1] if len(xs) > 1 else moves


@dataclass(frozen=True)
class UnitPower(VectorStep):
    """x / √(weight·Σx² + epsilon)."""

    weight: float
    epsilon: float

    def _gain(self, x: Tensor) -> Tensor:
        return torch.rsqrt(self.weight * x.square().sum(-1, True) + self.epsilon)

    def _value(self, xs: Operands) -> Tensor:
        return xs[0] * self._gain(xs[0])

    def _radius(self, xs: Operands, radii: Operands) -> Tensor:
        scaled = radii[0] * self._gain(xs[0])
        return torch.div(scaled, 1 + scaled * self.weight**0.5)  # No result is past 1/√weight.

    def strain(self, xs: Operands, radii: Operands) -> Operands:
        return [relative(xs[0], radii[0])]
