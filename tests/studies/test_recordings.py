"""Recordings that are decided in pieces, against loops that use no part of starreach."""

import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile

import starreach as sr
from starreach.claims import pieces
from starreach.perturbations.conversion import input_set
from starreach.results.steps import count_wakes, decoded, encoded, wakes_an_hour
from starreach.studies import recordings
from tests.importers.oracles import model, node

RATE = 100
RNG = np.random.default_rng(3)
CLIP = (0.3 * np.sin(np.arange(600) / 9) * RNG.uniform(0.2, 1, 600)).astype(np.float32)
W, R = RNG.normal(size=(4, 3)) + 1, 0.5 * RNG.normal(size=(3, 3))
GAINS = 10 ** (np.linspace(-2, 2, 41) / 20)


def detector(stateful):
    """One probability for four samples, from a state that lasts or else from none."""
    nodes = [node("MatMul", "x W", "a"), node("Tanh", "a", "h_out")]
    ports = {"outputs": {"y": [1, 1]}}
    if stateful:
        nodes[1:] = [
            node("MatMul", "h_in R", "b"),
            node("Add", "a b", "c"),
            node("Tanh", "c", "h_out"),
        ]
        ports = {"inputs": {"h_in": [1, 3]}, "outputs": {"y": [1, 1], "h_out": [1, 3]}}
    nodes += [node("MatMul", "h_out D", "z"), node("Sigmoid", "z")]
    weights = {"W": W, "D": np.array([[1.0], [0.7], [0.4]])} | ({"R": R} if stateful else {})
    return model(nodes, [1, 4], weights, **ports)


def decisions(stateful, x, hop=2, pad=0, average=1, band=(0.7, 0.7), state=None):
    session = onnxruntime.InferenceSession(detector(stateful).SerializeToString())
    x, scores, decided = np.r_[np.zeros(pad), x].astype(np.float32), [], [0]
    feeds = {"h_in": np.zeros((1, 3), np.float32) if state is None else state} if stateful else {}
    for start in range(0, len(x) - 3, hop):
        y, *new = session.run(None, {"x": x[None, start : start + 4], **feeds})
        feeds = dict(zip(feeds, new, strict=True))
        scores.append(float(y.item()))
        mean = np.mean(scores[-average:])
        decided.append(1 if mean > band[1] else 0 if mean <= band[0] else decided[-1])
    return np.array(decided[1:])


def verify(stateful, kind=None, hop=2, pad=0, x=CLIP, **options):
    stream = sr.Stream(sr.load_model(detector(stateful)), 4, hop, pad, layout="bt")
    options = {"threshold": 0.7, "timeout": 60, "sample_rate": RATE} | options
    return sr.verify(stream, sr.Dataset([x], sample_rate=RATE), kind or sr.Gain(2), **options)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_WINDOWS", 12)


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize(
    ("hop", "pad", "average", "band"),
    [(2, 0, 1, (0.7, 0.7)), (5, 9, 1, (0.7, 0.7)), (3, 2, 4, (0.7, 0.7)), (3, 1, 2, (0.45, 0.7))],
)
def test_each_step_gets_the_verdict_of_a_dense_grid(stateful, hop, pad, average, band):
    stream = {"hop": hop, "pad": pad, "average": average}
    (row,) = verify(stateful, every_step=True, threshold=band, **stream).rows
    clean = decisions(stateful, CLIP, band=band, **stream)
    changed = np.any(
        [decisions(stateful, g * CLIP, band=band, **stream) != clean for g in GAINS], 0
    )
    letters = np.array(list(row.steps))
    assert changed.any()
    assert ((letters == "f") == changed).all()
    # After a step that can change, hysteresis leaves those within the band open.
    assert (letters[~changed] == "v").mean() >= (1 if band[0] == band[1] else 0.9)
    assert row.verdict == "falsified"


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("kind", [sr.Hum(-15, 7), sr.Decibel(-30), sr.Echo(-15, 50), sr.Shift(1)])
def test_a_proved_step_holds_at_points_of_the_whole_recordings_set(stateful, kind):
    x = CLIP[:260]
    (row,) = verify(stateful, kind, x=x, every_step=True, timeout=2).rows
    clean, letters = decisions(stateful, x), np.array(list(row.steps))
    random = np.random.default_rng(0)
    for member in kind.signals(sr.Sample(x, RATE)):
        inputs = input_set(member)
        for _ in range(12):
            theta = random.uniform(inputs.parameters.lower, inputs.parameters.upper)
            delta = np.where(random.random(len(x)) < 0.5, inputs.offset.lower, inputs.offset.upper)
            y = decisions(stateful, inputs.point(theta, delta, np.float32))
            assert (y == clean)[letters == "v"].all()
    assert "f" in row.steps


@pytest.mark.parametrize("stateful", [False, True])
def test_a_counterexample_is_an_excerpt_that_reproduces(stateful, tmp_path):
    x = np.r_[np.zeros(400, np.float32), CLIP]
    report = verify(stateful, x=x, never=1, out=tmp_path)
    (row,) = sr.load_report(tmp_path).rows
    assert row == report.rows[0]
    details = np.load((tmp_path / row.counterexample).with_suffix(".npz"))
    found, start, step = report.counterexample(row).ravel(), row.excerpt_start, row.steps.index("f")
    assert 0 < start <= 2 * step
    assert len(found) < 300
    (gain,) = details["parameters"]
    np.testing.assert_allclose(found, gain * x[start : start + len(found)], atol=1e-7)
    step = round((row.moment - 0.04) / 0.02)
    assert row.becomes == f"1 at step {step}"
    assert decisions(stateful, gain * x)[step] > decisions(stateful, x)[step]
    state = details["state h_in"] if stateful else None
    assert decisions(stateful, found, state=state)[step - start // 2]

    fires = decisions(stateful, x).astype(bool)
    assert (np.array(list(row.steps)) == "m").tolist() == fires.tolist()
    assert row.failures()[0][0] <= 0.04 + 0.02 * fires.argmax()
    assert (row.verdict, row.duration) == ("misclassified", 10)
    assert row.wakes_found == row.wakes_possible == 360 * count_wakes(row.steps, "mf", 0.02) > 0
    assert f"2 dB: {row.wakes_found:.4g} found" in repr(report)
    assert wakes_an_hour([row, row]) == (row.wakes_found, row.wakes_found)


def test_wakes_are_counted_a_second_apart():
    for _ in range(50):
        steps = "".join(RNG.choice(list("vvvfu"), 1200))
        last, count = -np.inf, 0
        for k in np.flatnonzero(np.array(list(steps)) != "v"):
            last, count = (k, count + 1) if (k - last) * 0.3 >= 1 else (last, count)
        assert count_wakes(steps, "f", 0.3) <= count_wakes(steps, "fu", 0.3) == count
        assert decoded(encoded(steps)) == steps


class Interrupted(BaseException):
    pass


@pytest.mark.parametrize("stateful", [False, True])
def test_a_rerun_goes_on_where_a_run_stopped(stateful, tmp_path, monkeypatch):
    (whole,) = verify(stateful, every_step=True).rows
    take, seen, stops = recordings.RecordingRow.take, [], [2, 9, 20]

    def stopping(self, result):
        seen.append((result.is_scan, result.piece))
        yield from take(self, result)
        if stops and len(seen) == stops[0]:
            raise Interrupted(stops.pop(0))

    monkeypatch.setattr(recordings.RecordingRow, "take", stopping)
    decided = []
    while stops:
        with pytest.raises(Interrupted):
            verify(stateful, every_step=True, out=tmp_path)
        (row,) = sr.load_report(tmp_path).rows
        decided.append(len(row.steps) - row.steps_unknown)
    (row,) = verify(stateful, every_step=True, out=tmp_path).rows
    assert 0 < decided[0] < decided[1] < decided[2] < len(row.steps)
    assert (row.steps, row.parameters) == (whole.steps, whole.parameters)
    assert len(set(seen[:25])) == 25
    assert (tmp_path / row.counterexample).is_file()
    assert not (tmp_path / "checkpoints").exists()


def test_a_time_out_leaves_open_steps_that_count_as_possible_wakes(tmp_path):
    x = np.tile(0.01 * CLIP, 300)
    first, second = (verify(False, x=x, never=1, timeout=1, out=tmp_path).rows[0] for _ in "ab")
    assert first.steps_verified < second.steps_verified < len(second.steps)
    assert (second.verdict, second.wakes_found) == ("unknown", 0)
    assert 3000 < second.wakes_possible <= 3600


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGKILL")
def test_workers_and_a_kill_lose_no_step(tmp_path):
    x = np.tile(CLIP, 4)
    onnx.save(detector(False), tmp_path / "m.onnx")
    soundfile.write(tmp_path / "x.wav", x, RATE, "FLOAT")
    words = "verify m.onnx x.wav --window 4 --hop 2 --layout bt --sample-rate 100 --perturb gain:2"
    words += " --every-step --threshold 0.7 --average 3 --timeout 200 --out out"
    command, table = (
        [sys.executable, "-m", "starreach", *words.split()],
        tmp_path / "out/results.csv",
    )
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as process:
        while process.poll() is None and not (table.exists() and table.read_text().count("\n") > 5):
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGKILL)
    (before,) = sr.load_report(tmp_path / "out").rows
    subprocess.run([*command, "--jobs", "2"], cwd=tmp_path, check=True)
    (after,) = sr.load_report(tmp_path / "out").rows
    assert 0 < before.steps_unknown < len(before.steps)
    assert all(old in ("u", new) for old, new in zip(before.steps, after.steps, strict=True))
    clean = decisions(False, x, average=3)
    changed = np.any([decisions(False, g * x, average=3) != clean for g in GAINS[::40]], axis=0)
    assert after.steps == "".join(np.where(changed, "f", "v"))


def test_the_mean_of_a_short_stream_is_of_the_steps_so_far():
    stream, data = sr.Stream(sr.Dense([[1.0]]), 1), sr.Dataset([[0.9, -3.0, 0.0, 2.6, 0.0]])
    ask = {"threshold": 1.0, "average": 3}
    report = sr.verify(stream, data, sr.Linf(0.2), never=1, **ask)
    assert report.rows[0].steps == "fvvvf"
    assert "mean scores of the last 3 steps" in report.claim.goal
    with pytest.warns(UserWarning, match="no labels"):
        rows = sr.verify(stream, data, [sr.Linf(0.1), sr.Linf(0.2)], output_step=-1, **ask).rows
    assert [row.verdict for row in rows] == ["verified", "falsified"]
    with pytest.raises(sr.InputError, match="no steps to average"):
        sr.verify(sr.Dense([[1.0, 1.0]]), sr.Dataset([[1.0, 2.0]]), sr.Linf(0.1), **ask)


def test_windows_go_to_a_cluster_without_the_recording(monkeypatch):
    distributed = pytest.importorskip("distributed")
    kind, x, sizes = sr.Mix(-10, RNG.normal(size=90)), CLIP[:200], []
    cut = recordings.RecordingRow._task

    def weighed(*given):
        sizes.append(len((task := cut(*given)).case.excerpt.x))
        assert not hasattr(pickle.loads(pickle.dumps(task)).recording.whole, "_x")
        return task

    (here,) = verify(False, kind, x=x, every_step=True, method="star").rows
    monkeypatch.setattr(recordings.RecordingRow, "_task", weighed)
    local = {"processes": False, "n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1"}
    with distributed.LocalCluster(**local, protocol="tcp", dashboard_address=None) as cluster:
        address = cluster.scheduler_address
        (row,) = verify(False, kind, x=x, every_step=True, method="star", scheduler=address).rows
    assert row.steps == here.steps
    assert row.steps_verified > 50
    assert max(sizes) == 26


def test_a_long_noise_file_is_prepared_once(tmp_path, monkeypatch):
    from starreach.perturbations import audio

    soundfile.write(path := tmp_path / "noise.wav", RNG.uniform(-1, 1, 50_000), 2 * RATE)
    calls = []

    def counted(name, function):
        return lambda *given: calls.append(name) or function(*given)

    for name in ("read_audio", "digest", "content_digest"):
        monkeypatch.setattr(audio, name, counted(name, getattr(audio, name)))
    monkeypatch.setattr(audio.Audio, "resampled", counted("resampled", audio.Audio.resampled))
    clips = sr.Dataset(CLIP.reshape(-1, 4)[:5], sample_rate=RATE)
    mix, options = sr.Mix(-30, path), {"threshold": 0.7, "sample_rate": RATE, "never": 1}
    sr.verify(detector(False), clips, mix, layout="bt", method="star", **options)
    assert sorted(calls) == ["content_digest", "digest", "read_audio", "resampled"]


def test_a_recording_with_no_finite_scores_excludes_no_wake():
    nodes = [node("Log", "x", "a"), node("MatMul", "a W", "b"), node("Sigmoid", "b")]
    step = sr.load_model(model(nodes, [1, 4], {"W": np.ones((4, 1))}, outputs={"y": [1, 1]}))
    data = sr.Dataset([np.r_[-1, np.full(1999, 0.1)]], sample_rate=RATE)
    stream = sr.Stream(step, 4, 2, layout="bt")
    (row,) = sr.verify(stream, data, sr.Gain(1), never=1, sample_rate=RATE).rows
    assert (row.verdict, row.steps) == ("error", "u" * 999)
    assert (row.wakes_found, row.wakes_possible) == (0, 3600)


def test_a_longer_time_out_retries_only_what_ran_out_of_time(tmp_path):
    def ask(x, timeout):
        options = {"every_step": True, "method": "interval", "timeout": timeout}
        return verify(False, x=x, out=tmp_path / str(len(x)), **options).rows[0]

    for x in CLIP[:26], CLIP[:90]:  # The first is a single query.
        first = ask(x, 100)
        assert (first.steps_unknown > 0, first.timed_out) == (True, 0)
        assert ask(x, 200) == first
    assert (first := ask(CLIP, 1e-4)).timed_out == 1
    assert ask(CLIP, 100).steps_unknown < first.steps_unknown


def test_a_checkpoint_keeps_cases_with_different_numbers_of_parameters(tmp_path):
    noises = [np.r_[CLIP[:250], np.zeros(250)], CLIP[:500]]
    (row,) = verify(True, sr.Mix(-70, noises), x=CLIP[:250], every_step=True, out=tmp_path).rows
    assert row.steps == "v" * 124
