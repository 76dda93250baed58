import shutil
from itertools import count

import numpy as np
import onnx
import onnxruntime
import pytest

pytest.importorskip("torch")

import starreach as sr
from starreach.base import clock
from starreach.cli import main
from starreach.training.trainer import Trainer

NOISE = sr.Linf(0.3)


@pytest.fixture
def task(evidence, tmp_path):
    """An untrained model with one sigmoid output, and two classes of two lengths."""
    path = shutil.copy(evidence / "zoo/ecg_bilstm_max_sigmoid.onnx", tmp_path / "given.onnx")
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    features = sr.load_model(path).input_shape[-1]
    x = 2.0 * labels[:, None, None] - 1 + 0.1 * rng.normal(size=(40, 3, features))
    np.savez(data := tmp_path / "data.npz", x=x, y=labels, lengths=2 + np.arange(40) // 20)
    return path, data, tmp_path / "hard.onnx"


def command(path, data, out, *words):
    fixed = ["--perturb", "linf", "--eps", "0.3", "--out", out]
    return main(["harden", *map(str, [path, data, *fixed, *words])])


def without_weights(path):
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
    return model


def during_step(monkeypatch, act):
    step, calls = Trainer.step, count(1)
    monkeypatch.setattr(Trainer, "step", lambda *given: act(next(calls)) or step(*given))


pytestmark = pytest.mark.filterwarnings("ignore:the clean accuracy")


def test_the_same_graph_becomes_provable_and_the_counts_are_those_of_verify(task):
    path, data, out = task
    given = path.read_bytes()
    result = sr.harden(path, data, NOISE, out=out, steps=29, validation=0.2, threshold=0.7)
    for model, standing in (path, result.before), (out, result.after):
        [cell] = sr.verify(model, data, NOISE, samples=result.validation, threshold=0.7).cells
        assert standing == (8, cell.correct, 8, cell.verified)
    assert result.before.certified_accuracy <= 50
    assert result.after.certified_accuracy == 100
    assert without_weights(out) == without_weights(path)
    assert path.read_bytes() == given


def test_a_seed_fixes_the_file_and_fixed_tensors_stay(task, capsys):
    path, _, out = task
    files, before = [], {t.name: t for t in onnx.load(path).graph.initializer}
    name = max(before, key=lambda name: len(before[name].raw_data))
    for seed in 1, 1, 2:
        assert command(*task, "--steps", 3, "--seed", seed, "--fix", name[:-1] + "?") == 0
        files.append(out.read_bytes())
    assert files[0] == files[1] != files[2]
    assert {t.name: t for t in onnx.load(out).graph.initializer}[name] == before[name]
    assert "\nbefore: accuracy" in capsys.readouterr().out


def test_ctrl_c_leaves_the_best_weights(task, monkeypatch, capsys):
    def interrupt(step):
        if step == 16:
            raise KeyboardInterrupt

    during_step(monkeypatch, interrupt)
    assert command(*task, "--steps", 200) == 130
    assert "the weights of step 15 of 15" in capsys.readouterr().out
    path, data, out = task
    before, after = (sr.verify(m, data, NOISE, samples=range(8)).cells[0] for m in (path, out))
    assert after.verified > before.verified


def test_the_budget_sets_the_pace(task, monkeypatch):
    seconds = [0.0]
    monkeypatch.setattr(clock, "now_with_set_up", lambda: seconds[0])
    during_step(monkeypatch, lambda step: seconds.__setitem__(0, 30.0 * step))
    path, data, out = task
    assert sr.harden(path, data, NOISE, out=out, minutes=2).steps == 4


def test_a_stream_of_a_regression_under_shifts(evidence, tmp_path):
    step = sr.load_model(evidence / "zoo/kws_lstm_streaming_state_io.onnx")
    _, window, features = (n if isinstance(n, int) else 2 for n in step.input_shape)
    data = sr.Dataset(np.random.default_rng(0).normal(size=(6, 2 * window, features)))
    model, out = sr.Stream(step, window), tmp_path / "hard.onnx"
    result = sr.harden(model, data, sr.Shift(1), out=out, steps=2, tolerance=0.5)
    assert result.steps == 2
    assert without_weights(out) == without_weights(
        evidence / "zoo/kws_lstm_streaming_state_io.onnx"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--eps", 0.1], "one --eps"),
        (["--minutes", 0], "--minutes must be above 0"),
        (["--validation", 1], "under 1"),
        (["--seed", -1], "whole number"),
        (["--fix", "nothing"], "matches none"),
        (["--fix", "*"], "no weight to train"),
    ],
)
def test_bad_input_gets_one_line_and_keeps_the_old_file(task, capsys, words, cause):
    task[2].write_text("old")
    assert command(*task, *words) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert task[2].read_text() == "old"


def test_no_input_is_overwritten(task, evidence, tmp_path, capsys):
    path, data, link = task
    link.symlink_to(path)
    for file in (evidence / "zoo").glob("kws_bilstm_hn_concat.onnx*"):
        shutil.copy(file, tmp_path)
    split = tmp_path / "kws_bilstm_hn_concat.onnx"
    for model, out in (path, path), (path, link), (path, data), (split, f"{split}.data"):
        assert command(model, data, out) == 2
        assert "never overwritten" in capsys.readouterr().err


def test_no_input_is_overwritten_once_it_is_loaded(task, tmp_path, monkeypatch):
    path, data, link = task
    link.symlink_to(path)
    monkeypatch.chdir(tmp_path)
    model, given = sr.load_model(path.name), path.read_bytes()
    monkeypatch.chdir(tmp_path.parent)
    wrapped = sr.Sequential(sr.Activation("tanh"), model)
    for source, out in (model, path), (wrapped, link), (model, data):
        with pytest.raises(sr.InputError, match="never overwritten"):
            sr.harden(source, sr.load_dataset(data), NOISE, out=out, steps=1)
    assert path.read_bytes() == given
    twin = sr.load_model(shutil.copy(path, tmp_path / "twin.onnx"))
    assert sr.Sequential(sr.Activation("tanh"), twin).digest() == wrapped.digest()


def test_quantised_weights_and_models_that_are_no_file_are_refused(tmp_path):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    quantised = onnx.parser.parse_model(
        header + "g (float[1,2] x) => (float[1,2] y) <int8[2,2] q = {1,2,3,4}, float s = {0.1}>"
        "{ w = DequantizeLinear(q, s) \n y = MatMul(x, w) }"
    )
    data, out = sr.Dataset(np.eye(2), [0, 1]), tmp_path / "hard.onnx"
    quantised = sr.load_model(quantised, session_config={"session.disable_quant_qdq": "1"})
    with pytest.raises(sr.UnsupportedError, match="'q' is quantised"):
        sr.harden(quantised, data, NOISE, out=out)
    with pytest.raises(sr.InputError, match="give an ONNX file"):
        sr.harden(sr.Dense(np.eye(2)), data, NOISE, out=out)
    assert not out.exists()


@pytest.fixture
def small(tmp_path):
    """A tanh network, with 300 points that it labels itself."""
    rng, header = np.random.default_rng(0), '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(
        header
        + "g (float[1,4] x) => (float[1,2] y) { h = Gemm(x, w, b) t = Tanh(h) y = Gemm(t, v) }"
    )
    for name, shape in ("w", (4, 8)), ("b", 8), ("v", (8, 2)):
        weight = rng.normal(size=shape).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path := tmp_path / "small.onnx")
    x = rng.normal(size=(300, 4)).astype("f")
    return path, x, answers(path, x), tmp_path / "hard.onnx"


def answers(path, x):
    session = onnxruntime.InferenceSession(path)
    return np.array([session.run(None, {"x": each[None]})[0].argmax() for each in x])


def test_the_test_split_is_never_trained_on_unasked(small, tmp_path, capsys):
    path, x, y, out = small
    x[7, 1] = np.nan
    np.savez(
        both := tmp_path / "both.npz",
        x_train=x[:100],
        y_train=y[:100],
        x_test=x[100:],
        y_test=y[100:],
    )
    np.savez(test := tmp_path / "test.npz", x_test=x[100:], y_test=y[100:])
    for data, cause in (both, "NaN"), (test, "no train split, only test"):
        with pytest.raises(sr.InputError, match=cause):
            sr.harden(path, data, NOISE, out=out, steps=2)
        assert command(path, data, out, "--steps", 2) == 2
        assert cause in capsys.readouterr().err
    assert not out.exists()
    assert command(path, test, out, "--steps", 2, "--split", "test") == 0


@pytest.mark.filterwarnings("ignore:the data has no labels")
@pytest.mark.parametrize("labelled", [True, False])
def test_the_written_weights_keep_to_max_drop(small, labelled):
    path, x, y, out = small
    data = sr.Dataset(x, y if labelled else None)
    result = sr.harden(path, data, sr.Linf(0.3), out=out, steps=150)
    assert result.after.proved > result.before.proved
    assert (answers(out, x) == y).mean() >= 0.97
    free = sr.harden(path, data, sr.Linf(0.3), out=out, steps=150, max_drop=100)
    assert free.best_step
    assert (answers(out, x) == y).mean() < 0.97


def test_an_earlier_result_is_not_replaced_by_unhardened_weights(task):
    path, data, out = task
    assert sr.harden(path, data, NOISE, out=out, steps=20).best_step
    earlier = out.read_bytes()
    for idle in {"minutes": 1e-9}, {"steps": 1, "learning_rate": 1e-9}:
        result = sr.harden(path, data, NOISE, out=out, **idle)
        assert (result.written, out.read_bytes()) == (False, earlier)
        assert "left the earlier result" in str(result)


def test_only_a_file_that_harden_wrote_is_replaced(small, tmp_path):
    path, x, y, out = small
    data, other = sr.Dataset(x[:20], y[:20]), shutil.copy(path, tmp_path / "other.onnx")
    sr.harden(path, data, NOISE, out=out, steps=2)
    onnx.save(onnx.load(out), derived := tmp_path / "derived.onnx")
    for source, target in (
        (onnx.load(path), path),
        (path, other),
        (path, derived),
        (onnx.load(out), out),
    ):
        before = target.read_bytes()
        with pytest.raises(sr.InputError, match="never overwritten"):
            sr.harden(source, data, NOISE, out=target, steps=2)
        assert target.read_bytes() == before
    onnx.checker.check_model(out)
    assert onnx.load(out).ir_version == 8
