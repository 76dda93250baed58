"""Convolutional audio models: one pass on a keyword spotter, and the grip on a deep network."""

from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

#: Each stage's channels and kernels, and then its pooling window. It has the shape of the speech
#: embedding of Lin, Kilgour, Roblek and Sharifi (ICASSP 2020).
PAIR = (1, 3), (3, 1)
STAGES = (
    (24, ((3, 3), *PAIR), (2, 2)),
    (48, 2 * PAIR, (1, 2)),
    (72, 2 * PAIR, (2, 2)),
    (96, 2 * PAIR, (1, 2)),
    (96, 2 * PAIR, (2, 2)),
    (96, ((3, 1),), None),
)
SHAPE = 1, 1, 76, 32


@cache
def embedding(seed=0):
    """Twenty convolutions with random weights, from 76 x 32 mel energies to 96 numbers."""
    rng, nodes, inputs = np.random.default_rng(seed), [], 1
    constants = [numpy_helper.from_array(np.float32(-0.4), "floor")]

    def add(kind, *extra, **attributes):
        last = nodes[-1].output[0] if nodes else "x"
        nodes.append(helper.make_node(kind, [last, *extra], [f"t{len(nodes)}"], **attributes))

    def random(scale, *shape):
        values = rng.normal(0, scale, shape).astype(np.float32)
        constants.append(numpy_helper.from_array(values, f"w{len(constants)}"))
        return constants[-1].name

    for channels, kernels, pool in STAGES:
        for kernel in kernels:
            weight = random(np.sqrt(2 / (3 * inputs)), channels, inputs, *kernel)
            add("Conv", weight, random(0.1, channels), pads=2 * [0, kernel[1] // 2])
            inputs = channels
            if pool:
                add("LeakyRelu", alpha=0.2)
                add("Max", "floor")
        if pool:
            add("MaxPool", kernel_shape=pool, strides=pool)
    add("Flatten")
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SHAPE)
    y = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, (1, 96))
    graph = helper.make_graph(nodes, "embedding", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
