"""The answer to one query, also when it fails."""

import math
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.errors import UnsupportedError
from starreach.perturbations.signal import Signal
from starreach.results.rows import one_line


def describe(error: Exception) -> str:
    """One line, with the place that a bug report needs."""
    what = f"{type(error).__name__}: {error}"[:500].removesuffix(": ")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return one_line(f"{what} ({Path(frame.filename).name}, line {frame.lineno})")


class Answer(NamedTuple):
    verdict: str
    margin_lower: float = -math.inf
    seconds: float = 0.0
    stage: str = ""
    counterexample: Array | None = None
    timed_out: bool = False
    reason: str = ""
    #: Where the counterexample lies: the member of the set, and its parameters θ.
    member: Signal | None = None
    theta: Floats | None = None
    #: A letter for each step's verdict, where steps are counted.
    steps: str = ""


def guarded(ask: Callable[[], Answer]) -> Answer:
    """The answer with its time. Whatever goes wrong inside, it is then `unknown` or `error`."""
    start = clock.now()
    try:
        answer = ask()
    except UnsupportedError as error:
        answer = Answer("unknown", reason=one_line(str(error)))
    except Exception as error:
        answer = Answer("error", reason=describe(error))
    return answer._replace(seconds=clock.now() - start)
