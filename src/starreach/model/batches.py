"""Tells whether a model computes each row of a batch as it computes that row alone.

A file with a free batch axis may still mix its rows, as a norm over the batch does. So its graphs
at the two shapes are compared by value numbering: each value gets a hash of the expression that
computes it, and each output of the batch must have the hash that its row alone gives.
"""

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.ir.nodes import Binary, Graph, Linear, Sum, Unary


def _mixed(keys: Array) -> Array:
    """Scramble 64-bit keys, with the finaliser of Steele, Lea and Flood's SplitMix."""
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(keys ^ (keys >> 31))


def _bits(values: Floats) -> Array:
    return np.ascontiguousarray(values, np.float64).view(np.uint64)


def _listed(keys: Array) -> Array:
    """Hash the keys along the last axis, in their order."""
    places = _mixed(np.arange(1, keys.shape[-1] + 1, dtype=np.uint64))
    return _mixed(_mixed(keys + places).sum(axis=-1, dtype=np.uint64))


def _value_numbers(graph: Graph, inputs: Array) -> Array:
    """Hash each output's expression, from the keys [points, inputs] to [points, outputs].

    Raises:
        UnsupportedError: The graph has a vector operation.
    """
    keys, matrices = np.empty((len(inputs), graph.starts[-1]), np.uint64), {}
    keys[:, : graph.input_size] = inputs

    def linear(node: Linear, own: slice) -> None:
        if id(node.weight) not in matrices:
            matrices[id(node.weight)] = _listed(_bits(node.weight))
        rows = _listed(keys[:, node.x])[..., None] ^ matrices[id(node.weight)]
        keys[:, own] = _mixed(rows).reshape(len(keys), -1)

    def weighted_sum(node: Sum, own: slice) -> None:
        terms = _mixed(keys[:, node.x] ^ _mixed(_bits(node.scale))).sum(axis=1, dtype=np.uint64)
        keys[:, own] = _mixed(terms + _mixed(_bits(node.bias) + np.uint64(1)))

    def elementwise(node: Unary | Binary, own: slice) -> None:
        given = (node.p, node.q) if isinstance(node, Unary) else ()
        function = _listed(_bits(np.array([[node.function, *given]])))
        keys[:, own] = _mixed(_listed(keys[:, np.atleast_2d(node.x).T]) ^ function)

    graph.traverse({Linear: linear, Sum: weighted_sum, Unary: elementwise, Binary: elementwise})
    return np.asarray(keys[:, graph.output])


def rows_are_independent(single: Graph, batch: Graph, axis: int) -> bool:
    """Tell whether each row of `batch`, along its first output axis, is `single` on its own input.

    Args:
        single: The model's graph at a shape that has 1 along `axis`.
        batch: Its graph at the same shape, but for that axis.
        axis: The batch axis of the input.
    """
    count = batch.input_shape[axis]
    if single.output.shape[:1] != (1,) or batch.output.shape != (count, *single.output.shape[1:]):
        return False
    keys = _mixed(np.arange(1, batch.input_size + 1, dtype=np.uint64))
    rows = np.moveaxis(keys.reshape(batch.input_shape), axis, 0).reshape(count, -1)
    same = _value_numbers(batch, keys[None])[0] == _value_numbers(single, rows)[:, 0]
    return bool(same.all())
