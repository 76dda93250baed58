"""nnenum and Prover, each run on one thread by the Python of your own installation of it."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

import common

#: How many clips Prover is given by default, since each takes it many seconds.
PROVER_CLIPS = 3
NNENUM_ANSWERS = {"holds": "unsat", "violated": "sat", "timeout": "timeout"}


@dataclass
class Outcome:
    answer: str
    #: CPU time, without the interpreter's start and the imports.
    seconds: float


def summary(outcomes):
    """How many clips were proved, and the mean time."""
    proved = sum(outcome.answer == "verified" for outcome in outcomes)
    return Outcome(f"{proved} of {len(outcomes)}", fmean(outcome.seconds for outcome in outcomes))


def _program(name):
    if not shutil.which(name):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return name


def add_nnenum_option(parser):
    text = "also run nnenum, with this Python that has it installed"
    parser.add_argument("--nnenum", type=_program, metavar="PYTHON", help=text)


def add_prover_option(parser):
    text = "also run Prover: a Python with torch, scipy, tqdm and gurobipy, and Prover's clone"
    parser.add_argument("--prover", nargs=2, metavar=("PYTHON", "FOLDER"), help=text)


def _children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _call(peer, *command, **variables):
    """A command's output and CPU seconds. The script ends if the command fails."""
    before = _children_seconds()
    try:
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, env=os.environ | variables
        )
    except OSError as error:
        sys.exit(f"{peer} did not start: {error}")
    if done.returncode:
        lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
        sys.exit(f"{peer} failed: {lines[-1] if lines else f'exit status {done.returncode}'}")
    return done.stdout, _children_seconds() - before


@cache
def nnenum_start(python):
    """The CPU seconds that nnenum takes before it reads a file, at best."""
    return min(_call("nnenum", python, "-c", "import nnenum.nnenum")[1] for _ in range(3))


def nnenum(python, files, timeout):
    """One instance through nnenum's command line, with its default settings."""
    start = nnenum_start(python)
    with tempfile.TemporaryDirectory() as folder:
        result, processes = Path(folder, "result"), 1
        _, seconds = _call(
            "nnenum", python, "-m", "nnenum.nnenum", *files, timeout, result, processes
        )
        return Outcome(NNENUM_ANSWERS.get(result.read_text(), "unknown"), max(seconds - start, 0))


def prover(python, folder, db, count):
    """Prover's outcome on each of the first FSDD clips, as it comes."""
    script, listing = Path(__file__).with_name("prover_clip.py"), "public/prover/fsdd_100.csv"
    weights = common.public("prover/fsdd.pt")
    variables = {"PYTHONPATH": folder, "CUDA_VISIBLE_DEVICES": ""}
    for row in common.read_csv(listing)[:count]:
        clip = common.located(listing).parent / row["path"]
        output, _ = _call("Prover", python, script, weights, clip, row["label"], db, **variables)
        yield Outcome(**json.loads(output.splitlines()[-1]))  # after Gurobi's licence notice
