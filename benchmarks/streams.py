"""Published models as they are deployed: Silero VAD as a stream, and ARM's keyword spotters."""

from statistics import median

import common
import numpy as np
from common import public

import starreach as sr

RATE, WINDOW, HOP, PAD = 16000, 576, 512, 64
#: Each ARM model, and the samples from one of its frames to the next.
ARM = {"arm_gru": 640, "arm_lstm": 640, "arm_basic_lstm": 320, "arm_crnn": 320, "arm_ds_cnn": 320}
#: The peak of the uniform noise in the checks of one pass.
RADIUS = 1e-7
#: The bounds are over the reals, and onnxruntime's float32 may be this far from those.
ROUNDING = 1e-5


def clips(samples=None):
    return sr.load_dataset(public("kws/waveforms.npz")).subset(slice(samples))


def background():
    """Babble: one Speech Commands clip for each of the words zero to five, all at once."""
    words = ("zero", "one", "two", "three", "four", "five")
    paths = [min(public(f"speech_commands/{word}").glob("*.wav")) for word in words]
    return sum((x := sr.load_dataset(path).sequences[0]) / x.std() for path in paths)


def silero():
    step = sr.load_model(public("silero/silero_vad.onnx"), inputs={"sr": RATE})
    return sr.Stream(step, window=WINDOW, hop=HOP, pad=PAD)


def silero_loop(clip):
    """Each window's probability of speech, with no part of starreach in between."""
    import onnxruntime

    session = onnxruntime.InferenceSession(public("silero/silero_vad.onnx"))
    x = np.r_[np.zeros(PAD), clip].astype(np.float32)
    state, rows = np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(x) - WINDOW + 1, HOP):
        feeds = {"input": x[None, start : start + WINDOW], "state": state, "sr": np.array(RATE)}
        y, state = session.run(None, feeds)
        rows.append(y[0])
    return np.array(rows)


def front_end(frame_step):
    frames = {"frame_length": 640, "frame_step": frame_step}
    return sr.MFCC(preset="tensorflow", sample_rate=RATE, coefficients=10, **frames)


def agreement(arguments):
    """Silero as a Stream, against a loop in onnxruntime. The bounds are those of one star pass."""
    vad, random = silero(), np.random.default_rng(0)
    gaps, escapes, widths = [], [], []
    for clip in clips(arguments.samples).sequences:
        x = clip.astype(float)
        gaps.append(np.abs(vad(x) - silero_loop(x)).max())
        lower, upper = sr.reach(vad, sr.Star.from_bounds(x - RADIUS, x + RADIUS)).bounds()
        for noise in [0, *random.choice([-RADIUS, RADIUS], (3, len(x)))]:
            y = silero_loop(x + noise)
            escapes.append(int(((y < lower - ROUNDING) | (y > upper + ROUNDING)).sum()))
        widths.append(np.median(upper - lower))
    common.print_header("Clips", "Largest gap", "Outputs outside the bounds", "Median width")
    common.print_row(len(gaps), f"{max(gaps):.1e}", sum(escapes), f"{median(widths):.1e}")
    common.check(max(gaps) <= 1e-4, f"Stream is {max(gaps):.1e} from onnxruntime")
    common.check(not sum(escapes), "an output of onnxruntime lies outside the bounds")


def features(arguments):
    """The tensorflow preset, against TensorFlow's own features of the same clips."""
    common.print_header("Frame step", "Largest gap")
    for frame_step in (320, 640):
        ours = np.array([front_end(frame_step)(x) for x in clips(arguments.samples).sequences])
        gap = np.abs(
            ours - np.load(public(f"kws/arm_step{frame_step}.npz"))["x"][: len(ours)]
        ).max()
        common.print_row(frame_step, f"{gap:.1e}")
        common.check(gap <= 2e-3, f"the features at step {frame_step} are off by {gap:.1e}")


def _rows(model, perturbation, arguments, timeout, **options):
    data, timeout = clips(arguments.samples), arguments.timeout or timeout
    rows = sr.verify(model, data, perturbation, timeout=timeout, **options).rows
    for row in rows:
        common.check(row.verdict != "error", f"{perturbation}, sample {row.sample}: {row.note}")
        if arguments.verbose:
            print(f"  {row.sample}: {row.verdict} in {row.seconds:.1f} s {row.steps}", flush=True)
    return rows


def _report(names, perturbation, counts, rows, arguments):
    decided = 100 * sum(counts[:2]) / max(sum(counts), 1)
    size = f"{perturbation.name} {perturbation.description.text(perturbation.eps)}"
    seconds = median(row.seconds for row in rows) if rows else np.nan
    common.print_row(*names, size, *counts, f"{decided:.0f}%", f"{seconds:.1f}")
    if arguments.samples is None and arguments.timeout is None:
        common.check(decided >= 90, f"{names[0]}, {size}: {decided:.0f}% decided, under 90%")


def _chosen(arguments, *perturbations):
    return [each for each in perturbations if each.name in arguments.sets]


VERDICTS = ("verified", "falsified", "unknown")
COLUMNS = ("Network", "Set", *map(str.capitalize, VERDICTS), "Decided", "Median s")


def arm(arguments):
    """The ARM keyword spotters from the waveform: correctly classified clips, in 30 s each."""
    print(f"mix: {background.__doc__}")
    common.print_header(*COLUMNS)
    sets = _chosen(arguments, sr.Gain(3), sr.Mix(-20, background()), sr.Hum(-20))
    for name in arguments.models:
        model = front_end(ARM[name]).before(sr.load_model(public(f"kws/{name}.onnx")))
        for perturbation in sets:
            rows = _rows(model, perturbation, arguments, 30, classes="0..11")
            rows = [row for row in rows if row.verdict != "misclassified"]
            counts = [sum(row.verdict == verdict for row in rows) for verdict in VERDICTS]
            _report([name], perturbation, counts, rows, arguments)


def steps(arguments):
    """Silero's steps, each held to its decision without noise, in 60 s a clip."""
    common.print_header(*COLUMNS)
    for perturbation in _chosen(arguments, sr.Gain(1), sr.Hum(-30)):
        rows = _rows(silero(), perturbation, arguments, 60, every_step=True, sample_rate=RATE)
        counts = [sum(getattr(row, f"steps_{v}") or 0 for row in rows) for v in VERDICTS]
        _report(["silero_vad"], perturbation, counts, rows, arguments)


def main():
    sections = {each.__name__: each for each in (agreement, features, arm, steps)}
    options, kinds = common.parser(__doc__), ("gain", "mix", "hum")
    options.add_argument("--only", nargs="+", choices=sections, default=sections, help="sections")
    options.add_argument("--models", nargs="+", choices=ARM, default=ARM, help="of arm")
    options.add_argument("--sets", nargs="+", choices=kinds, default=kinds, help="of arm and steps")
    options.add_argument("--timeout", type=float, help="seconds for each query of arm and steps")
    options.add_argument("--verbose", action="store_true", help="print each query too")
    arguments = options.parse_args()
    for name in arguments.only:
        print(f"\n{sections[name].__doc__}")
        sections[name](arguments)
    common.finish()


if __name__ == "__main__":
    main()
