"""Input preparation: how the data goes into the model.

These functions read the data as the goal needs it, bring recordings to the model's format, settle
the layout, and choose the samples. `VerificationProblem` calls them in that order.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError, NoBoundError, UnsupportedError
from starreach.claims.options import VerifyOptions
from starreach.claims.pieces import short_length
from starreach.claims.stream_steps import stream_advice
from starreach.datasets import Dataset, load_dataset
from starreach.datasets.audio import fit_audio
from starreach.datasets.options import UnknownRowsError
from starreach.layers.mfcc import MFCC
from starreach.model.agreement import probe
from starreach.model.axes import couples
from starreach.model.base import Model, Sequential
from starreach.model.layout import Layout, resolve_layout
from starreach.model.stream import Stream
from starreach.perturbations import Perturbation

#: What a model calls an input that takes the sample rate. Silero VAD has one.
_RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")


def _takes_rows(model: Model) -> bool:
    """Tell whether a model's input is [samples, features], as a scikit-learn pipeline's is."""
    model = model.given(None).for_layout()
    match model.input_shape:
        case (1, int()):
            return True
        case (None | str(), int(features)):
            x = probe((2, features))
            with suppress(InputError):
                try:
                    return not couples(model.graph_at(x), 0)
                except NoBoundError:  # With no graph, only runs can show it.
                    both, second = model(x), model(x[1:])
                    return both[1:].shape == second.shape and np.allclose(both[1:], second)
    return False


def load_for(model: Model | None, source: Any, *labels: Any, **options: Any) -> Dataset:
    """Call `load_dataset`. If nothing says what a table's rows are, the model's input may."""
    try:
        return load_dataset(source, *labels, **options)
    except UnknownRowsError:
        if model is None or not _takes_rows(model):
            raise
    return load_dataset(source, *labels, **options, row_samples=True)


def data_for(
    source: Any,
    options: VerifyOptions,
    extras: tuple[str, ...],
    split: str | None = None,
    model: Model | None = None,
) -> Dataset:
    """Read the data, with its answers as the labels or the targets that the goal needs.

    Args:
        source: A `Dataset`, or what `load_dataset` takes.
        options: They choose the goal.
        extras: The names of the further arrays that the model takes.
        split: As for `load_dataset`.
        model: The model, whose input may settle what a table's rows are.
    """
    regression, every_step = options.tolerance is not None, options.every_step
    data = load_for(
        model, source, regression=regression, every_step=every_step, extras=extras, split=split
    )
    if regression and data.targets is None and data.class_names is None:
        # Whole numbers, such as cycles left, load as labels.
        return load_dataset(data, targets=data.labels)
    needs_labels = options.classifies and options.never is None and not every_step
    if needs_labels and data.labels is None and data.targets:
        raise InputError(
            "the data has real-valued targets or a label for each step, not one class for each "
            "sample; for a regression, say how far the output may move with `tolerance=`, or give "
            "`every_step=True` if they are the classes of steps"
        )
    return data


def stated_rate(model: Model, data: Dataset) -> int | None:
    """Return the rate that the model states or, for clips, that it is given as an input."""
    if model.sample_rate or data.sample_rate is None:
        return model.sample_rate
    for file in model.provenance()["files"]:
        for name, source in file["fixed_inputs"].items():
            if name.casefold() in _RATE_INPUTS and source.get("value", 0) >= 1:
                return int(source["value"])
    return None


def along_recordings(model: Model, data: Dataset, options: VerifyOptions) -> Model:
    """Under `never`, slide a model whose front end fixes its window along any longer recording.

    No file states the hop, so a window starts at every frame. That covers every deployment whose
    hop is a whole number of frames. Any other model is returned as it is.

    Raises:
        InputError: The front end would cut a recording short, and the decisions depend on the hop.
    """
    if options.never is None or not (window := _settled_window(model)):
        return model
    design = next(part for part in model.submodels() if isinstance(part, MFCC)).design
    clips = [(len(each.samples), each.rate) for each in data.recordings or ()]
    clips = clips or [(len(x), data.sample_rate or design.sample_rate) for x in data.sequences]
    if max(n * design.sample_rate / rate for n, rate in clips) < window + design.frame_step:
        return model
    if model.provenance()["stream"]:
        raise InputError(
            f"the front end cuts each recording to its first {window} samples; leave its "
            "clip_length out"
        )
    if options.average > 1 or options.output_step is not None or model.carries_state:
        raise InputError(
            f"a recording is longer than the {window} samples that the model reads, and its "
            f"decisions depend on how often it is run; give `window={window}` and `hop=`"
        )
    return Stream(model, window, design.frame_step)


def _settled_window(model: Model) -> int | None:
    """Return the samples that a front end and its model read, if their files leave no choice."""
    if not (isinstance(model, Sequential) and isinstance(front := model.models[0], MFCC)):
        return None
    design, frames = front.design, _fixed_frames(model, front)
    # Padding or a level would make the features depend on where the last frame ends.
    if design.clip_length or not frames or (design.padding, design.normalise) != ("none", "none"):
        return design.clip_length
    span = design.n_fft if design.pad_window else design.frame_length
    return span + (frames - 1 + design.drop_last_frame) * design.frame_step


def _fixed_frames(model: Sequential, front: MFCC) -> int | None:
    """Return the number of frames that the model behind a front end takes, if that is fixed."""
    behind = (part.input_shape for part in model.models[-1].submodels() if part.input_shape)
    sizes = [n for n in next(behind, ()) if isinstance(n, int) and n > 1]
    if len(sizes) not in (1, 2) or model.provenance()["stream"]:
        return None
    if len(sizes) == 1 and sizes[0] <= front.features:  # Its time axis is free.
        return None
    return math.prod(sizes) // front.features


def fitted(model: Model, data: Dataset, options: VerifyOptions) -> tuple[Dataset, int | None]:
    """Resample, mix down and pad any clips to what the model takes.

    Returns:
        The data, whose `conversions` say what was done, and its sample rate if it is audio.
    """
    stated, given = stated_rate(model, data), options.sample_rate
    if given is not None and not (isinstance(given, Real) and given > 0 and given % 1 == 0):
        raise InputError(f"the sample rate must be a whole number above 0, not {given}")
    if stated and given and stated != given:
        raise InputError(f"the model states a sample rate of {stated} Hz, not {given} Hz")
    rate = stated or (given and int(given))
    if data.sample_rate is None:
        return data, rate if data.sequences[0].ndim == 1 else None
    data = fit_audio(data, rate)
    rate, length = data.sample_rate, _fixed_length(model, [len(x) for x in data.sequences])
    padded = fit_audio(data, rate, length=length)
    if data.sequences[0].ndim > 1 and not _takes_channels(model, padded, options.layout):
        return fit_audio(data, rate, mono=True, length=length), rate
    return padded, rate


def _fixed_length(model: Model, lengths: list[int]) -> int | None:
    """Return the length that the model needs of clips, where one of these may be too short."""
    if model.input_shape is not None:
        return max((n for n in model.input_shape if isinstance(n, int)), default=None)
    if isinstance(model, Stream) and not model.pad and model.window == _settled_window(model.model):
        return model.window if min(lengths) < model.window else None
    if not (isinstance(model, Sequential) and isinstance(front := model.models[0], MFCC)):
        return None
    if not (wanted := _fixed_frames(model, front)):
        return None
    with suppress(InputError):  # Clips that have no frame at all are refused later.
        frames, step = front.graph((max(lengths),)).output.shape[0], front.design.frame_step
        length = max(lengths) + (wanted - frames) * step  # Each further step gives a frame.
        if front.graph((max(min(lengths), length - step),)).output.shape[0] < wanted:
            return int(length)
    return None


def _takes_channels(model: Model, data: Dataset, layout: str | None) -> bool:
    """Tell whether the model takes the channels of these clips as they are."""
    if model.provenance()["front_end"]:
        return False
    with suppress(InputError):
        resolve_layout(model, _shapes(model, data), layout)
        return True
    return data.sequences[0].shape[1] in (model.input_shape or ())


def _shapes(model: Model, data: Dataset) -> list[tuple[int, ...]]:
    """List the samples' shapes. A stream takes a long one as it does its start."""
    if not isinstance(model, Stream):
        return [x.shape for x in data.sequences]
    return [x[: short_length(model, x[0].size, 1)].shape for x in data.sequences]


def choose_layout(model: Model, data: Dataset, given: str | None) -> Layout:
    """Return the layout in which the model takes the data, or say what would make it fit."""
    shapes = _shapes(model, data)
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


def check_time_axis(
    model: Model, data: Dataset, layout: Layout, perturbations: Iterable[Perturbation]
) -> None:
    """Ask whether a sample's only axis is time or features, if one of the sets depends on that.

    The caller has found that no layout and no sample rate were given. A stream's axis is time, and
    so is that of a sample which an audio kind disturbs.
    """
    if data.sequences[0].ndim > 1 or max(map(len, data.sequences)) == 1:
        return
    depending = [p.name for p in perturbations if p.description.by_feature > p.description.audio]
    if not depending or model.provenance()["stream"]:
        return
    series = layout.axes if "t" in layout.axes else layout.axes.replace("f", "t")
    features = series.replace("f", "1").replace("t", "f")
    raise InputError(
        f"each sample has one axis, and {depending[0]} depends on whether that is time; give "
        f'`layout="{series}"` for a series, `layout="{features}"` for the features of one step, or '
        "`sample_rate=` for audio"
    )


def chosen_samples(count: int, samples: Iterable[int] | slice | None) -> list[int]:
    """Return the positions that `samples` chooses among `count`, in order."""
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
    """Return a sample in the model's type. Features with no time axis become one step."""
    with np.errstate(over="ignore"):
        x = sequence.astype(model.dtype, copy=False)
    if not np.isfinite(x).all():
        raise InputError(f"a value is too large for the model's input type, {x.dtype}")
    return x if x.ndim > 1 or "t" in layout.axes else x[None]


@contextmanager
def naming(data: Dataset, i: int) -> Iterator[None]:
    """Name sample i in any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        name = "" if data.names[i] == str(i) else f" ({data.names[i]})"
        raise type(error)(f"sample {i}{name}: {error}") from error
