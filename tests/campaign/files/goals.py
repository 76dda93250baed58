"""What `verify` is asked, and what that means for the file's own answers, [steps, outputs].

A goal is made to hold for some `reference` answers. Its margin is positive exactly where it holds.
"""

from typing import NamedTuple

import numpy as np

import starreach as sr
from tests.campaign.files.sketch import RedrawError


class Goal(NamedTuple):
    #: Keywords of `verify`, and of `Dataset`.
    options: dict
    data: dict
    #: From answers to a margin for each step that counts.
    margins: object

    def margin(self, answers):
        return np.min(self.margins(answers))


def _lead(scores, label, places=1):
    """How far a score is ahead of all the others but `places` − 1."""
    return scores[label] - np.sort(np.delete(scores, label))[-places]


def _single(model, threshold):
    """A single output names class 1 when it is above the threshold."""
    if model.threshold is None:
        return lambda y: y
    limit = model.threshold if threshold is None else threshold
    return lambda y: np.hstack([np.full(y.shape, limit), y])


def _steps(dice, model, options, labels, margin):
    """Holds one step to its label, or every step. `margin` takes answers, a step and a label."""
    if model.steps and dice.chance(0.4):
        data = {"targets": [np.array(labels)]} if dice.chance(0.5) else {}
        return Goal(
            options | {"every_step": True},
            data,
            lambda y: [margin(y, step, label) for step, label in enumerate(labels)],
        )
    step = dice.count(-len(labels), len(labels) - 1)
    options = options | ({"output_step": step} if model.steps else {})
    return Goal(options, {"labels": [labels[step]]}, lambda y: [margin(y, step, labels[step])])


def _threshold(dice, model, scores):
    """One that the scores are likely to cross."""
    if model.threshold is not None:
        return model.threshold + dice.between(-0.3, 0.3)
    return float(np.min(scores) - dice.between(0.02, 0.2) * np.abs(scores).min())


def same_class(dice, model, reference):
    options = {}
    if model.threshold is not None and dice.chance(0.25):
        options["threshold"] = _threshold(dice, model, reference)
    table = _single(model, options.get("threshold"))
    labels = table(reference).argmax(axis=1).tolist()
    return _steps(dice, model, options, labels, lambda y, t, label: _lead(table(y)[t], label))


def confident(dice, model, reference):
    """The highest of several scores is the label's, and is above a threshold."""
    if model.threshold is not None:
        return hysteresis(dice, model, reference)
    limit, labels = (
        _threshold(dice, model, reference.max(axis=1)),
        reference.argmax(axis=1).tolist(),
    )

    def margin(y, t, label):
        return min(_lead(y[t], label), y[t, label] - limit)

    return _steps(dice, model, {"threshold": limit}, labels, margin)


def hysteresis(dice, model, reference):
    """Class 1 starts above the band, and ends at or under it."""
    low, high = model.threshold - dice.between(0, 0.3), model.threshold + dice.between(0, 0.3)
    labels = [0]
    for (score,) in reference:
        labels.append(int(score > (low if labels[-1] else high)))
    options = {"threshold": (low, high)}

    def margin(y, t, label):
        # A lone decision must be right whatever came before.
        before = labels[t] if goal.options.get("every_step") else 1 - label
        return (y[t, 0] - (low if before else high)) * (1 if label else -1)

    goal = _steps(dice, model, options, labels[1:], margin)
    return goal


def one_score(dice, model, reference):
    """Only whether one class's score is above a threshold."""
    if model.threshold is not None:
        return same_class(dice, model, reference)
    k, step = dice.count(0, reference.shape[1] - 1), dice.count(0, len(reference) - 1)
    side = dice.pick([-1, 1])
    limit = float(reference[step, k] - side * dice.between(0.02, 0.2) * abs(reference[step, k]))
    options = {"score": k, "threshold": limit} | ({"output_step": step} if model.steps else {})
    label = k if side > 0 else (k + 1) % reference.shape[1]
    return Goal(options, {"labels": [label]}, lambda y: [side * (y[step, k] - limit)])


def top_two(dice, model, reference):
    if reference.shape[1] < 3:
        raise RedrawError("needs three classes")
    labels = np.argsort(-reference)[:, dice.count(0, 1)].tolist()
    goal = _steps(dice, model, {"top_k": 2}, labels, lambda y, t, label: _lead(y[t], label, 2))
    return goal._replace(data=goal.data or {"targets": [np.array(labels)]})


def never(dice, model, reference):
    """A class does not fire at any step."""
    if model.threshold is not None:
        return Goal({"never": 1}, {}, lambda y: model.threshold - y[:, 0])
    k = int(reference.max(axis=0).argmin())
    if dice.chance(0.5):
        return Goal({"never": k}, {}, lambda y: [-_lead(scores, k) for scores in y])
    limit = -_threshold(dice, model, -reference[:, k])
    return Goal({"never": k, "threshold": limit}, {}, lambda y: limit - y[:, k])


def within(dice, model, reference):
    tolerance = dice.between(0.02, 0.2)
    options, target = {"tolerance": tolerance, "around": "target"}, reference.squeeze()
    data = {"targets": [np.atleast_1d(target)]}
    return Goal(options, data, lambda y: [tolerance - np.abs(y - reference).max()])


def holds(dice, model, reference):
    """One of two linear forms of all the outputs stays above a limit."""
    weight = dice.normal(dice.count(1, 2), reference.size)
    bias = dice.between(0.01, 0.1) - weight @ reference.ravel()
    prop = sr.Property(weight, bias, np.zeros(len(bias), int))
    return Goal({"prop": prop}, {}, lambda y: [(weight @ y.ravel() + bias).max()])


GOALS = {same_class: 10, confident: 2, one_score: 1, top_two: 2, never: 2, within: 1, holds: 1}
