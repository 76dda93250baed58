"""A proof about sigmoids must hold after a runtime has rounded them."""

import mpmath
import numpy as np
import onnx
import pytest

import starreach as sr
from starreach.properties.decisions import separating_lines
from tests.importers.oracles import model, node, run


def inside(gap, random, count):
    """Pairs of logits (a, b) on the edge of the polygon."""
    limit, lines = separating_lines(gap)
    b = np.r_[random.uniform(-limit - 5, limit, count), limit]
    return np.max([slope * b - bias for slope, bias in lines] + [0 * b - limit], axis=0), b


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_polygon_keeps_two_sigmoids_apart(dtype):
    gap = 4 * float(np.finfo(dtype).eps)
    with mpmath.workdps(60):
        edge = zip(*inside(gap, np.random.default_rng(0), 500), strict=True)
        gaps = [float(mpmath.sigmoid(a) - mpmath.sigmoid(b)) for a, b in edge]
    assert gap * (1 - 1e-6) < min(gaps) < gap * (1 + 1e-6)


def test_onnxruntime_orders_every_pair_in_the_polygon():
    a, b = inside(4 * float(np.finfo(np.float32).eps), np.random.default_rng(0), 200_000)
    logits = np.array([a, b], np.float32)
    scores = run(model([node("Sigmoid", "x")], [2, "n"]), logits)
    assert (scores[0] > scores[1]).all()


def two_sigmoids(path, level, lead):
    """The logits are `level` and `level + lead + 2·|x₀ − 0.5|`."""
    nodes = [node("Sub", "x at", "d"), node("Abs", "d", "a"), node("Gemm", "a w b", "z")]
    constants = {"at": [0.5, 0], "w": [[0, 2.0], [0, 0]], "b": [level, level + lead]}
    onnx.save(proto := model([*nodes, node("Sigmoid", "z")], [1, 2], constants), path)
    return run(proto, np.array([[0.5, 0]], np.float32)).argmax()


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize("goal", [{}, {"never": 0}, {"threshold": 0.5}])
def test_saturated_sigmoids_that_tie_are_not_proved(tmp_path, arithmetic, goal):
    given = tmp_path / "m.onnx", sr.Dataset([[0.0, 0]], [1]), sr.Bias(1, features=[0])
    options = goal | {"layout": "bf", "arithmetic": arithmetic, "timeout": 1}
    assert two_sigmoids(given[0], 14.0, 0.01) == 0
    assert sr.verify(*given, **options).rows[0].verdict in ("falsified", "unknown")
    assert two_sigmoids(given[0], 2.0, 0.01) == 1
    assert sr.verify(*given, **options).rows[0].verdict == "verified"


def test_a_threshold_near_1_must_be_cleared_by_the_rounding_of_the_sigmoid(tmp_path):
    onnx.save(model([node("Sigmoid", "x")], [1, 1]), path := tmp_path / "m.onnx")
    given = path, sr.Dataset([[15.0]], [1])
    # logit(0.999999) is 13.82, and the runtime's sigmoid may be 2.4e-7 too low up to 14.09.
    (row,) = sr.verify(*given, sr.Linf(0.5), threshold=0.999999, method="interval").rows
    assert (row.verdict, round(row.margin_lower, 2)) == ("verified", 0.41)


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize(("lead", "verdict"), [(150.0, "falsified"), (60.0, "verified")])
def test_the_top_two_of_a_softmax_do_not_survive_underflow(tmp_path, arithmetic, lead, verdict):
    """The logits are lead − 200·|x₀ − 0.5|, −5 and 0, so the last is never under second."""
    nodes = [node("Sub", "x at", "d"), node("Abs", "d", "a"), node("Gemm", "a w b", "z")]
    constants = {"at": [0.5, 0], "w": [[-200.0, 0, 0], [0, 0, 0]], "b": [lead, -5, 0]}
    proto = model([*nodes, node("Softmax", "z")], [1, 2], constants)
    onnx.save(proto, path := tmp_path / "m.onnx")
    _, second, third = run(proto, np.array([[0.5, 0]], np.float32))[0]
    assert (third > second) == (verdict == "verified")
    given = path, sr.Dataset([[0.0, 0]], [2]), sr.Bias(1, features=[0])
    assert sr.verify(*given, top_k=2, layout="bf", arithmetic=arithmetic).rows[0].verdict == verdict


@pytest.mark.parametrize(("lead", "share"), [(150.0, 0.0), (20.0, 0.25)])
def test_a_class_that_a_tie_keeps_in_the_top_two_is_not_proved_to_fail(tmp_path, lead, share):
    """The logits are 0, −1 + 2·x₀ and `lead`. If two underflow, the first one wins."""
    constants = {"w": [[0, 2.0, 0], [0, 0, 0]], "b": [0, -1, lead]}
    proto = model([node("Gemm", "x w b", "z"), node("Softmax", "z")], [1, 2], constants)
    onnx.save(proto, path := tmp_path / "m.onnx")
    first, second, _ = run(proto, np.array([[1.0, 0]], np.float32))[0]
    assert (second > first) == bool(share)
    given = path, sr.Dataset([[0.0, 0]], [0]), sr.Directions(1, [[1.0, 0]])
    (row,) = sr.probability(*given, top_k=2, layout="bf", timeout=2 if lead > 100 else 60).rows
    assert row.note == ""
    assert row.low <= share <= 1.01 * row.low


def test_one_step_of_a_softmax_over_all_steps_may_underflow():
    """The logits are (150 − 300·|x₀ − 0.5|, 0) at the first step, and (−5, 0) at the second."""
    nodes = [node("Sub", "x at", "d"), node("Abs", "d", "a"), node("MatMul", "a w", "m")]
    nodes += [node("Add", "m b", "z"), node("Flatten", "z", "f"), node("Softmax", "f", "p")]
    constants = {"at": [[0.5], [0]], "w": [[-300.0, 0]], "b": [[150.0, 0], [-5, 0]]}
    constants["shape"] = np.array([1, 2, 2])
    proto = model([*nodes, node("Reshape", "p shape")], [1, 2, 1], constants)
    assert run(proto, np.array([[[0.5], [0]]], np.float32))[0, 1].argmax() == 0
    given = proto, sr.Dataset([[[0.0], [0]]], [1]), sr.Directions(1, [[[1.0], [0]]])
    assert sr.verify(*given, output_step=1, layout="btf", timeout=2).rows[0].verdict == "falsified"
