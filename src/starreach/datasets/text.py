"""Rows, numbers and labels from text, as people and spreadsheets write them."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.datasets.dataset import class_name
from starreach.datasets.options import Options

MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null"}
#: Marks of a missing value that are also names: of a null class, North America, Min Nan.
_ALSO_NAMES = {"na", "nan", "null"}
LABEL_HEADERS = ("label", "labels", "class", "classlabel", "target")
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path, options: Options) -> str:
    # Split into Python strings, text takes about eight times its size.
    options.check_size(8 * path.stat().st_size)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError("the file is not UTF-8 text; save it as UTF-8 (CSV UTF-8)") from error


def rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that are neither blank nor comments, with their cells stripped."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} cannot be read: {error}") from error


def key(header: str) -> str:
    """A column's name without case, spaces, punctuation or a unit in brackets."""
    return re.sub(r"[(\[].*[)\]]$|[\W_]", "", class_name(header).casefold())


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def parse_numbers(table: Sequence[Row], separator: str) -> list[Floats]:
    """Each row's cells as numbers, with one decimal mark for the whole table."""
    check_numbers(table, separator)
    return [np.array([float(plain_number(cell)) for cell in cells]) for _, cells in table]


def plain_number(cell: str) -> str:
    return cell.replace(",", ".").replace("−", "-")


def check_numbers(table: Sequence[Row], separator: str) -> None:
    marked: dict[str, tuple[int, str]] = {}
    ambiguous = True
    for line, cells in table:
        for cell in cells:
            if not is_number(cell):
                if cell.casefold() in MISSING:
                    raise InputError(
                        f"line {line} has a missing value or NaN ({cell!r}); fill or remove it"
                    )
                raise InputError(
                    f"line {line} has {cell[:40]!r} where a number belongs; write it like -1234.5, "
                    "with no thousands separators"
                )
            if mark := "." if "." in cell else "," if "," in cell else None:
                marked.setdefault(mark, (line, cell))
                ambiguous = ambiguous and _GROUPED.fullmatch(cell) is not None
    if len(marked) == 2:
        raise InputError(
            "line {} has {!r} but line {} has {!r}; use one decimal mark and no thousands "
            "separators".format(*marked["."], *marked[","])
        )
    # Semicolons come with decimal commas, and other separators with decimal points.
    unusual = "." if separator == ";" else ","
    if unusual in marked and ambiguous:
        raise InputError(
            "line {} has {!r}, which may be a decimal or thousands; save with commas between "
            "cells, decimal points and no thousands separators".format(*marked[unusual])
        )


def parse_labels(table: Sequence[Row], separator: str) -> Any:
    """The one cell of each row: numbers if all are, and names otherwise."""
    distinct = {cell for _, (cell,) in table}
    named = len(distinct) > 1 and not any(map(is_number, distinct))
    doubtful = {cell for cell in distinct if named and cell.casefold() in _ALSO_NAMES}
    missing = {c for c in distinct if c.casefold() in MISSING or re.fullmatch(r"#[A-Z/0]+[!?]", c)}
    missing -= doubtful | ({"-"} if "+" in distinct else set())
    for line, (cell,) in table:
        if cell in missing:
            raise InputError(f"line {line} has no label ({cell!r}); fill it or remove the row")
    for name in sorted(doubtful):
        warnings.warn(f"the label {name!r} is read as a class, not as missing", stacklevel=2)
    words = [row for row in table if not is_number(row.cells[0])]
    if not words:
        return np.ravel(parse_numbers(table, separator))
    if len(words) == 1 and len(table) > 2:
        raise InputError(
            f"line {words[0].line} has the only label that is not a number, "
            f"{words[0].cells[0][:40]!r}; correct it"
        )
    return np.array([class_name(cell) for _, (cell,) in table])


def read_label_list(path: Path, options: Options) -> Any:
    """One label a line, under a header or not."""
    table = list(rows(read_text(path, options), "\t"))
    if table and key(table[0].cells[0]) in (*LABEL_HEADERS, "y"):
        del table[0]
    for line, cells in table:
        if len(cells) > 1:
            raise InputError(f"line {line} has several cells; give one label a line")
    return parse_labels(table, "\t")
