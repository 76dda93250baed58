"""What hardening is asked, and what it answers. This file needs no PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import NamedTuple

from starreach.base.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`harden` describes these."""

    minutes: float
    steps: int | None
    validation: float
    max_drop: float
    batch_size: int
    learning_rate: float
    fix: Sequence[str]
    seed: int

    def __post_init__(self) -> None:
        limits = {"minutes": math.inf, "validation": 1, "max_drop": 100, "learning_rate": 1}
        for name, limit in limits.items():
            if not (isinstance(value := getattr(self, name), Real) and 0 < float(value) < limit):
                under = "" if limit == math.inf else f" and under {limit}"
                raise InputError(f"`{name}=` must be above 0{under}, not {value!r}")
        counts = {"batch_size": 1, "seed": 0} | ({} if self.steps is None else {"steps": 1})
        for name, least in counts.items():
            if not (isinstance(value := getattr(self, name), Integral) and int(value) >= least):
                raise InputError(f"`{name}=` must be a whole number from {least}, not {value!r}")


class Standing(NamedTuple):
    """How many validation samples are right, and how many of those `checked` are proved."""

    samples: int
    right: int
    checked: int
    proved: int

    @property
    def accuracy(self) -> float:
        return 100 * self.right / self.samples

    @property
    def certified_accuracy(self) -> float:
        return 100 * self.proved / self.checked

    def __str__(self) -> str:
        return (
            f"accuracy {self.accuracy:.1f}% ({self.right} of {self.samples}), certified accuracy "
            f"{self.certified_accuracy:.1f}% ({self.proved} of {self.checked})"
        )


@dataclass(frozen=True, kw_only=True)
class Hardening:
    """What `harden` did. `before` and `after` have `accuracy` and `certified_accuracy`, in percent.

    Both are `verify`'s counts on the samples at the positions `validation`.

    >>> standing = Standing(samples=40, right=38, checked=20, proved=15)
    >>> standing.accuracy, standing.certified_accuracy
    (95.0, 75.0)
    """

    out: Path
    before: Standing
    after: Standing
    validation: tuple[int, ...]
    #: The names of the tensors that were trained.
    tensors: tuple[str, ...]
    steps: int
    #: The step whose weights were written. At 0 they are the model's own.
    best_step: int
    interrupted: bool

    def __str__(self) -> str:
        kept = f"the weights of step {self.best_step} of {self.steps}"
        if not self.steps and not self.interrupted:
            kept = "the model's own weights, as the time budget left no room for a step"
        elif not self.best_step:
            kept = f"the model's own weights, as {self.steps} steps found none better"
        return f"before: {self.before}\nafter:  {self.after}\nwrote {self.out}, with {kept}"
