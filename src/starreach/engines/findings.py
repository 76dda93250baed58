"""What the stages of a method have found out about one query."""

from dataclasses import replace

import numpy as np

from starreach.base.arrays import Array, Bools, Floats
from starreach.engines.domains import Bounds
from starreach.engines.parameterisation import composed
from starreach.engines.problem import Problem, program_for
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.ir.lowering import lower
from starreach.ir.ops import Program
from starreach.perturbations.inputs import InputSet
from starreach.sets.box import Box


class Findings:
    """Each clause's best bound, and any counterexample. Only a replay can add one of those.

    `problem` is the query, lowered. `unguarded` is the same without its set's constraints.
    """

    def __init__(self, query: Query, settings: Settings) -> None:
        self._query, given = query, query.inputs
        self._inputs = inputs = InputSet(given) if isinstance(given, Box) else given
        program = program_for(
            query.graph, query.logits, settings, levels=not inputs.parameters.lower.size
        )
        self._front = front = composed(program, inputs, settings.arithmetic)
        prop, width = query.prop, front.program.outputs.size
        if front.guards is not None:
            prop = prop.at_outputs(np.arange(program.outputs.size), width)
        self.problem = self.unguarded = Problem(
            front.program, front.box, prop, settings, front.ball
        )
        if front.guards is not None:
            self.problem = self.unguarded.guarded(front.guards)
        self.lower = np.full(prop.clause_count, -np.inf)
        self.refuted = np.zeros(prop.clause_count, np.bool_)
        #: Whether every clause is to get an answer of its own.
        self.each = query.broken is not None
        self.stage, self.branches = "", 0
        self._certain = self.lower.copy()
        self._corner: Array | None = None
        self._found: Outcome | None = None
        self._witnesses: list[Array] = []

    @property
    def open(self) -> Bools:
        return (self.lower <= 0) & ~self.refuted

    @property
    def settled(self) -> bool:
        return (self._found is not None and not self.each) or not self.open.any()

    def concrete_program(self) -> Program:
        """The problem's program with no fused vector operations, which are for bounds alone."""
        if not self.problem.program.is_fused:
            return self.problem.program
        program = lower(self._query.graph, logits=self._query.logits, bands=False)
        return composed(program, self._inputs, self.problem.settings.arithmetic).program

    def add(self, bounds: Bounds, *, guarded: bool = True) -> None:
        """Keep bounds on the clauses of `problem` or, if not `guarded`, of `unguarded`."""
        if np.isnan(bounds.lower).any():
            raise ArithmeticError(f"stage {self.stage} gave a bound of NaN")
        self.lower = np.maximum(self.lower, bounds.lower)
        # No guard is above 0 in the set, so a bound above 0 is the clause's own, and no other is.
        own = not guarded or self.problem is self.unguarded
        valid = np.where(own | (bounds.lower > 0), bounds.lower, -np.inf)
        self._certain = np.maximum(self._certain, valid)
        self._corner = self._corner if bounds.corner is None else bounds.corner

    def _input(self, point: Floats, dtype: type[np.floating]) -> tuple[Array | None, Floats | None]:
        theta, delta = self._front.split(point)
        if (allowed := self._inputs.allowed(theta)) is None:
            return None, None
        return self._inputs.point(allowed, delta, dtype), allowed

    def replay(self, point: Floats) -> bool:
        """Run the deployed model at these parameters. Says whether that refuted an open clause."""
        query = self._query
        x, theta = self._input(point, query.dtype)
        if x is None:
            return False
        if query.broken is None:
            new = query.violates(x)
        else:
            broken = query.broken(x)
            new, self.refuted = bool((broken & ~self.refuted).any()), self.refuted | broken
        if new:
            self._witnesses.append(x)
        if new and self._found is None:
            theta = None if self._inputs.is_box else theta
            self._found = Outcome(-np.inf, self.stage, x, parameters=theta)
        return new

    def outcome(self, timed_out: bool) -> Outcome:
        margin, weakest = float(self._certain.min()), None
        if margin == np.inf:
            raise ArithmeticError(f"stage {self.stage} found no input in the set")
        if (self._certain > 0).any() and self._corner is not None:
            weakest, _ = self._input(self.problem.at_corner(self._corner), np.float64)
        return replace(
            self._found or Outcome(margin, self.stage),
            margin_lower=margin,
            timed_out=timed_out and not self.settled,
            weakest=weakest,
            clause_lower=self._certain,
            clause_refuted=self.refuted,
            counterexamples=tuple(self._witnesses),
            branches=self.branches,
        )
