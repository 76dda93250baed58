"""A verification problem, together with the context in which its queries are asked."""

import warnings
from functools import cached_property

from starreach.base.text import one_line
from starreach.claims.claim import Claim, claim_lines
from starreach.claims.problem import VerificationProblem
from starreach.studies.context import Context, TraceDigest


class Study(VerificationProblem):
    """What `run_study`, `harden` and the plots work on."""

    @cached_property
    def context(self) -> Context:
        """What every query shares, and each worker gets."""
        return Context(
            self.model,
            self.layout,
            self.goal,
            self.settings,
            class_names=self.decided_names,
            trace=TraceDigest(*self.traces[0]) if self.traces else None,
            run=self.run,
        )

    def announce(self, claim: Claim | None = None) -> None:
        """Print any claim and how the input was read, if that is wanted, and give the warnings."""
        if self.options.progress:
            lines = claim_lines(claim.sentences(), claim.not_covered()) if claim else []
            print(*lines, *map(one_line, self.remarks), sep="\n", flush=True)
        for warning in self.warnings:
            warnings.warn(warning, stacklevel=4)
