"""A recipe's network as ONNX: one node an operation, a free time axis, the same bytes each time."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from starreach.base.arrays import Floats
from starreach.layers.mfcc_design import Design
from starreach.training.recipes import Recipe

OPSET, IR_VERSION = 17, 8


class _Chain:
    """Nodes of which each takes the one before as its first operand."""

    def __init__(self, source: str) -> None:
        self.value = source
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def add(self, name: str, operator: str, *operands: Any, **attributes: Any) -> None:
        inputs = [self.value]
        for k, operand in enumerate(operands):
            if isinstance(operand, str):
                inputs.append(operand)
                continue
            array = np.asarray(operand)
            kind = np.int64 if array.dtype.kind == "i" else np.float32
            inputs.append(f"{name}.{k}")
            self.weights.append(numpy_helper.from_array(array.astype(kind), inputs[-1]))
        outputs = ["", name] if operator == "LSTM" else [name]  # its second is the last state
        self.nodes.append(helper.make_node(operator, inputs, outputs, name, **attributes))
        self.value = name


def untrained(
    recipe: Recipe,
    mean: Floats,
    deviation: Floats,
    class_names: Sequence[str],
    front_end: Design | None = None,
) -> onnx.ModelProto:
    """From [1, time, feature], or with a front end from a waveform [1, samples], to logits."""
    source = "waveform" if front_end else "x"
    shape = (1, "samples") if front_end else (1, "time", len(mean))
    chain = _Chain(source)
    if front_end:
        _add_front_end(chain, front_end)
    _add_network(chain, recipe, mean, deviation, len(class_names))
    graph = helper.make_graph(
        chain.nodes,
        "classifier",
        [helper.make_tensor_value_info(source, TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(chain.value, TensorProto.FLOAT, [1, len(class_names)])],
        chain.weights,
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="starreach",
    )
    rate = {"sample_rate": str(front_end.sample_rate)} if front_end else {}
    helper.set_model_props(model, {"class_names": json.dumps(list(class_names))} | rate)
    return model


def _add_front_end(chain: _Chain, design: Design) -> None:
    chain.add("channel", "Unsqueeze", [1])
    chain.add("spectrum", "Conv", design.spectrum()[:, None], strides=[design.frame_step])
    chain.add("power", "Mul", "spectrum")
    chain.add("frames", "Transpose", perm=[0, 2, 1])
    chain.add("mel", "MatMul", design.bands().T)
    chain.add("floor", "Add", design.floor)
    chain.add("log", "Log")


def _add_network(
    chain: _Chain, recipe: Recipe, mean: Floats, deviation: Floats, classes: int
) -> None:
    """Standardisation, causal convolutions with ReLUs, an LSTM, a dense layer on its last state."""
    rng, width, units = np.random.default_rng(recipe.seed), len(mean), recipe.units

    def drawn(fan: int, *shapes: tuple[int, ...]) -> list[Floats]:
        """As PyTorch starts these layers."""
        return [rng.uniform(-1, 1, shape) / np.sqrt(fan) for shape in shapes]

    if recipe.standardise:
        chain.add("centre", "Sub", mean)
        chain.add("scale", "Div", deviation)
    if recipe.convolutions:
        chain.add("channels_first", "Transpose", perm=[0, 2, 1])
    for k, (filters, taps) in enumerate(recipe.convolutions):
        weights = drawn(width * taps, (filters, width, taps), (filters,))
        chain.add(f"conv{k}", "Conv", *weights, pads=[taps - 1, 0])
        chain.add(f"relu{k}", "Relu")
        width = filters
    chain.add("time_first", "Transpose", perm=[2, 0, 1] if recipe.convolutions else [1, 0, 2])
    weights = drawn(units, (1, 4 * units, width), (1, 4 * units, units), (1, 8 * units))
    chain.add("lstm", "LSTM", *weights, hidden_size=units)
    chain.add("state", "Squeeze", [0])
    chain.add("logits", "Gemm", *drawn(units, (classes, units), (classes,)), transB=1)
