"""What the graph's structure says that a single output is: a logit, a probability or neither.

Each value gets a range that holds for every real input, and a mark if it is a logit: the result of
a layer of weights, which since then was only added to others, pooled or weighted. The ranges choose
a threshold and are no part of any proof, so they are not rounded outward.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Bools, Floats, Ints
from starreach.ir.nodes import Binary, Graph, Linear, Node, Sum, Unary, Vector
from starreach.ir.tensor import WIDEST_SUM
from starreach.relaxations.functions import UNARY_FUNCTIONS, Fn, Fn2, apply
from starreach.relaxations.vectors.softmax import Softmax

#: Stands for infinity, but gives 0 when multiplied by 0. All past its root counts as infinite.
_HUGE = 1e100
#: Stored weights that are meant to sum to 1, as in a mean, miss it by their rounding.
_SLACK = 1e-6
#: A range whose ends are this near to 0 and 1 is no logit's for certain.
_OVERSHOOT = 0.1
#: Functions that are monotone on each side of 0.
_BENDING_AT_0 = {
    *(Fn.LEAKY_RELU, Fn.CLIP, Fn.SIGMOID, Fn.TANH, Fn.SQUARE, Fn.LOG, Fn.EXP, Fn.SQRT),
    *(Fn.SOFTPLUS, Fn.ELU, Fn.ERF, Fn.SOFTSIGN, Fn.STEP, Fn.FLOOR, Fn.ROUND),
}
USUAL_THRESHOLD = {"logit": 0.0, "probability": 0.5}


class Meaning(NamedTuple):
    """Of some outputs together: they lie from `low` to `high`, whatever the input."""

    low: float
    high: float
    weighted: bool

    def allows(self, kind: str) -> bool:
        """Whether a threshold of that kind is on the right scale. It is for a constant too."""
        if kind == "probability":
            return self.low >= -_SLACK and self.high <= 1 + _SLACK
        return self.weighted

    @property
    def kind(self) -> str | None:
        """A key of USUAL_THRESHOLD, if it is certain. An output that cannot cross it is none."""
        kind = "probability" if self.allows("probability") else "logit"
        return kind if self.allows(kind) and self.low < USUAL_THRESHOLD[kind] < self.high else None


class _Values(NamedTuple):
    low: Floats
    high: Floats
    weighted: Bools


_known: WeakKeyDictionary[Graph, _Values] = WeakKeyDictionary()


def meaning(graph: Graph, positions: Ints) -> Meaning:
    """Of the outputs at these flat positions."""
    if graph.head == "sigmoid":
        return Meaning(0.0, 1.0, False)
    if graph not in _known:
        _known[graph] = _outputs(graph)
    low, high, weighted = (part[positions] for part in _known[graph])
    return Meaning(float(low.min()), float(high.max()), bool(weighted.all()))


@np.errstate(all="ignore")
def _outputs(graph: Graph) -> _Values:
    walk = _Walk(graph.input_size + sum(node.size for node in graph.nodes), graph.input_size)
    for node in graph.nodes:
        walk.add(node)
    slots = graph.output.ravel()
    low, high, weighted = (
        _infinite(walk.low[slots]),
        _infinite(walk.high[slots]),
        walk.weighted[slots],
    )
    # A probability that was calibrated, or summed with rounded weights, overshoots a little.
    weighted &= (np.abs(low) > _OVERSHOOT) | (np.abs(high - 1) > _OVERSHOOT)
    if (loose := weighted & (walk.mixture[slots] | (np.isinf(low) & np.isinf(high)))).any():
        weighted &= ~(loose & _stays_in_unit_range(graph))
    return _Values(low, high, weighted)


def _stays_in_unit_range(graph: Graph) -> Bools:
    """Ranges miss cancellation, as in relu(z) − relu(z − 1), and that a softmax sums to 1, as in
    1 − p₁ − p₂. Large inputs show it."""
    x = 1e4 * np.random.default_rng(0).standard_normal((4, *graph.input_shape))
    inside = np.ones(graph.output.size, bool)
    for point in (*x, *-x):
        inside &= np.abs(graph.evaluate(point).ravel() - 0.5) <= 0.5 + _SLACK
        if not inside.any():
            break
    return inside


def _infinite(x: Floats) -> Floats:
    return np.where(np.abs(x) > _HUGE**0.5, np.copysign(np.inf, x), x)


class _Walk:
    def __init__(self, slots: int, inputs: int) -> None:
        self.low, self.high = np.full(slots, -_HUGE), np.full(slots, _HUGE)
        self.weighted = np.arange(slots) < inputs
        #: The results of a softmax, and sums of such with any weights.
        self.mixture = np.zeros(slots, bool)
        #: A sum of non-negative terms of which this value is one, and the value that it inverts.
        self._total, self._inverse = np.full(slots, -1), np.full(slots, -1)
        #: The first copy of each value, as an exporter may write eᶻ twice; and each one's eᶻ.
        self._first, self._exp = np.arange(slots), np.full(slots, -1)
        #: For w·(a − b) with w in [0, 1], and for a − b itself: a and b.
        self._gap = np.full((2, slots), -1)
        self._at = inputs

    def add(self, node: Node) -> None:
        slots = np.arange(self._at, self._at + node.size)
        self._at += node.size
        match node:
            case Linear():
                values = self._linear(node, slots)
            case Sum():
                values = self._sum(node, slots)
            case Unary():
                values = self._unary(node, slots)
            case Binary(function=Fn2.MAXIMUM):
                low, high = self.low[node.x].max(0), self.high[node.x].max(0)
                values = _Values(low, high, np.asarray(self.weighted[node.x].all(0)))
            case Binary(function=Fn2.PRODUCT):
                values = self._product(node, slots)
            case Vector(function=Softmax()):
                self.mixture[slots] = True
                values = _Values(np.zeros(node.size), np.ones(node.size), np.zeros(node.size, bool))
            case _:
                return
        for ends, new, unknown in (self.low, values.low, -_HUGE), (self.high, values.high, _HUGE):
            ends[slots] = np.nan_to_num(_infinite(new), nan=unknown, posinf=_HUGE, neginf=-_HUGE)
        self.weighted[slots] = values.weighted

    def _linear(self, node: Linear, slots: Ints) -> _Values:
        weight, low, high = node.weight, self.low[node.x], self.high[node.x]
        plus, minus = np.maximum(weight, 0).T, np.minimum(weight, 0).T
        # A row that selects, averages or totals is no layer of weights.
        used, size = weight != 0, np.abs(weight).max(axis=1)
        count = used.sum(axis=1)
        even = (~used | (weight == size[:, None])).all(axis=1)
        selects = (count == 1) & (weight.shape[1] > 1)
        pools = even & ((count > WIDEST_SUM) | (np.abs(size * count - 1) < _SLACK))
        weighted = ~(selects | pools) | ~(~self.weighted[node.x] @ used.T)
        if weight.shape[0] == 1 and (weight >= 1).all():
            positive = (low >= 0).all(axis=1)
            self._total[self._first[node.x[positive]]] = slots[positive, None]
        self.mixture[slots] = ~(~self.mixture[node.x] @ used.T).ravel()
        ends = low @ plus + high @ minus, high @ plus + low @ minus
        return _Values(ends[0].ravel(), ends[1].ravel(), weighted.ravel())

    def _sum(self, node: Sum, slots: Ints) -> _Values:
        ends = np.array([node.scale * self.low[node.x], node.scale * self.high[node.x]])
        least, most = ends.min(axis=0), ends.max(axis=0)
        parts = (node.scale >= 1) & (least >= 0).all(axis=0) & (node.bias >= 0)
        self._total[self._first[node.x[parts]]] = np.broadcast_to(slots, parts.shape)[parts]
        weighted = (self.weighted[node.x] | (least == most)).all(axis=0)
        self.mixture[slots] = (self.mixture[node.x] | (least == most)).all(axis=0)
        values = _Values(least.sum(axis=0) + node.bias, most.sum(axis=0) + node.bias, weighted)
        return self._choice(node, slots, values) if len(node.x) == 2 else values

    def _choice(self, node: Sum, slots: Ints, values: _Values) -> _Values:
        """b + w·(a − b), as an undecided `If` or `Where` is written, lies between a and b."""
        plain = (node.bias == 0) & (node.scale[0] == 1)
        self._gap[:, slots] = np.where(plain & (node.scale[1] == -1), node.x, -1)
        sides = self._gap[:, node.x[1]]
        chosen = plain & (node.scale[1] == 1) & (sides[1] == node.x[0])
        hull = self.low[sides].min(0), self.high[sides].max(0), self.weighted[sides].all(0)
        return _Values(*(np.where(chosen, a, b) for a, b in zip(hull, values, strict=True)))

    def _unary(self, node: Unary, slots: Ints) -> _Values:
        f, low, high = node.function, self.low[node.x], self.high[node.x]
        weighted = self.weighted[node.x] & (f == Fn.LEAKY_RELU and node.p > 0)
        if f == Fn.RECIPROCAL:
            self._inverse[slots], self.mixture[slots] = node.x, low >= 1
            least, most = np.where(low >= 0, 1 / np.abs(_infinite(np.array([high, low]))), np.nan)
            return _Values(least, most, weighted)
        if f not in _BENDING_AT_0:
            least, most = (np.full(len(slots), end) for end in UNARY_FUNCTIONS[f].codomain)
            return _Values(least, most, weighted)
        if f == Fn.EXP:
            self._first[slots] = np.where(self._exp[node.x] < 0, slots, self._exp[node.x])
            self._exp[node.x] = self._first[slots]
        if f in (Fn.LOG, Fn.SQRT):
            low = np.maximum(low, 0.0)
        points = np.array([low, np.clip(0.0, low, high), high])
        values = apply(f, _infinite(points), node.p, node.q)
        # Some formulas give NaN at infinity, such as 0·x.
        values = np.where(np.isnan(values), apply(f, points, node.p, node.q), values)
        return _Values(values.min(axis=0), values.max(axis=0), weighted)

    def _product(self, node: Binary, slots: Ints) -> _Values:
        low, high = self.low[node.x], self.high[node.x]
        self._gap[:, slots] = np.where((low[0] >= 0) & (high[0] <= 1), self._gap[:, node.x[1]], -1)
        corners = np.array([a * b for a in (low[0], high[0]) for b in (low[1], high[1])])
        share = self._is_share(*node.x) | self._is_share(*node.x[::-1])
        self.mixture[slots] = share
        most = np.where(share, np.minimum(corners.max(axis=0), 1.0), corners.max(axis=0))
        weighted = np.asarray((self.weighted[node.x] & (low[::-1] >= 0)).any(axis=0))
        return _Values(corners.min(axis=0), most, weighted)

    def _is_share(self, part: Ints, factor: Ints) -> Bools:
        """Whether part · factor is a / (a + b) with a, b ≥ 0, as in a softmax written out."""
        whole, found = self._inverse[factor], np.zeros(len(part), bool)
        part = self._first[part]
        while (active := (part >= 0) & (part < whole)).any():
            part = np.where(active, self._total[part], -1)
            found |= active & (part == whole)
        return found
