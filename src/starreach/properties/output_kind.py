"""What a graph's structure says of a score: its range, and whether it is a probability.

Only a probability has a default threshold, and a threshold outside the range is refused. One pass
of interval arithmetic from unbounded inputs gives each value a range, and marks the values that
come from a sigmoid or a softmax, also where an exporter wrote one out as a quotient. The ranges are
no part of any proof, so they are not rounded outward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.ir.nodes import Binary, Graph, Linear, Sum, Unary, Vector
from starreach.relaxations.functions import UNARY_FUNCTIONS, Fn, Fn2, apply

#: Stands for infinity, but gives 0 when multiplied by 0. All past its root counts as infinite.
_HUGE = 1e100
#: Stored weights that are meant to sum to 1, as in a mean, miss it by their rounding.
_SLACK = 1e-6
#: Functions that are monotone on each side of 0.
_BENDING_AT_0 = (
    *(Fn.LEAKY_RELU, Fn.CLIP, Fn.SIGMOID, Fn.TANH, Fn.SQUARE, Fn.LOG, Fn.EXP, Fn.SQRT),
    *(Fn.SOFTPLUS, Fn.ELU, Fn.ERF, Fn.SOFTSIGN, Fn.STEP, Fn.FLOOR, Fn.ROUND),
)


class OutputKind(NamedTuple):
    """What holds of some outputs together, whatever the input."""

    low: float
    high: float
    #: Each is a sigmoid or a softmax, or a sum, a product or a maximum of such.
    from_sigmoid: bool

    @property
    def in_unit_range(self) -> bool:
        return self.low >= -_SLACK and self.high <= 1 + _SLACK

    @property
    def is_probability(self) -> bool:
        """Whether 0.5 is their threshold. It is not for a score that cannot cross it."""
        return self.from_sigmoid and self.in_unit_range and self.low < 0.5 < self.high


class _Facts(NamedTuple):
    """The fields of `OutputKind`, for each of several values."""

    low: Floats
    high: Floats
    from_sigmoid: Bools


_known: WeakKeyDictionary[Graph, _Facts] = WeakKeyDictionary()


def output_kind(graph: Graph, positions: Ints) -> OutputKind:
    """Analyse the outputs of a graph at these flat positions."""
    if graph.head == "sigmoid":
        return OutputKind(0.0, 1.0, True)
    if graph not in _known:
        _known[graph] = _RangeAnalysis(graph).outputs()
    low, high, from_sigmoid = (part[positions] for part in _known[graph])
    return OutputKind(float(low.min()), float(high.max()), bool(from_sigmoid.all()))


def _infinite(x: Floats) -> Floats:
    return np.where(np.abs(x) > _HUGE**0.5, np.copysign(np.inf, x), x)


class _RangeAnalysis:
    """The facts for each slot of a graph. Each rule takes a node and the slots that it writes."""

    def __init__(self, graph: Graph) -> None:
        self._graph, slots = graph, graph.starts[-1]
        self._low, self._high = np.full(slots, -_HUGE), np.full(slots, _HUGE)
        self._marked = np.zeros(slots, bool)
        #: A sum of non-negative terms of which this value is one, and the value that it inverts.
        self._total, self._inverse = np.full(slots, -1), np.full(slots, -1)
        #: The first copy of each value, as an exporter may write eᶻ twice; and each one's eᶻ.
        self._first, self._exp = np.arange(slots), np.full(slots, -1)
        #: For w·(a − b) with w in [0, 1], and for a − b itself: a and b.
        self._gap = np.full((2, slots), -1)

    def outputs(self) -> _Facts:
        """Run the analysis, and return the facts for the graph's flat output."""
        rules: dict[Any, Callable[[Any, Ints], _Facts]] = {
            Linear: self._linear,
            Sum: self._sum,
            Fn.RECIPROCAL: self._reciprocal,
            **dict.fromkeys(_BENDING_AT_0, self._piecewise_monotone),
            Unary: lambda node, slots: _unmarked(slots, *UNARY_FUNCTIONS[node.function].codomain),
            Fn2.MAXIMUM: self._maximum,
            Fn2.PRODUCT: self._product,
            Vector: self._vector,
            object: lambda node, slots: _unmarked(slots, -np.inf, np.inf),
        }
        with np.errstate(all="ignore"):
            self._graph.traverse({key: partial(self._store, rule) for key, rule in rules.items()})
        at = self._graph.output.ravel()
        return _Facts(_infinite(self._low[at]), _infinite(self._high[at]), self._marked[at])

    def _store(self, rule: Callable[[Any, Ints], _Facts], node: Any, own: slice) -> None:
        low, high, self._marked[own] = rule(node, np.arange(own.start, own.stop))
        for ends, new, unknown in (self._low, low, -_HUGE), (self._high, high, _HUGE):
            ends[own] = np.nan_to_num(_infinite(new), nan=unknown, posinf=_HUGE, neginf=-_HUGE)
        # A constant, such as the 1 of 1 − p, takes no mark from a result.
        self._marked[own] |= self._low[own] == self._high[own]

    def _linear(self, node: Linear, slots: Ints) -> _Facts:
        weight, low, high = node.weight, self._low[node.x], self._high[node.x]
        plus, minus = np.maximum(weight, 0).T, np.minimum(weight, 0).T
        if weight.shape[0] == 1 and (weight >= 1).all():
            positive = (low >= 0).all(axis=1)
            self._total[self._first[node.x[positive]]] = slots[positive, None]
        marked = ~(~self._marked[node.x] @ (weight != 0).T)
        ends = low @ plus + high @ minus, high @ plus + low @ minus
        return _Facts(ends[0].ravel(), ends[1].ravel(), marked.ravel())

    def _sum(self, node: Sum, slots: Ints) -> _Facts:
        ends = np.array([node.scale * self._low[node.x], node.scale * self._high[node.x]])
        least, most = ends.min(axis=0), ends.max(axis=0)
        parts = (node.scale >= 1) & (least >= 0).all(axis=0) & (node.bias >= 0)
        self._total[self._first[node.x[parts]]] = np.broadcast_to(slots, parts.shape)[parts]
        marked = (self._marked[node.x] | (least == most)).all(axis=0)
        facts = _Facts(least.sum(axis=0) + node.bias, most.sum(axis=0) + node.bias, marked)
        return self._choice(node, slots, facts) if len(node.x) == 2 else facts

    def _choice(self, node: Sum, slots: Ints, facts: _Facts) -> _Facts:
        """An undecided `If` or `Where` is written b + w·(a − b), which lies between a and b."""
        plain = (node.bias == 0) & (node.scale[0] == 1)
        self._gap[:, slots] = np.where(plain & (node.scale[1] == -1), node.x, -1)
        sides = self._gap[:, node.x[1]]
        chosen = plain & (node.scale[1] == 1) & (sides[1] == node.x[0])
        hull = self._low[sides].min(0), self._high[sides].max(0), self._marked[sides].all(0)
        return _Facts(*(np.where(chosen, a, b) for a, b in zip(hull, facts, strict=True)))

    def _reciprocal(self, node: Unary, slots: Ints) -> _Facts:
        """1/(1 + e⁻ᶻ) is a sigmoid written out."""
        low, high = self._low[node.x], self._high[node.x]
        self._inverse[slots] = node.x
        least, most = np.where(low >= 0, 1 / np.abs(_infinite(np.array([high, low]))), np.nan)
        sums_of_exp = self._total[self._exp[self._exp >= 0]] if (low >= 1).any() else []
        return _Facts(least, most, (low >= 1) & np.isin(node.x, sums_of_exp))

    def _piecewise_monotone(self, node: Unary, slots: Ints) -> _Facts:
        f, low, high = node.function, self._low[node.x], self._high[node.x]
        if f == Fn.EXP:
            self._first[slots] = np.where(self._exp[node.x] < 0, slots, self._exp[node.x])
            self._exp[node.x] = self._first[slots]
        if f in (Fn.LOG, Fn.SQRT):
            low = np.maximum(low, 0.0)
        points = np.array([low, np.clip(0.0, low, high), high])
        values = apply(f, _infinite(points), node.p, node.q)
        # Some formulas give NaN at infinity, such as 0·x.
        values = np.where(np.isnan(values), apply(f, points, node.p, node.q), values)
        # A tanh is a scaled sigmoid. The exponential of a log-softmax is a softmax again, and a
        # probability is often clipped to keep it from 0 and 1.
        kept = self._marked[node.x] & (
            f in (Fn.LOG, Fn.EXP) or (f == Fn.CLIP) & _in_unit(low, high)
        )
        return _Facts(values.min(axis=0), values.max(axis=0), kept | (f in (Fn.SIGMOID, Fn.TANH)))

    def _maximum(self, node: Binary, slots: Ints) -> _Facts:
        marked = np.asarray(self._marked[node.x].all(0))
        return _Facts(self._low[node.x].max(0), self._high[node.x].max(0), marked)

    def _vector(self, node: Vector, slots: Ints) -> _Facts:
        facts = _unmarked(slots, *node.function.codomain)
        return facts._replace(from_sigmoid=np.full(len(slots), node.function.is_distribution))

    def _product(self, node: Binary, slots: Ints) -> _Facts:
        low, high = self._low[node.x], self._high[node.x]
        self._gap[:, slots] = np.where(_in_unit(low[0], high[0]), self._gap[:, node.x[1]], -1)
        corners = np.array([a * b for a in (low[0], high[0]) for b in (low[1], high[1])])
        share = self._is_share(*node.x) | self._is_share(*node.x[::-1])
        most = np.where(share, np.minimum(corners.max(axis=0), 1.0), corners.max(axis=0))
        # A probability stays one behind a gate, which is how `Where` sets it to 0.
        gated = (self._marked[node.x] & _in_unit(low, high)[::-1]).any(axis=0)
        return _Facts(corners.min(axis=0), most, share | gated)

    def _is_share(self, part: Ints, factor: Ints) -> Bools:
        """Tell whether part · factor is a / (a + b) with a, b ≥ 0, as in a softmax written out."""
        whole, found = self._inverse[factor], np.zeros(len(part), bool)
        part = self._first[part]
        while (active := (part >= 0) & (part < whole)).any():
            part = np.where(active, self._total[part], -1)
            found |= active & (part == whole)
        return found


def _unmarked(slots: Ints, low: float, high: float) -> _Facts:
    return _Facts(np.full(len(slots), low), np.full(len(slots), high), np.zeros(len(slots), bool))


def _in_unit(low: Floats, high: Floats) -> Bools:
    return (low >= 0) & (high <= 1)
