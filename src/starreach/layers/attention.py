"""Self-attention and the Transformer's other layers, on inputs of shape [..., steps, features]."""

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.base.reading import real_array
from starreach.ir.tensor import Tensor
from starreach.model.base import Model


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape [..., steps, heads·size] to [..., heads, steps, size]."""
    if not heads or x.shape[-1] % heads:
        raise InputError(f"{x.shape[-1]} features do not divide into {heads} heads")
    return x.move(lambda s: s.reshape(*s.shape[:-1], heads, -1).swapaxes(-2, -3))


def joined_heads(x: Tensor) -> Tensor:
    return x.move(lambda s: s.swapaxes(-2, -3).reshape(*s.shape[:-3], s.shape[-2], -1))


def _check_sequence(x: Tensor) -> None:
    if x.ndim < 2:
        raise InputError(f"the input must have the shape [steps, features], not {list(x.shape)}")


class SelfAttention(Model):
    """Multi-head self-attention: softmax(q·kᵀ/√size + mask)·v in each head, and then `output`.

    See Vaswani et al., "Attention Is All You Need", NeurIPS, 2017.

    `query`, `key`, `value` and `output` are layers such as `Dense`. The heads take equal runs of
    the features, as in PyTorch and Keras. With `causal`, a step sees no later one. `mask` is added
    to the scores [heads, steps, steps], and may hold −∞; as booleans, it is true where a step may
    look.

    Example:
        >>> from starreach.layers.dense import Dense
        >>> same = Dense(np.eye(2))
        >>> SelfAttention(same, same, same, causal=True)([[1.0, 0.0], [0.0, 0.0]])
        array([[1. , 0. ],
               [0.5, 0. ]])
    """

    def __init__(
        self,
        query: Model,
        key: Model,
        value: Model,
        output: Model | None = None,
        *,
        heads: int = 1,
        causal: bool = False,
        mask: ArrayLike | None = None,
    ) -> None:
        if heads != int(heads) or heads < 1:
            raise InputError(f"heads must be a whole number from 1, not {heads!r}")
        self.query, self.key, self.value, self.output = query, key, value, output
        self.heads, self.causal = int(heads), causal
        self.mask = None if mask is None else np.asarray(mask)

    def _summary(self) -> list[str]:
        return [*super()._summary(), *self._changed_options(heads=1, causal=False)]

    def _bias(self, shape: tuple[int, ...]) -> Array:
        bias = np.zeros(()) if self.mask is None else self.mask
        bias = np.where(bias, 0.0, -np.inf) if bias.dtype == bool else bias
        try:
            bias = np.broadcast_to(bias, shape)
        except ValueError:
            raise InputError(
                f"a mask of shape {list(bias.shape)} does not fit scores of shape {list(shape)}"
            ) from None
        bias = np.where(np.tri(shape[-1], dtype=bool), bias, -np.inf) if self.causal else bias
        if np.isneginf(bias).all(axis=-1).any():
            raise InputError("the mask leaves a step with nothing to look at")
        return bias

    def build(self, x: Tensor) -> Tensor:
        _check_sequence(x)
        q, k, v = (split_heads(f.build(x), self.heads) for f in (self.query, self.key, self.value))
        scores = q @ k.move(lambda slots: slots.mT) * q.shape[-1] ** -0.5
        if (bias := self._bias(scores.shape)).any():
            scores = scores.masked(bias)
        result = joined_heads(scores.softmax() @ v)
        return result if self.output is None else self.output.build(result)


class Residual(Model):
    """A skip connection, x + layer(x).

    Example:
        >>> from starreach.layers.dense import Dense
        >>> Residual(Dense([[2.0]]))([1.0])
        array([3.])
    """

    def __init__(self, layer: Model) -> None:
        self.layer = layer

    def build(self, x: Tensor) -> Tensor:
        y = self.layer.build(x)
        if y.shape != x.shape:
            raise InputError(f"the layer turns the shape {list(x.shape)} into {list(y.shape)}")
        return x + y


class Positions(Model):
    """Adds row t of `table` to step t. With no table, it adds sines and cosines of the step.

    Feature 2i of n gets sin(t/10000^(2i/n)), and the next the cosine (Vaswani et al., 2017).

    Example:
        >>> Positions()(np.zeros((2, 2))).round(2)
        array([[0.  , 1.  ],
               [0.84, 0.54]])
    """

    def __init__(self, table: ArrayLike | None = None) -> None:
        self.table = None if table is None else real_array(table, "table")

    def build(self, x: Tensor) -> Tensor:
        _check_sequence(x)
        steps, n = x.shape[-2:]
        if self.table is None:
            angles = np.arange(steps)[:, None] / 10_000 ** (np.arange(n) // 2 * 2 / n)
            return x + np.where(np.arange(n) % 2, np.cos(angles), np.sin(angles))
        if self.table.shape[1:] != (n,) or self.table.shape[0] < steps:
            raise InputError(
                f"a table of shape {list(self.table.shape)} does not cover {steps} steps of {n} "
                "features"
            )
        return x + self.table[:steps]


class ClassToken(Model):
    """Puts a fixed step before the others.

    Example:
        >>> ClassToken([5.0])([[1.0]])
        array([[5.],
               [1.]])
    """

    def __init__(self, token: ArrayLike) -> None:
        self.token = real_array(token, "token").ravel()

    def build(self, x: Tensor) -> Tensor:
        _check_sequence(x)
        if (features := self.token.shape[0]) != x.shape[-1]:
            raise InputError(f"a token of {features} features does not fit {x.shape[-1]}")
        first = x.builder.move(
            lambda s: np.broadcast_to(s, (*x.shape[:-2], 1, features)), self.token
        )
        return x.builder.concatenate([first, x], -2)
