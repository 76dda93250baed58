"""The .ts format of aeon and sktime: a header of @ lines, then one sample a line."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset, class_name
from starreach.datasets.options import Options
from starreach.datasets.text import Row, is_number, parse_numbers, read_text
from starreach.datasets.times import UnreadableTimeError, in_order

#: (time,value). A time may have colons of its own.
_PAIR = re.compile(r"\(([^(),]*),([^(),]*)\)")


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
            answers.append(Row(n, [" ".join(answer.split())]))
        # aeon ends every feature with a colon, whether or not a label follows.
        x = _sequence(n, line.rstrip(": "), stated("@timestamps") == "true")
        for what, found, wanted in ("features", x.shape[1], features), ("steps", len(x), length):
            if wanted and str(found) != wanted:
                raise InputError(f"line {n} has {found} {what}, but the header says {wanted}")
        sequences.append(x)

    y: dict[str, Any] = {}
    if regression or (classified and options.regression):
        y = {"targets": np.ravel(parse_numbers(answers, ","))}
    elif classified:
        classes = _whole_names(classes, {a for _, (a,) in answers})
        spelling = {_folded(name): name for name in classes} | {name: name for name in classes}
        labels = [spelling.get(a, spelling.get(_folded(a), a)) for _, (a,) in answers]
        for (n, _), label in zip(answers, labels, strict=True):
            if classes and label not in classes:
                raise InputError(f"line {n} has the label {label[:40]!r}, which @classLabel lacks")
        y = {"labels": labels, "class_names": classes or None}
    return Dataset(sequences, **y)


def _whole_names(words: list[str], labels: set[str]) -> list[str]:
    """The header's words, with those of a label that has spaces in it joined again."""
    phrases = sorted({_folded(label) for label in labels if " " in label}, key=len, reverse=True)
    names: list[str] = []
    rest = words
    while rest:
        sizes = (len(phrase.split()) for phrase in phrases if _starts(rest, phrase.split()))
        size = next(sizes, 1)
        names.append(" ".join(rest[:size]))
        rest = rest[size:]
    # Beside such a label, the words of an absent class cannot be told from several classes.
    used = {" ".join(_folded(label).split()) for label in labels}
    absent = [_folded(name) not in used or name in names[:i] for i, name in enumerate(names)]
    for name, *run in zip(names, absent, absent[1:], strict=False):
        if phrases and all(run):
            raise InputError(
                f"some labels have spaces, so the classes of @classLabel from {name!r} on cannot "
                "be told apart; write their spaces as underscores"
            )
    return names


def _starts(words: list[str], phrase: list[str]) -> bool:
    return [class_name(word).casefold() for word in words[: len(phrase)]] == phrase


def _sequence(n: int, line: str, timestamps: bool) -> Floats:
    stamps = [Row(n, [time.strip()]) for time, _ in _PAIR.findall(line)] if timestamps else []
    if stamps:
        line = _PAIR.sub(r"\2", line)
    table = [Row(n, [cell.strip() for cell in part.split(",")]) for part in line.split(":")]
    if len(lengths := sorted({len(row.cells) for row in table})) > 1:
        raise InputError(
            f"line {n} has features of {lengths[0]} and of {lengths[-1]} steps; within a sample, "
            "all must have one length"
        )
    values = np.array(parse_numbers(table, ","))
    if stamps:
        if len(stamps) != values.size:
            raise InputError(f"line {n} has values with and without time stamps")
        steps = values.shape[1]
        positions = [range(start, start + steps) for start in range(0, values.size, steps)]
        try:
            values = values.ravel()[in_order(stamps, positions, ",", ties=True)]
        except UnreadableTimeError:
            message = "some time stamps cannot be read, so their steps keep the file's order"
            warnings.warn(message, stacklevel=1)
    return np.ascontiguousarray(values.T)


def _folded(label: str) -> str:
    """Writers of the format lower the case of labels, and turn 1 into 1.0."""
    if is_number(label):
        return re.sub(r"\.0*$", "", label)
    return class_name(label).casefold()
