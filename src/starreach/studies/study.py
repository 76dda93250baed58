"""A verification problem, together with the context in which its queries are asked."""

from functools import cached_property
from typing import Any

from starreach.base import clock
from starreach.base.errors import UnsupportedError
from starreach.base.text import one_line, warn
from starreach.claims.claim import Claim, claim_lines
from starreach.claims.problem import VerificationProblem
from starreach.engines.settings import TEST
from starreach.perturbations.weights import weight_noise
from starreach.results.rows import AnyRow, Row
from starreach.studies.context import Context, TraceDigest


class Study(VerificationProblem):
    """What `run_study`, `harden` and the plots work on.

    The arguments are those of its base, and `moves_weights`: whether the caller takes
    `WeightNoise`, as one that `divides` always does.
    """

    def __init__(self, *given: Any, moves_weights: bool = False, **options: Any) -> None:
        #: When the preparation began, on the clock that leaves out compilation alone.
        self.began = clock.now_with_set_up()
        super().__init__(*given, **options)
        self._check_weights(moves_weights or options.get("divides", False))

    def _check_weights(self, is_offered: bool) -> None:
        """Check any noise on the weights, and say which tensors it moves."""
        chains = {(p.name, p.options): weight_noise(p) for p in self.perturbations}
        for noise in filter(None, chains.values()):
            if not is_offered or self.by_step or self.settings.method == TEST:
                raise UnsupportedError(
                    "weights is for verify, radius and signoff, with a method that gives bounds "
                    "and one verdict for each sample"
                )
            from starreach.claims.weights import MovingWeights

            names = MovingWeights(self.model, noise).names
            self.remarks.append(f"the weights that move: {', '.join(names)}")

    @cached_property
    def context(self) -> Context:
        """What every query shares, and each worker gets."""
        kind = Context
        if any(map(weight_noise, self.perturbations)):
            from starreach.studies.weight_noise import WeightContext

            kind = WeightContext
        return kind(
            self.model,
            self.layout,
            self.goal,
            self.settings,
            class_names=self.decided_names,
            trace=TraceDigest(*self.traces[0]) if self.traces else None,
            run=self.run,
            step_seconds=self.step_seconds(),
        )

    def timed(self, row: AnyRow) -> AnyRow:
        """Give a row about the steps of a stream on audio their times, and its false wakes."""
        if not (isinstance(row, Row) and row.steps and (times := self.context.step_seconds)):
            return row
        duration = len(self.data.sequences[row.sample]) / (self.sample_rate or 1)
        return row.timed(times[0], times[1], duration, wakes=self.options.never is not None)

    def announce(self, claim: Claim | None = None) -> None:
        """Print any claim and how the input was read, if that is wanted, and give the warnings."""
        if self.options.progress:
            lines = claim_lines(claim.sentences(), claim.not_covered()) if claim else []
            print(*lines, *map(one_line, self.remarks), sep="\n", flush=True)
        for warning in self.warnings:
            warn(warning)
