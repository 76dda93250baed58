"""Labels or targets in a text file of their own, which `labels=` names beside the data.

A file that names its samples, by `file` or `id`, is matched with the data by those names, and may
have a row for each step. Any other file has a row for each sample, in the data's order.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from starreach.base.arrays import Ints
from starreach.base.errors import InputError
from starreach.base.tables import Cells, TextTable, column_key, composed, is_number, split_rows
from starreach.datasets.dataset import Dataset
from starreach.datasets.options import ReadOptions
from starreach.datasets.tables import (
    LABEL,
    ColumnRoles,
    chosen_split,
    group_rows,
    table_answers,
)


def answers_from_table(
    table: TextTable, data: Dataset, options: ReadOptions
) -> tuple[Dataset, dict[str, Any]]:
    """Match a table of labels with the data.

    Returns:
        The samples of the chosen split, if the table has splits, and their labels or targets as
        keywords of `Dataset`.
    """
    roles = ColumnRoles.of(table, options)
    identity = roles.id if roles.path is None or options.id else roles.path
    others = [] if roles.label is not None else roles.others(table)
    if roles.label is None and not others:
        raise InputError(f"no column holds labels (found: {table.names()})")
    if len(others) > 1 and not (options.every_step or options.regression):
        raise InputError(f"no column is called label (found: {table.names()}); give `label=`")
    steps = [len(x) for x in data.sequences]
    if identity is None and roles.split is None and len(others) < 2:  # also one row for each step
        return data, options.answers(table.columns[(*others, roles.label)[0] or 0].labels(), steps)

    numbered = replace(table.columns[0], texts=list(map(str, range(len(table)))))
    if identity is None:
        identity = len(table.header)
        table = TextTable([*table.header, "row"], [*table.columns, numbered])
    named = table.columns[identity] is not numbered
    listed = list(dict.fromkeys(map(composed, table.columns[identity].texts)))
    owners = _matched(data.names if named else list(map(str, range(len(data)))), listed)
    classes: set[str] = set()
    if roles.split is not None:
        table, classes = chosen_split(table, roles, options)
    rows = group_rows(table, identity, roles.time)
    kept = [i for i, name in enumerate(owners) if name in rows]
    samples: dict[str, Ints] = {owners[i]: rows[owners[i]] for i in kept}
    if len(kept) < len(data):
        data = data.subset(kept)
    if len(others) > 1:  # a column for each step, or for each output
        values = table.block(others).labels().reshape(-1, len(others))
        return data, options.answers([values[at].squeeze() for at in samples.values()], steps)
    return data, table_answers(table, (*others, roles.label)[0], samples, classes, options)


def _matched(names: Sequence[str], listed: list[str]) -> list[str]:
    """Return the entry of `listed` that names each sample.

    A clip may be listed with more or fewer of its folders, or without its suffix. Arrays have no
    names, so they go in the order of the list.
    """
    if list(names) == list(map(str, range(len(names)))):
        if len(listed) != len(names):
            raise InputError(f"there are {len(names)} samples but {len(listed)} are labelled")
        if all(map(str.isdecimal, listed)):
            numbers = list(map(int, listed))
            if numbers != sorted(numbers) and max(numbers) <= len(numbers):
                raise InputError(
                    "the ids are out of order, and the samples have no names to match them with; "
                    "list the labels in the order of the samples, without the ids"
                )
        return listed
    found: dict[int, str] = {}
    own, theirs = (list(map(_spellings, each)) for each in (names, listed))
    for level in range(len(own[0])):
        counts = Counter(spellings[level] for spellings in own)
        entries: dict[str, list[str]] = {}
        for entry, spellings in zip(listed, theirs, strict=True):
            entries.setdefault(spellings[level], []).append(entry)
        taken = set(found.values())
        for i, spellings in enumerate(own):
            entry, *rivals = entries.get(spellings[level], [""])
            if entry and entry not in taken and not rivals and counts[spellings[level]] == 1:
                found.setdefault(i, entry)
    if missing := [name for i, name in enumerate(names) if i not in found]:
        raise InputError(
            f"no one row gives the label of {missing[0]} ({len(missing)} of the {len(names)} "
            "samples lack one); list each once, under its name in the data"
        )
    return [found[i] for i in range(len(names))]


def _spellings(name: str) -> tuple[str, ...]:
    """Return the ways to name a clip, from the most exact to the least."""
    path = PurePosixPath(composed(name).replace("\\", "/"))
    stem = re.sub(r"\.[A-Za-z]\w{1,3}$", "", path.name)
    return str(path), "/".join(path.parts[-2:]), path.name, stem


def answers_from_rows(content: str, data: Dataset, options: ReadOptions) -> dict[str, Any]:
    """Read a file with one row for each sample: its label, or one for each step or output."""
    steps = [len(x) for x in data.sequences]
    separator = next((s for s in "\t;" if s in content), ",")
    rows = [(line, _trimmed(cells)) for line, cells in split_rows(content, separator)]
    if headers := [i for i, (_, cells) in enumerate(rows[:3]) if _is_header(cells)]:
        skipped = len(rows[headers[0]][1]) - 1
        rows = [(line, cells[skipped:] or [""]) for line, cells in rows[headers[0] + 1 :]]
    extra = len(rows) - len(data)
    numeric = [all(is_number(cell) for cell in " ".join(cells).split()) for _, cells in rows]
    if extra > 0 and not any(numeric[:extra]) and all(numeric[extra:]):  # titles above numbers
        rows = rows[extra:]
    widths = [len(cells) for _, cells in rows]
    if separator == "," and not options.every_step and max(widths, default=0) > 1:
        # A comma may also be a decimal mark, or part of a name.
        whole = [row for row in split_rows(content, "\t") if row[0] >= rows[0][0]]
        binary = {cell for _, cells in rows for cell in cells} <= {"0", "1"} and min(widths) > 1
        decimal = all(is_number(cells[0]) for _, cells in whole) and not binary
        if decimal or (min(widths) == 1 and widths != steps):
            rows, separator = whole, "\t"
    if all(len(cells) == 1 for _, cells in rows):
        spaced = [(line, cells[0].split()) for line, cells in rows]
        stepwise = options.every_step and len(rows) == len(data)
        if stepwise or all(is_number(cell) for _, cells in spaced for cell in cells):
            rows = spaced
    values = Cells.of(rows, separator).labels()
    each = np.split(values, np.cumsum([len(cells) for _, cells in rows])[:-1])
    return options.answers(values if len(values) == len(rows) else each, steps)


def _is_header(cells: list[str]) -> bool:
    """Tell whether a row is one name for the labels, after any unnamed column of row numbers."""
    return not any(cells[:-1]) and column_key(cells[-1]) in (*LABEL, "y")


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells with which a spreadsheet fills shorter rows."""
    return cells[: max(i + 1 for i, cell in enumerate(cells) if cell)]
