"""Fusion of elementwise operations, by identities that give a tighter linear relaxation.

For example, σ(x)·tanh(y) relaxed as one function is much tighter than three relaxations in a row.
Each private function here matches one pattern that ends at a given node of a draft.
docs/relaxations.md lists the identities.
"""

import numpy as np

from starreach.base.arrays import Ints
from starreach.ir.draft import Draft
from starreach.ir.nodes import Binary, Linear, Node, Sum, Unary
from starreach.relaxations.functions import Fn, Fn2


def argument(draft: Draft, slots: Ints, function: Fn) -> Ints | None:
    """Return the slots of x if these slots hold function(x), and otherwise None."""
    node, places = draft.producer(slots)
    return node.x[places] if isinstance(node, Unary) and node.function == function else None


def signed_sum(signs: list[float], *terms: Ints) -> Sum:
    """Make the node Σₖ signs[k]·slot[terms[k]]."""
    x = np.array(terms)
    return Sum(np.repeat(np.array(signs)[:, None], x.shape[1], axis=1), x, np.zeros(x.shape[1]))


def _gate(draft: Draft, x: Ints, y: Ints) -> Binary:
    """Make the node σ(x)·y, or σ(x)·tanh(z) if y is tanh(z)."""
    inner = argument(draft, y, Fn.TANH)
    if inner is None:
        return Binary(Fn2.GATE, np.array([x, y]))
    return Binary(Fn2.GATE_TANH, np.array([x, inner]))


def _is_sum_of_squares(draft: Draft, slots: Ints, depth: int = 4) -> bool:
    """Tell whether the slots are non-negative sums of squares, through at most `depth` nodes."""
    if not depth:
        return False
    node, _ = draft.producer(slots)
    if isinstance(node, Sum) and len(node.x) and (node.scale >= 0).all() and (node.bias >= 0).all():
        return all(_is_sum_of_squares(draft, x, depth - 1) for x in node.x)
    if isinstance(node, Linear) and (node.weight >= 0).all():
        return _is_sum_of_squares(draft, node.x, depth - 1)
    return isinstance(node, Unary) and node.function == Fn.SQUARE


def _square(draft: Draft, x: Ints) -> Node:
    """Make the node x². If x is the root of a sum of squares, the root and the square cancel."""
    e = argument(draft, x, Fn.SQRT)
    if e is not None and _is_sum_of_squares(draft, e):
        return signed_sum([1.0], e)
    node, places = draft.producer(x)
    if isinstance(node, Binary) and node.function == Fn2.HYPOT:
        squares = [draft.add(_square(draft, leg)) for leg in node.x[:, places]]
        return signed_sum([1.0, 1.0], *squares)
    return Unary(Fn.SQUARE, x)


def _magnitude(draft: Draft, e: Ints, floored: bool = True) -> Binary | None:
    """Make √e a magnitude, if e is x² + y² or, with `floored`, that plus a positive constant."""
    node, places = draft.producer(e)
    if not isinstance(node, Sum) or (node.scale != 1).any():
        return None
    terms, bias = node.x[:, places], node.bias[places]
    if floored and len(terms) == 1 and (bias > 0).all():
        if (inner := _magnitude(draft, terms[0], floored=False)) is None:
            return None
        constant = draft.add(Sum(np.empty((0, len(e))), terms[:0], np.sqrt(bias)))
        return Binary(Fn2.HYPOT, np.array([draft.add(inner), constant]))
    legs = [argument(draft, term, Fn.SQUARE) for term in terms[:2]]
    if len(terms) != 2 or bias.any() or any(leg is None for leg in legs):
        return None
    return Binary(Fn2.HYPOT, np.array(legs))


def _scaled(draft: Draft, slots: Ints) -> tuple[Ints, float, float]:
    """Return (x, scale, bias) with slots = scale·x + bias, through one sum if there is one."""
    node, places = draft.producer(slots)
    if not isinstance(node, Sum) or len(node.x) != 1 or np.ptp(node.scale) or np.ptp(node.bias):
        return slots, 1.0, 0.0
    return node.x[0, places], float(node.scale[0, 0]), float(node.bias[0])


def _gelu(draft: Draft, first: Ints, second: Ints) -> Node | None:
    """Match x·(1 + erf(p·x)) as PyTorch and Keras write it, with ½ on either factor or on none."""
    erf, scale, bias = _scaled(draft, second)
    if (scale, bias) == (0.5, 0.0):
        erf, scale, bias = _scaled(draft, erf)
        scale, bias = scale / 2, bias / 2
    z = argument(draft, erf, Fn.ERF) if abs(scale) == bias and bias in (0.5, 1.0) else None
    if z is None:
        return None
    x, p, shift = _scaled(draft, z)
    p *= scale / bias  # erf is odd
    if p < 0 and (negated := _scaled(draft, x))[1:] == (-1.0, 0.0):
        x, p = negated[0], -p
    y, half, offset = (x, 1.0, 0.0) if (first == x).all() else _scaled(draft, first)
    if shift or offset or (y != x).any() or half not in (0.5, 1.0) or not 0.5 <= p <= 1:
        return None
    gelu, factor = Unary(Fn.GELU, x, p), 2 * half * bias
    return gelu if factor == 1 else signed_sum([factor], draft.add(gelu))


def _product(draft: Draft, node: Binary) -> Node:
    """Match a product that is a square, a gate or GELU."""
    if (node.x[0] == node.x[1]).all():
        return _square(draft, node.x[0])
    for gate, y in (node.x, node.x[::-1]):
        if (x := argument(draft, gate, Fn.SIGMOID)) is not None:
            return _gate(draft, x, y)
        if gelu := _gelu(draft, y, gate):
            return gelu
    return node


def _complement(draft: Draft, node: Sum) -> Node:
    """Rewrite 1 − σ(z) as σ(−z)."""
    if (node.bias == 1).all() and (node.scale == -1).all():
        z = argument(draft, node.x[0], Fn.SIGMOID)
        if z is not None:
            return Unary(Fn.SIGMOID, draft.add(signed_sum([-1.0], z)))
    return node


def _interpolation(draft: Draft, node: Sum) -> Node:
    """Rewrite n + σ(z)·(h − n), PyTorch's update of a GRU, as σ(z)·h + σ(−z)·n."""
    if node.bias.any() or (node.scale != 1).any():
        return node
    for n, step in (node.x, node.x[::-1]):
        gate, places = draft.producer(step)
        if not isinstance(gate, Binary) or gate.function != Fn2.GATE:
            continue
        z, y = gate.x[:, places]
        gap, places = draft.producer(y)
        if not isinstance(gap, Sum) or len(gap.x) != 2 or gap.bias.any():
            continue
        if (gap.scale.T == [1, -1]).all() and (gap.x[1, places] == n).all():
            kept = draft.add(_gate(draft, z, gap.x[0, places]))
            new = draft.add(_gate(draft, draft.add(signed_sum([-1.0], z)), n))
            return signed_sum([1.0, 1.0], kept, new)
    return node


def fuse_gates(draft: Draft, node: Node) -> Node:
    """Return a node with the same values, fused if it can be. New operands join the draft."""
    match node:
        case Binary(function=Fn2.PRODUCT):
            return _product(draft, node)
        case Unary(function=Fn.SQUARE):
            return _square(draft, node.x)
        case Unary(function=Fn.SQRT):
            return _magnitude(draft, node.x) or node
        case Sum() if len(node.x) == 1:
            return _complement(draft, node)
        case Sum() if len(node.x) == 2:
            return _interpolation(draft, node)
    return node
