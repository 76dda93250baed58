"""Two runs at once: `difference`, its command, and VNN-LIB queries about two networks."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import starreach as sr
from starreach.cli import main
from tests.studies.test_runs import dense

CASE = Path(__file__).parents[2] / "evidence/cases/lipschitz-pair"


def test_two_near_inputs_give_near_outputs():
    assert sr.verify_vnnlib(CASE / "mlp.onnx", CASE / "mlp.vnnlib", timeout=20).answer == "unsat"


@pytest.mark.parametrize(
    ("old", "new"),
    [(" 0.01)", " 0.00002)"), ("A[0,0]) 0.0005", "A[0,0]) 0.9"), ("C[0,0]) 0.0005", "C[0,0]) 0.9")],
)
def test_a_pair_that_can_differ_is_found(tmp_path, old, new):
    text = (CASE / "mlp.vnnlib").read_text()
    (path := tmp_path / "p.vnnlib").write_text(text.replace(old, new))
    assert old in text
    assert sr.verify_vnnlib(CASE / "mlp.onnx", path, timeout=20).answer == "sat"


def lstms(change):
    rng = np.random.default_rng(0)
    weights = [rng.uniform(-0.5, 0.5, shape) for shape in [(12, 1), (12, 3), 12]]
    return sr.LSTM(*weights), sr.LSTM(*(w + change * rng.normal(size=w.shape) for w in weights))


def test_the_bounds_close_on_the_largest_difference_of_a_grid():
    models, box = lstms(1e-3), sr.Star.from_bounds(-np.ones((2, 1)), np.ones((2, 1)))
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * 2), -1).reshape(-1, 2, 1)
    largest = np.abs(models[0].run_batch(grid).output - models[1].run_batch(grid).output).max()
    found = sr.difference(*models, box, timeout=60)
    assert 0.95 * largest < found.reached <= found.proved
    assert largest <= found.proved < 1.07 * largest
    assert found.reached == np.abs(models[0](found.x) - models[1](found.x)).max()


def test_a_longer_sequence_with_large_weights_gets_a_near_bound():
    """Input splitting alone stays over 100 times the attack's difference."""
    rng, box = np.random.default_rng(0), sr.Star.from_bounds(-np.ones((6, 2)), np.ones((6, 2)))
    weights = [rng.uniform(-0.7, 0.7, shape) for shape in [(32, 2), (32, 8), 32, (1, 8)]]
    versions = weights, [w.round(2) for w in weights]
    models = [sr.Sequential(sr.LSTM(*w[:3]), sr.Dense(w[3])) for w in versions]
    found = sr.difference(*models, box, precision=39, timeout=60)
    xs = rng.uniform(-2, 2, (2000, 6, 2)).clip(-1, 1)
    drawn = np.abs(models[0].run_batch(xs).output - models[1].run_batch(xs).output).max()
    assert drawn <= found.proved < 40.1 * found.reached


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_quantised_file_is_refused_with_advice_that_applies(kind):
    models = (dense(np.eye(2), [0, 0], kind=each) for each in ("float", kind))
    with pytest.raises(sr.UnsupportedError, match=r"quantised.*only its weights rounded") as caught:
        sr.difference(*models, sr.Star.from_bounds(np.zeros((1, 1, 2)), np.ones((1, 1, 2))))
    assert "method" not in str(caught.value)


def test_constraints_and_unions_and_unlike_models_are_taken():
    segment = sr.Star([0, 0], [[1], [1]])
    first, second = sr.Dense([[1.0, 0.0]]), sr.Sequential(sr.Dense([[0, 1]]), sr.Activation("relu"))
    found = sr.difference(first, second, sr.StarUnion([segment / 2, segment]))
    assert 0.95 < found.reached <= 1 <= found.proved < 1.06
    with pytest.raises(sr.InputError, match="1 and 2 outputs"):
        sr.difference(first, sr.Dense(np.eye(2)), segment)


def test_the_command_compares_a_file_with_its_rounded_copy(tmp_path, capsys):
    proto = onnx.load(CASE / "mlp.onnx")
    for tensor in proto.graph.initializer:
        rounded = numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    onnx.save(proto, copy := tmp_path / "half.onnx")
    files = [str(CASE / "mlp.onnx"), str(copy)]
    words = ["difference", *files, "--lower", "0", "--upper", "1", "--precision", "100"]
    assert main([*words, "--save", str(tmp_path / "x.npy")]) == 0
    said = capsys.readouterr().out.split()
    feeds = {proto.graph.input[0].name: np.load(tmp_path / "x.npy")}
    ys = [onnxruntime.InferenceSession(file).run(None, feeds)[0] for file in files]
    assert float(said[-1][:-1]) == pytest.approx(np.abs(ys[0] - ys[1]).max(), rel=1e-3)
    assert float(said[-1][:-1]) < float(said[6]) < 0.02
    assert main([*words, "--save", str(tmp_path / "x.npy")]) == 2
    assert main([*words, "--lower", "low"]) == 2
