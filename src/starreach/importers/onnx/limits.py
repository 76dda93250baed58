"""Limits that stop a small file from asking for unbounded time or memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from starreach.importers.onnx.parsed import Node
from starreach.layers.windows import check_size

#: Iterations of all `Loop` and `Scan` nodes together, in one trace.
MAX_TRIPS = 50_000
#: Nodes evaluated in one trace.
MAX_STEPS = 2_000_000
#: Constants computed and values copied in one trace.
MAX_COPIED = 500_000_000

BROADCASTING = "Add Sub Mul Div Pow Mod Sum Mean Max Min Where Equal Less Greater And Or Xor"

#: For operators whose output can dwarf their inputs, factors whose product is the output's size.
GROWTH: dict[str, Callable[..., Sequence[Any]]] = {
    "ConstantOfShape": lambda shape: shape,
    "Expand": lambda x, shape: np.broadcast_shapes(x.shape, tuple(shape)),
    "Tile": lambda x, repeats: [*x.shape, *repeats],
    "Range": lambda start, stop, step: [(stop.item() - start.item()) / step.item()],
    "OneHot": lambda indices, depth, _: [*indices.shape, depth.item()],
    "Concat": lambda *parts: [sum(np.prod(part.shape) for part in parts)],
    **dict.fromkeys(["HannWindow", "HammingWindow", "BlackmanWindow"], lambda size: [size.item()]),
    **dict.fromkeys(
        BROADCASTING.split(), lambda *values: np.broadcast_shapes(*(x.shape for x in values))
    ),
}


def check_growth(node: Node, values: Sequence[Any]) -> None:
    if node.op in GROWTH:
        check_size(GROWTH[node.op](*values))
    elif node.op == "Gather":
        data, indices = values
        check_size([*np.delete(data.shape, node.get("axis", 0)), *indices.shape])
