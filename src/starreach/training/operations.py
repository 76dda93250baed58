"""Each kind of node of a graph in PyTorch: its value, and about its range over intervals.

`network.TorchNetwork` runs these in order. Tensors have the axes [slots, batch]. The ranges only
steer training, so they ignore rounding and need not enclose.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from starreach.relaxations.functions import Fn, Fn2, apply
from starreach.relaxations.planes import derivative

#: Keeps a root or a logarithm, and its gradient, finite where a range leaves its domain.
TINY = 1e-20
#: The exponential of this can still be squared in float32.
LARGEST_EXPONENT = 30.0


def _stairs(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor, float, float], Tensor]:
    """Makes a rounding function pass the gradient straight through."""
    return lambda x, p, q: x + (function(x) - x).detach()


def _from_table(function: Fn, x: Tensor, p: float, q: float) -> Tensor:
    """Takes a function's value and slope from the engines' table. Its curvature is left out."""
    at = x.numpy(force=True).astype(np.float64)
    value, slope = (x.new_tensor(f(function, at, p, q)) for f in (apply, derivative))
    return value + slope * (x - x.detach())


#: Each function of the engines' table. Those that models commonly have get PyTorch's own.
UNARY_FUNCTIONS: dict[Fn, Callable[..., Tensor]] = {f: partial(_from_table, f) for f in Fn} | {
    Fn.LEAKY_RELU: lambda x, p, q: functional.leaky_relu(x, p),
    Fn.CLIP: lambda x, p, q: x.clamp(p, q),
    Fn.SIGMOID: lambda x, p, q: x.sigmoid(),
    Fn.TANH: lambda x, p, q: x.tanh(),
    Fn.SQUARE: lambda x, p, q: x.square(),
    Fn.LOG: lambda x, p, q: x.clamp(min=TINY).log(),
    Fn.EXP: lambda x, p, q: x.clamp(max=LARGEST_EXPONENT).exp(),
    Fn.SQRT: lambda x, p, q: x.clamp(min=TINY).sqrt(),
    Fn.RECIPROCAL: lambda x, p, q: x.reciprocal(),
    Fn.SOFTPLUS: lambda x, p, q: functional.softplus(x),
    Fn.ELU: lambda x, p, q: functional.elu(x, p),
    Fn.ERF: lambda x, p, q: x.erf(),
    Fn.STEP: lambda x, p, q: (x > 0).to(x.dtype),
    Fn.FLOOR: _stairs(torch.floor),
    Fn.ROUND: _stairs(torch.round),
    Fn.GELU: lambda x, p, q: x * (1 + (p * x).erf()) / 2,
    Fn.GELU_TANH: lambda x, p, q: functional.gelu(x, approximate="tanh"),
}
BINARY_FUNCTIONS: dict[Fn2, Callable[[Tensor, Tensor], Tensor]] = {
    Fn2.PRODUCT: torch.mul,
    Fn2.GATE: lambda x, y: x.sigmoid() * y,
    Fn2.GATE_TANH: lambda x, y: x.sigmoid() * y.tanh(),
    Fn2.MAXIMUM: torch.maximum,
    Fn2.HYPOT: lambda x, y: (x.square() + y.square() + TINY).sqrt(),
}

#: The functions whose relaxation is as good at any scale.
SCALE_FREE = Fn.LEAKY_RELU, Fn.CLIP, Fn2.MAXIMUM

Operands = Sequence[Tensor]


class Operation(Protocol):
    """One node. `xs` are its operands, and `radii` the half-widths of intervals around them."""

    def value(self, xs: Operands) -> Tensor: ...

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        """Returns half the width of the result."""

    def relaxed_widths(self, xs: Operands, radii: Operands) -> Operands:
        """Returns, for each operand of a non-linear function, what its relaxation must span."""


def relative(x: Tensor, radius: Tensor) -> Tensor:
    """Divides a radius by the values' own size, so that scaling a layer does not change it."""
    return radius * (x.square().mean(0) + TINY).rsqrt()


class Coefficients:
    """An array that operations read, which its owner sets anew whenever the weights change."""

    def __init__(self, value: Tensor) -> None:
        self.set(value)

    def set(self, value: Tensor) -> None:
        self.value, self.size = value, value.abs()


class _AffineOperation:
    def relaxed_widths(self, xs: Operands, radii: Operands) -> Operands:
        return ()


def _product(matrix: Tensor, x: Tensor) -> Tensor:
    """Multiplies each run of slots by the matrix."""
    if len(x) == matrix.shape[1]:
        return torch.mm(matrix, x)
    return torch.matmul(matrix, torch.unflatten(x, 0, (-1, matrix.shape[1]))).flatten(0, 1)


@dataclass(frozen=True)
class Matrix(_AffineOperation):
    weight: Coefficients

    def value(self, xs: Operands) -> Tensor:
        return _product(self.weight.value, xs[0])

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        return _product(self.weight.size, radii[0])


def _combined(scales: Sequence[Tensor | None], xs: Operands, total: Tensor | None = None) -> Tensor:
    for scale, x in zip(scales, xs, strict=True):
        if total is None:
            total = x if scale is None else scale * x
        else:
            total = total + x if scale is None else total.addcmul(scale, x)
    assert total is not None
    return total


@dataclass(frozen=True)
class Terms(_AffineOperation):
    """A sum of one term or more. A scale of None is 1, and a bias of None is 0."""

    scales: tuple[Coefficients | None, ...]
    bias: Coefficients | None

    def value(self, xs: Operands) -> Tensor:
        scales = [s.value if s else None for s in self.scales]
        return _combined(scales, xs, self.bias.value if self.bias else None)

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        return _combined([s.size if s else None for s in self.scales], radii)


@dataclass(frozen=True)
class Constant(_AffineOperation):
    """A bias alone. It reads one slot, only to learn the size of the batch."""

    bias: Coefficients

    def value(self, xs: Operands) -> Tensor:
        return self.bias.value.expand(-1, xs[0].shape[1])

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        return torch.zeros_like(self.value(xs))


@cache
def _signs(variables: int, device: torch.device) -> list[Tensor]:
    """Returns the ends and the middle of one range, or the corners of two, along leading axes."""
    if variables == 1:
        return [torch.linspace(-1, 1, 3, device=device).view(3, 1, 1)]
    ends = torch.linspace(-1, 1, 2, device=device)
    return [ends.view(2, 1, 1, 1), ends.view(2, 1, 1)]


@dataclass(frozen=True)
class Elementwise:
    function: Callable[..., Tensor]
    scale_free: bool

    def value(self, xs: Operands) -> Tensor:
        return self.function(*xs)

    def interval(self, xs: Operands, radii: Operands) -> tuple[Tensor, Tensor]:
        """Returns a middle and a radius, which are exact for gates and monotone functions."""
        points = map(torch.addcmul, xs, radii, _signs(len(xs), xs[0].device))
        values = self.function(*points).flatten(0, -3)
        low = values.amin(0)
        radius = (values.amax(0) - low) / 2
        return low + radius, radius

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        return self.interval(xs, radii)[1]

    def relaxed_widths(self, xs: Operands, radii: Operands) -> Operands:
        return list(map(relative, xs, radii)) if self.scale_free else radii


@dataclass(frozen=True)
class _VectorOperation(ABC):
    """An operation on matrices [batch, row, column], whose widths are `columns`."""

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

    def relaxed_widths(self, xs: Operands, radii: Operands) -> Operands:
        return radii


class Product(_VectorOperation):
    def _value(self, xs: Operands) -> Tensor:
        return xs[0] @ xs[1]

    def _radius(self, xs: Operands, radii: Operands) -> Tensor:
        return radii[0] @ (xs[1].abs() + radii[1]) + xs[0].abs() @ radii[1]


class Attention(_VectorOperation):
    """The product softmax(x) @ y, or the softmax alone."""

    def _value(self, xs: Operands) -> Tensor:
        weights = xs[0].softmax(-1)
        return weights @ xs[1] if len(xs) > 1 else weights

    def _radius(self, xs: Operands, radii: Operands) -> Tensor:
        weights = xs[0].softmax(-1)
        moves = weights * radii[0].tanh()  # However far the scores go, the weights sum to 1.
        return moves @ xs[1].abs() + weights @ radii[1] if len(xs) > 1 else moves


@dataclass(frozen=True)
class UnitPower(_VectorOperation):
    """The normalisation x / √(weight·Σx² + epsilon)."""

    weight: float
    epsilon: float

    def _gain(self, x: Tensor) -> Tensor:
        return torch.rsqrt(self.weight * x.square().sum(-1, True) + self.epsilon)

    def _value(self, xs: Operands) -> Tensor:
        return xs[0] * self._gain(xs[0])

    def _radius(self, xs: Operands, radii: Operands) -> Tensor:
        scaled = radii[0] * self._gain(xs[0])
        return torch.div(scaled, 1 + scaled * self.weight**0.5)  # No result is past 1/√weight.

    def relaxed_widths(self, xs: Operands, radii: Operands) -> Operands:
        return [relative(xs[0], radii[0])]
