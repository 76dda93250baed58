"""How many queries about gain, background, hum, EQ and sensor faults are decided, and how fast."""

import time
from statistics import median

import common
import numpy as np

import starreach as sr


def background():
    """Babble: six FSDD training clips at once, one for each speaker. None is a test clip."""
    folder = common.public("fsdd/recordings")
    speakers = sorted({path.name.split("_")[1] for path in folder.glob("0_*_5.wav")})
    names = [f"{digit}_{speaker}_5.wav" for digit, speaker in enumerate(speakers)]
    clips = [sr.load_dataset(folder / name).sequences[0] for name in names]
    return sum(np.resize(clip / clip.std(), 80000) for clip in clips)


def table():
    """By name: the network, the set, and the least share that must be decided, in percent."""
    gain, hum, noise = sr.Gain(6), sr.Hum(-20), background()
    mix, chain = sr.Mix(-20, noise), gain.then(sr.Mix(-20, noise, offsets=[0])).then(hum)
    return {
        "gain": ("fsdd_waveform", gain, 98),
        "loud": ("fsdd_waveform", sr.Gain(12), 95),
        "mix": ("fsdd_waveform", mix, 98),
        "hum": ("fsdd_waveform", hum, 98),
        "eq": ("fsdd_waveform", sr.Equaliser(3, [500, 1500]), 95),
        "gain+mix+hum": ("fsdd_waveform", chain, 88),
        "bias": ("vowels_lstm", sr.Bias(0.05), 60),
        "scale": ("vowels_lstm", sr.Scale(0.1), 85),
        "drift": ("vowels_lstm", sr.Drift(0.05), 85),
        "shift": ("vowels_lstm", sr.Shift(2), 100),
        "drop": ("vowels_lstm", sr.Drop(2), 100),
    }


def timed_rows(network, perturbation, samples, timeout):
    """Each correct sample's row, and its seconds with all set-up but compilation."""
    path, data = common.Task(network, perturbation.name, perturbation.eps).load()
    sr.verify(path, data, perturbation, samples=[0], timeout=min(timeout, 1))  # compiles
    model = sr.load_model(path)  # which has unrolled no length yet
    for i in range(len(data))[:samples]:
        start = time.perf_counter()
        (row,) = sr.verify(model, data, perturbation, samples=[i], timeout=timeout).rows
        common.check(row.verdict != "error", f"{perturbation.name}, sample {i}: {row.note}")
        if row.verdict != "misclassified":
            yield row, time.perf_counter() - start


def main():
    sets, options = table(), common.parser(__doc__)
    options.add_argument("--only", nargs="+", choices=sets, default=sets, help="these sets")
    options.add_argument("--timeout", type=float, default=10, help="seconds for each query")
    options.add_argument("--verbose", action="store_true", help="print each query too")
    arguments = options.parse_args()
    print(f"mix: {background.__doc__}")
    common.print_header(
        "Network", "Set", "Verified", "Falsified", "Unknown", "Decided", "Median s", "Mean s"
    )
    for name in arguments.only:
        network, perturbation, target = sets[name]
        verdicts, seconds = [], []
        for row, took in timed_rows(network, perturbation, arguments.samples, arguments.timeout):
            verdicts.append(row.verdict)
            seconds.append(took)
            if arguments.verbose:
                print(f"  {row.sample}: {row.verdict} by {row.stage} in {took:.2f} s", flush=True)
        counts = [verdicts.count(verdict) for verdict in ("verified", "falsified", "unknown")]
        decided = 100 * sum(counts[:2]) / len(verdicts)
        times = f"{median(seconds):.2f}", f"{np.mean(seconds):.2f}"
        size = perturbation.description.text(perturbation.eps)
        common.print_row(network, f"{name} {size}", *counts, f"{decided:.0f}%", *times)
        if arguments.samples is None:
            common.check(decided >= target, f"{name}: {decided:.0f}% decided, under {target}%")
    common.finish()


if __name__ == "__main__":
    main()
