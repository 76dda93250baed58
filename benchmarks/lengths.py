"""What length costs: a whole call at ten times the steps, and the set-up for a new length."""

import time
import warnings
from statistics import median

import common
import numpy as np

import starreach as sr
from starreach.ir.lowering import lower
from starreach.ir.packing import pack

#: Networks with a free time axis, and the shape of the shorter sample.
SEQUENCES = {
    "reference/vowels_lstm.onnx": (80, 12),
    "zoo/har_lstm_stacked_zeros.onnx": (80, None),
    "zoo/har_bigru_mean_ln.onnx": (80, None),
    "zoo/keras_har_lstm_loop.onnx": (80, None),
    "zoo/keras_har_cnn.onnx": (80, None),
    "public/prover/fsdd_waveform.onnx": (8000,),
}


def _whole_call(name, times):
    def run(steps):
        model = sr.load_model(common.located(name))
        features = [size or model.input_shape[-1] for size in SEQUENCES[name][1:]]
        data = sr.Dataset([np.random.default_rng(0).normal(0, 0.1, (steps, *features))])
        (row,) = sr.verify(model, data, sr.Linf(1e-6), method="star", timeout=600).rows
        assert row.verdict != "error", row.note

    warnings.simplefilter("ignore")
    steps = SEQUENCES[name][0]
    run(steps // 2)  # loads the kernels
    start = time.process_time()
    run(times * steps)
    return time.process_time() - start, common.peak_megabytes()


def steps(limit):
    """The CPU time of `load_model` and `verify` with the star on one sample, in a new process."""
    common.print_header("Network", "Steps", "CPU", "Ten times the steps", "Ratio", "Peak MB")
    for name in list(SEQUENCES)[:limit]:
        (one, _), compiled = common.in_new_process(common.compiling, _whole_call, name, 1)
        if compiled:
            one, _ = common.in_new_process(_whole_call, name, 1)
        ten, megabytes = common.in_new_process(_whole_call, name, 10)
        times = f"{one:.2f} s", f"{ten:.2f} s", f"{ten / one:.1f}"
        common.print_row(name.split("/")[-1][:-5], SEQUENCES[name][0], *times, round(megabytes))
        common.check(ten <= 15 * one, f"{name}: ten times the steps cost {ten / one:.1f} times")
        common.check(megabytes < 1024, f"{name}: {megabytes:.0f} MB")


def _from_audio(name, frame_step):
    frames = {"frame_length": 640, "frame_step": frame_step, "coefficients": 10}
    front_end = sr.MFCC(preset="tensorflow", sample_rate=16000, **frames)
    return front_end.before(sr.load_model(common.public(f"kws/{name}.onnx")))


def set_up(limit):
    """The median CPU milliseconds for each new length of a clip."""
    path, data = common.Task("fsdd_waveform", "db", 0).load(limit)
    second = range(16000, 16006)
    models = {
        "fsdd_waveform": (sr.load_model(path), dict.fromkeys(map(len, data.sequences))),
        "arm_gru": (_from_audio("arm_gru", 640), second),
        "arm_crnn": (_from_audio("arm_crnn", 320), second),
        "arm_ds_cnn": (_from_audio("arm_ds_cnn", 320), second),
    }
    common.print_header("Network", "Operations", "Trace and check", "Lower", "Pack")
    for name, (model, lengths) in models.items():
        times, sizes = [], []
        for length in lengths:
            marks, value = [time.process_time()], (1, length)
            for stage in (model.graph, lower, pack):
                value = stage(value)
                marks.append(time.process_time())
            times.append(1000 * np.diff(marks))
            sizes.append(len(value.ops))
        common.print_row(name, round(median(sizes)), *(f"{t:.0f}" for t in np.median(times, 0)))


if __name__ == "__main__":
    common.run_sections(__doc__, steps, set_up)
