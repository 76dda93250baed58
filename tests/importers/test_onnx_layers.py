"""A loaded model, cut into layers, is the same function and is bounded as tightly."""

import pickle
from collections.abc import Iterable, Sized
from pathlib import Path

import numpy as np
import onnx
import pytest

import starreach as sr

ZOO = sorted((Path(__file__).parents[2] / "evidence/zoo").glob("*.onnx"))


def bundled(name):
    return sr.load_model(sr.case_studies.model_path(name))


def parsed(signature, nodes, weights="", **choices):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g {signature} {weights} {{ {nodes} }}'
    return sr.load_model(onnx.parser.parse_model(text), **choices)


def titles(model):
    return [repr(layer) for layer in model.layers]


def width_ratio(model, x, radius, method):
    """Return the widths layer by layer over those of the whole model."""
    star = sr.Star.from_bounds(x - radius, x + radius)
    low, high = model.reach(star, method, timeout=100).bounds()
    for layer in model.layers:
        star = layer.reach(star, method, timeout=100)
    lower, upper = star.bounds()
    for y in map(
        model.evaluate, x + radius * np.random.default_rng(0).choice([-1, 1], (4, *x.shape))
    ):
        assert (lower <= y + 1e-12).all()
        assert (y - 1e-12 <= upper).all()
    return (upper - lower).sum() / (high - low).sum()


@pytest.mark.parametrize("path", ZOO, ids=lambda path: path.stem)
def test_the_zoo_layer_by_layer(path):
    model, data = sr.load_model(path), np.load(path.with_suffix(".npz"))
    assert len(model.layers) > 1
    chain = sr.Sequential(*model.layers)
    for suffix in ("", "_long") if "x_long" in data else ("",):
        x, y = data[f"x{suffix}"][0], data[f"y{suffix}"][0]
        np.testing.assert_allclose(chain(x), y.astype(float), atol=1e-4, strict=True)
        np.testing.assert_allclose(chain.evaluate(x), model.evaluate(x), atol=1e-12, strict=True)
        np.testing.assert_allclose(chain.replay(x), model.replay(x), atol=1e-4, strict=True)
        assert chain.graph_at(x).head == model.graph_at(x).head
    for method in ("star", "deeppoly"):
        assert width_ratio(model, data["x"][1].astype(float), 0.01, method) < 1.05, method


@pytest.mark.parametrize("method", ["star", "deeppoly"])
@pytest.mark.parametrize("name", ["vowels_cnn_lstm", "fsdd_plain"])
def test_bundled_models_layer_by_layer(name, method):
    shape, radius = ((1, 1500), 1e-4) if name == "fsdd_plain" else ((1, 7, 12), 0.005)
    x = np.random.default_rng(0).normal(0, 0.2, shape)
    assert width_ratio(bundled(name), x, radius, method) < 1.05


def test_layers_have_names_and_slices_compose():
    model, x = bundled("vowels_cnn_lstm"), np.random.default_rng(0).normal(size=(1, 9, 12))
    kinds = [title.split("(")[0] for title in titles(model)]
    assert kinds == ["ElementwiseAffine", "Conv1D", "Relu", "Conv1D", "Relu", "LSTM", "Dense"]
    assert "vowels_cnn_lstm.onnx" in repr(model)
    assert f"5: {model[5]!r}" in repr(model)
    np.testing.assert_allclose(model[3:](model[1:3](model[0](x))), model(x), atol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model[:3]))(x), model[:3](x))
    assert len({layer.digest() for layer in model.layers}) == 7
    with pytest.raises(sr.InputError, match="none of the model's 7 layers"):
        model[7:]
    with pytest.raises(sr.InputError, match=r"Dense.*takes an input of shape"):
        model[-1](x)


def test_a_model_is_no_sequence():
    model = bundled("vowels_lstm")
    assert not isinstance(model, Iterable | Sized)
    assert np.array([model, model[:1]], object).shape == (2,)
    with pytest.raises(TypeError, match="not iterable"):
        list(model)


@pytest.mark.parametrize(("axis", "count"), [(0, 3), (1, 2)])
def test_a_cut_needs_every_size_that_is_read_later(axis, count):
    """The batch survives the mean over time, but the length does not."""
    model = parsed(
        "(float[b, t, 2] x) => (float[b, 2] y)",
        f"""s = Shape(x) k = Constant<value = int64 {{{axis}}}>() n = Gather(s, k)
        f = Cast<to = 1>(n) r = Relu(x)
        m = ReduceMean<axes = [1], keepdims = 0>(r) y = Mul(m, f)""",
    )
    assert len(model.layers) == count
    for shape in ((1, 3, 2), (4, 7, 2)):
        x = np.random.default_rng(0).normal(size=shape)
        np.testing.assert_allclose(sr.Sequential(*model.layers)(x), model(x), atol=1e-6)


def test_a_skip_connection_is_one_layer():
    model = parsed(
        "(float[1, 2] x) => (float[1, 2] y)",
        "a = Tanh(x) b = MatMul(a, w) c = Relu(b) d = Add(a, c) e = MatMul(d, w) y = Add(e, v)",
        "<float[2, 2] w = {1, 2, 3, -4}, float[2] v = {1, 2}>",
    )
    assert titles(model) == ["Tanh()", "Residual(MatMul, Relu, Add)", "Dense(2 → 2)"]


def test_a_layer_norm_that_is_written_out_is_one_layer(evidence):
    model = sr.load_model(evidence / "zoo/keras_har_cnn.onnx")
    kinds = [title.split("(")[0] for title in titles(model)]
    assert kinds[-5:] == ["LeakyRelu", "Normalisation", "ReduceMax", "Dense", "Softmax"]


def test_a_fixed_batch_a_further_input_and_a_class():
    model = parsed(
        "(float[4, 2] x, float[2] gain) => (int64[4] y)",
        "a = Relu(x) b = Mul(a, gain) c = MatMul(b, w) y = ArgMax<axis = 1, keepdims = 0>(c)",
        "<float[2, 3] w = {1, 2, 3, -4, 5, 6}>",
        inputs={"gain": [2.0, 3.0]},
    )
    chain = sr.Sequential(*model.layers)
    assert len(model.layers) == 3
    assert chain.picks_class
    np.testing.assert_array_equal(chain([[1.0, 1.0]]), [[-10.0, 19.0, 24.0]], strict=True)


def test_a_graph_that_only_moves_data_is_one_layer():
    model = parsed("(float[1, 2] x) => (float[2, 1] y)", "y = Transpose(x)")
    assert titles(model) == ["Transpose()"]
    assert model[0]([[1.0, 2.0]]).shape == (2, 1)


def test_layers_with_states_are_not_streamed(evidence):
    model = sr.load_model(evidence / "zoo/kws_lstm_streaming_state_io.onnx")
    with pytest.raises(sr.UnsupportedError, match="stream the whole model"):
        sr.Sequential(*model.layers).initial_states(model.check())


def test_a_pytorch_module_has_layers():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    module = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))
    x = torch.randn(1, 2, 5)
    model = sr.load_model(module, x)
    assert titles(model) == ["Conv1D(2 → 4, size=3)", "Relu()", "Dense(12 → 2)"]
    np.testing.assert_allclose(model[:2](x), module[:2](x).detach(), atol=1e-6)


def test_a_tflite_file_has_layers_unless_it_is_quantised(tmp_path):
    pytest.importorskip("ai_edge_litert")
    from tests.importers.tflite_files import perceptron

    normal = np.random.default_rng(0).normal
    weights = [normal(size=(4, 3)), normal(size=(2, 4))], [normal(size=4), normal(size=2)]
    perceptron(tmp_path / "float.tflite", (1, 3), *weights)
    perceptron(tmp_path / "int8.tflite", (1, 3), *weights, step=0.1)
    model, x = sr.load_model(tmp_path / "float.tflite"), normal(size=(1, 3))
    assert titles(model) == ["Dense(3 → 4)", "Relu()", "Dense(4 → 2)"]
    np.testing.assert_allclose(model[:](x), model(x), atol=1e-5)
    quantised = sr.load_model(tmp_path / "int8.tflite")
    assert quantised.layers == (quantised,)
    assert repr(quantised) == "TfliteModel('int8.tflite', input=[1, 3])"


def test_the_chain_of_layers_gets_the_model_s_verdicts():
    model, data = bundled("vowels_lstm"), sr.case_studies.vowels()
    for each in (model, model[:]):
        report = sr.verify(each, data, [sr.MFAI(0.005), sr.MFAI(5)], samples=[0], timeout=60)
        assert [row.verdict for row in report.rows] == ["verified", "falsified"]
