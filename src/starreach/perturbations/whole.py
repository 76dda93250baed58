"""What a perturbation needs to know of a whole sample, when it disturbs only an excerpt of it.

A set's levels are relative to the whole recording: its RMS, its peak or its mean. Each such figure
is measured once, a block at a time, and travels to workers in place of the recording.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np
from numpy.typing import DTypeLike

from starreach.base import spool
from starreach.base.arrays import Array, Floats

Figure = TypeVar("Figure")


def rms(blocks: Iterable[Floats]) -> float:
    """Returns the RMS of all the blocks' n values together, to a relative gamma(n + 8).

    Each block is scaled by its peak, which keeps the squares in range.
    """
    parts, count = [], 0
    for block in blocks:
        count += block.size
        if peak := float(np.abs(block).max(initial=0)):
            parts.append((peak, float(np.square(block / peak).sum())))
    top = max((peak for peak, _ in parts), default=0.0)
    return top * math.sqrt(math.fsum((peak / top) ** 2 * total for peak, total in parts) / count)


class WholeSample:
    """A whole sample, with the figures that have been measured on it.

    A pickled copy has those figures but not the values, so a kind must take all its measurements
    before it gives its first signal.

    Args:
        x: The values, [time, feature] or [samples]. They may be spooled.
        dtype: The type to which the model's input rounds them.

    Attributes:
        length: The number of time steps.
        size: The number of values.
        token: The same in every copy, and in no other sample.
    """

    def __init__(self, x: Array, dtype: DTypeLike = np.float64) -> None:
        self._x, self._dtype, self.token = x, dtype, uuid4()
        self.length, self.size = len(x) if x.ndim else 1, x.size
        self._figures: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_x"}

    def excerpt(self, start: int, stop: int) -> Array:
        """Returns the steps from `start` to `stop`, in the model's type."""
        return spool.excerpt(self._x, start, stop).astype(self._dtype, copy=False)

    def blocks(self) -> Iterator[Floats]:
        """Yields the values in consecutive parts, as float64."""
        for block in spool.blocks(self._x):
            yield block.astype(self._dtype, copy=False).astype(np.float64, copy=False)

    def measured(self, name: Hashable, measure: Callable[[], Figure]) -> Figure:
        """Returns the figure of this name, which `measure` gives the first time."""
        if name not in self._figures:
            self._figures[name] = measure()
        figure: Figure = self._figures[name]
        return figure

    @property
    def rms(self) -> float:
        return self.measured("rms", lambda: rms(self.blocks()))

    @property
    def peak(self) -> float:
        return self.measured("peak", lambda: max(map(spool.peak, self.blocks())))

    @property
    def mean(self) -> Floats:
        """Each feature's mean over time, [features]."""
        tables = (block.reshape(len(block), -1) for block in self.blocks())
        total = self.measured("sum", lambda: np.sum([t.sum(axis=0) for t in tables], axis=0))
        return np.asarray(total / self.length)
