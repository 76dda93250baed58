"""`Dataset`, the one form that every reader gives, and the checks that all data passes."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from starreach.base import spool
from starreach.base.arrays import Array, Floats, Ints
from starreach.base.audio import Audio
from starreach.base.errors import InputError
from starreach.base.tables import composed


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Dataset:
    """Sequences of any lengths, each [time, feature] or, for audio, [samples].

    Attributes:
        sequences: The samples.
        labels: Each sample's class, as an integer from 0. They may be given as whole numbers, names
            or one-hot rows. `map_labels` says which output of a model each means.
        targets: A regression's true outputs, or the label of each step.
        class_names: The names that the labels index, if there are any.
        names: What reports call each sample.
        feature_names: The columns of a table that are the features.
        target_name: The column of a table that was named as the target.
        sample_rate: The rate of audio in Hz.
        pcm_steps: The resolution of each clip's file, or 0 for one that holds floats.
        extras: Further arrays by name, with an entry for every sample, for a model's other inputs.
        recordings: The clips as they were read, before any of the `conversions`.
        labels_every_step: Whether the source gave each sample's label at every one of its steps.

    Example:
        >>> data = Dataset([np.zeros((5, 2)), np.ones((3, 2))], ["yes", "no"])
        >>> data.labels.tolist(), data.class_names
        ([1, 0], ('no', 'yes'))
    """

    sequences: list[Array]
    labels: Ints | None
    targets: list[Array] | None
    class_names: tuple[str, ...] | None
    names: tuple[str, ...]
    feature_names: tuple[str, ...] | None
    target_name: str | None
    sample_rate: int | None
    pcm_steps: Floats | None
    extras: dict[str, list[Array]]
    recordings: list[Audio] | None
    labels_every_step: bool

    def __init__(
        self,
        sequences: Iterable[Any],
        labels: Any = None,
        *,
        targets: Iterable[Any] | None = None,
        class_names: Iterable[str] | None = None,
        names: Iterable[str] | None = None,
        feature_names: Iterable[str] | None = None,
        target_name: str | None = None,
        sample_rate: int | None = None,
        pcm_steps: Any = None,
        extras: Mapping[str, Iterable[Any]] | None = None,
        recordings: Iterable[Audio] | None = None,
        labels_every_step: bool = False,
    ) -> None:
        given = list(sequences)
        if not given:
            raise InputError("there are no samples")
        own_names = tuple(map(as_text, range(len(given)) if names is None else names))
        classes = None if class_names is None else tuple(map(class_name, class_names))
        if labels is not None:
            labels, classes = _encode(labels, classes, len(given))
        if targets is not None:
            targets = [numbers(t, f"the target of sample {i}") for i, t in enumerate(targets)]
        if pcm_steps is not None:
            pcm_steps = np.asarray(pcm_steps, np.float64)
        each = {"labels": labels, "targets": targets, "names": own_names, "pcm_steps": pcm_steps}
        others = {name: list(map(np.asarray, values)) for name, values in (extras or {}).items()}
        counted = each | {f"entries in {name}": values for name, values in others.items()}
        for what, values in counted.items():
            if values is not None and len(values) != len(given):
                raise InputError(f"there are {len(given)} samples but {len(values)} {what}")
        checked = {
            "sequences": _checked(given, own_names),
            "class_names": classes,
            "feature_names": None if feature_names is None else tuple(feature_names),
            "target_name": target_name,
            "sample_rate": sample_rate,
            "extras": others,
            "recordings": None if recordings is None else list(recordings),
            "labels_every_step": labels_every_step,
        }
        for field, value in (each | checked).items():
            object.__setattr__(self, field, value)

    def __len__(self) -> int:
        return len(self.sequences)

    def __repr__(self) -> str:
        lengths = sorted({len(x) for x in self.sequences})
        length = f"{lengths[0]}..{lengths[-1]}" if len(lengths) > 1 else lengths[0]
        shape = ", ".join(map(str, (length, *self.sequences[0].shape[1:])))
        rate = f" at {self.sample_rate} Hz" if self.sample_rate else ""
        classes = "" if self.labels is None else f", {len(np.unique(self.labels))} classes"
        return f"<Dataset of {len(self)} samples [{shape}]{rate}{classes}>"

    def subset(self, indices: Sequence[int] | Array | slice) -> "Dataset":
        """Return the samples at these positions, or under this mask. Labels keep their meaning."""
        try:
            at = np.arange(len(self))[indices if isinstance(indices, slice) else list(indices)]
        except IndexError as error:
            raise InputError(f"cannot choose from {len(self)} samples: {error}") from error
        changes: dict[str, Any] = {
            name: [values[i] for i in at]
            for name in ("sequences", "labels", "targets", "names", "pcm_steps", "recordings")
            if (values := getattr(self, name)) is not None
        }
        extras = {name: [values[i] for i in at] for name, values in self.extras.items()}
        return self.replace(**changes, extras=extras)

    def replace(self, **changes: Any) -> "Dataset":
        """Return a data set that differs from this one in the given attributes."""
        return Dataset(**{each.name: getattr(self, each.name) for each in fields(self)} | changes)

    @property
    def conversions(self) -> tuple[str, ...]:
        """Sentences that say how the clips differ from their recordings, for the claim."""
        if self.recordings is None or self.sample_rate is None:
            return ()
        rate, pairs = self.sample_rate, list(zip(self.recordings, self.sequences, strict=True))
        rates = [own.rate for own in self.recordings if own.rate != rate]
        others = " or ".join(map(str, sorted(set(rates))))
        padded = [len(x) for own, x in pairs if (len(x) - 1) * own.rate >= len(own.samples) * rate]
        done = {
            f"resampled from {others} Hz to {rate} Hz": len(rates),
            "mixed down to one channel": sum(own.samples.ndim > x.ndim for own, x in pairs),
            f"padded with silence to {max(padded, default=0)} samples": len(padded),
        }
        return tuple(
            f"{count} of the {len(self)} clips {'was' if count == 1 else 'were'} {what}."
            if len(self) > 1
            else f"The clip was {what}."
            for what, count in done.items()
            if count
        )

    def digest(self, extras: Iterable[str] = ()) -> str:
        """Return the SHA-256 of all that a verdict depends on, whatever file it came from.

        Results folders are matched by it, so it must not change between releases.

        Args:
            extras: The names of the further arrays to cover, which are those that the model takes.
        """
        labels = None if self.labels is None else self.labels.tolist()
        content = hashlib.sha256(
            repr((len(self), labels, self.class_names, self.sample_rate)).encode()
        )
        for values in self.sequences + (self.targets or []):
            content.update(repr(values.shape).encode())
            for block in spool.blocks(values):
                content.update(block.astype("<f8").tobytes())
        for name in sorted(extras):
            for values in self.extras[name]:
                content.update(repr((name, values.shape)).encode() + values.astype("<f8").tobytes())
        return content.hexdigest()


def as_text(value: object) -> str:
    """Return text that a UTF-8 file can hold. Other bytes, as in a file name, become \\xe9."""
    raw = value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")


def class_name(value: object) -> str:
    """Return the one spelling of a name whose accents may be composed or not."""
    return composed(as_text(value))


def numbers(values: Any, what: str) -> Array:
    """Return a finite array, float32 if `values` were and else float64. Errors name `what`."""
    if np.ma.is_masked(values):
        raise InputError(f"{what} has masked values; fill or remove them")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{what} has rows of different lengths") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must hold real numbers, not values of type {array.dtype}")
    if not all(np.isfinite(block).all() for block in spool.blocks(array)):
        at = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0].tolist()
        kind = "NaN" if np.isnan(np.atleast_1d(array)[tuple(at)]) else "an infinite value"
        raise InputError(f"{what} has {kind} at {at}; fill or remove missing values")
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


def is_one_hot(y: Array) -> bool:
    return y.ndim == 2 and bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def _checked(given: list[Any], names: tuple[str, ...]) -> list[Array]:
    sequences: list[Array] = []
    for i, (values, name) in enumerate(zip(given, names, strict=True)):
        what = f"sample {i}" if name == str(i) else f"sample {i} ({name})"
        x = numbers(values, what)
        if x.ndim == 0:
            raise InputError(f"{what} is one number; the data must be [samples, time, feature]")
        if x.size == 0:
            raise InputError(f"{what} is empty")
        if sequences and x.shape[1:] != sequences[0].shape[1:]:
            raise InputError(
                f"{what} has the shape {list(x.shape)} and sample 0 has "
                f"{list(sequences[0].shape)}; each must be [time, feature], with the same features"
            )
        sequences.append(x)
    return sequences


def _encode(
    labels: Any, classes: tuple[str, ...] | None, count: int
) -> tuple[Ints, tuple[str, ...] | None]:
    """Return the labels of `count` samples as integers from 0, and the names that those index."""
    if classes is not None and len(set(classes)) < len(classes):
        raise InputError(f"a class is listed twice in {list(classes)}")
    try:
        y = np.atleast_1d(np.asarray(labels))
        if y.dtype.kind in "OT":
            y = np.array([as_text(v) if isinstance(v, bytes) else v for v in y.tolist()])
    except ValueError as error:
        raise InputError("each sample must have one label") from error
    if y.size == 0:
        raise InputError(f"there are {count} samples, but the list of labels is empty")
    if y.size == count:
        y = y.ravel()
    elif is_one_hot(y):
        y = y.argmax(axis=1)
    elif y.ndim > 1:
        raise InputError(
            f"the labels have the shape {list(y.shape)}; give one for each sample, "
            "`every_step=True` if they are the classes of steps, or a regression's values as "
            "`targets`"
        )
    if y.dtype.kind in "SU":
        words = [class_name(word).strip() for word in y.tolist()]
        if "" in words:
            raise InputError(f"sample {words.index('')} has no label")
        position = {name: i for i, name in enumerate(classes or sorted(set(words)))}
        for i, word in enumerate(words):
            if word not in position:
                raise InputError(
                    f"sample {i} has the label {word!r}, which is not among {list(position)}"
                )
        return np.array([position[word] for word in words], np.int64), tuple(position)

    y = numbers(y, "the list of labels")
    if (y != np.round(y)).any():
        raise InputError(
            f"the label {y[y != np.round(y)][0]:g} is not a whole number; give a regression's "
            "values as `targets`"
        )
    if classes is None and (y < 0).any():  # These are no positions, so they are names.
        values = np.array([-1, 1]) if (abs(y) == 1).all() else np.unique(y)
        return np.searchsorted(values, y), tuple(str(int(value)) for value in values)
    outside = np.flatnonzero((y < 0) | (y >= (2**31 if classes is None else len(classes))))
    if outside.size:
        top = "" if classes is None else f" to {len(classes) - 1}"
        raise InputError(
            f"sample {outside[0]} has the label {y[outside[0]]:g}, which is out of range: "
            f"labels count from 0{top}"
        )
    return y.astype(np.int64), classes
