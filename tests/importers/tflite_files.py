"""Builds small TFLite files with the schema that LiteRT ships, and runs them without starreach."""

import numpy as np
import pytest

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")
flatbuffers = pytest.importorskip("flatbuffers")

RESOLVERS = {
    "xnnpack": litert.OpResolverType.BUILTIN,
    "optimised": litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": litert.OpResolverType.BUILTIN_REF,
}
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


def options(name, **fields):
    """An operator's options, as in options("Conv2D", strideW=1, strideH=1)."""
    made = getattr(schema, f"{name}OptionsT")()
    assert fields.keys() <= vars(made).keys()
    vars(made).update(fields)
    return made


class Graph:
    """A subgraph. Tensors are indices, and an array among an operator's inputs is a constant.

    `quantisation` is (scale, zero point). The main graph is made with no argument.
    """

    def __init__(self, main=None):
        self.model = main.model if main else schema.ModelT()
        if not main:
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.subgraphs, self.model.operatorCodes = [], []
        self.index, self.raw = len(self.model.subgraphs), schema.SubGraphT()
        self.raw.tensors, self.raw.operators, self.raw.inputs, self.raw.outputs = [], [], [], []
        self.model.subgraphs.append(self.raw)

    def tensor(self, shape=(), dtype="float32", quantisation=None, *, name=None, variable=False):
        tensor = schema.TensorT()
        tensor.name = name or f"t{len(self.raw.tensors)}"
        tensor.shape, tensor.isVariable = [n or 1 for n in shape], variable
        tensor.shapeSignature = [n or -1 for n in shape] if None in shape else None
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        if quantisation:
            tensor.quantization = schema.QuantizationParametersT()
            scale, zero = np.broadcast_arrays(*map(np.atleast_1d, quantisation))
            tensor.quantization.scale, tensor.quantization.zeroPoint = scale.tolist(), zero.tolist()
        self.raw.tensors.append(tensor)
        return len(self.raw.tensors) - 1

    def input(self, shape, dtype="float32", quantisation=None, name=None):
        self.raw.inputs.append(self.tensor(shape, dtype, quantisation, name=name))
        return self.raw.inputs[-1]

    def constant(self, value, quantisation=None):
        array = np.asarray(value)
        narrow = {"float64": "float32", "int64": "int32"}
        array = array.astype(narrow.get(array.dtype.name, array.dtype))
        index, buffer = self.tensor(array.shape, array.dtype, quantisation), schema.BufferT()
        # The schema's Python code does not align buffers, which is harmless for these sizes.
        buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        self.raw.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def op(self, kind, inputs, settings=None, *, outputs=1, custom=None, **tensor):
        """Add an operator, and return its output, or a list unless there is just one."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode, code.customCode = getattr(schema.BuiltinOperator, kind), custom
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = 2 if kind == "BROADCAST_TO" else 1
        operator.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        operator.inputs = [x if type(x) is int else self.constant(x) for x in inputs]
        counted = isinstance(outputs, int)
        operator.outputs = [self.tensor(**tensor) for _ in range(outputs)] if counted else outputs
        if settings is not None:
            operator.builtinOptions = settings
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(settings).__name__[:-1]
            )
        self.raw.operators.append(operator)
        return operator.outputs[0] if len(operator.outputs) == 1 else operator.outputs

    def dense(self, x, weight, bias=None, activation=0, **tensor):
        settings = options("FullyConnected", fusedActivationFunction=activation)
        return self.op(
            "FULLY_CONNECTED", [x, weight, -1 if bias is None else bias], settings, **tensor
        )

    def softmax(self, x, beta=1.0, **tensor):
        return self.op("SOFTMAX", [x], options("Softmax", beta=beta), **tensor)

    def packed(self):
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path, *outputs):
        path.write_bytes(self.finished(*outputs))
        return path

    def finished(self, *outputs):
        """The file, with the shapes that LiteRT infers, as a converter states them."""
        self.raw.outputs = list(outputs)
        net = interpreter(self.packed(), "reference")
        net.invoke()
        for found in net.get_tensor_details():
            if found["index"] < len(self.raw.tensors):
                self.raw.tensors[found["index"]].shape = found["shape"].tolist()
        return self.packed()


def interpreter(content, kernels="xnnpack"):
    resolver = RESOLVERS[kernels]
    net = litert.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    net.allocate_tensors()
    return net


def run(path, steps, kernels="xnnpack"):
    """The first output for each input, in one new interpreter, which so carries any state."""
    net, outputs = interpreter(path.read_bytes(), kernels), []
    port = net.get_input_details()[0]
    for x in steps:
        net.set_tensor(port["index"], np.asarray(x, port["dtype"]).reshape(port["shape"]))
        net.invoke()
        outputs.append(net.get_tensor(net.get_output_details()[0]["index"]))
    return np.array(outputs)


def perceptron(path, shape, weights, biases, *, step=None, float_ends=False, softmax=False):
    """Dense layers with ReLUs between them, on the flattened input.

    With `step`, the scale of the input, it is an int8 model. With `float_ends`, a QUANTIZE and a
    DEQUANTIZE are inside the file.
    """
    graph = Graph()
    codes = {"dtype": "int8", "quantisation": (step, 3)} if step else {}
    x = graph.input(shape, name="x", **({} if float_ends else codes))
    x = graph.op("QUANTIZE", [x], **codes) if float_ends else x
    for k, (weight, bias) in enumerate(zip(weights, biases, strict=True), 1):
        if step:
            unit = np.abs(weight).max() / 127
            bias = graph.constant(np.round(bias / unit / step).astype("i4"), (unit * step, 0))
            step *= np.linalg.norm(weight, axis=1).max()
            weight = graph.constant(np.round(weight / unit).astype("i1"), (unit, 0))
            codes = {"dtype": "int8", "quantisation": (step, -5)}
        x = graph.dense(x, weight, bias, RELU * (k < len(weights)), **codes)
    if softmax:
        x = graph.softmax(x, **(codes and codes | {"quantisation": (1 / 256, -128)}))
    return graph.save(path, graph.op("DEQUANTIZE", [x]) if float_ends else x)


def lstm(graph, x, features, units, rng, *, cell_clip=10.0, time_major=False, extras=()):
    """Add a fused LSTM. `extras` may hold "coupled", "peepholes", "projection" and "norm"."""
    width = units - 1 if "projection" in extras else units

    def each(shape, present=True, count=4):
        first = "coupled" not in extras
        return [rng.normal(0, 0.7, shape) if present and (k or first) else -1 for k in range(count)]

    inputs = [x, *each((units, features)), *each((units, width))]
    inputs += [*each(units, "peepholes" in extras, 3), *each(units)]
    inputs += [rng.normal(size=s) if width < units else -1 for s in ((width, units), width)]
    inputs += [graph.tensor((1, n), variable=True) for n in (width, units)]
    settings = options(
        "UnidirectionalSequenceLSTM",
        fusedActivationFunction=TANH,
        cellClip=cell_clip,
        projClip=0.8,
        timeMajor=time_major,
    )
    return graph.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs + each(units, "norm" in extras), settings
    )


def buffered(graph, x, first, name="buffer", quantisation=None):
    """Join the steps in a resource variable, which starts as `first`, to x, and keep the latest."""
    kind = {"dtype": first.dtype if quantisation else "float32", "quantisation": quantisation}
    handle, start = options("VarHandle", container="", sharedName=name), Graph(graph)
    variable = start.op("VAR_HANDLE", [], handle, dtype="resource")
    start.op("ASSIGN_VARIABLE", [variable, start.constant(first, quantisation)], outputs=0)
    graph.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=start.index), outputs=0)
    variable = graph.op("VAR_HANDLE", [], handle, dtype="resource")
    old = graph.op("READ_VARIABLE", [variable], shape=first.shape, **kind)
    joined = graph.op("CONCATENATION", [old, x], options("Concatenation", axis=1), **kind)
    masks = options("StridedSlice", beginMask=5, endMask=7)
    kept = graph.op(
        "STRIDED_SLICE", [joined, [0, -first.shape[1], 0], [0] * 3, [1] * 3], masks, **kind
    )
    graph.op("ASSIGN_VARIABLE", [variable, kept], outputs=0)
    return joined
