"""The order of a sample's steps, from their time stamps. pandas reads dates and durations.

Times only order the steps. So a date such as 01/02/2024 is read in every way that fits the whole
column, and is refused only if the readings give different orders.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Ints
from starreach.base.errors import InputError
from starreach.base.tables import Cells, is_number

_MINUTE = 60 * 10**9
_DAY = 24 * 60 * _MINUTE
_WITH_UNIT = re.compile(r"([^\W\d]*?)[ _]?([-+]?\d*[.,]?\d+) ?([^\W\d]*)")
_SHORT_YEAR = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d\d?)(?!\d)")
_CLOCK = re.compile(r"\d+:\d")
_TWO_FIELDS = re.compile(r"\d+:\d\d(\.\d+)?")


class UnreadableTimeError(InputError):
    """The cells are not all times of one kind."""


def in_order(cells: Cells, samples: Sequence[Ints], *, ties: bool = False) -> list[Ints]:
    """Sort each sample's steps by time.

    Args:
        cells: The time of every step.
        samples: For each sample, the positions of its steps in `cells`.
        ties: Whether a sample that is already in order may repeat a time.

    Returns:
        Each sample's positions, from its first step to its last.

    Raises:
        InputError: A time cannot be read or is repeated, or the order is in doubt.

    Example:
        >>> in_order(Cells(["10:00:00", "9:59:59.5"], [1, 2]), [np.arange(2)])
        [array([1, 0])]
    """
    readings, periods = _readings(cells)
    times = readings[0]
    orders = [[at[np.argsort(each[at], kind="stable")] for at in samples] for each in readings]
    for other, order in zip(readings[1:], orders[1:], strict=True):
        if not all(map(np.array_equal, order, orders[0])):
            i = int(np.argmax(other != times))
            raise InputError(
                f"{cells.place(i)} has the time {cells.texts[i]!r}, whose day and month can be "
                "read in two ways that order the steps differently; write dates like 2024-01-31"
            )
    for given, at in zip(samples, orders[0], strict=True):
        gaps, moved = np.diff(times[at]), not np.array_equal(at, given)
        if (gaps == 0).any() and (moved or not ties):
            i, j = at[np.argmax(gaps == 0) :][:2]
            one, two = cells.lines[i], cells.lines[j]
            where = f" {one} gives" if one == two else f"s {one} and {two} give"
            raise InputError(
                f"{cells.unit}{where} one sample two steps at the time {cells.texts[i]}; remove one"
            )
        # Clock times that lie closer together across midnight than within a day have no order.
        if moved and any(0 < period - gaps.sum() < gaps.max() for period in periods):
            first, last = (f"{cells.place(i)} has the time {cells.texts[i]}" for i in at[[0, -1]])
            raise InputError(
                f"{first} and {last}, so the clock may have started again; write the dates too"
            )
    return orders[0]


def _readings(cells: Cells) -> tuple[list[Array], list[int]]:
    """Return every way to read all the times, and the periods after which they may start again."""
    if not is_number(cells.texts[0]):
        marked = [match for cell in cells.texts if (match := _WITH_UNIT.fullmatch(cell))]
        if len(marked) == len(cells.texts) and len({(m[1], m[3]) for m in marked}) == 1:
            cells = replace(cells, texts=[match[2] for match in marked])  # 20 ms, or step_3
    if all(map(is_number, set(cells.texts))):
        values = cells.numbers()
        if (
            max(map(len, cells.texts)) > 15
        ):  # Decimals keep the nanoseconds that a float would lose.
            values = np.array(list(map(Decimal, cells.plain_numbers())))
        return [values], []
    numeric = list(map(is_number, cells.texts))
    clocks = [_CLOCK.match(cell) is not None for cell in cells.texts]
    if any(numeric) or len(set(clocks)) > 1:
        raise _unreadable(
            cells, numeric.index(False) if any(numeric) else clocks.index(not clocks[0])
        )
    texts, periods = [re.sub(r"(:\d\d),(\d)", r"\1.\2", cell) for cell in cells.texts], [_DAY]
    if all(map(_TWO_FIELDS.fullmatch, texts)):
        # Hours and minutes sort as minutes and seconds do, but start again at 24 and not at 60.
        periods = [60 * _MINUTE] + [24 * _MINUTE] * all("." not in cell for cell in texts)
        texts = [f"0:{cell}" for cell in texts]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns of the very doubts that are checked here
        spellings = [texts]
        if all(map(_SHORT_YEAR.match, texts)):  # pandas infers no format for 01/02/24
            spellings = [[_with_century(cell, field) for cell in texts] for field in (3, 1)]
        readings = [reading for spelling in spellings for reading in _parsed(spelling)]
    if all(unread.any() for _, unread in readings):
        raise _unreadable(cells, max(int(unread.argmax()) for _, unread in readings))
    return [times for times, unread in readings if not unread.any()], periods * clocks[0]


def _with_century(cell: str, field: int) -> str:
    """Write field 1 or 3 of a date as a year from 1969 to 2068, as POSIX reads two digits."""
    match = _SHORT_YEAR.match(cell)
    assert match is not None
    year = 1969 + (int(match[field]) - 69) % 100
    return f"{cell[: match.start(field)]}{year}{cell[match.end(field) :]}"


def _parsed(texts: list[str]) -> list[tuple[Array, Array]]:
    """Let pandas read the times, strictly at first and then with a format for each cell.

    Returns:
        For each reading, the times in nanoseconds and a mask of the cells that it cannot read.
    """
    import pandas as pd

    def dates(**how: Any) -> Any:
        return pd.to_datetime(texts, utc=True, errors="coerce", **how)

    def durations() -> Any:
        # Given letters after a clock time, such as PM, pandas would drop them.
        kept = ["" if re.search(r":.*[^\d:.]", cell) else cell for cell in texts]
        return pd.to_timedelta(kept, errors="coerce")

    guess = pd.tseries.api.guess_datetime_format
    formats = {guess(texts[0], dayfirst=dayfirst) or "ISO8601" for dayfirst in (False, True)}
    formats = {each for each in formats if not re.match(r"%Y.?%d", each)}  # nobody writes that
    attempts: tuple[Callable[[], list[Any]], ...] = (
        lambda: [dates(format="ISO8601")],
        lambda: [durations()],
        lambda: [dates(format=each) for each in sorted(formats)],
        lambda: [dates(format="mixed", dayfirst=dayfirst) for dayfirst in (False, True)],
    )
    readings = [(np.zeros(len(texts)), np.ones(len(texts), bool))]
    for attempt in attempts:
        with suppress(ValueError, OverflowError):
            readings = [(each.as_unit("ns").asi8, each.isna()) for each in attempt()]
        if not all(unread.any() for _, unread in readings):
            break
    return readings


def _unreadable(cells: Cells, i: int) -> UnreadableTimeError:
    return UnreadableTimeError(
        f"{cells.place(i)} has the time {cells.texts[i][:40]!r}; write every time as a number, or "
        "every time like 13:00:00 or 2024-01-31 13:00:00"
    )
