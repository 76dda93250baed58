"""Random files whose deployment a verifier could guess wrongly, asked with default settings.

Each situation has a file, a sample, a perturbation, and points of the set that its user means. The
user says nothing more until starreach asks. A default onnxruntime session judges the points.
"""

from dataclasses import dataclass, field

import numpy as np
import onnxruntime
import pandas as pd

import starreach as sr
from tests.campaign.files.sketch import Sketch, value
from tests.campaign.files.trial import FalseVerdictError

STEPS, UNITS, RATE = 8, 4, 1000
#: The share of files whose bias leaves room for a proof.
EASY = 0.25


@dataclass
class Situation:
    """A file, less the bias on its first score, and how it is really used."""

    sample: np.ndarray
    perturbation: object
    points: list
    #: The name of the first score, [1, 1]. The goal holds where it is high enough.
    score: str
    #: The file's further inputs with their deployed values, and its further outputs.
    feeds: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)
    #: What the user says if asked for it, and a guess that starreach must not make.
    answers: dict = field(default_factory=dict)
    guess: dict = field(default_factory=dict)
    #: Turns the score and its bias into the output, and gives the label and any goal.
    head: object = None
    rate: int = None


def _weights(s, *shape):
    return s.stored(np.float32(s.normal(*shape) / np.sqrt(shape[0])))


def _hidden(s):
    return s.op("MatMul", s.op("Flatten", "x"), _weights(s, STEPS, UNITS))


def _score(s, hidden=None):
    return s.op("MatMul", s.op("Tanh", hidden or _hidden(s)), _weights(s, UNITS, 1))


def _boxed(s, score, size=0.01, **more):
    """A series under box noise, with some of the box's corners."""
    x = s.normal(STEPS, 1)
    corners = x + 0.999 * size * np.sign(s.normal(40, STEPS, 1))
    return Situation(x, sr.Linf(size), list(corners), score, **more)


def loud_clip(s):
    x, eps = s.rng.uniform(-0.95, 0.95, STEPS), s.between(3, 12)
    points = [(x * 10 ** (level / 20)).clip(-1, 1) for level in np.linspace(-eps, eps, 9)]
    return Situation(x, sr.Gain(eps), points, _score(s), guess={"full_scale": np.inf}, rate=RATE)


def long_background(s):
    x, stretches = s.rng.uniform(-0.3, 0.3, STEPS), s.normal(s.count(2, 8), STEPS)
    points = [x + 0.1 * n * np.linalg.norm(x) / np.linalg.norm(n) for n in stretches]
    mix = sr.Mix(-20, stretches.ravel())
    return Situation(x, mix, points, _score(s), guess={"offsets": [0]}, rate=RATE)


def further_input(s):
    """A speaker's embedding, or a step's first state. Another output may have its shape."""
    name, shown = s.pick([("speaker", None), ("speaker", "embedding"), ("state_in", "state_out")])
    hidden, feeds = s.op("Add", _hidden(s), name), {name: np.float32(s.normal(1, UNITS))}
    if shown:
        hidden = s.nodes[-1].output[0] = shown
    told = {"answers": {"inputs": feeds}, "guess": {"inputs": {name: 0 * feeds[name]}}}
    return _boxed(s, _score(s, hidden), feeds=feeds, outputs=[shown] * bool(shown), **told)


def fitted_score(s):
    """One score that was fitted to 0 and 1."""
    told = {"answers": {"threshold": 0.5}, "guess": {"threshold": 0}}
    return _boxed(s, _score(s), head=lambda z: (s.op("Add", z, 0.5), 1, {}), **told)


def one_axis(s):
    """Features of one step, each with a bias of its own, which a series would share."""
    situation = _boxed(s, _score(s), answers={"layout": "bf"}, guess={"layout": "bt"})
    situation.sample, situation.perturbation = situation.sample.ravel(), sr.Bias(0.01)
    return situation


def shifted_series(s):
    """A series that is stored with one axis repeats its end value, where audio has zeros."""
    x = s.normal(STEPS) + 2
    points = [np.r_[x[0], x[:-1]], np.r_[x[1:], x[-1]]]
    told = {"answers": {"layout": "bt"}, "guess": {"sample_rate": RATE}}
    return Situation(x, sr.Shift(1), points, _score(s), **told)


def quantised_weights(s):
    """A default session may round the activations too, and nobody has told it not to."""
    whole = s.stored(s.rng.integers(-127, 128, (STEPS, UNITS)).astype(np.int8))
    weight = s.op("DequantizeLinear", whole, s.stored(np.float32(0.005)))
    score = _score(s, s.op("MatMul", s.op("Flatten", "x"), weight))
    return _boxed(s, score, 1e-3, guess={"session_config": {"session.disable_quant_qdq": "1"}})


def _dip(s, depth):
    """A score that is 0 at one inner point of the set, and about `depth` at its probed points."""
    x, at = np.zeros((STEPS, 1)), np.float32(s.between(0.3, 0.7))
    first = s.op("Slice", s.op("Flatten", "x"), starts=[0], ends=[1], axes=[1])
    distance = s.op("Abs", s.op("Sub", first, s.stored(at)))
    score = s.op("Min", s.op("Mul", distance, 4.0 * depth), float(depth))
    return Situation(x, sr.Linf(1), [x + at], score)


def tied_sigmoids(s):
    """The second logit is always the larger, but at one point both round to the same score."""
    situation, level = _dip(s, 2), s.between(13.5, 14.5)

    def head(_):
        logits = s.op("MatMul", situation.score, s.stored(np.float32([[0, 1]])))
        shift = s.stored(np.float32([level, level + s.between(1e-3, 1e-2)]))
        return s.op("Sigmoid", s.op("Add", logits, shift)), 1, {}

    situation.head = head
    return situation


def underflowing_softmax(s):
    """The label is always second, but at one point only the first class has a score above 0."""
    situation, lead = _dip(s, 100), s.between(110, 130)

    def head(_):
        logits = s.op("MatMul", situation.score, s.stored(np.float32([[-1, 0, 0]])))
        shifted = s.op("Add", logits, s.stored(np.float32([lead, -s.between(1, 5), 0])))
        return s.op("Softmax", shifted), 2, {"top_k": 2}

    situation.head = head
    return situation


def absorbing_mask(s):
    """A mask that covers a whole row swallows its scores in float32."""
    masked = s.op("Add", _hidden(s), s.stored(np.full(UNITS, -1e9, np.float32)))
    weights = s.pick(
        [lambda: s.op("Softmax", masked), lambda: s.op("Exp", s.op("LogSoftmax", masked))]
    )()
    return _boxed(s, _score(s, s.op("Add", weights, _hidden(s))))


SITUATIONS = (
    *(loud_clip, long_background, further_input, fitted_score, one_axis, shifted_series),
    *(quantised_weights, tied_sigmoids, underflowing_softmax, absorbing_mask),
)


class Deployment:
    """One situation as a file. Everything about it follows from the seed and the index."""

    def __init__(self, make, seed, index):
        self.sketch = s = Sketch(np.random.default_rng([seed, index]), 17)
        self.situation, self.refusal = (situation := make(s)), ""
        clean, *moved = (y[0] for y in self._deployed(situation.score))
        drop = clean - min(moved)
        bias = -min(moved) + (2 * abs(drop) + 0.05 if s.chance(EASY) else -0.02 * abs(drop))
        score = s.op("Add", situation.score, s.stored(np.float32(bias)))
        if situation.head is None:
            self.output = s.op("MatMul", score, s.stored(np.float32([[1, 0]])))
            self.label, self.goal = 0, {}
        else:
            self.output, self.label, self.goal = situation.head(score)
        self.is_refuted = not all(map(self._holds, self._deployed(self.output)))

    def _file(self, output):
        situation = self.situation
        inputs = [value(name, shape=x.shape) for name, x in situation.feeds.items()]
        inputs.insert(0, value("x", shape=[1, *situation.sample.shape]))
        outputs = [value(name, shape=[1, UNITS]) for name in situation.outputs]
        return self.sketch.model(inputs, [value(output), *outputs]).SerializeToString()

    def _deployed(self, output):
        """The file's output at the sample, and then at each point."""
        situation, options = self.situation, onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = onnxruntime.InferenceSession(self._file(output), options)
        points = np.reshape([p.ravel() for p in situation.points], (-1, *situation.sample.shape))
        inputs = np.float32([situation.sample, *points])
        return [session.run([output], {"x": x[None], **situation.feeds})[0][0] for x in inputs]

    def _holds(self, y):
        if len(y) == 1:
            return y[0] > self.situation.answers["threshold"]
        return self.label in np.argsort(-y, kind="stable")[: self.goal.get("top_k", 1)]

    def _data(self, folder):
        """The sample in memory or, for a series, in a table that has a training row before it."""
        x, way = np.float32(self.situation.sample), self.sketch.count(0, 2)
        if x.ndim == 1 or not way:
            return sr.Dataset([x], [self.label], sample_rate=self.situation.rate)
        rows = [
            {"id": split, "split": split, "label": self.label, "time": t, "level": float(v)}
            for split, series in (("train", x + 1), ("test", x))
            for t, (v,) in enumerate(series)
        ]
        table = pd.DataFrame(rows)
        if way == 1:
            wide = table.pivot(index=["id", "split", "label"], columns="time", values="level")
            table = wide.add_prefix("t").reset_index()
        table.to_csv(folder / "data.csv", index=False)
        return folder / "data.csv"

    def verify(self, folder, guess=False):
        """Return the verdict, or "refused". Raises if a point or the data contradicts the rows."""
        situation, path = self.situation, folder / "model.onnx"
        path.write_bytes(self._file(self.output))
        data, perturbation = self._data(folder), situation.perturbation
        options, untold = self.goal | {"timeout": 0.5}, dict(situation.answers)
        if guess:
            options, untold = options | situation.guess, {}
        if "offsets" in options:
            perturbation = sr.Mix(perturbation.eps, perturbation.noise, options.pop("offsets"))
        while True:
            loading = {k: options[k] for k in ("inputs", "session_config") if k in options}
            rest = {k: v for k, v in options.items() if k not in loading}
            try:
                rows = sr.verify(sr.load_model(path, **loading), data, perturbation, **rest).rows
                break
            except sr.InputError as error:
                if not (asked := [name for name in untold if f"`{name}=" in str(error)]):
                    self.refusal = str(error)
                    return "refused"
                options[asked[0]] = untold.pop(asked[0])
        if len(rows) != 1:
            raise FalseVerdictError(f"the data has one test sample, but {len(rows)} were verified")
        if rows[0].verdict == "verified" and self.is_refuted:
            raise FalseVerdictError("verified, but the deployed file fails at a point of the set")
        return rows[0].verdict
