"""The deployed model: the same file, run by onnxruntime."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.file import first_line, graphs, tensors


class Runtime:
    """A one-thread session for a model's first output. The node that writes `skip` is bypassed.

    onnxruntime has no float64 kernel for Conv, LSTM and others. Such a model is `narrowed` to
    float32, which still checks the import.
    """

    narrowed = False

    def __init__(self, content: bytes, skip: str | None = None) -> None:
        model = onnx.load_model_from_string(content)
        for node in model.graph.node:
            if skip in node.output:
                node.op_type = "Identity"
                node.ClearField("attribute")
        self._output = model.graph.output[0].name
        with clock.paused():
            try:
                self._session = _session(model)
            except UnsupportedError as error:
                if "NOT_IMPLEMENTED" not in str(error) or not _narrow(model):
                    raise
                self._session, self.narrowed = _session(model), True

    def __call__(self, feeds: Mapping[str, Array]) -> Array:
        if self.narrowed:
            feeds = {k: v.astype(np.float32) if v.dtype == float else v for k, v in feeds.items()}
        try:
            result: Array = self._session.run([self._output], feeds)[0]
        except Exception as error:  # onnxruntime's errors share no narrower base class.
            raise InputError(f"onnxruntime cannot run the model: {first_line(error)}") from error
        return result


def _narrow(model: onnx.ModelProto) -> bool:
    """Turn float64 into float32 everywhere, and say whether there was any."""
    found = False
    for tensor in tensors(model):
        if tensor.data_type == TensorProto.DOUBLE:
            narrow = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
    for graph in graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
                value.type.tensor_type.elem_type, found = TensorProto.FLOAT, True
        for attribute in (a for node in graph.node for a in node.attribute):
            if attribute.name == "to" and attribute.i == TensorProto.DOUBLE:
                attribute.i = TensorProto.FLOAT
    return found


def _session(model: onnx.ModelProto) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # Lengths vary, and both of these would keep memory for each one.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:
        raise UnsupportedError(f"onnxruntime cannot load the model: {first_line(error)}") from error
