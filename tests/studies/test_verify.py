import math

import numpy as np
import pytest

import starreach as sr
from starreach.engines import decide
from starreach.engines.findings import Findings
from starreach.engines.query import Outcome
from starreach.engines.settings import METHODS, Settings
from tests.networks import box_of
from tests.studies.models import Faulty, first_wins, mean_classifier, pairs, save_onnx

SWEEP = [sr.Linf(eps) for eps in (0.25, 0.75, 1.25, 1.75, 2.25)]


def verdicts(report):
    return [row.verdict for row in report.rows]


def test_pr_is_over_the_samples_that_are_right_without_noise():
    report = sr.verify(first_wins(), pairs(2, 3, 0.5, -1), sr.Linf(1))
    assert verdicts(report) == ["verified", "verified", "falsified", "misclassified"]
    assert report.rows[0].margin_lower == pytest.approx(2)
    assert (report.rows[3].label, report.rows[3].predicted) == (0, 1)
    (cell,) = report.cells
    assert cell.pr == cell.pr_upper == pytest.approx(200 / 3)
    found = report.counterexample(report.rows[2])
    assert np.abs(found - [1, 0]).max() <= 1
    assert found[0, 1] > found[0, 0]


@pytest.mark.parametrize("method", ["interval", "star", "star-lp", "deeppoly"])
def test_one_pass_never_falsifies_and_answers_every_eps_itself(method):
    report = sr.verify(first_wins(), pairs(1), SWEEP, method=method)
    assert verdicts(report) == ["verified"] * 2 + ["unknown"] * 3
    margins = [row.margin_lower for row in report.rows]
    assert margins == pytest.approx([2 - 2 * p.eps for p in SWEEP])
    assert [(cell.pr, cell.pr_upper) for cell in report.cells[1:3]] == [(100, 100), (0, 100)]


@pytest.mark.parametrize("method", METHODS)
def test_a_tie_is_not_robust(method):
    report = sr.verify(first_wins(), pairs(1), sr.Linf(1), method=method, timeout=0.05)
    # At the tie argmax still says 0, so it is no counterexample either.
    assert verdicts(report) == ["unknown"]


def test_auto_carries_answers_across_a_sweep():
    report = sr.verify(first_wins(), pairs(9, 0.1, 1), SWEEP)
    assert (
        verdicts(report)
        == ["verified"] * 5 + ["falsified"] * 5 + ["verified"] * 2 + ["falsified"] * 3
    )
    assert [row.stage for row in report.rows[:4]] == ["proof at eps 2.25"] * 4
    assert [row.stage for row in report.rows[6:9]] == ["counterexample at eps 0.25"] * 3
    for row in report.rows:
        x = pairs(9, 0.1, 1).sequences[row.sample]
        assert row.margin_lower <= x[0] - 2 * row.eps
        if row.verdict == "falsified":
            assert sr.Linf(row.eps).box(x).contains(report.counterexample(row))


def test_an_answer_crosses_to_no_other_feature():
    data = sr.Dataset([[[3.0, 2.0]]], [0])
    model = sr.Sequential(sr.GlobalAveragePool(), first_wins())
    report = sr.verify(model, data, [sr.SFAI(0.4), sr.SFAI(0.45, feature=1)])
    assert verdicts(report) == ["falsified", "verified"]


def test_a_later_proof_settles_an_unknown_row(monkeypatch):
    def only_the_middle(query, settings):
        return Outcome(1.0 if box_of(query).upper[0, 1] == 1.25 else -1.0, "test")

    monkeypatch.setattr(decide, "decide", only_the_middle)
    assert verdicts(sr.verify(first_wins(), pairs(9), SWEEP)) == ["verified"] * 3 + ["unknown"] * 2


@pytest.mark.parametrize("fault", [ZeroDivisionError("oops"), MemoryError()])
def test_an_exception_is_one_error_row(fault):
    report = sr.verify(Faulty(fault, trigger=7), pairs(2, 3, 4), sr.Linf(1))
    assert verdicts(report) == ["verified", "error", "verified"]
    assert type(fault).__name__ in report.rows[1].note
    assert type(fault).__name__ in str(report)
    assert (report.cells[0].pr, report.cells[0].pr_upper) == (pytest.approx(200 / 3), 100)


def test_a_refused_query_is_unknown_with_the_reason():
    model = Faulty(sr.UnsupportedError("the mask is undecided"), trigger=7)
    (row,) = sr.verify(model, pairs(3), sr.Linf(1)).rows
    assert (row.verdict, row.note) == ("unknown", "the mask is undecided")


def test_a_nan_bound_is_an_error(monkeypatch):
    monkeypatch.setattr(decide, "decide", lambda *_: Outcome(math.nan, "test"))
    (row,) = sr.verify(first_wins(), pairs(3), sr.Linf(1)).rows
    assert (row.verdict, row.margin_lower) == ("error", -math.inf)


def witness(query, x):
    findings = Findings(query, Settings())
    findings.replay(np.ravel(x).astype(float))
    return findings.outcome(False).counterexample


def offer(monkeypatch, x):
    """Replace the engines by one that offers x as a counterexample."""
    monkeypatch.setattr(decide, "decide", lambda q, _: Outcome(-1.0, "test", witness(q, x)))


def test_a_nan_output_falsifies_nothing(tmp_path, monkeypatch):
    model = save_onnx(tmp_path / "m.onnx", [("Log", "x", "y", {})], (1, 2))
    offer(monkeypatch, [2.0, -1.0])
    data = sr.Dataset([[2.0, 1.0], [2.0, -1.0]], [0, 0])
    assert verdicts(sr.verify(model, data, sr.Linf(3))) == ["unknown", "error"]


@pytest.mark.parametrize(("rival", "verdict"), [(1e-12, "unknown"), (1e-3, "falsified")])
def test_a_counterexample_must_change_the_softmax_too(tmp_path, monkeypatch, rival, verdict):
    model = save_onnx(tmp_path / "m.onnx", [("Softmax", "x", "y", {})], (1, 2))
    offer(monkeypatch, [0.0, rival])
    assert verdicts(sr.verify(model, pairs(0.25), sr.Linf(1))) == [verdict]


@pytest.mark.parametrize("head", ["Identity", "Softmax", "LogSoftmax"])
def test_margins_are_of_the_logits(tmp_path, head):
    model = mean_classifier(tmp_path / "m.onnx", head=head)
    report = sr.verify(model, sr.Dataset([[[5, 1]] * 3], [0]), sr.Linf(0.5))
    assert report.rows[0].margin_lower == pytest.approx(3)


@pytest.mark.parametrize("head", ["Identity", "Sigmoid"])
def test_a_single_logit(tmp_path, head):
    model = mean_classifier(tmp_path / "m.onnx", [[1], [-1]], head)
    data = sr.Dataset([[x] * 3 for x in ([5, 1], [1, 5], [1.25, 1], [1, 1.25])], [1, 0, 1, 1])
    report = sr.verify(model, data, sr.Linf(0.5), threshold=0 if head == "Identity" else None)
    assert verdicts(report) == ["verified", "verified", "falsified", "misclassified"]
    assert report.rows[1].margin_lower == pytest.approx(3)


def test_a_mean_of_sigmoids_is_a_probability():
    model = sr.Sequential(sr.Activation("sigmoid"), sr.GlobalAveragePool())
    data = sr.Dataset([[[x]] * 3 for x in (2.0, -2.0, 0.5, -0.5)], [1, 0, 1, 1])
    report = sr.verify(model, data, sr.Linf(1))
    assert verdicts(report) == ["verified", "verified", "falsified", "misclassified"]
    assert 0 < report.rows[1].margin_lower <= 1 / (1 + math.exp(-1)) - 0.5


@pytest.mark.parametrize("steps", ["time", 3])
def test_classes_at_every_step(tmp_path, steps):
    model = save_onnx(tmp_path / "m.onnx", [("MatMul", "x w", "y", {})], (1, steps, 2), w=np.eye(2))
    data = sr.Dataset([[[0, 9], [1, 0], [5, 1]]], [0])
    with pytest.raises(sr.InputError, match="`output_step=-1`"):
        sr.verify(model, data, sr.Linf(1))
    rows = [sr.verify(model, data, sr.Linf(1), output_step=t).rows[0] for t in (-1, 1)]
    assert [row.verdict for row in rows] == ["verified", "falsified"]
    assert rows[0].margin_lower == pytest.approx(2)


def test_one_logit_a_step_is_not_read_as_classes():
    with pytest.raises(sr.InputError, match="every step"):
        sr.verify(sr.Dense([[1.0, -1.0]]), sr.Dataset(np.ones((2, 2, 2)), [0, 1]), sr.Linf(1))


def test_regression_around_the_output_and_the_target():
    model, data = sr.Dense([[1.0, 1.0]]), sr.Dataset([[1.0, 2.0]] * 3, targets=[3.0, 3.4, 4.0])
    report = sr.verify(model, data, [sr.Linf(0.2), sr.Linf(0.3)], tolerance=0.5)
    assert verdicts(report) == ["verified", "falsified"] * 3
    assert report.rows[0].margin_lower == pytest.approx(0.1)
    report = sr.verify(model, data, sr.Linf(0.2), tolerance=0.5, around="target")
    assert verdicts(report) == ["verified", "falsified", "misclassified"]
    assert model(report.counterexample(report.rows[1])) < 2.9


def test_a_tolerance_for_each_output_at_every_step():
    model, data = sr.Dense([[1.0, 0.0], [0.0, 10.0]]), sr.Dataset(np.ones((1, 3, 2)))
    found = [sr.verify(model, data, sr.Linf(0.1), tolerance=t) for t in ([0.2, 2], [2, 0.2])]
    assert [verdicts(report) for report in found] == [["verified"], ["falsified"]]


def test_a_general_property():
    # y₀ > 1 or y₁ > 1
    either = sr.Property(np.eye(2), np.array([-1.0, -1.0]), np.array([0, 0]))
    data = sr.Dataset([[3.0, 0.0], [0.0, 3.0], [1.25, 1.25], [0.0, 0.0]])
    report = sr.verify(first_wins(), data, sr.Linf(0.5), prop=either)
    assert verdicts(report) == ["verified", "verified", "falsified", "misclassified"]


def test_notes_on_noise_that_is_none():
    clips = [[0.5, 0.0], [0.0, 0.0]]
    data = sr.Dataset(clips, [0, 0], sample_rate=8000, pcm_steps=[2.0**-15] * 2)
    report = sr.verify(first_wins(), data, [sr.Decibel(-90), sr.Decibel(-80)], timeout=0.05)
    notes = [row.note for row in report.rows]
    assert "PCM" in notes[0]
    assert notes[1] == ""
    assert all("radius is 0" in note for note in notes[2:])
    assert "PCM" in str(report)


def test_the_mapping_is_shown_and_chance_is_warned_of():
    data = sr.Dataset([[1.0, 0.0], [0.0, 1.0]] * 3, ["yes", "no"] * 3)
    with pytest.warns(UserWarning, match="near chance"):
        report = sr.verify(first_wins(), data, sr.Linf(0.1), classes="no,yes")
    assert "no -> 0, yes -> 1" in str(report)
    assert math.isnan(report.cells[0].pr)
    report = sr.verify(first_wins(), data, sr.Linf(0.1), classes="yes,no", samples=[1, 4])
    assert [(row.sample, row.class_name, row.verdict) for row in report.rows] == [
        (1, "no", "verified"),
        (4, "yes", "verified"),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metod": "star"}, "unknown option 'metod'"),
        ({"jobs": 0}, "jobs"),
        ({"jobs": None}, "jobs"),
        ({"timeout": None}, "timeout"),
        ({"depth": 1.5}, "whole number"),
        ({"tolerance": "a"}, "tolerance"),
        ({"samples": [5]}, "among 0 to 0"),
        ({"tolerance": 0}, "tolerance"),
        ({"tolerance": [1, 2, 3]}, "3 tolerances"),
        ({"tolerance": 1, "around": "target"}, "target has the shape"),
        ({"prop": sr.Property.classified_as(0, 3)}, "about 3 outputs"),
        ({"prop": sr.Property(np.eye(2), np.zeros(2), np.array([1, 0]))}, "clauses"),
        ({"output_step": 5}, "no output step 5"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(sr.InputError, match=cause):
        sr.verify(first_wins(), pairs(1), sr.Linf(0.1), **options)


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_mask_chooses_samples(kind):
    mask = kind([False, False, True])
    report = sr.verify(first_wins(), pairs(1, 2, 3), sr.Linf(1), samples=mask)
    assert [row.sample for row in report.rows] == [2]
    assert report.notes == ["the table counts only 1 of 3 samples"]


@pytest.mark.parametrize("samples", [1, [3], [0.5], [True], "0:2", slice(0, 2, 0)])
def test_unusable_samples_are_named(samples):
    with pytest.raises(sr.InputError, match="among 0 to 2"):
        sr.verify(first_wins(), pairs(1, 2, 3), sr.Linf(1), samples=samples)


def test_a_layout_that_swaps_time_and_features_warns_where_that_matters(recwarn):
    model, x = sr.case_studies.model_path("vowels_lstm"), sr.case_studies.vowels().sequences[0]
    options = {"data": sr.Dataset([x[:5].T], [0]), "layout": "bft", "method": "interval"}
    for perturbation, warned in (sr.Linf(0.01), False), (sr.MFAI(0.01), True):
        sr.verify(model, perturbations=perturbation, **options)
        assert any("take steps for features" in str(w.message) for w in recwarn) == warned


def test_a_table_s_columns_are_shown_in_the_order_that_is_used(tmp_path):
    model, table = mean_classifier(tmp_path / "m.onnx"), tmp_path / "d.csv"
    table.write_text("id,subject,b,a,label\n" + "0,7,1,3,0\n" * 4)
    with pytest.raises(sr.InputError, match="columns are subject, b, a, and `features=`"):
        sr.verify(model, table, sr.Linf(0.1))
    report = sr.verify(model, sr.load_dataset(table, features="a,b"), sr.Linf(0.1))
    assert "features: a, b" in repr(report)


def test_data_of_the_wrong_kind_is_told_what_to_do():
    model = sr.case_studies.model_path("vowels_lstm")
    with pytest.raises(sr.InputError, match=r"`MFCC\.before`"):
        sr.verify(model, sr.Dataset([np.ones(300)], sample_rate=8000), sr.Decibel(-80))
    with pytest.raises(sr.InputError, match=r"not \[1, 5, 12\]; leave out"):
        sr.verify(model, np.ones((2, 1, 5, 12)), sr.Linf(0.1))
