"""The schedules of provable training, from Appendix G of the DAC paper."""

from dataclasses import dataclass

from starreach.base.errors import InputError

START_DB = -200.0


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How the loss κ·clean + (1 − κ)·worst case and the noise move with the stage t = 0 … E.

    A stage lasts until an epoch is good enough. The paper's ε(t) = −70 − 130^(1 − t/E) ends at
    −71 dB, so the defaults are exactly its schedule.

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
        """The next epoch's stage, given this epoch's scores on the training data."""
        good = accuracy >= self.least_accuracy and provability >= self.least_provability
        return min(stage + good, self.stages)
