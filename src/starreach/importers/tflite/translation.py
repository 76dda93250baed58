"""Writes a float TFLite file as an ONNX model, whose nodes the ONNX importer then traces.

The translation only gives the graph. LiteRT runs the file itself, and each graph is compared with
it before it is used. A quantised tensor is declared by its real values, and a state is an input
with an output of its own, so both formats are fed in the same way.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from starreach.importers.tflite.file import TensorInfo, TfliteFile
from starreach.importers.tflite.operators import Writer

OPSET = 20
#: Ends the name of the output that is a state's next value.
NEXT = "/next"


def translated(file: TfliteFile) -> onnx.ModelProto:
    """Write the file's operators as ONNX nodes.

    Raises:
        UnsupportedError: The file is quantised, or an operator has no translation.
    """
    tensors, writer = file.main.tensors, Writer.of(file)
    values = writer.write(
        file.main, {k: tensors[k].name for k in (*file.inputs, *(s.before for s in file.states))}
    )
    for before, after, _ in file.states:
        writer.add("Identity", values[after], outputs=[tensors[before].name + NEXT])
    for k in file.outputs:
        if (value := values[k]) != tensors[k].name:
            writer.add("Identity", value, outputs=[tensors[k].name])
    return _model(file, writer.nodes, writer.constants)


def interface(file: TfliteFile) -> onnx.ModelProto:
    """Write only the file's inputs, outputs and states, around one opaque node."""
    model = _model(file, [], [])
    inputs, outputs = ([v.name for v in side] for side in (model.graph.input, model.graph.output))
    model.graph.node.append(helper.make_node("Model", inputs, outputs, domain="tflite"))
    return model


def _model(
    file: TfliteFile, nodes: Sequence[onnx.NodeProto], constants: Sequence[onnx.TensorProto]
) -> onnx.ModelProto:
    tensors = file.main.tensors
    states = [tensors[state.before] for state in file.states]
    inputs = [_port(t.name, t) for t in (*(tensors[k] for k in file.inputs), *states)]
    outputs = [_port(tensors[k].name, tensors[k]) for k in dict.fromkeys(file.outputs)]
    outputs += [_port(tensor.name + NEXT, tensor) for tensor in states]
    graph = helper.make_graph(nodes, "tflite", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9)


def _port(name: str, tensor: TensorInfo) -> onnx.ValueInfoProto:
    dtype = np.dtype(np.float32) if tensor.quantiser else tensor.dtype
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_value_info(name, kind, tensor.declared)
