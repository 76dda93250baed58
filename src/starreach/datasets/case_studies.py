"""The data and networks that come with the package, so that the case studies run offline."""

from pathlib import Path

import numpy as np

from starreach.base.errors import InputError
from starreach.datasets import synthesis
from starreach.datasets.dataset import Dataset
from starreach.datasets.load import load_dataset
from starreach.datasets.noise import COLOURS, features, waveforms

BUNDLED = Path(__file__).parent / "bundled"


def model_path(name: str) -> Path:
    """Return the ONNX file of a bundled network.

    Args:
        name: noise_lstm, vowels_lstm, vowels_cnn_lstm, fsdd_plain or fsdd_defended.

    Example:
        >>> model_path("vowels_lstm").name
        'vowels_lstm.onnx'
    """
    paths = {path.stem: path for path in sorted(BUNDLED.glob("*.onnx"))}
    if name not in paths:
        raise InputError(f"no bundled model is called {name!r}; choose from {', '.join(paths)}")
    return paths[name]


def vowels(split: str = "test") -> Dataset:
    """Load Japanese Vowels (Kudo, Toyama and Shimbo, 1999; CC BY 4.0), from nine speakers.

    Args:
        split: "test" or "train".

    Example:
        >>> vowels("train")
        <Dataset of 270 samples [7..26, 12], 9 classes>
    """
    data = load_dataset(BUNDLED / f"vowels_{_checked(split)}.npz")
    return Dataset(data.sequences, data.labels, class_names="123456789")


def noise(split: str = "test", *, per_class: int | None = None, seed: int = 0) -> Dataset:
    """Generate white, brown and pink noise, as its mel spectrum's centroid and slope over time.

    Args:
        split: "test" or "train". As in the FMAS paper, they have 100 and 800 clips of each colour.
        per_class: Another number of clips of each colour. A smaller one gives the first of those.
        seed: The seed of the noise.

    Example:
        >>> noise(per_class=2)
        <Dataset of 6 samples [48, 2], 3 classes>
    """
    training = _checked(split) == "train"
    if per_class is None:
        per_class = 800 if training else 100
    sequences, labels = [], []
    for label, colour in enumerate(COLOURS):
        rng = np.random.default_rng([seed, training, label])
        for start in range(0, per_class, 20):
            clips = waveforms(colour, min(20, per_class - start), rng)
            sequences += list(features(clips))
        labels += [label] * per_class
    return Dataset(sequences, labels, class_names=COLOURS)


def synthetic_digits(per_digit: int = 2, *, seed: int = 0) -> Dataset:
    """Synthesise the spoken digits 0 to 9, at 8 kHz and in 16-bit steps.

    Args:
        per_digit: The number of clips of each digit.
        seed: The seed that chooses the voices.

    Example:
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
