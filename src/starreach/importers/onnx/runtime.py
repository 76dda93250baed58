"""The deployed model: the user's own file, run by onnxruntime's default session.

Our options change threads, logs and memory, and none changes what is computed. A quantised file
is often not computed as it is written: the optimiser fuses its nodes into integer kernels, which
round otherwise, and which saturate on x86 without VNNI. Such a file gets no graph, and is run in a
second session too, with `AS_WRITTEN`. A valid file that onnxruntime cannot load is rewritten into
an equivalent that it can.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.file import OLDEST_OPSET, first_line, naming_damage, normalised
from starreach.importers.onnx.parsed import Node
from starreach.importers.onnx.protos import graphs, nodes, opset, reads, tensors
from starreach.ir.tensor import MAX_SLOTS

#: Without this limit onnxruntime would fold a huge constant, even in a branch that never runs.
MEMORY_GUARD = {"optimization.constant_folding_max_output_size_in_bytes": str(MAX_SLOTS)}
#: With these, quantised nodes are not fused, merged or dropped, and products do not saturate.
AS_WRITTEN = {
    "session.disable_quant_qdq": "1",
    "session.disable_double_qdq_remover": "1",
    "session.enable_quant_qdq_cleanup": "0",
    "session.x64quantprecision": "1",
}
#: These occur in the names of the operators that quantise, or that compute on quantised values.
QUANTISED = ("Quant", "quant", "Integer", "QLinear", "QGemm", "QAttention", "NBits")


class Runtime:
    """A one-thread session that computes some values of a model.

    Args:
        model: The file.
        outputs: The names of the values to compute.
        extra: Nodes to append, which compute values that the file has no name for.
        config: The session configuration entries that the user deploys with.
        for_graph: Whether the session stands for a graph, and so must not quantise activations.

    Attributes:
        narrowed: Whether a float64 model runs in float32, which still checks the import.
            onnxruntime has no float64 kernel for Conv, LSTM and others.

    Raises:
        UnsupportedError: onnxruntime cannot load the model, or would quantise its activations.
    """

    @naming_damage()
    def __init__(
        self,
        model: onnx.ModelProto,
        outputs: Sequence[str],
        extra: Sequence[onnx.NodeProto] = (),
        config: Mapping[str, str] | None = None,
        for_graph: bool = True,
    ) -> None:
        self._outputs, self._config, self.narrowed = list(outputs), dict(config or {}), False
        self._model = _pruned(model, outputs, extra)
        self._inputs = {value.name for value in self._model.graph.input}
        with clock.paused():
            try:
                self._session = _session(self._model, self._config)
            except UnsupportedError:
                self._model = normalised(self._model)
                _restate(self._model)
                try:
                    self._session = _session(self._model, self._config)
                except UnsupportedError:
                    self._narrow()
            if self._inputs and for_graph:
                _check_activations_stay_floats(self._model, self._config)

    def optimised(self) -> onnx.ModelProto:
        """Return the graph that the session runs, after its optimiser."""
        return _optimised(self._model, self._config)

    def _narrow(self) -> None:
        self._model = normalised(self._model)
        _narrow_to_float32(self._model)
        self._session, self.narrowed = _session(self._model, self._config), True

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
    """Make a session for one node on constants. That at `variable` is an input, named "input k"."""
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
    """Copy the model with these outputs, and only the nodes and inputs that they need."""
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
    for node in nodes(model):
        while node.op_type in ("DFT", "STFT") and node.input and not node.input[-1]:
            node.input.pop()
    return model


def _cause(error: Exception) -> str:
    """Return onnxruntime's message without the C++ file and signature that lead it."""
    return first_line(
        Exception(re.sub(r"\S*[/\\]\w+\.(cc|h):\d+ .*?\)( const)? (\[.*?\] )?", "", str(error)))
    )


@cache
def _onnxruntime() -> Any:
    """Import onnxruntime with its telemetry off, which during the import only the variable does."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def runtime_version() -> str:
    return str(_onnxruntime().__version__)


def _check_activations_stay_floats(model: onnx.ModelProto, config: Mapping[str, str]) -> None:
    """Refuse a file with quantised weights if the session's optimiser quantises activations too.

    The optimised graph is read, since a comparison of outputs at a few points could miss it.
    """
    written = {node.op_type for node in nodes(model)}
    if "DequantizeLinear" not in written:
        return
    for node in (node for node in nodes(_optimised(model, config)) if node.op_type not in written):
        # MatMulNBits leaves its activations in float32 at accuracy levels 0 and 1.
        level = max((a.i for a in node.attribute if a.name == "accuracy_level"), default=0)
        if level > 1 if "NBits" in node.op_type else any(w in node.op_type for w in QUANTISED):
            raise UnsupportedError(
                f"onnxruntime runs the quantised weights with {node.op_type}, which rounds the "
                "activations too, so a proof of the file would not hold for it; store the weights "
                "as floats, or deploy with this option and give it here too: "
                '`session_config={"session.disable_quant_qdq": "1"}`'
            )


def _optimised(model: onnx.ModelProto, config: Mapping[str, str]) -> onnx.ModelProto:
    with TemporaryDirectory() as folder, clock.paused():
        _session(model, config, save_as=(path := os.path.join(folder, "optimised.onnx")))
        return onnx.load_model(path, load_external_data=False)


def _session(model: onnx.ModelProto, config: Mapping[str, str], save_as: str = "") -> Any:
    """Start a session. With `save_as`, it writes its optimised graph to that path."""
    options = _onnxruntime().SessionOptions()
    options.optimized_model_filepath = save_as
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # Lengths vary, and both of these would keep memory for each one.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    try:
        for entry in {**config, **MEMORY_GUARD}.items():
            options.add_session_config_entry(*entry)
        return _onnxruntime().InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:
        raise UnsupportedError(f"onnxruntime cannot load the model: {_cause(error)}") from error


def _restate(model: onnx.ModelProto) -> None:
    """Apply the fallback `REWRITES`, and state the oldest versions that have these operators."""
    for graph in reversed(list(graphs(model.graph))):
        rewritten = [new for node in graph.node for new in REWRITES.get(node.op_type, _same)(node)]
        graph.ClearField("node")
        graph.node.extend(rewritten)
    current = opset(model)
    standard = {
        op for n in nodes(model) if not n.domain and onnx.defs.has(op := n.op_type, current)
    }
    needed = (onnx.defs.get_schema(op, current).since_version for op in standard)
    for entry in model.opset_import:
        if not entry.domain:
            entry.version = max(OLDEST_OPSET, *needed, 0)
    oldest = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(oldest, 4))


def _same(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    return [node]


def _formula(text: str) -> Callable[[onnx.NodeProto], list[onnx.NodeProto]]:
    """Make a rewrite from nodes in ONNX's text syntax, which compute y from x and any second z.

    They may read `one`, and `alpha`, the node's attribute or 1. A `Gelu` gets its attributes.
    """

    def rewrite(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        alpha = next((a.f for a in node.attribute if a.name == "alpha"), 1.0)
        made = [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
            for name, value in (("one", np.ones((), "f")), ("alpha", np.array(alpha, "f")))
        ]
        made += map(onnx.parser.parse_node, text.split(";"))
        given = dict(zip("xz", node.input, strict=False), y=node.output[0])
        for new in made:
            new.attribute.extend(node.attribute if new.op_type == "Gelu" else ())
            for names in (new.input, new.output):
                names[:] = [given.get(name, f"{node.output[0]}/{name}") for name in names]
        return made

    return rewrite


def _time_first(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Rewrite a recurrent node with layout=1 as one with layout=0, between transposes."""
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


REWRITES = {
    "Erfc": _formula("e = Erf(x); y = Sub(one, e)"),
    "Expm1": _formula("e = Exp(x); y = Sub(e, one)"),
    "Log1p": _formula("s = Add(x, one); y = Log(s)"),
    "GeGLU": _formula("g = Gelu(x); y = Mul(g, z)"),
    "Swish": _formula("a = Mul(x, alpha); s = Sigmoid(a); y = Mul(s, x)"),
    "SwiGLU": _formula("a = Mul(x, alpha); s = Sigmoid(a); g = Mul(s, x); y = Mul(g, z)"),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _time_first),
}


def _narrow_to_float32(model: onnx.ModelProto) -> None:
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
