"""`probability` and graded answers, against closed forms and dense grids in onnxruntime."""

from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
from scipy.integrate import quad
from scipy.stats import binomtest, truncnorm

import starreach as sr
from starreach import cli
from starreach.engines.branching.partition import Partition
from starreach.perturbations.distribution import Mass
from starreach.properties import decisions
from starreach.studies.replays import Replayer
from tests.networks import heuristics
from tests.studies.models import save_onnx

RATE = 8000
TWO_LOGITS = sr.Dense(np.eye(2)), sr.Dataset([[3.0, 1.0]], [0])
#: The two logits meet at 1, so this fails on a quarter of its range.
CLOSING = sr.Directions(2, [[-1.0, 1.0]])


@pytest.fixture
def loud_enough(tmp_path):
    """The class is 0 while the clip's first sample, which is 0.5, stays above 0.275."""
    weights = {"w": np.outer(np.eye(64)[0], [1, 0]), "b": [0, 0.275]}
    path = save_onnx(tmp_path / "m.onnx", [("Gemm", "x w b", "y", {})], (1, 64), **weights)
    return path, sr.Dataset([0.5 * np.cos(np.arange(64) * np.pi / 4)], [0], sample_rate=RATE)


def assert_brackets(row, exact):
    assert row.verdict == "tight", row.note
    assert row.low <= exact <= row.high <= 1.01 * row.low
    assert row.estimate == row.failed_draws / row.draws
    assert (row.estimate_low, row.estimate_high) == pytest.approx(
        tuple(binomtest(row.failed_draws, row.draws).proportion_ci())
    )
    assert binomtest(row.failed_draws, row.draws, exact).pvalue > 1e-5


SIGNS = np.repeat([-1.0, 1.0, 1.0], 64)
#: For each set, the probability that the first sample falls by 0.225. The clip's RMS is 0.5 / √2.
CLOSED_FORMS = {
    "a gain is uniform in decibels": (sr.Gain(12), (12 + 20 * np.log10(0.55)) / 24),
    "a level is uniform in amplitude": (sr.Mix(0, SIGNS), (1 - 0.45 * 2**0.5) / 3),
    "a hum has a uniform phase": (
        sr.Hum(0),
        quad(lambda a: np.arccos(0.45 / a), 0.45, 1)[0] / np.pi,
    ),
    "shifts are equally likely": (sr.Shift(2), 3 / 5),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_the_bracket_holds_the_closed_form(loud_enough, name):
    perturbation, exact = CLOSED_FORMS[name]
    assert_brackets(sr.probability(*loud_enough, perturbation, timeout=120).rows[0], exact)


def test_a_normal_distribution_ends_at_three_deviations():
    (row,) = sr.probability(*TWO_LOGITS, CLOSING, distribution="normal").rows
    assert_brackets(row, truncnorm.sf(1.5, -3, 3))


def test_box_noise_is_uniform_on_its_box():
    assert_brackets(sr.probability(*TWO_LOGITS, sr.Linf(2), timeout=120).rows[0], 1 / 8)


def test_a_proof_of_the_whole_set_gives_exactly_zero():
    wide = sr.Dense(np.eye(2, 100)), sr.Dataset([np.r_[3.0, np.ones(99)]], [0])
    for query in (*TWO_LOGITS, CLOSING.at(0.9)), (*wide, sr.Linf(0.9)):
        (row,) = sr.probability(*query).rows
        assert (row.verdict, row.low, row.high, row.estimate) == ("tight", 0, 0, 0)


@pytest.mark.parametrize(
    ("perturbation", "reason"),
    [
        (sr.L2(2), "lies in a ball"),
        (sr.Linf(1).then(sr.Scale(0.5)), "scaled, filtered or clipped"),
        (sr.UserStar(sr.Star([3, 1], np.eye(2), [[1, 1], [-1, 0], [0, -1]], [1, 1, 1])), "tied by"),
    ],
)
def test_a_set_with_no_distribution_is_refused(perturbation, reason):
    (row,) = sr.probability(*TWO_LOGITS, perturbation, layout="bf").rows
    assert (row.verdict, row.low, row.high, row.estimate) == ("unknown", 0, 1, None)
    assert reason in row.note


def test_bad_options_are_refused():
    with pytest.raises(sr.InputError, match="uniform or normal"):
        sr.probability(*TWO_LOGITS, CLOSING, distribution="cauchy")


def test_draws_that_contradict_a_bracket_take_it_away():
    with patch.object(Partition, "bracket", lambda _: Mass(0.0, 0.0)):
        (row,) = sr.probability(*TWO_LOGITS, CLOSING).rows
    assert (row.verdict, row.low, row.high) == ("unknown", 0, 1)
    assert "outside the proved bracket" in row.note


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


PLAIN, SIGMOID = {"logits": True, "head": None}, {"head": "sigmoid", "sigmoid_error": 0.02}
RULES = [
    decisions.TopK(scores=4, **PLAIN),
    decisions.TopK(scores=4, k=2, **PLAIN),
    decisions.TopK(scores=40, k=3, **PLAIN),
    decisions.TopK(scores=3, logits=True, **SIGMOID),
    decisions.NeverTop(scores=3, barred=1, logits=True, **SIGMOID),
    decisions.Accepted(scores=3, threshold=0.7, exclusive=False, logits=False, **SIGMOID),
    *(
        decisions.Detector(
            scores=1, off=0.3, on=0.6, stream=stream, by_default=False, logits=True, **SIGMOID
        )
        for stream in (False, True)
    ),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_each_way_to_fail_breaks_the_goal_however_the_sigmoid_rounds(rule):
    rng, steps, sure = np.random.default_rng(0), 3 if getattr(rule, "stream", False) else 1, 0
    shown = sigmoid if rule.head else np.asarray
    for _ in range(20):
        clean = shown(3 * rng.normal(size=(steps, rule.scores)))
        classes = rule.decide(clean)
        if isinstance(rule, decisions.NeverTop | decisions.Detector):
            classes = classes * isinstance(rule, decisions.Detector) * (classes > 0)
        held = decisions.ExpectedClasses(classes, np.ones(steps, bool), clean)
        ways = rule.failures(held, np.arange(clean.size), clean.size)
        for z in 3 * rng.normal(size=(60, clean.size)):
            atoms = ways.weight @ (z if rule.logits else shown(z)) + ways.bias
            if ways.clause_margins(-atoms).min() < 0:
                sure += 1
                for errors in rng.choice([-1, 1], (4, clean.size)) * rule.sigmoid_error:
                    assert rule.broken(held, shown(z) + errors)
    assert sure > 100


@pytest.fixture(scope="module")
def spotter(evidence):
    """A GRU behind a front end under an equaliser, and its grid's share of failures."""
    path, rate = evidence / "zoo/kws_wave_torchstft_gru.onnx", {"sample_rate": RATE}
    x = np.load(path.with_suffix(".npz"))["x"][0][0]
    session, is_high = onnxruntime.InferenceSession(path), np.fft.rfftfreq(len(x), 1 / RATE) >= 1500

    def output(low, high):
        y = np.fft.irfft(np.fft.rfft(x) * 10 ** (np.where(is_high, high, low) / 20))
        return session.run(None, {session.get_inputs()[0].name: y[None].astype(np.float32)})[0]

    levels = np.linspace(-6, 6, 161)[1::2]
    changes = np.array([np.abs(output(a, b) - output(0, 0)).max() for a in levels for b in levels])
    tolerance = float(np.quantile(changes, 0.8))
    query = path, sr.Dataset([x]), sr.Equaliser(6, [1500])
    return (
        query,
        {"tolerance": tolerance, "full_scale": np.inf, **rate},
        (changes > tolerance).mean(),
    )


@pytest.mark.parametrize("jobs", [1, 2])
def test_the_bracket_holds_a_dense_grids_share(spotter, jobs):
    query, options, share = spotter
    (row,) = sr.probability(*query, precision=0.1, timeout=120, jobs=jobs, **options).rows
    assert row.verdict == "tight"
    assert row.low < share < row.high


@pytest.mark.parametrize(
    "goal", [{"never": 1}, {"never": 1, "average": 2}, {"every_step": True, "threshold": (0.4, 1)}]
)
@pytest.mark.filterwarnings("ignore:.*no labels")
def test_a_stream_fails_if_any_step_does(goal):
    """The score is the sample, and each goal breaks at a gain that is known."""
    x = [0.2, 0.8, 0.6, 0.1] if "never" in goal else [0.2, 1.6, 0.6, 0.1]
    stream, data = sr.Stream(sr.Dense([[1.0]]), 1), sr.Dataset([x], sample_rate=RATE)
    options = {"threshold": 1.0, "sample_rate": RATE, "full_scale": np.inf} | goal
    edge = 0.4 / 0.6 if "every_step" in goal else 0.7 if "average" in goal else 0.8
    exact = (6 + 20 * np.log10(edge)) / 12
    assert_brackets(sr.probability(stream, data, sr.Gain(6), **options).rows[0], exact)


def test_a_quantised_model_gets_its_bracket_by_enumeration(tmp_path):
    pytest.importorskip("ai_edge_litert")
    from tests.importers import tflite_files

    path = tmp_path / "m.tflite"
    tflite_files.perceptron(path, (1, 2), [np.eye(2)], [np.zeros(2)], step=0.05, float_ends=True)
    model, data = sr.load_model(path), TWO_LOGITS[1]
    wins = [np.diff(model([[3 - t, 1 + t]]))[0, 0] < 0 for t in np.linspace(-2, 2, 2001)[1::2]]
    (row,) = sr.probability(model, data, CLOSING, timeout=120).rows
    assert row.verdict == "tight", row.note
    assert row.low - 0.001 <= 1 - np.mean(wins) <= row.high + 0.001
    (row,) = sr.probability(model, data, CLOSING.at(0.5), timeout=120).rows
    assert (row.verdict, row.high) == ("tight", 0)


def test_the_method_test_decides_finite_sets_and_only_estimates_others(loud_enough):
    gain, shift = sr.probability(*loud_enough, [sr.Gain(12), sr.Shift(2)], method="test").rows
    assert (gain.verdict, gain.low, gain.high) == ("unknown", 0, 1)
    assert 0.2 < gain.estimate < 0.4
    assert_brackets(shift, 3 / 5)


def blind():
    """Hide every failure, so that a query which has some stays open."""
    none = {"violates": lambda *_: False, "failing": lambda _, x: np.zeros(len(x), bool)}
    return patch.multiple(Replayer, **none)


def test_the_proved_share_is_under_a_dense_grids(spotter):
    query, options, share = spotter
    with blind():
        report = sr.verify(*query, timeout=2, **options)
    (row,) = report.rows
    assert row.verdict == "unknown"
    assert 0.5 < row.proved_share < 1 - share + 0.003  # That is the grid's own error.
    words = f"of the range is proved, and {row.draws:,} draws found no failure"
    assert words in str(report)
    assert words in report.to_html()
    assert (report.cells[0].pr, report.cells[0].unknown) == (0, 1)


@pytest.mark.parametrize("name", list(CLOSED_FORMS)[:3])
def test_the_proved_share_counts_units_contraction_and_every_stretch(loud_enough, name):
    perturbation, failing = CLOSED_FORMS[name]
    with blind():
        (row,) = sr.verify(*loud_enough, perturbation, timeout=2).rows
    assert 0.95 - failing < row.proved_share < 1 - failing


def test_only_an_unknown_row_is_graded():
    rows = sr.verify(*TWO_LOGITS, [CLOSING.at(0.5), CLOSING]).rows
    assert [(row.stage, row.proved_share, row.draws) for row in rows] == [
        ("star", None, None),
        ("sampling", None, None),
    ]


def test_a_query_that_one_pass_proves_draws_nothing():
    with patch.object(Replayer, "failing", side_effect=AssertionError):
        assert sr.verify(*TWO_LOGITS, CLOSING.at(0.5)).rows[0].verdict == "verified"


def test_a_folder_resumes_and_keeps_its_distribution(tmp_path):
    data = sr.Dataset([[3.0, 1.0], [2.0, 1.0], [0.0, 1.0]], [0, 0, 0])
    ask = TWO_LOGITS[0], data, CLOSING
    with heuristics(estimate_share=1.0):
        first = sr.probability(*ask, out=tmp_path, timeout=0.05)
    assert [row.verdict for row in first.rows] == ["unknown", "unknown", "misclassified"]
    second = sr.probability(*ask, out=tmp_path, timeout=60, jobs=2)
    assert [row.verdict for row in second.rows] == ["tight", "tight", "misclassified"]
    assert [round(row.low, 2) for row in second.rows[:2]] == [0.25, pytest.approx(0.375, abs=0.01)]
    loaded = sr.load_report(tmp_path)
    assert isinstance(loaded, sr.Probabilities)
    assert loaded.rows == second.rows == sr.probability(*ask, out=tmp_path, timeout=60).rows
    assert TWO_LOGITS[0](loaded.counterexample(loaded.rows[0])).argmax() == 1
    assert "independent and uniform" in str(loaded)
    assert "proved high" in loaded.to_html()
    with pytest.raises(sr.InputError, match="another distribution"):
        sr.probability(*ask, out=tmp_path, distribution="normal")
    with pytest.raises(sr.InputError, match="another command"):
        sr.verify(*ask, out=tmp_path)


def test_the_command_line(loud_enough, tmp_path, capsys):
    model, data = loud_enough
    np.savez(tmp_path / "clips.npz", x=np.array(data.sequences), y=[0])
    words = [
        str(model),
        str(tmp_path / "clips.npz"),
        "--perturb",
        "gain:12",
        "--sample-rate",
        "8000",
    ]
    out = ["--out", str(tmp_path / "out")]
    assert cli.main(["probability", *words, "--distribution", "normal", *out]) == 0
    (row,) = sr.load_report(tmp_path / "out").rows
    assert_brackets(row, truncnorm.cdf(5 * np.log10(0.55), -3, 3))
    assert "proved low" in capsys.readouterr().out
    assert cli.main(["report", out[1]]) == 0
