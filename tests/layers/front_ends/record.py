"""Stores what a library makes of one clip. Run it where the library is installed:

python record.py tensorflow    (or torchaudio, cmsis, kaldi or whisper)

The last three need the packages cmsisdsp, kaldi-native-fbank and openai-whisper.
"""

import json
import sys
from pathlib import Path

import numpy as np

t = np.arange(1500)
CLIP = 0.3 * np.sin(t * (0.1 + t / 2e4)) + 0.02 * np.random.default_rng(1).normal(size=len(t))
CLIP[500:1100] = 0
CLIP[7] = -0.9  # so that the peak is not the maximum
CLIP = CLIP.astype(np.float32)


def tensorflow():
    import tensorflow as tf

    def ops(rate, length, step, x=CLIP, **options):
        power = tf.raw_ops.AudioSpectrogram(
            input=x[:, None], window_size=length, stride=step, magnitude_squared=True
        )
        ours = {"preset": "tensorflow", "sample_rate": rate}
        ours |= {"frame_length": length, "frame_step": step}
        return ours, tf.raw_ops.Mfcc(spectrogram=power, sample_rate=rate, **options)[0]

    def signal(rate, length, step, x=CLIP, power=1, mel=None, **options):
        spectrum = abs(tf.signal.stft(x.astype(float), length, step, **options)) ** power
        bank = tf.signal.linear_to_mel_weight_matrix(
            num_spectrogram_bins=spectrum.shape[-1], sample_rate=rate, dtype=tf.float64, **mel or {}
        )
        ours = {"preset": "tf.signal", "sample_rate": rate}
        ours |= {"frame_length": length, "frame_step": step}
        return ours, tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(spectrum @ bank + 1e-6))

    yield {}, *ops(16000, 480, 320)
    yield {}, *ops(8000, 256, 300)
    yield {"clip_length": 2000}, *ops(44100, 401, 250, np.pad(CLIP, (0, 500)))
    yield (
        {"low_hz": 310, "high_hz": 7000, "filters": 23, "coefficients": 7, "clip_length": 900},
        *ops(
            *(16000, 400, 160, CLIP[:900]),
            lower_frequency_limit=310,
            upper_frequency_limit=7000,
            filterbank_channel_count=23,
            dct_coefficient_count=7,
        ),
    )
    yield {}, *signal(16000, 480, 320)
    yield {"fft_size": 255}, *signal(11025, 255, 300, fft_length=255)
    yield {"fft_size": 256}, *signal(16000, 400, 300, fft_length=256)
    yield {"padding": "steps"}, *signal(8000, 400, 250, pad_end=True)
    yield {"padding": "steps"}, *signal(8000, 100, 320, pad_end=True)
    yield {"window": "hamming"}, *signal(8000, 401, 320, window_fn=tf.signal.hamming_window)
    yield {"normalise": "peak", "magnitude": False}, *signal(8000, 256, 320, CLIP / 0.9, power=2)
    mel = {"num_mel_bins": 40, "lower_edge_hertz": 20, "upper_edge_hertz": 4000}
    yield (
        {"normalise": "max", "filters": 40, "low_hz": 20, "high_hz": 4000},
        *signal(16000, 480, 320, CLIP / CLIP.max(), mel=mel),
    )


def torchaudio():
    import torch
    from torchaudio.transforms import MFCC, AmplitudeToDB, MelSpectrogram

    torch.set_default_dtype(torch.float64)
    x = torch.tensor(CLIP.astype(float))

    def case(preset, rate, transform):
        return {"preset": preset, "sample_rate": rate}, transform(x).T

    def mfcc(rate, **options):
        return case("torchaudio", rate, MFCC(rate, **options))

    def mel(rate, **options):
        return case("torchaudio_mel", rate, MelSpectrogram(rate, n_mels=20, **options))

    yield {}, *mfcc(16000)
    yield {"decibels": False, "coefficients": 13}, *mfcc(8000, log_mels=True, n_mfcc=13)
    yield {"dct_scale": "none", "coefficients": 5}, *mfcc(16000, norm=None, n_mfcc=5)
    yield (
        {"fft_size": 511, "frame_length": 300, "padding": "none", "filters": 40},
        *mfcc(11025, melkwargs={"n_fft": 511, "win_length": 300, "center": False, "n_mels": 40}),
    )
    few = {"filters": 20}
    yield few, *mel(16000)
    yield few | {"magnitude": True, "unit_window": True}, *mel(16000, power=1, normalized=True)
    yield (
        few | {"mel_scale": "slaney", "unit_area": True, "low_hz": 50, "padding": "center"},
        *mel(22050, mel_scale="slaney", norm="slaney", f_min=50, pad_mode="constant"),
    )
    spectrogram = MelSpectrogram(n_mels=20)
    for ours, after in [
        ({"decibels": True}, AmplitudeToDB()),
        ({"decibels": True, "dynamic_range": 40}, AmplitudeToDB(top_db=40)),
        ({"floor": 1e-9}, lambda y: torch.log(y + 1e-9)),
    ]:
        yield few | ours, *case("torchaudio_mel", 16000, lambda x, f=after: f(spectrogram(x)))


def cmsis():
    import cmsisdsp as dsp
    from cmsisdsp import mfcc
    from cmsisdsp.datatype import F32
    from scipy.signal import get_window

    def case(rate, length, step, low=64, high=None, filters=20, kept=13, window="hamming"):
        sizes, starts, bank = mfcc.melFilterMatrix(
            F32, low, high or rate / 2, filters, rate, length
        )
        tables = mfcc.dctMatrix(F32, kept, filters), starts, sizes, bank, get_window(window, length)
        state = dsp.arm_mfcc_instance_f32()
        assert dsp.arm_mfcc_init_f32(state, length, filters, kept, *tables) == 0
        frames = np.lib.stride_tricks.sliding_window_view(CLIP, length)[::step]
        ours = {"preset": "cmsis-dsp", "sample_rate": rate}
        ours |= {"frame_length": length, "frame_step": step}
        return ours, [dsp.arm_mfcc_f32(state, x.copy(), np.zeros(2 * length)) for x in frames]

    yield {}, *case(16000, 256, 128)
    own = {"low_hz": 20, "high_hz": 4000, "filters": 40, "coefficients": 10, "window": "hann"}
    yield own, *case(16000, 1024, 200, *own.values())


def kaldi():
    import kaldi_native_fbank as knf

    def case(rate, kind="Fbank", gain=32768, bins=23, **framing):
        options = getattr(knf, f"{kind}Options")()
        options.use_energy, options.mel_opts.num_bins = False, bins
        for name, value in ({"samp_freq": rate, "dither": 0} | framing).items():
            setattr(options.frame_opts, name, value)
        computer = getattr(knf, f"Online{kind}")(options)
        computer.accept_waveform(rate, (CLIP * gain).tolist())
        computer.input_finished()
        frames = [np.array(computer.get_frame(k)) for k in range(computer.num_frames_ready)]
        return {"preset": "kaldi", "sample_rate": rate}, frames

    yield {}, *case(16000)
    yield {"window": "hamming"}, *case(22050, window_type="hamming")
    yield {"dct": True}, *case(8000, "Mfcc")
    for rate in (16000, 11025):
        own = {"padding": "symmetric", "gain": 1, "filters": 40}
        yield own, *case(rate, gain=1, bins=40, snip_edges=False)


def whisper():
    from whisper.audio import log_mel_spectrogram, pad_or_trim

    ours = {"preset": "whisper", "sample_rate": 16000}
    yield {}, ours, log_mel_spectrogram(CLIP).T
    own = {"filters": 128, "clip_length": 1920}
    yield own, ours, log_mel_spectrogram(pad_or_trim(CLIP, 1920), 128).T


if __name__ == "__main__":
    library = sys.argv[1]
    cases = {f.__name__: f for f in (tensorflow, torchaudio, cmsis, kaldi, whisper)}[library]()
    features = {json.dumps(common | own): np.asarray(y, np.float32) for own, common, y in cases}
    np.savez_compressed(Path(__file__).with_name(library), clip=CLIP, **features)
