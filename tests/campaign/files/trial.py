"""One random file, asked through `verify` and `verify_vnnlib`, and judged by its runtime.

Each question is made so that a known point only just refutes it. Its set is mostly small, so the
bounds are tight, and a misreading of the file, the set or the goal then proves it.
"""

from decimal import Decimal
from fractions import Fraction

import numpy as np
from scipy.optimize import brentq

import starreach as sr
from tests.campaign.dice import Dice
from tests.campaign.disturbances import RATE, Disturbed
from tests.campaign.files.goals import GOALS
from tests.campaign.files.models import random_model, rounding_model
from tests.campaign.files.sketch import RedrawError

METHODS = {"star": 75, "deeppoly": 10, "interval": 4, "auto": 8, "star-lp": 1.5, "exact-star": 1.5}
#: The methods that look for counterexamples. With any other, one means that a proof was false.
SEARCHES = ("auto", "exact-star")
SEARCH_SECONDS = 0.1
#: The share of questions that are meant to be provable, so that `verified` is tried too.
EASY = 0.2
ROUNDING = 0.04
#: How far the bias on the scores may go.
REACH = 4.0
#: What starreach says when its own check against the file has stopped a proof.
DISAGREES, CROSS_CHECK = "differs from its runtime", "runtime cross-check"


class FalseVerdictError(Exception):
    pass


class StoppedError(Exception):
    """A proof was false, or the graph was, and the runtime cross-check saw it."""


class Trial:
    """Everything about file `index` follows from it and the seed.

    `draw` makes the model from the dice. By default it is an ONNX file.
    """

    def __init__(self, seed, index, draw=None):
        self.loaded, self._draw_model = None, draw
        for attempt in range(100):
            self.dice = dice = Dice(np.random.default_rng([seed, index, attempt]))
            try:
                self._draw(dice)
                return
            except RedrawError as error:
                self.rejected = error
        raise self.rejected

    def _draw(self, dice):
        self.is_rounding = dice.chance(ROUNDING) and not self._draw_model
        onnx_model = rounding_model if self.is_rounding else random_model
        self.model = model = self._draw_model(dice) if self._draw_model else onnx_model(dice.rng)
        single = self.is_rounding or dice.chance(0.25)
        self.options = {"method": dice.weighted(METHODS)}
        self.options["arithmetic"] = "float32" if single else "real"
        self.options["timeout"] = (
            SEARCH_SECONDS if self.options["method"] in (*SEARCHES, "star-lp") else 10
        )
        self.worst, bias = model.sample, 0
        if not self.is_rounding:
            size = 10 ** dice.between(-2.5, -0.5)
            self.set = Disturbed.draw(dice, model.sample.astype(np.float64), size)
            bias = self._calibrated(dice)
        self.proto = model.proto(bias)
        self.run = model.runner(self.proto, optimised=dice.chance(0.5))

    def __str__(self):
        sketch, options = self.model.sketch, self.options
        kind = "" if self.is_rounding else f"{self.set.perturbation.name}, {self.goal_name}, "
        return (
            f"opset {sketch.opset}, {self.model.declared}, {', '.join(sketch.parts)}; "
            f"{kind}{options['method']}, {options['arithmetic']}"
        )

    def _noise(self, function, x):
        """Well above what float32 rounding does to the function at x."""
        y = np.asarray(function(x))
        shaken = (x + 2.0**-22 * (1 + np.abs(x)) * self.dice.normal(*x.shape) for _ in range(3))
        moves = [np.abs(function(np.float32(z)) - y) for z in shaken]
        return 3e-5 * (1 + np.abs(y)) + 20 * np.max(moves, axis=0)

    def _calibrated(self, dice):
        """Chooses the goal, and a bias with which it holds at the sample but fails at `worst`."""
        model = self.model
        run = model.runner(model.proto(outputs=[*model.outputs, model.scores]))
        zero = np.zeros(model.bias_shape, np.float32)
        scores = model.answers(run, model.sample, model.scores, bias=zero)
        scores = scores if scores.shape == zero.shape else scores.mean(axis=0)
        start, direction = dice.normal(*zero.shape) / 3 - scores, dice.normal(*zero.shape)

        def answers(x, t):
            return model.answers(run, x, bias=np.float32(start + t * direction))

        make = dice.weighted(GOALS)
        self.goal = goal = make(dice, model, answers(model.sample, -REACH / 2))
        self.goal_name = make.__name__

        def crossing(x, level):
            def above(t):
                return goal.margin(answers(x, t)) - level

            if not above(-REACH / 2) > 0 > above(REACH):
                return -REACH / 2
            return brentq(above, -REACH / 2, REACH, xtol=1e-6, disp=False)

        edge = crossing(model.sample, 0)
        self.worst = self._lowest(lambda x: goal.margin(answers(x, edge)))
        noise = self._noise(lambda x: goal.margin(answers(x, edge)), self.worst)
        drop = goal.margin(answers(model.sample, edge)) - goal.margin(answers(self.worst, edge))
        if drop < 4 * noise and dice.chance(0.9):
            raise RedrawError("the set hardly moves the answer")
        level = drop * dice.between(0, 2) + 4 * noise if dice.chance(EASY) else -2 * noise
        t = crossing(self.worst, level)
        if goal.margin(answers(model.sample, t)) < noise:
            raise RedrawError("the goal fails without noise")
        return start + t * direction

    def _lowest(self, margin):
        """The point of the set with the lowest margin, of those that secants and chance give."""
        k, at = self.set.variables, self.set.at
        axes = np.eye(k)
        slopes = np.array([margin(at(axis)) for axis in axes]) - margin(at(np.zeros(k)))
        downhill = -slopes / (np.abs(slopes).max() or 1)
        random = np.clip(self.dice.rng.uniform(-2, 2, (4, k)), -1, 1)
        trials = [np.sign(downhill), downhill, np.clip(3 * downhill, -1, 1), *random]
        return min((at(theta).astype(np.float32) for theta in trials), key=margin)

    def load(self, folder):
        self.path = folder / f"model{self.model.suffix}"
        if self.loaded is None:
            self.path.write_bytes(self.proto.SerializeToString())
            self.loaded = self._load(self.model.fixed)

    def _load(self, inputs):
        model = self.model
        choices = {"inputs": inputs, "output": model.outputs[0] != model.output and model.output}
        if len(model.outputs) > len(model.states) + 1 or self.dice.chance(0.5):
            choices["states"] = model.states
        # With no example, a free axis may be tried at the length of a second of audio.
        example = model.arranged(model.batch[0], alone=False) if "T" in model.declared else None
        return sr.load_model(self.path, example, **{k: v for k, v in choices.items() if v})

    def _margin(self, x):
        return self.goal.margin(self.model.answers(self.run, x))

    def _report(self, loaded, data, options):
        """Answers what the file leaves open only when asked, so that a guess would show."""
        try:
            return sr.verify(loaded, data, self.set.perturbation, **options)
        except sr.InputError as error:
            if "`threshold=0`" in str(error) and self.model.threshold == 0:
                options["threshold"] = 0
            elif "may be a reconstruction" in str(error):
                options["classes"] = range(self.model.answers(self.run, self.worst).shape[1])
            else:
                raise
        return sr.verify(loaded, data, self.set.perturbation, **options)

    def verify(self):
        """The verdict, and whether a known point refutes the goal. Raises if they conflict."""
        model, goal, loaded = self.model, self.goal, self.loaded
        options, stored = self.options | goal.options, {}
        if model.sample.ndim == 1:
            stored["sample_rate"] = options["sample_rate"] = RATE
        if model.fixed and self.dice.chance(0.5):
            loaded, stored["extras"] = self._load({"k": "factor"}), {"factor": [model.fixed["k"]]}
        if model.stream:
            loaded = sr.Stream(loaded, **model.stream, layout=model.layout)
        else:
            options["layout"] = model.layout
        data = sr.Dataset([model.sample], **goal.data, **stored)
        report = self._report(loaded, data, options)
        (row,), noise = report.rows, self._noise(self._margin, self.worst)
        if row.verdict == "error":
            raise RuntimeError(row.note)
        worst, clean = self._margin(self.worst), self._margin(model.sample)
        if row.verdict == "verified" and min(worst, clean) < -noise:
            raise FalseVerdictError(f"verified, but a margin is {min(worst, clean):.3g}")
        # With hysteresis, a step's margin holds only if the steps before it do.
        if row.steps and not isinstance(options.get("threshold"), tuple):
            margins = goal.margins(model.answers(self.run, self.worst))
            if any(mark == "v" and m < -noise for mark, m in zip(row.steps, margins, strict=True)):
                raise FalseVerdictError(f"the steps are {row.steps}, but the margins {margins}")
        if row.verdict == "misclassified" and clean > noise:
            raise FalseVerdictError(f"misclassified, but the margin is {clean:.3g}")
        if row.verdict == "falsified":
            x = model.sample_of(report.counterexample(row))
            if (margin := self._margin(x)) > noise:
                raise FalseVerdictError(f"falsified, but the margin there is {margin:.3g}")
            if not self.set.may_hold(x):
                raise FalseVerdictError("falsified by a point outside the set")
        if DISAGREES in row.note or CROSS_CHECK in row.note:
            raise StoppedError(row.note)
        return row.verdict, min(worst, clean) < -noise

    def _limits(self, x):
        """Comparisons (coefficients, relation, number) that x meets: a box, and perhaps more."""
        dice, x = self.dice, [Fraction(float(v)) for v in x]
        width = 0 if self.is_rounding or dice.chance(0.3) else 10 ** dice.between(-6, -1.5)
        comparisons = [
            ({f"X_{i}": side}, "<=", Fraction(side * v + width * dice.pick([0, 0.3, 1])))
            for i, v in enumerate(x)
            for side in (-1, 1)
        ]
        for _ in range(dice.pick([0, 0, 0, 1, 2])):
            weights = {int(i): dice.pick([-3, -1, 1, 2]) for i in dice.rng.choice(len(x), 3)}
            total = sum(c * x[i] for i, c in weights.items())
            comparisons.append(
                ({f"X_{i}": c for i, c in weights.items()}, dice.pick(["<=", "="]), total)
            )
        return comparisons

    def vnnlib(self):
        """Asks for an input of a small box whose outputs are all those of one of its points."""
        dice, model = self.dice, self.model
        x = model.arranged(model.batch[0] if model.stream else self.worst, alone=False)
        names = model.outputs if dice.chance(0.5) else [model.output]

        def outputs(x):
            results = self.run(x=x, **model.others)
            return np.concatenate([results[name].ravel() for name in names]).astype(np.float64)

        y, comparisons, noise = outputs(x), self._limits(x.ravel()), self._noise(outputs, x)
        # A float32 proof must cover onnxruntime's own rounding, so it gets no slack.
        slack = noise * (self.options["arithmetic"] == "real")
        easy = dice.chance(EASY)
        for j, v in enumerate(y):
            for side in (-1, 1):
                limit = Fraction(side * (v + (easy * j == 1) / 8) + slack[j])
                comparisons.append(({f"Y_{j}": side}, "<=", limit))
        (path := self.path.with_suffix(".vnnlib")).write_text(_written(x.size, len(y), comparisons))
        result = sr.verify_vnnlib(self.loaded, path, **self.options)
        refuted = not (easy and len(y) > 1)
        if result.answer == "unsat" and refuted:
            raise FalseVerdictError("unsat, but a known input is unsafe")
        if result.answer == "sat":
            found = outputs(np.float32(result.x).reshape(x.shape))
            values = {f"X_{i}": Fraction(v) for i, v in enumerate(result.x.ravel())}
            values |= {f"Y_{j}": Fraction(v) for j, v in enumerate(found)}
            for weights, relation, number in comparisons:
                excess = sum(c * values[name] for name, c in weights.items()) - number
                name = next(iter(weights))
                allowed = noise[int(name[2:])] if name[0] == "Y" else 1e-14 * (len(weights) > 1)
                if (abs(excess) if relation == "=" else excess) > allowed:
                    raise FalseVerdictError(f"sat, but {name} is {float(excess):.3g} past a limit")
        if result.note or (result.answer == "sat" and self.options["method"] not in SEARCHES):
            raise StoppedError(result.note or "a proof was refuted")
        return result.answer, refuted


def _written(inputs, outputs, comparisons):
    lines = [f"(declare-const X_{i} Real)" for i in range(inputs)]
    lines += [f"(declare-const Y_{j} Real)" for j in range(outputs)]
    for weights, relation, number in comparisons:
        (name, c), *more = weights.items()
        if not more and abs(c) == 1 and float(number) == number:
            sides = [name, Decimal(float(c * number))][::c]
        else:
            terms = " ".join(f"(* {c} {name})" for name, c in weights.items())
            sides = f"(+ {terms})", f"(/ {number.numerator} {number.denominator})"
        lines.append(f"(assert ({relation} {sides[0]} {sides[1]}))")
    return "\n".join(lines)
