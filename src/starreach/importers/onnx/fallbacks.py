"""Rewrites that let onnxruntime run a valid model which it refuses as it stands."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from starreach.importers.onnx.file import OLDEST_OPSET
from starreach.importers.onnx.protos import graphs, opset, tensors


def restate(model: onnx.ModelProto) -> None:
    """Say the same in older words: `REWRITES`, and the oldest versions with these operators."""
    for graph in reversed(list(graphs(model.graph))):
        rewritten = [new for node in graph.node for new in REWRITES.get(node.op_type, _same)(node)]
        graph.ClearField("node")
        graph.node.extend(rewritten)
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    current = opset(model)
    standard = {n.op_type for n in nodes if not n.domain and onnx.defs.has(n.op_type, current)}
    needed = (onnx.defs.get_schema(op, current).since_version for op in standard)
    for entry in model.opset_import:
        if not entry.domain:
            entry.version = max(OLDEST_OPSET, *needed, 0)
    oldest = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(oldest, 4))


def _same(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    return [node]


def _erfc(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    one, erf = (f"{node.output[0]}/{part}" for part in ("one", "erf"))
    return [
        helper.make_node("Constant", [], [one], value=numpy_helper.from_array(np.ones((), "f"))),
        helper.make_node("Erf", node.input, [erf]),
        helper.make_node("Sub", [one, erf], node.output),
    ]


def _time_first(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """A recurrent node with layout=1 as one with layout=0, between transposes."""
    before, after = [], []
    for attribute in node.attribute:
        if attribute.name == "layout" and attribute.i:
            attribute.i, tag = 0, f"/time first for {max(node.output)}/"
            for k, name in enumerate(node.input):
                if name and k in (0, 5, 6):
                    node.input[k] = new = f"{name}{tag}{k}"
                    before.append(helper.make_node("Transpose", [name], [new], perm=[1, 0, 2]))
            for k, name in enumerate(node.output):
                if name:
                    node.output[k] = new = name + tag
                    order = [1, 0, 2] if k else [2, 0, 1, 3]
                    after.append(helper.make_node("Transpose", [new], [name], perm=order))
    return [*before, node, *after]


REWRITES = {"Erfc": _erfc, **dict.fromkeys(["LSTM", "GRU", "RNN"], _time_first)}


def narrow(model: onnx.ModelProto) -> None:
    """Turn float64 into float32 everywhere."""
    for tensor in tensors(model):
        if tensor.data_type == TensorProto.DOUBLE:
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for graph in graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (a for node in graph.node for a in node.attribute):
            if attribute.name == "to" and attribute.i == TensorProto.DOUBLE:
                attribute.i = TensorProto.FLOAT
