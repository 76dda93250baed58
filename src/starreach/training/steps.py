"""Each kind of node in PyTorch: its value, and its range over intervals. Nothing here is a proof.

Tensors are [slots, batch].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from starreach.relaxations.functions import Fn, Fn2

#: Keeps a root or a logarithm, and its gradient, finite where a range leaves its domain.
TINY = 1e-20
#: Its exponential can still be squared in float32.
LARGEST_EXPONENT = 30.0


def _stairs(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor, float, float], Tensor]:
    """Rounding passes the gradient straight through."""
    return lambda x, p, q: x + (function(x) - x).detach()


UNARY_FUNCTIONS: dict[Fn, Callable[..., Tensor]] = {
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
    Fn.SOFTSIGN: lambda x, p, q: x / (1 + x.abs()),
    Fn.STEP: lambda x, p, q: (x > 0).to(x.dtype),
    Fn.FLOOR: _stairs(torch.floor),
    Fn.ROUND: _stairs(torch.round),
    Fn.SIN: lambda x, p, q: x.sin(),
    Fn.COS: lambda x, p, q: x.cos(),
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

#: Those whose relaxation is as good at any scale.
SCALE_FREE = Fn.LEAKY_RELU, Fn.CLIP, Fn2.MAXIMUM

Operands = Sequence[Tensor]


class Step(Protocol):
    def value(self, xs: Operands) -> Tensor: ...

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        """Half the width of the result, where each operand is within its radius of x."""

    def strain(self, xs: Operands, radii: Operands) -> Operands:
        """For each operand of a non-linear function, the width that its relaxation must span."""


def relative(x: Tensor, radius: Tensor) -> Tensor:
    """The radius in units of the values' own size, which scaling a layer does not change."""
    return radius * (x.square().mean(0) + TINY).rsqrt()


class Coefficients:
    """An array that steps read, which its owner sets anew whenever the weights change."""

    def __init__(self, value: Tensor) -> None:
        self.set(value)

    def set(self, value: Tensor) -> None:
        self.value, self.size = value, value.abs()


class Affine:
    def strain(self, xs: Operands, radii: Operands) -> Operands:
        return ()


def _product(matrix: Tensor, x: Tensor) -> Tensor:
    """The matrix times each run of slots."""
    if len(x) == matrix.shape[1]:
        return torch.mm(matrix, x)
    return torch.matmul(matrix, torch.unflatten(x, 0, (-1, matrix.shape[1]))).flatten(0, 1)


@dataclass(frozen=True)
class Matrix(Affine):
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
class Terms(Affine):
    """A sum of one term or more. A scale of None is 1, and a bias of None is 0."""

    scales: tuple[Coefficients | None, ...]
    bias: Coefficients | None

    def value(self, xs: Operands) -> Tensor:
        scales = [s.value if s else None for s in self.scales]
        return _combined(scales, xs, self.bias.value if self.bias else None)

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        return _combined([s.size if s else None for s in self.scales], radii)


@dataclass(frozen=True)
class Constant(Affine):
    """It reads one slot, for the size of the batch alone."""

    bias: Coefficients

    def value(self, xs: Operands) -> Tensor:
        return self.bias.value.expand(-1, xs[0].shape[1])

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        return torch.zeros_like(self.value(xs))


@cache
def _signs(variables: int, device: torch.device) -> list[Tensor]:
    """The ends and the middle of one range, or the corners of two, along leading axes."""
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
        """The middle and the radius. They are exact for ReLUs, gates and all that is monotone."""
        points = map(torch.addcmul, xs, radii, _signs(len(xs), xs[0].device))
        values = self.function(*points).flatten(0, -3)
        low = values.amin(0)
        radius = (values.amax(0) - low) / 2
        return low + radius, radius

    def radius(self, xs: Operands, radii: Operands) -> Tensor:
        return self.interval(xs, radii)[1]

    def strain(self, xs: Operands, radii: Operands) -> Operands:
        return list(map(relative, xs, radii)) if self.scale_free else radii
