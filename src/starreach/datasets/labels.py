"""Which output of a model each label of a data set means."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from starreach.base.arrays import Ints
from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset, class_name

Doubt = Literal["order", "start"] | None
_BY_POSITION = "in the data's order of classes"
_FIX = "list the labels in the order of the outputs with `classes=`"


@dataclass(frozen=True, eq=False)
class LabelMap:
    """`labels` has each sample's output, and `names` each output's label. It prints as one line.

    `doubt` is what the data leaves open, which `claims.labels` checks against the model's answers:
    the "order" of the names, or whether the numbers "start" at 1.
    """

    labels: Ints
    names: tuple[str, ...]
    reason: str
    doubt: Doubt = None

    def __str__(self) -> str:
        pairs = ", ".join(f"{name} -> {output}" for output, name in enumerate(self.names))
        return f"labels -> outputs ({self.reason}): {pairs}"


def map_labels(
    data: Dataset,
    outputs: int,
    *,
    classes: str | Sequence[object] | None = None,
    model_classes: Sequence[str] | None = None,
    outputs_labels: bool = False,
) -> LabelMap:
    """Match the labels of `data` to a classifier of `outputs` classes (2 for a single logit).

    `classes` lists the labels in the order of the outputs, also as "no,yes" or "1..9", and
    settles the matter. `model_classes` are the names that the model states. Names are matched by
    position only where there is one for every output, so an absent class shifts nothing.
    `outputs_labels` says that the deployed model answers with those names, as scikit-learn's do.

    >>> print(map_labels(Dataset(np.zeros((2, 4, 1)), [3, 1]), 3))
    labels -> outputs (numbered from 1): 1 -> 0, 2 -> 1, 3 -> 2
    """
    if data.labels is None:
        if data.targets is not None:
            raise InputError(
                "the data has a regression's targets; labels are whole numbers or names"
            )
        raise InputError("the data has no labels; give them with `labels=`")
    present, inverse = np.unique(data.labels, return_inverse=True)
    used = [str(i) if data.class_names is None else data.class_names[i] for i in present]
    stated = tuple(map(class_name, model_classes or ()))
    # Beside names that merely number the outputs from 1, labels may well count from 0.
    only_numbered = stated == _numbered(1, outputs)[0] and not outputs_labels
    doubt: Doubt = None
    if classes is not None:
        names, reason = listed_classes(classes, outputs), "as given"
    elif data.class_names is not None:
        names, reason = _by_name(data.class_names, used, outputs, model_classes)
        doubt = "order" if reason == _BY_POSITION else None
    elif len(stated) == outputs and set(used) <= set(stated) and not only_numbered:
        names, reason = stated, "by the model's class names"
        # Labels that could also be the outputs' positions are checked against the answers.
        doubt = "order" if present[-1] < outputs and names != _numbered(0, outputs)[0] else None
    elif present[0] == 1 and present[-1] == outputs:
        names, reason = _numbered(1, outputs)
    else:
        names, reason = _numbered(0, outputs)
        doubt = "start" if present[0] > 0 else None
    output = {name: i for i, name in enumerate(names)}
    for k, name in enumerate(used):
        if name not in output:
            raise InputError(
                f"sample {np.argmax(inverse == k)} has the label {name}, which is out of range for "
                f"the model's {outputs} classes ({_some(names)}); correct it, or {_FIX}"
            )
    labels = np.array([output[name] for name in used], np.int64)[inverse]
    return LabelMap(labels, names, reason, doubt)


def _by_name(
    declared: tuple[str, ...], used: list[str], outputs: int, stated: Sequence[str] | None
) -> tuple[tuple[str, ...], str]:
    numeric = all(re.fullmatch(r"-?\d+", name) for name in declared)
    if stated is not None and len(stated) == outputs:
        stated = list(map(class_name, stated))
        spelling = {name.casefold(): name for name in used}
        matched = tuple(n if n in used else spelling.get(n.casefold(), n) for n in stated)
        # Numbers that overlap may only count from another start; shared words are no accident.
        shared = set(declared if numeric else used) & set(matched)
        if len(shared) == len(declared) if numeric else shared:
            return matched, "by the model's class names"
    if len(declared) == outputs:
        return declared, _BY_POSITION
    if numeric and not any(name.startswith("-") for name in declared):
        return _numbered(0 if "0" in declared else 1, outputs)
    raise InputError(
        f"the data has {len(declared)} classes ({_some(declared)}) and the model has {outputs}, "
        f"so the labels cannot be matched by position; {_FIX}"
    )


def _numbered(first: int, outputs: int) -> tuple[tuple[str, ...], str]:
    return tuple(map(str, range(first, first + outputs))), f"numbered from {first}"


def listed_classes(classes: str | Sequence[object], outputs: int) -> tuple[str, ...]:
    if isinstance(classes, str):
        span = re.fullmatch(r"(-?\d{1,9})\.\.(-?\d{1,9})", classes.strip())
        classes = range(int(span[1]), int(span[2]) + 1) if span else classes.split(",")
    if len(classes) != outputs:
        raise InputError(f"{len(classes)} classes are listed, but the model has {outputs}")
    names = tuple(class_name(name).strip() for name in classes)
    if len(set(names)) < outputs:
        raise InputError(f"a class is listed twice in {_some(names)}")
    return names


def _some(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 10 else [*names[:4], "...", names[-1]])
