"""Reads results.csv and radii.csv: of either format, cut short, or saved again by a spreadsheet."""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_type_hints

from starreach.base.errors import InputError
from starreach.results.rows import STEP_LETTERS, UNCHECKED, AnyRow, columns

PREDATES = (
    f"proved by starreach {UNCHECKED}, which predates fixes of false verdicts; run the same "
    "command again to check it"
)


def _number(text: str) -> float:
    # A spreadsheet takes -inf for a formula, and may write a decimal comma.
    if re.fullmatch(r"=-inf|#NAME\?", text, re.IGNORECASE):
        return -math.inf
    return float(text.replace(",", "."))


def _whole(text: str) -> int:
    if not (number := _number(text)).is_integer():
        raise ValueError(f"{text!r} is not a whole number")
    return int(number)


_PARSERS: dict[object, Callable[[str], object]] = {
    int: _whole,
    float: _number,
    int | None: lambda text: _whole(text) if text else None,
    str: lambda text: text.removeprefix("'"),
}


def read_rows(folder: Path, kind: type[AnyRow]) -> list[AnyRow]:
    """Of the rows with one key, the last stands."""
    path = folder / kind.file
    text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    lines = list(enumerate(text.split("\n"), 1))
    # A title may stand above the header.
    start = next((k for k, (_, line) in enumerate(lines) if "class_name" in line.lower()), 0)
    separator = max(",;\t", key=lines[start][1].count)
    spaced = f"{separator} " in lines[start][1]
    types = get_type_hints(kind)
    header: list[str] = []
    rows: dict[tuple[Any, ...], AnyRow] = {}
    for number, line in lines[start:]:
        try:
            cells = next(
                csv.reader([line], delimiter=separator, skipinitialspace=spaced, strict=True)
            )
            if not any(cell.strip() for cell in cells):
                continue
            if header:
                row = _row(kind, types, header, cells)
                rows[row.key] = row
            else:
                header = _header(kind, cells)
        except (ValueError, csv.Error) as error:
            if number < len(lines):  # Only the text after the last line break can be torn.
                raise InputError(
                    f"line {number} of {path} is damaged ({error}); restore the file, or choose "
                    "another folder"
                ) from None
    return list(rows.values())


def _header(kind: type[AnyRow], cells: list[str]) -> list[str]:
    header, known = [cell.strip().lower() for cell in cells], columns(kind)
    format_1 = known[: known.index("note") + 1]
    named, wanted = (
        Counter(filter(None, header)),
        Counter(known if "version" in header else format_1),
    )
    if missing := wanted - named:
        raise ValueError(f"it lacks the column {min(missing)}")
    if extra := named - wanted:  # A run rewrites the table, and would lose it.
        raise ValueError(f"starreach writes no column {min(extra)[:40]!r}; keep your own in a copy")
    return header


def _row(kind: type[AnyRow], types: dict[str, Any], header: list[str], cells: list[str]) -> AnyRow:
    if len(cells) != len(header):
        raise ValueError(f"it has {len(cells)} cells, not {len(header)}")
    values: dict[str, Any] = {"version": UNCHECKED}
    values |= {n: _PARSERS[types[n]](cell) for n, cell in zip(header, cells, strict=True) if n}
    row = kind(**values)
    if row.verdict not in kind.verdicts:
        raise ValueError(f"{row.verdict!r} is not a verdict")
    if not re.match(r"\d+\.\d+\.\d+", row.version):
        raise ValueError(f"{row.version!r} is not a version")
    if set(values.get("steps", "")) - set(STEP_LETTERS.values()):
        raise ValueError("a letter of its steps is not a verdict's")
    if row.has_proof and "version" not in header:
        return replace(row, note="; ".join(filter(None, [row.note, PREDATES])))
    return row
