"""One run of hardening: its schedule, its checks, and the choice of the weights to write.

`FineTuning` trains on a set that grows for as long as accuracy allows. At intervals a `Checker`
asks `verify` about the validation samples, which is the only claim that hardening makes.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from starreach.api import verify
from starreach.base import clock
from starreach.base.arrays import Floats
from starreach.base.errors import InputError
from starreach.base.files import write_atomically
from starreach.claims.options import split_options
from starreach.model.base import Model
from starreach.perturbations import Perturbation
from starreach.studies.study import Study
from starreach.training.records import SIGNATURE, Hardening, HardeningSettings, Standing
from starreach.training.trainer import (
    Tally,
    TangentLoss,
    Trainer,
    TrainingItem,
    epoch,
    grouped,
    one_thread,
    plain,
)
from starreach.training.training_set import TrainingSet

#: The samples that a check verifies however long it takes, and the most.
LEAST_CHECKED, MOST_CHECKED = 2, 128


class Checker:
    """Asks `verify` how a model stands on the validation samples.

    Args:
        study: The data, read for the given model.
        perturbation: The set to prove.
        samples: The positions of the validation samples in the data.
        options: The keywords of `verify`.
        seconds: The first check verifies as many samples as fit in this, and later ones the same.
    """

    def __init__(
        self,
        study: Study,
        perturbation: Perturbation,
        samples: Sequence[int],
        options: Mapping[str, Any],
        seconds: float,
    ) -> None:
        self._data, self._perturbation, self._samples = study.data, perturbation, samples
        self._options = {**options, "progress": False, "layout": study.layout.axes}
        self._allowed, self._checked = seconds, 0
        #: How long the last check took.
        self.seconds = 0.0

    def __call__(self, model: Model, share: float = 1.0) -> tuple[Standing, int]:
        """Returns the standing, and how many samples are proved on this share of the set."""
        start, smaller = clock.now_with_set_up(), self._perturbation.scaled(share)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The whole study has given them once.
            every = split_options(self._options | {"samples": self._samples})
            right = sum(case.verdict is None for case in Study(model, self._data, [], *every).cases)
            if self._checked:
                partly, proved = self._proved(model, self._samples[: self._checked], smaller)
            else:
                partly = proved = self._first(model, start)
        self.seconds = clock.now_with_set_up() - start
        return Standing(len(self._samples), right, self._checked, proved), partly

    def _first(self, model: Model, start: float) -> int:
        """Doubles the samples for as long as that should fit, and counts those that are proved."""
        most, proved = min(len(self._samples), MOST_CHECKED), 0
        while self._checked < most:
            end = min(2 * self._checked or LEAST_CHECKED, most)
            proved += self._proved(model, self._samples[self._checked : end], self._perturbation)[1]
            self._checked = end
            if 2 * (clock.now_with_set_up() - start) > self._allowed:
                break
        return proved

    def _proved(self, model: Model, samples: Sequence[int], smaller: Perturbation) -> list[int]:
        options: dict[str, Any] = self._options | {"samples": samples}
        both = smaller, self._perturbation
        rows = verify(model, self._data, both, **options).rows
        return [sum(r.verdict == "verified" and r.eps == each.eps for r in rows) for each in both]


#: The default length of a run.
EPOCHS, LEAST_STEPS = 100, 1000
#: The most validation samples, and the most training samples on which a check measures accuracy.
MOST_VALIDATION, MOST_MEASURED = 256, 2048
#: Training aims at this share of `max_drop`, since weights that pass all of it are of no use.
AIMED_DROP = 0.7
#: How often the line back from weights that lose too much is halved.
BISECTIONS = 4
#: At most this many checks follow the first. They take at most this share of the budget.
CHECKS, CHECKING = 10, 0.3
#: The first check takes as many samples as fit in this share of the budget.
FIRST_CHECK = 0.08
#: Shares of the run: the learning rate rises over the first, and the set grows over the second.
WARM_UP, RAMP = 0.05, 0.3
#: The share of the set at which training starts, and the least to which it shrinks.
FIRST_SHARE, LEAST_SHARE = 0.5, 0.01
#: The time may run this far ahead of the steps before it sets the pace in their place.
GRACE = 0.1
#: The penalty's strength, its limits, and its factor after a check.
STRENGTH, STRENGTHS, STRENGTH_STEP = 0.7, (0.35, 8.0), 1.5
#: The penalty rises while `verify` proves less than this share of what the tangent holds.
ENOUGH_PROVED = 0.9
#: In choosing the best weights, a sample that the tangent holds counts as this much of a proof.
HELD_WORTH = 0.25
#: A trained classifier's typical margin, in logits. Other goals' margins are scaled to it.
USUAL_MARGIN = 5.0
#: Large early steps cost accuracy that comes back, so at the full rate this much more may go.
EARLY_DROP = 0.2
#: With this much too little accuracy, the set shrinks as fast as it grew.
EXCESS = 0.02
#: The running training accuracy forgets a sample after about this many others.
MEMORY = 200


class _BestWeights(NamedTuple):
    score: float
    step: int
    standing: Standing
    values: Floats


class FineTuning:
    """One run of `harden`.

    Args:
        study: The model, the data and the goal.
        perturbation: The set to harden against.
        settings: The budget and the rest of what steers training.
        options: The keywords of `verify`, for the checks.
        out: The file to write.
        start: When the budget began, by `clock.now_with_set_up`.
    """

    def __init__(
        self,
        study: Study,
        perturbation: Perturbation,
        settings: HardeningSettings,
        options: Mapping[str, Any],
        out: Path,
        start: float,
    ) -> None:
        self._study, self._settings, self._out, self._start = study, settings, out, start
        self._rng = np.random.default_rng(settings.seed)
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._set = training_set = TrainingSet(study, perturbation, settings.fix, self._device)
        self._training, self._validation = self._split()
        self._samples = [training_set.cases[i].sample for i in self._validation]
        seconds = 60 * settings.minutes * FIRST_CHECK
        self._checker = Checker(study, perturbation, self._samples, options, seconds)
        self._trainer = Trainer(training_set.weights, training_set.coefficients, relative=True)
        each = math.ceil(len(self._training) / settings.batch_size)
        self._most = settings.steps or max(EPOCHS * each, LEAST_STEPS)
        self._step = self._checked_step = 0
        self._last_is_too_lossy = False
        self._has_earlier_result = out.is_file() and out.stat().st_size > 0
        self._measured = [*self._training[:MOST_MEASURED], *self._validation], self._validation
        #: The accuracy of the model's own weights on each group of samples, in percent.
        self._own_accuracies = [training_set.accuracy(study.model, at) for at in self._measured]
        #: The share of the training samples that are right: at first, and in the latest steps.
        self._own_accuracy = self._accuracy = float(
            np.mean([training_set.cases[i].verdict is None for i in self._training])
        )
        #: The drop that the set's size is steered to, as a share.
        self._aimed_drop = AIMED_DROP * settings.max_drop / 100

    def _split(self) -> tuple[list[int], list[int]]:
        """Draws the training and validation positions. Any first part of either is stratified."""
        cases = self._set.cases
        if len(cases) < 2:
            raise InputError("hardening needs two samples or more, to train on and to validate")
        count = min(max(round(self._settings.validation * len(cases)), 1), len(cases) - 1)
        order, turn = self._rng.permutation(len(cases)).tolist(), np.empty(len(cases))
        for group in grouped([cases[i].label for i in order], order):
            turn[group] = (np.arange(len(group)) + self._rng.random()) / len(group)
        order, count = np.argsort(turn).tolist(), min(count, MOST_VALIDATION)
        return order[count:], order[:count]

    def _say(self, line: object) -> None:
        if self._study.options.progress:
            print(line, flush=True)

    def _items(self, positions: Sequence[int]) -> list[TrainingItem]:
        return [self._set.item(i, self._rng) for i in positions]

    def run(self) -> Hardening:
        """Trains until the budget ends or Ctrl-C is pressed, with the best weights kept on disk."""
        weights, interrupted = self._set.weights, False
        self._study.announce()
        self._say(
            f"training {len(weights.values):,} weights in {len(weights.tensors)} tensors on "
            f"{len(self._training)} samples, on the {self._device.type.upper()}; "
            f"{len(self._samples)} samples validate"
        )
        before, _ = self._checker(self._study.model)
        self._say(f"step 0: {before}")
        with one_thread():
            self._probe = self._items(self._validation[: before.checked])
            self._loss = self._first_loss()
            self._best = _BestWeights(self._score(before), 0, before, weights.values)
            try:
                self._train()
            except KeyboardInterrupt:
                interrupted = True
                self._say("interrupted: checking the latest weights; Ctrl-C again skips that")
            try:
                self._check()
                self._interpolate()
            except KeyboardInterrupt:
                interrupted = True
        if not (self._best.step or self._has_earlier_result):
            self._write(weights.values)
        return Hardening(
            out=self._out,
            before=before,
            after=self._best.standing,
            validation=tuple(self._samples),
            tensors=tuple(tensor.name for tensor in weights.tensors),
            steps=self._step,
            best_step=self._best.step,
            interrupted=interrupted,
            written=bool(self._best.step) or not self._has_earlier_result,
        )

    def _first_loss(self) -> TangentLoss:
        with torch.no_grad():
            found = [each.clean.amin(1) for each in self._trainer.margins(self._probe, plain)]
        unit = float(torch.cat(found).abs().median()) / USUAL_MARGIN or 1.0
        if self._study.options.classifies:
            return TangentLoss(share=FIRST_SHARE, strength=STRENGTH, unit=min(unit, 1.0))
        return TangentLoss(share=FIRST_SHARE, strength=STRENGTH, unit=unit, rng=self._rng)

    def _batches(self) -> Iterator[list[TrainingItem]]:
        keys = list(map(self._set.key, self._training))
        while True:
            for at in epoch(keys, self._settings.batch_size, self._rng):
                yield self._items([self._training[i] for i in at])

    def _train(self) -> None:
        budget, cost = 60 * self._settings.minutes, 1.5 * self._checker.seconds
        checks = max(min(CHECKS, self._most // 10, int(CHECKING * budget / max(cost, 1e-9))), 1)
        began, done, checked, batches = clock.now_with_set_up(), 0.0, 0, self._batches()
        # The last check follows the training, and may have two sizes of the set to verify.
        while (span := self._start + budget - 2 * self._checker.seconds - began) > 0 and done < 1:
            rate = min(0.1 + done / WARM_UP, 1.0) * (1 + math.cos(math.pi * done)) / 2
            tally = self._trainer.step(
                next(batches), self._loss, rate * self._settings.learning_rate
            )
            self._step += 1
            late = ((clock.now_with_set_up() - began) / span - GRACE) / (1 - GRACE)
            last, done = done, max(self._step / self._most, late, done)
            self._resize(tally, rate, done - last)
            if checked < int(done * checks) < checks:
                checked = int(done * checks)
                self._check(late=done >= 0.5)

    def _resize(self, tally: Tally, rate: float, advance: float) -> None:
        """Grows the set towards its full size, or shrinks it while it costs too much accuracy.

        Args:
            tally: The latest step's.
            rate: Its learning rate, as a share of the highest.
            advance: The share of the run that it took.
        """
        weight = min(tally.count / MEMORY, 1.0)
        self._accuracy += weight * (tally.right / tally.count - self._accuracy)
        allowed = self._aimed_drop + EARLY_DROP * rate
        excess = self._own_accuracy - self._accuracy - allowed
        exponent = min(advance / RAMP, 1.0) * (-1 if excess <= 0 else min(excess / EXCESS, 4.0))
        share = np.clip(self._loss.share * FIRST_SHARE**exponent, LEAST_SHARE, 1.0)
        self._loss = replace(self._loss, share=float(share))

    def _held(self, share: float) -> int:
        """Counts the checked samples that the tangent holds on this share of the set."""
        return self._trainer.assess(self._probe, replace(self._loss, share=share)).held

    def _score(self, standing: Standing, partly: float = 0.0) -> float:
        """Rates weights. Proofs on a part of the set, and the tangent, show early progress."""
        proofs = max(standing.proved, partly) + HELD_WORTH * self._held(1.0)
        return standing.right / standing.samples + proofs / standing.checked

    def _excessive_drop(self, model: Model) -> float:
        """Returns the points of accuracy that a model has lost if they are too many, or else 0.

        On the samples as a whole, the limit is `max_drop` exactly. The validation samples alone
        also get two standard errors, as they may be so few that one of them is worth more.
        """
        limit, count = self._settings.max_drop, len(self._validation)
        slacks = 0.0, 2 * math.sqrt(limit * (100 - limit) / count)
        for positions, own, slack in zip(self._measured, self._own_accuracies, slacks, strict=True):
            if (drop := own - self._set.accuracy(model, positions)) > limit + slack + 1e-9:
                return drop
        return 0.0

    def _may_replace(self, standing: Standing) -> bool:
        """Whether to give up any earlier result for weights of this standing.

        Weights that prove no more than the model's own are not hardened. They replace only an
        earlier result for the same graph that stands no better.
        """
        if self._best.step or not self._has_earlier_result:
            return True
        if standing.proved > self._best.standing.proved:
            return True
        weights, content = self._set.weights, self._out.read_bytes().removeprefix(SIGNATURE)
        if len(content) != len(weights.file(weights.values)):
            return False
        try:
            earlier, _ = self._checker(weights.model_in(content))
        except InputError:
            return False
        return earlier.proved <= standing.proved and earlier.right <= standing.right

    def _check(self, late: bool = True) -> None:
        """Verifies the latest weights, writes them if they are the best, and adapts the loss.

        Args:
            late: The run is past its middle, so lost accuracy will not come back by itself.
        """
        if self._step == self._checked_step:
            return
        values, share = self._trainer.values, self._loss.share
        self._last_is_too_lossy = False
        try:
            standing, proved = self._checker(model := self._set.weights.model_with(values), share)
        except InputError as error:  # The weights may be past the range of float16, for example.
            self._say(f"step {self._step}: these weights cannot be verified: {error}")
            return
        score, outcome = self._score(standing, share * proved), ""
        # Later weights have seen more, so they win where so few samples cannot tell two apart.
        better = score > self._best.score - bool(self._best.step) * 0.5 / standing.checked**0.5
        self._last_is_too_lossy = bool(drop := self._excessive_drop(model))
        if drop:
            outcome = f", not saved: accuracy is down by {drop:.1f} points"
            self._aimed_drop /= 2 if late else 1
        elif (better or score == self._best.score) and self._may_replace(standing):
            self._write(values)
            self._best = _BestWeights(max(score, self._best.score), self._step, standing, values)
            outcome = ", saved"
        self._checked_step = self._step
        factor = STRENGTH_STEP ** (1 if proved < ENOUGH_PROVED * self._held(share) else -0.5)
        strength = np.clip(self._loss.strength * factor, *STRENGTHS)
        self._loss = replace(self._loss, strength=float(strength))
        minutes, seconds = divmod(int(clock.now_with_set_up() - self._start), 60)
        self._say(
            f"step {self._step}, {minutes}:{seconds:02}, training on {share:.0%} of the set: "
            f"{standing}{outcome}"
        )

    def _interpolate(self) -> None:
        """Looks between the best weights and the last, if those have lost too much accuracy.

        Bisection finds the point nearest to the last weights that keeps to `max_drop`. Weights on
        that line trade the two models' merits smoothly (Wortsman et al., "Robust Fine-Tuning of
        Zero-Shot Models", CVPR 2022).
        """
        if not self._last_is_too_lossy:
            return
        best, weights, share = self._best, self._set.weights, 0.0
        change = self._trainer.values - best.values
        for step in 0.5 ** np.arange(1, 1 + BISECTIONS):
            trial = weights.model_with(best.values + (share + step) * change)
            share += 0.0 if self._excessive_drop(trial) else step
        values = best.values + share * change
        standing, _ = self._checker(weights.model_with(values))
        if standing.proved > best.standing.proved:
            self._write(values)
            self._best = best._replace(step=self._step, standing=standing, values=values)
            self._say(f"{share:.0%} of the way to the last weights: {standing}, saved")

    def _write(self, values: Floats) -> None:
        write_atomically(self._out, [SIGNATURE, self._set.weights.file(values)])
