"""A wrong proof, a wrong graph or a wrong property does not become `verified`."""

import math
from dataclasses import replace

import numpy as np

import starreach as sr
from starreach.engines import decide
from starreach.engines.query import Outcome
from starreach.ir.tensor import Tensor
from starreach.properties import decisions
from starreach.studies.cross_check import CROSS_CHECK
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
    assert "differs from onnxruntime's" in far.note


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
