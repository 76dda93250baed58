"""What the standard's own cases leave out, against onnxruntime."""

import re
from pathlib import Path

import mpmath
import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.special import ndtr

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
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(
        name.rpartition(".")[2] for name in OPERATORS
    )


#: Each operator's opset, the range of x, its options, and its formula in numpy.
ELEMENTWISE = [
    *((op, 18, (-0.9, 0.9), {}, getattr(np, op.lower())) for op in ("Tan", "Sinh", "Cosh")),
    *(
        (f"A{name}", 18, (-0.9, 0.9), {}, getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tanh")
    ),
    ("Atan", 18, (-9, 9), {}, np.arctan),
    ("Asinh", 18, (-9, 9), {}, np.arcsinh),
    ("Acosh", 18, (1.1, 9), {}, np.arccosh),
    ("Expm1", 29, (-2, 2), {}, np.expm1),
    ("Log1p", 29, (-0.5, 2), {}, np.log1p),
    ("Shrink", 18, (-2, 2), {"bias": 0.25}, lambda x: (x - np.sign(x) / 4) * (abs(x) > 0.5)),
    ("Shrink", 18, (-2, 2), {"bias": 0.5}, lambda x: x - np.clip(x, -0.5, 0.5)),
    ("Mod", 18, (-9, 9), {"fmod": 1}, lambda x: np.fmod(x, -1.75)),
    ("Mod", 28, (-9, 9), {}, lambda x: np.mod(x, -1.75)),
    ("SwiGLU", 28, (-3, 3), {"alpha": 2.0}, lambda x: -1.75 * x / (1 + np.exp(-2 * x))),
    ("GeGLU", 29, (-3, 3), {}, lambda x: -1.75 * x * ndtr(x)),
]


@pytest.mark.parametrize(("op", "opset", "ends", "options", "formula"), ELEMENTWISE)
def test_the_bounds_of_an_elementwise_operator_hold_its_values(op, opset, ends, options, formula):
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"the onnx package has no opset {opset}")
    layer = node(op, "x b" if op in ("Mod", "SwiGLU", "GeGLU") else "x", **options)
    loaded = sr.load_model(model([layer], [40], {"b": np.full(40, -1.75)}, opset=opset))
    edges = np.linspace(*ends, 41)
    lower, upper = sr.reach(loaded, sr.Star.from_bounds(edges[:-1], edges[1:]), "star").bounds()
    values = formula(np.linspace(edges[:-1], edges[1:], 50))
    assert (lower <= values).all()
    assert (values <= upper).all()
    assert np.median(upper - lower) <= 1.5 * np.median(np.ptp(values, axis=0))


@pytest.mark.parametrize(
    "op", ["Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"]
)
@np.errstate(all="ignore")
def test_onnxruntime_is_as_accurate_as_float32_proofs_assume(op):
    sizes = 10 ** np.random.default_rng(0).uniform(-8, 6, 5000)
    x = np.r_[sizes, -sizes, 1 + sizes, 1 - sizes, np.pi / 2 - sizes].astype(np.float32)
    entry = sr.Fn[op.upper()].entry
    x = x[np.isfinite(entry.array(x, 0, 0))].astype(np.float64)
    found, true = run(model([node(op, "x")], [None]), x.astype(np.float32)), entry.array(x, 0, 0)
    allowed = np.vectorize(entry.float32_error)(abs(x), 0, abs(true), 0) * 2.0**-24
    assert (abs(found - true) <= allowed).all()


@pytest.mark.parametrize("length", [None, 8, 9, 13])
def test_the_inverse_real_transform(length):
    layer = node("DFT", "x n" if length else "x", inverse=1, onesided=1)
    x = RNG.normal(size=(2, 5, 2))
    found = sr.load_model(model([layer], [2, 5, 2], {"n": length or 0})).evaluate(x)
    np.testing.assert_allclose(found[..., 0], np.fft.irfft(x @ [1, 1j], length), atol=1e-6)


def test_a_denoiser_with_an_inverse_real_transform_is_proved(evidence):
    files = (evidence / "cases" / "istft-denoiser" / name for name in ("model.onnx", "data.npz"))
    rows = sr.verify(*files, sr.Linf(1e-4), tolerance=0.01, timeout=60).rows
    assert {row.verdict for row in rows} == {"verified"}


@pytest.mark.parametrize("shape", [[2, 3, 16], [2, 2, 3, 8]])
@pytest.mark.parametrize("options", [{}, {"interleaved": 1}, {"rotary_embedding_dim": 4}])
@pytest.mark.parametrize("positions", [False, True])
def test_rotary_embeddings(shape, options, positions):
    angles = RNG.normal(
        size=(*((5,) if positions else (2, 3)), options.get("rotary_embedding_dim", 8) // 2)
    )
    constants = {"c": np.cos(angles), "s": np.sin(angles), "p": RNG.integers(0, 5, (2, 3))}
    layer = node("RotaryEmbedding", "x c s" + " p" * positions, num_heads=2, **options)
    agree(model([layer], shape, constants, opset=23), shape)


@pytest.mark.parametrize("name", ["model", "logits"])
def test_signs_may_come_before_a_trailing_softmax(evidence, name):
    folder = evidence / "cases" / "sign-then-softmax"
    assert sr.verify_vnnlib(folder / f"{name}.onnx", folder / "prop.vnnlib").answer == "sat"


@pytest.mark.parametrize("head", ["Softmax", "LogSoftmax", "Sigmoid"])
def test_constant_logits_are_proved_and_refuted(head):
    layers = [node("Sign", "x", "s"), node(head, "s", "p"), node("Flatten", "p")]
    data = sr.Dataset([[0.5, -0.5]], [0])
    rows = sr.verify(model(layers, [1, 2]), data, [sr.Linf(0.4), sr.Linf(0.6)]).rows
    assert [row.verdict for row in rows] == ["verified", "falsified"]


def test_files_that_cannot_be_read_get_the_true_reason(tmp_path):
    relu, options = model([node("Relu", "x")], [2]), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 4
    onnxruntime.InferenceSession(relu.SerializeToString(), options)
    relu.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.BFLOAT16
    newer = model([node("Relu", "x")], [2], opset=onnx.defs.onnx_opset_version() + 1)
    for source, words in (
        (tmp_path / "m.ort", "ORT format"),
        (relu, "bfloat16, whose rounding .* in float32"),
        (newer, "upgrade the onnx package"),
    ):
        with pytest.raises(sr.UnsupportedError, match=words):
            sr.load_model(source)
