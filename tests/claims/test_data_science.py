"""A data scientist's questions: frames, features and tolerances by name, and autoencoders."""

import numpy as np
import onnx
import pytest

import starreach as sr
from starreach.cli import main
from tests.importers.oracles import model, node, run

pd = pytest.importorskip("pandas")

#: Two units of four cycles. A forecast of the three sensors from the last cycle is 1, 20 and 300.
FRAME = pd.DataFrame(
    {"unit": [7] * 4 + [9] * 4, "cycle": [1, 2, 3, 4] * 2, "s4": 1.0, "s7": 10.0, "s9": 100.0}
)
LAST = [node("Gather", "x last", "step", axis=1)]
FORECAST = model([*LAST, node("Mul", "step k")], [1, 4, 3], {"last": 3, "k": [1.0, 2, 3]})
TOTAL = model([*LAST, node("MatMul", "step w")], [1, 4, 3], {"last": 3, "w": np.ones((3, 1))})


BOX = sr.UserBox([0.5, 9.5, 99.5], [2, 11, 101])


def table(**columns):
    return sr.load_dataset(
        FRAME.assign(**columns), id="unit", time="cycle", target=next(iter(columns), None)
    )


def verdict(network, data, perturbation, **options):
    return (
        sr.verify(network, data, perturbation, samples=[0], timeout=60, **options).rows[0].verdict
    )


def test_every_entry_point_takes_a_frame():
    frame, bias = FRAME.rename(columns={"unit": "id", "cycle": "time"}), sr.Bias(0.5, "s7")
    assert verdict(TOTAL, frame, bias, tolerance=0.6) == "verified"
    row = sr.radius(TOTAL, frame, bias, tolerance=1, samples=[0]).rows[0]
    assert 0.95 < row.proved <= 1 <= row.refuted < 1.05
    row = sr.probability(TOTAL, frame, bias, tolerance=0.25, samples=[0]).rows[0]
    assert 0.45 < row.low <= 0.5 <= row.high < 0.55


def test_a_frame_with_a_row_for_each_sample():
    frame = pd.DataFrame({"age": [1.0, 5.0], "dose": [3.0, 2.0], "label": ["ill", "well"]})
    network = model([node("MatMul", "x w")], [None, 2], {"w": [[0.0, 1], [1, 0]]})
    faults = [sr.Bias(1, {"age": 1.9}), sr.Bias(1, {"Age": 1.5, "dose": 0.6})]
    rows = sr.verify(network, frame, faults, samples=[0]).rows
    assert sorted(row.verdict for row in rows) == ["falsified", "verified"]


@pytest.mark.parametrize(("kind", "sizes"), [(sr.Bias, 1), (sr.Drift, 1), (sr.Scale, [1, 10, 100])])
@pytest.mark.parametrize(
    "features", [{"s9": 5, "s4": 0.1}, {0: 0.1, -1: 5}, pd.Series({"S4": 0.1, "s9": 5})]
)
def test_each_feature_moves_by_its_own_factor(kind, sizes, features):
    data = table()
    fault = (
        sr.Shift(0).then(kind(1, features)).bound(data.sequences, feature_names=data.feature_names)
    )
    box, moves = fault.at(0.5).box(data.sequences[0]), np.array([0.05, 0, 2.5]) * sizes
    np.testing.assert_allclose(box.upper[-1] - box.lower[-1], 2 * moves, atol=1e-9)


def test_sets_of_named_features_have_short_and_distinct_labels():
    names = [f"sensor {k}" for k in range(14)]
    data = sr.Dataset(np.ones((1, 1, 14)), feature_names=names)
    faults = [sr.Bias(0.1, dict.fromkeys(names, 2)), sr.Bias(0.1, {"sensor 3": 30})]
    report = sr.verify(sr.Dense(np.ones((1, 14))), data, faults, tolerance=2.9)
    assert "bias on 14 features " in str(report)
    assert "bias features=sensor 3×30 " in str(report)
    assert [row.parameters[:13] for row in report.rows if row.verdict == "falsified"] == [
        "sensor 3 bias"
    ]
    bound = (
        faults[0].bound(data.sequences, feature_names=each) for each in (names, [*names, "a"][::-1])
    )
    assert len({each.options for each in bound}) == 2


def test_a_single_feature_may_be_named_too():
    assert verdict(TOTAL, table(), sr.SFAI(0.1, feature="s7"), tolerance=1.1) == "verified"
    assert verdict(TOTAL, table(), sr.SFAI(0.1, feature="s9"), tolerance=1.1) == "falsified"


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ("s5", "no single feature 's5'; its features are s4, s7, s9"),
        ({"s4": -1}, "factor of feature s4"),
        ({"s4": np.nan}, "factor of feature s4"),
        ({"s4": 1, 0: 2}, "given two factors"),
        ({3: 2}, "there is no feature 3"),
        ([0.5], "positions from 0 or names"),
        ({}, "positions from 0 or names"),
    ],
)
def test_bad_features(features, words):
    with pytest.raises(sr.InputError, match=words):
        verdict(TOTAL, table(), sr.Bias(1, features), tolerance=1)


@pytest.mark.parametrize(
    ("tolerance", "answer"),
    [
        # The forecast is 1, 20 and 300, and each may rise by 1, 2 and 3 or fall by half of that.
        (["0.6:1.1", "1.1:2.1", "1.6:3.1"], "verified"),
        ("3.1:1.6", "falsified"),
        ("1.6:3.1", "verified"),
        ("1.4:inf", "falsified"),
        ("inf:3.1", "verified"),
        ("101%", "verified"),
        ("99%", "falsified"),
        ("1.1+5%", "verified"),
        ("1.1+4%", "falsified"),
        ({"s7": "11%", "s9": 3.1}, "verified"),
        ({"s7": "9%", "s9": 3.1}, "falsified"),
        ({0: 1.1}, "verified"),
        (["s4=1.1", "2=2.9"], "falsified"),
    ],
)
def test_tolerances_by_side_share_and_name(tolerance, answer):
    assert verdict(FORECAST, table(), BOX, tolerance=tolerance) == answer


@pytest.mark.parametrize(("tolerance", "answer"), [("5:0", "verified"), ("0:5", "misclassified")])
def test_a_one_sided_tolerance_around_a_named_target(tolerance, answer):
    options = {"tolerance": {"rul": tolerance}, "around": "target"}
    assert verdict(TOTAL, table(rul=113), sr.Bias(0.5), **options) == answer


@pytest.mark.parametrize(
    ("tolerance", "words"),
    [
        *((bad, "finite and above 0") for bad in ("-1:2", "0:0", "inf", "1:2:3", "a", "inf%", [])),
        ({"rul": 1}, "names are s4, s7, s9"),
        ({"s4": 1}, "among 3, but the output"),
        ({1: 1}, "among 2, but the output"),
        ({"s4": 1, 0: 2}, "each output once"),
        (["s4=1", "2"], "give none a name"),
    ],
)
def test_bad_tolerances(tolerance, words):
    with pytest.raises(sr.InputError, match=words):
        verdict(TOTAL, table(), sr.Bias(1), tolerance=tolerance)


@pytest.mark.parametrize("tolerance", [{0: 0.5}, {"rul": 0.5}])
@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1]])
def test_the_one_output_of_a_sequence_is_held_at_every_step(tolerance, order):
    # A drift leaves the first step as it is, and moves the last total by 3ε.
    nodes = [node("MatMul", "x w", "totals"), node("Transpose", "totals", perm=order)]
    totals = model(nodes, [1, 4, 3], {"w": np.ones((3, 1))})
    sets = [sr.Drift(0.16), sr.Drift(0.17)]
    report = sr.verify(totals, table(), sets, tolerance=tolerance, classes=["rul"])
    assert [row.verdict for row in report.rows if row.sample == 0] == ["verified", "falsified"]


def test_the_command_line_and_a_plan_take_the_same_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(TOTAL, "m.onnx")
    FRAME.assign(rul=113).to_csv("d.csv", index=False)
    command = "verify m.onnx d.csv --id unit --time cycle --target rul --around target --perturb "
    command += "bias:1 --feature s4=0.5,s7=2 --require-pr 100 --tolerance rul="
    assert [main(f"{command}4.6:{up} --out {up}".split()) for up in (0.6, 0.4)] == [0, 3]
    assert "features=s4×0.5,s7×2 " in capsys.readouterr().out
    (tmp_path / "plan.toml").write_text(
        """version = 1\nmodel = "m.onnx"\ndata = "d.csv"\nid = "unit"\ntime = "cycle"
        [[requirement]]\nname = "Bias"\nperturb = "bias:1"\npr = 100\ntarget = "rul"
        feature = {s4 = 0.5, s7 = 2}\ntolerance = {rul = "2.3%"}"""
    )
    assert main(["signoff", "plan.toml", "--out", "out"]) == 0


def autoencoder():
    """It mixes each step with the one before, and ends in a sigmoid."""
    rng = np.random.default_rng(0)
    weights = {"W": rng.normal(size=(1, 2, 3)), "R": rng.normal(size=(1, 2, 2)) / 2}
    layers = [
        *(node("Transpose", "x", "t", perm=[1, 0, 2]), node("RNN", "t W R", "h", hidden_size=2)),
        *(node("Reshape", "h shape", "code"), node("MatMul", "code D", "z"), node("Sigmoid", "z")),
    ]
    return model(
        layers, ["n", "t", 3], weights | {"D": rng.normal(size=(2, 3)), "shape": [1, -1, 2]}
    )


@pytest.mark.parametrize(("metric", "size"), [("mae", np.abs), ("mse", np.square)])
def test_an_autoencoder_is_verified_by_its_reconstruction_error(metric, size):
    proto, x = autoencoder(), np.random.default_rng(1).random((1, 4, 3)).astype(np.float32)
    scores = [
        size(run(proto, z) - z).mean()
        for z in x
        + np.linspace(-0.2, 0.2, 41, dtype="f")[:, None, None, None] * np.float32([1, 0, 0])
    ]
    detector = sr.ReconstructionError(proto, metric)
    np.testing.assert_allclose([detector(x), detector.evaluate(x)], scores[20], 1e-5)
    for margin, answer in ((1.01, "verified"), (0.99, "falsified")):
        limit = float(margin * max(scores))
        assert scores[20] < limit
        report = sr.verify(detector, sr.Dataset(x, [0]), sr.Bias(0.2, [0]), threshold=limit)
        assert report.rows[0].verdict == answer
    assert report.claim.outputs == [f"the {metric} of y against the input"]


def test_reconstruction_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(autoencoder(), "m.onnx")
    np.savez("d.npz", x=np.array([0.5, 9.0])[:, None, None] * np.ones((4, 3)), y=[0, 1])
    command = "verify m.onnx d.npz --reconstruction mae --perturb bias:0.1 --require-accuracy 100"
    assert main([*command.split(), "--out", "a"]) == 2
    assert "--threshold" in capsys.readouterr().err
    assert main([*command.split(), "--threshold", "2", "--out", "b"]) == 0
    stream = "verify m.onnx d.npz --reconstruction mae --perturb bias:0.1 --require-pr 100"
    assert main(f"{stream} --threshold 2 --window 2 --every-step --out c".split()) == 0


def test_what_is_no_reconstruction_is_refused():
    with pytest.raises(sr.InputError, match="no reconstruction of the input"):
        sr.ReconstructionError(TOTAL)(np.ones((1, 4, 3)))
    with pytest.raises(sr.InputError, match="mae or mse"):
        sr.ReconstructionError(TOTAL, "rmse")


def test_rows_are_not_taken_for_samples_if_the_model_joins_them():
    frame = pd.DataFrame({"age": [1.0, 5.0], "dose": [3.0, 2.0]})
    with pytest.raises(sr.InputError, match="says which sample or step a row is"):
        verdict(model([node("ReduceMax", "x")], [None, 2]), frame, sr.Bias(1), tolerance=1)


def test_a_target_at_each_step_of_a_model_with_one_answer_is_named():
    total = sr.RNN([[1.0]], [[1.0]], activation="relu")
    data = sr.Dataset([np.ones((3, 1))], targets=[[1, 2, 3]])
    with pytest.raises(sr.InputError, match="give each sample one target"):
        sr.verify(total, data, sr.Bias(0.1), tolerance=1, around="target")
