import numpy as np
import pytest
import soundfile
import soxr

import starreach as sr
from starreach.base import spool
from starreach.datasets.audio import fit_audio


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_a_spooled_recording_is_the_one_in_memory(tmp_path, monkeypatch, suffix):
    x = np.random.default_rng(0).uniform(-0.4, 0.4, (30000, 2))
    soundfile.write(path := tmp_path / f"long.{suffix}", x, 44100)
    held = fit_audio(sr.load_dataset(path), 16000, mono=True)
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", 9000)
    monkeypatch.setattr(spool, "BLOCK", 1000)
    data = fit_audio(sr.load_dataset(path), 16000, mono=True)
    (y,) = data.sequences
    assert not np.shares_memory(spool.excerpt(y, 5, 9), y)
    mono = soundfile.read(path, dtype="float32")[0].mean(axis=1)
    np.testing.assert_array_equal(y, soxr.resample(mono, 44100, 16000, "HQ"))
    assert data.digest() == held.digest()
