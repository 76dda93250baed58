"""What the columns of a table mean, and the data set that they make.

A table from `base.tables` is one of these:

- a list of audio files, with one row a clip;
- a long table, with one row a time step;
- a wide table, with one row a sample and one column a step;
- a file of the UCR archive, which is a wide table with the label first and no header.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats, Ints
from starreach.base.audio import SUFFIXES
from starreach.base.errors import InputError
from starreach.base.tables import (
    MISSING,
    Cells,
    TextTable,
    column_key,
    composed,
    is_number,
    read_text,
    split_rows,
)
from starreach.datasets.audio import read_clips
from starreach.datasets.dataset import Dataset
from starreach.datasets.options import SPLIT_OF, ReadOptions, UnknownRowsError, step_answers
from starreach.datasets.times import in_order

#: What people call each column, as `column_key` spells it, and in order of preference.
LABEL = ("label", "labels", "class", "classlabel", "target")
_PATH = ("path", "filepath", "file", "filename", "fname", "audio", "audiopath", "audiofile", "wav")
_ID = ("id", "sampleid", "sequenceid", "seriesid", "caseid", "sample", "sequence", "series", "case")
_TIME = ("time", "timestep", "timestamp", "step", "frame", "t")
_SPLIT = ("split", "subset", "set", "partition")
#: The number of a step in a column's name, as in t3, ax_t3 or step_3_ax, or a bare number or date.
_STEP = re.compile(r"(?i)(?<![^\W_])(?:t|time|timestep|step|frame)[ _]?([-+]?\d{1,9})(?![^\W_])")
_BARE_STEP = re.compile(r"[-+]?\d+([.,]\d+)?( ?m?s)?|\d{4}-\d\d(-\d\d)?([ T][\d:]+)?")
_NUMBERED = re.compile(r"(\D*)(\d{1,9})")
#: What comes before the number in the names of columns that are features, and not steps.
_FEATURE = ("f", "feat", "feature", "c", "ch", "channel", "dim", "sensor", "mfcc", "mel")
_CHOOSE_FEATURES = "name the feature columns in order with `features=`"


@dataclass(frozen=True)
class ColumnRoles:
    """The position of each column of a table that is not a feature, or None if there is none."""

    id: int | None
    path: int | None
    time: int | None
    label: int | None
    split: int | None

    @classmethod
    def of(cls, table: TextTable, options: ReadOptions) -> "ColumnRoles":
        """Find the columns that the options name, and the others by their usual names."""
        label = None if options.label == "none" else options.label or options.target
        given = {"id": options.id, "time": options.time, "label": label}
        found: dict[str, int | None] = {k: table.named(v) for k, v in given.items() if v}
        taken = {*found.values(), *map(table.named, options.features or ())}
        # Beside x, y is a coordinate.
        labels = (*LABEL, "y") if table.position(["x"]) is None else LABEL
        usual = {"id": _ID, "path": _PATH, "time": _TIME, "label": labels, "split": _SPLIT}
        for role, keys in usual.items():
            if role not in found:
                column = table.position(keys)
                found[role] = None if column in taken else column
        if (split := found["split"]) is not None and column_key(table.header[split]) != "split":
            names = {cell.casefold() for cell in set(table.columns[split].texts)}
            found["split"] = split if names & SPLIT_OF.keys() else None  # a set may be of exercises
        return cls(**found | ({"label": None} if options.label == "none" else {}))

    def others(self, table: TextTable) -> list[int]:
        """Return the remaining columns, but for empty ones and the row numbers of pandas and R."""
        taken = {self.id, self.path, self.time, self.label, self.split, table.position(LABEL)}
        return [
            c
            for c, name in enumerate(table.header)
            if c not in taken
            and name != "Unnamed: 0"
            and (name or (c > 0 and any(table.columns[c].texts)))
        ]


def find_table(content: str, options: ReadOptions) -> TextTable | None:
    """Find the table under a header in a text. A list of audio files needs no header."""
    given = {column_key(n) for n in (options.id, options.time, options.label, options.target) if n}

    def score(cells: list[str]) -> int:
        keys = {column_key(cell) for cell in cells if cell}
        # A title may have such a word too, but the header has more of them.
        known = len(keys & {*_PATH, *_ID, *_TIME, *LABEL, *given})
        if len(keys) == 1:
            return int(bool(keys & {*_PATH}) and len(cells[0]) < 12)
        if any(map(_is_clip, cells)):
            return 0
        if keys & {*_PATH, *_ID, *LABEL, *given}:
            return known
        stepwise = known or all(_STEP.search(cell) for cell in cells if cell)
        return int(bool(keys and stepwise) and not any(map(is_number, cells)))

    if table := TextTable.find(content, score):
        return table
    for separator in "\t;,":
        rows = list(split_rows(content[: 2**16], separator))
        if start := next((row for row in rows if _is_clip(row[1][0])), None):
            width = max(i + 1 for i, cell in enumerate(start[1]) if cell)
            if width == 2 or (width == 1 and separator == ","):
                rows = [row for row in split_rows(content, separator) if row[0] >= start[0]]
                return TextTable.of(["path", "label"][:width], rows, separator)
    return None


def _is_clip(cell: str) -> bool:
    return cell.lower().endswith(tuple(SUFFIXES))


def read_table_file(path: Path, options: ReadOptions) -> Dataset:
    """Read a .csv, .tsv or .txt file."""
    content, is_csv = read_text(path, options.max_bytes), path.suffix.lower() == ".csv"
    if options.label not in ("first", "last") and (table := find_table(content, options)):
        keys = list(map(column_key, table.header))
        plain = not {*keys} & {*_ID, *_PATH, *_TIME, *_SPLIT} and not options.features
        if is_csv or not (plain and keys[0] in LABEL and options.id is None):
            return read_table(table, path.parent, options)
    elif is_csv and options.label not in ("first", "last"):
        raise InputError(
            "no row is a header with the columns path,label (audio files) or "
            "id,time,<features>,label (one row a time step); name other columns with `id=`, "
            '`time=` and `label=` or `target=`, or give `label="first"` or `label="last"` if each '
            "row is a sample and there is no header"
        )
    options.check_no_split()
    return _read_ucr(content, options)


def read_table(table: TextTable, folder: Path, options: ReadOptions) -> Dataset:
    """Make a data set of the chosen split of a table.

    Samples come in the order of their first rows, and steps in the order of their times.

    Args:
        table: The table.
        folder: The folder that any paths in it are relative to.
        options: The split, and the columns that the user has named.
    """
    roles = ColumnRoles.of(table, options)
    table, classes = chosen_split(table, roles, options)
    if roles.path is not None:
        files = table.columns[roles.path].texts
        if roles.time is None or (roles.id is None and _is_clip(files[0])):
            return _read_clip_list(table, roles, folder, classes, options)
        if roles.id is None:  # the file that each step came from
            roles = replace(roles, id=roles.path)
    if roles.time is None:
        roles = replace(roles, time=_date_column(table, roles.id))
    columns = _feature_columns(table, roles, options)
    header = [table.header[c] for c in columns]
    values = table.block(columns).numbers().reshape(-1, len(columns))
    samples = group_rows(table, roles.id, None if roles.id is None else roles.time)
    names: list[str] | None = header
    if len(samples) == len(table) and (wide := _wide_order(header, roles, options)) is not None:
        sequences, names = list(values[:, wide[0]]), wide[1]
    else:
        if roles.id is None and roles.time is None and not options.row_samples:
            raise UnknownRowsError(
                f"no column among {table.names()} says which sample or step a row is; name one "
                "with `id=` or `time=`, or call the columns t0, t1, ... if each row is a sample"
            )
        if roles.id is None and roles.time is not None:  # one recording
            samples = {"0": in_order(table.columns[roles.time], [np.arange(len(table))])[0]}
        _check_order(header, options)
        sequences = [values[at] for at in samples.values()]
    answers = table_answers(table, roles.label, samples, classes, options)
    return Dataset(sequences, **answers, names=samples, feature_names=names)


def chosen_split(
    table: TextTable, roles: ColumnRoles, options: ReadOptions
) -> tuple[TextTable, set[str]]:
    """Return the rows of the chosen split, and the labels of all splits that are names.

    A class that one split lacks then keeps its place among the sorted names.
    """
    if roles.split is None:
        options.check_no_split()
        return table, set()
    columns, classes = list(table.columns), set[str]()
    if roles.label is not None:
        labels = columns[roles.label] = columns[roles.label].respelt()
        classes = {c for c in set(labels.texts) if c.casefold() not in MISSING and not is_number(c)}
    return TextTable(table.header, columns).take(options.in_split(columns[roles.split])), classes


def group_rows(table: TextTable, identity: int | None, time: int | None) -> dict[str, Ints]:
    """Return each sample's rows in the order of their times. With no id, each row is a sample."""
    if identity is None:
        return {str(i): np.array([i]) for i in range(len(table))}
    column, groups = table.columns[identity], dict[str, int]()
    group_of = {
        name: groups.setdefault(composed(name), len(groups)) for name in dict.fromkeys(column.texts)
    }
    if "" in groups:
        place, what = column.place(column.texts.index("")), table.header[identity]
        raise InputError(f"{place} has no {what}; fill it on every row")
    group = np.fromiter(map(group_of.__getitem__, column.texts), np.int64, len(table))
    rows = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
    rows = rows if time is None else in_order(table.columns[time], rows)
    return dict(zip(groups, rows, strict=True))


def table_answers(
    table: TextTable,
    label: int | None,
    samples: dict[str, Ints],
    classes: set[str],
    options: ReadOptions,
) -> dict[str, Any]:
    """Read a column of labels or targets, as keywords of `Dataset`.

    A sample's label may be on any or all of its rows. If every row has one and they differ, each
    step has its own.

    Args:
        table: The table.
        label: The column, or None if there is none.
        samples: The rows of each sample, in the order of its steps.
        classes: The names of classes in other splits.
        options: Whether numbers are targets.
    """
    if label is None:
        return {}
    cells = table.columns[label]
    has_label = np.fromiter(map(bool, cells.texts), np.bool_, len(table))
    filled = [own if len(own := at[has_label[at]]) else at[:1] for at in samples.values()]
    values = cells.take(np.concatenate(filled)).labels()
    each = np.split(values, np.cumsum(list(map(len, filled)))[:-1])
    on_every_row = len(values) == sum(map(len, samples.values())) > len(samples)
    varying = [
        (name, own) for name, own in zip(samples, each, strict=True) if (own != own[0]).any()
    ]
    if on_every_row and (varying or options.every_step):
        return step_answers(each, classes)
    if varying:
        name, own = varying[0]
        raise InputError(
            f"sample {name!r} has different labels on its rows, {np.unique(own)[:3].tolist()}; "
            "give it one, or give every row its own"
        )
    answers = options.answers([own[0] for own in each])
    if classes and values.dtype.kind == "U":
        answers["class_names"] = sorted(classes.union(values.tolist()))
    return answers | {"labels_every_step": on_every_row}


def _read_clip_list(
    table: TextTable, roles: ColumnRoles, folder: Path, classes: set[str], options: ReadOptions
) -> Dataset:
    files = table.columns[roles.path or 0]
    if "" in files.texts:
        raise InputError(f"{files.place(files.texts.index(''))} has no path")
    start = table.position(("start", "starttime", "onset"))
    length = table.position(("duration",))
    # An offset is the end of an event that has an onset, and otherwise the start of a clip.
    offset = table.position(("offset",))
    end = table.position(("end", "endtime", "stop", *(() if start is None else ("offset",))))
    start = offset if start is None else start
    others = [c for c in roles.others(table) if c not in (start, end, length, offset)]
    if roles.label is None and others and options.label != "none":
        raise InputError(
            f"no column is called label (found: {table.names()}); name it with `label=`, or give "
            '`label="none"` if the clips have no labels'
        )
    segments: Floats | None = None
    if start is not None or end is not None:
        segments = np.tile([0, np.inf], (len(table), 1))
        if start is not None:
            segments[:, 0] = table.columns[start].numbers()
        if end is not None:
            segments[:, 1] = table.columns[end].numbers()
        elif length is not None:
            segments[:, 1] = segments[:, 0] + table.columns[length].numbers()
    answers = table_answers(table, roles.label, group_rows(table, None, None), classes, options)
    names = [name.replace("\\", "/") for name in files.texts]
    return read_clips(folder, names, options, segments, **answers)


def _date_column(table: TextTable, identity: int | None) -> int | None:
    """Find a column called date that has one for each step. Plain numbers may be a feature."""
    column = table.position(("datetime", "date"))
    if column is None or is_number((dates := table.columns[column].texts)[0]):
        return None
    samples = [""] * len(table) if identity is None else table.columns[identity].texts
    return column if len(set(zip(samples, dates, strict=True))) == len(table) else None


def _feature_columns(table: TextTable, roles: ColumnRoles, options: ReadOptions) -> list[int]:
    """Return the columns that the user named, or else all other columns of numbers."""
    if options.features is not None:
        return list(map(table.named, options.features))
    columns = roles.others(table)
    # Without labels, a column of words may be the labels under another name.
    if roles.label is not None or options.label == "none":
        columns = [c for c in columns if not _is_remarks(table.columns[c])]
    if not columns:
        raise InputError(f"there are no feature columns beside {table.names()}")
    for c in columns:
        if not any(map(is_number, (cells := table.columns[c]).texts)):
            raise InputError(
                f"the column {table.header[c]!r} has no plain numbers ({cells.place(0)} has "
                f"{cells.texts[0][:40]!r}); correct it, give it as `id=`, `time=` or `label=`, or "
                f"{_CHOOSE_FEATURES}"
            )
    return columns


def _check_order(names: list[str], options: ReadOptions) -> None:
    """Refuse columns such as f1, f10, f2, which may be in the model's order or sorted as text."""
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(column_key(name)))]
    if (
        options.features is None
        and len({m[1] for m in numbered}) == 1
        and len(numbered) == len(names)
    ):
        order = [int(match[2]) for match in numbered]
        if order != sorted(set(order)):
            raise InputError(
                f"the columns {', '.join(names[:30])} are not in the order of their numbers; "
                f"{_CHOOSE_FEATURES}"
            )


def _is_remarks(column: Cells) -> bool:
    is_word = (cell[0].isalpha() for cell in column.texts if cell.casefold() not in MISSING)
    return next(is_word, False) and all(is_word)


def _wide_order(
    header: list[str], roles: ColumnRoles, options: ReadOptions
) -> tuple[Array, list[str] | None] | None:
    """Decide from their names what the columns are, where each sample has one row.

    Returns:
        The position in `header` of each value of a sample, and the features' names. The positions
        are [time, feature] if the names number the steps. They have one axis if the numbers may
        count steps or features, so that a run asks for the layout where that matters. The result
        is None if the columns are the features of a single step.
    """
    if len(header) < 2:
        return None
    if all(map(_BARE_STEP.fullmatch, header)) and (roles.id is not None or roles.time is None):
        if all(map(str.isdecimal, header)):
            _check_order(header, options)
        return np.arange(len(header))[:, None], None
    marks = [match for name in header if (match := _STEP.search(name))]
    if roles.id is None and roles.time is not None:
        return None  # the rows are the steps of one recording
    if len(marks) == len(header):
        features: dict[str, list[int]] = {}
        for c, match in enumerate(marks):
            features.setdefault(_STEP.sub("", match.string, 1).strip(" _-."), []).append(c)
        # A dash may be a minus sign or not, so steps with one are never reordered.
        if options.features is None and not any("-" in match[1] for match in marks):
            features = {
                k: sorted(own, key=lambda c: int(marks[c][1])) for k, own in features.items()
            }
        steps = [[int(marks[c][1]) for c in columns] for columns in features.values()]
        ordered = options.features is not None or steps[0] == sorted(set(steps[0]))
        if not ordered or any(own != steps[0] for own in steps):
            raise InputError(
                f"the columns from {header[0]} to {header[-1]} do not give every feature the same "
                f"steps in rising order; {_CHOOSE_FEATURES}"
            )
        return np.array(list(features.values())).T, list(features) if all(features) else None
    if marks and len(marks) > len(header) / 2:
        odd = next(name for name in header if not _STEP.search(name))
        raise InputError(
            f"the column {odd!r} is no step, as {marks[0].string} is; give it as `id=`, `label=` "
            f"or `target=`, or {_CHOOSE_FEATURES}"
        )
    stems = [match[1] for name in header if (match := _NUMBERED.fullmatch(column_key(name)))]
    if len(stems) == len(header) and not {*stems} <= {*_FEATURE}:
        _check_order(header, options)
        return np.arange(len(header)), None
    return None


def _read_ucr(content: str, options: ReadOptions) -> Dataset:
    """Read rows of a label and one feature's values, in which NaN pads the shorter sequences."""
    lines = [line.strip(" ") for line in content.split("\n")]
    numeric = [line for line in lines if re.match(r'"?[-+\d]', line)] or [content]
    separator = next((s for s in "\t;," if s in numeric[-1]), " ")
    rows = list(split_rows("\n".join(lines), separator))
    if options.label == "last":
        rows = [(line, [cells[-1], *cells[:-1]]) for line, cells in rows if not _counts(cells)]
    start = next((i for i, (_, cells) in enumerate(rows) if _is_ucr_row(cells)), len(rows))
    titles, rows = rows[:start], rows[start:]
    if not rows:
        raise InputError("no row is a label and then numbers, nor a header with path or id")
    width = len(rows[0][1])
    for line, cells in titles:
        named = options.label in ("first", "last") or column_key(cells[0]) in LABEL
        if sum(map(bool, cells)) >= width and not named:
            raise InputError(
                f"line {line} is a header with no id or path column, and label is not its first; "
                "name its columns with `id=`, `time=` and `label=` or `target=`"
            )
    values = []
    for line, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"line {line} has {len(cells)} cells and line {rows[0][0]} has {width}; remove "
                "notes, and pad shorter sequences with NaN"
            )
        end = next((i for i in range(width - 1, 0, -1) if cells[i].casefold() not in MISSING), 1)
        values.append((line, cells[1 : end + 1]))
    firsts = Cells.of([(line, cells[:1]) for line, cells in rows], separator)
    numbered = any(map(is_number, firsts.texts))
    answers = options.answers(firsts.numbers() if numbered else firsts.labels())
    if numbered and "labels" in answers:  # the archive's classes are any whole numbers, as 3 to 8
        classes, labels = np.unique(answers["labels"], return_inverse=True)
        answers = {"labels": labels, "class_names": [f"{c + 0:.0f}" for c in classes]}
    ends = np.cumsum([len(cells) for _, cells in values])[:-1]
    return Dataset(np.split(Cells.of(values, separator).numbers()[:, None], ends), **answers)


def _counts(cells: list[str]) -> bool:
    """Tell whether a row is 0, 1, 2 and so on, which is the header that pandas writes."""
    return len(cells) > 3 and cells == list(map(str, range(len(cells))))


def _is_ucr_row(cells: list[str]) -> bool:
    if _counts(cells) or column_key(cells[0]) in LABEL:
        return False
    return len(cells) > 1 and is_number(cells[0 if is_number(cells[0]) else 1])
