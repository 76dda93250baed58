"""Tables: a list of audio files, long-form sequences, or the UCR archive's one row a sample."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.errors import InputError
from starreach.datasets import text, times
from starreach.datasets.audio import read_clips
from starreach.datasets.dataset import Dataset, class_name
from starreach.datasets.options import Options
from starreach.datasets.text import LABEL_HEADERS, MISSING, Row, key

_PATH = ("path", "filepath", "file", "filename", "audio", "wav")
_ID = ("id", "sampleid", "sequenceid", "seriesid", "caseid", "sample", "sequence", "series", "case")
_TIME = ("time", "timestep", "timestamp", "step", "frame", "t")
#: Columns that would choose rows, or parts of clips, if they were read.
_SPLIT = ("split", "subset", "set", "partition")
_SEGMENT = ("start", "starttime", "onset", "offset", "end", "endtime", "stop")
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 100


@dataclass(frozen=True)
class _Table:
    header: list[str]
    body: list[Row]
    separator: str

    def column(self, names: Iterable[str]) -> int | None:
        """The column with the first of these names that any has."""
        keys = [key(name) for name in self.header]
        for name in names:
            if keys.count(name) > 1:
                raise InputError(f"two columns are called {name}; rename or remove one")
            if name in keys:
                return keys.index(name)
        return None

    def cells(self, *columns: int) -> list[Row]:
        return [Row(line, [cells[c] for c in columns]) for line, cells in self.body]


def read_table(path: Path, options: Options) -> Dataset:
    content = text.read_text(path, options)
    table = _find_header(content)
    if table is None:
        if path.suffix.lower() != ".csv":
            return _read_ucr(content, options)
        raise InputError(
            "no row is a header with the columns path,label (audio files) or "
            "id,time,<features>,label (one row a time step)"
        )
    if not table.body:
        raise InputError("there are no rows under the header")
    label = table.column(LABEL_HEADERS)
    if label is None and table.column(["x"]) is None:  # beside x, y is a coordinate
        label = table.column(["y"])
    _warn_of_columns(table, _SPLIT, "every row is read")
    files = table.column(_PATH)
    if files is None or (table.column(_ID) is not None and table.column(_TIME) is not None):
        return _read_long(table, label, options)
    if label is None:
        raise InputError(f"no column is called label (found: {', '.join(table.header)})")
    for line, (name,) in table.cells(files):
        if not name:
            raise InputError(f"line {line} has no path")
    _warn_of_columns(table, _SEGMENT, "every clip is read whole")
    names = [name.replace("\\", "/") for _, (name,) in table.cells(files)]
    labels = text.parse_labels(table.cells(label), table.separator)
    return read_clips(path.parent, names, options, **options.answers(labels))


def _warn_of_columns(table: _Table, keys: tuple[str, ...], instead: str) -> None:
    for c, name in enumerate(table.header):
        if key(name) in keys and len({cells[c] for _, cells in table.body}) > 1:
            warnings.warn(f"{instead}, whatever the column {name} says", stacklevel=2)
            return


def _find_header(content: str) -> _Table | None:
    """The table under the first row that names its columns, whatever separates them."""
    found = []
    for separator in _SEPARATORS:
        try:
            top = list(islice(text.rows(content, separator), _MAX_TITLE_ROWS))
        except InputError:  # under the wrong separator, a whole line is one overlong cell
            continue
        for line, cells in top:
            keys = {key(cell) for cell in cells if cell}
            if len(keys) > 1 and keys & {*_PATH, *_ID}:
                # A title may have such a word too, but the header has more of them.
                known = len(keys & {*_PATH, *_ID, *_TIME, *LABEL_HEADERS})
                found.append((-known, line, separator, cells))
    if not found:
        return None
    _, start, separator, header = min(found)
    while not header[-1]:
        header.pop()
    body = []
    for line, cells in text.rows(content, separator):
        if line <= start or cells[: len(header)] == header:
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(
                f"line {line} has {len(cells)} cells and the header has {len(header)}; remove "
                f"notes and totals, and quote any cell that contains {separator!r}"
            )
        body.append(Row(line, cells))
    return _Table(header, body, separator)


def _read_long(table: _Table, label: int | None, options: Options) -> Dataset:
    """Samples come in the order of their first rows, and steps in the order of their times."""
    identity, time = table.column(_ID), table.column(_TIME)
    assert identity is not None  # the header was found by it
    time = _dates(table, identity) if time is None else time
    columns = _feature_columns(table, {identity, time, label}, label is not None, options)
    groups: dict[str, list[int]] = {}
    for i, (line, (name,)) in enumerate(table.cells(identity)):
        if not name:
            raise InputError(f"line {line} has no {table.header[identity]}; fill it on every row")
        groups.setdefault(class_name(name), []).append(i)
    values = np.array(text.parse_numbers(table.cells(*columns), table.separator))
    if time is not None:
        ordered = times.in_order(table.cells(time), list(groups.values()), table.separator)
        groups = dict(zip(groups, ordered, strict=True))
    answers = {} if label is None else _answers(table, label, groups, options)
    sequences, names = [values[at] for at in groups.values()], [table.header[c] for c in columns]
    return Dataset(sequences, **answers, names=groups, feature_names=names)


def _dates(table: _Table, identity: int) -> int | None:
    """A column called date, if it has one for each step. Plain numbers there may be a feature."""
    column = table.column(("datetime", "date"))
    if column is None or not re.match(r"\d+([-/:]|\.\d+\.)", table.body[0].cells[column]):
        return None
    steps = {tuple(cells) for _, cells in table.cells(identity, column)}
    return column if len(steps) == len(table.body) else None


def _feature_columns(
    table: _Table, taken: set[int | None], labelled: bool, options: Options
) -> list[int]:
    if options.features is not None:
        folded = [_folded(name) for name in table.header]
        for name in options.features:
            if folded.count(_folded(name)) != 1:
                raise InputError(f"no one column is called {name!r} in {', '.join(table.header)}")
        return [folded.index(_folded(name)) for name in options.features]
    # A column without a name is empty, or the row numbers that pandas and R write.
    columns = [
        c
        for c, name in enumerate(table.header)
        if c not in taken
        and name != "Unnamed: 0"
        and (name or (c > 0 and any(cell for _, (cell,) in table.cells(c))))
    ]
    fix = "name the feature columns in order with `features=`"
    if labelled:  # otherwise a column of words may be the labels, under another name
        columns = [c for c in columns if not _is_remarks(table.cells(c))]
    if not columns:
        raise InputError(f"there are no feature columns beside {', '.join(table.header)}")
    for c in columns:
        if not any(text.is_number(cells[c]) for _, cells in table.body):
            raise InputError(
                f"the column {table.header[c]!r} has no plain numbers (line {table.body[0].line} "
                f"has {table.body[0].cells[c][:40]!r}); correct it, or {fix}"
            )
    numbered = [re.fullmatch(r"(\D*)(\d{1,9})", key(table.header[c])) for c in columns]
    if all(numbered) and len({match[1] for match in numbered if match}) == 1:
        order = [int(match[2]) for match in numbered if match]
        if order != sorted(set(order)):
            names = ", ".join(table.header[c] for c in columns)
            raise InputError(f"the columns {names} are not in the order of their numbers; {fix}")
    return columns


def _is_remarks(column: list[Row]) -> bool:
    filled = [cell for _, (cell,) in column if cell.casefold() not in MISSING]
    return bool(filled) and all(cell[0].isalpha() for cell in filled)


def _folded(name: str) -> str:
    return class_name(name).strip().casefold()


def _answers(
    table: _Table, label: int, groups: dict[str, list[int]], options: Options
) -> dict[str, Any]:
    """A sample's label is on any of its rows. A regression may have a target on each."""
    cells = table.cells(label)
    filled = [[i for i in at if cells[i].cells[0]] or at[:1] for at in groups.values()]
    flat = [i for at in filled for i in at]
    values = text.parse_labels([cells[i] for i in flat], table.separator)
    each = np.split(values, np.cumsum([len(at) for at in filled])[:-1])
    varying = [(name, own) for name, own in zip(groups, each, strict=True) if (own != own[0]).any()]
    if not varying:
        return options.answers([own[0] for own in each])
    if "targets" in options.answers(values) and len(flat) == len(cells):
        return {"targets": each}
    name, own = varying[0]
    raise InputError(
        f"sample {name!r} has different labels on its rows, {np.unique(own)[:3].tolist()}; "
        "give it one"
    )


def _read_ucr(content: str, options: Options) -> Dataset:
    """A label and then one feature's values on each row; NaN pads the shorter ones."""
    lines = [line.strip(" ") for line in content.split("\n")]
    numeric = [line for line in lines if re.match(r'"?[-+\d]', line)] or [content]
    separator = next((s for s in "\t;," if s in numeric[-1]), " ")
    content = "\n".join(lines)
    table = list(text.rows(content, separator))
    start = next((i for i, row in enumerate(table) if _is_ucr_row(row.cells)), len(table))
    titles, table = table[:start], table[start:]
    if not table:
        raise InputError("no row is a label and then numbers, nor a header with path or id")
    width = len(table[0].cells)
    for line, cells in titles:
        if sum(map(bool, cells)) >= width and key(cells[0]) not in LABEL_HEADERS:
            raise InputError(
                f"line {line} is a header with no id or path column, and label is not its first"
            )
    values = []
    for line, cells in table:
        if len(cells) != width:
            raise InputError(
                f"line {line} has {len(cells)} cells and line {table[0].line} has {width}; remove "
                "notes, and pad shorter sequences with NaN"
            )
        end = max((i for i, cell in enumerate(cells) if cell.casefold() not in MISSING), default=1)
        values.append(Row(line, cells[1 : end + 1]))
    firsts = [Row(line, cells[:1]) for line, cells in table]
    if any(text.is_number(cell) for _, (cell,) in firsts):
        answers = options.answers(np.ravel(text.parse_numbers(firsts, separator)))
        if "labels" in answers:  # the archive's classes are any whole numbers, such as 3 to 8
            classes, labels = np.unique(answers["labels"], return_inverse=True)
            answers = {"labels": labels, "class_names": [f"{c + 0:.0f}" for c in classes]}
    else:
        answers = options.answers(text.parse_labels(firsts, separator))
    return Dataset([x[:, None] for x in text.parse_numbers(values, separator)], **answers)


def _is_ucr_row(cells: list[str]) -> bool:
    counting = len(cells) > 3 and cells == list(map(str, range(len(cells))))  # pandas' header
    if counting or key(cells[0]) in LABEL_HEADERS:
        return False
    return len(cells) > 1 and text.is_number(cells[0 if text.is_number(cells[0]) else 1])
