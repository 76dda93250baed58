"""The .ts format of aeon and sktime: a header of @ lines, then one sample a line."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.tables import Cells, is_number, read_text
from starreach.base.text import warn
from starreach.datasets.dataset import Dataset, class_name
from starreach.datasets.options import ReadOptions
from starreach.datasets.times import UnreadableTimeError, in_order

#: (time,value). A time may have colons of its own.
_PAIR = re.compile(r"\(([^(),]*),([^(),]*)\)")


def read_ts(path: Path, options: ReadOptions) -> Dataset:
    """Read a .ts file. Its classes are in the header's order, also those that have no sample."""
    content = read_text(path, options.max_bytes)
    stripped = (line.strip().rstrip(",;\t ") for line in content.split("\n"))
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
            answers.append((n, [" ".join(answer.split())]))
        # aeon ends every feature with a colon, whether or not a label follows.
        x = _sequence(n, line.rstrip(": "), stated("@timestamps") == "true")
        for what, found, wanted in ("features", x.shape[1], features), ("steps", len(x), length):
            if wanted and str(found) != wanted:
                raise InputError(f"line {n} has {found} {what}, but the header says {wanted}")
        sequences.append(x)

    y: dict[str, Any] = {}
    numbered = options.every_step and all(is_number(a) for _, (a,) in answers)
    if regression or (classified and (options.regression or numbered)):
        y = {"targets": Cells.of(answers, ",").numbers()}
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
    """Return the header's words, with those of a label that has spaces in it joined again."""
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
    """Read the values of line `n` as [time, feature], in the order of any time stamps."""
    stamps = [time.strip() for time, _ in _PAIR.findall(line)] if timestamps else []
    if stamps:
        line = _PAIR.sub(r"\2", line)
    features = [(n, [cell.strip() for cell in part.split(",")]) for part in line.split(":")]
    if len(lengths := sorted({len(cells) for _, cells in features})) > 1:
        raise InputError(
            f"line {n} has features of {lengths[0]} and of {lengths[-1]} steps; within a sample, "
            "all must have one length"
        )
    values = Cells.of(features, ",").numbers().reshape(len(features), -1)
    if stamps:
        if len(stamps) != values.size:
            raise InputError(f"line {n} has values with and without time stamps")
        positions = list(np.arange(values.size).reshape(values.shape))
        try:
            order = in_order(Cells(stamps, [n] * len(stamps)), positions, ties=True)
            values = values.ravel()[np.array(order)]
        except UnreadableTimeError:
            message = "some time stamps cannot be read, so their steps keep the file's order"
            warn(message)
    return np.ascontiguousarray(values.T)


def _folded(label: str) -> str:
    """Return a label as it is compared, since writers lower its case and turn 1 into 1.0."""
    if is_number(label):
        return re.sub(r"\.0*$", "", label)
    return class_name(label).casefold()
