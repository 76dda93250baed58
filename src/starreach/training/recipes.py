"""The recipes of `starreach train`: what to train, and on which schedule.

This module needs no PyTorch, so that the command line can list the recipes.
"""

from dataclasses import dataclass, replace
from math import isfinite

from starreach.base.errors import InputError
from starreach.layers.mfcc_design import Design

START_DB = -200.0


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How the loss κ·clean + (1 − κ)·worst case and the noise move with the stage t = 0 … E.

    This is the schedule of provable training in Appendix G of "Certifying Neural Network Audio
    Classifiers", the DAC paper.

    A stage lasts until an epoch is good enough. The paper's ε(t) = −70 − 130^(1 − t/E) ends at
    −71 dB, so the defaults are exactly its schedule.

    Example:
        >>> schedule = Schedule()
        >>> schedule.db(0), schedule.db(60), schedule.kappa(15), schedule.kappa(60)
        (-200.0, -71.0, 0.75, 0.5)
    """

    final_db: float = -71.0
    stages: int = 60
    least_accuracy: float = 0.85
    least_provability: float = 0.80

    def __post_init__(self) -> None:
        if not START_DB < self.final_db < 0:
            raise InputError(
                f"the final noise level must be between {START_DB:g} and 0 dB, such as -60, "
                f"not {self.final_db:g}"
            )
        if self.stages < 1:
            raise InputError(f"the schedule needs at least one stage, not {self.stages}")

    def kappa(self, stage: int) -> float:
        return max(1 - stage / self.stages, 0.5)

    def db(self, stage: int) -> float:
        limit = self.final_db + 1
        return float(limit - (limit - START_DB) ** (1 - stage / self.stages))

    def advance(self, stage: int, accuracy: float, provability: float) -> int:
        """Returns the next epoch's stage, given this epoch's scores on the training data."""
        good = accuracy >= self.least_accuracy and provability >= self.least_provability
        return min(stage + good, self.stages)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A network's shape, the name of its data, and the settings of AdamW.

    `convolutions` holds (filters, kernel size) pairs. `anneal` lowers the learning rate to 0 along
    half a cosine. With a `defence` the training is provable; that needs a `front_end`.
    """

    data: str
    front_end: Design | None = None
    standardise: bool = True
    convolutions: tuple[tuple[int, int], ...] = ()
    units: int
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.0
    anneal: bool = True
    defence: Schedule | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate"):
            value = getattr(self, name)
            if not (isfinite(value) and value > 0):
                raise InputError(f"{name.replace('_', ' ')} must be above 0, not {value}")
        if not 0 <= self.seed < 2**63:
            raise InputError(f"the seed must be a whole number from 0, not {self.seed}")
        if self.defence and not self.front_end:
            raise InputError("provable training needs a recipe with an audio front end")


def _front_end(sample_rate: int, frame_length: int, frame_step: int) -> Design:
    # The paper's DCT is square and feeds a dense layer, which absorbs it. Noise at −60 dB swamps
    # the quiet bands, whose lower bounds then fall to the floor: a high one keeps them useful.
    return Design(
        sample_rate=sample_rate,
        frame_length=frame_length,
        frame_step=frame_step,
        floor=1e-5,
        dct=False,
    )


_VOWELS = Recipe(
    data="vowels", standardise=False, units=100, epochs=60, batch_size=27, learning_rate=0.002
)
_TABLE_3 = Recipe(
    data="fsdd",
    front_end=_front_end(8000, 256, 200),
    convolutions=((40, 1),),
    units=40,
    epochs=100,
    batch_size=5,
    learning_rate=0.001,
    anneal=False,
)
_DIGITS = replace(
    _TABLE_3, epochs=150, batch_size=32, learning_rate=0.01, weight_decay=0.01, anneal=True
)

RECIPES = {
    "noise_lstm": Recipe(data="noise", units=50, epochs=15, batch_size=64, learning_rate=0.01),
    "vowels_lstm": _VOWELS,
    "vowels_cnn_lstm": replace(_VOWELS, standardise=True, convolutions=((32, 3), (64, 3))),
    "fsdd_plain": _DIGITS,
    "fsdd_defended": replace(_DIGITS, defence=Schedule(final_db=-60, stages=40)),
    "dac_fsdd": _TABLE_3,
    "dac_speech_commands": replace(
        _TABLE_3, data="speech_commands", front_end=_front_end(16000, 512, 400), batch_size=50
    ),
}
