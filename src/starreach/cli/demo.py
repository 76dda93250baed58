"""starreach demo"""

import argparse
from typing import Any

from starreach.cli.verify import show
from starreach.specs.perturbations import MFAI, MFSI, SFAI, SFSI, Decibel

_READING = (
    '"PR proved" is the share of correctly classified samples that provably keep their class\n'
    'under all noise of that size. "not refuted" adds those with no proof or counterexample,\n'
    "so the true percentage robustness lies between the two."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", nargs="?", choices=("vowels", "audio"), default="vowels")
    parser.add_argument("--out", metavar="DIR", help="keep the results in this folder")


def run(arguments: argparse.Namespace) -> int:
    from starreach.datasets import case_studies
    from starreach.studies.run import verify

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
        asked = [Decibel(level) for level in (-80, -60, -40)]
        options["timeout"] = 0.5
    print(f"{title}.\nThe first run also compiles the kernels.\n", flush=True)
    status = show(verify(case_studies.model_path(model), data, asked, title=title, **options))
    print(f"\n{_READING}")
    return status
