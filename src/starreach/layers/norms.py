"""Normalisation of the features, which are the last axis."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.reading import real_array
from starreach.ir.tensor import Tensor
from starreach.model.base import Model
from starreach.relaxations.functions import Fn

#: This leaves room under the largest float32 for rounding, and for a sum.
LARGEST_GAIN = 1e37


def unit_power(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Compute x / √(mean x² + epsilon), with the mean over these axes."""
    return x / (x.apply(Fn.SQUARE).mean(axes, True) + epsilon).apply(Fn.SQRT)


def standardised(
    x: Tensor, scale: Floats, bias: Floats, mean: Floats, variance: Floats, epsilon: float
) -> Tensor:
    # Two nodes: one merged bias would be a coefficient computed with cancellation.
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + epsilon)
        # A runtime works out the gain, and its product with the mean, in float32.
        if not isinstance(gain, Tensor) and (abs(gain) * (1 + abs(mean)) > LARGEST_GAIN).any():
            x.builder.not_float32 = (
                f"{x.builder.source}: float32 proofs do not cover a gain, scale / √variance, that "
                "overflows in float32; rescale the layer"
            )
    return x.builder.combine([(gain, x - mean)], bias)


def _check_features(x: Tensor, *vectors: Floats) -> None:
    if wrong := [v.shape for v in vectors if v.shape not in ((), x.shape[-1:])]:
        raise InputError(
            f"parameters of shape {list(wrong[0])} do not fit an input of shape {list(x.shape)}"
        )


class BatchNorm(Model):
    """Batch normalisation: scale · (x − mean) / √(variance + epsilon) + bias.

    Example:
        >>> BatchNorm([1.0], [4.0], epsilon=0)([5.0])
        array([2.])
    """

    def __init__(
        self,
        mean: ArrayLike,
        variance: ArrayLike,
        scale: ArrayLike = 1.0,
        bias: ArrayLike = 0.0,
        *,
        epsilon: float = 1e-5,
    ) -> None:
        self.mean, self.variance = real_array(mean, "mean"), real_array(variance, "variance")
        self.scale, self.bias = real_array(scale, "scale"), real_array(bias, "bias")
        self.epsilon = epsilon
        if not (self.variance + epsilon > 0).all():
            raise InputError("variance + epsilon must be above 0")

    def build(self, x: Tensor) -> Tensor:
        parameters = self.scale, self.bias, self.mean, self.variance
        _check_features(x, *parameters)
        return standardised(x, *parameters, self.epsilon)


class LayerNorm(Model):
    """Layer normalisation of each step: scale · (x − mean x) / √(var x + epsilon) + bias.

    Example:
        >>> LayerNorm(epsilon=0)([1.0, 5.0])
        array([-1.,  1.])
    """

    def __init__(self, scale: ArrayLike = 1.0, bias: ArrayLike = 0.0, *, epsilon: float = 1e-5):
        self.scale, self.bias = real_array(scale, "scale"), real_array(bias, "bias")
        self.epsilon = epsilon

    def build(self, x: Tensor) -> Tensor:
        _check_features(x, self.scale, self.bias)
        normal = unit_power(x - x.mean(-1, True), [-1], self.epsilon)
        return x.builder.combine([(self.scale, normal)], self.bias)


class RMSNorm(Model):
    """RMS normalisation of each step: scale · x / √(mean x² + epsilon).

    Example:
        >>> RMSNorm(epsilon=0)([1.0, 7.0])
        array([0.2, 1.4])
    """

    def __init__(self, scale: ArrayLike = 1.0, *, epsilon: float = 1e-5):
        self.scale, self.epsilon = real_array(scale, "scale"), epsilon

    def build(self, x: Tensor) -> Tensor:
        _check_features(x, self.scale)
        return unit_power(x, [-1], self.epsilon) * self.scale
