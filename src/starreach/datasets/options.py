"""What a reader is asked for, and the rules for splits and labels that all readers share."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.errors import InputError, UnsupportedError
from starreach.base.reading import MAX_BYTES, check_size
from starreach.base.tables import Cells
from starreach.datasets.dataset import as_text, class_name, is_one_hot

SPLITS = ("train", "validation", "test", "all")
#: What people call each split, in lower case.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
}
SPLIT_OF = {name: split for split, names in SPLIT_NAMES.items() for name in names}
MAX_SAMPLES = 10**6


class UnknownRowsError(InputError):
    """A table's rows may be samples or steps, and no column says which."""


class NoSuchSplitError(InputError):
    """The data lacks the split that was asked for. `splits` are those that it has, if any."""

    splits: tuple[str, ...] = ()

    @classmethod
    def among(cls, wanted: str, splits: Iterable[str] = ()) -> "NoSuchSplitError":
        found = tuple(dict.fromkeys(splits))
        others = " or ".join(f'`split="{split}"`' for split in found)
        fix = f"give {others}" if found else "the data has no splits, so leave `split=` out"
        error = cls(f"there is no {wanted} split here; {fix}")
        error.splits = found
        return error


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `load_dataset`, which describes them."""

    split: str | None = None
    regression: bool = False
    every_step: bool = False
    #: A table with no column of ids or times has a sample of one step in each row.
    row_samples: bool = False
    features: Sequence[str] | None = None
    id: str | None = None
    time: str | None = None
    label: str | None = None
    target: str | None = None
    max_bytes: int = MAX_BYTES
    extras: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.split not in (None, *SPLITS):
            raise InputError(f"unknown split {self.split!r}; choose from {', '.join(SPLITS)}")
        if None not in (self.label, self.target):
            raise InputError("give `label=` for classes or `target=` for a regression, not both")

    @property
    def numbers_are_targets(self) -> bool:
        """Whether whole numbers are kept as they are, and not taken for one class a sample."""
        return self.regression or self.every_step or self.target is not None

    def check_size(self, size: int, samples: int = 0) -> None:
        """Refuse data that takes `size` bytes in memory, or has that many samples, if too many."""
        check_size(size, self.max_bytes)
        if samples > MAX_SAMPLES:
            raise UnsupportedError(
                f"{samples} samples are more than the limit of {MAX_SAMPLES}; divide the data"
            )

    def check_no_split(self) -> None:
        """Refuse to choose a split of data that has none."""
        if self.split is not None and self.split != "all":
            raise NoSuchSplitError.among(self.split)

    def in_split(self, cells: Cells) -> list[int]:
        """Return the positions of the chosen split, given the split of each row or sample.

        By default that is the test split, or everything if all names are of one split.
        """
        names = cells.texts
        if self.split == "all":
            return list(range(len(names)))
        splits = [SPLIT_OF.get(name.strip().casefold(), "") for name in names]
        if "" in splits:
            i = splits.index("")
            raise InputError(
                f"{cells.place(i)} has the split {names[i]!r}, which is none of train, validation "
                'and test; correct it, or give `split="all"`'
            )
        wanted = self.split or (splits[0] if len(set(splits)) == 1 else "test")
        if wanted not in splits:
            raise NoSuchSplitError.among(wanted, splits)
        return [i for i, split in enumerate(splits) if split == wanted]

    def answers(self, y: Any, steps: Sequence[int] = ()) -> dict[str, Any]:
        """Decide whether `y` holds labels or targets.

        Fractions can only be a regression's targets. Labels for each step are kept as targets too,
        and those that are names as positions in `class_names`.

        Args:
            y: One entry for each sample, or None.
            steps: The number of steps of each sample, where it is known.

        Returns:
            Keywords of `Dataset`.
        """
        if y is None:
            return {}
        try:
            values = np.atleast_1d(np.asarray(y))
        except ValueError:  # one for each step, in sequences of different lengths
            return step_answers(y)
        if values.dtype.kind in "OT":
            listed = values.tolist()
            if np.ndim(listed[0] if listed else 0):
                return step_answers(listed)
            values = np.array([as_text(v) if isinstance(v, bytes) else v for v in listed])
        joined = values.ndim == 1 and (len(steps) == 1 or len(values) == sum(steps))
        if self.every_step and joined and len(values) != len(steps):
            return step_answers(np.split(values, np.cumsum(steps)[:-1]))
        several = values.ndim == 2 and values.shape[1] > 1 and values.size != len(steps)
        if values.dtype.kind in "SU":
            if several:
                return step_answers(values)
            return {"targets" if self.regression or self.target else "labels": values}
        fractions = values.dtype.kind == "f" and (abs(np.modf(values)[0]) > 0).any()
        stepwise = several and set(steps) == {values.shape[1]}
        targets = self.numbers_are_targets or fractions or (stepwise and not is_one_hot(values))
        return {"targets" if targets else "labels": values}


def step_answers(y: Iterable[Any], classes: Iterable[str] = ()) -> dict[str, Any]:
    """Return the keywords of `Dataset` for a label or a target at each step of each sample.

    Args:
        y: For each sample, numbers or names.
        classes: Further names, which belong to the data set but are on none of these steps.
    """
    each = list(y)
    if not all(isinstance(next(np.asarray(own, object).flat, 0), str | bytes) for own in each):
        return {"targets": each}
    words = [[class_name(word).strip() for word in np.ravel(own)] for own in each]
    if blank := [i for i, own in enumerate(words) if "" in own]:
        raise InputError(f"a step of sample {blank[0]} has no label")
    position = {name: i for i, name in enumerate(sorted(set(classes).union(*words)))}
    return {"targets": [[position[word] for word in own] for own in words], "class_names": position}
