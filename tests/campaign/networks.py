"""Random small networks over every primitive, and over every pattern that lowering fuses."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from starreach.ir.nodes import Graph
from starreach.ir.tensor import Builder, Tensor
from starreach.layers import cells, windows
from starreach.layers.mfcc import MFCC
from starreach.layers.norms import BatchNorm, LayerNorm, unit_power
from starreach.relaxations.functions import Fn
from tests.campaign.dice import Dice
from tests.campaign.disturbances import RATE

#: Each regime's share of the networks, and the powers of ten that it spans in float64 and float32.
REGIMES = {"plain": (0.6, 0.5, 0.5), "wide": (0.22, 5, 3), "extreme": (0.18, 320, 42)}
MAX_OUTPUTS = 8


class Draw(Dice):
    """Random numbers in one regime. With `single`, float32 holds each of them."""

    def __init__(self, rng, regime, single):
        self.rng, self.regime, self.single = rng, regime, single

    def stored(self, values):
        kind, top = (np.float32, 1e38) if self.single else (np.float64, 1e307)
        return np.clip(values, -top, top).astype(kind).astype(np.float64)

    def scale(self):
        powers = REGIMES[self.regime][1 + self.single]
        if self.regime == "extreme":
            powers *= self.pick([0, 0, 0.05, 0.5, 1])
        return 10.0 ** min(self.rng.uniform(-powers, powers), 306)

    def numbers(self, *shape):
        """Sometimes small integers, which cancel exactly; sometimes with zeros, or of one sign."""
        if self.chance(0.1):
            return self.rng.integers(-2, 3, shape).astype(float)
        values = self.rng.normal(size=shape) * self.scale()
        if self.chance(0.1):
            values = values * (self.rng.random(shape) < 0.6)
        return self.stored(np.abs(values) if self.chance(0.1) else values)

    def positive(self):
        return float(self.stored(self.scale()))


def dense(draw, x, width=None):
    width = width or draw.pick([1, 2, 2, 3, 3, 4, 9])
    bias = draw.numbers(width) if draw.chance(0.7) else None
    return x.linear(draw.numbers(width, x.shape[-1]), bias)


def relu_layers(draw, x):
    """Enough neurons for a search to have to cut some."""
    return dense(draw, dense(draw, x.reshape(1, -1), 6).relu(), 5).relu()


def seesaw(draw, x):
    """Scaled far one way and back again, which may underflow or overflow in between."""
    powers = REGIMES[draw.regime][1 + draw.single] * draw.rng.uniform(0.3, 0.85)
    for power in draw.rng.permutation([powers, powers, -powers, -powers]):
        x = x * draw.stored(10.0**power)
    return x


def _positive(draw, x):
    """Mostly inside the domain of a log, root or reciprocal."""
    floor = draw.positive() if draw.chance(0.85) else 0.0
    ways = [
        lambda: x * x + floor,
        lambda: x.maximum(floor),
        lambda: x.apply(Fn.LEAKY_RELU, -1) + floor,
        lambda: x.apply(draw.pick([Fn.EXP, Fn.SOFTPLUS, Fn.SIGMOID])),
        lambda: x + 4.0,
        lambda: x,
    ]
    return draw.pick(ways)()


def unary(function, draw, x):
    p = q = 0.0
    if function is Fn.LEAKY_RELU:
        p = draw.pick([0.0, 0.0, -1.0, 0.125, float(draw.numbers())])
    elif function is Fn.ELU:
        p = draw.pick([1.0, 0.0, draw.positive()])
    elif function is Fn.STEP:
        p = draw.pick([0.0, 0.0, draw.positive() / 100])
    elif function is Fn.GELU:
        p = draw.pick([0.5**0.5, 0.5, 1.0])
    elif function is Fn.CLIP:
        low, high = np.sort(draw.numbers(2))
        p, q = draw.pick([(low, high), (low, high), (-np.inf, high), (low, np.inf), (low, low)])
    elif function in (Fn.LOG, Fn.SQRT, Fn.RECIPROCAL):
        x = _positive(draw, x)
        x = -x if function is Fn.RECIPROCAL and draw.chance(0.3) else x
    elif function is Fn.ACOSH:
        x = _positive(draw, x) + 1
    elif function in (Fn.ASIN, Fn.ACOS, Fn.ATANH, Fn.TAN) and draw.chance(0.9):
        # Behind tanh, the slack of that relaxation would hide a fault in atanh's.
        x = x.apply(Fn.CLIP, -1, 1) if function is Fn.ATANH else x.tanh()
        x = x * draw.pick([0.5, 0.999]) + (function is Fn.TAN) * draw.pick([0, 0.5, -3])
    return x.apply(function, p, q)


def _partner(draw, x):
    """A second operand: correlated, the same, shuffled, opposite, constant, or from earlier on."""
    ways = [
        lambda: dense(draw, x, x.shape[-1]),
        lambda: dense(draw, x, x.shape[-1]),
        lambda: x,
        lambda: x.move(lambda slots: np.roll(slots, 1)),
        lambda: x * draw.numbers() + draw.numbers(),
        lambda: x.builder.tensor(draw.numbers(*x.shape)),
        lambda: Tensor(x.builder, draw.rng.integers(0, x.slots.max() + 1, x.shape)),
    ]
    return draw.pick(ways)()


def _interpolation(draw, x, y):
    """A GRU's update as PyTorch unrolls it."""
    n = y.tanh() if draw.chance(0.7) else y
    return n + _partner(draw, x).sigmoid() * (x - n)


def _hypot(draw, x, y):
    """Sometimes with a floor under the root, and sometimes squared again."""
    power = x * x + y.apply(Fn.SQUARE)
    root = (power + draw.positive() if draw.chance(0.2) else power).apply(Fn.SQRT)
    return root * root if draw.chance(0.1) else root


def written_gelu(draw, x):
    """As exporters spell it, with the half in any of its places."""
    root = float(np.float32(0.5**0.5))
    bell = (x * root).apply(Fn.ERF) + 1 if draw.chance(0.7) else 1 - (x * -root).apply(Fn.ERF)
    return draw.pick([lambda: x * bell * 0.5, lambda: (x * 0.5) * bell, lambda: x * (bell * 0.5)])()


PAIRS = {
    "product": lambda draw, x, y: x * y,
    "gate": lambda draw, x, y: x.sigmoid() * y if draw.chance(0.5) else y * x.sigmoid(),
    "gate tanh": lambda draw, x, y: x.sigmoid() * y.tanh(),
    "maximum": lambda draw, x, y: x.maximum(y),
    "complement": lambda draw, x, y: (1 - x.sigmoid()) * draw.pick([y, y.tanh(), 2.0]),
    "interpolation": _interpolation,
    "quotient": lambda draw, x, y: x / _positive(draw, y),
    "difference": lambda draw, x, y: x - y + draw.numbers(),
    "magnitude": lambda draw, x, y: (x * x + y * y).apply(Fn.SQRT).apply(Fn.SQUARE),
    "hypot": _hypot,
}


def pair(combine, draw, x):
    return combine(draw, x, _partner(draw, x))


def recurrent(step, gates, states, draw, x):
    units = draw.count(1, 3)
    rows = gates * units
    activations = [Tensor.sigmoid, Tensor.tanh, Tensor.tanh][: 1 + states]
    if gates == 1 or draw.chance(0.1):
        activations[0] = draw.pick([Tensor.tanh, Tensor.relu])
    cell = cells.RecurrentCell(
        draw.numbers(rows, x.shape[-1]),
        draw.numbers(rows, units),
        draw.numbers(rows),
        draw.numbers(rows) if draw.chance(0.5) else None,
        activations,
        peepholes=draw.numbers(3, units) if draw.chance(0.15) else None,
        coupled=draw.chance(0.15),
        reset_after=draw.chance(0.5),
    )
    every, _ = cells.unroll(step, cell, x, (None,) * states, reverse=draw.chance(0.2))
    return every if draw.chance(0.5) else every[-1:]


def _unrolled_gru_step(cell, x, state):
    gate, candidate = cell.activations
    h = state[0] or x.builder.tensor(np.zeros(cell.recurrence.shape[1]))
    xr, xz, xn = cell.split(x.linear(cell.weight, cell.bias))
    hr, hz, hn = cell.split(h.linear(cell.recurrence, cell.recurrent_bias))
    n = candidate(xn + gate(xr + hr) * hn)
    return (n + gate(xz + hz) * (h - n),)


def _window(draw):
    size, dilation = draw.count(1, 3), draw.count(1, 2)
    return windows.Window(size, draw.count(1, 2), dilation, before=(size - 1) * dilation)


def convolution(draw, x):
    window, groups = _window(draw), draw.pick([1, x.shape[-1]])
    filters = groups if groups > 1 else draw.count(1, 3)
    matrix = draw.numbers(filters, window.size * x.shape[-1] // groups)
    return windows.convolve(x, matrix, [window], groups) + draw.numbers(filters)


def pooling(draw, x):
    return draw.pick([windows.max_pool, windows.average_pool])(x, [_window(draw)])


def reduction(draw, x):
    return draw.pick([Tensor.sum, Tensor.mean, Tensor.max])(x, draw.pick([0, 1, None]), True)


def softmax(draw, x):
    return x[:2, :3].softmax(log=draw.chance(0.4))


def layer_norm(draw, x):
    """As one layer, or in one of Keras's spellings."""
    n = x.shape[-1]
    scale, bias, epsilon = draw.numbers(n), draw.numbers(n), draw.positive()
    if draw.chance(0.5):
        return LayerNorm(scale, bias, epsilon=epsilon).build(x)
    mean = x.mean(-1, True)
    centred = x - mean
    variance = centred.apply(Fn.SQUARE).mean(-1, True)
    if draw.chance(0.7):
        variance = (variance - centred.mean(-1, True).apply(Fn.SQUARE)).maximum(0.0)
    gain = (variance + epsilon).apply(Fn.SQRT).apply(Fn.RECIPROCAL) * scale
    return centred * gain + bias if draw.chance(0.5) else x * gain + (-mean * gain + bias)


def rms_norm(draw, x):
    """Along either axis or both, and sometimes after attention, whose rows go together."""
    x = matrix_product(draw, x) if draw.chance(0.2) else x
    return unit_power(x, draw.pick([[0], [1], [1], [0, 1]]), draw.positive())


def matrix_product(draw, x):
    x = x[:3, :4]
    return x @ _partner(draw, x).transpose(1, 0)


def attention(draw, x):
    """Perhaps masked, and perhaps with the weights left as they are, or scaled before their use."""
    x = x[:3, :4] if len(x.slots) > 1 else x.builder.concatenate([x, _partner(draw, x)])[:, :4]
    scores = matrix_product(draw, x) * draw.numbers()
    if draw.chance(0.4):
        hidden = np.triu(np.ones(scores.shape, bool), 1) & (draw.rng.random(scores.shape) < 0.8)
        scores = scores.masked(np.where(hidden, draw.pick([-np.inf, -1e4]), draw.numbers()))
    weights = scores.softmax()
    if draw.chance(0.2):
        return weights
    return (weights * 0.5 if draw.chance(0.15) else weights) @ dense(draw, x, draw.count(1, 3))


def batch_norm(draw, x):
    mean, scale, bias = (draw.numbers(x.shape[-1]) for _ in range(3))
    return BatchNorm(mean, draw.rng.uniform(0.5, 2, len(mean)), scale / 2, bias).build(x)


def bands(draw, x):
    """Pre-emphasis, overlapping frames, a window, a spectrum, its power, filters, and a log."""
    signal = x.reshape(-1)
    if draw.chance(0.5) and len(signal.slots) > 1:
        rest = x.builder.combine([(1.0, signal[1:]), (-0.96875, signal[:-1])])
        signal = x.builder.concatenate([signal[:1], rest])
    length, bins = draw.count(1, min(len(signal.slots), 6)), draw.count(1, 3)
    window = windows.Window(length, draw.count(1, length), after=draw.count(0, 1))
    frames = windows.patches(signal.slots[:, None], [window])[:3, :, 0]
    z = windows.zero_filled(x, frames)
    z = z * draw.numbers(length) if draw.chance(0.6) else z
    z = seesaw(draw, z) if draw.chance(0.15) else z
    z = z.linear(draw.numbers(2 * bins, length), draw.numbers(2 * bins) * draw.chance(0.2))
    power = z * z if draw.chance(0.5) else z.apply(Fn.SQUARE)
    if draw.chance(0.5):
        power = power[:, :bins] + power[:, bins:]
    if draw.chance(0.2):
        power = power.apply(Fn.SQRT).apply(Fn.SQUARE)
    power = seesaw(draw, power) if draw.chance(0.15) else power
    energy = power.linear(np.abs(draw.numbers(draw.count(1, 3), power.shape[-1])))
    if draw.chance(0.5):
        return energy
    floor = draw.positive()
    return (energy + floor if draw.chance(0.5) else energy.maximum(floor)).apply(Fn.LOG)


def magnitudes(draw, x):
    """Frames, the magnitudes of their spectra, filters, and perhaps a log."""
    signal = x.reshape(-1)
    length, bins = draw.count(1, min(len(signal.slots), 6)), draw.count(1, 3)
    window = windows.Window(length, draw.count(1, length))
    z = windows.zero_filled(x, windows.patches(signal.slots[:, None], [window])[:3, :, 0])
    power = z.linear(draw.numbers(2 * bins, length)).apply(Fn.SQUARE)
    sizes = (power[:, :bins] + power[:, bins:]).apply(Fn.SQRT)
    filtered = sizes.linear(np.abs(draw.numbers(draw.count(1, 3), bins)))
    return filtered if draw.chance(0.5) else filtered.maximum(draw.positive()).apply(Fn.LOG)


def mfcc(draw, x):
    """The product's own front ends, at a tiny size."""
    front = MFCC(
        preset=draw.pick(["dac", "tensorflow", "tf.signal", "torchaudio"]),
        **{"sample_rate": RATE, "low_hz": 20, "high_hz": RATE / 2, "filters": 2, "coefficients": 2},
        **{"frame_length": 8, "frame_step": 4, "fft_size": 8},
    )
    return front.build(x)


#: These come first, in a network for audio.
FRONT_ENDS = {f.__name__: f for f in (bands, magnitudes, mfcc)}
BLOCKS = {
    **{function.name.lower(): partial(unary, function) for function in Fn},
    **{name: partial(pair, combine) for name, combine in PAIRS.items()},
    "lstm": partial(recurrent, cells.lstm_step, 4, 2),
    "gru": partial(recurrent, cells.gru_step, 3, 1),
    "unrolled gru": partial(recurrent, _unrolled_gru_step, 3, 1),
    "rnn": partial(recurrent, cells.rnn_step, 1, 1),
    **{f.__name__: f for f in (dense, convolution, pooling, reduction, softmax, bands)},
    **{f.__name__: f for f in (layer_norm, batch_norm, seesaw, written_gelu, relu_layers)},
    **{f.__name__: f for f in (rms_norm, matrix_product, attention)},
}
#: The exact methods have their own code for networks made only of these.
PIECEWISE = ["leaky_relu", "leaky_relu", "clip", "maximum", "pooling", "convolution", "difference"]
PIECEWISE += ["relu_layers"] * 2


@dataclass(frozen=True)
class Network:
    graph: Graph
    blocks: tuple[str, ...]
    regime: str
    single: bool


def network(rng, disturbed=False):
    """A network for disturbances is not extreme, and half of those take a waveform."""
    regime = str(rng.choice(list(REGIMES), p=[share for share, _, _ in REGIMES.values()]))
    regime = "plain" if disturbed and regime == "extreme" else regime
    draw = Draw(rng, regime, rng.random() < 0.3)
    names = PIECEWISE if draw.chance(0.15) else list(BLOCKS)
    blocks = [draw.pick(names) for _ in range(draw.pick([1, 1, 2, 2, 3, 4]))]
    if draw.chance(0.08):
        blocks[0] = "bands"  # they fuse only straight after the input
    shape = draw.count(1, 4), draw.count(1, 3)
    if disturbed and draw.chance(0.5):
        shape, blocks = (draw.pick([8, 12]),), [draw.pick(list(FRONT_ENDS)), *blocks[1:3]]
    builder = Builder(shape)
    x = builder.input
    for k, builder.source in enumerate(blocks):
        mixed = draw.chance(0.7 if k else 0.4) and builder.source not in FRONT_ENDS
        x = (BLOCKS | FRONT_ENDS)[builder.source](draw, dense(draw, x) if mixed else x)
    x = dense(draw, x.reshape(1, -1), draw.count(1, 3)) if draw.chance(0.4) else x
    graph = builder.finish(x if x.slots.size <= MAX_OUTPUTS else x.reshape(-1)[-MAX_OUTPUTS:])
    if draw.chance(0.3):
        # Inner values become outputs too, so that they meet the unfused graph's.
        inner = rng.integers(0, graph.output.max() + 1, MAX_OUTPUTS // 2)
        shown = np.concatenate([graph.output.ravel()[-MAX_OUTPUTS // 2 :], inner])
        graph = replace(graph, output=shown, logits=shown, head=None)
    return Network(graph, tuple(blocks), regime, draw.single)
