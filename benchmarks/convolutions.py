"""Convolutional models: one pass on a keyword spotter, and the grip on deep, wide networks.

It exits with 1 if an output's bounds miss a value that onnxruntime gives, or if at the tiny radius
they are over twice as wide as the gradient's or take over 2 GB.
"""

import tempfile
import time
from pathlib import Path

import common
import numpy as np
import onnx
from common import check, print_header, print_row
from onnx import helper, numpy_helper

import starreach as sr
from starreach.ir.concrete import Evaluator
from starreach.ir.lowering import lower

TINY, SMALL = 1e-5, 1e-4


class Net:
    """An ONNX network with random weights. Each layer reads the last one's result."""

    def __init__(self, *shape):
        self.shape, self.channels, self.last = (1, *shape), shape[0], "x"
        self._rng, self._nodes, self._constants = np.random.default_rng(0), [], []

    def add(self, kind, *others, **attributes):
        inputs, self.last = [self.last, *others], f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [self.last], **attributes))
        return self

    def constant(self, values):
        name = f"w{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    def conv(self, channels, kernel, gain=2.0, group=1, **attributes):
        shape = channels, self.channels // group, *kernel
        weight = self._rng.normal(0, np.sqrt(gain / np.prod(shape[1:])), shape)
        constants = self.constant(weight), self.constant(self._rng.normal(0, 0.1, channels))
        self.channels = channels
        attributes.setdefault("pads", 2 * [k // 2 for k in kernel])
        return self.add("Conv", *constants, group=group, **attributes)

    def save(self, path):
        self.add("Flatten")
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        y = helper.make_tensor_value_info(self.last, onnx.TensorProto.FLOAT, (1, self.channels))
        graph = helper.make_graph(self._nodes, "network", [x], [y], self._constants)
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def embedding():
    """Speech embedding, 20 layers on 76 x 32"""
    # The shape is that of Lin, Kilgour, Roblek and Sharifi (ICASSP 2020).
    net, pair = Net(1, 76, 32), [(1, 3), (3, 1)]
    floor = net.constant(-0.4)
    for stage, channels in enumerate((24, 48, 72, 96, 96)):
        for kernel in 2 * pair if stage else [(3, 3), *pair]:
            net.conv(channels, kernel, pads=2 * [0, kernel[1] // 2])
            net.add("LeakyRelu", alpha=0.2).add("Max", floor)
        pool = 2 - stage % 2, 2
        net.add("MaxPool", kernel_shape=pool, strides=pool)
    return net.conv(96, (3, 1), pads=4 * [0])


def residual():
    """Residual with strides, 21 layers on 49 x 20"""
    net = Net(1, 49, 20)
    for stage, channels in enumerate((16, 24, 32)):
        net.conv(channels, (3, 3), strides=2 * [2 if stage else 1]).add("Relu")
        for _ in range(3):
            skip = net.last
            net.conv(channels, (3, 3)).add("Relu").conv(channels, (3, 3), 0.5)
            net.add("Add", skip).add("Relu")
    return net.add("GlobalAveragePool")


def separable():
    """Depthwise with ReLU6, 21 layers on 64 x 32"""
    net = Net(1, 64, 32)
    limits = net.constant(0), net.constant(6)
    net.conv(24, (3, 3)).add("Clip", *limits)
    for k, channels in enumerate((24, 48, 48, 48, 64, 64, 64, 96, 96, 96)):
        net.conv(net.channels, (3, 3), group=net.channels, strides=2 * [1 + (k % 3 == 1)])
        net.add("Clip", *limits).conv(channels, (1, 1)).add("Clip", *limits)
    return net.add("GlobalAveragePool")


def dilated():
    """1-D, dilated, with tanh, 24 layers on 400 x 4"""
    net = Net(4, 400)
    for k in range(24):
        gap = 2 ** (k % 4)
        net.conv(24, (3,), 1.5, dilations=[gap], pads=[2 * gap, 0]).add("Tanh")
        if k % 8 == 7:
            net.add("AveragePool", kernel_shape=[2], strides=[2])
    return net.add("GlobalAveragePool")


def _grip(build, radius):
    """Each output's width over the gradient's; whether samples are inside; seconds; megabytes."""
    net, rng = build(), np.random.default_rng(1)
    x = rng.normal(size=net.shape).astype(np.float32).astype(float)
    with tempfile.TemporaryDirectory() as folder:
        net.save(path := Path(folder) / "network.onnx")
        model, began = sr.load_model(path), time.process_time()
        star = sr.Star.from_bounds(x[0] - radius, x[0] + radius)
        low, high = (side.ravel() for side in sr.reach(model, star, timeout=30).bounds())
        cost = time.process_time() - began, common.peak_megabytes()
        evaluator = Evaluator(lower(model.graph(star.shape), logits=False), 1)
        evaluator.outputs(x.reshape(-1, 1))
        slopes = [evaluator.gradients(row[:, None]).ravel().copy() for row in np.eye(len(low))]
        corners = [x + 0.9 * radius * np.sign(row).reshape(x.shape) for row in slopes]
        y = np.array(common.onnxruntime_outputs(path, np.float32(corners)))
    # onnxruntime rounds to float32, and the bounds are over the reals.
    inside = ((low - 1e-5 <= y) & (y <= high + 1e-5)).all()
    widths = 2 * radius * np.abs(slopes).sum(axis=1)
    return (high - low)[widths > 0] / widths[widths > 0], inside, *cost


def _deep(*cases):
    print_header("Network", "L∞", "Width over the gradient's", "Worst output", "CPU s", "Peak MB")
    for build, radius in cases:
        ratios, inside, seconds, megabytes = common.in_new_process(_grip, build, radius)
        figures = f"{np.median(ratios):.3g}", f"{ratios.max():.3g}", f"{seconds:.0f}"
        print_row(build.__doc__, f"{radius:g}", *figures, round(megabytes))
        check(inside, f"{build.__name__}: an output is outside its bounds")
        check(radius > TINY or ratios.max() < 2, f"{build.__name__}: the bounds are too wide")
        check(megabytes < 2000, f"{build.__name__}: over 2 GB")


def deep(samples):
    """`reach` by `star` through the speech embedding."""
    _deep(*[(embedding, radius) for radius in (TINY, SMALL)][:samples])


def shapes(samples):
    """`reach` by `star` through deep networks of other shapes."""
    _deep(*[(build, TINY) for build in (residual, separable, dilated)][:samples])


def spotter(samples):
    """ARM's DS-CNN on its ten clips."""
    model = sr.load_model(common.public("kws/arm_ds_cnn.onnx"))
    data = sr.load_dataset(common.public("kws/arm_step320.npz")).subset(slice(samples))
    print_header("L∞", "Method", "Correct", "Verified", "By slopes", "Mean s")
    for eps, method in (0.01, "star"), (0.1, "star"), (0.02, "star"), (0.02, "auto"):
        report = sr.verify(model, data, sr.Linf(eps), method=method, jobs=1)
        rows = [row for row in report.rows if row.verdict != "misclassified"]
        stages = [row.stage for row in rows if row.verdict == "verified"]
        seconds = f"{np.mean([row.seconds for row in rows]):.2f}"
        print_row(eps, method, len(rows), len(stages), stages.count("slopes"), seconds)


if __name__ == "__main__":
    common.run_sections(__doc__, spotter, deep, shapes)
