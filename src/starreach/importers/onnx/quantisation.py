"""Tells whether an ONNX file quantises its activations, and finds the quantiser of its input.

Both of onnxruntime's static formats are read: QDQ, with a QuantizeLinear and a DequantizeLinear
around float operators, and QOperator, with integer operators such as QLinearConv.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import numpy_helper

from starreach.importers.onnx.protos import RESHAPING, reads
from starreach.model.runtimes import Quantiser

#: Quantising after one of these is the same as quantising before it.
_MOVES = (*RESHAPING, "Identity", "Pad", "Slice", "Gather", "Split", "Expand", "Tile")
#: These take an integer tensor first, then its scale and its zero point.
_INTEGER_READERS = ("DequantizeLinear", "QLinear", "QGemm")


def input_quantiser(graph: onnx.GraphProto, name: str, dtype: np.dtype) -> Quantiser | None:
    """Find the one quantiser that every use of an input goes through.

    Args:
        graph: The graph.
        name: The input.
        dtype: Its type. An integer input is quantised by the application, with the scale that the
            nodes which read it state.

    Returns:
        None if some node computes on the input's floats, or if there is no single constant scale.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    readers = defaultdict(list)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        for read in reads(node):
            readers[read].append(node)
    ends = ("QuantizeLinear",) if dtype.kind == "f" else _INTEGER_READERS
    outputs = {value.name for value in graph.output}
    found, waiting, seen = set(), [name], set()
    while waiting:
        if (value := waiting.pop()) in outputs:
            return None
        seen.add(value)
        for node in readers[value]:
            if value in node.input[1:] or value not in node.input:
                return None
            if node.op_type in _MOVES:
                waiting += set(node.output) - seen
            elif node.op_type.startswith(ends):
                found.add(_stated(node, constants, dtype))
            elif node.op_type != "Shape":
                return None
    return found.pop() if len(found) == 1 else None


def _stated(
    node: onnx.NodeProto, constants: dict[str, onnx.TensorProto], dtype: np.dtype
) -> Quantiser | None:
    """Read the scale and the zero point that follow a node's first input."""
    names = list(filter(None, node.input[1:3]))
    if not names or not constants.keys() >= set(names):
        return None
    options = {attribute.name: attribute.i for attribute in node.attribute}
    if dtype.kind == "f":  # With no zero point, the codes are uint8 unless the node says otherwise.
        kind = options.get("output_dtype") or onnx.TensorProto.UINT8
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
    scale, zero, *_ = *(numpy_helper.to_array(constants[n]) for n in names), np.zeros((), dtype)
    single = scale.size == zero.size == 1 and zero.dtype.kind in "iu"
    if not single or scale.dtype != np.float32 or options.get("precision"):
        return None
    return Quantiser(scale.item(), zero.item(), zero.dtype) if 0 < scale < np.inf else None


def same_steps(first: Quantiser, second: Quantiser | None) -> bool:
    """Tell whether two quantisers change code at the same values, as int8 and uint8 forms do."""
    return second is not None and np.array_equal(first.thresholds, second.thresholds)


def ends_in_sigmoid(graph: onnx.GraphProto, output: str) -> bool:
    """Tell whether an output is a sigmoid's, but for its shape and its quantisation."""
    for node in reversed(graph.node):
        if output in node.output:
            if node.op_type not in (*RESHAPING, "Identity", "QuantizeLinear", "DequantizeLinear"):
                return node.op_type in ("Sigmoid", "QLinearSigmoid")
            output = node.input[0]
    return False
