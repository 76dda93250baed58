"""How narrow `probability`'s bracket is in 20 s, with two parameters, behind a front end.

Each set is tried on the first clips that a coarse grid shows to fail on part of it. A dense grid,
made from the set's definition and run by the deployed model, gives the share to compare with. The
script exits with 1 if a bracket misses that share by more than the grid's own error.
"""

import time
import warnings

import common
import numpy as np
import streams

import starreach as sr

TIMEOUT, SIDE, CLIPS = 20, 80, 2
#: The midpoint rule's error, for a boundary that crosses the square a few times.
GRID_ERROR = SIDE**-1.5


def equalised(x, rate, u, v):
    decibels = 12 * (2 * np.where(np.fft.rfftfreq(len(x), 1 / rate) < 1000, u, v) - 1)
    return np.fft.irfft(np.fft.rfft(x) * 10 ** (decibels / 20), len(x))


def hummed(x, rate, u, v):
    wave = np.sin(2 * np.pi * (300 * np.arange(len(x)) / rate + v))
    return x + u * 10 ** (-6 / 20) * np.sqrt(2 * np.mean(x**2)) * wave


SETS = {sr.Equaliser(12, [1000]): equalised, sr.Hum(-6, hz=300): hummed}


def grid_share(model, x, rate, move, side):
    def classes(points):
        outputs = model.run_batch(np.array(points, np.float32).reshape(-1, *shape)).output
        return outputs.reshape(len(points), -1).argmax(axis=1)

    shape, middles = (1, len(x)), (np.arange(side) + 0.5) / side
    rows = ([move(x, rate, u, v).clip(-1, 1) for v in middles] for u in middles)
    return float(np.mean([classes(row) != classes([x]) for row in rows]))


def brackets(name, model, clips, rate, most):
    common.print_header("Model", "Set", "Clip", "Low", "High", "Width", "Grid", "Estimate", "CPU s")
    for kind, move in SETS.items():
        mixed = (i for i, x in enumerate(clips) if 0.05 < grid_share(model, x, rate, move, 6) < 0.9)
        for _, i in zip(range(most or CLIPS), mixed, strict=False):
            ask = model, sr.Dataset([clips[i]], sample_rate=rate), kind
            sr.probability(*ask, sample_rate=rate, timeout=0.2)  # This compiles and traces.
            began = time.process_time()
            (row,) = sr.probability(*ask, sample_rate=rate, timeout=TIMEOUT).rows
            seconds, share = (
                time.process_time() - began,
                grid_share(model, clips[i], rate, move, SIDE),
            )
            holds = row.low - GRID_ERROR <= share <= row.high + GRID_ERROR
            common.check(holds and not row.note, f"{name}, {kind.name}, clip {i}: {row}")
            numbers = row.low, row.high, row.high - row.low, share, row.estimate
            size = f"{kind.name} {kind.description.text(kind.eps)}"
            common.print_row(name, size, i, *(f"{each:.4f}" for each in numbers), f"{seconds:.1f}")


def digits(samples):
    """The LSTM for spoken digits, whose file holds its front end."""
    path, data = common.Task("fsdd_waveform", "db", 0).load()
    brackets("fsdd_waveform", sr.load_model(path), data.sequences, data.sample_rate, samples)


def spotter(samples):
    """ARM's GRU, behind TensorFlow's MFCC."""
    model = streams.front_end(streams.ARM["arm_gru"])
    model = model.before(sr.load_model(common.public("kws/arm_gru.onnx")))
    brackets("arm_gru", model, streams.clips().sequences, streams.RATE, samples)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "the data has no labels")
    common.run_sections(__doc__, digits, spotter)
