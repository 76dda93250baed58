"""What `harden` buys, on test data that it never sees."""

import tempfile
import time
from pathlib import Path

import common
import numpy as np

import starreach as sr

REFERENCE = common.EVIDENCE / "reference"
TRANSFORMER_STEPS = 16


def stretched(data):
    """As the reference Transformer takes the vowels."""

    def stretch(x):
        at = np.linspace(0, len(x) - 1, TRANSFORMER_STEPS)
        return np.column_stack([np.interp(at, np.arange(len(x)), column) for column in x.T])

    return sr.Dataset(map(stretch, data.sequences), data.labels)


def accuracy(path, data):
    model = sr.load_model(path)
    answers = [model.replay(x[None].astype("f4")).argmax() for x in data.sequences]
    return 100 * np.mean(answers == data.labels)


def compare(path, training, test, sample, perturbation, arguments, radii):
    """Accuracy on all of `test`; proofs and radii on `sample`."""
    sample = sample.subset(slice(arguments.samples))
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        plan = {name: getattr(arguments, name) for name in ("minutes", "steps", "seed")}
        out = Path(folder, "hard.onnx")
        result = sr.harden(path, training, perturbation, out=out, progress=True, **plan)
        print(f"{result.steps} steps in {time.process_time() - start:.0f} s of CPU time")
        common.print_header("Weights", "Accuracy", f"Proved of {len(sample)}", "Median radius")
        for name, model in ("Given", path), ("Hardened", out):
            report = sr.verify(model, sample, perturbation, method="star", timeout=100)
            median = ""
            if radii:
                found = sr.radius(model, sample, perturbation, method="star", precision=0.1)
                median = f"{np.median([row.proved or 0.0 for row in found.rows]):.3g}"
            common.print_row(
                name, f"{accuracy(model, test):.1f}%", report.cells[0].verified, median
            )


def lstm(arguments):
    """vowels_lstm at MFAI 10%"""
    training, test = map(sr.case_studies.vowels, ("train", "test"))
    sample = sr.load_dataset(REFERENCE / "vowels_sample.npz")
    compare(REFERENCE / "vowels_lstm.onnx", training, test, sample, sr.MFAI(0.1), arguments, False)


def transformer(arguments):
    """vowels_transformer at L∞ 0.04"""
    training, test = (stretched(sr.case_studies.vowels(split)) for split in ("train", "test"))
    path, sample = REFERENCE / "vowels_transformer.onnx", test.subset(slice(None, None, 10))
    compare(path, training, test, sample, sr.Linf(0.04), arguments, True)


def digits(arguments):
    """fsdd_plain without its front end, at L∞ 0.15 on its log-mel features"""
    from onnx.utils import extract_model

    whole, folder = sr.case_studies.model_path("fsdd_plain"), common.public("fsdd")
    with tempfile.TemporaryDirectory() as parts:
        front, network = Path(parts, "front.onnx"), Path(parts, "network.onnx")
        extract_model(whole, front, ["waveform"], ["log"])
        extract_model(whole, network, ["log"], ["logits"])

        def features(split):
            clips = sr.speech.fsdd(folder, split=split)
            found = common.onnxruntime_outputs(
                front, [x[None].astype("f4") for x in clips.sequences]
            )
            return sr.Dataset([x.reshape(-1, 10) for x in found], clips.labels)

        test = features("test")
        sample = test.subset(slice(None, None, 10))
        compare(network, features("train"), test, sample, sr.Linf(0.15), arguments, True)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (lstm, transformer, digits)}
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--minutes", type=float, default=10.0, help="the budget of each")
    parser.add_argument("--steps", type=int, help="the most steps of each")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for section in map(sections.get, given.only):
        print(f"\n{section.__doc__}")
        section(given)
    common.finish()
