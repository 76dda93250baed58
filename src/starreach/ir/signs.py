"""Sign analysis: ranges of a graph's outputs that need no outward rounding.

Rounded bounds can never prove that a ReLU's output is at least 0, since it touches that end. A sum,
a product or a positive multiple of values that are at least 0 is at least 0, over the reals and in
floating point alike, in any order and with any relative error in the coefficients. A maximum or a
clip only picks one of its operands.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Floats
from starreach.ir.nodes import Graph, Linear, Node, Sum, Unary, Vector
from starreach.relaxations.functions import UNARY_FUNCTIONS, Fn, Fn2

Range = tuple[ArrayLike, ArrayLike]
#: Maps a node and the bounds of its operands, shaped as `node.x`, to the bounds of its results.
RangeRule = Callable[[Any, Floats, Floats], Range]


def _signs(negative: ArrayLike, positive: ArrayLike) -> Range:
    """Return the range of values of which we know only whether they may take each sign."""
    return np.where(negative, -np.inf, 0.0), np.where(positive, np.inf, 0.0)


def _linear(node: Linear, low: Floats, high: Floats) -> Range:
    minus, plus = low < 0, high > 0
    up, down = (node.weight.T > 0).astype(np.float32), (node.weight.T < 0).astype(np.float32)
    return _signs(minus @ up + plus @ down > 0, plus @ up + minus @ down > 0)


def _sum(node: Sum, low: Floats, high: Floats) -> Range:
    minus, plus, scale = low < 0, high > 0, node.scale
    return _signs(
        np.where(scale > 0, minus, plus & (scale < 0)).any(axis=0) | (node.bias < 0),
        np.where(scale > 0, plus, minus & (scale < 0)).any(axis=0) | (node.bias > 0),
    )


def _product(node: Node, low: Floats, high: Floats) -> Range:
    minus, plus = low < 0, high > 0
    return _signs((minus & plus[::-1]).any(axis=0), minus.all(axis=0) | plus.all(axis=0))


def _leaky_relu(node: Unary, low: Floats, high: Floats) -> Range:
    return _signs((low < 0) & (node.p > 0), (high > 0) | ((low < 0) & (node.p < 0)))


_IN_ANY_ARITHMETIC: dict[Any, RangeRule] = {
    Linear: _linear,
    Sum: _sum,
    Fn2.MAXIMUM: lambda node, low, high: (low.max(axis=0), high.max(axis=0)),
    Fn2.PRODUCT: _product,
    Fn.CLIP: lambda node, low, high: (low.clip(node.p, node.q), high.clip(node.p, node.q)),
    Fn.LEAKY_RELU: _leaky_relu,
    Fn.SQUARE: lambda node, low, high: _signs(False, (low < 0) | (high > 0)),
    object: lambda node, low, high: (-np.inf, np.inf),
}
#: A runtime's approximation of a function may leave its codomain, so these need real arithmetic.
OVER_THE_REALS: dict[Any, RangeRule] = _IN_ANY_ARITHMETIC | {
    Unary: lambda node, low, high: UNARY_FUNCTIONS[node.function].codomain,
    Vector: lambda node, low, high: node.function.codomain,
}


def exact_ranges(graph: Graph, lower: Floats, upper: Floats, real: bool) -> tuple[Floats, Floats]:
    """Bound a graph's output by closed ranges that are free of rounding.

    Args:
        graph: The model.
        lower: A lower bound for each input.
        upper: An upper bound for each input.
        real: Whether the model runs over the reals. Otherwise the ranges hold in floating point
            too.

    Returns:
        The lower and upper bounds of the flat output. Most are infinite.
    """
    low, high = np.empty((2, graph.starts[-1]))
    low[: graph.input_size], high[: graph.input_size] = lower.ravel(), upper.ravel()

    def apply(rule: RangeRule, node: Node, own: slice) -> None:
        low[own], high[own] = map(np.ravel, rule(node, low[node.x], high[node.x]))

    rules = OVER_THE_REALS if real else _IN_ANY_ARITHMETIC
    graph.traverse({key: partial(apply, rule) for key, rule in rules.items()})
    return low[graph.output.ravel()], high[graph.output.ravel()]
