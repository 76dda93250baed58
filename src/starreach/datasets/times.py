"""Time stamps, which only put the steps of a sample in order."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise

from starreach.base.errors import InputError
from starreach.datasets import text
from starreach.datasets.text import Row

_DAY = 86_400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DATE_AND_CLOCK = re.compile(
    r"(?P<date>.{0,40}?)[ T_,]*(?P<hours>\d{1,9}):(?P<minutes>[0-5]?\d)(:(?P<seconds>[0-6]?\d))?"
    r"([.,](?P<fraction>\d{1,18}))? ?((?P<half>[ap])\.?m\.?)? ?(Z|UTC|GMT)?"
    r"((?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?",
    re.IGNORECASE,
)
_WITH_UNIT = re.compile(r"([^\W\d]*?)[ _]?([-+]?\d*[.,]?\d+) ?([^\W\d]*)")
#: Dates with one meaning, their separators made spaces.
_DATES = ("%Y %m %d", "%Y%m%d", "%Y %m", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d")
#: The readings of 01/02/2024 and 01/02/24. One must serve for a whole file.
_CUSTOMS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%d %b %y", "%y %b %d")


class UnreadableTimeError(InputError):
    """The cells are not all times of one kind."""


def in_order(
    cells: Sequence[Row], samples: Sequence[Sequence[int]], separator: str, *, ties: bool = False
) -> list[list[int]]:
    """Each sample's positions in `cells`, which hold one time each, from first to last.

    With `ties`, a sample that is already in order may repeat a time.

    >>> cells = [Row(1, ["10:00:00"]), Row(2, ["9:59:59.5"])]
    >>> in_order(cells, [[0, 1]], ",")
    [[1, 0]]
    """
    first, *others = readings = _readings(cells, separator)
    orders = [[sorted(at, key=times.__getitem__) for at in samples] for times in readings]
    if others and any(order != orders[0] for order in orders):
        line, (cell,) = next(c for i, c in enumerate(cells) if len({t[i] for t in readings}) > 1)
        raise InputError(
            f"line {line} has the time {cell!r}, whose day and month can be read in two ways that "
            "order the steps differently; write dates like 2024-01-31"
        )
    for given, at in zip(samples, orders[0], strict=True):
        if ties and at == list(given):
            continue
        for i, j in pairwise(at):
            if first[i] == first[j]:
                one, other = cells[i].line, cells[j].line
                where = f"line {one} gives" if one == other else f"lines {one} and {other} give"
                raise InputError(
                    f"{where} one sample two steps at the time {cells[i].cells[0]}; remove one"
                )
        if at != list(given):
            _check_no_wrap([first[i] for i in at], cells[at[0]], cells[at[-1]])
    return orders[0]


def _readings(cells: Sequence[Row], separator: str) -> list[list[Decimal]]:
    """Every way to read all the times. Decimals keep the nanoseconds that a float would lose."""
    if not text.is_number(cells[0].cells[0]):
        marked = [_WITH_UNIT.fullmatch(cell) for _, (cell,) in cells]
        if all(marked) and len({(m[1], m[3]) for m in marked if m}) == 1:  # 20 ms, or step_3
            cells = [Row(row.line, [m[2]]) for row, m in zip(cells, marked, strict=True) if m]
    numeric = [text.is_number(cell) for _, (cell,) in cells]
    if all(numeric):
        text.check_numbers(cells, separator)
        return [[Decimal(text.plain_number(cell)) for _, (cell,) in cells]]
    if any(numeric):
        raise _unreadable(cells[numeric.index(False)])
    readings: dict[str, list[Decimal]] = {custom: [] for custom in _CUSTOMS}
    dated = set()
    for line, (cell,) in cells:
        date, clock = _split(cell)
        dated.add(bool(date))
        for custom in list(readings):
            if (start := _midnight(date, custom)) is None or len(dated) > 1:
                del readings[custom]
            else:
                readings[custom].append(start + clock)
        if not readings:
            raise _unreadable(Row(line, [cell]))
    return [list(times) for times in dict.fromkeys(map(tuple, readings.values()))]


def _unreadable(row: Row) -> UnreadableTimeError:
    return UnreadableTimeError(
        f"line {row.line} has the time {row.cells[0][:40]!r}; write every time as a number, or "
        "every time like 13:00:00 or 2024-01-31 13:00:00"
    )


def _split(cell: str) -> tuple[str, Decimal]:
    """The date as it is written, and the seconds from its midnight in UTC."""
    if not (clock := _DATE_AND_CLOCK.fullmatch(cell)):
        return cell or "?", Decimal(0)
    hours = int(clock["hours"])
    if clock["half"]:
        hours = hours % 12 + (12 if clock["half"] in "pP" else 0)
    zone = 3600 * int(clock["zone_hours"] or 0) + 60 * int(clock["zone_minutes"] or 0)
    # Without seconds, a fraction shows that the fields are minutes and seconds: 59:59.9.
    scale = 1 if clock["fraction"] and not clock["seconds"] else 60
    whole = scale * (60 * hours + int(clock["minutes"])) + int(clock["seconds"] or 0)
    whole += zone if clock["sign"] == "-" else -zone
    return clock["date"], whole + Decimal(f"0.{clock['fraction'] or 0}")


@lru_cache(maxsize=2**12)
def _midnight(date: str, custom: str) -> Decimal | None:
    """The seconds from 1970 to a date, or in the days of a duration. None if it is neither."""
    if days := re.fullmatch(r"|([-+]?\d{1,9}) days?,?( \+)?", date):
        return Decimal(_DAY * int(days[1] or 0))
    moment = None
    with suppress(ValueError):
        moment = datetime.fromisoformat(date)
    for form in (*_DATES, custom):
        with suppress(ValueError):
            moment = moment or datetime.strptime(re.sub(r"[-/., ]+", " ", date).strip(), form)
    if moment is None:
        return None
    elapsed = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    return Decimal(elapsed // timedelta(microseconds=1)).scaleb(-6)


def _check_no_wrap(times: list[Decimal], first: Row, last: Row) -> None:
    """Refuse to sort clock times that lie closer together across midnight than within one day."""
    clock = _DATE_AND_CLOCK.fullmatch(last.cells[0])
    if clock is None or clock["date"]:
        return
    widest = max(later - earlier for earlier, later in pairwise(times))
    span = times[-1] - times[0]
    # Two fields may be minutes and seconds, which start again at 60.
    periods = [_DAY] if clock["seconds"] else [3600] if clock["fraction"] else [_DAY, 60 * 3600]
    if any(0 < period - span < widest for period in periods):
        raise InputError(
            f"line {first.line} has the time {first.cells[0]} and line {last.line} has "
            f"{last.cells[0]}, so the clock may have started again; write the dates too"
        )
