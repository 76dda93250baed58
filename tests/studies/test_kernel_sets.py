"""The runtime is part of the claim: every kernel set is run, and a PCM file's rounding is tried."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import starreach as sr
from starreach.model.runtimes import under
from starreach.studies.cross_check import ROUNDED_TO_PCM

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Class 0 wins while x₀ > x₁."""
    from tests.importers.tflite_files import perceptron

    folder = tmp_path_factory.mktemp("tflite")
    return perceptron(folder / "m.tflite", (1, 2), [np.eye(2)], [np.zeros(2)], softmax=True)


def verify(model, eps, **options):
    return sr.verify(model, (np.array([[1.0, 0.0]]), [0]), sr.Linf(eps), **options)


@pytest.mark.parametrize("options", [{}, {"isolate": True}])
def test_a_float_file_is_decided_under_all_kernel_sets(path, options):
    report = sr.verify(path, (np.array([[1.0, 0.0]]), [0]), [sr.Linf(0.4), sr.Linf(0.6)], **options)
    assert [row.verdict for row in report.rows] == ["verified", "falsified"]
    assert report.rows[1].note == "it fails under these kernels: xnnpack, optimised, reference"
    assert report.claim.runtime.startswith("LiteRT ")
    assert report.claim.kernels == ["xnnpack", "optimised", "reference"]


def test_a_kernel_set_that_differs_takes_the_proof_away_and_is_named(path, monkeypatch):
    model = sr.load_model(path)
    execute = type(model)._execute

    def swapped(self, feeds, carried):
        if self.kernels == "reference":
            feeds = {name: np.ascontiguousarray(x[:, ::-1]) for name, x in feeds.items()}
        return execute(self, feeds, carried)

    monkeypatch.setattr(type(model), "_execute", swapped)
    (row,) = verify(model, 0.1).rows
    assert (row.verdict, row.becomes) == ("falsified", "1")
    assert row.note.endswith("it fails under these kernels: reference")
    assert verify(model, 0.1, kernels="xnnpack").rows[0].verdict == "verified"


@pytest.mark.parametrize(("low", "answer"), [(0.5, "unsat"), (-0.5, "sat")])
def test_a_vnnlib_query_takes_a_tflite_file(path, tmp_path, low, answer):
    names = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
    limits = f"(>= X_0 {low}) (<= X_0 1) (>= X_1 -1) (<= X_1 0) (>= Y_1 Y_0)"
    (query := tmp_path / "q.vnnlib").write_text(f"{names}(assert (and {limits}))")
    assert sr.verify_vnnlib(path, query).answer == answer


def test_a_folder_holds_one_choice_of_kernels(path, tmp_path):
    claim = verify(path, 0.1, kernels="reference", out=tmp_path).claim
    assert "They are for its reference kernels alone." in claim.sentences()
    with pytest.raises(sr.InputError, match="another runtime"):
        verify(path, 0.1, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"kernels": "gpu"}, "must be xnnpack or"), ({"kernels": "reference"}, "loaded from a")],
)
def test_kernels_that_the_model_lacks_are_refused(options, words):
    with pytest.raises(sr.InputError, match=words):
        verify(sr.Dense(np.eye(2)), 0.1, **options)


def quantised_onnx(nodes, **constants):
    proto = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 19]> g (float[1, 64] x) => (float[1, 8] y) {{{nodes}}}'
    )
    constants = {
        "s": np.float32(0.02),
        "z": np.uint8(128),
        "w": RNG.integers(-127, 128, (64, 8)).astype(np.int8),
        "ws": np.float32(0.01),
        "wz": np.int8(0),
        "ys": np.float32(0.2),
    } | constants
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    return proto


QDQ = """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear(w, ws, wz)
    c = MatMul(a, b) d = QuantizeLinear(c, ys, z) y = DequantizeLinear(d, ys, z)"""
QOPERATOR = """q = QuantizeLinear(x, s, z) d = QLinearMatMul(q, s, z, w, ws, wz, ys, z)
    y = DequantizeLinear(d, ys, z)"""


@pytest.mark.parametrize("nodes", [QDQ, QOPERATOR], ids=["QDQ", "QOperator"])
def test_a_quantised_onnx_file_is_run_as_deployed_and_as_defined(nodes):
    import onnxruntime

    proto = quantised_onnx(nodes)
    model, points = sr.load_model(proto), np.float32(RNG.uniform(-2.5, 2.5, (30, 1, 64)))
    assert model.kernel_sets == ("optimised", "reference")
    assert (model.quantiser.scale, model.quantiser.zero_point) == (np.float32(0.02), 128)
    oracles = onnxruntime.InferenceSession(proto.SerializeToString()), ReferenceEvaluator(proto)
    for kernels, oracle in zip(model.kernel_sets, oracles, strict=True):
        expected = np.array([oracle.run(None, {"x": x})[0] for x in points])
        with under(kernels):
            found = np.array([model(x) for x in points])
        np.testing.assert_array_equal(model.run_codes(model.quantiser(points), kernels), found)
        # The order of a float sum can move a result that lies on a threshold by one code.
        assert np.abs(found - expected).max() < 0.21
        assert (found == expected).mean() > 0.98


@pytest.mark.parametrize(("kernels", "verdict"), [(None, "falsified"), ("optimised", "verified")])
def test_a_file_that_the_session_computes_otherwise_is_not_verified_on_that_alone(kernels, verdict):
    # As written, 0.09 rounds to 0. The optimiser merges the two pairs, and keeps the finer scale.
    proto = quantised_onnx(
        """p = QuantizeLinear(x, ys, z) r = DequantizeLinear(p, ys, z) q = QuantizeLinear(r, s, z)
        a = DequantizeLinear(q, s, z) c = MatMul(a, first) y = Add(c, bias)""",
        first=np.float32(np.outer(np.ones(64) / 64, np.eye(8)[0])),
        bias=np.float32(0.04 * np.eye(8)[1]),
    )
    data, options = (np.full((1, 64), 0.09), [0]), {"layout": "bt", "classes": range(8)}
    report = sr.verify(proto, data, sr.Shift(1), method="test", kernels=kernels, **options)
    assert report.rows[0].verdict == verdict
    assert ("fails under these kernels: reference" in report.rows[0].note) == (kernels is None)


def test_an_input_whose_floats_get_past_its_quantiser_has_no_codes():
    beside = QOPERATOR.replace("y =", "e =") + " m = ReduceMean(x) y = Add(e, m)"
    assert sr.load_model(quantised_onnx(beside)).quantiser is None
    # The optimiser merges two pairs in a row into one with another scale.
    twice = "p = QuantizeLinear(x, ys, z) r = DequantizeLinear(p, ys, z) " + QDQ.replace(
        "(x,", "(r,"
    )
    assert sr.load_model(quantised_onnx(twice)).quantiser is None


@pytest.mark.parametrize(("step", "verdict"), [(0.0, "verified"), (2.0**-7, "unknown")])
def test_a_proof_that_rounding_to_the_file_s_resolution_breaks_is_not_accepted(step, verdict):
    # Under any gain x₁ is twice x₀, which rounding undoes.
    clip = np.array([1.0, 2.0]) * 2.0**-7
    weight = np.array([[0.0, 0.0], [2.0, -1.0], [-2.0, 1.0]])
    data = sr.Dataset([clip], [0], sample_rate=8000, pcm_steps=[step])
    model = sr.Dense(weight, [2.0**-8, 0.0, 0.0])
    (row,) = sr.verify(model, data, sr.Gain(3), sample_rate=8000, layout="bt").rows
    assert row.verdict == verdict
    assert (ROUNDED_TO_PCM in row.note) == bool(step)
