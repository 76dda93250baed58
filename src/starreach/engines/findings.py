"""What the stages of a method have found out about one query.

`Findings` lowers the query to a `Problem`, keeps the best bound on each clause, replays candidate
counterexamples in the deployed model, and ends as the query's `Outcome`.
"""

import math
from dataclasses import replace

import numpy as np

from starreach.base.arrays import Array, Bools, Floats
from starreach.base.clock import Deadline
from starreach.base.rounding import TINY
from starreach.engines.domains import Bounds
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.parameterisation import composed
from starreach.engines.problem import Problem, program_for
from starreach.engines.query import TIE, Outcome, Query
from starreach.engines.sampling import Sampler
from starreach.engines.settings import Settings
from starreach.ir.lowering import lower
from starreach.ir.ops import Program
from starreach.perturbations.distribution import Mass
from starreach.perturbations.inputs import InputSet
from starreach.sets.box import Box

#: The stage of a counterexample that is a corner or a random draw.
SAMPLING = "sampling"


class Findings:
    """The best bound on each clause, and any counterexample. Only a replay can add one of those.

    Attributes:
        problem: The query, lowered.
        unguarded: The same without its input constraints.
        lower: The best bound on each clause of `problem`, of shape [clauses].
        refuted: Whether a counterexample breaks each clause. It is kept only if `per_clause`.
        per_clause: Whether each clause gets a verdict of its own, as the steps of a stream may.
        stage: The name of the stage that ran last.
        branches: How many branches have been bounded.
        proved_share: A lower bound on the share of the set on which every clause is proved.
        sampler: What runs corners and random draws, if the set has a distribution.
    """

    def __init__(self, query: Query, settings: Settings) -> None:
        self._query, given = query, query.inputs
        self._inputs = inputs = InputSet(given) if isinstance(given, Box) else given
        program = program_for(
            query.graph, query.logits, settings, levels=not inputs.parameters.lower.size
        )
        self._composed = whole = composed(program, inputs, settings.arithmetic)
        prop, width = query.prop, whole.program.outputs.size
        if whole.constraints is not None:
            prop = prop.at_outputs(np.arange(program.outputs.size), width)
        knees = np.full(whole.box.lower.size, np.inf)
        knees[: whole.parameters] = inputs.knees
        self.problem = self.unguarded = Problem(
            whole.program,
            whole.box,
            prop,
            settings,
            whole.ball,
            phasors=inputs.phasors,
            knees=knees,
            parameters=whole.parameters,
        )
        if whole.constraints is not None:
            self.problem = self.unguarded.guarded(whole.constraints)
        self.lower = np.full(prop.clause_count, -np.inf)
        self.refuted = np.zeros(prop.clause_count, np.bool_)
        #: For each clause with a point at which it ties, the bound that shows that no other point
        #: is lower by more than rounding. It is ∞ for the other clauses.
        self._tied_from = np.full(prop.clause_count, np.inf)
        self.per_clause = query.broken is not None
        self.stage, self.branches, self.proved_share = "", 0, 0.0
        self.sampler = query.distribution and Sampler(query.distribution, query.dtype, query.fails)
        self._own_lower, self._concrete = self.lower.copy(), whole.program
        self._corner: Array | None = None
        self._found: Outcome | None = None
        self._counterexamples: list[Array] = []

    @property
    def open(self) -> Bools:
        return (self.lower <= 0) & ~self.refuted

    @property
    def settled(self) -> bool:
        """Whether the query is refuted, or every clause is proved, refuted or tied."""
        if self._found is not None and not self.per_clause:
            return True
        return not (self.open & (self.lower < self._tied_from)).any()

    @property
    def is_tied(self) -> bool:
        """Whether the query is settled with neither a proof nor a counterexample of some clause."""
        return self.settled and bool(self.open.any()) and (self.per_clause or self._found is None)

    def concrete_program(self) -> Program:
        """Return the program without fused vector operations, which serve only for bounds."""
        if self._concrete.is_fused:
            program = lower(self._query.graph, logits=self._query.logits, bands=False)
            self._concrete = composed(
                program, self._inputs, self.problem.settings.arithmetic
            ).program
        return self._concrete

    def add(self, bounds: Bounds, *, guarded: bool = True) -> None:
        """Keep bounds on the clauses of `problem` or, if not `guarded`, of `unguarded`."""
        if np.isnan(bounds.lower).any():
            raise ArithmeticError(f"stage {self.stage} gave a bound of NaN")
        self.lower = np.maximum(self.lower, bounds.lower)
        # A constraint's atom is never above 0 in the set. So a bound above 0 also holds for the
        # clause without those atoms, and a lower one may not.
        own = not guarded or self.problem is self.unguarded
        valid = np.where(own | (bounds.lower > 0), bounds.lower, -np.inf)
        self._own_lower = np.maximum(self._own_lower, valid)
        self._corner = self._corner if bounds.corner is None else bounds.corner

    def note_ties(self, margins: Floats, sizes: Floats) -> None:
        """Note each clause that has a point on its very edge, and so no proof.

        Input constraints give edges of their own, which say nothing of the property. A query with
        no sampler, as in VNN-LIB, has only its search to find a failure beside the edge.

        Args:
            margins: Each clause's lowest margin at a point that has been replayed.
            sizes: How large the values are that each clause compares.
        """
        if self.sampler and self.problem is self.unguarded:
            is_tie = (margins <= 0) & (margins > -HEURISTICS.tie_depth * (1 + sizes))
            width = HEURISTICS.tie_width[self._query.dtype == np.float64] * sizes + np.sqrt(TINY)
            self._tied_from = np.where(is_tie, margins - width, np.inf)

    def _input(self, point: Floats, dtype: type[np.floating]) -> tuple[Array | None, Floats | None]:
        theta, delta = self._composed.split(point)
        if (allowed := self._inputs.allowed(theta)) is None:
            return None, None
        return self._inputs.point(allowed, delta, dtype), allowed

    def replay(self, point: Floats) -> bool:
        """Run the deployed model at these parameters. Say whether that refuted a new clause."""
        x, theta = self._input(point, self._query.dtype)
        return x is not None and self._replay_input(x, theta)

    def sample(self, deadline: Deadline, most: float = math.inf) -> None:
        """Run further corners and draws of the set, up to the first that fails."""
        if self.sampler and (point := next(self.sampler.failures(deadline, most), None)):
            stage, self.stage = self.stage, SAMPLING
            self._replay_input(point.x, point.theta)
            self.stage = stage

    def mass(self, box: Box) -> Mass:
        """Bound the share of the set that lies in a box of the problem's parameters."""
        if (distribution := self._query.distribution) is None:
            return Mass(0.0, 1.0)
        theta, delta = zip(*map(self._composed.split, (box.lower, box.upper)), strict=True)
        has_noise = len(box.lower) > len(theta[0]) and self.problem.ball is None
        return distribution.mass(Box(*theta), Box(*delta) if has_noise else None)

    def _replay_input(self, x: Array, theta: Floats | None) -> bool:
        query = self._query
        if query.broken is None:
            new = query.violates(x)
        else:
            broken = query.broken(x)
            new, self.refuted = bool((broken & ~self.refuted).any()), self.refuted | broken
        if new:
            self._counterexamples.append(x)
        if new and self._found is None:
            theta = None if self._inputs.is_box else theta
            self._found = Outcome(-np.inf, self.stage, x, parameters=theta)
        return new

    def outcome(self, timed_out: bool) -> Outcome:
        margin, weakest = float(self._own_lower.min()), None
        if margin == np.inf:
            raise ArithmeticError(f"stage {self.stage} found no input in the set")
        if (self._own_lower > 0).any() and self._corner is not None:
            weakest, _ = self._input(self.problem.at_corner(self._corner), np.float64)
        note = TIE if self.is_tied else ""
        return replace(
            self._found or Outcome(margin, self.stage, note=note),
            margin_lower=margin,
            timed_out=timed_out and not self.settled,
            weakest=weakest,
            clause_lower=self._own_lower,
            clause_refuted=self.refuted,
            counterexamples=tuple(self._counterexamples),
            branches=self.branches,
            proved_share=self.proved_share,
            draws=self.sampler.draws if self.sampler else 0,
        )
