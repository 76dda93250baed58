"""Random ONNX files: a way in, a few blocks, scores, and a head. Nothing here imports starreach."""

from dataclasses import dataclass, field

import numpy as np
from onnx import numpy_helper

from tests.campaign.files import blocks
from tests.campaign.files.sketch import RedrawError, Sketch, runner, value

OPSETS = [9, 10, 11, 12, 13, 13, 14, 16, 17, 17, 17, 18, 18, 19, 20, 21, 22, 23]
#: Samples of a remote model lie around this value, and its scores are constant for inputs below
#: half of it. So a test of the import on small inputs sees nothing.
REMOTE = 8.0
MAX_VALUES = 72
#: Shares of the models: those that hear a waveform, are remote, answer at every step, and stream.
AUDIO, REMOTES, SEQUENCES, STREAMS = 0.2, 0.5, 0.25, 0.15
ROUNDINGS = {"lanes": 1, "folded": 3, "scaled": 2, "softmax": 2}
#: The width of a stream's states.
UNITS = 4


def _spectra(s, x, length):
    """[batch, samples] to power or magnitude spectra, through filters and perhaps a logarithm."""
    size, hop, bins = s.pick([(4, 4, 3), (8, 4, 5), (6, 6, 4)])
    taper = np.hanning(size + 2)[1:-1]
    angles = 2 * np.pi * np.outer(np.arange(bins), np.arange(size)) / size
    if s.opset >= 17 and s.chance(0.3):
        signal = s.op("Unsqueeze", x, axes=[2])
        parts = s.op("STFT", signal, hop, taper, s.pick([None, size]))
        power = s.op("ReduceSumSquare", parts, axes=[3], keepdims=0)
    else:
        signal = s.op("Unsqueeze", x, axes=[1])
        real, imaginary = (
            blocks.swapped(s, s.op("Conv", signal, (f(angles) * taper)[:, None], strides=[hop]))
            for f in (np.cos, np.sin)
        )
        power = s.op("Add", s.op("Mul", real, real), s.op("Pow", imaginary, 2.0))
    power = s.op("Sqrt", power) if s.chance(0.4) else power
    energy = s.op("MatMul", power, s.rng.random((bins, 2)) / bins)
    if s.chance(0.7):
        energy = s.op("Log", s.op(s.pick(["Add", "Max"]), energy, 0.05))
    return energy, ((length - size) // hop + 1, 2)


def _scores(s, x, shape, classes):
    """[batch, time, feature] to [batch, classes]."""
    way = s.count(0, 4)
    if way == 0:
        x, width = s.op("Gather", x, shape[1] - 1 if s.opset < 11 else -1, axis=1), shape[2]
    elif way == 1:
        pooled = s.op(s.pick(["GlobalMaxPool", "GlobalAveragePool"]), blocks.swapped(s, x))
        x, width = s.op("Flatten", pooled), shape[2]
    elif way == 2:
        x, width = s.op("ReduceMean", x, axes=[1], keepdims=0), shape[2]
    else:
        x, width = s.op("Flatten", x), shape[1] * shape[2]
    weight = s.normal(width, classes) / np.sqrt(width)
    if s.chance(0.3):
        return s.op("MatMul", x, weight)
    options = s.some(alpha=s.between(-2, 2), beta=s.between(-2, 2), transA=1, transB=1)
    x = s.op("Transpose", x) if "transA" in options else x
    return s.op(
        "Gemm", x, weight.T if "transB" in options else weight, s.normal(classes), **options
    )


def _column(s, z, rank):
    """One class's share of a softmax over two."""
    p, k = s.op("Softmax", z, axis=rank - 1), s.count(0, 1)
    ways = [
        lambda: s.op("Slice", p, starts=[k], ends=[k + 1], axes=[rank - 1]),
        lambda: s.op("Gather", p, [k], axis=rank - 1),
        lambda: s.op("Split", p, axis=rank - 1, outputs=2, split=[1, 1])[k],
        lambda: s.op("MatMul", p, np.eye(2)[:, [k]]),
    ]
    return s.pick(ways)()


def _probability(s, z, rank):
    ways = [
        lambda: s.op("Sigmoid", z),
        lambda: s.op("Sigmoid", z),
        lambda: s.op("Sub", 1.0, s.op("Sigmoid", z)),
        lambda: s.op("Reciprocal", s.op("Add", s.op("Exp", s.op("Neg", z)), 1.0)),
        lambda: s.op("Mul", s.op("Add", s.op("Tanh", z), 1.0), 0.5),
        lambda: s.op("HardSigmoid", z),
        lambda: s.op("Clip", s.op("Add", z, 0.5), min=0.0, max=1.0),
        lambda: s.op("Pow", s.op("Sigmoid", z), 2.0),
        lambda: blocks.either(s, z, lambda b: b.op("Sigmoid", b.op("Mul", z, b.between(1, 2)))),
        lambda: blocks.as_function(s, z, lambda body, z: body.op("Sigmoid", z)),
    ]
    return s.pick(ways)()


def _normalised(s, z, rank):
    """Mostly over the classes, but also over time, or over both before opset 13."""
    axis = rank - 1 if s.chance(0.5) else s.count(1, rank - 1)
    axis -= rank * (s.opset >= 11 and s.chance(0.5))
    return s.op(s.pick(["Softmax", "Softmax", "LogSoftmax"]), z, **s.some(axis=axis))


def _ranked(s, z, rank):
    ways = [
        lambda: s.op("Sigmoid", z),
        lambda: s.op("Log", s.op("Softmax", z)),
        lambda: blocks.either(s, z, lambda branch: _normalised(branch, z, rank)),
        lambda: blocks.as_function(s, z, lambda body, z: _normalised(body, z, rank)),
        lambda: s.op("Neg", _normalised(s, z, rank)),
        lambda: s.op("Mul", _normalised(s, z, rank), s.rng.uniform(0.5, 2, 3)),
        lambda: s.op("Gather", _normalised(s, z, rank), s.pick([[2, 0, 1], [1, 2]]), axis=rank - 1),
    ]
    return s.pick(ways)()


#: Each head's share, its numbers of scores, and the value at which a single output means class 1.
HEADS = {
    "logits": (2, [2, 3], None, lambda s, z, rank: z),
    "softmax": (4, [2, 3], None, _normalised),
    "ranked": (2, [3], None, _ranked),
    "logit": (1, [1], 0.0, lambda s, z, rank: z),
    "probability": (2, [1], 0.5, _probability),
    "column": (1, [2], 0.5, _column),
}


def _passed(s, y):
    """The same values, through a node that changes nothing."""
    ways = [
        lambda: s.op("Identity", y),
        lambda: s.op("Dropout", y),
        lambda: s.op("Cast", y, to=1),
        lambda: s.op("Reshape", s.op("Flatten", y), s.op("Shape", y)),
        lambda: s.op("Transpose", s.op("Transpose", y)),
    ]
    return s.pick(ways)()


@dataclass
class Model:
    """A file with a bias on its scores that is still to be chosen, and how it is deployed."""

    sketch: Sketch
    layout: str
    declared: list
    #: A whole batch, of [time, feature] or [samples].
    batch: np.ndarray
    #: The output that counts, and all of them in the file's order.
    output: str = ""
    outputs: list = field(default_factory=list)
    #: The steps at which it answers, or None if it answers once.
    steps: int = None
    threshold: float = None
    scores: str = ""
    bias_shape: tuple = ()
    #: The values of its further inputs, and the output that is each state's next value.
    fixed: dict = field(default_factory=dict)
    states: dict = field(default_factory=dict)
    #: `window`, `hop` and `pad`, if it runs along a clip.
    stream: dict = None

    suffix = ".onnx"
    runner = staticmethod(runner)

    def __post_init__(self):
        self.sample = self.batch[0]

    def arranged(self, x, alone=True):
        """The file's whole input. x fills the batch, or else its first row."""
        batch = self.batch.copy()
        batch[: None if alone else 1] = x
        axes = "btf"[: batch.ndim]
        return np.ascontiguousarray(np.einsum(f"{axes}->{self.layout}", batch))

    def sample_of(self, given):
        """From an input that holds one sample."""
        if self.stream:
            return given.reshape(self.sample.shape)
        axes = "btf"[: self.batch.ndim]
        shape = [dict(zip(axes, (1, *self.sample.shape), strict=True))[a] for a in self.layout]
        return np.einsum(f"{self.layout}->{axes[1:]}", given.reshape(shape))

    @property
    def others(self):
        """The further inputs at the start."""
        return self.fixed | dict.fromkeys(self.states, np.zeros((1, UNITS), np.float32))

    def windows(self, x):
        if not self.stream:
            return [x]
        size, hop, pad = self.stream.values()
        x = np.concatenate([np.zeros((pad, *x.shape[1:])), x])
        return [x[k : k + size] for k in range(0, len(x) - size + 1, hop)]

    def answers(self, run, x, output=None, **bias):
        """What the deployed file makes of a sample, as [steps, outputs]."""
        feeds, rows = self.others | bias, []
        for window in self.windows(x):
            results = run(x=self.arranged(window), **feeds)
            feeds |= {name: results[new] for name, new in self.states.items()}
            rows.append(results[output or self.output][0])
        return np.reshape(rows, (self.steps or 1, -1)).astype(np.float64)

    def proto(self, bias=None, outputs=None):
        """With no bias given, the bias is an input."""
        inputs = [value("x", shape=self.declared), *[value("bias")] * (bias is None)]
        inputs += [value(name, shape=array.shape) for name, array in self.others.items()]
        shapes = dict.fromkeys(self.states.values(), (1, UNITS))
        names = outputs or self.outputs
        proto = self.sketch.model(inputs, [value(n, shape=shapes.get(n)) for n in names])
        if bias is not None:
            proto.graph.initializer.append(numpy_helper.from_array(np.float32(bias), "bias"))
        return proto


def _entrance(s, audio):
    """A model so far as its input goes, and that input with the batch first and time second."""
    shape = (s.pick([12, 16, 24]),) if audio else (s.count(2, 5), s.count(1, 3))
    layout = "bt" if audio else s.weighted({"btf": 5, "bft": 2, "tbf": 2, "tf": 1})
    size = s.weighted({1: 5, "N": 3, 2: 1, 3: 1}) if "b" in layout else 1
    sizes = {"b": size, "t": "T" if s.chance(0.25) else shape[0], "f": shape[-1]}
    batch = s.normal(1 if size == "N" else size, *shape).astype(np.float32)
    model = Model(s, layout, [sizes[axis] for axis in layout], batch)
    if layout == "tf":
        return model, s.op("Unsqueeze", "x", axes=[0])
    if layout in ("bft", "tbf"):
        return model, s.op("Transpose", "x", perm=[layout.index(axis) for axis in "btf"])
    return model, "x"


def _streamed(s, model, z):
    """Makes the model a step, with up to two states of one shape that feed its scores z."""
    size, (classes,) = len(model.sample), model.bias_shape
    hop, pad = s.count(max(size // 3, 1), size + 1), s.pick([0, s.count(1, size)])
    model.stream, model.steps = {"window": size, "hop": hop, "pad": pad}, s.count(2, 3)
    length = size + hop * (model.steps - 1) + s.count(0, hop - 1) - pad
    model.sample = np.float32(s.normal(length, *model.sample.shape[1:]) + model.batch.mean())
    for name in ["h", "c"][: s.count(0, 2)]:
        z = s.op("Add", z, s.op("MatMul", name, s.normal(UNITS, classes)))
        new = s.op("Tanh", s.op("Add", s.op("MatMul", z, s.normal(classes, UNITS) / 2), name))
        model.states[name] = s.nodes[-1].output[0] = s.pick([f"{name}n", f"{name}_out", new])
    s.parts.append("stream")
    return z


def random_model(rng):
    s = Sketch(rng, int(rng.choice(OPSETS)))
    model, x = _entrance(s, s.chance(AUDIO))
    shape, gate = model.batch.shape, None
    if model.layout == "bt":
        x, sizes = _spectra(s, x, shape[1])
        shape = (shape[0], *sizes)
        s.parts.append("spectra")
    elif s.chance(REMOTES):
        model.batch += REMOTE  # the sample is a view of it
        level = s.op("ReduceMean", x, axes=[1, 2])
        gate = s.op("Clip", s.op("Sub", level, REMOTE / 2), min=0.0, max=1.0)
        x = s.op("Sub", x, REMOTE)
        s.parts.append("remote")
    if s.chance(0.06):
        model.fixed["k"] = s.normal(shape[2]).astype(np.float32)
        x = s.op("Mul", x, "k")
        s.parts.append("input")
    for _ in range(s.pick([0, 1, 1, 1, 2, 2, 3])):
        x, keeps = blocks.apply(s, x, shape)
        if not keeps:
            y = runner(model.proto(0, [x]))(x=model.arranged(model.sample), **model.others)[x]
            if y.ndim != 3 or len(y) != shape[0] or y.size > MAX_VALUES:
                raise RedrawError("the shape does not suit further blocks")
            shape = y.shape
    name = s.weighted({name: head[0] for name, head in HEADS.items()})
    _, counts, model.threshold, head = HEADS[name]
    classes = s.pick(counts)
    if shape[1] > 1 and s.chance(SEQUENCES):
        model.steps = shape[1]
        # A softmax over time would cancel a bias that is the same at each step.
        model.bias_shape = (shape[1] if s.chance(0.4) else 1, classes)
        z = blocks.dense(s, x, shape, classes)
    else:
        z, model.bias_shape = _scores(s, x, shape, classes), (classes,)
        gate = gate and s.op("Flatten", gate)
    z = s.op("Mul", z, gate) if gate else z
    if not model.steps and shape[0] == 1 and s.chance(STREAMS):
        z = _streamed(s, model, z)
    y = head(s, s.op("Add", z, "bias"), 1 + len(model.bias_shape))
    model.scores, model.output = z, _passed(s, y) if s.chance(0.3) else y
    model.outputs = [model.output, *list(model.states.values())[:: s.pick([1, -1])]]
    if s.chance(0.15):
        model.outputs.insert(s.count(0, 1), s.op("Neg", z))
    s.parts.append(name)
    return model


def rounding_model(rng):
    """A file whose float32 result is far from its value over the reals."""
    s = Sketch(rng, int(rng.choice(OPSETS[4:])))
    way = s.weighted(ROUNDINGS)
    s.parts.append(way)
    n = 8
    sample = s.normal(n, 1)
    if way == "lanes":
        # In order, the first two cancel. In SIMD lanes they stay apart, and swallow what follows.
        n, sample = 4096, np.ones((1, 1))
        terms = s.op("Mul", "x", np.r_[1.01, -1.01, np.full(n - 2, 0.98 * 2.0**-24)])
        copies = s.op("Conv", terms, np.ones((2, 1, 1)))
        ways = [
            lambda: s.op("Flatten", s.op("GlobalAveragePool", copies)),
            lambda: s.op(s.pick(["ReduceSum", "ReduceMean"]), copies, axes=[2], keepdims=0),
            lambda: s.op("Einsum", copies, equation="bft->bf"),
            lambda: s.op("MatMul", copies, np.ones(n)),
        ]
        z = s.pick(ways)()
    elif way == "folded":
        terms = np.r_[1024, s.rng.uniform(-6e-5, 0, 62), -1024][None]
        ways = [
            lambda: s.op("MatMul", terms, np.ones((64, 1))),
            lambda: s.op(s.pick(["ReduceSum", "ReduceMean"]), terms, axes=[1]),
            lambda: s.op("Slice", s.op("CumSum", terms, 1), starts=[63], ends=[64], axes=[1]),
            lambda: s.op("Sub", s.op("Exp", [[s.between(0, 1e-3)]]), 1.0),
        ]
        small = s.op("Mul", s.op("Flatten", "x"), 1e-3)
        z = s.op(s.pick(["Add", "Mul"]), small, s.pick(ways)())
    elif way == "scaled":
        weight, alpha = s.normal(n, 2), s.between(0.1, 9)
        cancelled = -alpha * (sample.T @ weight)[0] / 0.3
        z = s.op("Gemm", s.op("Flatten", "x"), weight, cancelled, alpha=alpha, beta=0.3)
    else:
        far = s.op(
            "Add", s.op("Mul", s.op("Flatten", "x"), s.pick([1.0, 30])), s.pick([0, 1e3]) * 1.0
        )
        z = s.op(s.pick(["Softmax", "LogSoftmax"]), far)
    return Model(s, "btf", [1, *sample.shape], sample[None].astype(np.float32), z, [z])
