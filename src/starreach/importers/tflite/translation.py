"""Writes a TFLite file as an ONNX model, whose nodes the ONNX importer then traces."""

import numpy as np
import onnx
from onnx import helper

from starreach.importers.tflite.file import TensorInfo, TfliteFile

OPSET = 20
#: Ends the name of the output that is a state's next value.
NEXT = "/next"


def _port(name: str, tensor: TensorInfo, *, shaped: bool = True) -> onnx.ValueInfoProto:
    """Declare an input or an output. A quantised one is declared by its real values."""
    dtype = np.dtype(np.float32) if tensor.quantiser else tensor.dtype
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_value_info(name, kind, tensor.declared if shaped else None)


def interface(file: TfliteFile) -> onnx.ModelProto:
    """Write a file's inputs, outputs and states around one opaque node."""
    tensors = file.main.tensors
    before = [tensors[state.before] for state in file.states]
    inputs = [_port(t.name, t) for t in (*(tensors[k] for k in file.inputs), *before)]
    outputs = [_port(tensors[k].name, tensors[k]) for k in dict.fromkeys(file.outputs)]
    outputs += [_port(tensor.name + NEXT, tensor) for tensor in before]
    node = helper.make_node(
        "Model", [v.name for v in inputs], [v.name for v in outputs], domain="tflite"
    )
    graph = helper.make_graph([node], "tflite", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9)
