"""Limits that stop a small file from asking for unbounded time or memory."""

from collections.abc import Callable, Sequence
from math import isqrt, prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.parsed import Node
from starreach.ir.tensor import MAX_SLOTS
from starreach.model.shapes import check_size

#: Iterations of all `Loop` and `Scan` nodes together, in one trace.
MAX_TRIPS = 50_000
#: Nodes evaluated in one trace.
MAX_STEPS = 2_000_000
#: Constants computed and values copied in one trace.
MAX_COPIED = 500_000_000
#: Computed constants that are kept, in one trace, beyond a few copies of the weights.
MAX_KEPT = MAX_SLOTS
#: Multiplications in one node on constants, which no time-out can interrupt.
MAX_WORK = 2**31

BROADCASTING = """Add Sub Mul Div Pow Mod Sum Mean Max Min Where And Or Xor PRelu
    Equal Less Greater LessOrEqual GreaterOrEqual"""

#: For operators whose output can dwarf their inputs, factors whose product is the output's size.
GROWTH: dict[str, Callable[..., Sequence[Any]]] = {
    "ConstantOfShape": lambda shape: shape,
    "Expand": lambda x, shape: np.broadcast_shapes(x.shape, tuple(shape)),
    "Tile": lambda x, repeats: [*x.shape, *repeats],
    "Range": lambda start, stop, step: [(stop.item() - start.item()) / step.item()],
    "Concat": lambda *parts: [sum(np.prod(part.shape) for part in parts)],
    "GatherND": lambda x, indices: [*indices.shape[:-1], *x.shape[indices.shape[-1] :]],
    "NonZero": lambda x: [x.ndim, x.size],
    **dict.fromkeys(["Unique", "Compress"], lambda x, *_: x.shape),
    **dict.fromkeys(
        BROADCASTING.split(), lambda *values: np.broadcast_shapes(*(x.shape for x in values))
    ),
}
PRODUCTS = ("MatMul", "Gemm", "Einsum", "MatMulInteger", "QLinearMatMul")
#: These may read all of an input for each value that they give.
DENSE = (
    *("Attention", "DFT", "STFT", "Det", "LRN", "LpPool", "Resize"),
    *("RoiAlign", "MaxRoiPool", "NonMaxSuppression"),
)


def check_growth(node: Node, values: Sequence[Any]) -> None:
    """Refuse a node whose output would be past the limit, before any memory is spent on it."""
    if node.op == "GatherND" and (batch := node.get("batch_dims", 0)):
        data, indices = values
        check_size([*indices.shape[:-1], *data.shape[batch + indices.shape[-1] :]])
    elif node.op in GROWTH:
        check_size(GROWTH[node.op](*values))
    elif node.op == "Gather":
        data, indices = values
        check_size([*np.delete(data.shape, node.get("axis", 0)), *indices.shape])


def check_constant(node: Node, values: Sequence[Any]) -> None:
    """Refuse a node on constants that is too large or too slow, by ONNX's shape inference."""
    if node.op in GROWTH:
        return check_growth(node, values)
    if any(x is not None and x.dtype.kind == "O" for x in values):
        raise UnsupportedError("operators on text are not supported")
    shapes = _inferred_shapes(node, values)
    for shape in shapes:
        check_size(shape)
    result, sizes = max(map(prod, shapes)), [x.size for x in values if x is not None]
    work = 0
    if node.op in PRODUCTS:
        large = sorted(sizes)[-2:] if node.op != "Einsum" else sizes
        work = isqrt(result * prod(large)) if len(large) < 3 else prod(large)
        if node.op == "Einsum" and len(large) > 2:
            check_size([work // min(large)])  # what the first product may come to
    elif "Conv" in node.op:
        weight = values[3 if node.op == "QLinearConv" else 1]
        work = max(result, sizes[0]) * weight.size // max(len(weight), 1)
    elif node.op in DENSE:
        work = max(result, *sizes) * max(sizes)
    if work > MAX_WORK:
        raise UnsupportedError(
            f"computing this constant is past the limit of {MAX_WORK:,} operations; store the "
            "result in the file"
        )
    return None


def _inferred_shapes(node: Node, values: Sequence[Any]) -> list[list[int]]:
    named = {name: x for name, x in zip(node.inputs, values, strict=True) if name}
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in named.items()
    }
    # Sizes, axes and counts are short, and weights need not be copied.
    data = {name: numpy_helper.from_array(x, name) for name, x in named.items() if x.size <= 64}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op, node.opset), node.alone, types, data
        )
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        onnx.defs.SchemaError,
    ) as error:
        raise ValueError(error) from error
    shapes = []
    for name in filter(None, node.outputs):
        tensor = found.get(name, onnx.TypeProto()).tensor_type
        if tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim):
            shapes.append([d.dim_value for d in tensor.shape.dim])
        elif name in node.used:
            raise UnsupportedError(
                "the size of this constant is not known before it is computed; store the result "
                "in the file"
            )
    return shapes
