"""Rerun the table in the README, on one thread.

A row whose files are absent says so, and the exit status is then 1, as it is after a wrong answer.
"""

import time
from importlib.util import find_spec

import common
import compare
import peers
import vnncomp
from common import Task, check, print_header, print_row, verify
from folders import PUBLIC, absence

TIMEOUT = 10


def lstm(arguments):
    samples = arguments.samples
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


def digits(arguments):
    task = Task("fsdd_waveform", "db", -80)
    verify(task, 1, method="deeppoly")
    run, peer = verify(task, arguments.samples, method="deeppoly"), ""
    if arguments.prover:
        first = run.rows[: peers.PROVER_CLIPS]
        theirs = peers.summary(list(peers.prover(*arguments.prover, task.eps, len(first))))
        peer = (
            f"Prover, on the first clips: {theirs.answer} proved, at {theirs.seconds:.0f} CPU s "
            f"each (starreach: {sum(row.verdict == 'verified' for row in first)} proved)"
        )
    return (
        f"{len(run.rows)} spoken digits from the waveform, −80 dB",
        f"{run.count()} proved, at {run.milliseconds:.0f} ms each",
        peer,
    )


def beside_nnenum(python, rows):
    began = time.process_time()
    for row in rows:
        vnncomp.run(row["files"], row["timeout"], 1)
    ours = time.process_time() - began
    theirs = [peers.nnenum(python, row["files"], row["timeout"]) for row in rows]
    right = sum(peer.answer == row["expected"] for peer, row in zip(theirs, rows, strict=True))
    return (
        f"nnenum, on every ninth: {right} of {len(rows)} in "
        f"{sum(peer.seconds for peer in theirs):.0f} CPU s (starreach: {ours:.1f} CPU s)"
    )


def acasxu(arguments):
    rows = vnncomp.instances("acasxu")[: arguments.samples]
    vnncomp.run(rows[0]["files"], 3, 1)
    began = time.perf_counter()
    answers = [vnncomp.run(row["files"], row["timeout"], 1)[0] for row in rows]
    seconds = time.perf_counter() - began
    pairs = [{answer, row["expected"]} for answer, row in zip(answers, rows, strict=True)]
    check({"sat", "unsat"} not in pairs, "an answer on ACAS Xu contradicts the entrants'")
    right = sum(len(pair) == 1 for pair in pairs)
    peer = beside_nnenum(arguments.nnenum, rows[::9]) if arguments.nnenum else ""
    return "ACAS Xu", f"{right} of {len(rows)} instances in {seconds:.0f} s", peer


#: Each row, and the third party's file that it needs.
ROWS = {lstm: None, digits: "prover/fsdd_100.csv", acasxu: "acasxu/expected.csv"}


def main():
    parser, names = common.parser(__doc__), [row.__name__ for row in ROWS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these rows")
    peers.add_nnenum_option(parser)
    peers.add_prover_option(parser)
    arguments = parser.parse_args()
    print_header("Task", "starreach", "Peer")
    for row, needed in ROWS.items():
        if row.__name__ not in arguments.only:
            continue
        if needed and not (PUBLIC / needed).exists():
            print_row(row.__name__, "not run", "")
            check(False, f"{row.__name__} {absence(needed)}")
        else:
            print_row(*row(arguments))
    common.finish()


if __name__ == "__main__":
    main()
