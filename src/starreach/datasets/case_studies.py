"""The data and networks that come with the package, so that the case studies run offline."""

from pathlib import Path

import numpy as np

from starreach.base.errors import InputError
from starreach.datasets import noise as coloured
from starreach.datasets import synthesis
from starreach.datasets.dataset import Dataset
from starreach.datasets.load import load_dataset

BUNDLED = Path(__file__).parent / "bundled"


def model_path(name: str) -> Path:
    """The ONNX file of a bundled network.

    The names are noise_lstm, vowels_lstm, vowels_cnn_lstm, fsdd_plain and fsdd_defended.

    >>> model_path("vowels_lstm").name
    'vowels_lstm.onnx'
    """
    paths = {path.stem: path for path in sorted(BUNDLED.glob("*.onnx"))}
    if name not in paths:
        raise InputError(f"no bundled model is called {name!r}; choose from {', '.join(paths)}")
    return paths[name]


def vowels(split: str = "test") -> Dataset:
    """Japanese Vowels (Kudo, Toyama and Shimbo, 1999; CC BY 4.0): which of nine speakers is it?

    `split` is "test" or "train".

    >>> vowels("train")
    <Dataset of 270 samples [7..26, 12], 9 classes>
    """
    data = load_dataset(BUNDLED / f"vowels_{_checked(split)}.npz")
    return Dataset(data.sequences, data.labels, class_names="123456789")


def noise(split: str = "test", *, per_class: int | None = None, seed: int = 0) -> Dataset:
    """White, brown and pink noise, each as its mel spectrum's centroid and slope over time.

    As in the FMAS paper, the training split has 800 of each colour and the test split 100. A
    smaller `per_class` gives the first of those.

    >>> noise(per_class=2)
    <Dataset of 6 samples [48, 2], 3 classes>
    """
    training = _checked(split) == "train"
    if per_class is None:
        per_class = 800 if training else 100
    sequences, labels = [], []
    for label, colour in enumerate(coloured.COLOURS):
        rng = np.random.default_rng([seed, training, label])
        for start in range(0, per_class, 20):
            clips = coloured.waveforms(colour, min(20, per_class - start), rng)
            sequences += list(coloured.features(clips))
        labels += [label] * per_class
    return Dataset(sequences, labels, class_names=coloured.COLOURS)


def synthetic_digits(per_digit: int = 2, *, seed: int = 0) -> Dataset:
    """The digits 0 to 9, again and again, from a formant synthesiser: 8 kHz, in 16-bit steps.

    There are `per_digit` clips of each, and `seed` chooses the voices.

    >>> data = synthetic_digits(1)
    >>> data.labels.tolist(), data.sample_rate
    ([0, 1, 2, 3, 4, 5, 6, 7, 8, 9], 8000)
    """
    rng = np.random.default_rng(seed)
    digits = list(range(10)) * per_digit
    return Dataset(
        [synthesis.say(digit, rng) for digit in digits],
        digits,
        class_names="0123456789",
        names=[f"{digit}_synthetic_{i // 10}" for i, digit in enumerate(digits)],
        sample_rate=synthesis.RATE,
        pcm_steps=[synthesis.PCM_STEP] * len(digits),
    )


def _checked(split: str) -> str:
    if split not in ("train", "test"):
        raise InputError(f"unknown split {split!r}; choose from train, test")
    return split
