"""Small models whose robust radii are known exactly."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import starreach as sr


def pairs(*radii):
    """Samples of class 0 that `first_wins` keeps right up to these L∞ radii."""
    return sr.Dataset([[2 * radius, 0.0] for radius in radii], [0] * len(radii))


def first_wins():
    return sr.Dense(np.eye(2))


class Faulty(sr.Dense):
    """`first_wins`, but a query whose box reaches exactly `trigger` goes wrong.

    With `once`, a path, only the first such query does.
    """

    def __init__(self, fault, trigger, once=None):
        super().__init__(np.eye(2))
        self.fault, self.trigger, self.once = fault, trigger, once

    def digest(self):
        return first_wins().digest()

    def graph(self, shape, box=None):
        if box.upper.max() != self.trigger or (self.once and Path(self.once).exists()):
            return super().graph(shape, box)
        if self.once:
            Path(self.once).touch()
        if self.fault == "grow":
            self._ballast = np.ones(2**29 // 8)
            time.sleep(1.1)  # joblib looks once a second.
            return super().graph(shape, box)
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise self.fault


def save_onnx(path, nodes, shape, **weights):
    """A float32 model from x to y. A node is (operator, inputs, output, attributes)."""
    graph = helper.make_graph(
        [helper.make_node(op, ins.split(), [out], **rest) for op, ins, out, rest in nodes],
        "test",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(w, np.float32), name) for name, w in weights.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return str(path)


def mean_classifier(path, weight=((1, 0), (0, 1)), head="Identity", shape=(1, "time", 2)):
    """Logits that are a linear map of each feature's mean over time."""
    nodes = [
        ("ReduceMean", "x", "mean", {"axes": [list(shape).index("time")], "keepdims": 0}),
        ("MatMul", "mean w", "logits", {}),
        (head, "logits", "y", {}),
    ]
    return save_onnx(path, nodes, shape, w=weight)
