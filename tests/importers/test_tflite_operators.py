"""Each translated operator gives, in our graph, what LiteRT's reference kernels give."""

import numpy as np
import pytest

import starreach as sr
from starreach.importers.tflite.writer import TRANSLATIONS
from tests.importers.tflite_files import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    VALID,
    Graph,
    lstm,
    options,
    run,
)

RNG = np.random.default_rng(0)
SHAPE = (1, 6, 5, 4)


def normal(*shape):
    return RNG.normal(size=shape)


def one(kind, *rest, settings=None):
    return lambda g, x: g.op(kind, [x, *rest], settings)


def positive(kind, *rest):
    return lambda g, x: g.op(kind, [g.op("EXP", [x]), *rest])


def window(name, padding, **more):
    return options(name, padding=padding, strideH=2, strideW=1, **more)


def chosen(kind, select="SELECT_V2"):
    def build(g, x):
        mask = g.op(kind, [np.arange(120).reshape(SHAPE) % 3, np.array(1)], dtype="bool")
        return g.op(select, [mask, x, g.op("TANH", [x])])

    return build


def logic(g, x):
    a, b = RNG.random((2, *SHAPE)) < 0.5
    either = g.op("LOGICAL_OR", [a, g.op("LOGICAL_NOT", [b], dtype="bool")], dtype="bool")
    mask = g.op("LOGICAL_AND", [either, np.roll(b, 1)], dtype="bool")
    return g.op("MUL", [x, g.op("CAST", [mask])], options("Mul"))


def sliced(begin, end, strides, **masks):
    return one("STRIDED_SLICE", begin, end, strides, settings=options("StridedSlice", **masks))


def filled(g, x):
    shape = g.op("SHAPE", [x], options("Shape", outType=2), dtype="int32")
    parts = [x, g.op("FILL", [shape, np.array(0.5)]), g.op("ZEROS_LIKE", [x])]
    return g.op("ADD_N", parts)


def dilated(g, x):
    spread = g.op("SPACE_TO_BATCH_ND", [x, [2, 3], [[2, 0], [3, 1]]])
    settings = options("Conv2D", padding=VALID, strideH=1, strideW=1)
    y = g.op("CONV_2D", [spread, normal(3, 2, 2, 4), normal(3)], settings)
    return g.op("BATCH_TO_SPACE_ND", [y, [2, 3], [[0, 1], [1, 0]]])


def transposed(padding, *size):
    settings = options("TransposeConv", padding=padding, strideH=2, strideW=3)
    return lambda g, x: g.op(
        "TRANSPOSE_CONV", [[1, *size, 3], normal(3, 3, 2, 4), x, normal(3)], settings
    )


def recurrent(**settings):
    shape = [30, 1, 4] if settings.get("time_major") else [1, 30, 4]
    return lambda g, x: lstm(g, g.op("RESHAPE", [x, shape]), 4, 5, RNG, **settings)


def loop(g, x):
    """A recurrent cell in a WHILE, as the converter writes a Keras GRU."""
    steps, condition, body = g.op("RESHAPE", [x, [30, 1, 4]]), Graph(g), Graph(g)
    ports = [((), "int32"), ((1, 3), "float32"), ((30, 1, 4), "float32"), ((3, 3), "float32")]
    t, *_ = (condition.input(*port) for port in ports)
    condition.raw.outputs = [condition.op("LESS", [t, np.array(30)], dtype="bool")]
    t, h, xs, recurrence = (body.input(*port) for port in ports)
    now = body.op("GATHER", [xs, t], options("Gather"), shape=(1, 4))
    parts = [body.dense(now, normal(3, 4), shape=(1, 3)), body.dense(h, recurrence, shape=(1, 3))]
    h = body.op("TANH", [body.op("ADD", parts, options("Add"), shape=(1, 3))], shape=(1, 3))
    t = body.op("ADD", [t, np.array(1)], options("Add"), dtype="int32")
    body.raw.outputs = [t, h, xs, recurrence]
    settings = options("While", condSubgraphIndex=condition.index, bodySubgraphIndex=body.index)
    inputs = [np.array(0), np.zeros((1, 3)), steps, normal(3, 3) / 2]
    return g.op("WHILE", inputs, settings, outputs=[g.tensor(*port) for port in ports])[1]


def stored(dtype, quantisation=None):
    def build(g, x):
        weight = g.constant((9 * normal(3, 4)).astype(dtype), quantisation)
        return g.dense(x, g.op("DEQUANTIZE", [weight], shape=(3, 4)))

    return build


UNARY = """ABS NEG EXP SIN COS TANH ELU RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 FLOOR CEIL ROUND SIGN
    LOGISTIC HARD_SWISH LOG_SOFTMAX SQUARE"""
COMPARISONS = "LESS LESS_EQUAL GREATER GREATER_EQUAL EQUAL NOT_EQUAL"
CASES = {
    "elementwise": [
        *map(one, UNARY.split()),
        *map(positive, ["LOG", "SQRT", "RSQRT"]),
        positive("POW", np.array(1.5)),
        *(one(kind, normal(4)) for kind in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU")),
        *(
            one(name.upper(), normal(5, 1), settings=options(name, fusedActivationFunction=fused))
            for name, fused in (("Add", RELU), ("Sub", RELU6), ("Mul", RELU_N1_TO_1), ("Div", 0))
        ),
        one("LEAKY_RELU", settings=options("LeakyRelu", alpha=0.3)),
        *(one("GELU", settings=options("Gelu", approximate=flag)) for flag in (False, True)),
        one("SOFTMAX", settings=options("Softmax", beta=0.7)),
        one("L2_NORMALIZATION", settings=options("L2Norm")),
    ],
    "masks": [*map(chosen, COMPARISONS.split()), chosen("LESS", "SELECT"), logic, filled],
    "reductions": [
        *(
            one(kind, axes, settings=options("Reducer", keepDims=keep))
            for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
            for axes, keep in (([1, 2], False), (np.array(-1), True))
        ),
        one("REDUCE_PROD", [3], settings=options("Reducer")),
        one("CUMSUM", np.array(1), settings=options("Cumsum", exclusive=True, reverse=True)),
    ],
    "dense": [
        lambda g, x: g.dense(x, normal(3, 20), normal(3), RELU),
        one(
            "FULLY_CONNECTED",
            normal(3, 4),
            -1,
            settings=options("FullyConnected", keepNumDims=True),
        ),
        one("BATCH_MATMUL", normal(2, 5), settings=options("BatchMatMul", adjX=True, adjY=True)),
        lambda g, x: g.op("BATCH_MATMUL", [x, x], options("BatchMatMul", adjY=True)),
        stored("float16"),
        stored("int8", (0.1, 2)),
        stored("int8", ([0.1, 0.2, 0.3], 0)),
    ],
    "windows": [
        *(
            case
            for padding in (SAME, VALID)
            for pool in [window("Pool2D", padding, filterHeight=3, filterWidth=2)]
            for case in (
                one("CONV_2D", normal(3, 3, 2, 4), normal(3), settings=window("Conv2D", padding)),
                one(
                    "CONV_2D",
                    normal(6, 1, 2, 2),
                    normal(6),
                    settings=window("Conv2D", padding, dilationWFactor=3),
                ),
                one(
                    "DEPTHWISE_CONV_2D",
                    *(normal(1, 2, 3, 8), normal(8)),
                    settings=window(
                        "DepthwiseConv2D", padding, depthMultiplier=2, dilationHFactor=2
                    ),
                ),
                one("MAX_POOL_2D", settings=pool),
                one("AVERAGE_POOL_2D", settings=pool),
            )
        ),
        one("MAX_POOL_2D", settings=window("Pool2D", SAME, filterHeight=1, filterWidth=2)),
        transposed(SAME, 12, 15),
        transposed(VALID, 13, 15),
        dilated,
    ],
    "shapes": [
        one("RESHAPE", settings=options("Reshape", newShape=[-1, 8])),
        one("SQUEEZE", settings=options("Squeeze", squeezeDims=[0])),
        one("EXPAND_DIMS", np.array(-2)),
        one("TILE", [1, 2, 1, 3]),
        one("BROADCAST_TO", [2, 6, 5, 4]),
        one("TRANSPOSE", [2, 0, 3, 1]),
        one("CONCATENATION", normal(1, 6, 2, 4), settings=options("Concatenation", axis=-2)),
        one("PACK", normal(*SHAPE), settings=options("Pack", valuesCount=2, axis=2)),
        lambda g, x: g.op("UNPACK", [x], options("Unpack", num=5, axis=2), outputs=5)[3],
        lambda g, x: g.op("SPLIT", [np.array(1), x], options("Split", numSplits=3), outputs=3)[1],
        lambda g, x: g.op(
            "SPLIT_V", [x, [1, -1], np.array(2)], options("SplitV", numSplits=2), outputs=2
        )[1],
        one("GATHER", [[4, 0], [1, 1]], settings=options("Gather", axis=2)),
        one("SLICE", [0, 2, 1, 0], [1, -1, 3, 2]),
        one("REVERSE_V2", [1]),
        one("PAD", [[0, 0], [2, 0], [0, 1], [0, 0]]),
        one("PADV2", [[0, 0], [2, 0], [0, 1], [0, 0]], np.array(1.5)),
        one("MIRROR_PAD", [[0, 0], [2, 1], [0, 1], [0, 0]], settings=options("MirrorPad")),
        one("RESIZE_NEAREST_NEIGHBOR", [12, 15], settings=options("ResizeNearestNeighbor")),
        sliced([0, -1, 1, 3], [1, 0, 5, 0], [1, 1, 2, -1], shrinkAxisMask=2),
        sliced([0, 9, 9, 1], [1, 9, 9, 3], [1, -2, 1, 1], beginMask=6, endMask=6),
        sliced([0, 0, 2], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2, shrinkAxisMask=4),
    ],
    "lstm": [
        recurrent(),
        recurrent(cell_clip=0.4),
        recurrent(cell_clip=0.0, time_major=True),
        *(recurrent(extras=[name]) for name in ("coupled", "peepholes", "projection")),
        recurrent(extras=["norm", "peepholes"]),
    ],
    "loop": [loop],
}


def built(group):
    graph = Graph()
    x = graph.input(SHAPE)
    flat = [graph.op("RESHAPE", [case(graph, x), [-1]]) for case in CASES[group]]
    return graph, graph.op("CONCATENATION", flat, options("Concatenation"))


@pytest.mark.parametrize("group", CASES)
def test_the_graph_is_the_function_that_litert_computes(group, tmp_path):
    graph, y = built(group)
    model = sr.load_model(path := graph.save(tmp_path / "m.tflite", y))
    assert model.no_bound == ""
    for x in np.float32(1.5 * np.random.default_rng(1).normal(size=(3, *SHAPE))):
        np.testing.assert_allclose(model.evaluate(x), run(path, [x], "reference")[0], 2e-4, 2e-4)


def test_every_operator_has_a_case():
    from tests.importers.tflite_files import schema

    used = {code.builtinCode for group in CASES for code in built(group)[0].model.operatorCodes}
    assert [k for k in TRANSLATIONS if getattr(schema.BuiltinOperator, k) not in used] == []
