"""Queries that runs of the deployed model decide: enumeration, finite sets and `method="test"`."""

import numpy as np
import pytest
import soundfile
from onnx import TensorProto, helper, numpy_helper

import starreach as sr
from starreach.importers.onnx.model import OnnxModel
from starreach.studies import enumeration


def onnx_model(nodes, shape, **stored):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return sr.load_model(helper.make_model(graph, opset_imports=opsets, ir_version=8))


def dense(weight, bias, shape=(1, 1, 2), *, kind="static", step=1.0, sigmoid=False):
    """One layer on the flattened input, after a static or a dynamic quantiser, or none."""
    node = helper.make_node
    first = {
        "static": [node("QuantizeLinear", ["x", "step", "zero"], ["q"])],
        "dynamic": [node("DynamicQuantizeLinear", ["x"], ["q", "step", "zero"])],
    }.get(kind, [])
    first += [node("DequantizeLinear", ["q", "step", "zero"], ["v"])] if first else []
    nodes = [*first, node("Flatten", ["v" if first else "x"], ["f"])]
    nodes.append(node("Gemm", ["f", "w", "b"], ["z"], transB=1))
    nodes.append(node("Sigmoid" if sigmoid else "Identity", ["z"], ["y"]))
    stored = {"step": np.float32(step), "zero": np.int8(0)} if kind == "static" else {}
    return onnx_model(nodes, shape, w=np.float32(weight), b=np.float32(bias), **stored)


def row_of(model, x, perturbation, command=sr.verify, label=0, **options):
    data = sr.Dataset([np.array(x, float)], None if label is None else [label])
    (row,) = command(model, data, perturbation, progress=False, **options).rows
    return row


def first_wins(**options):
    return dense(np.eye(2), [0, 0], **options)


def first(eps):
    return sr.Bias(eps, features=[0])


def test_a_tie_fails_although_the_first_class_would_win_it():
    proof, tie = (row_of(first_wins(), [[3, 1]], first(eps)) for eps in (1.4, 1.6))
    assert (proof.verdict, proof.stage, proof.margin_lower) == ("verified", "enumeration", 1)
    assert (tie.verdict, tie.becomes) == ("falsified", "1")
    assert "optimised, reference" in tie.note
    assert row_of(first_wins(), [[1.2, 1]], first(0.1)).verdict == "misclassified"


@pytest.mark.parametrize(
    ("goal", "holds", "fails"),
    [
        ({"top_k": 2}, 2.4, 2.6),
        ({"never": 2}, 9, None),
        ({"never": 1}, 1.4, 1.6),
        ({"tolerance": 2}, 2.4, 2.6),
        ({"score": 0, "threshold": 2}, 0.4, 0.6),
    ],
)
def test_every_goal_is_served(goal, holds, fails):
    model = dense([[1, 0], [0, 1], [0, 0]], [0, 0, 0])
    options = goal | {"label": None if goal.keys() & {"never", "tolerance"} else 0}
    assert row_of(model, [[3, 1]], first(holds), **options).verdict == "verified"
    if fails:
        assert row_of(model, [[3, 1]], first(fails), **options).verdict == "falsified"


def test_a_quantised_sigmoid_has_the_default_threshold_and_other_scores_are_asked_about():
    model = dense([[1, 0]], [0], sigmoid=True)
    verdicts = [row_of(model, [[2, 0]], first(eps), label=1).verdict for eps in (1.4, 1.6)]
    assert verdicts == ["verified", "falsified"]
    with pytest.raises(sr.InputError, match="threshold=0"):
        row_of(dense([[1, 0]], [0]), [[2, 0]], first(1), label=1)
    with pytest.raises(sr.InputError, match="may be classes, or one score at each"):
        row_of(dense(np.eye(2, 6), [0, 0], (1, 3, 2), sigmoid=True), np.ones((3, 2)), first(1))


def test_a_failure_within_the_slack_alone_is_unknown():
    model = sr.Sequential(sr.Dense(np.eye(2)), first_wins())
    row = row_of(model, [[3, 1]], first(1.49), slack=0.02)
    assert (row.verdict, row.note) == ("unknown", enumeration.NO_POINT)
    assert row.draws > 0
    assert row_of(model, [[3, 1]], first(1.49)).verdict == "verified"


def test_the_slack_covers_the_cases_of_a_finite_set_too():
    model = sr.Sequential(sr.Dense(np.eye(2)), dense(np.eye(2, 6, 4), [0, 0], (1, 3, 2)))
    x = [[3, 1], [1.51, 1], [3, 1]]
    assert row_of(model, x, sr.Drop(1)).verdict == "verified"
    assert row_of(model, x, sr.Drop(1), slack=0.02).note == enumeration.NO_POINT


def test_past_the_count_it_says_what_it_has_covered(monkeypatch):
    monkeypatch.setattr(enumeration, "MAX_VECTORS", 2000)
    row = row_of(dense([[1, 1], [0, 0]], [500, 0]), [[0, 0]], sr.Bias(50))
    assert row.verdict == "unknown"
    assert "more than 2,000" in row.note
    assert 0.05 < row.proved_share < 2000 / 100**2


def test_small_noise_is_enumerated_and_large_noise_is_only_tested():
    model, x = dense([[1] * 80, [0] * 80], [1, 0], (1, 40, 2)), np.zeros((40, 2))
    x[0] = -0.45, 0.45
    assert row_of(model, x, sr.Linf(0.04), layout="btf").verdict == "verified"
    assert row_of(model, x, sr.Linf(0.06), layout="btf").verdict == "falsified"
    row = row_of(model, x + 5, sr.Linf(0.6), layout="btf")
    assert (row.verdict, row.note) == ("unknown", enumeration.NOISY)


def test_the_radius_ends_at_the_threshold_in_workers_too():
    data = sr.Dataset([np.array([[3.0, 1]]), np.array([[5.0, 1]])], [0, 0])
    rows = sr.radius(first_wins(), data, first(0.1), jobs=2, progress=False).rows
    for row, edge in zip(rows, (1.5, 3.5), strict=True):
        assert row.verdict == "tight"
        assert row.proved < edge <= row.refuted


def test_the_probability_is_the_measure_of_the_failing_codes():
    row = row_of(first_wins(), [[3, 1]], first(2), sr.probability)
    assert row.low <= 0.125 <= row.high < row.low + 1e-3
    assert row_of(first_wins(), [[3, 1]], first(1), sr.probability).high == 0
    both = row_of(first_wins(), [[9, 1]], sr.Bias(20), sr.probability)
    assert 0.32 < both.low <= 0.33016 <= both.high < 0.34


def test_each_window_of_a_stream_gets_its_verdict():
    stream, x = sr.Stream(first_wins(), 1), [[5, 1], [3, 1], [0, 4], [3.3, 1]]
    row = row_of(stream, x, first(1.6), label=None, every_step=True, classes=["a", "b"])
    assert (row.verdict, row.steps) == ("falsified", "vfvv")


def test_a_stream_starts_each_vector_from_its_first_state(tmp_path):
    from tests.importers.tflite_files import Graph, buffered

    graph, codes = Graph(), {"dtype": "int8", "quantisation": (1.0, 0)}
    joined = buffered(
        graph, graph.input((1, 1, 2), **codes), np.zeros((1, 1, 2), "i1"), "b", (1.0, 0)
    )
    weight = graph.constant(np.array([[-1, 0, 2, 0], [0, 0, 0, 1]], "i1"), (1.0, 0))
    stream = sr.Stream(
        sr.load_model(graph.save(tmp_path / "m.tflite", graph.dense(joined, weight, **codes))), 1
    )
    # The scores are 2·3 − 0, 2·6 − 3 and 2·20 − 6. A state that was kept would make the first −14.
    x, options = (
        [[3, 1], [6, 1], [20, 1]],
        {"label": None, "every_step": True, "classes": ["a", "b"]},
    )
    assert row_of(stream, x, first(2.4), **options).steps == "vvv"
    assert row_of(stream, x, first(3.4), **options).steps == "fvv"


def test_a_proof_must_survive_rounding_to_the_resolution_of_the_file(tmp_path):
    (tmp_path / "a").mkdir()
    soundfile.write(tmp_path / "a" / "clip.wav", np.int16([3, 0]), 8000)
    # Both the set's 2.2 and the file's 3 have the code 1, but the 2 that 2.2 rounds to has 0.
    model = dense([[1, 0], [0, 0]], [0, 0], (1, 2), step=4.2 / 2**15)
    options = {"classes": ["a", "b"], "sample_rate": 8000, "layout": "bt", "progress": False}
    (row,) = sr.verify(model, tmp_path, sr.Gain(2.7), **options).rows
    assert (row.verdict, row.note) == ("unknown", enumeration.ROUNDED_TO_PCM)
    exact = sr.Dataset([np.array([3, 0]) / 2**15])
    assert sr.verify(model, exact, sr.Gain(2.7), **options).rows[0].verdict == "verified"


@pytest.mark.parametrize("kind", ["float", "static", "dynamic"])
def test_every_case_of_a_finite_set_is_run(kind):
    model = dense(np.eye(2, 40, 38) * [[1], [0]], [0, 0.5], (1, 20, 2), kind=kind, step=0.25)
    x, options = np.ones((20, 2)), {"method": "test" if kind == "dynamic" else "auto"}
    x[7, 0] = 0
    proof, failure = (row_of(model, x, sr.Shift(eps), **options) for eps in (11, 12))
    assert (proof.verdict, proof.stage) == ("verified", "runs")
    assert 0.49 < proof.margin_lower <= 0.5
    assert (failure.verdict, failure.parameters) == ("falsified", "shift 12 (later)")


def test_a_run_does_not_decide_a_case_for_every_float32_execution():
    model = dense([[1, 1, 1, 0], [0] * 4], [0, 0.5], (1, 2, 2), kind="float")
    row = row_of(model, [[1, 1], [1, 1]], sr.Shift(1), layout="btf", arithmetic="float32")
    assert (row.verdict, row.stage) == ("verified", "star")


def test_the_method_test_refutes_and_never_proves_a_range():
    model = first_wins(kind="dynamic")
    row = row_of(model, [[3, 1]], first(1), method="test")
    assert (row.verdict, row.proved_share) == ("unknown", 0)
    assert row.draws > 1000
    assert row_of(model, [[3, 1]], first(2.5), method="test").verdict == "falsified"
    radius = row_of(model, [[3, 1]], first(1), sr.radius, method="test")
    assert radius.proved == -np.inf
    assert 1.9 < radius.refuted < 2.1


@pytest.mark.parametrize(
    ("kind", "options"),
    [("dynamic", {}), ("static", {"method": "star"}), ("static", {"arithmetic": "float32"})],
)
def test_a_refusal_for_want_of_a_bound_names_the_method(kind, options):
    with pytest.raises(sr.UnsupportedError, match='method="test"'):
        row_of(first_wins(kind=kind), [[3, 1]], first(1), **options)


@pytest.mark.parametrize("mixes", [False, True])
def test_points_are_batched_only_if_each_gets_its_own_result(monkeypatch, mixes):
    nodes = [helper.make_node("ReduceMax", ["x"], ["top"], axes=[0, 1] if mixes else [1])]
    model = onnx_model([*nodes, helper.make_node("Sub", ["x", "top"], ["y"])], ["batch", 3])
    points, sizes, run = np.random.default_rng(0).normal(size=(300, 1, 3)), [], OnnxModel.run
    monkeypatch.setattr(OnnxModel, "run", lambda self, x: sizes.append(len(x)) or run(self, x))
    exact = points - points.max(axis=2, keepdims=True)
    np.testing.assert_allclose(model.run_batch(points).output, exact, atol=1e-6)
    assert sizes[-1] == (1 if mixes else 32)
