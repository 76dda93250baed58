"""What hardening is asked, and what it answers. This module needs no PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import NamedTuple

from starreach.base.errors import InputError

#: The first bytes of a file that `harden` wrote. They are a protobuf field, `ir_version`, which the
#: model's own field of that name then overrides, as the last value of a field does. So the model is
#: unchanged, and a file that another tool has made from it no longer passes for harden's own.
SIGNATURE = b"\x08\xf3\xf4\xe1\x72"


@dataclass(frozen=True, kw_only=True)
class HardeningSettings:
    """The keywords of `harden` that steer training, which its docstring describes."""

    minutes: float
    steps: int | None
    validation: float
    max_drop: float
    batch_size: int
    learning_rate: float
    fix: Sequence[str]
    seed: int

    def __post_init__(self) -> None:
        limits = {"minutes": math.inf, "validation": 1, "learning_rate": 1}
        for name, limit in limits.items():
            if not (isinstance(value := getattr(self, name), Real) and 0 < float(value) < limit):
                under = "" if limit == math.inf else f" and under {limit}"
                raise InputError(f"`{name}=` must be above 0{under}, not {value!r}")
        if not (isinstance(self.max_drop, Real) and 0 <= float(self.max_drop) <= 100):
            raise InputError(f"`max_drop=` must be from 0 to 100, not {self.max_drop!r}")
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
    """What `harden` did.

    Attributes:
        out: The ONNX file.
        before: The given model's `accuracy` and `certified_accuracy`, in percent. They are
            `verify`'s counts on the validation samples.
        after: The same for the weights of `best_step`.
        validation: The positions of the validation samples in the data.
        tensors: The names of the tensors that were trained.
        steps: How many steps were taken.
        best_step: The step whose weights were chosen. At 0 they are the model's own.
        interrupted: Whether Ctrl-C ended the run.
        written: Whether `out` was written. An earlier result stays if no weights are better than
            the model's own.

    Example:
        >>> standing = Standing(samples=40, right=38, checked=20, proved=15)
        >>> standing.accuracy, standing.certified_accuracy
        (95.0, 75.0)
    """

    out: Path
    before: Standing
    after: Standing
    validation: tuple[int, ...]
    tensors: tuple[str, ...]
    steps: int
    best_step: int
    interrupted: bool
    written: bool

    def __str__(self) -> str:
        why = f"{self.steps} steps found no better weights within the allowed drop in accuracy"
        if not self.steps and not self.interrupted:
            why = "the time budget left no room for a step"
        if self.best_step:
            done = f"wrote {self.out}, with the weights of step {self.best_step} of {self.steps}"
        elif self.written:
            done = f"wrote {self.out}, with the model's own weights, as {why}"
        else:
            done = f"left the earlier result in {self.out} as it was, as {why}"
        return f"before: {self.before}\nafter:  {self.after}\n{done}"
