"""How the data goes into the model: its rate, its layout, which samples, and in what type."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.claims.options import Options
from starreach.claims.stream_steps import stream_advice
from starreach.datasets import Dataset, load_dataset
from starreach.datasets.audio import check_format
from starreach.model.base import Model
from starreach.model.layout import Layout, resolve_layout


def load_steps(source: Any, labels: Any = None, **reading: Any) -> Dataset:
    """As `load_dataset`, for data that may have a label for each step. Those become its targets."""
    as_targets: dict[str, Any] = reading | {"regression": True}
    with suppress(InputError):  # A clip's own label may be a name, which no target can be.
        return load_dataset(source, labels, **as_targets)
    return load_dataset(source, labels, **reading)


def data_for(
    source: Any, options: Options, extras: tuple[str, ...], split: str | None = None
) -> Dataset:
    """The data, with its answers read as the goal needs them."""
    if options.every_step:
        return load_steps(source, extras=extras, split=split)
    data = load_dataset(
        source, regression=options.tolerance is not None, extras=extras, split=split
    )
    if options.tolerance is not None and data.targets is None and data.class_names is None:
        # Whole numbers, such as cycles left, load as labels.
        return load_dataset(data, targets=data.labels)
    if options.classifies and options.never is None and data.labels is None and data.targets:
        raise InputError(
            "the data has real-valued targets, not class labels; for a regression, say how far "
            "the output may move with `tolerance=`, or give `every_step=True` if they are the "
            "classes of steps"
        )
    return data


def sample_rate(model: Model, data: Dataset, given: int | None) -> int | None:
    """That of the clips, which must be the model's. None if the data is not audio."""
    stated = model.sample_rate
    if given is not None and given <= 0:
        raise InputError(f"the sample rate must be above 0, not {given}")
    if stated and given and stated != given:
        raise InputError(f"the model states a sample rate of {stated} Hz, not {given} Hz")
    check_format(data, stated or given)
    waveforms = data.sequences[0].ndim == 1
    return data.sample_rate or (stated or given if waveforms else None)


def choose_layout(model: Model, data: Dataset, given: str | None) -> Layout:
    shapes = [x.shape for x in data.sequences]
    try:
        return resolve_layout(model, shapes, given)
    except InputError as error:
        if isinstance(error, UnsupportedError):
            raise
        if advice := stream_advice(model, shapes):
            raise InputError(f"{error}{advice}") from error
        if names := data.feature_names:
            raise InputError(
                f"{error}; the feature columns are {', '.join(names)}, and `features=` chooses "
                "others"
            ) from error
        if data.sample_rate and len(shapes[0]) == 2:
            raise InputError(f"the clips have {shapes[0][1]} channels: {error}") from error
        if data.sample_rate and any({*"tf"} <= {*axes} for axes in model.layouts()):
            raise InputError(
                f"{error}; the data is audio, so put an MFCC before the model (`MFCC.before`)"
            ) from error
        raise


def chosen_samples(count: int, samples: Iterable[int] | slice | None) -> list[int]:
    try:
        at = slice(None) if samples is None else samples
        chosen = np.unique(np.arange(count)[at if isinstance(at, slice) else list(at)])
    except (IndexError, TypeError, ValueError):
        raise InputError(
            f"the samples must be among 0 to {count - 1}, as a list, a slice or a mask"
        ) from None
    if not chosen.size:
        raise InputError(f"none of the {count} samples is chosen")
    return [int(i) for i in chosen]


def cast(sequence: Array, model: Model, layout: Layout) -> Array:
    with np.errstate(over="ignore"):
        x = sequence.astype(model.dtype, copy=False)
    if not np.isfinite(x).all():
        raise InputError(f"a value is too large for the model's input type, {x.dtype}")
    return x if x.ndim > 1 or "t" in layout.axes else x[None]


@contextmanager
def naming(data: Dataset, i: int) -> Iterator[None]:
    """Put the sample before whatever is wrong with it."""
    try:
        yield
    except InputError as error:
        name = "" if data.names[i] == str(i) else f" ({data.names[i]})"
        raise type(error)(f"sample {i}{name}: {error}") from error
