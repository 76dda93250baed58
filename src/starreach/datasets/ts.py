"""The .ts format of aeon and sktime: a header of @ lines, then one sample a line."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset
from starreach.datasets.options import Options
from starreach.datasets.text import Row, is_number, parse_numbers, read_text


def read_ts(path: Path, options: Options) -> Dataset:
    """Classes are in the order of the header, whether or not the file has a sample of each."""
    stripped = (line.strip().rstrip(",;\t ") for line in read_text(path, options).split("\n"))
    lines = ((n, line) for n, line in enumerate(stripped, 1) if line and line[0] not in "#%")
    header: dict[str, list[str]] = {}
    for _, line in lines:
        tag, *values = line.split()
        if tag.lower() == "@data":
            break
        header[tag.lower()] = values
    else:
        raise InputError("there is no @data line, so it is damaged or not a .ts file")

    def stated(*tags: str) -> str:
        return next((header[tag][0].lower() for tag in tags if header.get(tag)), "")

    classified, regression = stated("@classlabel") == "true", stated("@targetlabel") == "true"
    classes = header["@classlabel"][1:] if classified else []
    features = "1" if stated("@univariate") == "true" else stated("@dimensions", "@dimension")
    length = stated("@serieslength") if stated("@equallength") == "true" else ""
    sequences, answers = [], []
    for n, line in lines:
        if classified or regression:
            line, _, answer = line.rpartition(":")
            if not line:
                raise InputError(f"line {n} does not end with ':' and a label")
            answers.append(Row(n, [answer.strip()]))
        x = _sequence(n, line, stated("@timestamps") == "true")
        for what, found, wanted in ("features", x.shape[1], features), ("steps", len(x), length):
            if wanted and str(found) != wanted:
                raise InputError(f"line {n} has {found} {what}, but the header says {wanted}")
        sequences.append(x)

    y: dict[str, Any] = {}
    if regression or (classified and options.regression):
        y = {"targets": np.ravel(parse_numbers(answers, ","))}
    elif classified:
        spelling = {_folded(name): name for name in classes} | {name: name for name in classes}
        labels = [spelling.get(a, spelling.get(_folded(a), a)) for _, (a,) in answers]
        for (n, _), label in zip(answers, labels, strict=True):
            if classes and label not in classes:
                raise InputError(f"line {n} has the label {label[:40]!r}, which @classLabel lacks")
        y = {"labels": labels, "class_names": classes or None}
    return Dataset(sequences, **y)


def _sequence(n: int, line: str, timestamps: bool) -> Floats:
    if timestamps:  # (time,value) pairs, and a time may have colons of its own
        line = re.sub(r"\([^(),]*,([^(),]*)\)", r"\1", line)
    table = [Row(n, [cell.strip() for cell in part.split(",")]) for part in line.split(":")]
    if len(lengths := sorted({len(row.cells) for row in table})) > 1:
        raise InputError(
            f"line {n} has features of {lengths[0]} and of {lengths[-1]} steps; within a sample, "
            "all must have one length"
        )
    return np.stack(parse_numbers(table, ","), axis=1)


def _folded(label: str) -> str:
    """Writers of the format lower the case of labels, and turn 1 into 1.0."""
    if is_number(label):
        return re.sub(r"\.0*$", "", label)
    return unicodedata.normalize("NFC", label).casefold()
