import pickle

import numpy as np
import pytest

from starreach.base.errors import InputError, UnsupportedError
from starreach.layers.mfcc import MFCC


def clip(samples=3000, kind="voice"):
    t = np.arange(samples)
    x = 0.3 * np.sin(t * (0.1 + t / 2e4)) + 0.02 * np.random.default_rng(1).normal(size=samples)
    kinds = {
        "voice": x,
        "silence": 0 * x,
        "gap": np.where(abs(t - samples / 2) < samples / 4, 0, x),
        "clipped": np.clip(20 * x, -1, 1),
    }
    return kinds[kind]


KINDS = ["voice", "silence", "gap", "clipped"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("samples", [1, 150, 400, 401, 560, 3000])
def test_matches_python_speech_features_by_default(samples, kind):
    oracle = pytest.importorskip("python_speech_features")
    x = clip(samples, kind)
    ours = MFCC(preset="python_speech_features", sample_rate=16000)(x)
    np.testing.assert_allclose(ours, oracle.mfcc(x, 16000), atol=1e-9)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"window": "hamming", "lifter": 0}, {"winfunc": np.hamming, "ceplifter": 0}),
        ({"window": "blackman", "preemphasis": 0.5}, {"winfunc": np.blackman, "preemph": 0.5}),
        ({"energy_first": False, "coefficients": 5}, {"appendEnergy": False, "numcep": 5}),
        ({"low_hz": 300, "high_hz": 3400}, {"lowfreq": 300, "highfreq": 3400}),
        ({"filters": 80, "fft_size": 201}, {"nfilt": 80, "nfft": 201}),  # some filters are empty
        ({"frame_length": 80, "frame_step": 120}, {"winlen": 0.01, "winstep": 0.015}),
    ],
)
def test_matches_python_speech_features_on_16_bit_values(ours, theirs):
    oracle = pytest.importorskip("python_speech_features")
    front_end = MFCC(preset="python_speech_features", sample_rate=8000, gain=32768, **ours)
    expected = oracle.mfcc(clip() * 32768, 8000, **theirs)
    np.testing.assert_allclose(front_end(clip()), expected, atol=1e-8)


def test_matches_log_filter_bank_energies():
    oracle = pytest.importorskip("python_speech_features")
    ours = MFCC(preset="python_speech_features", sample_rate=11025, dct=False)(clip())
    np.testing.assert_allclose(ours, oracle.logfbank(clip(), 11025), atol=1e-9)


@pytest.mark.filterwarnings("ignore:n_fft=.* is too large")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"padding": "reflect", "lifter": 22}, {"pad_mode": "reflect", "lifter": 22}),
        ({"padding": "none", "frame_length": 301}, {"center": False, "win_length": 301}),
        ({"frame_length": 400, "window": "hamming"}, {"win_length": 400, "window": "hamming"}),
        ({"mel_scale": "htk", "unit_area": False}, {"htk": True, "mel_norm": None}),
        ({"low_hz": 1200, "high_hz": 7000}, {"fmin": 1200, "fmax": 7000}),
        ({"fft_size": 401, "coefficients": 13}, {"n_fft": 401, "n_mfcc": 13}),
    ],
)
def test_matches_librosa(ours, theirs, kind):
    librosa = pytest.importorskip("librosa")
    ours = {"fft_size": 512, "frame_step": 160, "filters": 40} | ours
    theirs = {"n_fft": 512, "hop_length": 160, "n_mels": 40, "dtype": float} | theirs
    front_end = MFCC(preset="librosa", sample_rate=16000, **ours)
    for x in [clip(3200, kind)] + [clip(90, kind)] * theirs.get("center", True):
        expected = librosa.feature.mfcc(y=x, sr=16000, **theirs).T
        np.testing.assert_allclose(front_end(x), expected, atol=1e-7)


def test_matches_librosa_by_default():
    librosa = pytest.importorskip("librosa")
    x = clip(9000, "gap")
    ours = MFCC(preset="librosa", sample_rate=22050)(x)
    np.testing.assert_allclose(ours, librosa.feature.mfcc(y=x).T, atol=1e-4)  # float32 filters
    log_mel = librosa.power_to_db(librosa.feature.melspectrogram(y=x), top_db=None).T
    ours = MFCC(preset="librosa", sample_rate=22050, dct=False, dynamic_range=None)(x)
    np.testing.assert_allclose(ours, log_mel, atol=1e-4)


def test_default_is_the_dac_papers_formula():
    from scipy.fft import dct

    x = clip(700)
    edges = [0, 4, 9, 15, 22, 30, 41, 53, 67, 84, 104, 128]
    bank = np.array([np.interp(range(129), edges[j : j + 3], [0, 1, 0]) for j in range(10)])
    frames = np.array([x[t : t + 256] for t in (0, 200, 400)])
    frames[:, 1:] -= 0.97 * frames[:, :-1].copy()
    power = abs(np.fft.rfft(frames * np.hamming(257)[:-1])) ** 2 / 256
    expected = dct(np.log(power @ bank.T + 1e-10), norm="ortho")
    np.testing.assert_allclose(MFCC(sample_rate=8000)(x), expected, atol=1e-10)
    standardised = MFCC(sample_rate=8000, mean=np.arange(10), deviation=4)(x[None])
    np.testing.assert_allclose(standardised[0], (expected - np.arange(10)) / 4, atol=1e-10)


def test_a_clip_shorter_than_a_frame_is_named():
    with pytest.raises(InputError, match="255 samples is shorter than one frame of 256"):
        MFCC(sample_rate=8000)(clip(255))


def test_digest_follows_the_settings_and_survives_pickling():
    front_end = MFCC(sample_rate=8000)
    before, y = front_end.digest(), front_end(clip())
    copy = pickle.loads(pickle.dumps(front_end))
    assert copy.digest() == before != MFCC(sample_rate=8000, floor=1e-9).digest()
    np.testing.assert_array_equal(copy(clip()), y)


def test_toml_as_windows_saves_it(tmp_path):
    path = tmp_path / "front.toml"
    text = 'version = 1\r\npreset = "librosa"\r\nsample_rate = 8000\r\nfft_size = 256\r\n'
    path.write_bytes((text + 'dynamic_range = "none"').encode("utf-8-sig"))
    expected = MFCC(preset="librosa", sample_rate=8000, fft_size=256, dynamic_range=None)
    assert MFCC.from_toml(path).digest() == expected.digest()


HEAD = "version = 1\nsample_rate = 8000\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sample_rate = 8000", "no version"),
        ("version = 3\nsample_rate = 8000", "version 3"),
        ("version = 1", "sample_rate is missing"),
        ("version = 1\nsample_rate = '8k'", "sample_rate must be a whole number"),
        ("version = = 1", "not a TOML file"),
        (HEAD + "filter = 3", "unknown setting 'filter'; did you mean 'filters'"),
        (HEAD + "self = 3", "unknown setting 'self'"),
        (HEAD + "[mfcc]\nfilters = 3", "unknown setting 'mfcc'"),
        (HEAD + "preset = 'sphinx'", "unknown preset 'sphinx'"),
        (HEAD + "window = 'kaiser'", "window must be 'rectangular' or"),
        (HEAD + "frame_length = 0.025", "frame_length must be a whole number"),
        (HEAD + "dct = 1", "dct must be true or false"),
        (HEAD + "floor = nan", "floor must be a finite number"),
        (HEAD + "floor = 0", "floor must be above 0"),
        (HEAD + "high_hz = 8000", "half the sample rate"),
        (HEAD + "fft_size = 128", "at least frame_length"),
        (HEAD + "coefficients = 13", "between 1 and filters"),
        (HEAD + "dct = false\nlifter = 22", "need dct"),
        (HEAD + "mean = [1, 2]", "1 or 10 numbers"),
        (HEAD + "deviation = 0", "deviation must be above 0"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, text, cause):
    path = tmp_path / "front.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=cause) as raised:
        MFCC.from_toml(path)
    assert str(raised.value).startswith(str(path))
    assert "\n" not in str(raised.value)


def test_a_missing_file_and_a_huge_transform_are_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        MFCC.from_toml(tmp_path / "absent.toml")
    with pytest.raises(UnsupportedError, match="limit"):
        MFCC(sample_rate=8000, fft_size=2**20)


def test_decibels_of_a_magnitude_are_asked_about_but_a_version_1_file_keeps_its_meaning(tmp_path):
    settings = {"sample_rate": 8000, "magnitude": True, "dct": False}
    x, path = np.sin(np.arange(900.0)), tmp_path / "front.toml"
    bels = MFCC(**settings)(x) / np.log(10)
    with pytest.raises(InputError, match=r"decibel_factor = 20 .* decibel_factor = 10"):
        MFCC(**settings, decibels=True)
    for factor in (10, 20):
        front_end = MFCC(**settings, decibels=True, decibel_factor=factor)
        np.testing.assert_allclose(front_end(x), factor * bels)
    text = "sample_rate = 8000\nmagnitude = true\ndct = false\ndecibels = true\n"
    path.write_text(text + "version = 1")
    np.testing.assert_allclose(MFCC.from_toml(path)(x), 10 * bels)
    path.write_text(text + "version = 2")
    with pytest.raises(InputError, match="decibel_factor"):
        MFCC.from_toml(path)
