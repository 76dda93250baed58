"""The options of `verify` and `radius`, beside those of `Settings`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from numpy.typing import ArrayLike

from starreach.base.errors import InputError
from starreach.engines.settings import Settings
from starreach.specs.property import Property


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


NAMES = tuple(dict.fromkeys(field.name for kind in (Settings, Options) for field in fields(kind)))


def split_options(given: dict[str, Any]) -> tuple[Options, Settings]:
    if unknown := [name for name in given if name not in NAMES]:
        raise InputError(f"unknown option {unknown[0]!r}; choose from {', '.join(NAMES)}")
    own = {field.name for field in fields(Options)}
    options = Options(**{name: value for name, value in given.items() if name in own})
    if not (isinstance(options.jobs, Integral) and (options.jobs >= 1 or options.jobs == -1)):
        raise InputError(f"jobs must be at least 1, or -1 for every core, not {options.jobs!r}")
    return options, Settings(**{name: value for name, value in given.items() if name not in own})
