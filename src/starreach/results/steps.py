"""The verdicts of a stream's steps, as a string with one letter for each.

This module joins such strings, shortens them for a table, and counts false wakes in them.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

#: The letter for each verdict in a row's `steps`.
STEP_LETTERS = {"verified": "v", "falsified": "f", "unknown": "u", "misclassified": "m"}
#: A firing step within this many seconds of the last one that was counted is the same wake.
REFRACTORY_SECONDS = 1.0
#: A table has the letters themselves up to this many steps, and run lengths beyond.
_MOST_LETTERS = 1000
#: More steps than any recording has, so that a damaged run length takes no memory.
_MOST_STEPS = 2**28
#: Where two findings about a step differ, the letter that comes first here stands.
_RANKED = b"mfvu"


def joined(first: str, second: str) -> str:
    """Join two findings about the same steps. Either may be empty.

    Example:
        >>> joined("uvvu", "vfuu")
        'vfvu'
    """
    length, to_rank = max(len(first), len(second)), bytes.maketrans(_RANKED, bytes(range(4)))
    ranks = (each.ljust(length, "u").encode().translate(to_rank) for each in (first, second))
    best = np.minimum(*(np.frombuffer(each, np.uint8) for each in ranks))
    return best.tobytes().translate(bytes.maketrans(bytes(range(4)), _RANKED)).decode()


def runs(steps: str, letters: str) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each run of steps that have one of these letters."""
    return (run.span() for run in re.finditer(f"[{letters}]+", steps))


def encoded(steps: str) -> str:
    """Return the text for a table, in which a long string has a count after each repeated letter.

    Example:
        >>> encoded("v" * 2000 + "f" + "u" * 30)
        'v2000fu30'
    """
    if len(steps) <= _MOST_LETTERS:
        return steps
    return re.sub("v{2,}|f{2,}|u{2,}|m{2,}", lambda run: f"{run[0][0]}{len(run[0])}", steps)


def decoded(text: str) -> str:
    """Undo `encoded`. Raises `ValueError` if the text is none of its results."""
    if re.search(r"^\d|[^vfum0-9]", text):
        raise ValueError("a letter of its steps is not a verdict's")
    parts = [(letter, int(count or 1)) for letter, count in re.findall(r"(\D)(\d*)", text)]
    if sum(count for _, count in parts) > _MOST_STEPS:
        raise ValueError("it has too many steps")
    return "".join(letter * count for letter, count in parts)


def count_wakes(steps: str, letters: str, hop: float) -> int:
    """Count the wakes of a detector that fires at the steps with these letters.

    After a wake it is deaf for `REFRACTORY_SECONDS`. That count is the most firing steps that are
    so far apart, so it cannot fall when more steps fire.

    Args:
        steps: The letters of a row.
        letters: Those that are taken to fire.
        hop: The seconds from one step to the next.

    Example:
        >>> count_wakes("vfffvvvvfv", "f", hop=0.25)
        2
    """
    gap, count, ready = max(math.ceil(REFRACTORY_SECONDS / hop - 1e-9), 1), 0, 0
    for start, end in runs(steps, letters):
        if (start := max(start, ready)) < end:
            wakes = -(-(end - start) // gap)
            count, ready = count + wakes, start + wakes * gap
    return count


def wakes_an_hour(rows: Iterable[Any]) -> tuple[float, float] | None:
    """Pool the false wakes an hour of rows under `never`: those found, and those not excluded."""
    counted = [row for row in rows if getattr(row, "wakes_possible", None) is not None]
    if not (seconds := sum(row.duration for row in counted)):
        return None
    found = sum(row.wakes_found * row.duration for row in counted)
    return found / seconds, sum(row.wakes_possible * row.duration for row in counted) / seconds
