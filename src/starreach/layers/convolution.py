"""Convolution and pooling along time. These layers take [..., time, features]."""

from dataclasses import replace

from numpy.typing import ArrayLike

from starreach.base.errors import InputError
from starreach.base.reading import real_array
from starreach.ir.tensor import Tensor
from starreach.layers.dense import bias_vector
from starreach.layers.windows import Window, average_pool, convolve, kernel_matrix, max_pool
from starreach.model.base import Model

Padding = str | int | tuple[int, int]


def _steps(x: Tensor) -> int:
    if x.ndim < 2:
        raise InputError(f"expected an input [..., time, features], not {list(x.shape)}")
    return x.shape[-2]


class _Sliding(Model):
    def __init__(self, size: int, stride: int, dilation: int, padding: Padding) -> None:
        plain = Window(size, stride, dilation)
        named = {"valid": (0, 0), "same": (0, 0), "causal": (plain.span - 1, 0)}
        if isinstance(padding, str) and padding not in named:
            raise InputError(f"unknown padding {padding!r}; use {', '.join(named)} or a number")
        if isinstance(padding, str):
            before, after = named[padding]
        else:
            before, after = padding if isinstance(padding, tuple | list) else (padding, padding)
        self.window = replace(plain, before=before, after=after)
        self.same = padding == "same"

    def _summary(self) -> list[str]:
        window = self.window
        padding = "same" if self.same else (window.before, window.after)
        shown = {"stride": window.stride, "dilation": window.dilation, "padding": padding}
        return [
            f"size={window.size}",
            *(f"{k}={v!r}" for k, v in shown.items() if v not in (1, (0, 0))),
        ]

    def _windows(self, x: Tensor) -> list[Window]:
        total = self.window.same_padding(_steps(x))
        same = replace(self.window, before=total // 2, after=total - total // 2)
        return [same if self.same else self.window]


class Conv1D(_Sliding):
    """A convolution along time.

    It gives y[t, o] = bias[o] + Σ weight[o, c, k] · x[t · stride + k · dilation, c].

    Args:
        weight: The kernel [outputs, features / groups, taps], as in PyTorch.
        bias: The vector [outputs], if there is one.
        stride: The steps from one window to the next.
        dilation: The steps from one tap to the next.
        groups: The number of runs of features that are convolved apart.
        padding: "valid", "same", "causal", a number of zeros for each end, or (before, after).

    Example:
        >>> Conv1D([[[-1.0, 1.0]]], padding="causal")([[1.0], [3.0], [6.0]]).ravel()
        array([1., 2., 3.])
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        padding: Padding = "valid",
    ) -> None:
        kernel = real_array(weight, "weight", 3)
        super().__init__(kernel.shape[2], stride, dilation, padding)
        if groups < 1 or len(kernel) % groups:
            raise InputError(f"{groups} groups do not divide {len(kernel)} outputs")
        self.matrix, self.groups = kernel_matrix(kernel), groups
        self.bias = bias_vector(bias, "bias", len(kernel))

    def _summary(self) -> list[str]:
        features = self.matrix.shape[-1] // self.window.size * self.groups
        return [
            f"{features} → {len(self.matrix)}",
            *super()._summary(),
            *self._changed_options(groups=1),
        ]

    def build(self, x: Tensor) -> Tensor:
        y = convolve(x, self.matrix, self._windows(x), self.groups)
        return y if self.bias is None else y + self.bias


class _Pool(_Sliding):
    def __init__(self, size: int, *, stride: int | None = None, padding: Padding = "valid") -> None:
        super().__init__(size, size if stride is None else stride, 1, padding)


class MaxPool1D(_Pool):
    """The largest of each `size` steps. The stride is `size` unless given.

    `padding` is as in `Conv1D`.

    Example:
        >>> MaxPool1D(2)([[1.0], [3.0], [2.0], [0.0]]).ravel()
        array([3., 2.])
    """

    def build(self, x: Tensor) -> Tensor:
        return max_pool(x, self._windows(x))


class AveragePool1D(_Pool):
    """The mean of each `size` steps, padding left out. The stride is `size` unless given.

    `padding` is as in `Conv1D`.

    Example:
        >>> AveragePool1D(2)([[1.0], [3.0], [2.0], [0.0]]).ravel()
        array([2., 1.])
    """

    def build(self, x: Tensor) -> Tensor:
        return average_pool(x, self._windows(x))


class GlobalMaxPool(Model):
    """Each feature's largest value over time.

    Example:
        >>> GlobalMaxPool()([[1.0, 4.0], [3.0, 2.0]])
        array([3., 4.])
    """

    def build(self, x: Tensor) -> Tensor:
        _steps(x)
        return x.max(-2)


class GlobalAveragePool(Model):
    """Each feature's mean over time.

    Example:
        >>> GlobalAveragePool()([[1.0, 4.0], [3.0, 2.0]])
        array([2., 3.])
    """

    def build(self, x: Tensor) -> Tensor:
        _steps(x)
        return x.mean(-2)


class Flatten(Model):
    """[..., time, features] as [..., time · features], one step after another.

    Example:
        >>> Flatten()([[1.0, 4.0], [3.0, 2.0]])
        array([1., 4., 3., 2.])
    """

    def build(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-2], _steps(x) * x.shape[-1])
