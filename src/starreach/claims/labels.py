"""The classes of a problem: their names, and which output each sample or step is labelled with.

`datasets.map_labels` matches labels to outputs from their spelling. Where that rests on an order
that nobody stated, `Labelling.check_order` holds it against the model's own answers.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import InputError
from starreach.claims.options import VerifyOptions
from starreach.datasets import Dataset, LabelMap, map_labels
from starreach.datasets.labels import listed_classes
from starreach.model.base import Model

#: How many samples of each class are run to check their order, beside the chosen ones.
_EVIDENCE_PER_CLASS = 5
#: The most class names that a message spells out.
_MOST_NAMES = 40


class Labelling:
    """The match between the data's labels and the outputs of a classifier.

    Args:
        data: The samples, with any labels.
        scores: How many scores the model gives at each step. One score has two classes.
        model: The model, for the class names that it states.
        options: What the user asked for.

    Attributes:
        labels: The match. None where the goal uses no labels, or the data has none.
        names: The name of each class, in the order of the outputs.
    """

    def __init__(self, data: Dataset, scores: int, model: Model, options: VerifyOptions) -> None:
        self._data, self._classes, self._options = data, max(scores, 2), options
        self.remarks: list[str] = []
        self.warnings: list[str] = []
        self.labels = self._map_labels(model)
        #: The match that gave the classes their names, also where the goal uses only those.
        self._match = self.labels
        self.names = self.labels.names if self.labels else self._names(model.class_names)

    def of(self, i: int, steps: int) -> Ints | None:
        """Return the output that sample i is labelled with, at each of its steps."""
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

    def _map_labels(self, model: Model) -> LabelMap | None:
        data, options = self._data, self._options
        if options.never is not None:
            return None
        if options.every_step:
            if not any(target.size > 1 for target in data.targets or []):
                self.remarks.append("no labels for steps: each is held to its clean decision")
                return None
            self._values = np.unique(np.concatenate(list(map(self._step_labels, range(len(data))))))
            names = data.class_names if data.labels is None else None
            data = Dataset(np.zeros((len(self._values), 1)), self._values, class_names=names)
        elif data.labels is None:
            self.warnings.append("the data has no labels, so each sample's is the model's answer")
            return None
        labels = map_labels(
            data,
            self._classes,
            classes=options.classes,
            model_classes=model.class_names,
            outputs_labels=model.picks_class,
        )
        self.remarks.append(str(labels))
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
        """Return the classes' names, where no labels are matched with them."""
        data, given, classes = self._data, self._options.classes, self._classes
        if given is not None:
            return listed_classes(given, classes)
        if stated is not None and len(stated) == classes:
            return tuple(stated)
        if data.labels is not None:
            with suppress(InputError):  # Clips that must not fire often have a label of their own.
                self._match = map_labels(data, classes)
                return self._match.names
        return tuple(map(str, range(classes)))

    def output(self, option: str, name: object) -> int:
        """Return the output of a class, given by its name or, where names are words, its position.

        Args:
            option: The keyword that gave the name, for the message.
            name: The name, in any letter case.
        """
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
            f"{', '.join(self.names[:_MOST_NAMES])}; `classes=` lists them in the order of the "
            "outputs"
        )

    def _doubtful(self) -> LabelMap | None:
        """Return the match, if the goal rests on it and the data allows another."""
        options, match = self._options, self._match
        named = [name for name in (options.never, options.score) if name is not None]
        rests = self.labels is not None or any(not str(name).isdecimal() for name in named)
        return match if match and match.doubt and rests else None

    def _confusion(self, match: LabelMap, answers: Mapping[int, Ints]) -> Ints:
        """Count the decisions by their label (rows) and by the model's answer (columns)."""
        counts = np.zeros((self._classes, self._classes), np.int64)
        for i, answer in answers.items():
            with suppress(InputError):
                if (labels := self.of(i, len(answer))) is None:
                    labels = np.full(len(answer), match.labels[i])
                np.add.at(counts, (labels[answer >= 0], answer[answer >= 0]), 1)
        return counts

    def further_evidence(self, answers: Mapping[int, Ints]) -> list[int]:
        """Return other samples to run for `check_order`. Right answers alone need no more."""
        if not (match := self._doubtful()):
            return []
        if (counts := self._confusion(match, answers)).trace() == counts.sum():
            return []
        by_step = self._options.every_step and self.labels is not None
        groups = np.zeros(len(self._data)) if by_step else match.labels
        firsts = (np.flatnonzero(groups == k)[:_EVIDENCE_PER_CLASS] for k in np.unique(groups))
        return [i for first in firsts for i in first.tolist() if i not in answers]

    def check_order(self, answers: Mapping[int, Ints]) -> None:
        """Ask for the order of the classes if another fits the model's answers much better.

        Args:
            answers: By sample, the output that the model chooses at each step without noise.
        """
        if not (match := self._doubtful()):
            return
        counts = self._confusion(match, answers)
        if match.doubt == "order":
            better = _best_order(counts)
        else:  # No label is 0 or the highest, so they may as well count from 1.
            better = np.roll(np.arange(self._classes), 1)
        moved = np.flatnonzero(better != np.arange(self._classes))
        gained, lost = counts[moved, better[moved]].sum(), counts[moved, moved].sum()
        # Some order always fits a few answers by chance. So it must explain most answers for the
        # labels that it moves, or else pass a sign test at four standard deviations.
        convincing = 2 * gained > counts[moved].sum() or gained - lost > 4 * (gained + lost) ** 0.5
        if gained < 2 * lost + 2 or not convincing:
            return
        order = ",".join(self.names[k] for k in np.argsort(better))
        if match.doubt == "start":
            order = f"1..{self._classes}"
        right = counts.trace()
        raise InputError(
            f"with the labels {match.reason}, {right} of the model's {counts.sum()} answers "
            f"are right, and in another order {right + gained - lost}; list them in the order of "
            f'the outputs, as in `classes="{order}"`'
        )


def _best_order(counts: Ints) -> Ints:
    """Return the output for each label that makes the most answers right, moving the fewest."""
    if (counts.diagonal() == counts.max(axis=1)).all():
        return np.arange(len(counts))
    from scipy.optimize import linear_sum_assignment

    weights = counts + np.eye(len(counts)) / (len(counts) + 1)
    return np.asarray(linear_sum_assignment(weights, maximize=True)[1])
