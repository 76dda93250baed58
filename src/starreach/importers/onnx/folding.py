"""Nodes whose inputs are all constant. Their results count as weights of the deployed model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.importers.onnx.limits import check_constant
from starreach.importers.onnx.movement import RESHAPING, SELECTING
from starreach.importers.onnx.parsed import Node
from starreach.importers.onnx.registry import OPERATORS
from starreach.importers.onnx.runtime import node_runtime

if TYPE_CHECKING:
    from starreach.importers.onnx.walker import Call

#: Exact or correctly rounded, so numpy gives the same bits as any runtime, and sooner.
PLAIN = {
    *RESHAPING,
    *SELECTING,
    *("Constant", "ConstantOfShape", "Concat", "Split", "Where", "Cast", "CastLike"),
    *("Add", "Sub", "Mul", "Div", "Sqrt", "Neg", "Abs", "Max", "Min", "Floor", "Ceil"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor", "Not"),
}
PLAIN_ON_INTEGERS = {"Range", "ReduceProd", "ReduceSum", "ReduceMax", "ReduceMin"}
#: Sums, of terms or of products, whose results depend on the order of addition.
LINEAR_SUMS = {"MatMul", "Gemm", "Einsum", "ReduceSum", "CumSum", "Sum"}
SUMS = {
    *LINEAR_SUMS,
    *("Conv", "ConvTranspose", "DFT", "STFT", "Mean", "GlobalAveragePool", "Softmax", "LogSoftmax"),
    *("ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp"),
}
#: Past this share of the largest result, rounding has eaten a sum.
CANCELLED = 2.0**-13


class Folded(NamedTuple):
    results: list[Array]
    #: Whether another order of addition could give other results.
    ordered: bool = False
    #: The first result over the reals, if it is far from onnxruntime's.
    real: Floats | None = None


def fold(call: Call, values: Sequence[Any]) -> Folded:
    node, given = call.node, [x for x in values if x is not None]
    floats = any(x.dtype.kind == "f" for x in given)
    if (entry := OPERATORS.get(node.op)) and entry.folds:
        return Folded([np.asarray(entry.handler(call, *values))])
    if node.op in PLAIN or (node.op in PLAIN_ON_INTEGERS and not floats):
        return Folded(call.reference(*values))
    check_constant(node, values)
    results = _deployed(node, values) or call.reference(*values)
    call.walker.copied += sum(result.size for result in results)
    if node.op not in SUMS or not floats or _adds_exactly(node.op, given):
        return Folded(results)
    if node.op not in (*LINEAR_SUMS, "ReduceMean", "Mean"):
        return Folded(results, ordered=True)
    wide = (x if x is None or x.dtype.kind != "f" else x.astype(np.float64) for x in values)
    real = call.reference(*wide)[0]
    far = np.abs(real - results[0]).max(initial=0) > CANCELLED * np.abs(real).max(initial=0)
    return Folded(results, ordered=True, real=real if far else None)


def _deployed(node: Node, values: Sequence[Any]) -> list[Array] | None:
    """onnxruntime's results, unless it lacks the kernel for these types."""
    try:
        runtime = node_runtime(node, values)
        results = iter(runtime({}))
    except InputError:
        return None
    if runtime.narrowed:
        return None
    return [next(results) if name else np.empty(0) for name in node.outputs]


def _adds_exactly(op: str, operands: Sequence[Array]) -> bool:
    """As for a product with a state of zeros, or a count of a mask."""
    floats = [np.abs(x, dtype=np.float64) for x in operands if x.dtype.kind == "f"]
    if op in ("MatMul", "Gemm") and not (floats[0].any() and floats[1].any()):
        return True
    whole = op in LINEAR_SUMS and all((x == x.round()).all() for x in floats)
    return whole and bool(np.prod([x.sum() + 1 for x in floats]) < 2**24)
