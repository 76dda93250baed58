"""Masks that the bounds leave open, and the choices that they make.

Such a mask is a range of whole numbers, and also a tensor of steps that computes it at each input.
The range may yet be decided: Keras masks a step if *all* its features are zero. If it is not, the
tensor goes into the graph, whose bounds then hold for both sides of the choice.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.importers.onnx.kinks import Side
from starreach.ir.tensor import Tensor
from starreach.model.tracer import UndecidedError


@dataclass(frozen=True, eq=False)
class Undecided:
    """A mask, a sign or a count, between `low` and `high`. `source` made it."""

    low: Array
    high: Array
    source: str
    #: None where no graph computes it, as for a test for NaN.
    tensor: Tensor | None
    side: Side | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape


def undecided_error(source: str) -> UndecidedError:
    return UndecidedError(
        f"{source} may not come out the same for every input in the set, and no bound covers "
        "both outcomes; a smaller set may be decided"
    )


def decided(value: Any) -> Any:
    """A value that must be the same for the whole set, such as an index or a loop's condition."""
    if isinstance(value, Undecided):
        raise undecided_error(value.source)
    return value


def computed(value: Any) -> Any:
    """The value as the graph computes it."""
    if isinstance(value, Undecided) and value.tensor is not None:
        return value.tensor
    return decided(value)


def ends(value: Any) -> tuple[Any, Any]:
    return (value.low, value.high) if isinstance(value, Undecided) else (value, value)


def between(low: Array, high: Array, source: str, compute: Callable[[], Tensor | None]) -> Any:
    """A constant if the ends meet. Otherwise `compute` gives the elements at which they do not."""
    low, high = np.asarray(low), np.asarray(high)
    if np.array_equal(low, high):
        return low
    try:
        tensor = compute()
    except InputError:  # The range alone may be all that is needed.
        tensor = None
    if tensor is not None and (low == high).any():
        tensor = tensor.builder.move(lambda a, b: np.where(low == high, a, b), low, tensor)
    return Undecided(low, high, source, tensor)


def choose(mask: Undecided, yes: Any, no: Any) -> Any:
    """where(mask, yes, no)."""
    sides = [ends(yes), ends(no)]
    if any(isinstance(low, Tensor) or low.dtype.kind == "f" for low, _ in sides):
        return _blend(mask, computed(yes), computed(no))
    low, high = (
        extreme(np.where(mask.low, a, b), np.where(mask.high, a, b))
        for extreme, a, b in zip((np.minimum, np.maximum), *sides, strict=True)
    )
    return between(low, high, mask.source, lambda: _blend(mask, computed(yes), computed(no)))


def _blend(mask: Undecided, yes: Tensor | Array, no: Tensor | Array) -> Tensor:
    on: Tensor = computed(mask)
    # A fill value that is never chosen may be infinite.
    yes, no = (
        x if isinstance(x, Tensor) else np.where(chosen, x, 0).astype(np.float64)
        for x, chosen in ((yes, mask.high), (no, ~mask.low))
    )
    if isinstance(yes, Tensor) and isinstance(no, Tensor):
        mixed = no + on * (yes - no)
    else:  # A huge fill value must not swallow the other side by rounding.
        mixed = on * yes + (1.0 - on) * no

    def pick(both: Array, a: Array, b: Array) -> Array:
        return np.where(mask.low, a, np.where(mask.high, both, b))

    return on.builder.move(pick, mixed, yes, no)
