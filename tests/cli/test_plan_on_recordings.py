"""A plan that asks for no false wake, and leaves the classes and the window to its files."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

import starreach as sr
from tests.importers.oracles import model, node

PLAN = """version = 1
model = "kws.onnx"
front_end = "front.toml"
data = "clips"

[[requirement]]
name = "No false wake in the kitchen"
data = "kitchen.wav"
perturb = "gain:3"
never = "yes"
pr = 100
{}
[[requirement]]
name = "Any gain within 6 dB"
perturb = "gain:6"
accuracy = 95
"""
FRONT = """version = 2
preset = "tensorflow"
sample_rate = 8000
frame_length = 128
frame_step = 64
filters = 8
coefficients = 2
"""
NOISE = np.random.default_rng(0).uniform(-1, 1, 1280)
QUIET, LOUD = 0.002 * NOISE, 0.4 * NOISE


def signoff(kitchen, front="", more=""):
    """The model reads four frames, which are 320 samples, and says "yes" if they are loud."""
    Path("front.toml").write_text(FRONT + front)
    features = sr.MFCC.from_toml("front.toml")
    middle = sum(features(x[:320])[:, 0].sum() for x in (QUIET, LOUD)) / 2
    weights = {"W": np.tile([[0.0, 1], [0, 0]], (4, 1)), "B": np.array([middle, 0])}
    nodes = [node("MatMul", "x W", "a"), node("Add", "a B")]
    onnx.save(model(nodes, [1, 8], weights, outputs={"y": [1, 2]}), "kws.onnx")
    for word, x in ("no", QUIET), ("yes", LOUD):
        Path("clips", word).mkdir(parents=True, exist_ok=True)
        soundfile.write(f"clips/{word}/a.wav", x[:320], 8000, "FLOAT")
    soundfile.write("kitchen.wav", kitchen, 8000, "FLOAT")
    Path("plan.toml").write_text(PLAN.format(more))
    return sr.signoff("plan.toml", "out")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("front", ["", "clip_length = 320"])
def test_a_wake_after_the_first_window_fails_the_requirement(front):
    result = signoff(np.r_[QUIET[:960], LOUD[:320]], front)
    assert [each.outcome for each in result.requirements] == ["failed", "met"]
    report = result.requirements[0].report
    assert (report.claim.stream["window"], report.claim.stream["hop"]) == (320, 64)
    assert report.rows[0].steps[:11] + report.rows[0].steps[15:] == "v" * 11 + "m"
    assert signoff(QUIET, front).status == 0


def test_a_mean_of_scores_needs_the_deployed_hop():
    with pytest.raises(sr.InputError, match="give `window = 320` and `hop`"):
        signoff(QUIET, "clip_length = 320", "average = 3")


def test_the_page_says_when_a_barred_class_fires():
    page = signoff(QUIET, "clip_length = 320", "threshold = 500").to_html()
    assert "never fires by its own score. The class fires when the score is above 500." in page
    assert "all but the first 320 samples" in page
