"""The deployed model: the same file, run by onnxruntime."""

from collections.abc import Mapping
from typing import Any

import onnx

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.file import first_line


class Runtime:
    """A one-thread session for a model's first output. The node that writes `skip` is bypassed."""

    def __init__(self, content: bytes, skip: str | None = None) -> None:
        model = onnx.load_model_from_string(content)
        for node in model.graph.node:
            if skip in node.output:
                node.op_type = "Identity"
                node.ClearField("attribute")
        self._output = model.graph.output[0].name
        with clock.paused():
            self._session = _session(model)

    def __call__(self, feeds: Mapping[str, Array]) -> Array:
        try:
            result: Array = self._session.run([self._output], feeds)[0]
        except Exception as error:  # onnxruntime's errors share no narrower base class.
            raise InputError(f"onnxruntime cannot run the model: {first_line(error)}") from error
        return result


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
