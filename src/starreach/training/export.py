"""A trained network as ONNX: one node an operation, a free time axis, the same bytes each time."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from starreach.layers.mfcc_design import Design
from starreach.training.network import Classifier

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


def to_onnx(
    network: Classifier, front_end: Design | None, class_names: Sequence[str]
) -> onnx.ModelProto:
    """From [1, time, feature], or with a front end from a waveform [1, samples], to logits."""
    source = "waveform" if front_end else "x"
    shape = (1, "samples") if front_end else (1, "time", len(network.mean))
    chain = _Chain(source)
    if front_end:
        _add_front_end(chain, front_end)
    _add_network(chain, network)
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


def _add_network(chain: _Chain, network: Classifier) -> None:
    if network.mean.any() or (network.deviation != 1).any():
        chain.add("centre", "Sub", network.mean)
        chain.add("scale", "Div", network.deviation)
    if network.convolutions:
        chain.add("channels_first", "Transpose", perm=[0, 2, 1])
    for k, layer in enumerate(network.convolutions):
        weights = (p.detach() for p in layer.parameters())
        chain.add(f"conv{k}", "Conv", *weights, pads=[layer.kernel_size[0] - 1, 0])
        chain.add(f"relu{k}", "Relu")
    chain.add("time_first", "Transpose", perm=[2, 0, 1] if network.convolutions else [1, 0, 2])
    # PyTorch orders the gates input, forget, cell, output; ONNX input, output, forget, cell.
    units = network.lstm.hidden_size
    rows = np.arange(4 * units).reshape(4, units)[[0, 3, 1, 2]].ravel()
    w, r, *biases = (p.detach().numpy()[None, rows] for p in network.lstm.parameters())
    chain.add("lstm", "LSTM", w, r, np.hstack(biases), hidden_size=units)
    chain.add("state", "Squeeze", [0])
    chain.add("logits", "Gemm", *(p.detach() for p in network.head.parameters()), transB=1)
