"""An ONNX graph under construction. Nothing here imports starreach."""

from itertools import count

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.campaign.dice import Dice

#: The opset from which each of these attributes is an input.
AS_INPUTS = {
    "Clip": (11, "min", "max"),
    "Pad": (11, "pads", "value"),
    "Slice": (10, "starts", "ends", "axes", "steps"),
    "Split": (13, "split"),
    **dict.fromkeys(["Squeeze", "Unsqueeze", "ReduceSum"], (13, "axes")),
}


class RedrawError(Exception):
    """onnxruntime does not run this draw, or gives nothing to judge by."""


def value(name, kind=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


class Sketch(Dice):
    """A graph, a subgraph or the body of a function. Values are names."""

    def __init__(self, rng, opset, outer=None, *, closed=False):
        super().__init__(rng)
        self.opset, self.nodes, self.weights, self.sparse = opset, [], [], []
        self.names = outer.names if outer else count()
        self.functions, self.parts = (outer.functions, outer.parts) if outer else ([], [])
        #: A function's body has no initializers.
        self.closed, self.is_main = closed or bool(outer and outer.closed), outer is None

    def inner(self, closed=False):
        return Sketch(self.rng, self.opset, self, closed=closed)

    def name(self):
        return f"v{next(self.names)}"

    def since(self, opset):
        if self.opset < opset:
            raise RedrawError(f"needs opset {opset}")

    def op(self, kind, *inputs, outputs=1, **attributes):
        """Inputs that are not names become constants. Attributes follow the opset's spelling."""
        since, *moved = AS_INPUTS.get(kind, (18, "axes") if kind.startswith("Reduce") else (99,))
        if self.opset >= since:
            inputs = [*inputs, *(attributes.pop(name, None) for name in moved)]
        names = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs]
        while names and not names[-1] and self.chance(0.9):
            names.pop()
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def stored(self, array):
        tensor = numpy_helper.from_array(np.asarray(array), self.name())
        if self.closed or self.chance(0.3):
            return self.op("Constant", value=tensor)
        self.weights.append(tensor)
        return tensor.name

    def constant(self, values):
        """Mostly stored as it is, and sometimes computed. A computed one may differ a little."""
        array = np.asarray(values)
        if array.dtype.kind != "f":
            return self.stored(array)
        array = array.astype(np.float32)
        way = self.count(0, 60) if np.isfinite(array).all() else None
        if way == 0:
            return self.op("Cast", self.stored(array.astype(np.float64)), to=TensorProto.FLOAT)
        if way == 1 and array.ndim:
            return self.op("Transpose", self.stored(array.T.copy()))
        if way == 2:
            return self.op("Add", self.stored(array / 4), self.stored(array - array / 4))
        if way == 3:
            return self.op("Div", self.stored(array * 3), self.stored(np.float32(3)))
        if way == 4 and array.ndim > 1 and self.opset >= 10:
            step, zero = np.abs(array).max() / 100 + np.float32(1e-3), self.count(-9, 9)
            whole = (np.round(array / step) + zero).astype(np.int8)
            return self.op("DequantizeLinear", *map(self.stored, (whole, step, np.int8(zero))))
        if way == 5 and array.ndim and array.any() and self.is_main:
            name, at = self.name(), np.flatnonzero(array)
            parts = numpy_helper.from_array(array.ravel()[at], name), numpy_helper.from_array(at)
            self.sparse.append(helper.make_sparse_tensor(*parts, array.shape))
            return name
        return self.stored(array)

    def graph(self, inputs, outputs):
        return helper.make_graph(
            self.nodes, self.name(), inputs, outputs, self.weights, sparse_initializer=self.sparse
        )

    def model(self, inputs, outputs):
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        return helper.make_model(
            self.graph(inputs, outputs),
            opset_imports=opsets[: 1 + bool(self.functions)],
            ir_version=10,
            functions=self.functions,
        )


def runner(model, optimised=False):
    """A function from inputs to outputs, both by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # it would round to 8 bits
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise RedrawError(str(error)) from None

    names = [output.name for output in model.graph.output]

    def run(**feeds):
        try:
            results = session.run(None, feeds)
        except Exception as error:
            raise RedrawError(str(error)) from None
        if not all(y.size and np.abs(y).max() < 1e4 for y in results):
            raise RedrawError("an output is empty, huge or undefined")
        return dict(zip(names, results, strict=True))

    return run
