"""Choices on the sign of x that are continuous, such as where(x > 0, x, 0.1·x) or Keras's ELU.

If t is zero where x is, and has the sign of x elsewhere, then [x > 0]·t = max(t, 0). Such a mask
need not be decided.
"""

from dataclasses import dataclass

import numpy as np

from starreach.base.arrays import Ints
from starreach.ir.nodes import Sum, Unary
from starreach.ir.tensor import Tensor
from starreach.layers.activations import clip
from starreach.relaxations.functions import Fn

#: With p ≥ 0, these never change the sign of their argument, and give 0 at 0.
SIGN_KEEPING = (Fn.LEAKY_RELU, Fn.ELU, Fn.TANH, Fn.ERF, Fn.SOFTSIGN)


@dataclass(frozen=True, eq=False)
class Side:
    """The mask [direction · x > 0], with either value at x = 0."""

    x: Ints
    direction: int

    def other(self) -> "Side":
        return Side(self.x, -self.direction)

    def times(self, t: object) -> Tensor | None:
        """mask · t, if t follows the sign of x or of −x."""
        if not isinstance(t, Tensor) or t.shape != self.x.shape:
            return None
        graph, slots, sign = t.builder.finish(t), t.slots, self.direction
        starts = np.cumsum([graph.input_size, *(node.size for node in graph.nodes)])
        while not np.array_equal(slots, self.x):
            k, last = np.searchsorted(starts, [slots.min(), slots.max()], "right") - 1
            if k < 0 or k != last:
                return None
            node, places = graph.nodes[k], slots - starts[k]
            if isinstance(node, Unary) and node.function in SIGN_KEEPING and node.p >= 0:
                slots = node.x[places]
            elif isinstance(node, Sum) and len(node.x) == 1 and not node.bias.any():
                if node.scale.min() < 0 < node.scale.max():
                    return None
                slots, sign = node.x[0, places], -sign if node.scale.min() < 0 else sign
            else:
                return None
        return t.relu() if sign > 0 else clip(t, high=0)
