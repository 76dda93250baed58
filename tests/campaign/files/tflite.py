"""Random float TFLite files, which LiteRT alone judges. Nothing here imports starreach."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np

from tests.campaign.files.models import Model
from tests.campaign.files.sketch import RedrawError
from tests.importers import tflite_files as files
from tests.importers.tflite_files import Graph, options

MAX_VALUES = 72
#: Shares of the models: those that answer at every step, and those that stream.
SEQUENCES, STREAMS = 0.2, 0.3


def _shape(graph, x):
    graph.raw.outputs = [x]
    try:
        return tuple(
            files.interpreter(graph.packed(), "reference").get_output_details()[0]["shape"]
        )
    except (RuntimeError, ValueError) as error:
        raise RedrawError("the shape does not suit this block") from error


def dense(dice, graph, x, shape, width=None):
    fused, width = 0 if width else dice.count(0, 3), width or dice.count(2, 4)
    weight = dice.normal(width, shape[-1]) / np.sqrt(shape[-1])
    if dice.chance(0.2):
        weight = graph.op("DEQUANTIZE", [np.float16(weight)], shape=weight.shape)
    settings = options("FullyConnected", keepNumDims=True, fusedActivationFunction=fused)
    return graph.op("FULLY_CONNECTED", [x, weight, dice.normal(width) / 2], settings)


def window(dice, graph, x, shape):
    """A convolution or a pool along time, which is the height or the width."""
    axis, size, (_, _, channels) = dice.pick("HW"), dice.count(1, 3), shape
    kernel = (size, 1) if axis == "H" else (1, size)
    common = {"strideH": 1, "strideW": 1, f"stride{axis}": dice.count(1, min(size, 2))}
    common |= {"padding": dice.count(0, 1), "fusedActivationFunction": dice.count(0, 3)}
    spread = {f"dilation{axis}Factor": dice.count(1, 2)}
    x = graph.op("EXPAND_DIMS", [x, np.array(2 if axis == "H" else 1)])
    kind = dice.pick(["CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"])
    if kind == "CONV_2D":
        weights = [dice.normal(3, *kernel, channels) / 2, dice.normal(3)]
        settings, channels = options("Conv2D", **common, **spread), 3
    elif kind == "DEPTHWISE_CONV_2D":
        channels *= 2
        weights = [dice.normal(1, *kernel, channels), dice.normal(channels)]
        settings = options("DepthwiseConv2D", depthMultiplier=2, **common, **spread)
    else:
        weights = []
        settings = options("Pool2D", filterHeight=kernel[0], filterWidth=kernel[1], **common)
    return graph.op("RESHAPE", [graph.op(kind, [x, *weights], settings), [1, -1, channels]])


def recurrent(dice, graph, x, shape):
    extras = [name for name in ("coupled", "peepholes", "projection") if dice.chance(0.25)]
    limit = dice.pick([0.0, 0.3, 10.0])
    return files.lstm(graph, x, shape[2], 3, dice.rng, cell_clip=limit, extras=extras)


def activation(dice, graph, x, shape):
    kinds = "TANH LOGISTIC RELU RELU6 RELU_N1_TO_1 ELU HARD_SWISH ABS SQUARE"
    y = graph.op(dice.pick(kinds.split()), [x])
    name = dice.pick([None, "Add", "Sub", "Mul"])
    return graph.op(name.upper(), [y, x], options(name)) if name else y


def move(dice, graph, x, shape):
    masks = options("StridedSlice", beginMask=5, endMask=7)
    ways = [
        lambda: graph.op("REVERSE_V2", [x, [dice.count(1, 2)]]),
        lambda: graph.op("PAD", [x, [[0, 0], [dice.count(0, 2), 1], [0, 0]]]),
        lambda: graph.op("STRIDED_SLICE", [x, [0, -1, 0], [0] * 3, [1, -2, 1]], masks),
        lambda: graph.op(
            "CONCATENATION", [x, graph.op("NEG", [x])], options("Concatenation", axis=2)
        ),
    ]
    return dice.pick(ways)()


def buffer(dice, graph, x, shape):
    if len(graph.model.subgraphs) > 1:
        raise RedrawError("LiteRT runs one initialiser")
    return files.buffered(graph, x, np.float32(dice.normal(1, dice.count(1, 3), shape[2])))


BLOCKS = {dense: 3, window: 4, recurrent: 2, activation: 3, move: 2, buffer: 2}
#: Each head's numbers of scores, and the value at which a single output means class 1.
HEADS = {
    "logits": ([2, 3], None, lambda dice, graph, z: z),
    "softmax": ([2, 3], None, lambda dice, graph, z: graph.softmax(z, dice.pick([1.0, 0.5]))),
    "log-softmax": ([3], None, lambda dice, graph, z: graph.op("LOG_SOFTMAX", [z])),
    "probability": ([1], 0.5, lambda dice, graph, z: graph.op("LOGISTIC", [z])),
}


class TfliteModel(Model):
    """`sketch.graph` is the file, whose second input is the bias that is still to be chosen."""

    suffix = ".tflite"

    def proto(self, bias=None, outputs=None):
        graph = deepcopy(self.sketch.graph)
        names = [tensor.name for tensor in graph.raw.tensors]
        if bias is not None:
            held = graph.constant(np.float32(bias))
            graph.raw.tensors[graph.raw.inputs.pop()].buffer = graph.raw.tensors[held].buffer
        content = graph.finished(*map(names.index, outputs or self.outputs))
        return SimpleNamespace(SerializeToString=lambda: content)

    @staticmethod
    def runner(proto, optimised=False):
        """Each call has an interpreter of its own, which carries its states over the windows."""

        def run(x=None, windows=None, **bias):
            content = proto.SerializeToString()
            net = files.interpreter(content, "xnnpack" if optimised else "reference")
            results = []
            for step in windows or [x]:
                for port in net.get_input_details():
                    net.set_tensor(port["index"], np.float32(bias.get(port["name"], step)))
                net.invoke()
                ports = net.get_output_details()
                results.append({port["name"]: net.get_tensor(port["index"]) for port in ports})
            return results if windows else results[0]

        return run

    def answers(self, run, x, output=None, **bias):
        results = run(windows=list(map(self.arranged, self.windows(x))), **bias)
        rows = [result[output or self.output] for result in results]
        return np.reshape(rows, (self.steps or 1, -1)).astype(np.float64)


def random_tflite(dice):
    graph, shape = Graph(), (1, dice.count(2, 5), dice.count(1, 3))
    sketch = SimpleNamespace(graph=graph, parts=["tflite"], opset="none")
    model = TfliteModel(sketch, "btf", list(shape), np.float32(dice.normal(*shape)))
    x = graph.input(shape, name="x")
    for _ in range(dice.count(1, 3)):
        block = dice.weighted(BLOCKS)
        shape = _shape(graph, x := block(dice, graph, x, shape))
        if not 0 < np.prod(shape) <= MAX_VALUES:
            raise RedrawError("the shape does not suit further blocks")
        sketch.parts.append(block.__name__)
    name = dice.pick(HEADS)
    counts, model.threshold, head = HEADS[name]
    model.bias_shape = (classes := dice.pick(counts),)
    if shape[1] == model.declared[1] and dice.chance(SEQUENCES):
        model.steps = shape[1]
    else:
        x, shape = graph.op("RESHAPE", [x, [1, -1]]), (1, shape[1] * shape[2])
        if dice.chance(STREAMS):
            size, model.steps = len(model.sample), dice.count(2, 3)
            model.stream = {"window": size, "hop": size, "pad": 0}
            model.sample = np.float32(dice.normal(size * model.steps, model.declared[2]))
            sketch.parts.append("stream")
    z = dense(dice, graph, x, shape, classes)
    biased = graph.op("ADD", [z, graph.input(model.bias_shape, name="bias")], options("Add"))
    model.scores, model.output = (graph.raw.tensors[k].name for k in (z, head(dice, graph, biased)))
    model.outputs = [model.output]
    sketch.parts.append(name)
    return model
