"""Draws the pictures of the README, the tutorial and the page of plots, from the bundled models."""

import argparse
from functools import cache
from pathlib import Path

import common  # noqa: F401
import numpy as np

import starreach as sr

SPEECH, VOWELS = map(sr.case_studies.model_path, ("fsdd_defended", "vowels_lstm"))
CLIPS, SPEAKERS = sr.case_studies.synthetic_digits(1), sr.case_studies.vowels()
KINDS = sr.SFSI, sr.SFAI, sr.MFSI, sr.MFAI
BASS_AND_TREBLE = sr.Equaliser(6, edges=[1000])


@cache
def sweep():
    asked = [kind(eps) for kind in KINDS for eps in (0.01, 0.05, 0.1, 0.2, 0.5)]
    return sr.verify(VOWELS, SPEAKERS, asked, samples=slice(None, None, 40), timeout=0.25)


def parts():
    figure = sr.plot_parts(SPEECH, CLIPS, BASS_AND_TREBLE, sample=1, timeout=60)
    figure.set_figheight(2.7)  # to fit on the README's first screen
    return figure


def tube():
    leaky_mean = sr.RNN([[0.3]], [[0.7]], sequences=True)
    data = sr.Dataset([np.sin(np.arange(40) / 4)[:, None]])
    return sr.plot_reach_tube(leaky_mean, data, sr.Linf(0.2), tolerance=0.25)


PICTURES = {
    "parts": parts,
    "spectrograms": lambda: sr.verify(SPEECH, CLIPS, sr.Gain(6), samples=[2]).plot_spectrograms(),
    "pr": lambda: sweep().plot_pr(),
    "runtime": lambda: sweep().plot_runtime(),
    "counterexample": lambda: sweep().plot_counterexample(),
    "ranges": lambda: sr.plot_output_ranges(VOWELS, SPEAKERS, sr.MFAI(0.02)),
    "set": lambda: sr.plot_reach_set(VOWELS, SPEAKERS, sr.MFAI(0.02)),
    "tube": tube,
    "layers": lambda: sr.plot_layers(
        sr.case_studies.model_path("vowels_cnn_lstm"),
        sr.Bias(0.005).star(min(SPEAKERS.sequences, key=len)),
    ),
    "map": lambda: sr.plot_radius_map(VOWELS, SPEAKERS, sample=136),
}

if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--only", nargs="+", choices=PICTURES, default=PICTURES)
    for name in options.parse_args().only:
        PICTURES[name]().savefig(path := Path(__file__).parents[1] / f"docs/pictures/{name}.png")
        print(path, flush=True)
