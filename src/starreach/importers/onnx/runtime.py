"""The deployed model: the user's own file, run by onnxruntime."""

import os
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.fallbacks import narrow, restate
from starreach.importers.onnx.file import first_line, naming_damage, normalised
from starreach.importers.onnx.parsed import Node
from starreach.importers.onnx.protos import graphs, reads
from starreach.ir.tensor import MAX_SLOTS

SETTINGS = {
    # It would fold a huge constant even in a branch that never runs.
    "optimization.constant_folding_max_output_size_in_bytes": str(MAX_SLOTS),
    # Otherwise a product with quantised weights rounds its other side to 8 bits too.
    "session.disable_quant_qdq": "1",
}


class Runtime:
    """A one-thread session for some values of a model, with `extra` nodes to compute more.

    Only a model that onnxruntime refuses is rewritten. It has no float64 kernel for Conv, LSTM and
    others: such a model is `narrowed` to float32, which still checks the import.
    """

    @naming_damage()
    def __init__(
        self, model: onnx.ModelProto, outputs: Sequence[str], extra: Sequence[onnx.NodeProto] = ()
    ) -> None:
        self._outputs, self.narrowed = list(outputs), False
        self._model = _pruned(model, outputs, extra)
        self._inputs = {value.name for value in self._model.graph.input}
        with clock.paused():
            try:
                self._session = _session(self._model)
            except UnsupportedError:
                self._model = normalised(self._model)
                restate(self._model)
                try:
                    self._session = _session(self._model)
                except UnsupportedError:
                    self._narrow()

    def _narrow(self) -> None:
        self._model = normalised(self._model)
        narrow(self._model)
        self._session, self.narrowed = _session(self._model), True

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        feeds = {name: value for name, value in feeds.items() if name in self._inputs}
        if self.narrowed:
            feeds = {k: v.astype(np.float32) if v.dtype == float else v for k, v in feeds.items()}
        try:
            return list(self._session.run(self._outputs, feeds))
        except Exception as error:  # onnxruntime's errors share no narrower base class.
            if self.narrowed or "double" not in str(error):
                raise InputError(f"onnxruntime cannot run the model: {_cause(error)}") from error
            self._narrow()
            return self(feeds)


def node_runtime(node: Node, values: Sequence[Any], variable: int | None = None) -> Runtime:
    """One node on these constants. The one at `variable` is left open, named "input k"."""
    proto, inputs, weights = deepcopy(node.alone), [], []
    for k, x in enumerate(values):
        if x is None:
            continue
        proto.input[k] = name = f"input {k}"
        if k == variable:
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            inputs.append(helper.make_tensor_value_info(name, kind, x.shape))
        else:
            weights.append(numpy_helper.from_array(x, name))
    opsets = [helper.make_opsetid("", node.opset)]
    version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
    graph = helper.make_graph([proto], "node", inputs, [], weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
    return Runtime(model, list(filter(None, node.outputs)))


def _pruned(
    original: onnx.ModelProto, outputs: Sequence[str], extra: Sequence[onnx.NodeProto]
) -> onnx.ModelProto:
    """A copy with these outputs, and only the nodes and inputs that they need."""
    model = deepcopy(original)
    graph, needed = model.graph, set(outputs)
    graph.node.extend(extra)
    for k in reversed(range(len(graph.node))):
        if needed.intersection(filter(None, graph.node[k].output)):
            needed |= reads(graph.node[k])
        else:
            del graph.node[k]
    for listed in (graph.input, graph.output, graph.initializer):
        for k in reversed(range(len(listed))):
            if listed[k].name not in (outputs if listed is graph.output else needed):
                del listed[k]
    declared = {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=n) for n in sorted(set(outputs) - declared))
    # Exporters leave the example's sizes there, and onnxruntime's optimiser would trust them.
    graph.ClearField("value_info")
    # Shape inference crashes the process on some inputs that are listed but left out.
    for node in (n for owner in (graph, *model.functions) for g in graphs(owner) for n in g.node):
        while node.op_type in ("DFT", "STFT") and node.input and not node.input[-1]:
            node.input.pop()
    return model


def _cause(error: Exception) -> str:
    """The message without the C++ file and signature that lead it."""
    return first_line(
        Exception(re.sub(r"\S*[/\\]\w+\.(cc|h):\d+ .*?\)( const)? (\[.*?\] )?", "", str(error)))
    )


@cache
def _onnxruntime() -> Any:
    """With its telemetry off. Only the variable stops what it sends while it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def runtime_version() -> str:
    return str(_onnxruntime().__version__)


def _session(model: onnx.ModelProto) -> Any:
    options = _onnxruntime().SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # Lengths vary, and both of these would keep memory for each one.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    for setting in SETTINGS.items():
        options.add_session_config_entry(*setting)
    try:
        return _onnxruntime().InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:
        raise UnsupportedError(f"onnxruntime cannot load the model: {_cause(error)}") from error
