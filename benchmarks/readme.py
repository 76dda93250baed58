"""Rerun the table in the README, on one thread.

A row whose files are absent says so, and the exit status is then 1, as it is after a wrong answer.
"""

import time
from importlib.util import find_spec

import common
import compare
import vnncomp
from common import Task, check, print_header, print_row, verify
from folders import PUBLIC, absence

TIMEOUT = 10


def lstm(samples):
    task = Task("vowels_lstm", "mfai", 0.05)
    verify(task, 1, method="star")  # loads the kernels
    star, auto = verify(task, samples, method="star"), verify(task, samples, timeout=TIMEOUT)
    is_live = find_spec("auto_LiRPA")
    peer = compare.run_peer if is_live else compare.recorded_peer
    margins, seconds, *_ = peer(task, [row.sample for row in star.rows])
    return (
        f"100-unit LSTM, 5% noise on every input, {len(star.rows)} samples",
        f"{star.count()} proved at {star.milliseconds:.0f} ms each; {auto.count()} proved and "
        f"{auto.count('falsified')} refuted with a {TIMEOUT} s time-out",
        f"auto_LiRPA's CROWN: {(margins > 0).sum()} proved, at {seconds.mean():.1f} s each"
        + ("" if is_live else " (recorded)"),
    )


def digits(samples):
    task = Task("fsdd_waveform", "db", -80)
    verify(task, 1, method="deeppoly")
    run = verify(task, samples, method="deeppoly")
    return (
        f"{len(run.rows)} spoken digits from the waveform, −80 dB",
        f"{run.count()} proved, at {run.milliseconds:.0f} ms each",
        "",
    )


def acasxu(samples):
    rows = vnncomp.instances("acasxu")[:samples]
    vnncomp.run(rows[0]["files"], 3, 1)
    began = time.perf_counter()
    answers = [vnncomp.run(row["files"], row["timeout"], 1)[0] for row in rows]
    seconds = time.perf_counter() - began
    pairs = [{answer, row["expected"]} for answer, row in zip(answers, rows, strict=True)]
    check({"sat", "unsat"} not in pairs, "an answer on ACAS Xu contradicts the entrants'")
    right = sum(len(pair) == 1 for pair in pairs)
    return "ACAS Xu", f"{right} of {len(rows)} instances in {seconds:.0f} s", ""


#: Each row, and the third party's file that it needs.
ROWS = {lstm: None, digits: "prover/fsdd_100.csv", acasxu: "acasxu/expected.csv"}


def main():
    parser, names = common.parser(__doc__), [row.__name__ for row in ROWS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these rows")
    arguments = parser.parse_args()
    print_header("Task", "starreach", "Peer")
    for row, needed in ROWS.items():
        if row.__name__ not in arguments.only:
            continue
        if needed and not (PUBLIC / needed).exists():
            print_row(row.__name__, "not run", "")
            check(False, f"{row.__name__} {absence(needed)}")
        else:
            print_row(*row(arguments.samples))
    common.finish()


if __name__ == "__main__":
    main()
