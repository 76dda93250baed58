"""One run of hardening: its pace, its checks, and the best weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from starreach.base import clock
from starreach.base.errors import InputError
from starreach.perturbations import Perturbation
from starreach.studies.study import Study
from starreach.training.batches import Item, epoch, grouped
from starreach.training.checks import Checker
from starreach.training.losses import TangentLoss, plain
from starreach.training.plans import Hardening, Plan, Standing
from starreach.training.trainer import Tally, Trainer, one_thread
from starreach.training.training_set import TrainingSet

EPOCHS, LEAST_STEPS = 100, 1000
MOST_VALIDATION = 256
#: At most this many checks follow the first. They take at most this share of the budget.
CHECKS, CHECKING = 10, 0.3
#: The first check takes as many samples as fit in this share of the budget.
FIRST_CHECK = 0.08
#: Shares of the run: the learning rate rises over the first, and the set grows over the second.
WARM_UP, RAMP = 0.05, 0.3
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


class Best(NamedTuple):
    score: float
    step: int
    standing: Standing


class Tuning:
    def __init__(
        self,
        study: Study,
        perturbation: Perturbation,
        plan: Plan,
        options: Mapping[str, Any],
        out: Path,
        start: float,
    ) -> None:
        self._study, self._plan, self._out, self._start = study, plan, out, start
        self._rng = np.random.default_rng(plan.seed)
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._lessons = lessons = TrainingSet(study, perturbation, plan.fix, self._device)
        self._training, self._validation = self._split()
        self._samples = [lessons.cases[i].sample for i in self._validation]
        seconds = 60 * plan.minutes * FIRST_CHECK
        self._checker = Checker(study, perturbation, self._samples, options, seconds)
        self._trainer = Trainer(lessons.weights, lessons.parameters, relative=True)
        each = math.ceil(len(self._training) / plan.batch_size)
        self._most = plan.steps or max(EPOCHS * each, LEAST_STEPS)
        self._step = self._checked_step = 0
        #: The training accuracy of the model's own weights, and of the latest steps.
        self._own_accuracy = self._accuracy = float(
            np.mean([lessons.cases[i].verdict is None for i in self._training])
        )

    def _split(self) -> tuple[list[int], list[int]]:
        """Each class gives its share. So does any first part of the validation samples."""
        cases = self._lessons.cases
        if len(cases) < 2:
            raise InputError("hardening needs two samples or more, to train on and to validate")
        count = min(max(round(self._plan.validation * len(cases)), 1), len(cases) - 1)
        order, turn = self._rng.permutation(len(cases)).tolist(), np.empty(len(cases))
        for group in grouped([cases[i].label for i in order], order):
            turn[group] = (np.arange(len(group)) + self._rng.random()) / len(group)
        order, count = np.argsort(turn).tolist(), min(count, MOST_VALIDATION)
        return order[count:], order[:count]

    def _say(self, line: object) -> None:
        if self._study.options.progress:
            print(line, flush=True)

    def _items(self, positions: Sequence[int]) -> list[Item]:
        return [self._lessons.item(i, self._rng) for i in positions]

    def run(self) -> Hardening:
        weights, interrupted = self._lessons.weights, False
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
            self._best = Best(self._score(before), 0, before)
            try:
                self._train()
            except KeyboardInterrupt:
                interrupted = True
                self._say("interrupted: checking the latest weights; Ctrl-C again skips that")
            try:
                self._check()
            except KeyboardInterrupt:
                interrupted = True
        if not self._best.step:
            self._write(weights.file(weights.values))
        return Hardening(
            out=self._out,
            before=before,
            after=self._best.standing,
            validation=tuple(self._samples),
            tensors=tuple(tensor.name for tensor in weights.tensors),
            steps=self._step,
            best_step=self._best.step,
            interrupted=interrupted,
        )

    def _first_loss(self) -> TangentLoss:
        with torch.no_grad():
            found = [each.clean.amin(1) for each in self._trainer.margins(self._probe, plain)]
        unit = float(torch.cat(found).abs().median()) / USUAL_MARGIN or 1.0
        if self._study.options.classifies:
            return TangentLoss(share=FIRST_SHARE, strength=STRENGTH, unit=min(unit, 1.0))
        return TangentLoss(share=FIRST_SHARE, strength=STRENGTH, unit=unit, rng=self._rng)

    def _batches(self) -> Iterator[list[Item]]:
        keys = list(map(self._lessons.key, self._training))
        while True:
            for at in epoch(keys, self._plan.batch_size, self._rng):
                yield self._items([self._training[i] for i in at])

    def _train(self) -> None:
        budget, cost = 60 * self._plan.minutes, 1.5 * self._checker.seconds
        checks = max(min(CHECKS, self._most // 10, int(CHECKING * budget / max(cost, 1e-9))), 1)
        began, done, checked, batches = clock.now_with_set_up(), 0.0, 0, self._batches()
        # The last check follows the training, and may have two sizes of the set to verify.
        while (span := self._start + budget - 2 * self._checker.seconds - began) > 0 and done < 1:
            rate = min(0.1 + done / WARM_UP, 1.0) * (1 + math.cos(math.pi * done)) / 2
            tally = self._trainer.step(next(batches), self._loss, rate * self._plan.learning_rate)
            self._step += 1
            late = ((clock.now_with_set_up() - began) / span - GRACE) / (1 - GRACE)
            last, done = done, max(self._step / self._most, late, done)
            self._resize(tally, rate, done - last)
            if checked < int(done * checks) < checks:
                checked = int(done * checks)
                self._check()

    def _resize(self, tally: Tally, rate: float, advance: float) -> None:
        """The set grows to its full size, but shrinks while it costs too much accuracy."""
        weight = min(tally.count / MEMORY, 1.0)
        self._accuracy += weight * (tally.right / tally.count - self._accuracy)
        allowed = self._plan.max_drop / 100 + EARLY_DROP * rate
        excess = self._own_accuracy - self._accuracy - allowed
        exponent = min(advance / RAMP, 1.0) * (-1 if excess <= 0 else min(excess / EXCESS, 4.0))
        share = np.clip(self._loss.share * FIRST_SHARE**exponent, LEAST_SHARE, 1.0)
        self._loss = replace(self._loss, share=float(share))

    def _held(self, share: float) -> int:
        return self._trainer.assess(self._probe, replace(self._loss, share=share)).held

    def _score(self, standing: Standing, partly: float = 0.0) -> float:
        """Proofs for a part of the set, and the tangent, show progress before all is proved."""
        proofs = max(standing.proved, partly) + HELD_WORTH * self._held(1.0)
        return standing.right / standing.samples + proofs / standing.checked

    def _check(self) -> None:
        if self._step == self._checked_step:
            return
        weights, values, share = self._lessons.weights, self._trainer.values, self._loss.share
        try:
            standing, proved = self._checker(weights.model_with(values), share)
        except InputError as error:  # such as weights past the range of float16
            self._say(f"step {self._step}: these weights cannot be verified: {error}")
            return
        score = self._score(standing, share * proved)
        # Later weights have seen more, so they win where so few samples cannot tell two apart.
        better = score > self._best.score - bool(self._best.step) * 0.5 / standing.checked**0.5
        if better or score == self._best.score:
            self._write(weights.file(values))
            self._best = Best(max(score, self._best.score), self._step, standing)
        self._checked_step = self._step
        factor = STRENGTH_STEP ** (1 if proved < ENOUGH_PROVED * self._held(share) else -0.5)
        strength = np.clip(self._loss.strength * factor, *STRENGTHS)
        self._loss = replace(self._loss, strength=float(strength))
        minutes, seconds = divmod(int(clock.now_with_set_up() - self._start), 60)
        self._say(
            f"step {self._step}, {minutes}:{seconds:02}, training on {share:.0%} of the set: "
            f"{standing}{', saved' if self._best.step == self._step else ''}"
        )

    def _write(self, content: bytes) -> None:
        """The file is whole at every moment."""
        with TemporaryDirectory(dir=self._out.parent) as folder:
            (draft := Path(folder, "draft")).write_bytes(content)
            draft.replace(self._out)
