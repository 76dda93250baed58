"""Long recordings: speed, memory, the time-out, workers and a kill; and reverberation."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path
from statistics import median

import common
import numpy as np
import soundfile
from common import public
from streams import RATE, clips, front_end, silero

import starreach as sr

#: ARM's models have the classes silence, unknown, yes, no and so on.
YES = 2
OPTIONS = common.parser(__doc__)
OPTIONS.add_argument("--seconds", type=float, help="of speech, in place of a section's own length")
OPTIONS.add_argument("--timeout", type=float, default=30, help="of the section `hour`")
_folder = tempfile.TemporaryDirectory()


def speech(seconds):
    """A file of Speech Commands clips other than "yes", end to end in a fixed random order."""
    path = Path(_folder.name, f"{seconds}.wav")
    if not path.exists():
        names = sorted(
            p for p in public("speech_commands").glob("*/*.wav") if p.parent.name != "yes"
        )
        np.random.default_rng(0).shuffle(names)
        with soundfile.SoundFile(path, "w", RATE, 1, "PCM_16") as file:
            for name in cycle(names):
                if (left := round(seconds * RATE) - file.frames) <= 0:
                    break
                file.write(soundfile.read(name, left, dtype="int16")[0])
    return path


def length(default):
    return OPTIONS.parse_known_args()[0].seconds or default


def spotter():
    return front_end(640).before(sr.load_model(public("kws/arm_gru.onnx")))


def asked(name):
    if name == "silero_vad":
        return silero(), {"every_step": True}
    return sr.Stream(spotter(), RATE, RATE // 5), {"never": YES}


def _measured(name, path, warm, timeout, gain=1.0):
    """The row; the seconds to read the file; the wall and CPU seconds after that; the peak MB."""
    model, goal = asked(name)
    sr.verify(model, warm, sr.Gain(gain), timeout=1, **goal)  # This loads the kernels.
    model, start = asked(name)[0], time.perf_counter()
    data = sr.load_dataset(path)
    read, cpu = time.perf_counter(), time.process_time()
    with tempfile.TemporaryDirectory() as out:
        (row,) = sr.verify(model, data, sr.Gain(gain), timeout=timeout, out=out, **goal).rows
    spent = time.perf_counter() - read, time.process_time() - cpu
    return row, read - start, *spent, common.peak_megabytes()


def measured(name, seconds, timeout, gain=1.0):
    found = common.in_new_process(_measured, name, speech(seconds), speech(9), timeout, gain)
    common.check(found[0].verdict != "error", f"{name}: {found[0].note}")
    return found


def counts(row):
    return [f"{row.steps.count(letter):,}" for letter in "vfmu"]


COUNTS = "Proved", "Refuted", "Wrong without noise", "Open"


def lengths(_):
    """ARM's GRU every 200 ms, never "yes" under gain 1 dB, on one minute and on ten."""
    common.print_header("Speech", *COUNTS, "Wakes an hour", "CPU s", "Times real time", "Peak MB")
    costs = []
    for seconds in (length(600) / 10, length(600)):
        row, _, _, cpu, megabytes = measured("arm_gru", seconds, 10 * seconds)
        wakes = f"{row.wakes_found:.0f} to {row.wakes_possible:.0f}"
        cells = wakes, f"{cpu:.0f}", f"{seconds / cpu:.2f}", round(megabytes)
        common.print_row(f"{seconds:g} s", *counts(row), *cells)
        costs.append((cpu, megabytes))
    common.check(row.steps_unknown <= len(row.steps) / 100, "over 1% of the windows are open")
    common.check(cpu <= seconds, "it is slower than real time")
    common.check(cpu <= 12 * costs[0][0], "ten times the length takes over 12 times the CPU")
    common.check(megabytes <= 1.1 * costs[0][1], "the memory grows with the length")


def hour(_):
    """One hour with a short time-out, under gain 1 dB."""
    timeout = OPTIONS.parse_known_args()[0].timeout
    common.print_header("Network", *COUNTS, "Reading s", "Then s", "CPU s", "Peak MB")
    for name in ("arm_gru", "silero_vad"):
        row, *seconds, megabytes = measured(name, length(3600), timeout)
        common.print_row(name, *counts(row), *(f"{s:.1f}" for s in seconds), round(megabytes))
        common.check(seconds[1] <= 1.1 * timeout, f"{name} took {seconds[1]:.0f} s")
        common.check(megabytes < 1500, f"{name} took {megabytes:.0f} MB")


def states(_):
    """Silero's steps on 15 s, each held to its decision without noise, in up to 200 s."""
    common.print_header("Gain", *COUNTS, "CPU s", "Peak MB")
    for gain in (0.01, 0.1):
        row, _, _, cpu, megabytes = measured("silero_vad", length(15), 200, gain)
        common.print_row(f"{gain} dB", *counts(row), f"{cpu:.0f}", round(megabytes))


def workers(_):
    """The same GRU with one job and with two. The ratio needs two idle cores."""
    from starreach.studies.workers.pool import ProcessPool

    collect, busy = ProcessPool.collect, Counter()

    def counting(pool, slot, future):
        turn = collect(pool, slot, future)
        busy[slot] += sum(result.outcome.seconds for result in turn[0])
        return turn

    ProcessPool.collect = counting
    (model, goal), path, walls = asked("arm_gru"), speech(length(100)), []
    sr.verify(model, speech(2), sr.Gain(1), **goal)
    common.print_header("Jobs", *COUNTS, "Wall s", "CPU s", "Each worker's busy s")
    for jobs in (1, 2):
        start, cpu = time.perf_counter(), sum(os.times()[:4])
        (row,) = sr.verify(model, path, sr.Gain(1), timeout=1000, jobs=jobs, **goal).rows
        walls.append(time.perf_counter() - start)
        load = " and ".join(f"{seconds:.1f}" for seconds in busy.values())
        common.print_row(
            jobs, *counts(row), f"{walls[-1]:.1f}", f"{sum(os.times()[:4]) - cpu:.1f}", load
        )
    print(f"\nTwo jobs are {walls[0] / walls[1]:.2f} times as fast.")
    common.check(walls[0] >= 1.7 * walls[1], "two jobs are under 1.7 times as fast")


def kill(_):
    """The command is killed once half the steps are decided, and then run again."""
    folder, front = Path(_folder.name, "killed"), Path(_folder.name, "arm.toml")
    front.write_text(
        'version = 2\npreset = "tensorflow"\nsample_rate = 16000\ncoefficients = 10\n'
        "frame_length = 640\nframe_step = 640\n"
    )
    command = [sys.executable, "-m", "starreach", "verify", public("kws/arm_gru.onnx")]
    command += [speech(length(15)), "--front-end", front, "--out", folder]
    command += f"--window 16000 --hop 3200 --never {YES} --perturb gain:1 --timeout 600".split()

    def steps():
        rows = sr.load_report(folder).rows if (folder / "results.csv").exists() else []
        return rows[0].steps if rows else "u"

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        while process.poll() is None and 2 * (seen := steps()).count("u") > len(seen):
            time.sleep(0.2)
        os.killpg(process.pid, signal.SIGKILL)
    stored = steps()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    lost = sum(old not in ("u", new) for old, new in zip(seen, stored, strict=True))
    lost += sum(old not in ("u", new) for old, new in zip(stored, steps(), strict=True))
    common.print_header("Steps", "Decided at the kill", "Decided at the end", "Lost")
    common.print_row(len(stored), *(len(s) - s.count("u") for s in (stored, steps())), lost)
    common.check(not lost, f"{lost} decided steps were lost")


def room(rate):
    """A synthetic room: the direct sound, and from 5 ms on noise that falls by 60 dB in 0.4 s."""
    seconds = np.arange(int(0.4 * rate)) / rate
    tail = np.random.default_rng(0).normal(size=len(seconds)) * 10 ** (-3 * seconds / 0.4)
    tail *= seconds >= 0.005
    return (seconds == 0) + tail / np.linalg.norm(tail)


def reverb(samples):
    """Reverberation at −10 dB from one synthetic room, in 10 s for each clip."""
    path, digits = common.Task("fsdd_waveform", "reverb", -10).load(samples)
    studies = {
        "fsdd_waveform": (sr.load_model(path), digits, {}),
        "arm_gru": (spotter(), clips(samples), {"classes": "0..11"}),
    }
    common.print_header("Network", "Verified", "Falsified", "Unknown", "Decided", "Median s")
    for name, (model, data, options) in studies.items():
        rows = sr.verify(model, data, sr.Reverb(-10, room(data.sample_rate)), **options).rows
        rows = [row for row in rows if row.verdict != "misclassified"]
        found = [
            sum(row.verdict == v for row in rows) for v in ("verified", "falsified", "unknown")
        ]
        decided = 100 * sum(found[:2]) / len(rows)
        common.print_row(name, *found, f"{decided:.0f}%", f"{median(r.seconds for r in rows):.2f}")
        common.check(decided >= 95, f"{name}: {decided:.0f}% decided, under 95%")


if __name__ == "__main__":
    sections = lengths, hour, states, workers, kill, reverb
    common.run_sections(__doc__, *sections, options=OPTIONS)
