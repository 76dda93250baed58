"""The deployed model: the same file, run by onnxruntime."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.file import first_line, naming_damage
from starreach.importers.onnx.stand_ins import narrow, restate


class Runtime:
    """A one-thread session for a model's first output. The node that writes `skip` is bypassed.

    onnxruntime has no float64 kernel for Conv, LSTM and others. Such a model is `narrowed` to
    float32, which still checks the import.
    """

    @naming_damage()
    def __init__(self, content: bytes, skip: str | None) -> None:
        model = onnx.load_model_from_string(content)
        for node in model.graph.node:
            if skip in node.output:
                node.op_type = "Identity"
                node.ClearField("attribute")
        # Exporters leave the example's sizes there, and onnxruntime's optimiser would trust them.
        model.graph.ClearField("value_info")
        self._output = model.graph.output[0].name
        self._model, self.narrowed = model, False
        with clock.paused():
            try:
                self._session = _session(model)
            except UnsupportedError:
                restate(model)
                try:
                    self._session = _session(model)
                except UnsupportedError:
                    self._narrow()

    def _narrow(self) -> None:
        narrow(self._model)
        self._session, self.narrowed = _session(self._model), True

    def __call__(self, feeds: Mapping[str, Array]) -> Array:
        if self.narrowed:
            feeds = {k: v.astype(np.float32) if v.dtype == float else v for k, v in feeds.items()}
        try:
            result: Array = self._session.run([self._output], feeds)[0]
        except Exception as error:  # onnxruntime's errors share no narrower base class.
            if self.narrowed or "double" not in str(error):
                raise InputError(f"onnxruntime cannot run the model: {_cause(error)}") from error
            self._narrow()
            return self(feeds)
        return result


def _cause(error: Exception) -> str:
    """The message without the C++ file and signature that lead it."""
    return first_line(
        Exception(re.sub(r"\S*[/\\]\w+\.(cc|h):\d+ .*?\)( const)? (\[.*?\] )?", "", str(error)))
    )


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
        raise UnsupportedError(f"onnxruntime cannot load the model: {_cause(error)}") from error
