"""`starreach demo`: a first run on a bundled model, which needs no file and no network."""

import argparse
from typing import Any

import numpy as np

from starreach.cli.verify import show
from starreach.perturbations import MFAI, MFSI, SFAI, SFSI, Equaliser, Gain, Hum, Mix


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
        options["timeout"] = 0.25
    else:
        title = "A provably trained MFCC and LSTM network, on synthesised spoken digits"
        model, data = "fsdd_defended", case_studies.synthetic_digits(1)
        (pink,) = noise.waveforms("pink", 1, np.random.default_rng(0))
        asked = [Gain(6), Mix(-20, pink), Mix(0, pink), Hum(-20), Equaliser(3, edges=[1000])]
        options["timeout"] = 2.0
    print(f"{title}.\n", flush=True)
    return show(verify(case_studies.model_path(model), data, asked, title=title, **options))
