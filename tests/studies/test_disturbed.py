"""Disturbances through `verify`, `radius`, the command line and the reports."""

import base64
import io
import itertools
import re
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
import soundfile

import starreach as sr
from starreach import cli
from starreach.engines.settings import METHODS
from tests.perturbations import definitions as d
from tests.studies.models import save_onnx

RNG = np.random.default_rng(0)
CLIP = (0.5 * np.sin(np.arange(16)) + 0.1 * RNG.normal(size=16)).astype(np.float32)
SERIES, FAN = RNG.normal(size=(8, 2)).astype(np.float32), -RNG.normal(size=11)
BASES = {x.ndim: RNG.normal(size=(2, *x.shape)) for x in (CLIP, SERIES)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By the sample's number of axes: one small tanh network, with three classes."""
    rng, folder = np.random.default_rng(10), tmp_path_factory.mktemp("models")
    weights = {
        "w": rng.normal(size=(16, 6)) / 2,
        "b": 2 * rng.normal(size=6),
        "v": rng.normal(size=(6, 3)),
    }
    nodes = [
        ("Flatten", "x", "flat", {}),
        ("Gemm", "flat w b", "z", {}),
        ("Tanh", "z", "h", {}),
        ("MatMul", "h v", "y", {}),
    ]
    return {
        x.ndim: save_onnx(folder / f"{x.ndim}.onnx", nodes, (1, *x.shape), **weights)
        for x in (CLIP, SERIES)
    }


def margins(path, x, points):
    """The clean answer's logit over its best rival's, in onnxruntime."""
    session = onnxruntime.InferenceSession(path)
    y = np.array([session.run(None, {"x": np.float32(p)[None]})[0][0] for p in (x, *points)])
    label = y[0].argmax()
    return y[1:, label] - np.delete(y[1:], label, axis=1).max(axis=1)


def dataset(path, x):
    label = int(sr.load_model(path)(x[None]).argmax())
    return sr.Dataset([x], [label], class_names="abc", sample_rate=d.RATE if x.ndim == 1 else None)


def options(x):
    return {"layout": "bt" if x.ndim == 1 else "btf"}


SETS = {
    "gain": (CLIP, lambda e: [d.gain(e)]),
    "mix": (CLIP, lambda e: [d.mix(e, FAN)]),
    "hum": (CLIP, lambda e: [d.hum(e, 700)]),
    "eq": (CLIP, lambda e: [d.eq(e, 1200)]),
    "echo": (CLIP, lambda e: [d.echo(e, 0.25)]),
    "gain+mix": (CLIP, lambda e: [d.gain(1), d.mix(e, FAN)]),
    "mix+gain": (CLIP, lambda e: [d.mix(-30, FAN), d.gain(e)]),
    "db+gain": (CLIP, lambda e: [d.decibel(-70), d.gain(e)]),
    "bias": (SERIES, lambda e: [d.bias(e)]),
    "scale": (SERIES, lambda e: [d.scale(e)]),
    "drift": (SERIES, lambda e: [d.drift(e)]),
    "directions": (SERIES, lambda e: [d.directions(e, BASES[2])]),
    "star": (SERIES, lambda e: [d.triangle(e, -BASES[2])]),
}


@pytest.mark.parametrize("name", SETS)
def test_a_radius_agrees_with_dense_points_in_onnxruntime(models, name):
    x, stages = SETS[name]
    path, rng = models[x.ndim], np.random.default_rng(1)
    guess = d.chain(*stages(-20 if name.endswith(("mix", "hum", "echo")) else 0.5))[0]
    radii = sr.radius(path, dataset(path, x), guess, precision=0.05, **options(x))
    (row,) = radii.rows
    assert row.verdict == "tight", row.note

    def least(eps):
        draw = d.chain(*stages(eps))[1]
        return margins(path, x, [draw(x, rng) for _ in range(1500)]).min()

    assert least(row.proved) > 0 > least(guess.at(row.refuted).scaled(1.1).eps)
    found, box = radii.counterexample(row)[0], guess.at(row.refuted).box(x, d.RATE)
    assert margins(path, x, [found]) <= 0
    assert np.allclose(found, np.clip(found, box.lower, box.upper), rtol=1e-6)
    assert row.parameters
    assert row.becomes in set("abc") - {row.class_name}


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_bounds_every_kind_of_set(models, method, arithmetic):
    path, rng = models[1], np.random.default_rng(2)
    for stages in (
        [d.mix(-40, FAN), d.gain(0.1), d.hum(-40, 700), d.decibel(-70)],
        [d.linf(1e-4), d.eq(0.1, 1200)],
        [d.triangle(0.003, BASES[1])],
    ):
        kind, draw = d.chain(*stages)
        given = {"method": method, "arithmetic": arithmetic, **options(CLIP)}
        (row,) = sr.verify(path, dataset(path, CLIP), kind, **given).rows
        assert row.verdict == "verified", row.note
        assert row.margin_lower <= margins(path, CLIP, [draw(CLIP, rng) for _ in range(50)]).min()


def running_mean():
    """Class 0 while the first feature's mean is above the second's."""
    return sr.Sequential(sr.GlobalAveragePool(), sr.Dense(np.eye(2)))


@pytest.mark.parametrize("method", ["auto", "star"])
def test_whole_radii_are_those_of_brute_force(method):
    x = np.c_[[0, 1, 0, 2, 4, 1, 3, 0], np.full(8, 0.55)]
    cases = {
        "shift": lambda k: [d.shifted(x, k), d.shifted(x, -k)],
        "drop": lambda k: [d.dropped(x, lost) for lost in itertools.combinations(range(1, 8), k)],
    }
    for row in sr.radius(
        running_mean(), sr.Dataset([x], [0]), [sr.Shift, sr.Drop], method=method
    ).rows:
        fails = [any(y[:, 0].mean() < 0.55 for y in cases[row.perturbation](k)) for k in range(8)]
        assert (row.proved + 1, row.refuted, row.verdict) == (fails.index(True),) * 2 + ("tight",)
        assert row.parameters.startswith(row.perturbation)


def test_a_union_is_not_proved_while_a_member_is_open():
    x = np.c_[[1.0, 0, 0, 0.3], np.full(4, 0.1)]
    # Only the shift to earlier steps can fail, and only with the bias at an end of its range.
    model, data, kind = running_mean(), sr.Dataset([x], [0]), sr.Shift(1).then(sr.Bias(0.03))
    assert sr.verify(model, data, kind, method="star").rows[0].verdict == "unknown"
    (row,) = sr.verify(model, data, kind).rows
    assert re.fullmatch(
        r"shift -1 \(earlier\), feature 0 bias -0.0\d+, feature 1 .*", row.parameters
    )
    assert sr.verify(model, data, kind.at(0.02)).rows[0].margin_lower == pytest.approx(0.01)
    assert sr.verify(model, data, kind.at(0.02), timeout=1e-9).rows[0].verdict == "unknown"


def loud_enough(tmp_path):
    """Class 0 while the first sample is above 0.275, which a gain of -5.19 dB takes it to."""
    weights = {"w": np.outer(np.eye(800)[0], [1, 0]), "b": [0, 0.275]}
    path = save_onnx(tmp_path / "m.onnx", [("Gemm", "x w b", "y", {})], (1, 800), **weights)
    clip = 0.5 * np.cos(np.arange(800) * np.pi / 4)
    return path, sr.Dataset([clip], [0], class_names=["yes", "no"], sample_rate=d.RATE)


def test_a_sweep_settles_other_eps_and_says_what_went_wrong(tmp_path):
    report = sr.verify(*loud_enough(tmp_path), [sr.Gain(eps) for eps in (1, 2, 5, 5.2, 6, 7, 9)])
    assert [row.verdict for row in report.rows] == ["verified"] * 3 + ["falsified"] * 4
    assert sum(" at eps " in row.stage for row in report.rows) >= 2
    for row in report.rows[3:]:
        gain = float(re.fullmatch(r"gain (\S+) dB", row.parameters)[1])
        assert -row.eps <= gain <= -5.19
        assert report.counterexample(row)[0, 0] == pytest.approx(0.5 * 10 ** (gain / 20), rel=1e-3)
        assert row.becomes == "no"


@dataclass(frozen=True)
class Unruly(sr.Perturbation):
    """Its sets do not grow with ε, so no answer may be carried over."""

    name = "unruly"
    description = sr.Description(title="Unruly", axis="ε (notches)", unit="notches")
    eps: float

    def disturb(self, signal, sample):
        return signal * sr.Parameter("factor", 0.1 if self.eps == 2 else 0.9, 1)


def test_a_kind_of_your_own_is_trusted_no_further_than_its_sets_and_is_stored(tmp_path):
    model, data = loud_enough(tmp_path)
    sr.verify(model, data, sr.Gain(1), out=tmp_path / "out")
    sr.verify(model, data, [Unruly(eps) for eps in (1, 2, 3)], out=tmp_path / "out")
    report = sr.load_report(tmp_path / "out")
    assert [row.verdict for row in report.rows[1:]] == ["verified", "falsified", "verified"]
    assert [line[:2] for line in report.table().rows[:2]] == [
        ["gain", "1 dB"],
        ["Unruly", "1 notches"],
    ]
    assert report.plot_pr().axes[1].get_xlabel() == "ε (notches)"


def test_a_radius_reads_as_a_signal_to_noise_ratio(tmp_path):
    model, data = loud_enough(tmp_path)
    radii = sr.radius(model, data, sr.Mix(-30, -data.sequences[0]), precision=0.001)
    words = re.search(r"holds down to (\S+) dB SNR, fails at ([\d.]+)", str(radii))
    assert 6.95 > float(words[1]) > -20 * np.log10(0.45) > float(words[2]) > 6.92
    assert "dB turns yes into no" in radii.table(by_sample=True).to_text()


def test_the_page_plays_both_clips(tmp_path):
    model, data = loud_enough(tmp_path)
    report = sr.verify(model, data, sr.Gain(6))
    page = report.to_html()
    sounds = re.findall(r'<audio controls src="data:audio/wav;base64,(.*?)"', page)
    clean, disturbed = (soundfile.read(io.BytesIO(base64.b64decode(s)))[0] for s in sounds)
    assert np.allclose(clean, data.sequences[0], atol=1e-4)
    assert np.allclose(disturbed, report.counterexample(report.rows[0])[0], atol=1e-4)
    assert "<script" not in page
    assert "dB turns yes into no" in page
    levels = report.plot_spectrograms().axes[0].images[0].get_array()[:, 10]
    assert (levels.argmax() * 4000 / (len(levels) - 1), round(levels.max())) == (1000, -6)


def spans(figure, verdict):
    (drawn,) = (each for each in figure.axes[0].collections if each.get_label() == verdict)
    return np.array([[*path.vertices.min(0), *path.vertices.max(0)] for path in drawn.get_paths()])


def test_the_parts_of_a_range_lie_on_either_side_of_the_boundary(tmp_path):
    model, data = loud_enough(tmp_path)
    figure, edge = sr.plot_parts(model, data, sr.Gain(12)), 20 * np.log10(0.55)
    assert edge - 0.2 < spans(figure, "refuted")[:, 2].max() < edge
    assert edge < spans(figure, "proved")[:, 0].min() < edge + 0.2
    # The first sample moves by 0.5·a·sin φ.
    figure = sr.plot_parts(model, data, sr.Hum(0), timeout=60)
    areas = {}
    for verdict, sign in (("proved", 1), ("refuted", -1), ("open", 0)):
        low, start, high, end = spans(figure, verdict).T
        areas[verdict] = ((high - low) * (end - start)).sum() / (40 * 360)
        for level, phase in ((low, start), (low, end), (high, start), (high, end)):
            assert (sign * (10 ** (level / 20) * np.sin(np.radians(phase)) + 0.45) >= 0).all()
    assert sum(areas.values()) == pytest.approx(1)
    assert areas["open"] < 0.01 < areas["refuted"]
    with pytest.raises(sr.InputError, match=r"gain\+hum has 3"):
        sr.plot_parts(model, data, sr.Gain(1).then(sr.Hum(0)))


def test_output_ranges_follow_the_parameters_and_not_their_box():
    model, data = sr.Dense([[1.0, -1.0], [1.0, 1.0]]), sr.Dataset([[[1.0, 3.0]]], [1])
    kind = sr.Directions(1, [[[1, 1]]]).then(sr.Shift(1))
    figure = sr.plot_output_ranges(model, data, kind, output_step=0)
    rival, own = (lines.get_segments()[0][:, 1] for lines in figure.axes[0].collections)
    assert np.allclose([rival, own], [[-2, -2], [2, 6]])


def test_output_ranges_are_those_of_the_clipped_audio():
    model, data = sr.Dense(np.eye(2)), sr.Dataset([[0.8, 0.1]], [0], sample_rate=d.RATE)
    figure = sr.plot_output_ranges(model, data, sr.Gain(20 * np.log10(2)))
    ranges = sorted(lines.get_segments()[0][:, 1].tolist() for lines in figure.axes[0].collections)
    assert np.allclose(ranges[0], [0.05, 0.2])
    assert ranges[1][0] <= 0.4 < 1 <= ranges[1][1] < 1.4  # Unclipped, it would reach 1.6.


def test_the_command_line_spells_chains_and_resumes_by_recording(tmp_path, monkeypatch, capsys):
    model, data = loud_enough(tmp_path)
    monkeypatch.chdir(tmp_path)
    soundfile.write("clip.wav", data.sequences[0], d.RATE)
    (tmp_path / "clips.csv").write_text("path,label\nclip.wav,0\n")

    def run(words, noise, rate=d.RATE):
        soundfile.write("fan.wav", noise, rate)
        status = cli.main(["verify", model, "clips.csv", "--out", "out", *words.split()])
        return status, capsys.readouterr().err

    chain = "--perturb Gain:1dB+mix --noise fan.wav --eps -3"
    assert run(chain, data.sequences[0])[0] == run(chain, -data.sequences[0])[0] == 0
    rows = sr.load_report("out").rows
    assert sorted(row.verdict for row in rows) == ["falsified", "verified"]
    assert sr.Gain(1).then(sr.Mix(-3, "fan.wav")).options in {row.options for row in rows}
    for words, rate, message in (
        (f"{chain} --offsets soon", d.RATE, "--offsets takes seconds or all"),
        ("--perturb mix --eps -3", d.RATE, "needs --noise FILE"),
        ("--perturb gain+hum --eps -3", d.RATE, "as in gain:3+hum"),
        ("--perturb hum:-3 --hz 50 4100", d.RATE, "above half the sample rate"),
        ("--perturb gain:3 --hz 60", d.RATE, "--hz applies only to --perturb hum"),
        ("--perturb bias:1 --feature 0,3", d.RATE, "no feature 3"),
        ("--perturb shift:1 drop:2", d.RATE, "limit of 100,000"),
    ):
        status, error = run(words, FAN / 9, rate)
        assert (status, error.count("\n"), message in error) == (2, 1, True), error
