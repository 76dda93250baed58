"""The mathematics of sliding windows, shared by the layers and the ONNX importer.

Tensors here are [..., *space, channels], so that one position's values are adjacent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError
from starreach.ir.tensor import Tensor
from starreach.model.shapes import check_size, zero_filled

#: A group that reads at most this many values is a sum of scaled terms, not a matrix of its own.
NARROW_GROUP = 32


@dataclass(frozen=True)
class Window:
    """A window along one axis. With `ceil`, a last window may hang over the padded end."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil: bool = False

    def __post_init__(self) -> None:
        numbers = (self.size, self.stride, self.dilation, self.before, self.after)
        whole = all(isinstance(n, int | np.integer) for n in numbers)
        if not whole or min(numbers[:3]) < 1 or min(numbers) < 0:
            raise InputError(
                "a window needs a whole size, stride and dilation from 1, and padding from 0"
            )

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def same_padding(self, length: int) -> int:
        """Return the total padding that gives ⌈length / stride⌉ windows."""
        return max((length - 1) // self.stride * self.stride + self.span - length, 0)

    def count(self, length: int) -> int:
        room = length + self.before + self.after - self.span
        count = (-(-room // self.stride) if self.ceil else room // self.stride) + 1
        if self.ceil and (count - 1) * self.stride >= length + self.before:
            count -= 1
        if count < 1:
            least = self.span - self.before - self.after
            raise InputError(f"the input is too short: a window needs {least} steps, not {length}")
        return count

    def positions(self, length: int) -> Ints:
        """List the steps of each window, as [windows, size]. Padding is outside 0..length−1."""
        starts = np.arange(self.count(length)) * self.stride - self.before
        return np.asarray(starts[:, None] + np.arange(self.size) * self.dilation)


def patches(slots: Ints, windows: Sequence[Window]) -> Ints:
    """Gather the slots under each window.

    Args:
        slots: The input, [..., *space, channels].
        windows: One window for each axis of the space.

    Returns:
        The slots as [..., *positions, taps, channels], with −1 in the padding.
    """
    rank = len(windows)
    if slots.ndim <= rank:
        raise InputError(f"a window needs an input [..., time, features], not {list(slots.shape)}")
    lead, space, channels = slots.shape[: -rank - 1], slots.shape[-rank - 1 : -1], slots.shape[-1]
    counts = [window.count(n) for window, n in zip(windows, space, strict=True)]
    check_size([*lead, *counts, *(window.size for window in windows), channels])
    padded = np.pad(slots, [(0, 0)] * len(lead) + [(0, 1)] * rank + [(0, 0)], constant_values=-1)
    index: list[Any] = []
    for axis, (window, n) in enumerate(zip(windows, space, strict=True)):
        at = window.positions(n)
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = at.shape
        index.append(np.where((at >= 0) & (at < n), at, n).reshape(shape))
    under: Ints = padded[(..., *index, slice(None))]
    return under.reshape(*lead, *counts, -1, channels)


def kernel_matrix(weight: Array) -> Floats:
    """Reshape a kernel [outputs, channels, *taps] as the matrix [outputs, taps · channels]."""
    return np.array(np.moveaxis(weight, 1, -1), np.float64, order="C").reshape(len(weight), -1)


def convolve(
    x: Tensor, matrix: Floats | Tensor, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """Cross-correlate x [..., *space, channels] with a kernel, given as its `kernel_matrix`."""
    under = zero_filled(x, patches(x.slots, windows))
    *lead, taps, channels = under.shape
    outputs = matrix.shape[0]
    if groups < 1 or outputs % groups or taps * channels != matrix.shape[1] * groups:
        expected = matrix.shape[1] // taps * groups
        raise InputError(f"the convolution takes {expected} channels, not {channels}")
    width, each = matrix.shape[1], outputs // groups
    grouped = under.move(
        lambda slots: slots.reshape(*lead, taps, groups, -1).swapaxes(-3, -2)
    ).reshape(*lead, groups, width)
    if groups > 1 and width <= NARROW_GROUP:
        source = grouped[..., np.arange(outputs) // each, :]
        return x.builder.combine([(matrix[:, k], source[..., k]) for k in range(width)])
    parts = [grouped[..., g, :].linear(matrix[g * each : (g + 1) * each]) for g in range(groups)]
    return x.builder.concatenate(parts, -1)


def max_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    under = patches(x.slots, windows)
    # Padding never wins, so a value of the same window stands in for it.
    member = under.max(axis=-2, keepdims=True)
    if (member < 0).any():
        raise InputError("a pooling window lies wholly in the padding")
    return Tensor(x.builder, np.where(under < 0, member, under)).max(-2)


def average_pool(x: Tensor, windows: Sequence[Window], *, count_padding: bool = False) -> Tensor:
    total = zero_filled(x, patches(x.slots, windows)).sum(-2)
    count = np.ones((), np.int64)
    for window, n in zip(windows, x.shape[-len(windows) - 1 : -1], strict=True):
        low, high = (-window.before, n + window.after) if count_padding else (0, n)
        at = window.positions(n)
        count = count[..., None] * ((at >= low) & (at < high)).sum(axis=1)
    return total / count[..., None]
