"""The text form of rows: results.csv and radii.csv, with one line for each row.

A table is read whatever release wrote it, also if it was cut short or saved again by a spreadsheet.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, get_type_hints

from starreach.base.errors import InputError
from starreach.results.migrations import FORMAT_1_CELLS, migrated_row
from starreach.results.rows import AnyRow, BaseRow, Key, cells, columns
from starreach.results.steps import decoded

_FORMULA = re.compile(r"\s*[=+\-@']")


def csv_line(values: Iterable[object]) -> str:
    """One line of CSV. Text that a spreadsheet would run as a formula gets a leading '."""
    safe = ["'" + v if isinstance(v, str) and _FORMULA.match(v) else v for v in values]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(safe)
    return text.getvalue()


def to_csv(kind: type[AnyRow], rows: Iterable[AnyRow]) -> str:
    """The whole table, with its header."""
    return "".join(map(csv_line, [columns(kind), *map(cells, rows)]))


def _number(text: str) -> float:
    # A spreadsheet takes -inf for a formula, and may write a decimal comma.
    return -math.inf if text.lower() in ("=-inf", "#name?") else float(text.replace(",", "."))


def _whole(text: str) -> int:
    if not (number := _number(text)).is_integer():
        raise ValueError(f"{text!r} is not a whole number")
    return int(number)


_PARSERS: dict[object, Callable[[str], object]] = {
    int: _whole,
    float: _number,
    int | None: lambda text: _whole(text) if text else None,
    float | None: lambda text: _number(text) if text else None,
    str: lambda text: text.removeprefix("'"),
}


def read_rows(folder: Path, kind: type[AnyRow]) -> list[AnyRow]:
    """Read a folder's table, in today's format. Of the rows with one key, the last stands.

    Raises:
        InputError: A line is damaged. A last line that stops short is not, and is passed over.
    """
    path = folder / kind.file
    text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    lines = list(enumerate(text.split("\n"), 1))
    # A title may stand above the header.
    start = next((k for k, (_, line) in enumerate(lines) if "class_name" in line.lower()), 0)
    separator = max(",;\t", key=lines[start][1].count)
    spaced = f"{separator} " in lines[start][1]
    types = get_type_hints(kind)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # for a long recording's steps
    header: list[str] = []
    rows: dict[Key, AnyRow] = {}
    for number, line in lines[start:]:
        try:
            texts = next(
                csv.reader([line], delimiter=separator, skipinitialspace=spaced, strict=True)
            )
            if not any(cell.strip() for cell in texts):
                continue
            if header:
                row = _row(kind, types, header, texts)
                rows[row.key] = row
            else:
                header = _header(kind, texts)
        except (ValueError, csv.Error) as error:
            if number < len(lines):  # Only the text after the last line break can be torn.
                raise InputError(
                    f"line {number} of {path} is damaged ({error}); restore the file, or choose "
                    "another folder"
                ) from None
    return list(rows.values())


def _header(kind: type[BaseRow], texts: list[str]) -> list[str]:
    """Check a header. It may lack the columns that an earlier release did not write."""
    header, needed = [text.strip().lower() for text in texts], Counter(kind.leading.split())
    named = Counter(filter(None, header))
    known = Counter(columns(kind))
    if (named & known) - needed:  # Only format 1 does not say which release made a row.
        needed.update(FORMAT_1_CELLS.keys())
    if missing := needed - named:
        raise ValueError(f"it lacks the column {min(missing)}")
    if extra := named - known:  # A run rewrites the table, and would lose such a column.
        raise ValueError(f"starreach writes no column {min(extra)[:40]!r}; keep your own in a copy")
    return header


def _row(kind: type[AnyRow], types: dict[str, Any], header: list[str], texts: list[str]) -> AnyRow:
    if len(texts) != len(header):
        raise ValueError(f"it has {len(texts)} cells, not {len(header)}")
    given = {n: _PARSERS[types[n]](text) for n, text in zip(header, texts, strict=True) if n}
    values: dict[str, Any] = FORMAT_1_CELLS | given
    if "steps" in values:
        values["steps"] = decoded(values["steps"])
    row = kind(**values)
    if row.verdict not in kind.verdicts:
        raise ValueError(f"{row.verdict!r} is not a verdict")
    if not re.match(r"\d+\.\d+\.\d+", row.version):
        raise ValueError(f"{row.version!r} is not a version")
    return migrated_row(row)
