"""Proofs that cover float32, against onnxruntime."""

import numpy as np
import pytest
from scipy.special import erf, expit

import starreach as sr
from starreach.engines.settings import METHODS
from starreach.studies import cross_check
from tests.importers.oracles import model, node, run, save, spellings


def classifier(nodes, constants):
    """Logits (z, 0), from nodes that take x to z."""
    nodes = [*nodes, node("MatMul", "z pair", "logits"), node("Reshape", "logits flat")]
    return model(nodes, [1, 1, 1], constants | {"pair": [[1.0, 0.0]], "flat": [1, 2]})


#: Each network, its input and the radius. Over the reals z stays positive.
FRAGILE = {
    # z = x − 0.5, but next to 2²⁴ the floats are 2 apart. That number is computed from x, since
    # even a proof over the reals allows for a constant that absorbs.
    "absorption": (
        classifier(
            [
                *(node("Sub", "x two", "s"), node("Relu", "s", "r"), node("Sub", "one r", "u")),
                *(node("Mul", "u big", "m"), node("Add", "x m", "a"), node("Relu", "a", "b")),
                *(node("Sub", "b m", "c"), node("Sub", "c half", "z")),
            ],
            {"big": 2.0**24, "half": 0.5, "one": 1.0, "two": 2.0},
        ),
        1.25,
        0.5,
    ),
    # z = 10¹⁰·σ(−x) − 1, but σ(x) rounds to 1.
    "saturation": (
        classifier(
            [
                *(node("Sigmoid", "x", "a"), node("Sub", "one a", "b")),
                *(node("Mul", "b big", "c"), node("Sub", "c one", "z")),
            ],
            {"big": 1e10, "one": 1.0},
        ),
        12.0,
        9.0,
    ),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", FRAGILE)
def test_a_network_that_flips_only_in_float32(tmp_path, monkeypatch, name, method):
    proto, x, radius = FRAGILE[name]
    points = np.linspace(x - radius, x + radius, 9, dtype=np.float32).reshape(-1, 1, 1, 1)
    margins = [run(proto, point)[0, 0] for point in points]
    assert margins[4] > 0 > min(margins)
    network = sr.load_model(save(proto, tmp_path / "model.onnx"))
    data = sr.load_dataset((np.full((1, 1, 1), x), np.array([0])))

    def row(arithmetic):
        options = {"method": method, "arithmetic": arithmetic, "timeout": 0.3, "layout": "btf"}
        return sr.verify(network, data, sr.Linf(radius), **options).rows[0]

    # The cross-check may meet the flip. The bounds alone must cover it in float32.
    monkeypatch.setattr(cross_check.CrossCheck, "confirm", lambda _, proof: proof)
    monkeypatch.setattr(cross_check, "CLEARANCE", 0)
    assert row("real").verdict == "verified"
    covered = row("float32")
    assert covered.verdict in ("unknown", "falsified")
    assert covered.margin_lower <= min(margins)


GEMM = {alpha: [node("Gemm", "x w", alpha=alpha)] for alpha in (1e30, 1e-30)}
NORM = [node("BatchNormalization", "x w zero zero k", epsilon=0.0)]
BEFORE = [node("Mul", "x k", "a"), node("MatMul", "a w")]
AFTER = [node("Conv", "x w", "a"), node("Mul", "a k")]
DEPTHWISE = [node("Conv", "x w", "a", group=2), node("Mul", "a k")]
SQUARE = [node("Mul", "x k", "a"), node("MatMul", "a a")]
DOT = [node("Transpose", "x", "t"), node("Mul", "x k", "a"), node("MatMul", "a t", "b")]
BIASED = [node("Conv", "x w million", "a"), node("Mul", "a k")]
PADDED = [node("Concat", "x huge", "p", axis=1), node("Conv", "p w", "a"), node("Mul", "a k")]
#: Nodes, the weight w, the scale k and the input. The true result is in float32's range, but a step
#: on the way is not, in the file's order or in the one that onnxruntime chooses.
OUT_OF_RANGE = {
    "a product underflows before alpha": (GEMM[1e30], [[1e-30]], 1.0, [[1e-20]]),
    "a product overflows before alpha": (GEMM[1e-30], [[1e30]], 1.0, [[1e20]]),
    "a gain underflows": (NORM, [1e-35], [1e30], [[1e25]]),
    "a gain underflows, on a small input": (NORM, [1e-35], [1e30], [[1e20]]),
    "a product underflows without its scale": (BEFORE, [[1e-20]], 1e15, [[1e-30]]),
    "a product overflows without its scale": (BEFORE, [[1e10]], 1e-10, [[1e30]]),
    "both operands lose their scales": (SQUARE, 1.0, 1e10, np.full((2, 2), 1e-25)),
    "a folded weight underflows": (AFTER, [[[1e-35]]], [[1e-12]], [[[1e20]]]),
    "a folded weight overflows": (AFTER, [[[1e30]]], [[1e10]], [[[1e-10]]]),
    "the scales of a dot product overflow together": (
        [*DOT, node("Mul", "b k")],
        1.0,
        1e20,
        np.full((1, 16), 1e-15),
    ),
    "a weight overflows next to a huge bias": (BIASED, [[[1e30]]], [[1e10]], [[[1e-20]]]),
    "the weight of a huge constant underflows": (PADDED, [[[1e-35], [1e-35]]], [[1e-12]], [[[1]]]),
    "a depthwise weight overflows": (
        DEPTHWISE,
        np.full((2, 1, 2), 1e30),
        [[1e10], [1e10]],
        np.full((1, 2, 2), 1e-10),
    ),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_bounds_cover_a_step_that_leaves_the_range_of_float32(tmp_path, name):
    nodes, w, k, x = OUT_OF_RANGE[name]
    x = np.array(x, np.float32)
    constants = {"w": w, "k": k, "zero": [0.0], "million": [1e6], "huge": [[[1e30]]]}
    proto = model(nodes, list(x.shape), constants)
    path, point, y = save(proto, tmp_path / "model.onnx"), sr.Star.from_bounds(x, x), run(proto, x)
    low, high = sr.reach(path, point, method="star", arithmetic="float32").bounds()
    assert ((low <= y) & (y <= high)).all()
    low, high = sr.reach(path, point, method="star").bounds()
    assert not ((low / 2 <= y) & (y <= 2 * high)).any()


def test_a_gain_that_overflows_is_refused(tmp_path):
    proto = model(NORM, [1, 1], {"w": [1e35], "k": [1e-8], "zero": [0.0]})
    point = sr.Star.from_bounds([[1e-25]], [[1e-25]])
    with pytest.raises(sr.UnsupportedError, match="overflows in float32"):
        sr.reach(save(proto, tmp_path / "model.onnx"), point, arithmetic="float32")


@pytest.mark.parametrize("noise", [sr.Linf(10), sr.Bias(10)], ids=["linf", "bias"])
def test_a_moved_scale_that_underflows_gives_no_proof(tmp_path, monkeypatch, noise):
    monkeypatch.setattr(cross_check.CrossCheck, "confirm", lambda self, proof: proof)
    nodes = [node("Mul", "x small", "a"), node("Mul", "a k", "b"), node("MatMul", "b w", "c")]
    nodes += [node("Mul", "c large", "d"), node("Sub", "x d", "e")]  # That is 0 over the reals.
    nodes += [node("Sub", "e five", "f"), node("Relu", "f")]
    constants = {"small": [1e-30] * 2, "k": 1e20, "w": 1e-20 * np.eye(2), "large": [1e30] * 2}
    proto = model(nodes, [1, 1, 2], constants | {"five": 5.0})
    assert run(proto, np.full((1, 1, 2), 10, np.float32)).max() == 5
    path, data = save(proto, tmp_path / "model.onnx"), sr.Dataset([np.zeros((1, 2))])
    (row,) = sr.verify(path, data, noise, tolerance=0.5, arithmetic="float32", timeout=1).rows
    assert row.verdict != "verified"


@pytest.mark.parametrize("channels", [2, 80])
def test_a_moving_weight_that_underflows_gives_no_proof(tmp_path, monkeypatch, channels):
    monkeypatch.setattr(cross_check.CrossCheck, "confirm", lambda self, proof: proof)
    nodes = [node("Conv", "x w", "a", group=channels), node("Mul", "a k", "b")]
    nodes += [node("Relu", "b", "c"), node("Flatten", "c", "d"), node("Gemm", "d large bias")]
    constants = {"k": np.full((channels, 1), 1e-10), "bias": [0, 0.1]}
    constants["large"] = np.full((channels, 2), [1e25 / channels, 0])
    stored, moved = (
        model(nodes, [1, channels, 1], constants | {"w": np.full((channels, 1, 1), w)})
        for w in (1.05e-35, 0.65e-35)
    )
    x = np.full((1, channels, 1), 1e20, np.float32)
    assert (run(stored, x).argmax(), run(moved, x).argmax()) == (0, 1)
    path, data = save(stored, tmp_path / "model.onnx"), sr.Dataset([x[0].T], [0])
    noise = sr.WeightNoise(0.4, tensors=["w"])
    (row,) = sr.verify(path, data, noise, method="star", arithmetic="float32").rows
    assert row.verdict != "verified"


def test_a_dead_channel_costs_a_float32_proof_nothing(tmp_path):
    nodes = [node("Conv", "x w", "a"), node("BatchNormalization", "a gain zero zero one")]
    box, widths = sr.Star.from_bounds(np.zeros((1, 1, 1)), np.ones((1, 1, 1))), []
    for dead in 1.0, 1e-42:
        constants = {"w": np.ones((2, 1, 1)), "gain": [1.0, dead]}
        proto = model(nodes, [1, 1, 1], constants | {"zero": [0.0, 0.0], "one": [1.0, 1.0]})
        path = save(proto, tmp_path / f"{dead}.onnx")
        low, high = sr.reach(path, box, method="star", arithmetic="float32").bounds()
        widths.append((high - low).ravel())
    assert widths[1] == pytest.approx([widths[0][0], 0], abs=1e-12)


def test_a_dead_channel_costs_a_later_norm_little(tmp_path):
    nodes = [node("Conv", "x w", "a"), node("BatchNormalization", "a gain zero zero one", "b")]
    nodes += [node("Flatten", "b", "c"), node("LayerNormalization", "c one", epsilon=1e-12)]
    constants = {"w": np.ones((3, 1, 1)), "gain": [1, 3, 1e-42], "zero": [0.0] * 3}
    path = save(model(nodes, [1, 1, 1], constants | {"one": [1.0] * 3}), tmp_path / "model.onnx")
    point = sr.Star.from_bounds([[[1.0]]], [[[1.0]]])
    low, high = sr.reach(path, point, method="star", arithmetic="float32").bounds()
    assert (high - low < 1e-3).all()


def test_a_huge_mask_that_depends_on_the_input_leaves_finite_bounds(tmp_path):
    nodes = [node("Less", "x zero", "hidden"), node("Where", "hidden mask x", "a")]
    nodes += [node("Relu", "a")]
    path = save(model(nodes, [1, 2], {"zero": 0.0, "mask": -1e30}), tmp_path / "model.onnx")
    box = sr.Star.from_bounds(-np.ones((1, 2)), np.ones((1, 2)))
    assert np.isfinite(sr.reach(path, box, method="star", arithmetic="float32").bounds()).all()


TRUTHS = {
    "Sigmoid": expit,
    "Tanh": np.tanh,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Exp": np.exp,
    "Log": np.log,
    "Erf": erf,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}
SIZES = np.concatenate([np.linspace(0, 20, 50_001), np.geomspace(1e-37, 1e37, 20_001)])
POINTS = np.concatenate([SIZES, -SIZES]).astype(np.float32)


@np.errstate(all="ignore")
def assert_accurate(name, results, points=POINTS):
    """The accuracy that docs/guarantees.md assumes, wherever float32 holds the true value."""
    true = TRUTHS[name](points.astype(float))
    held = np.abs(true) < 3e38
    allowed = 2.0**-20 * (np.abs(true) + (name not in ("Sqrt", "Reciprocal")))
    assert held.sum() > len(points) / 3
    assert (np.abs(results.ravel() - true) <= allowed)[held].all()
    assert name != "Exp" or (results >= 0).all()


@pytest.mark.parametrize("name", TRUTHS)
def test_operators_are_as_accurate_as_assumed(name):
    assert_accurate(name, run(model([node(name, "x")], ["n"]), POINTS))


#: For each place in a cell: its operator, the gates' input weights and biases, and activations
#: that leave the one under test as the only non-linear step. None is the place.
PLACES = {
    "RNN": ("RNN", [1], [0], [None]),
    "LSTM gate": ("LSTM", [0, 1, 0, 0], [100, 0, 0, 1], [None, "Relu", "Relu"]),
    "LSTM candidate": ("LSTM", [0, 0, 0, 1], [1, 1, 0, 0], ["Relu", None, "Affine"]),
    "LSTM output": ("LSTM", [0, 0, 0, 1], [1, 1, 0, 0], ["Relu", "Affine", None]),
    "GRU gate": ("GRU", [1, 0, 0], [0, 0, 0], [None, "Relu"]),
    "GRU candidate": ("GRU", [0, 0, 1], [0, 0, 0], ["Relu", None]),
}


@pytest.mark.parametrize(
    ("place", "name"),
    [
        (place, name)
        for place in PLACES
        for name in (["Sigmoid"] if place.endswith("gate") else list(TRUTHS)[:5])
    ],
)
def test_recurrent_kernels_are_as_accurate_as_assumed(place, name):
    op, weight, bias, activations = PLACES[place]
    # These kernels take softplus as log(1 + eˣ), so eˣ must not overflow.
    points = POINTS[POINTS < 88] if name == "Softplus" else POINTS
    constants = {
        "W": np.reshape(weight, (1, -1, 1)) * 1.0,
        "R": np.zeros((1, len(weight), 1)),
        "B": np.pad(bias, (0, len(bias)))[None] * 1.0,
        "h": np.full((1, len(points), 1), float(place == "GRU gate")),
    }
    options = {"activation_alpha": [1.0, 1.0], "activation_beta": [0.0], "hidden_size": 1}
    cell = node(op, "x W R B _ h", "_ y", activations=[a or name for a in activations], **options)
    results = run(model([cell], [1, len(points), 1], constants), points.reshape(1, -1, 1))
    assert_accurate(name, results, points)


def one_node(op, inputs="x", constants=None, **attributes):
    return model([node(op, inputs, **attributes)], [5, 1, 4], constants, opset=20)


DEPLOYED = {
    **{cell: spellings(cell, 5, 4, 3)[0] for cell in ("LSTM", "GRU", "RNN")},
    **{f"unrolled {cell}": spellings(cell, 5, 4, 3)[1] for cell in ("LSTM", "GRU")},
    **{op: one_node(op) for op in ("Softmax", "LogSoftmax", "Sigmoid", "Gelu", "Mish", "Selu")},
    "LayerNormalization": one_node("LayerNormalization", "x scale", {"scale": np.ones(4)}),
}


@pytest.mark.parametrize("name", DEPLOYED)
def test_the_bounds_of_a_point_hold_what_onnxruntime_gives(tmp_path, name):
    network, missed = sr.load_model(save(DEPLOYED[name], tmp_path / "model.onnx")), False
    for scale in (0.1, 1.0, 12.0):
        x = np.random.default_rng(0).normal(0, scale, (5, 1, 4)).astype(np.float32)
        y, point = run(DEPLOYED[name], x), sr.Star.from_bounds(x, x)
        low, high = sr.reach(network, point, method="star", arithmetic="float32").bounds()
        assert np.isfinite(high - low).all()
        assert ((low <= y) & (y <= high)).all()
        low, high = sr.reach(network, point, method="star").bounds()
        missed |= ((y < low) | (y > high)).any()
    assert missed  # so the bounds over the reals would not have done
