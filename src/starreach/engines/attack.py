"""The search for counterexamples: projected gradient descent on a problem's parameters.

It descends from several starts at once, each on its own clause, and a point counts only once the
deployed model has replayed it. The method is that of Madry, Makelov, Schmidt, Tsipras and Vladu,
"Towards Deep Learning Models Resistant to Adversarial Attacks", ICLR 2018, with the momentum of
Dong et al., "Boosting Adversarial Attacks with Momentum", CVPR 2018.
"""

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.clock import Deadline
from starreach.engines.findings import Findings
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.concrete import Evaluator
from starreach.relaxations.norms import length
from starreach.sets.box import Box
from starreach.solvers.matrices import dense

#: Points keep to this share of a ball, so that rounding cannot put them outside it.
INSIDE = 1 - 1e-7


class Attack:
    """An attack on one query, which remembers its best points from one batch to the next.

    A batch of points is an array of shape [parameters, batch].

    Attributes:
        best: The lowest margin that has been reached for each clause.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings, self._rng = findings, np.random.default_rng(0)
        self._prop, self._box = findings.problem.prop, findings.problem.box
        self._ball, self._in_ball = findings.problem.ball, findings.problem.in_ball
        program = findings.concrete_program()
        self._shape = program.input_shape
        fitting = HEURISTICS.attack_max_values // program.first[-1]
        self._batch = int(np.clip(fitting, 1, HEURISTICS.attack_batch))
        self._evaluator = Evaluator(program, self._batch)
        centre = np.repeat(self._box.centre[:, None], self._batch, 1)
        y = self._evaluator.outputs(centre)[:, :1]
        self.best = self._margins(y)[1][:, 0]
        with np.errstate(all="ignore"):
            sizes = abs(self._prop.weight) @ np.abs(y[:, 0])
        #: How large the values are that each clause compares.
        self._sizes = np.nan_to_num(self._prop.clause_margins(sizes), posinf=0.0)
        #: Each clause's lowest margin at a point that the deployed model has run.
        self._replayed = np.full_like(self.best, np.inf)
        self._points: dict[int, Floats] = {}
        self._rounds = 0

    @np.errstate(all="ignore")
    def _margins(self, y: Floats) -> tuple[Floats, Floats]:
        """Return the atoms, [atoms, batch], and the margins, [clauses, batch], of these outputs."""
        prop = self._prop
        atoms = prop.weight @ y + prop.bias[:, None]
        margins = prop.clause_margins(atoms.T).T
        return atoms, np.where(np.isnan(margins), np.inf, margins)

    def _inside(self, x: Floats, box: Box) -> Floats:
        """Project the points into this box, and then into any ball."""
        x = np.clip(x, box.lower[:, None], box.upper[:, None])
        if (ball := self._ball) is not None:
            centre, norm = ball.core.lower, ball.norm.times(INSIDE)
            x[self._in_ball] = (centre + norm.nearest(x[self._in_ball].T - centre)).T
        return x

    def _steepest(self, slope: Floats) -> Floats:
        """Return the signs of the gradient or, within a ball, the unit vector along it."""
        step = np.sign(slope)
        if self._ball is not None:
            part = slope[self._in_ball]
            step[self._in_ball] = np.nan_to_num(part / length(part.T, 2))
        return np.asarray(step)

    def _ranked(self, among: Ints | None = None) -> Ints:
        """Sort these clauses, or the open ones, with the closest to being broken first."""
        clauses = np.flatnonzero(self._findings.open) if among is None else among
        return clauses[np.argsort(self.best[clauses], kind="stable")]

    def _replay(self, x: Floats, margins: Floats) -> None:
        """Replay the lowest point of each clause that reaches 0, starting with the lowest of all.

        Every such clause gets its turn, since the lowest may only tie.
        """
        findings, lowest, points = self._findings, margins.min(axis=1), margins.argmin(axis=1)
        while not findings.settled:
            lowest[findings.refuted] = np.inf
            if lowest.min() > 0:
                break
            findings.replay(x[:, k := points[lowest.argmin()]])
            self._replayed = np.minimum(self._replayed, margins[:, k])
            lowest[points == k] = np.inf

    @np.errstate(all="ignore")
    def _descend(self, x: Floats, targets: Ints, steps: int, deadline: Deadline, box: Box) -> None:
        """Descend from the points x within the box, each on its own clause in `targets`."""
        prop, low, high = self._prop, box.lower[:, None], box.upper[:, None]
        x, targeted = self._inside(x, box), prop.clause[:, None] == targets
        velocity = np.zeros_like(x)
        for size in [*np.geomspace(*HEURISTICS.attack_step_sizes, steps), 0.0]:
            atoms, margins = self._margins(self._evaluator.outputs(x))
            for clause in targets[margins[targets].min(axis=1) < self.best[targets]].tolist():
                self._points[clause] = x[:, margins[clause].argmin()].copy()
            self.best = np.minimum(self.best, margins.min(axis=1))
            if margins.min() <= 0:
                self._replay(x, margins)
            if size == 0 or deadline.passed or self._findings.settled:
                break
            atom = np.where(targeted, atoms, -np.inf).argmax(axis=0)
            gradient = np.nan_to_num(self._evaluator.gradients(dense(prop.weight[atom]).T))
            norm = (np.abs(gradient) * (high - low)).sum(axis=0)
            velocity = HEURISTICS.attack_momentum * velocity + np.nan_to_num(gradient / norm)
            x = self._inside(x - size * (high - low) * self._steepest(velocity), box)
        self._findings.note_ties(self._replayed, self._sizes)

    @np.errstate(all="ignore")
    def sensitivities(self) -> Floats:
        """Estimate how far each parameter moves the closest clauses, at random points."""
        prop, box, targets = self._prop, self._box, np.resize(self._ranked()[:2], self._batch)
        share = self._rng.random((len(box.lower), self._batch))
        x = box.lower[:, None] * (1 - share) + box.upper[:, None] * share
        atoms, _ = self._margins(self._evaluator.outputs(self._inside(x, box)))
        atom = np.where(prop.clause[:, None] == targets, atoms, -np.inf).argmax(axis=0)
        gradient = np.nan_to_num(self._evaluator.gradients(dense(prop.weight[atom]).T))
        return np.asarray(np.abs(gradient).mean(axis=1) * (box.upper - box.lower))

    def from_point(self, start: Floats, box: Box, clauses: Ints, deadline: Deadline) -> None:
        """Run one batch from near `start`, inside a part of the box, on the closest `clauses`."""
        ranked = self._ranked(clauses)
        targets = ranked[np.arange(self._batch) // 2 % len(ranked)]
        x = np.repeat(start[:, None], self._batch, axis=1)
        x[:, 1::2] += self._rng.normal(size=x[:, 1::2].shape) * (box.upper - box.lower)[:, None] / 2
        self._descend(x, targets, HEURISTICS.branch_attack_steps, deadline, box)

    def round(self, steps: int, deadline: Deadline) -> None:
        """Run one batch. The first starts at the centre, and later ones reuse the best points."""
        box, rng, batch, ranked = self._box, self._rng, self._batch, self._ranked()
        self._rounds += 1
        low, high = box.lower[:, None], box.upper[:, None]
        share = rng.random((len(low), batch))
        corners = np.where(share < 0.5, low, high)
        x = np.where(np.arange(batch) % 2, corners, low * (1 - share) + high * share)
        if self._rounds == 1:
            # With few parameters, starts that are spread out find more than many at the centre.
            x[:, : len(ranked) if len(low) > batch else 1] = box.centre[:, None]
            self._descend(x, np.resize(ranked, batch), steps, deadline, box)
            # The deployed model rounds, so it may fail where the margin over the reals is above 0.
            if not self._findings.settled and self.best[closest := int(self._ranked()[0])] > 0:
                self._findings.replay(self._points.get(closest, box.centre))
            return
        # Close clauses get most turns, but one that looks far can be the one that breaks.
        odds = 1 / np.arange(1, len(ranked) + 1)
        targets = rng.choice(ranked, batch, p=odds / odds.sum())
        for k in range(batch // 4):
            kept = rng.random(len(low)) < 0.8
            x[kept, k] = self._points.get(targets[k], box.centre)[kept]
        # A drift that lasts through time can reach states that white noise never does.
        for k in range(batch // 4, batch // 2):
            walk = rng.normal(size=self._shape)
            for axis in rng.permutation(walk.ndim)[: rng.integers(1, walk.ndim + 1)]:
                walk = walk.cumsum(axis)
            x[:, k] = np.where(walk.ravel() > 0, box.upper, box.lower)
        self._descend(x, targets, steps, deadline, box)
