"""Ranges that need no rounding, so that a value may touch their ends: a ReLU is never below 0.

A sum, a product or a positive multiple of values that are at least 0 is at least 0, over the reals
and in floating point alike, in any order and with any relative error in the coefficients. A
maximum or a clip only picks one of its operands.
"""

import numpy as np
from numpy.typing import ArrayLike

from starreach.base import clock
from starreach.base.arrays import Floats
from starreach.ir.nodes import Binary, Graph, Linear, Node, Sum, Unary, Vector
from starreach.relaxations.functions import UNARY_FUNCTIONS, Fn, Fn2
from starreach.relaxations.vectors.softmax import Softmax


def _signs(negative: ArrayLike, positive: ArrayLike) -> tuple[Floats, Floats]:
    """The range of values that may be negative, and may be positive, where these say so."""
    return np.where(negative, -np.inf, 0.0), np.where(positive, np.inf, 0.0)


def _range(node: Node, low: Floats, high: Floats, real: bool) -> tuple[Floats, Floats]:
    """From the ranges of the node's operands."""
    minus, plus = low < 0, high > 0
    match node:
        case Linear(weight=weight):
            up, down = (weight.T > 0).astype(np.float32), (weight.T < 0).astype(np.float32)
            return _signs(minus @ up + plus @ down > 0, plus @ up + minus @ down > 0)
        case Sum(scale=scale, bias=bias):
            return _signs(
                np.where(scale > 0, minus, plus & (scale < 0)).any(axis=0) | (bias < 0),
                np.where(scale > 0, plus, minus & (scale < 0)).any(axis=0) | (bias > 0),
            )
        case Binary(function=Fn2.MAXIMUM):
            return low.max(axis=0), high.max(axis=0)
        case Binary(function=Fn2.PRODUCT):
            return _signs((minus & plus[::-1]).any(axis=0), minus.all(axis=0) | plus.all(axis=0))
        case Unary(function=Fn.CLIP, p=p, q=q):
            return low.clip(p, q), high.clip(p, q)
        case Unary(function=Fn.LEAKY_RELU, p=p):
            return _signs(minus & (p > 0), plus | (minus & (p < 0)))
        case Unary(function=Fn.SQUARE):
            return _signs(np.zeros_like(minus), minus | plus)
        case Unary(function=function) if real:  # a runtime's approximation may leave the codomain
            least, most = UNARY_FUNCTIONS[function].codomain
            return np.full(node.size, least), np.full(node.size, most)
        case Vector(function=Softmax()) if real:
            return np.zeros(node.size), np.ones(node.size)
    return np.full(node.size, -np.inf), np.full(node.size, np.inf)


def exact_ranges(graph: Graph, lower: Floats, upper: Floats, real: bool) -> tuple[Floats, Floats]:
    """Closed ranges of the flat output, for inputs within these. Most ends are infinite.

    Unless `real`, they also hold for a run in floating point.
    """
    at = graph.input_size
    ranges = np.empty((2, at + sum(node.size for node in graph.nodes)))
    ranges[:, :at] = lower.ravel(), upper.ravel()
    for node in graph.nodes:
        clock.check()
        low, high = _range(node, ranges[0, node.x], ranges[1, node.x], real)
        ranges[:, at : at + node.size] = low.ravel(), high.ravel()
        at += node.size
    return ranges[0, graph.output.ravel()], ranges[1, graph.output.ravel()]
