"""Graphs on a box with infinite sides, which no abstract domain takes.

Interval arithmetic on the extended reals finds where values become bounded again, as behind a tanh
or a clip. `cut_unbounded` makes each such value an input of its own, which ranges over its
interval. That forgets how those values are related, so the new graph takes every value that the old
one does, and has a finite box. The ranges hold over the reals, and not in floating point.
"""

from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Bools, Floats
from starreach.base.errors import UnsupportedError
from starreach.base.rounding import TINY, gamma
from starreach.ir.nodes import (
    COEFFICIENT_ERROR,
    Binary,
    Graph,
    Linear,
    Node,
    Sum,
    Unary,
    Vector,
    rule_for,
)
from starreach.ir.signs import OVER_THE_REALS, Range, RangeRule
from starreach.relaxations import planes
from starreach.relaxations.functions import Fn
from starreach.sets.box import Box

#: Functions that never fall, if their parameter p is not negative. A clip's may be.
_RISING = (
    *(Fn.LEAKY_RELU, Fn.SIGMOID, Fn.TANH, Fn.LOG, Fn.EXP, Fn.SQRT, Fn.SOFTPLUS, Fn.ELU, Fn.ERF),
    *(Fn.SOFTSIGN, Fn.STEP, Fn.FLOOR, Fn.ROUND, Fn.ATAN, Fn.SINH, Fn.ASINH, Fn.ACOSH),
)


class CutGraph(NamedTuple):
    """A graph on a finite box, whose flat outputs cover those of another on an unbounded one.

    Attributes:
        lower: A lower bound on each of the other graph's outputs.
        upper: An upper bound on each. Where either is infinite, the output here means nothing.
    """

    graph: Graph
    box: Box
    lower: Floats
    upper: Floats


def _affine(node: Linear | Sum, low: Floats, high: Floats) -> Range:
    """Bound an affine node, in which a coefficient of 0 cancels an infinite operand."""
    weight, bias = (node.weight.T, 0.0) if isinstance(node, Linear) else (node.scale, node.bias)
    up, down = np.maximum(weight, 0), np.maximum(-weight, 0)
    terms = len(weight) + 1

    def total(x: Floats, factors: Floats) -> Floats:
        return x @ factors if isinstance(node, Linear) else (x * factors).sum(axis=0)

    def greatest(rising: Floats, falling: Floats, constant: Floats | float) -> Floats:
        """Bound rising·up + falling·down + constant from above."""
        infinite = total(1.0 * np.isinf(rising), up) + total(1.0 * np.isinf(falling), down) > 0
        a, b = (np.where(np.isinf(ends), 0.0, ends) for ends in (rising, falling))
        size = total(np.abs(a), up) + total(np.abs(b), down) + np.abs(constant)
        slack = (gamma(2 * terms) + 2 * COEFFICIENT_ERROR) * size + TINY
        return np.where(infinite, np.inf, total(a, up) + total(b, down) + constant + slack)

    return -greatest(-low, high, -bias), greatest(high, -low, bias)


def _unary(node: Unary, low: Floats, high: Floats) -> Range:
    f, p, q = node.function, node.p, node.q
    if not all(f.entry.defined(*ends, p, q) for ends in zip(low, high, strict=True)):
        raise UnsupportedError(f"the argument of {f.name.lower()} may leave its domain")
    # A rising function is bounded on one side by its value at a finite end.
    start = np.where(np.isinf(low), np.where(np.isinf(high), 0.0, high), low)
    end = np.where(np.isinf(high), start, high)
    least, most = planes.image(f, planes.box_bounds(start, end), p, q)
    rises = f in _RISING and p >= 0
    has_least = np.isfinite(low) & (rises | np.isfinite(high))
    has_most = np.isfinite(high) & (rises | np.isfinite(low))
    floor = -p if f == Fn.ELU and rises else -np.inf
    return np.where(has_least, least, floor), np.where(has_most, most, np.inf)


def _binary(node: Binary, low: Floats, high: Floats) -> Range:
    return planes.image(node.function, planes.box_bounds(low[0], high[0], low[1], high[1]))


_INTERVALS: dict[Any, RangeRule] = {
    Linear: _affine,
    Sum: _affine,
    Unary: _unary,
    Binary: _binary,
    object: OVER_THE_REALS[object],
}


def _reads_any(node: Node, marked: Bools) -> Bools:
    """Tell which of a node's results depend on a marked operand."""
    if isinstance(node, Linear):
        return np.asarray(marked @ (node.weight.T != 0)).ravel()
    if isinstance(node, Vector):
        return np.full(node.size, marked.any())
    marked = marked & (node.scale != 0) if isinstance(node, Sum) else marked
    return np.asarray(np.atleast_2d(marked).any(axis=0))


def cut_unbounded(graph: Graph, lower: Floats, upper: Floats) -> CutGraph:
    """Replace each bounded value that is computed from unbounded ones by a new input.

    Args:
        graph: A model, traced so that it is valid for every input.
        lower: A lower bound on each input, which may be −∞.
        upper: An upper bound on each input, which may be ∞.

    Raises:
        UnsupportedError: Some function may be applied outside its domain.
    """
    inputs, slots = graph.input_size, graph.starts[-1]
    low, high = np.empty((2, slots))
    low[:inputs], high[:inputs] = lower.ravel(), upper.ravel()
    # The values that the new graph does not compute, and those that become its inputs.
    lost, cut = np.zeros((2, slots), bool)
    lost[:inputs] = np.isinf(low[:inputs]) | np.isinf(high[:inputs])

    def bound(node: Node, own: slice) -> None:
        low[own], high[own] = -np.inf, np.inf
        for rules in (OVER_THE_REALS, _INTERVALS):
            least, most = rule_for(rules, node)(node, low[node.x], high[node.x])
            # An overflow ends in a NaN, or in an infinity, and either is passed over.
            for ends, new, tighter in ((low, least, np.maximum), (high, most, np.minimum)):
                flat = np.ravel(new)
                ends[own] = np.where(np.isfinite(flat), tighter(ends[own], flat), ends[own])
        depends = _reads_any(node, lost[node.x])
        is_bounded = np.isfinite(low[own]) & np.isfinite(high[own])
        lost[own], cut[own] = depends & ~is_bounded, depends & is_bounded

    with np.errstate(all="ignore"):
        graph.traverse({object: bound})
    added = np.flatnonzero(cut)
    slot = np.r_[:inputs, inputs + len(added) : slots + len(added)]
    slot[added] = inputs + np.arange(len(added))
    old = graph.output.ravel()
    output = np.where(lost[old], 0, slot[old])
    nodes = tuple(node.renumbered(slot) for node in graph.nodes)
    kept = np.r_[:inputs, added]
    # An unbounded input keeps its slot, and is pinned to a value of its own range.
    pinned = np.clip(0.0, low[kept], high[kept])
    box = Box(*(np.where(lost[kept], pinned, ends[kept]) for ends in (low, high)))
    new = Graph((len(kept),), nodes, graph.sources, output, output)
    return CutGraph(new, box, low[old], high[old])
