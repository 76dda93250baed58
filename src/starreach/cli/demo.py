"""starreach demo"""

import argparse
from typing import Any

import numpy as np

from starreach.cli.verify import show
from starreach.perturbations import MFAI, MFSI, SFAI, SFSI, Equaliser, Gain, Hum, Mix

_AUDIO = """\
gain 6 dB    every gain from -6 to +6 dB
mix -20 dB   pink noise behind the clip, at every level down to 20 dB SNR
mix 0 dB     the same, up to as loud as the clip
hum -20 dB   50 Hz hum of any phase, at every level down to 20 dB SNR
eq 3 dB      every setting within 3 dB of the bands below and above 1000 Hz"""
_VOWELS = """\
Each value moves by up to eps times the mean of its feature:
SFSI   one feature, at the last step     SFAI   one feature, at every step
MFSI   all features, at the last step    MFAI   all features, at every step"""
_READING = (
    '"PR proved" is the share of correctly classified samples that provably keep their class\n'
    'under every perturbation of that size. "not refuted" adds those with no proof or\n'
    "counterexample, so the true percentage robustness lies between the two.\n"
    '"certified accuracy" is the proved share of all samples, the misclassified included.'
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", nargs="?", choices=("vowels", "audio"), default="vowels")
    parser.add_argument("--out", metavar="DIR", help="keep the results in this folder")


def run(arguments: argparse.Namespace) -> int:
    from starreach.api import verify
    from starreach.datasets import case_studies, noise

    options: dict[str, Any] = {"out": arguments.out, "progress": True}
    if arguments.study == "vowels":
        title = (
            "An LSTM that tells nine speakers apart, on every 20th Japanese Vowels test sequence"
        )
        model, data = "vowels_lstm", case_studies.vowels().subset(slice(None, None, 20))
        asked: list[Any] = [kind(eps) for kind in (SFSI, SFAI, MFSI, MFAI) for eps in (0.05, 0.5)]
        options["timeout"], sets = 0.25, _VOWELS
    else:
        title = "A provably trained MFCC and LSTM network, on synthesised spoken digits"
        model, data = "fsdd_defended", case_studies.synthetic_digits(1)
        (pink,) = noise.waveforms("pink", 1, np.random.default_rng(0))
        asked = [Gain(6), Mix(-20, pink), Mix(0, pink), Hum(-20), Equaliser(3, edges=[1000])]
        options["timeout"], sets = 2.0, _AUDIO
    print(f"{title}.\nThe first run also compiles the kernels.\n", flush=True)
    status = show(verify(case_studies.model_path(model), data, asked, title=title, **options))
    print(f"\n{sets}\n\n{_READING}")
    return status
