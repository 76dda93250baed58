"""Finds attention and normalisation, whose bounds are tighter as one operation."""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Ints
from starreach.graph.draft import Draft
from starreach.graph.gates import argument, signed_sum
from starreach.graph.nodes import Binary, Linear, Node, Sum, Unary, Vector
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.vectors.norm import MAX_GROWTH, Normalisation
from starreach.relaxations.vectors.product import MAX_SHAPE, MatrixProduct
from starreach.relaxations.vectors.softmax import Mixture, Softmax

MAX_DEPTH = 100
#: In float32, each sum may round a square this often besides once for each term.
ROUNDINGS_OF_A_SUM = 20
#: And so may the square itself, the root, the division and the product.
OTHER_ROUNDINGS = 64


def _mixture(draft: Draft, node: Vector) -> Vector | None:
    """softmax(x) @ y."""
    weights, places = draft.producer(node.left)
    if not isinstance(weights, Vector) or not isinstance(weights.function, Softmax):
        return None
    rows, within = np.divmod(places, n := weights.shape[1])
    whole = places.shape[1] == n and (within == np.arange(n)).all() and (rows == rows[:, :1]).all()
    if not whole or node.columns > MAX_SHAPE:
        return None
    return Vector(Mixture(), np.vstack([weights.x[rows[:, 0]], node.right.T]), node.columns)


class _Power(NamedTuple):
    """weight·Σₖ slot[x[r, k]]² + epsilon for each r, through at most `depth` sums."""

    x: Ints
    weight: float
    epsilon: float
    depth: int


def _power(draft: Draft, slots: Ints) -> _Power | None:
    """What these slots hold, if each is the same positive sum of squares."""
    waiting, found, weights = [(slots[:, None], 1.0, 0)], [], set()
    epsilon, deepest, count = 0.0, 0, 0
    while waiting:
        part, scale, depth = waiting.pop()
        node, places = draft.producer(part)
        if depth > MAX_DEPTH or count > MAX_SHAPE or not 1 / MAX_GROWTH < scale < MAX_GROWTH:
            return None
        if isinstance(node, Unary) and node.function == Fn.SQUARE:
            found.append(node.x[places])
            weights.add(scale)
            deepest, count = max(deepest, depth), count + part.shape[1]
        elif isinstance(node, Linear) and len(node.weight) == 1 and not np.ptp(node.weight):
            terms = node.x[places].reshape(len(part), -1)
            waiting.append((terms, scale * node.weight[0, 0], depth + 1))
        elif isinstance(node, Sum) and not np.ptp(node.bias) and node.bias[0] >= 0 < len(node.x):
            if np.ptp(node.scale, axis=1).any():
                return None
            epsilon += scale * node.bias[0] * part.shape[1]
            waiting += [
                (x[places], scale * w[0], depth + 1)
                for w, x in zip(node.scale, node.x, strict=True)
            ]
        else:
            return None
    if len(weights) > 1 or not 1 < count <= MAX_SHAPE or not 1e-30 < epsilon < 1e30:
        return None
    return _Power(np.hstack(found), float(weights.pop()), float(epsilon), deepest)


def _normalised(draft: Draft, x: Ints, factor: Ints) -> Node | None:
    """x · factor, if the factor is 1/√(weight·Σx² + epsilon) over a group of the x."""
    inverse, places = draft.producer(factor)
    if not isinstance(inverse, Unary) or inverse.function != Fn.RECIPROCAL or inverse.p:
        return None
    if (total := argument(draft, inverse.x[places], Fn.SQRT)) is None:
        return None
    totals, counts = np.unique(total, return_counts=True)
    power = _power(draft, totals)
    if power is None or (counts != power.x.shape[1]).any():
        return None
    order = np.argsort(total, kind="stable")
    rows = x[order].reshape(power.x.shape)
    if (np.sort(rows) != np.sort(power.x)).any():
        return None
    roundings = rows.shape[1] + ROUNDINGS_OF_A_SUM * power.depth + OTHER_ROUNDINGS
    node = Vector(Normalisation(power.weight, power.epsilon, roundings), rows)
    if (np.diff(order) > 0).all():
        return node
    return signed_sum([1.0], draft.add(node)[np.argsort(order)])


def fuse_vectors(draft: Draft, node: Node) -> Node | None:
    """A fused node with the same values, if there is one."""
    match node:
        case Vector(function=MatrixProduct()):
            return _mixture(draft, node)
        case Binary(function=Fn2.PRODUCT):
            return _normalised(draft, *node.x) or _normalised(draft, *node.x[::-1])
    return None
