"""Runs random files and counts the answers. docs/soundness.md describes the campaign."""

import re
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import starreach as sr
from tests.campaign.files.sketch import RedrawError
from tests.campaign.files.trial import DISAGREES, FalseVerdictError, StoppedError, Trial

QUESTIONS = ("verify", "vnnlib")


@dataclass
class Tally:
    """`answers` counts (question, whether a known point refutes it, answer)."""

    files: int = 0
    seconds: float = 0.0
    answers: Counter = field(default_factory=Counter)
    parts: Counter = field(default_factory=Counter)
    false: list = field(default_factory=list)
    stopped: list = field(default_factory=list)
    crashes: list = field(default_factory=list)
    #: Pairs of a message, without its names and numbers, and the file's index.
    refusals: list = field(default_factory=list)

    @property
    def findings(self):
        return self.false + self.stopped + self.crashes

    def __add__(self, other):
        return Tally(*(mine + vars(other)[name] for name, mine in vars(self).items()))


def run(seed, indices, only=QUESTIONS, draw=None):
    tally, began = Tally(files=len(indices)), time.process_time()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for index in indices:
            trial = Trial(seed, index, draw)
            tally.parts.update(set(trial.model.sketch.parts))
            for k, question in enumerate(QUESTIONS):
                if question in only and not (question == "verify" and trial.is_rounding):
                    # Each question has a stream of its own, so that it can be repeated alone.
                    trial.dice.rng.bit_generator.state = np.random.PCG64(
                        [seed, index, 100 + k]
                    ).state
                    _ask(tally, trial, question, Path(folder), (seed, index))
    tally.seconds = time.process_time() - began
    return tally


def _ask(tally, trial, question, folder, number):
    where = f"seed {number[0]}, file {number[1]} ({trial}), {question}"
    try:
        trial.load(folder)
        answer, refuted = getattr(trial, question)()
        tally.answers[question, bool(refuted), answer] += 1
    except FalseVerdictError as error:
        tally.false.append(f"{where}: {error}")
    except StoppedError as error:
        tally.stopped.append(f"{where}: {error}")
    except sr.InputError as error:
        reason = re.sub(r"'[^']*'|\[.*?\]|-?\d[\d.e+-]*", "_", str(error))
        tally.refusals.append((DISAGREES if DISAGREES in str(error) else reason, number[1]))
    except RedrawError:
        tally.answers[question, False, "not judged"] += 1
    except Exception as error:  # a crash is a finding too, and must not end a long campaign
        tally.crashes.append(f"{where}: {error!r}")
