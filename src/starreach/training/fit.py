"""The training loop, plain or provable."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from starreach.base.errors import InputError
from starreach.training.examples import Batch, Examples
from starreach.training.network import Classifier
from starreach.training.recipes import Recipe


@dataclass(frozen=True)
class Score:
    """Shares of all the samples: classified correctly, and also kept so by intervals at `db`."""

    accuracy: float
    db: float | None = None
    provability: float = 0.0

    def __str__(self) -> str:
        proved = (
            ""
            if self.db is None
            else f", intervals hold {self.provability:.2%} at {self.db:.1f} dB"
        )
        return f"accuracy {self.accuracy:.2%}{proved}"


def fit(
    recipe: Recipe, examples: Examples, classes: int, report: Callable[[int, Score], object]
) -> Classifier:
    """A new network, trained. `report` gets each epoch's number and its score on `examples`."""
    rng = np.random.default_rng(recipe.seed)
    network = _initial(recipe, examples, classes)
    optimiser = torch.optim.AdamW(
        network.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, recipe.epochs)
    schedule, stage = recipe.defence, 0
    for epoch in range(1, recipe.epochs + 1):
        db, kappa = (schedule.db(stage), schedule.kappa(stage)) if schedule else (None, 1.0)
        counts = np.zeros(2)
        for at in examples.split(recipe.batch_size, rng):
            loss, right = _loss(network, examples.batch(at, rng), db, kappa)
            if not loss.isfinite():
                raise InputError(f"training diverged in epoch {epoch}; lower the learning rate")
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
            counts += right
        accuracy, provability = (counts / len(examples)).tolist()
        report(epoch, Score(accuracy, db, provability))
        if schedule:
            stage = schedule.advance(stage, accuracy, provability)
        if recipe.anneal:
            annealing.step()
    return network


def score(network: Classifier, examples: Examples, db: float | None = None) -> Score:
    with torch.no_grad():
        counts = [_loss(network, examples.batch(at), db, 1.0)[1] for at in examples.split(256)]
    accuracy, provability = (np.sum(counts, axis=0) / len(examples)).tolist()
    return Score(accuracy, db, provability)


def _initial(recipe: Recipe, examples: Examples, classes: int) -> Classifier:
    batches = map(examples.batch, examples.split(256))
    steps = torch.cat(
        [b.features()[torch.arange(b.values.shape[1]) < b.lengths[:, None]] for b in batches]
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        network = Classifier(steps.shape[1], recipe.convolutions, recipe.units, classes)
    if recipe.standardise:
        deviation = steps.std(0).clamp(min=examples.jitter)
        network.mean, network.deviation = steps.mean(0), deviation.where(deviation > 0, 1)
    return network


def _loss(
    network: Classifier, batch: Batch, db: float | None, kappa: float
) -> tuple[Tensor, tuple[int, int]]:
    """κ·clean + (1 − κ)·worst-case cross-entropy, and how many are right and are held at `db`."""
    logits = network(batch.features(), batch.lengths)
    loss = cross_entropy(logits, batch.labels)
    right = int((logits.argmax(1) == batch.labels).sum())
    if db is None:
        return loss, (right, 0)
    margins = network.margins(*batch.bounds(db), batch.lengths, batch.labels)
    # The label's own margin is 0, so −margins are the worst-case logits, up to a shift.
    worst = cross_entropy(-margins, batch.labels)
    held = int(((margins > 0).sum(1) == margins.shape[1] - 1).sum())
    return kappa * loss + (1 - kappa) * worst, (right, held)
