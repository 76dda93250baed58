import numpy as np
import onnxruntime
import pytest
from scipy.signal import welch

from starreach.base.errors import InputError
from starreach.datasets import case_studies, load_dataset, noise


def test_vowels_have_the_published_sizes():
    assert np.bincount(case_studies.vowels("train").labels).tolist() == [30] * 9
    assert repr(case_studies.vowels()) == "<Dataset of 370 samples [7..29, 12], 9 classes>"


@pytest.mark.parametrize("split", ["train", "test"])
def test_vowels_are_the_original_values(evidence, split):
    original = load_dataset(evidence / f"reference/vowels_{split}_tenth.ts")
    bundled = case_studies.vowels(split).subset(slice(None, None, 10))
    assert bundled.labels.tolist() == original.labels.tolist()
    for a, b in zip(bundled.sequences, original.sequences, strict=True):
        np.testing.assert_array_equal(a, b.astype(np.float32))


@pytest.mark.parametrize(("colour", "exponent"), [("white", 0), ("pink", -1), ("brown", -2)])
def test_noise_has_its_colour(colour, exponent):
    f, power = welch(noise.waveforms(colour, 8, np.random.default_rng(0)), noise.RATE, nperseg=2048)
    slope = np.polyfit(np.log(f[8:-1]), np.log(power.mean(axis=0)[8:-1]), 1)[0]
    assert slope == pytest.approx(exponent, abs=0.03)


def test_the_centroid_of_a_tone_is_its_frequency():
    tone = np.sin(2 * np.pi * 3000 * np.arange(noise.SAMPLES) / noise.RATE)
    centroid, slope = noise.features(tone).T
    assert centroid == pytest.approx(3000, rel=0.01)
    assert (slope < 0).all()  # it lies under the mean of the bands' centres


def test_noise_is_seeded_and_its_splits_differ():
    test = case_studies.noise(per_class=2)
    assert test.digest() == case_studies.noise(per_class=3).subset([0, 1, 3, 4, 6, 7]).digest()
    assert test.digest() != case_studies.noise("train", per_class=2).digest()
    assert test.digest() != case_studies.noise(per_class=2, seed=1).digest()


@pytest.mark.parametrize("name", ["fsdd_plain", "fsdd_defended"])
def test_networks_trained_on_real_speech_understand_the_synthesiser(name):
    data = case_studies.synthetic_digits(3)
    session = onnxruntime.InferenceSession(case_studies.model_path(name))
    feed = session.get_inputs()[0].name
    heard = [session.run(None, {feed: x[None]})[0].argmax() for x in data.sequences]
    assert np.mean(heard == data.labels) >= 0.8
    assert all((x * 2**15 % 1 == 0).all() and abs(x).max() < 1 for x in data.sequences)


def test_unknown_names():
    with pytest.raises(InputError, match="vowels_lstm"):
        case_studies.model_path("../x")
    with pytest.raises(InputError, match="train, test"):
        case_studies.vowels("valid")
