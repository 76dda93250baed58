"""What every benchmark needs. Import it first: it holds BLAS to one thread."""

import argparse
import csv
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean

for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"

import numpy as np  # noqa: E402
from folders import EVIDENCE, PUBLIC, absence  # noqa: E402

import starreach as sr  # noqa: E402

#: The attacks' margins are rounded to nine decimals.
ROUNDING = 5e-10
ATTACKS = "reference/attack.csv", "public/prover/fsdd_100_attack.csv"
CROWN = "reference/auto_lirpa_crown.csv"
KINDS = {kind.name: kind for kind in (sr.SFSI, sr.SFAI, sr.MFSI, sr.MFAI, sr.Linf, sr.Decibel)}
KINDS |= {kind.name: kind for kind in (sr.L2, sr.SNR)}

_failures = []


def public(name: str) -> Path:
    """A third party's file or folder. The script ends if it is absent."""
    if not (PUBLIC / name).exists():
        print(f"skipped: {absence(name)}")
        sys.exit(0)
    return PUBLIC / name


def located(name: str) -> Path:
    """A file of the evidence folder, or with "public/" in front a third party's."""
    return public(name.removeprefix("public/")) if name.startswith("public/") else EVIDENCE / name


def peak_megabytes() -> float:
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def check(holds, complaint):
    """A check that fails lets the tables go on, and sets the exit status."""
    if not holds:
        _failures.append(complaint)


def finish():
    sys.exit("\n".join(f"FAILED: {complaint}" for complaint in _failures) or 0)


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--samples", type=int, metavar="N", help="only the first N of each set")
    return result


def run_sections(description, *sections, options=None):
    """The command line of a script whose sections are functions of the sample limit.

    `options` is a `parser` to which the script has added options of its own.
    """
    named = {section.__name__: section for section in sections}
    options = options or parser(description)
    options.add_argument("--only", nargs="+", choices=named, default=named, help="these sections")
    arguments = options.parse_args()
    for name in arguments.only:
        print(f"\n{named[name].__doc__}")
        named[name](arguments.samples)
    finish()


@dataclass(frozen=True)
class Task:
    """A network with its samples, and the set around each."""

    network: str
    kind: str
    eps: float
    #: Take the package's network of that name, and not the reference one.
    bundled: bool = False
    #: How many times each sequence is played in a row.
    repeats: int = 1

    @property
    def perturbation(self):
        return KINDS[self.kind](self.eps)

    @property
    def cells(self):
        sizes = {"db": f"{self.eps:g} dB", "linf": f"L∞ {self.eps:g}"}
        sizes |= {"l2": f"L2 {self.eps:g}", "snr": f"{-self.eps:g} dB SNR"}
        return self.network, sizes.get(self.kind, f"{self.kind.upper()} {100 * self.eps:g}%")

    def __str__(self):
        return " at ".join(self.cells)

    def load(self, samples=None):
        """The ONNX file, and the first `samples` of its data."""
        path, data = _source(self.network, self.bundled)
        data = data.subset(slice(samples))
        if self.repeats > 1:
            data = sr.Dataset([np.tile(x, (self.repeats, 1)) for x in data.sequences], data.labels)
        return path, data


@cache
def _source(network, bundled):
    study = network.split("_")[0]
    if bundled:
        data = getattr(sr.case_studies, study)().subset(slice(None, None, 10))
        return sr.case_studies.model_path(network), data
    if study == "MNIST":
        path, images = public(f"starv/{network}.onnx"), np.load(public("starv/mnist_test.npz"))
        chosen = images[f"index_{network.removeprefix('MNIST_').removesuffix('net')}"]
        return path, sr.Dataset(images["x"][chosen], images["y"][chosen])
    if network.endswith("_waveform"):
        return public(f"prover/{network}.onnx"), sr.load_dataset(public(f"prover/{study}_100.csv"))
    folder = EVIDENCE / "reference"
    study += "16" if network.endswith("_transformer") else ""  # stretched to 16 steps
    return folder / f"{network}.onnx", sr.load_dataset(folder / f"{study}_sample.npz")


def read_csv(name):
    with located(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@cache
def recorded(name, column):
    """A column of a recorded file, by task and then by sample."""
    tasks = {}
    for row in read_csv(name):
        task = Task(row["model"], row["perturbation"], float(row["eps"]))
        tasks.setdefault(task, {})[int(row["sample"])] = float(row[column])
    return tasks


def attack_margins(task):
    """The smallest margin that an attack is known to reach on each sample; empty if none ran."""
    name = ATTACKS[task.network == "fsdd_waveform"]
    is_absent = name == ATTACKS[1] and not (PUBLIC / name.removeprefix("public/")).exists()
    return {} if task.bundled or is_absent else recorded(name, "attack_margin").get(task, {})


@dataclass
class Run:
    """One task's rows, for the correctly classified samples."""

    task: Task
    rows: list
    #: All of `verify`, with the graph building that a row's time leaves out.
    wall: float
    megabytes: float
    counterexamples: dict = field(default_factory=dict)

    def count(self, verdict="verified"):
        return sum(row.verdict == verdict for row in self.rows)

    @property
    def milliseconds(self):
        return 1000 * fmean(row.seconds for row in self.rows)

    @property
    def unsound(self):
        """The samples whose bound is above a margin that an attack reached."""
        margins = attack_margins(self.task)
        limits = ((row, margins.get(row.sample, np.inf) + ROUNDING) for row in self.rows)
        return [row.sample for row, limit in limits if row.margin_lower > limit]

    def checked(self):
        check(not self.unsound, f"{self.task}: bounds above an attack on samples {self.unsound}")
        for row in self.rows:
            check(row.verdict != "error", f"{self.task}, sample {row.sample}: {row.note}")
        return self


@cache
def _model(path):
    return sr.load_model(path)


def _verify(task, limit, options):
    path, data = task.load(limit)
    model, start = _model(path), time.perf_counter()
    # One ε a call, since a sweep would reuse the proofs of larger ones.
    report = sr.verify(model, data, task.perturbation, jobs=1, **options)
    wall = time.perf_counter() - start
    rows = [row for row in report.rows if row.verdict != "misclassified"]
    found = {row.sample: report.counterexample(row) for row in rows if row.verdict == "falsified"}
    return Run(task, rows, wall, peak_megabytes(), found)


def verify(task, limit=None, /, **options):
    """Run a task on its first `limit` samples, and check its bounds against the attacks."""
    return _verify(task, limit, options).checked()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compiling(function, *arguments):
    """The function's result, and how many kernels had to be compiled for it."""
    from numba.core import event

    with event.install_recorder("numba:compile") as recorder:
        result = function(*arguments)
    return result, sum(happened.is_start for _, happened in recorder.buffer)


def verify_alone(task, limit=None, /, **options):
    """`verify` in a process of its own, so that the peak memory is this task's."""
    run, compiled = in_new_process(compiling, _verify, task, limit, options)
    if compiled:  # Then the peak may be the compiler's.
        run = in_new_process(_verify, task, limit, options)
    return run.checked()


def onnxruntime_outputs(path, inputs):
    """The model's first output for each input, with no part of starreach in between."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return [session.run(None, {session.get_inputs()[0].name: x})[0].ravel() for x in inputs]
