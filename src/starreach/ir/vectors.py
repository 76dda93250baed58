"""Fusion of attention and of normalisation, which are much tighter as one vector operation.

Exporters write LayerNorm and RMSNorm out in many ways. The functions here follow a product back
through its operands, and give None at the first thing that does not fit. The node then stays as it
is, which is sound and only looser.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.ir.draft import Draft
from starreach.ir.gates import argument
from starreach.ir.nodes import Binary, Graph, Linear, Node, Sum, Unary, Vector
from starreach.relaxations.functions import Fn, Fn2
from starreach.relaxations.vectors.attention import MAX_SHAPE, MatrixProduct, Mixture, Softmax
from starreach.relaxations.vectors.norm import MAX_GAIN, MAX_GROWTH, Normalisation

MAX_DEPTH = 100
#: A norm has at most this many nodes between its sum of squares and its root.
NORM_DEPTH = 6
#: In float32, each sum may round a square this often besides once for each term.
ROUNDINGS_OF_A_SUM = 20
#: And so may the square itself, the root, the division, the product and a gain.
OTHER_ROUNDINGS = 96


def _mixture(draft: Draft, node: Vector) -> Vector | None:
    """Fuse softmax(x) @ y, if the product reads whole rows of one softmax."""
    weights, places = draft.producer(node.left)
    if not isinstance(weights, Vector) or not isinstance(weights.function, Softmax):
        return None
    rows, within = np.divmod(places, n := weights.shape[1])
    whole = places.shape[1] == n and (within == np.arange(n)).all() and (rows == rows[:, :1]).all()
    if not whole or node.columns > MAX_SHAPE:
        return None
    return Vector(Mixture(), np.vstack([weights.x[rows[:, 0]], node.right.T]), node.columns)


class _Scaled(NamedTuple):
    """The values scale·slot[x] + bias."""

    x: Ints
    scale: Floats
    bias: Floats


def _scaled(draft: Draft, slots: Ints) -> _Scaled:
    """Describe these slots as scaled values, through one sum if there is one."""
    node, places = draft.producer(slots)
    if isinstance(node, Sum) and len(node.x) == 1:
        return _Scaled(node.x[0, places], node.scale[0, places], node.bias[places])
    return _Scaled(slots, np.ones(slots.shape), np.zeros(slots.shape))


class _Total(NamedTuple):
    """The values weight·Σₖ slot[x[r, k]] + constant for each r, made by at most `depth` sums."""

    x: Ints
    weight: float
    constant: float
    depth: int


def _total(draft: Draft, slots: Ints, is_term: Callable[[Ints], bool]) -> _Total | None:
    """Match slots that each hold the same positive sum of terms that pass `is_term`."""
    waiting, found, weights = [(slots[:, None], 1.0, 0)], [], set()
    constant, deepest, count = 0.0, 0, 0
    while waiting:
        part, scale, depth = waiting.pop()
        node, places = draft.producer(part)
        if depth > MAX_DEPTH or count > MAX_SHAPE or not 1 / MAX_GROWTH < scale < MAX_GROWTH:
            return None
        if is_term(part):
            found.append(part)
            weights.add(scale)
            deepest, count = max(deepest, depth), count + part.shape[1]
        elif isinstance(node, Linear) and len(node.weight) == 1 and not np.ptp(node.weight):
            terms = node.x[places].reshape(len(part), -1)
            waiting.append((terms, scale * node.weight[0, 0], depth + 1))
        elif isinstance(node, Sum) and not np.ptp(node.bias) and node.bias[0] >= 0 < len(node.x):
            if np.ptp(node.scale, axis=1).any():
                return None
            constant += scale * node.bias[0] * part.shape[1]
            waiting += [
                (x[places], scale * w[0], depth + 1)
                for w, x in zip(node.scale, node.x, strict=True)
            ]
        else:
            return None
    if len(weights) > 1 or not 1 < count <= MAX_SHAPE:
        return None
    return _Total(np.hstack(found), float(weights.pop()), float(constant), deepest)


def _squares(draft: Draft, slots: Ints) -> _Total | None:
    """Match a `_total` of squares. Its x are the values that are squared."""
    total = _total(draft, slots, lambda part: argument(draft, part, Fn.SQUARE) is not None)
    x = None if total is None else argument(draft, total.x, Fn.SQUARE)
    return None if total is None or x is None else total._replace(x=x)


def _difference(draft: Draft, slots: Ints) -> Ints | None:
    """Return the slots of a and b, stacked, if these slots hold a − b."""
    node, places = draft.producer(slots)
    plain = isinstance(node, Sum) and len(node.x) == 2 and not node.bias.any()
    if isinstance(node, Sum) and plain and (node.scale.T == [1, -1]).all():
        return node.x[:, places]
    return None


def _variance(draft: Draft, slots: Ints) -> _Total | None:
    """Match Keras's max(mean x² − (mean x)², 0) + epsilon, for an x whose mean is taken out."""
    clipped, scale, epsilon = _scaled(draft, slots)
    clip, places = draft.producer(clipped)
    if not isinstance(clip, Unary) or (clip.function, clip.p, clip.q) != (Fn.CLIP, 0, np.inf):
        return None
    sides = _difference(draft, clip.x[places])
    if sides is None or (scale != 1).any() or np.ptp(epsilon):
        return None
    power, means = _squares(draft, sides[0]), argument(draft, sides[1], Fn.SQUARE)
    if power is None or means is None or power.constant or _difference(draft, power.x) is None:
        return None
    mean = _total(draft, means, lambda part: bool(np.isin(part, power.x).all()))
    if mean is None or (mean.weight, mean.constant) != (power.weight, 0):
        return None
    if not np.array_equal(np.sort(mean.x), np.sort(power.x)):
        return None
    return power._replace(constant=float(epsilon[0]), depth=max(power.depth, mean.depth) + 2)


class _Divisor(NamedTuple):
    """Value k is one over the length that `function` gives to the slots x[rows[k]]."""

    function: Normalisation
    x: Ints
    rows: Ints


def _divisor(draft: Draft, slots: Ints) -> _Divisor | None:
    """Match 1/√(a sum of squares or a variance, plus epsilon)."""
    inverse, places = draft.producer(slots)
    if not isinstance(inverse, Unary) or inverse.function != Fn.RECIPROCAL or inverse.p:
        return None
    if (total := argument(draft, inverse.x[places], Fn.SQRT)) is None:
        return None
    totals, rows = np.unique(total, return_inverse=True)
    variance = _variance(draft, totals)
    power = variance or _squares(draft, totals)
    if power is None or not 1e-30 < power.constant < 1e30:
        return None
    roundings = power.x.shape[1] + ROUNDINGS_OF_A_SUM * power.depth + OTHER_ROUNDINGS
    function = Normalisation(power.weight, power.constant, roundings, variance is not None)
    return _Divisor(function, power.x, rows)


def _scaled_divisor(draft: Draft, slots: Ints) -> tuple[_Divisor, Floats] | None:
    """Match a `_divisor` times constant gains, and return both."""
    inner, scale, bias = _scaled(draft, slots)
    divisor = _divisor(draft, inner) if _is_gain(scale, bias) else None
    return divisor and (divisor, scale)


def _is_gain(scale: Floats, bias: Floats) -> bool:
    sizes = np.abs(scale[scale != 0])
    return not bias.any() and bool(((sizes > 1 / MAX_GAIN) & (sizes < MAX_GAIN)).all())


def _divided(draft: Draft, x: Ints, divisor: _Divisor, gain: Floats, bias: Floats) -> Node | None:
    """Make gain·x/length + bias, if the x are the values that the lengths are taken of."""
    if (np.bincount(divisor.rows) != divisor.x.shape[1]).any():
        return None
    order = np.argsort(divisor.rows, kind="stable")
    rows = x[order].reshape(divisor.x.shape)
    if (np.sort(rows) != np.sort(divisor.x)).any():
        return None
    node = Vector(divisor.function, rows)
    if (np.diff(order) > 0).all() and (gain == 1).all() and not bias.any():
        return node
    return Sum(gain[None], draft.add(node)[np.argsort(order)][None], bias)


def _normalised(draft: Draft, x: Ints, factor: Ints) -> Node | None:
    """Match x·factor where that divides x by its length. One of them may have a gain."""
    if (found := _scaled_divisor(draft, factor)) is None:
        return None
    (divisor, gain), no_bias = found, np.zeros(len(x))
    if node := _divided(draft, x, divisor, gain, no_bias):
        return node
    inner, scale, bias = _scaled(draft, x)
    plain = (gain == 1).all() and _is_gain(scale, bias)
    return _divided(draft, inner, divisor, scale, no_bias) if plain else None


def _factors(draft: Draft, slots: Ints) -> Ints | None:
    """Return the slots of a and b, stacked, if these slots hold a·b."""
    node, places = draft.producer(slots)
    return node.x[:, places] if isinstance(node, Binary) and node.function == Fn2.PRODUCT else None


def _standardised(draft: Draft, product: Ints, rest: Ints) -> Node | None:
    """Match x·s + (bias − mean·s), which is how Keras writes (x − mean)·s + bias."""
    inner, sign, bias = _scaled(draft, rest)
    first, second = _factors(draft, product), _factors(draft, inner)
    if first is None or second is None or (first[1] != second[1]).any():
        return None
    mean, flip, shift = (second[0], 1, 0) if sign[0] < 0 else _scaled(draft, second[0])
    if (np.abs(sign) != 1).any() or (sign * flip != -1).any() or np.any(shift):
        return None
    if (found := _scaled_divisor(draft, first[1])) is None:
        return None
    centred = found[0].x.ravel()
    if (sides := _difference(draft, centred)) is None or len(centred) != len(product):
        return None
    order = np.argsort(sides[0])[np.argsort(np.argsort(first[0]))]
    if (sides[:, order] != [first[0], mean]).any():
        return None
    return _divided(draft, centred[order], *found, bias)


def sums_of_norms(graph: Graph) -> set[int]:
    """Find the nodes that seem to add up a norm's squares.

    They look like filter banks too, and fusing them as band energies would hide the norm.
    """

    def is_unary(i: int, function: Fn) -> bool:
        return isinstance(node := graph.nodes[i], Unary) and node.function == function

    inverses = [i for i in range(len(graph.nodes)) if is_unary(i, Fn.RECIPROCAL)]

    def before(nodes: Iterable[int]) -> set[int]:
        """The makers of each term of these nodes' first results."""
        slots = [slot for i in nodes for slot in np.ravel(graph.nodes[i].x[..., 0])]
        return set(graph.owners(np.array(slots, np.int64)).tolist()) - {-1}

    found, nodes = set(), {i for i in before(inverses) if is_unary(i, Fn.SQRT)}
    for _ in range(NORM_DEPTH):
        nodes = before(nodes)
        for i in nodes:
            if isinstance(node := graph.nodes[i], Linear) and len(node.weight) == 1:
                found |= {i} if node.weight.size <= MAX_SHAPE else set()
        nodes = {i for i in nodes if isinstance(graph.nodes[i], Sum) or is_unary(i, Fn.CLIP)}
    return found


def fuse_vectors(draft: Draft, node: Node, real: bool) -> Node | None:
    """Return a node with the same values that uses a fused vector operation, or None.

    Args:
        draft: The nodes so far. New operands are added to it.
        node: The node that may end a pattern.
        real: Whether the model runs over the reals. Otherwise a pattern is fused only if the fused
            operation's allowance for rounding covers the steps that it replaces.
    """
    match node:
        case Vector(function=MatrixProduct()):
            return _mixture(draft, node)
        case Binary(function=Fn2.PRODUCT):
            return _normalised(draft, *node.x) or _normalised(draft, *node.x[::-1])
        case Sum() if len(node.x) == 2 and (node.scale == 1).all() and not node.bias.any():
            fused = _standardised(draft, *node.x) or _standardised(draft, *node.x[::-1])
            draft.cancels |= fused is not None
            return fused if real else None
    return None
