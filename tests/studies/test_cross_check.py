"""A wrong proof, a wrong graph or a wrong property does not become `verified`."""

import math
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import starreach as sr
from starreach.engines import decide
from starreach.engines.query import Outcome
from starreach.ir.tensor import Tensor
from starreach.properties import decisions
from starreach.studies.cross_check import CLEARANCE, CROSS_CHECK, TOO_NARROW
from tests.studies.models import first_wins, pairs, save_onnx


def claim(monkeypatch, weakest=None):
    """Replace the engines by one that proves everything."""
    point = None if weakest is None else np.array([weakest], float)
    monkeypatch.setattr(decide, "decide", lambda *_: Outcome(1.0, "test", weakest=point))


def test_the_corner_that_the_bound_points_to_is_tried(monkeypatch):
    model, data = sr.Dense([np.ones(20), np.zeros(20)]), sr.Dataset([np.full(20, 0.99)], [0])
    claim(monkeypatch, np.full(20, -0.01))
    report = sr.verify(model, data, sr.Linf(1))
    (row,) = report.rows
    assert (row.verdict, row.stage, row.margin_lower) == ("falsified", CROSS_CHECK, -math.inf)
    assert "own output breaks the goal" in row.note
    assert model(report.counterexample(row)).argmax() == 1


def test_a_radius_rests_on_no_refuted_proof(monkeypatch):
    claim(monkeypatch, [-1e9, 1e9])
    (row,) = sr.radius(first_wins(), pairs(1), sr.Linf, method="star").rows
    assert row.proved <= 1 < row.refuted


def test_a_property_for_the_wrong_class_is_caught(monkeypatch):
    real = decisions.TopK.prop

    def lenient(*arguments):
        return replace(prop := real(*arguments), bias=prop.bias + 100)

    monkeypatch.setattr(decisions.TopK, "prop", lenient)
    model, data = sr.Dense([[1.0], [0.0]]), sr.Dataset([[0.5]], [0])
    assert sr.verify(model, data, sr.Linf(1), method="star").rows[0].verdict == "falsified"


def test_a_graph_that_differs_only_inside_the_set_is_caught(tmp_path, monkeypatch):
    model = save_onnx(tmp_path / "m.onnx", [("Relu", "x", "y", {})], (1, 2))
    assert sr.verify(model, pairs(5), sr.Linf(0.5)).rows[0].verdict == "verified"
    # The import check's probe lies within ±1, where this wrong ReLU is right.
    real = Tensor.apply
    monkeypatch.setattr(Tensor, "apply", lambda x, *f: real(x, *f) - real(x - 5.0, *f) * 0.1)
    near, far = sr.verify(model, pairs(1, 5), sr.Linf(0.5)).rows
    assert near.verdict == "verified"
    assert (far.verdict, far.margin_lower) == ("unknown", -math.inf)
    assert "differs from its runtime's" in far.note


def test_nan_is_no_confirmation(tmp_path, monkeypatch):
    model = save_onnx(tmp_path / "m.onnx", [("Sqrt", "x", "y", {})], (1, 2))
    claim(monkeypatch, [9.0, -1.0])
    (row,) = sr.verify(model, sr.Dataset([[9.0, 0.0]], [0]), sr.Linf(1)).rows
    assert row.verdict == "unknown"
    assert "NaN" in row.note


def test_sigmoids_that_saturate_to_a_tie_are_not_verified(tmp_path):
    model = save_onnx(tmp_path / "m.onnx", [("Sigmoid", "x", "y", {})], (1, 2))
    data = sr.Dataset([[12.0, 40.0], [25.0, 40.0], [9.0, -30.0]], [1, 1, 0])
    rows = sr.verify(model, data, sr.Linf(8), timeout=0.2).rows
    assert [row.verdict for row in rows] == ["falsified", "misclassified", "verified"]
    assert sr.verify(model, data, sr.Linf(8), method="star").rows[0].verdict == "unknown"


def cancelling(tmp_path):
    """The logits (x + 1000 − 1000, 0), whose first has the rounding error of 1000."""
    nodes = [("Add", "x big", "a", {}), ("Abs", "a", "b", {}), ("Sub", "b big", "c", {})]
    nodes.append(("MatMul", "c w", "y", {}))
    return save_onnx(tmp_path / "m.onnx", nodes, (1, 1), big=1000, w=[[1, 0]])


@pytest.mark.parametrize("method", ["auto", "star", "deeppoly", "exact-star"])
def test_a_margin_within_the_rounding_error_is_no_proof(tmp_path, method):
    # In float32, 1000 + x has steps of 6e-5.
    model, data = cancelling(tmp_path), sr.Dataset([[0.3]], [0])
    wide, narrow = (
        sr.verify(model, data, sr.Linf(0.3 - margin), method=method, timeout=1).rows[0]
        for margin in (0.01, 1e-4)
    )
    assert (wide.verdict, wide.margin_lower) == ("verified", pytest.approx(0.01, rel=1e-5))
    assert (narrow.verdict, narrow.margin_lower, narrow.note) == ("unknown", 0, TOO_NARROW)


def test_poor_conditioning_excuses_no_gap(tmp_path):
    # The file gives multiples of 1e-3, which is far more than a well-conditioned model may err.
    nodes = [("Mul", "x big", "m", {}), ("Add", "m x", "a", {}), ("Abs", "a", "b", {})]
    nodes += [("Sub", "b m", "c", {}), ("MatMul", "c w", "y", {})]
    model = save_onnx(tmp_path / "m.onnx", nodes, (1, 1), big=2**15, w=[[1, 0]])
    data = sr.Dataset([[0.3]], [0])
    (row,) = sr.verify(model, data, sr.Linf(0.295), method="star").rows
    assert (row.verdict, row.note) == ("unknown", TOO_NARROW)


def test_a_search_is_asked_for_the_clearance_and_asked_again_for_more(tmp_path, monkeypatch):
    """The engine here stops as soon as it is above what it was asked for, as a search does."""
    model, asked = sr.load_model(cancelling(tmp_path)), []
    weakest = np.array([[1 + 2.0**-15]])  # The sample and the corners round exactly; this does not.

    def search(query, _):
        asked.append(-query.prop.bias[0])
        return Outcome(1e-12, "test", weakest=weakest)

    monkeypatch.setattr(decide, "decide", search)
    (row,) = sr.verify(model, sr.Dataset([[1.0]], [0]), sr.Linf(0.5)).rows
    assert row.verdict == "verified"
    assert 0 < asked[0] < CLEARANCE * 2.0**-15 < asked[1] <= row.margin_lower


#: Keeps onnxruntime from rounding the activations of a layer with quantised weights.
AS_FLOATS = "session.disable_quant_qdq", "1"


def tanh_classifier(path, quantised=False):
    rng = np.random.default_rng(0)
    nodes = [("MatMul", "x w", "g", {}), ("Tanh", "g", "h", {}), ("MatMul", "h v", "z", {})]
    nodes.append(("Softmax", "z", "y", {}))
    weights = {"w": rng.normal(size=(12, 16)) / 3, "v": rng.normal(size=(16, 9))}
    save_onnx(path, nodes, (1, 12), **weights)
    if quantised:
        proto = onnx.load(path)
        del proto.graph.initializer[:]
        for name, w in weights.items():
            step = np.float32(np.abs(w).max() / 127)
            arrays = {f"{name}q": np.round(w / step).astype(np.int8), f"{name}s": np.array(step)}
            proto.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in arrays.items())
            proto.graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", arrays, [name]))
        onnx.save(proto, path)
    options = onnxruntime.SessionOptions()
    if quantised:
        options.add_session_config_entry(*AS_FLOATS)
    session = onnxruntime.InferenceSession(path, options)
    x = rng.normal(size=(6, 12)).astype(np.float32)

    def deployed(point):
        return session.run(None, {"x": np.asarray(point, np.float32)[None]})[0].argmax()

    return sr.Dataset(x, list(map(deployed, x))), deployed


def flips(row, data, deployed, depth):
    """How often the deployed model changes its answer just inside either end of a proved bias."""
    sizes = row.proved * (1 - depth * np.linspace(0, 1, 200))
    points = data.sequences[row.sample] + np.outer(np.r_[sizes, -sizes], np.eye(12)[0])
    return sum(deployed(point) != row.label for point in points)


OF_FEATURES = {"classes": "0..8", "layout": "bf"}


def test_a_fine_radius_stops_short_of_the_rounding_error(tmp_path):
    data, deployed = tanh_classifier(path := tmp_path / "m.onnx")
    bias = sr.Bias(0.5, features=[0])
    radii = sr.radius(path, data, bias, precision=1e-8, timeout=0.5, **OF_FEATURES)
    rows = [row for row in radii.rows if row.refuted < math.inf]
    assert len(rows) >= 3
    for row in rows:
        assert 1 + 1e-6 < row.refuted / row.proved < 1.01
        assert (row.verdict, flips(row, data, deployed, 1e-6)) == ("unknown", 0)


def test_quantised_weights_are_proved_only_for_a_session_in_which_that_holds(tmp_path):
    data, deployed = tanh_classifier(path := tmp_path / "m.onnx", quantised=True)
    bias = sr.Bias(0.5, features=[0])
    with pytest.raises(sr.InputError, match=r"rounds the activations too.*session_config="):
        sr.radius(path, data, bias, **OF_FEATURES)
    model = sr.load_model(path, session_config=dict([AS_FLOATS]))
    rows = sr.radius(model, data, bias, **OF_FEATURES).rows
    assert [(row.proved > 0, flips(row, data, deployed, 0.1)) for row in rows] == [(True, 0)] * 6
