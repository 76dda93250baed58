"""The options of `verify` and `radius`, beside those of the method in `Settings`.

Each is declared once, here. `DECLARED` has them all, and the keywords, `help()` and the command
line's flags are made from it.
"""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.errors import InputError
from starreach.base.options import check_names, declared, option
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
#: The shares of the samples that a gate can hold to a floor, by their keys in a plan.
SHARES = {"pr": "proved percentage robustness", "accuracy": "certified accuracy"}
KERNEL_SETS = ("xnnpack", "optimised", "reference")
ROUNDINGS = ("nearest", "truncate")

#: The most steps in a mean. Each is a term of every inequality.
MOST_AVERAGED = 1000

_reading = partial(option, group="reading the model and the data")
_goal = partial(option, group="the goal, where it is not that the class stays the same")
_running = partial(option, group="running")


def _positions(text: str) -> slice | list[int]:
    try:
        if ":" in text:
            return slice(*(int(part) if part else None for part in text.split(":", 2)))
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{text!r} is not like 3,7 or 0:100") from None


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """How to read the model and the data, what to prove of them, and how to run."""

    out: str | os.PathLike[str] | None = _running(
        None, "a results folder to start or resume", metavar="DIR"
    )
    samples: Iterable[int] | slice | None = _running(
        None, "only the samples at these positions", parse=_positions, metavar="3,7|0:100"
    )
    jobs: int = _running(1, "worker processes, or -1 for every core", parse=int, metavar="N")
    scheduler: str | None = _running(None, "run on this Dask cluster", metavar="ADDRESS")

    layout: str | None = _reading(
        None,
        "the input axes, as in btf: b(atch), t(ime), f(eature), 1 for a unit axis",
        metavar="L",
    )
    sample_rate: int | None = _reading(
        None, "the sample rate that the model expects, if it states none", parse=int, metavar="HZ"
    )
    classes: str | Sequence[object] | None = _reading(
        None, "the labels in the order of the outputs, as in no,yes or 1..9", metavar="LIST"
    )
    full_scale: float | None = _reading(
        None,
        "the level at which audio saturates, or inf; by default 1, if the clips lie within ±1",
        parse=float,
        metavar="LEVEL",
    )
    kernels: str | None = _reading(
        None, "the runtime's kernel set; by default a proof covers all", choices=KERNEL_SETS
    )
    input_rounding: str | None = _reading(
        None, "how your code rounds a file's integer input; by default nearest", choices=ROUNDINGS
    )
    output_step: int | None = _reading(
        None, "the step that counts, if there is an output at each step", parse=int, metavar="T"
    )

    threshold: float | Sequence[float] | None = _goal(
        None,
        "where a score starts to mean its class, or two numbers for hysteresis",
        parse=float,
        nargs="+",
        metavar="P",
    )
    score: str | int | None = _goal(
        None, "compare this class's score alone with the threshold", metavar="CLASS"
    )
    top_k: int | None = _goal(
        None, "the label need only stay among this many highest scores", parse=int, metavar="K"
    )
    every_step: bool = _goal(False, "each step keeps its label, or else its clean decision")
    never: str | int | None = _goal(None, "this class fires at no step", metavar="CLASS")
    average: int = _goal(
        1, "decide on the mean scores of this many steps, up to each one", parse=int, metavar="N"
    )
    tolerance: ArrayLike | Mapping[Any, Any] | None = _goal(
        None,
        "for a regression, how far the outputs may move, as in 0.5, 5% or, for below and above, "
        "10:2; one for all, one for each, or some by name",
        nargs="+",
        metavar="[NAME=]X",
    )
    around: str = _goal("output", "the centre of the tolerance", choices=("output", "target"))

    prop: Property | None = option(
        None, "a `Property` of the output to prove in place of the class"
    )
    isolate: bool = option(False, "use a worker process even for one job")
    progress: bool = option(False, "print the claim, and show a progress bar on a terminal")
    title: str = option("Robustness report", "the heading of the HTML page")

    def __post_init__(self) -> None:
        if not (isinstance(self.jobs, Integral) and (self.jobs >= 1 or self.jobs == -1)):
            raise InputError(f"jobs must be at least 1, or -1 for every core, not {self.jobs!r}")
        for name, known in (("kernels", KERNEL_SETS), ("input_rounding", ROUNDINGS)):
            if (value := getattr(self, name)) not in (None, *known):
                raise InputError(f"`{name}=` must be {' or '.join(known)}, not {value!r}")
        if self.tolerance is None and self.around != "output":
            raise InputError("`around=` needs `tolerance=`")
        if self.top_k is not None and not (isinstance(self.top_k, Integral) and self.top_k >= 1):
            raise InputError(f"`top_k=` must be a whole number from 1, not {self.top_k!r}")
        if not (isinstance(self.average, Integral) and 1 <= self.average <= MOST_AVERAGED):
            raise InputError(
                f"`average=` must be a whole number from 1 to {MOST_AVERAGED}, not {self.average!r}"
            )
        if self.average > 1 and not self.classifies:
            raise InputError("`average=` is for goals about classes, not a tolerance or a property")
        given = [
            name for name in _GOALS if all(getattr(self, name) is not v for v in (None, False))
        ]
        for first, second in combinations(given, 2):
            if {first, second} not in _PAIRS:
                raise InputError(f"give `{first}=` or `{second}=`, not both")
        _ = self.band

    @property
    def classifies(self) -> bool:
        """Whether the goal is about classes."""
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


#: Every option of `verify` and `radius`. `jobs` is that of the whole run, not of one query.
DECLARED = declared(Settings, VerifyOptions)


def split_options(given: Mapping[str, Any]) -> tuple[VerifyOptions, Settings]:
    """Check the keywords of a call, and share them between the two records."""
    check_names(given, Settings, VerifyOptions)
    own = declared(VerifyOptions)
    options = VerifyOptions(**{name: value for name, value in given.items() if name in own})
    return options, Settings(**{name: value for name, value in given.items() if name not in own})
