"""The fully connected layer."""

from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.reading import real_array
from starreach.ir.tensor import Tensor
from starreach.model.base import Model


class Dense(Model):
    """A fully connected layer, weight @ x + bias along the last axis.

    Args:
        weight: The matrix [outputs, inputs], as in PyTorch.
        bias: The vector [outputs], if there is one.

    Example:
        >>> Dense([[1.0, 2.0]], [0.5])([1.0, 1.0])
        array([3.5])
    """

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None) -> None:
        self.weight = real_array(weight, "weight", 2)
        self.bias = bias_vector(bias, "bias", len(self.weight))

    def _summary(self) -> list[str]:
        return [f"{self.weight.shape[1]} → {len(self.weight)}"]

    def build(self, x: Tensor) -> Tensor:
        return x.linear(self.weight, self.bias)


def bias_vector(values: ArrayLike | None, name: str, size: int) -> Floats | None:
    vector = None if values is None else real_array(values, name, 1)
    if vector is not None and len(vector) != size:
        raise InputError(f"{name} has {len(vector)} entries, but the weights need {size}")
    return vector
