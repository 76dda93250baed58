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

from starreach.base.arrays import Array, Ints
from starreach.base.errors import InputError
from starreach.ir.nodes import Sum, Unary
from starreach.ir.tensor import Tensor
from starreach.layers.activations import clip
from starreach.model.tracer import UndecidedError
from starreach.relaxations.functions import Fn

#: With p ≥ 0, these never change the sign of their argument, and give 0 at 0.
SIGN_KEEPING = (Fn.LEAKY_RELU, Fn.ELU, Fn.TANH, Fn.ERF, Fn.SOFTSIGN)


@dataclass(frozen=True, eq=False)
class Side:
    """The mask [direction · x > 0], with either value at x = 0.

    A choice by the sign of x may be continuous, as where(x > 0, x, 0.1·x) and Keras's ELU are. If t
    is zero where x is, and has the sign of x elsewhere, then [x > 0]·t = max(t, 0), so the mask
    need not be decided.
    """

    x: Ints
    direction: int

    def other(self) -> Side:
        return Side(self.x, -self.direction)

    def times(self, t: object) -> Tensor | None:
        """Return mask · t if t follows the sign of x or of −x, and otherwise None."""
        if not isinstance(t, Tensor) or t.shape != self.x.shape:
            return None
        graph, slots, sign = t.builder.finish(t), t.slots, self.direction
        while not np.array_equal(slots, self.x):
            k, last = graph.owners(np.array([slots.min(), slots.max()]))
            if k < 0 or k != last:
                return None
            node, places = graph.nodes[k], slots - graph.starts[k]
            if isinstance(node, Unary) and node.function in SIGN_KEEPING and node.p >= 0:
                slots = node.x[places]
            elif isinstance(node, Sum) and len(node.x) == 1 and not node.bias.any():
                if node.scale.min() < 0 < node.scale.max():
                    return None
                slots, sign = node.x[0, places], -sign if node.scale.min() < 0 else sign
            else:
                return None
        return t.relu() if sign > 0 else clip(t, high=0)


@dataclass(frozen=True, eq=False)
class Undecided:
    """A mask, a sign or a count that lies between `low` and `high`. `source` labels its node."""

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
    """Require a value to be the same for the whole set, as an index or a loop's condition must."""
    if isinstance(value, Undecided):
        raise undecided_error(value.source)
    return value


def computed(value: Any) -> Any:
    """Return a value as the graph computes it, which for an open mask is its tensor."""
    if isinstance(value, Undecided) and value.tensor is not None:
        return value.tensor
    return decided(value)


def ends(value: Any) -> tuple[Any, Any]:
    return (value.low, value.high) if isinstance(value, Undecided) else (value, value)


def between(low: Array, high: Array, source: str, compute: Callable[[], Tensor | None]) -> Any:
    """Return a constant if the ends meet, and else an open mask whose tensor `compute` gives."""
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
    """Compute where(mask, yes, no) for an open mask."""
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
