"""Rewrites a graph whose weights are inputs as one in which they are constants with a tolerance.

A matrix of m·n uncertain weights would cost m·n noise symbols. But if |W − W₀| ≤ R entry by entry,
then W·x lies in W₀·x ± R·|x|, and reaches all of that box. This costs m symbols for each product.
It lets each product pick its own W, so for a matrix that is used at several steps it is an
enclosure. Any other weight, such as a bias, stays one value for all its uses.
"""

from dataclasses import replace

import numpy as np

from starreach.base.arrays import Floats
from starreach.ir.nodes import Graph, Node, Vector
from starreach.ir.tensor import Builder, Tensor
from starreach.relaxations.functions import Fn
from starreach.relaxations.vectors.attention import MatrixProduct


def _unit_noise(builder: Builder, shape: tuple[int, ...]) -> Tensor:
    """Make values that are 0 when the graph is evaluated, and anywhere in [−1, 1] for bounds."""
    zeros, ones = np.zeros(shape), np.ones(shape)
    return builder.either(zeros, ones) - builder.either(zeros, ones)


def with_uncertain_weights(
    graph: Graph, shape: tuple[int, ...], centre: Floats, radius: Floats
) -> Graph:
    """Return a graph of the data alone, whose bounds hold for all weights in centre ± radius.

    Args:
        graph: Its flat input is the data, and then the weights.
        shape: The shape of the data.
        centre: The weights at which the new graph is evaluated.
        radius: How far each may move.
    """
    builder, slot = Builder(shape), np.zeros(graph.starts[-1], np.int64)
    first, end = builder.input.slots.size, graph.input_size
    slot[:first] = builder.input.slots.ravel()
    builder.weights_move = True

    def is_linear(node: Node) -> bool:
        is_product = isinstance(node, Vector) and isinstance(node.function, MatrixProduct)
        right = node.right if isinstance(node, Vector) and is_product else np.array(-1)
        return bool(((first <= right) & (right < end)).all())

    linear, is_read = list(map(is_linear, graph.nodes)), np.zeros(graph.starts[-1], np.bool_)
    is_read[graph.output] = is_read[graph.logits] = True
    for node, is_matrix in zip(graph.nodes, linear, strict=True):
        is_read[node.left if isinstance(node, Vector) and is_matrix else node.x] = True
    builder.source = "the weights"
    if len(read := np.flatnonzero(is_read[first:end])):
        noise = _unit_noise(builder, read.shape)
        slot[first + read] = builder.combine([(radius[read], noise)], centre[read]).slots

    matrices: dict[bytes, tuple[Floats, Floats]] = {}  # Steps share them.
    for i, node in enumerate(graph.nodes):
        builder.source, own = graph.sources[i], slice(*graph.starts[i : i + 2])
        if not (isinstance(node, Vector) and linear[i]):
            slot[own] = builder.add(node.renumbered(slot))
            continue
        at, x = node.right.T - first, Tensor(builder, slot[node.left])
        if (key := at.tobytes() + b"%d" % len(at)) not in matrices:
            spread = radius[at]
            matrices[key] = centre[at], spread[:1] if (spread == spread[0]).all() else spread
        weight, spread = matrices[key]
        reach = x.apply(Fn.LEAKY_RELU, -1).linear(spread)
        moved = reach * _unit_noise(builder, node.shape)
        slot[own] = (x.linear(weight) + moved).slots.ravel()
    new = builder.finish(Tensor(builder, slot[graph.output]))
    rest = {"head": graph.head, "rows": graph.rows, "not_float32": graph.not_float32}
    return replace(new, logits=slot[graph.logits], **rest)  # type: ignore[arg-type]
