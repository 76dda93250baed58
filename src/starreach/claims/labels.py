"""The classes of a study: their names, and which one each sample or step is labelled with."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import InputError
from starreach.claims.options import Options
from starreach.datasets import Dataset, LabelMap, map_labels
from starreach.datasets.labels import listed_classes


class Labelling:
    """`labels` is None where the goal uses none, or the data has none. `names` are by output."""

    def __init__(
        self, data: Dataset, scores: int, stated: Sequence[str] | None, options: Options
    ) -> None:
        self._data, self._scores, self._options = data, scores, options
        self._per_step = any(target.size > 1 for target in data.targets or [])
        self.remarks: list[str] = []
        self.warnings: list[str] = []
        self.labels = self._map_labels(stated)
        self.names = self.labels.names if self.labels else self._names(stated)

    def of(self, i: int, steps: int) -> Ints | None:
        """The output that sample i is labelled with, at each of its steps."""
        if self.labels is None:
            return None
        if not self._options.every_step:
            return self.labels.labels[[i]]
        if len(given := self._step_labels(i)) != steps:
            raise InputError(
                f"it has {len(given)} labels, but the model decides {steps} steps; give one for "
                "each, or no labels to hold each step to the run without noise"
            )
        return self.labels.labels[np.searchsorted(self._values, given)]

    def _map_labels(self, stated: Sequence[str] | None) -> LabelMap | None:
        data, options = self._data, self._options
        if options.never is not None:
            return None
        if options.every_step:
            if not self._per_step:
                self.remarks.append("no labels for steps: each is held to its clean decision")
                return None
            self._values = np.unique(np.concatenate(list(map(self._step_labels, range(len(data))))))
            data = Dataset(np.zeros((len(self._values), 1)), self._values)
        elif data.labels is None:
            self.warnings.append("the data has no labels, so each sample's is the model's answer")
            return None
        classes = max(self._scores, 2)
        labels = map_labels(data, classes, classes=options.classes, model_classes=stated)
        self.remarks.append(str(labels))
        self.warnings += filter(None, [labels.warning])
        return labels

    def _step_labels(self, i: int) -> Floats:
        target = np.atleast_1d((self._data.targets or [])[i].squeeze())
        if target.ndim == 2 and np.isin(target, (0, 1)).all() and (target.sum(axis=1) == 1).all():
            target = target.argmax(axis=1)
        if target.ndim > 1 or (target != np.round(target)).any():
            raise InputError(
                f"the targets of sample {i} are not one class for each step; give whole numbers "
                "[steps], or data with no labels to hold each step to the run without noise"
            )
        return np.asarray(target, np.float64)

    def _names(self, stated: Sequence[str] | None) -> tuple[str, ...]:
        """The classes' names, where no labels are matched with them."""
        data, given, classes = self._data, self._options.classes, max(self._scores, 2)
        if given is not None:
            return listed_classes(given, classes)
        if stated is not None and len(stated) == classes:
            return tuple(stated)
        if data.labels is not None:
            with suppress(InputError):  # Clips that must not fire often have a label of their own.
                return map_labels(data, classes).names
        return tuple(map(str, range(classes)))

    def output(self, option: str, name: object) -> int:
        """The output of a class, given by its name or, where names are words, by its position."""
        text, folded = str(name).strip(), [each.casefold() for each in self.names]
        if text in self.names:
            return self.names.index(text)
        if folded.count(text.casefold()) == 1:
            return folded.index(text.casefold())
        words = not any(each.isdecimal() for each in self.names)
        if words and text.isdecimal() and int(text) < len(self.names):
            return int(text)
        raise InputError(
            f"`{option}=` names the class {text!r}, but the model's are "
            f"{', '.join(self.names[:40])}; `classes=` lists them in the order of the outputs"
        )
