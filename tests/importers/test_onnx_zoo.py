import csv
import pickle

import numpy as np
import pytest

import starreach as sr
from starreach.model.layout import resolve_layout
from tests.importers.oracles import attacked_outputs, corner_outputs, spellings


@pytest.fixture(scope="module")
def zoo(evidence):
    folder = evidence / "zoo"
    rows = csv.DictReader((folder / "index.csv").read_text().splitlines())
    found = [
        (row, sr.load_model(folder / f"{row['name']}.onnx"), np.load(folder / f"{row['name']}.npz"))
        for row in rows
    ]
    assert len(found) >= 33
    return found


def bounds(model, x, radius, method):
    return model.reach(sr.Star.from_bounds(x - radius, x + radius), method).bounds()


def test_outputs_match_at_both_lengths(zoo):
    for row, model, data in zoo:
        copy = pickle.loads(pickle.dumps(model))
        assert copy.digest() == model.digest()
        for suffix in ("", "_long"):
            for x, y in zip(data.get(f"x{suffix}", []), data.get(f"y{suffix}", []), strict=True):
                for found in (model.evaluate(x), copy.evaluate(x), model.replay(x, logits=False)):
                    np.testing.assert_allclose(found, y, atol=1e-4, err_msg=row["name"])
                    assert found.shape == y.shape


def test_replay_gives_the_logits_before_the_trailing_activation(zoo):
    heads = {
        None: lambda z: z,
        "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
        "softmax": lambda z: np.exp(z) / np.exp(z).sum(),
        "log-softmax": lambda z: z - np.log(np.exp(z).sum()),
    }
    for row, model, data in zoo:
        x, y = data["x"][0], data["y"][0]
        head = model.graph_at(x).head
        assert (head is None) == (row["trailing_activation"] == "none"), row["name"]
        np.testing.assert_allclose(heads[head](model.replay(x)), y, atol=1e-5, err_msg=row["name"])


def test_layouts_are_inferred_from_the_data(zoo):
    for row, model, data in zoo:
        x = data["x"][0]
        axes = [int(row[name]) for name in ("time_axis", "feature_axis") if row[name]] or [1]
        sample = np.moveaxis(x, axes, range(len(axes))).reshape([x.shape[k] for k in axes])
        layout = resolve_layout(model, [sample.shape])
        np.testing.assert_array_equal(layout.to_model(sample), x, strict=True)
        assert model.layouts() == [layout.axes], row["name"]


@pytest.mark.parametrize("radius", [1e-3, 0.05])
def test_bounds_enclose_sampled_and_attacked_outputs(zoo, radius):
    for row, model, data in zoo:
        x = data["x"][1].astype(float)
        corners, attacked = (f(model, x, radius) for f in (corner_outputs, attacked_outputs))
        for method in ("interval", "star", "deeppoly"):
            low, high = bounds(model, x, radius, method)
            for outputs in (corners, attacked):
                assert ((low <= outputs) & (outputs <= high)).all(), (row["name"], method)
            if radius == 1e-3 and method != "interval":
                widest = (high - low).max()
                assert widest <= 1.5 * np.ptp(attacked, axis=0).max(), (row["name"], method)
                assert widest <= 20 * np.ptp(corners, axis=0).max(), (row["name"], method)


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("method", ["star", "deeppoly"])
def test_unrolled_and_loop_cells_are_as_tight_as_the_operator(cell, method):
    x = np.random.default_rng(0).normal(size=(5, 1, 3))
    native, *others = (
        bounds(sr.load_model(proto), x, 0.1, method) for proto in spellings(cell, 5, 3, 4)
    )
    for other in others:
        np.testing.assert_allclose(other, native, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("kws_lstm_int8", "DynamicQuantizeLSTM node .*activations are quantised"),
        ("text_embedding_lstm", "Gather node .*int64.*after the embedding"),
    ],
)
def test_unsupported_models_are_refused_a_graph(evidence, name, words):
    with pytest.raises(sr.UnsupportedError, match=words):
        sr.load_model(evidence / "zoo" / "unsupported" / f"{name}.onnx").check()


def test_reference_networks_load(evidence):
    paths = evidence.glob("reference/*.onnx")
    assert [sr.load_model(path).layouts() for path in paths] == 4 * [["btf"]]


def test_public_networks_load(public):
    folders = map(public, ["starv", "prover", "eran_sigmoid/onnx"])
    paths = [path for folder in folders for path in folder.glob("*.onnx")]
    paths += public("acasxu/onnx").glob("*_1_1_*.onnx")
    layouts = {path.stem: sr.load_model(path).layouts() for path in paths}
    assert layouts["MNIST_GRU15net"] == ["tbf"]
    assert layouts["fsdd"] == ["tf"]
    assert layouts["gsc_waveform"] == ["bt"]


def test_keras_masking_is_decided_for_each_box(evidence):
    path = evidence / "zoo" / "keras_rul_masking_lstm"
    model = sr.load_model(path.with_suffix(".onnx"))
    padded = np.load(path.with_suffix(".npz"))["x"][3].astype(float)
    real_steps = 1e-3 * (padded != 0)
    low, high = bounds(model, padded, real_steps, "star")
    assert low <= model.evaluate(padded) <= high
    assert not low <= model.evaluate(padded + 1e-9) <= high  # the padding now counts as steps
    low, high = bounds(model, padded, 1e-3, "star")
    assert all(low <= model.evaluate(x) <= high for x in (padded, padded + 1e-9))
