"""The one form that every reader gives, and the checks that all data passes."""

import hashlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.errors import InputError


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Dataset:
    """Sequences of any lengths, each [time, feature] or, for audio, [samples].

    `labels` may be whole numbers, names or one-hot rows. They are kept as integers from 0, which
    index `class_names` where there are any; `map_labels` says which output of a model each means.
    `targets` are a regression's true outputs. `pcm_steps` is the resolution of each clip's file,
    0 for one that holds floats. `feature_names` are the columns of a table. `extras` are
    further arrays by name, each with an entry for every sample, for a model's other inputs.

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
    sample_rate: int | None
    pcm_steps: Floats | None
    extras: dict[str, list[Array]]

    def __init__(
        self,
        sequences: Iterable[Any],
        labels: Any = None,
        *,
        targets: Iterable[Any] | None = None,
        class_names: Iterable[str] | None = None,
        names: Iterable[str] | None = None,
        feature_names: Iterable[str] | None = None,
        sample_rate: int | None = None,
        pcm_steps: Any = None,
        extras: Mapping[str, Iterable[Any]] | None = None,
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
        fields = {
            "sequences": _checked(given, own_names),
            "class_names": classes,
            "feature_names": None if feature_names is None else tuple(feature_names),
            "sample_rate": sample_rate,
            "extras": others,
        }
        for field, value in (each | fields).items():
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
        """The samples at these positions, or under this mask. Labels keep their meaning."""
        try:
            at = np.arange(len(self))[indices if isinstance(indices, slice) else list(indices)]
        except IndexError as error:
            raise InputError(f"cannot choose from {len(self)} samples: {error}") from error
        return Dataset(
            [self.sequences[i] for i in at],
            None if self.labels is None else self.labels[at],
            targets=None if self.targets is None else [self.targets[i] for i in at],
            class_names=self.class_names,
            names=[self.names[i] for i in at],
            feature_names=self.feature_names,
            sample_rate=self.sample_rate,
            pcm_steps=None if self.pcm_steps is None else self.pcm_steps[at],
            extras={name: [values[i] for i in at] for name, values in self.extras.items()},
        )

    def digest(self, extras: Iterable[str] = ()) -> str:
        """The SHA-256 of all that a verdict depends on, whatever file it came from.

        Of `extras`, it covers those that are named: the ones that the model takes.
        """
        labels = None if self.labels is None else self.labels.tolist()
        content = hashlib.sha256(
            repr((len(self), labels, self.class_names, self.sample_rate)).encode()
        )
        for values in self.sequences + (self.targets or []):
            content.update(repr(values.shape).encode() + values.astype("<f8").tobytes())
        for name in sorted(extras):
            for values in self.extras[name]:
                content.update(repr((name, values.shape)).encode() + values.astype("<f8").tobytes())
        return content.hexdigest()


def as_text(value: object) -> str:
    """Text that any UTF-8 file can hold. Other bytes, as in an old file name, become \\xe9."""
    raw = value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")


def class_name(value: object) -> str:
    """The one spelling of a name whose accents may be composed or not."""
    return unicodedata.normalize("NFC", as_text(value))


def numbers(values: Any, what: str) -> Array:
    """`values` as a finite array: float32 if they were, float64 otherwise."""
    if np.ma.is_masked(values):
        raise InputError(f"{what} has masked values; fill or remove them")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{what} has rows of different lengths") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must hold real numbers, not values of type {array.dtype}")
    if not np.isfinite(array).all():
        at = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0].tolist()
        kind = "NaN" if np.isnan(np.atleast_1d(array)[tuple(at)]) else "an infinite value"
        raise InputError(f"{what} has {kind} at {at}; fill or remove missing values")
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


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
    """Labels as integers from 0, and the names that those index."""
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
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    elif y.ndim > 1:
        raise InputError(
            f"the labels have the shape {list(y.shape)}; give one for each sample, or give a "
            "regression's values as `targets`"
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
    if classes is None and (y == -1).any() and (abs(y) == 1).all():
        return (y > 0).astype(np.int64), ("-1", "1")
    if (y != np.round(y)).any():
        raise InputError(
            f"the label {y[y != np.round(y)][0]:g} is not a whole number; give a regression's "
            "values as `targets`"
        )
    outside = np.flatnonzero((y < 0) | (y >= (2**31 if classes is None else len(classes))))
    if outside.size:
        top = "" if classes is None else f" to {len(classes) - 1}"
        raise InputError(
            f"sample {outside[0]} has the label {y[outside[0]]:g}, which is out of range: "
            f"labels count from 0{top}"
        )
    return y.astype(np.int64), classes
