"""The options of `verify` and `radius`, beside those of `Settings`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import combinations
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.errors import InputError
from starreach.engines.keywords import TuningKeywords
from starreach.engines.settings import Settings
from starreach.properties.linear import Property

#: The options that choose a goal, and the pairs of them that go together.
_GOALS = ("tolerance", "prop", "threshold", "score", "top_k", "every_step", "never", "output_step")
_PAIRS = [
    *({"output_step", other} for other in _GOALS if other != "every_step"),
    *({"every_step", other} for other in ("threshold", "score", "top_k", "never")),
    {"threshold", "score"},
    {"threshold", "never"},
]


@dataclass(frozen=True, kw_only=True)
class Options:
    #: The axes of the model's input, as in "btf". None infers them.
    layout: str | None = None
    #: The rate that the model expects, if it states none.
    sample_rate: int | None = None
    #: The labels in the order of the model's outputs.
    classes: str | Sequence[object] | None = None
    #: Positions in the data, or a mask. None takes them all.
    samples: Iterable[int] | slice | None = None

    #: For regression: how far each output may move from its clean "output" or from its "target".
    tolerance: ArrayLike | None = None
    around: str = "output"
    #: A property of the flattened output, in place of "the class stays the same".
    prop: Property | None = None
    #: For a model with an output at every step: the one step that counts.
    output_step: int | None = None
    #: Where a score starts to mean its class; or the two ends of a band of hysteresis.
    threshold: float | Sequence[float] | None = None
    #: The class whose score alone is compared with the threshold.
    score: str | int | None = None
    #: The label need only be among this many highest scores.
    top_k: int | None = None
    #: Hold each step to its label or to the run without noise, and count the steps proved.
    every_step: bool = False
    #: A class that must not fire at any step.
    never: str | int | None = None

    #: A results folder to start or resume. None keeps everything in memory.
    out: str | os.PathLike[str] | None = None
    #: Worker processes; -1 is one for each core. 1 runs in this process, unless `isolate`.
    jobs: int = 1
    isolate: bool = False
    #: The address of a Dask scheduler, whose workers then do the queries.
    scheduler: str | None = None
    #: Print how the data was read, and show a progress bar on a terminal.
    progress: bool = False
    #: The heading of the HTML page.
    title: str = "Robustness report"

    def __post_init__(self) -> None:
        if not (isinstance(self.jobs, Integral) and (self.jobs >= 1 or self.jobs == -1)):
            raise InputError(f"jobs must be at least 1, or -1 for every core, not {self.jobs!r}")
        if self.tolerance is None and self.around != "output":
            raise InputError("`around=` needs `tolerance=`")
        if self.top_k is not None and not (isinstance(self.top_k, Integral) and self.top_k >= 1):
            raise InputError(f"`top_k=` must be a whole number from 1, not {self.top_k!r}")
        given = [
            name for name in _GOALS if all(getattr(self, name) is not v for v in (None, False))
        ]
        for first, second in combinations(given, 2):
            if {first, second} not in _PAIRS:
                raise InputError(f"give `{first}=` or `{second}=`, not both")
        _ = self.band

    @property
    def classifies(self) -> bool:
        return self.tolerance is None and self.prop is None

    @property
    def band(self) -> tuple[float, float] | None:
        """Where class 1 ends and where it starts, which are equal without hysteresis."""
        if self.threshold is None:
            return None
        try:
            ends = np.ravel(self.threshold).astype(float, casting="same_kind")
        except (TypeError, ValueError):
            ends = np.empty(0)
        if len(ends) not in (1, 2) or not np.isfinite(ends).all():
            raise InputError(
                "`threshold=` takes a number, or the two ends of a band of hysteresis, not "
                f"{self.threshold!r}"
            )
        return float(ends.min()), float(ends.max())


class Keywords(TuningKeywords, total=False):
    """Other options:

    method: "auto", "interval", "star", "star-lp", "deeppoly" or "exact-star".
    layout: the axes of the model's input, as in "btf"; None infers them.
    sample_rate: the rate that the model expects, if it states none.
    classes: the labels in the order of the model's outputs.
    samples: positions in the data, a slice or a mask.
    tolerance: for a regression, how far each output may move.
    around: "output" or "target", the centre of the tolerance.
    prop: a `Property` to prove in place of the class.
    output_step: the step that counts, of a model with an output at every step.
    threshold: where a score starts to mean its class, or (low, high) for hysteresis.
    score: the class whose score alone is compared with the threshold.
    top_k: the label need only be among this many highest scores.
    every_step: hold each step to its label, or else to the run without noise.
    never: a class that must not fire at any step.
    out: a results folder to start or resume.
    isolate: use a worker process even for one job.
    scheduler: the address of a Dask scheduler.
    progress: print how the input was read, and show a progress bar.
    title: the heading of the HTML page.
    """

    method: str
    layout: str | None
    sample_rate: int | None
    classes: str | Sequence[object] | None
    samples: Iterable[int] | slice | None
    tolerance: ArrayLike | None
    around: str
    prop: Property | None
    output_step: int | None
    threshold: float | Sequence[float] | None
    score: str | int | None
    top_k: int | None
    every_step: bool
    never: str | int | None
    out: str | os.PathLike[str] | None
    isolate: bool
    scheduler: str | None
    progress: bool
    title: str


NAMES = tuple(dict.fromkeys(field.name for kind in (Settings, Options) for field in fields(kind)))


def split_options(given: Mapping[str, Any]) -> tuple[Options, Settings]:
    if unknown := [name for name in given if name not in NAMES]:
        raise InputError(f"unknown option {unknown[0]!r}; choose from {', '.join(NAMES)}")
    own = {field.name for field in fields(Options)}
    options = Options(**{name: value for name, value in given.items() if name in own})
    return options, Settings(**{name: value for name, value in given.items() if name not in own})
