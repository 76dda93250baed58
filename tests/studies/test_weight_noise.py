"""Noise on the weights, judged by running files and layers whose weights were changed by hand."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import starreach as sr
from starreach.claims.weights import MovingWeights, WeightsAsInputs
from starreach.cli import main
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.ir.lowering import lower
from starreach.ir.uncertain_weights import with_uncertain_weights
from starreach.model.wrappers import Arranged
from starreach.sets.box import Box

CASE = Path(__file__).parents[2] / "evidence/cases/weight-noise"
X = np.random.default_rng(5).normal(size=(1, 4, 3)).astype(np.float32)
#: An operator, the shape of each of its weights, and its attributes. The input is [1, 4, 3].
OPERATORS = {
    "MatMul": ("MatMul", [(3, 5)], {}),
    "Conv": ("Conv", [(2, 4, 2), (2,)], {"pads": [1, 0]}),
    "grouped Conv": ("Conv", [(4, 1, 2), (4,)], {"group": 4}),
    "ConvTranspose": ("ConvTranspose", [(4, 2, 2), (2,)], {"strides": [2]}),
    "BatchNorm": ("BatchNormalization", [(4,)] * 4, {}),
    "LayerNorm": ("LayerNormalization", [(3,)] * 2, {}),
    "InstanceNorm": ("InstanceNormalization", [(4,)] * 2, {}),
    "LSTM": ("LSTM", [(1, 12, 3), (1, 12, 3), (1, 24)], {"hidden_size": 3}),
    "GRU": ("GRU", [(1, 6, 3), (1, 6, 2), (1, 12)], {"hidden_size": 2, "direction": "reverse"}),
    "RNN": ("RNN", [(1, 2, 3), (1, 2, 2), (1, 4)], {"hidden_size": 2}),
}


def file_of(name):
    op, shapes, attributes = OPERATORS[name]
    rng, names = np.random.default_rng(0), [f"w{k}" for k in range(len(shapes))]
    arrays = [rng.uniform(-0.7, 0.7, shape).astype(np.float32) for shape in shapes]
    arrays[0].flat[0], arrays[3:] = 0, map(np.abs, arrays[3:])
    order = [1, 0, 2] if "hidden_size" in attributes else [0, 1, 2]
    nodes = [
        helper.make_node("Transpose", ["x"], ["t"], perm=order),
        helper.make_node("Constant", [], ["w0"], value=numpy_helper.from_array(arrays[0])),
        helper.make_node(op, ["t", *names], ["h"], **attributes),
        helper.make_node("Flatten", ["h"], ["y"], axis=0),
    ]
    ports = [helper.make_tensor_value_info(n, 1, s) for n, s in (("x", X.shape), ("y", [1, None]))]
    stored = list(map(numpy_helper.from_array, arrays[1:], names[1:]))
    graph = helper.make_graph(nodes, name, ports[:1], ports[1:], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def layers():
    def w(*shape, rng=np.random.default_rng(0)):  # noqa: B008
        return rng.uniform(-0.6, 0.6, shape)

    return sr.Sequential(
        sr.Conv1D(w(3, 3, 2), w(3)),
        sr.BatchNorm(w(3), np.ones(3), w(3), w(3)),
        sr.ClassToken(w(3)),
        sr.Positions(w(4, 3)),
        sr.LayerNorm(w(3), w(3)),
        sr.LSTM(w(12, 3), w(12, 3), w(12), sequences=True),
        sr.GRU(w(6, 3), w(6, 2), w(6), w(6)),
        sr.Dense(w(2, 2), w(2)),
    )


def tensors_in(proto):
    constant = proto.graph.node[1].attribute[0].t
    pairs = [("w0", constant), *((t.name, t) for t in proto.graph.initializer)]
    return {name: numpy_helper.to_array(tensor) for name, tensor in pairs}


@pytest.mark.parametrize("name", [*OPERATORS, "layers"])
def test_both_graphs_hold_the_model_at_other_weights(name):
    model, noise = (
        layers() if name == "layers" else sr.load_model(file_of(name)),
        [sr.WeightNoise(0.01)],
    )
    weights, rng = MovingWeights(model, noise), np.random.default_rng(0)
    count = {"layers": 17, "BatchNorm": 2}.get(name) or len(OPERATORS[name][1])
    assert len(weights.names) == count
    joints = [WeightsAsInputs(model, weights, X.shape, flag) for flag in (False, True)]
    graphs, radius = [joint.graph(joint.input_shape) for joint in joints], weights.radius(noise)
    enclosure = with_uncertain_weights(graphs[1], X.shape, weights.centre, radius)
    program = lower(enclosure, logits=False)
    low, high, _ = (end[program.outputs] for end in star_ranges(program, Box(X, X)))
    assert (high - low).max() < 0.3
    assert np.allclose(enclosure.evaluate(X), model(X), atol=1e-5)
    for _ in range(8):
        moved = weights.centre + 0.999 * radius * rng.choice([-1, 1], len(radius))
        y = weights.model_with(weights.tensors(moved))(X)
        assert ((low - 1e-6 <= y) & (y <= high + 1e-6)).all()
        assert not np.allclose(y, model(X), atol=1e-5)
        for graph in graphs:
            assert np.allclose(graph.evaluate(np.append(X, moved)), y, atol=1e-5)


@pytest.mark.parametrize("width", [2, 40])
def test_a_dense_layers_radius_is_the_one_that_a_formula_gives(width):
    weight, x = np.array([[1.0] * width, [0.0] * width]), np.ones(width)
    (row,) = sr.radius(sr.Dense(weight), sr.Dataset([x], [0]), sr.WeightNoise, timeout=60).rows
    assert 0.49 < row.proved < 0.5 <= row.refuted < 0.51
    assert not row.note


@pytest.mark.parametrize("chain", [sr.Linf(0.5).then, lambda noise: noise.then(sr.Scale(0.5))])
def test_a_chain_moves_the_input_and_the_weights_together(chain):
    ask = sr.Dense([[1.0], [0.0]], [0.0, 0.3]), sr.Dataset([[1.0]], [0])
    noise = [sr.WeightNoise(eps, "0.weight") for eps in (0.19, 0.21)]
    verdicts = [sr.verify(*ask, chain(each)).rows[0].verdict for each in noise]
    assert verdicts == ["verified", "falsified"]


def test_the_points_of_a_finite_set_are_not_proved_by_running_them():
    model = sr.Sequential(sr.GlobalAveragePool(), sr.Dense([[1.0], [0.5]]))
    chains = [sr.Shift(1).then(sr.WeightNoise(eps)) for eps in (0.2, 0.3)]
    report = sr.verify(model, sr.Dataset([np.ones((3, 1))], [0]), chains)
    assert [row.verdict for row in report.rows] == ["verified", "falsified"]
    assert np.diff(report.weights(report.rows[1])["0.weight"].ravel()) >= 0


def test_one_set_of_weights_serves_every_step():
    total = sr.Sequential(sr.Dense([[1.0]]), sr.GlobalAveragePool())
    data = sr.Dataset([[[1.0], [-1.0]]])
    assert sr.verify(total, data, sr.WeightNoise(0.5), tolerance=0.01).rows[0].verdict == "verified"


def test_a_counterexample_is_a_file_that_fails_in_onnxruntime(tmp_path):
    onnx.save(proto := file_of("LSTM"), path := tmp_path / "lstm.onnx")
    np.save(tmp_path / "x.npy", X)
    words = [
        "verify",
        str(path),
        str(tmp_path / "x.npy"),
        "--perturb",
        "weights",
        "--layout",
        "btf",
    ]
    words += ["--eps", "0.0001", "0.1", "--tolerance", "0.02", "--tensors", "w0", "w1"]
    main([*words, "--out", str(tmp_path / "out"), "--timeout", "60"])
    report = sr.load_report(tmp_path / "out")
    assert [row.verdict for row in report.rows] == ["verified", "falsified"]
    assert "in w0, w1 only" in (tmp_path / "out/manifest.json").read_text()
    content = report.model_file(report.rows[1])
    before, after = tensors_in(proto), tensors_in(onnx.load_model_from_string(content))
    assert np.array_equal(before["w2"], after["w2"])
    for name in ("w0", "w1"):
        assert np.abs(after[name] - before[name]).max() <= 0.1 * np.abs(before[name]).max()
    ys = [onnxruntime.InferenceSession(f).run(None, {"x": X})[0] for f in (str(path), content)]
    assert np.abs(ys[0] - ys[1]).max() >= 0.02


def test_weights_move_behind_a_front_end_and_in_workers():
    front = sr.Sequential(sr.Dense(np.eye(3), np.ones(3)), sr.Activation("tanh"))
    model = sr.Sequential(front, Arranged(sr.load_model(file_of("LSTM"))))
    noise = [sr.Bias(1e-4).then(sr.WeightNoise(eps)) for eps in (1e-5, 0.1)]
    options = {"tolerance": 0.02, "layout": "btf", "jobs": 2, "timeout": 60}
    report = sr.verify(model, sr.Dataset([X[0], -X[0]]), noise, **options)
    assert [row.verdict for row in report.rows] == 2 * ["verified", "falsified"]
    assert report.weights(report.rows[1]).keys() == {"0.weight", "0.bias", "w0", "w1", "w2"}


def test_what_cannot_move_weights_says_so():
    ask = sr.Dense([[1.0], [0.5]]), sr.Dataset([[1.0]], [0])
    with pytest.raises(sr.InputError, match=r"no tensor 'w'.*0\.weight"):
        sr.verify(*ask, sr.WeightNoise(0.1, ["w"]))
    with pytest.raises(sr.UnsupportedError, match="is for verify, radius"):
        sr.probability(*ask, sr.WeightNoise(0.1))
    with pytest.raises(sr.UnsupportedError, match="is for verify, radius"):
        sr.verify(*ask, sr.WeightNoise(0.1), method="test")
    with pytest.raises(sr.InputError, match="no set of inputs"):
        sr.Linf(0.1).then(sr.WeightNoise(0.1)).star([1.0])


@pytest.mark.parametrize("answer", ["sat", "unsat"])
def test_a_kernel_may_be_an_input_in_vnnlib(answer):
    result = sr.verify_vnnlib(CASE / "conv.onnx", CASE / f"conv-{answer}.vnnlib", timeout=20)
    assert result.answer == answer


def parsed(lines, shape, **arrays):
    graph = helper.make_graph(
        [onnx.parser.parse_node(line) for line in lines.split(";")],
        "g",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.float32(array), name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


@pytest.mark.parametrize(
    ("lines", "w", "b"),
    [
        ("c = Gemm(x, w); y = Add(c, b)", [[1], [1]], [50]),
        ('c = Einsum<equation="ij,jk->ik">(x, w); y = Add(c, b)', [[1], [1]], [50]),
        ("c = Gemm(x, w); y = PRelu(c, b)", [[-1], [-1]], [0.5]),
        ("c = MatMul(x, w); d = Clip(b); y = Add(c, d)", [[1, 1], [1, 1]], [50, 1]),
    ],
)
def test_no_trained_weight_is_left_out(lines, w, b):
    model, data = parsed(lines, [1, 2], w=w, b=b), sr.Dataset([[[1.0, 1.0]]])
    sets = [sr.WeightNoise(0.1, ["w"]), sr.WeightNoise(0.1)]
    tolerance = 0.15 if "PRelu" in lines else 0.3
    verdicts = [
        sr.verify(model, data, [each], tolerance=tolerance).rows[0].verdict for each in sets
    ]
    assert verdicts == ["verified", "falsified"]


@pytest.mark.parametrize(
    "last",
    [
        "y = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 1.0], intercepts=[50.0]>(c)",
        "b = Constant<value_floats=[50.0, 1.0]>(); y = Add(c, b)",
    ],
)
def test_weights_that_cannot_move_are_not_passed_over(last):
    model, data = parsed(f"c = MatMul(x, w); {last}", [1, 2], w=np.eye(2)), sr.Dataset([[[1.0, 1]]])
    with pytest.raises(sr.UnsupportedError, match="not stored as a plain tensor"):
        sr.verify(model, data, [sr.WeightNoise(0.1)], tolerance=1)
    (row,) = sr.verify(model, data, [sr.WeightNoise(0.1, ["w"])], tolerance=1).rows
    assert row.verdict == "verified"
