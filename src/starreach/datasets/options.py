"""What a reader is asked for, and the rules that all readers share."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from starreach.base.errors import InputError, UnsupportedError

SPLITS = ("train", "validation", "test", "all")
#: What people call each split, in lower case.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
}
MAX_BYTES = 2**31
MAX_SAMPLES = 10**6


@dataclass(frozen=True)
class Options:
    """The keywords of `load_dataset`."""

    split: str | None = None
    regression: bool = False
    features: Sequence[str] | None = None
    max_bytes: int = MAX_BYTES
    extras: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.split not in (None, *SPLITS):
            raise InputError(f"unknown split {self.split!r}; choose from {', '.join(SPLITS)}")

    def check_size(self, size: int, samples: int = 0) -> None:
        """Refuse data that takes this many bytes in memory, if that is too many."""
        if size > self.max_bytes:
            raise UnsupportedError(
                f"the data unpacks to more than the limit of {self.max_bytes / 2**20:g} MiB; "
                "divide it, or raise max_bytes= in load_dataset"
            )
        if samples > MAX_SAMPLES:
            raise UnsupportedError(
                f"{samples} samples are more than the limit of {MAX_SAMPLES}; divide the data"
            )

    def answers(self, y: Any) -> dict[str, Any]:
        """y as the keyword of `Dataset` that it is: fractions can only be a regression's."""
        if y is None:
            return {}
        try:
            values = np.atleast_1d(np.asarray(y))
        except ValueError:  # one for each step, in sequences of different lengths
            return {"targets": y}
        fractions = values.dtype.kind == "f" and (abs(np.modf(values)[0]) > 0).any()
        return {"targets" if self.regression or fractions else "labels": values}


@contextmanager
def damaged(kind: str) -> Iterator[None]:
    """Around a library's parser, which may raise anything on bytes that it does not expect."""
    try:
        yield
    except (InputError, PermissionError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise InputError(f"it is damaged or not {kind} ({cause})") from error
