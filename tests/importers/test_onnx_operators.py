"""What the standard's own cases leave out, against onnxruntime."""

import re
from pathlib import Path

import mpmath
import numpy as np
import pytest

import starreach as sr
from starreach.importers.onnx.operators import OPERATORS
from starreach.importers.onnx.operators.spectral import _fourier
from starreach.ir.nodes import COEFFICIENT_ERROR
from tests.importers.oracles import graph, model, node, recurrent_weights, run

RNG = np.random.default_rng(0)


def agree(proto, shape, **feeds):
    x = np.random.default_rng(2).normal(size=shape).astype(np.float32)
    found, expected = sr.load_model(proto).evaluate(x), run(proto, x, **feeds)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=2e-5)


OPTIONS = {
    "LSTM": [
        {"clip": 0.3},
        {"input_forget": 1},
        {
            "activations": ["HardSigmoid", "Relu", "Softsign"],
            "activation_alpha": [0.3],
            "activation_beta": [0.4],
        },
        {
            "activations": ["Sigmoid", "LeakyRelu", "ScaledTanh"],
            "activation_alpha": [0.3, 2.0],
            "activation_beta": [0.5],
        },
    ],
    "GRU": [{"linear_before_reset": 1}, {"clip": 0.3}, {"clip": 0.3, "linear_before_reset": 1}],
    "RNN": [{"clip": 0.3}, {"activations": ["Relu"]}],
}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("cell", "options"), [(cell, o) for cell, listed in OPTIONS.items() for o in [{}, *listed]]
)
def test_recurrent_options(cell, options, direction):
    n = 1 + (direction == "bidirectional")
    constants = recurrent_weights(cell, 3, 4, n) | {"lengths": np.array([5, 3], np.int32)}
    constants |= {"h": RNG.normal(size=(n, 2, 4)), "c": RNG.normal(size=(n, 2, 4))}
    constants |= {"P": RNG.normal(size=(n, 12))}
    options = {k: v * n if isinstance(v, list) else v for k, v in options.items()}
    full = "x W R B lengths h" + " c P" * (cell == "LSTM")
    for inputs in ("x W R", full):
        for outputs in ("y", "_ y", "_ _ y")[: 2 + (cell == "LSTM")]:
            layer = node(cell, inputs, outputs, hidden_size=4, direction=direction, **options)
            agree(model([layer], [5, 2, 3], constants), (5, 2, 3))


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_batch_first_layout_is_the_transposed_model(cell):
    weights, h = recurrent_weights(cell, 3, 4, 2), RNG.normal(size=(2, 3, 4))
    x = RNG.normal(size=(5, 3, 3)).astype(np.float32)
    plain, batch_first = (
        model(
            [node(cell, "x W R B _ h", hidden_size=4, direction="bidirectional", layout=layout)],
            [None, None, 3],
            weights | {"h": h.swapaxes(0, layout)},
        )
        for layout in (0, 1)
    )
    loaded, expected = sr.load_model(batch_first), run(plain, x).transpose(2, 0, 1, 3)
    for evaluate in (loaded.evaluate, loaded.replay):
        np.testing.assert_allclose(evaluate(x.swapaxes(0, 1)), expected, atol=1e-5)


def test_causal_strided_dilated_convolution_and_an_output_of_length_one():
    weights = {"a": RNG.normal(size=(4, 1, 15)), "b": RNG.normal(size=(2, 4, 1))}
    first = node("Conv", "x a", "h", group=2, strides=[2], dilations=[2], pads=[28, 0])
    agree(model([first, node("Conv", "h b")], [1, 2, None], weights), (1, 2, 9))
    chain = [node("Conv", "x a", "h", group=2), node("Conv", "h b")]
    agree(model(chain, [1, 2, None], weights), (1, 2, 15))


@pytest.mark.parametrize(
    ("equation", "shape"),
    [
        ("btf,fo->bto", (4, 2)),
        ("...f,of", (2, 4)),
        ("btf,tfo->ob", (3, 4, 5)),
        ("btf,t->bft", (3,)),
        ("btf,ko->bo", (2, 5)),
        ("btf,tf->b", (3, 1)),
    ],
)
def test_einsum_with_a_constant(equation, shape):
    einsum = node("Einsum", "x w", equation=equation)
    agree(model([einsum], [2, 3, 4], {"w": RNG.normal(size=shape)}), (2, 3, 4))


@pytest.mark.parametrize("operands", ["x w c", "w x c", "w w x"])
def test_gemm(operands):
    layer = node("Gemm", operands, alpha=0.5, beta=-2.0, transB=1)
    agree(model([layer], [3, 3], {"w": RNG.normal(size=(3, 3)), "c": [1.0, 2, 3]}), (3, 3))


def test_attention_pooling():
    nodes = [
        node("MatMul", "x w", "scores"),
        node("Softmax", "scores", "weights", axis=1),
        node("Transpose", "weights", "row", perm=[0, 2, 1]),
        node("MatMul", "row x"),
    ]
    proto = model(nodes, [1, None, 3], {"w": RNG.normal(size=(3, 1))})
    agree(proto, (1, 5, 3))
    assert sr.load_model(proto).graph((1, 5, 3)).head is None


@pytest.mark.parametrize("backward", [0, 1])
def test_scan(backward):
    steps = [node("Add", "s item", "sum"), node("Tanh", "sum", "next"), node("Neg", "next", "out")]
    body = graph(steps, {"s": [1, 3], "item": [1, 3]}, {"next": [1, 3], "out": [1, 3]})
    options = {"scan_input_axes": [1], "scan_output_axes": [1], "scan_input_directions": [backward]}
    scan = node("Scan", "zero x", "last y", body=body, num_scan_inputs=1, **options)
    agree(model([scan], [1, None, 3], {"zero": np.zeros((1, 3))}), (1, 4, 3))


def test_sequences():
    nodes = [
        node("SplitToSequence", "x", "steps", axis=1, keepdims=0),
        node("SequenceAt", "steps last", "step"),
        node("SequenceInsert", "steps step first", "longer"),
        node("ConcatFromSequence", "longer", axis=1, new_axis=1),
    ]
    agree(model(nodes, [1, None, 3], {"last": -1, "first": 0}), (1, 4, 3))


@pytest.mark.parametrize("opset", [7, 9, 11, 13])
def test_old_opsets(opset):
    if opset < 11:
        nodes = [node("Pad", "x", "p", pads=[0, 1, -1, 0, 0, 1], value=0.5)]
        nodes.append(node("Clip", "p", "c", min=-0.5))
    else:
        nodes = [node("Pad", "x pads half", "p"), node("Clip", "p _ half", "c")]
    constants = {"pads": [0, 1, -1, 0, 0, 1], "half": 0.5}
    agree(model([*nodes, node("Softmax", "c")], [1, 3, 4], constants, opset=opset), (1, 3, 4))


def test_an_opset_older_than_onnxruntime_runs():
    nodes = [node("Add", "x b", "s", broadcast=1), node("Relu", "s")]
    proto = model(nodes, [1, 2], {"b": [1.0, -1.0]}, opset=6, outputs={"y": [1, 2]})
    np.testing.assert_array_equal(sr.load_model(proto).evaluate([[1.0, 0.5]]), [[2.0, 0.0]])


def test_the_gelu_that_keras_writes_with_erfc():
    found = sr.load_model(model([node("Erfc", "x")], [1])).replay(np.array([0.5]))
    np.testing.assert_allclose(found, [float(mpmath.erfc(0.5))], rtol=1e-6)


def test_fourier_coefficients_have_a_small_relative_error():
    matrix = _fourier(60, 60, 1, 31, False).reshape(31, 2, 60)
    with mpmath.workdps(40):
        for k, n in np.ndindex(31, 60):
            angle = mpmath.mpf(2 * k * n) / 60
            for found, true in zip(
                matrix[k, :, n], (mpmath.cospi(angle), -mpmath.sinpi(angle)), strict=True
            ):
                assert abs(float(found) - true) <= COEFFICIENT_ERROR / 2 * abs(true)


def test_the_manual_lists_exactly_the_supported_operators():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    section = page.split("## Supported operators")[1].split("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(OPERATORS)
