"""Elementwise functions, written with the primitives, and the layers that apply them."""

import inspect
import math
from collections.abc import Callable

import numpy as np

from starreach.base.errors import InputError
from starreach.base.reading import real_array
from starreach.ir.tensor import Tensor
from starreach.model.base import Model
from starreach.relaxations.functions import Fn


def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return x.apply(Fn.LEAKY_RELU, float(x.builder.finite(alpha)))


def clip(x: Tensor, low: float = -np.inf, high: float = np.inf) -> Tensor:
    """Compute min(max(x, low), high), which is `high` when the limits cross."""
    if not (low < np.inf and high > -np.inf):
        raise InputError(f"cannot clip to the limits {low} and {high}")
    return x.apply(Fn.CLIP, min(low, high), high)


def hard_sigmoid(x: Tensor, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
    return clip(x.builder.combine([(alpha, x)], beta), 0, 1)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    if alpha < 0:
        return x.relu() + alpha * clip(x, high=0).apply(Fn.ELU, 1)
    return x.apply(Fn.ELU, float(x.builder.finite(alpha)))


def selu(x: Tensor, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return gamma * elu(x, alpha)


def gelu(x: Tensor) -> Tensor:
    return x.apply(Fn.GELU, math.sqrt(0.5))


def gelu_tanh(x: Tensor) -> Tensor:
    return x.apply(Fn.GELU_TANH)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": Tensor.relu,
    "leaky_relu": leaky_relu,
    "sigmoid": Tensor.sigmoid,
    "tanh": Tensor.tanh,
    "clip": clip,
    "hard_sigmoid": hard_sigmoid,
    "hard_swish": lambda x: x * hard_sigmoid(x),
    "elu": elu,
    "selu": selu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": lambda x: x.sigmoid() * x,
    "mish": lambda x: x * x.apply(Fn.SOFTPLUS).tanh(),
    "softplus": lambda x: x.apply(Fn.SOFTPLUS),
    "softsign": lambda x: x.apply(Fn.SOFTSIGN),
    "softmax": lambda x: x.softmax(),
    "log_softmax": lambda x: x.softmax(log=True),
}


class Activation(Model):
    """A function by name, with its parameters. Softmax runs along the last axis.

    The names: relu, leaky_relu (alpha), sigmoid, tanh, clip (low, high), hard_sigmoid (alpha,
    beta), hard_swish, elu (alpha), selu, gelu, gelu_tanh, silu, mish, softplus, softsign, softmax
    and log_softmax.

    Example:
        >>> Activation("leaky_relu", alpha=0.5)([-2.0, 3.0])
        array([-1.,  3.])
    """

    def __init__(self, name: str, **parameters: float) -> None:
        if name not in FUNCTIONS:
            raise InputError(f"unknown activation {name!r}; choose from {', '.join(FUNCTIONS)}")
        known = list(inspect.signature(FUNCTIONS[name]).parameters)[1:]
        if unknown := sorted(set(parameters) - set(known)):
            raise InputError(f"{name} has no parameter {unknown[0]!r}; it has {known or 'none'}")
        self.name = name
        self.parameters = {
            key: float(real_array(value, key, 0)) for key, value in parameters.items()
        }

    def _summary(self) -> list[str]:
        return [repr(self.name), *(f"{key}={value:g}" for key, value in self.parameters.items())]

    def build(self, x: Tensor) -> Tensor:
        return FUNCTIONS[self.name](x, **self.parameters)
