"""What one pass proves, against its floors, StarV, auto_LiRPA's CROWN and the attacks.

It exits with 1 if a bound is above a margin that an attack reached, a query ends in an error, or a
count is under its floor or its peer's. Time and memory are only printed.
"""

from statistics import fmean

import common
from common import Task, check, print_header, print_row, recorded, verify, verify_alone

FLOORS = {
    Task("vowels_lstm", "mfai", 0.05): 23,
    Task("vowels_lstm", "mfai", 0.1): 3,
    Task("vowels_lstm", "sfai", 0.2): 21,
    Task("vowels_lstm", "sfai", 0.5): 9,
    Task("vowels_lstm", "mfsi", 0.9): 35,
    Task("vowels_cnn_lstm", "mfsi", 0.5): 35,
}
COST = "Mean ms", "Peak MB"


def cost(run):
    return f"{run.milliseconds:.2f}", f"{run.megabytes:.0f}"


def star(samples):
    """`star` on Japanese Vowels."""
    print_header("Network", "Set", "Correct", "Verified", "Floor", *COST)
    for task, floor in FLOORS.items():
        run = verify_alone(task, samples, method="star")
        print_row(*task.cells, len(run.rows), run.count(), "-" if samples else floor, *cost(run))
        check(samples or run.count() >= floor, f"{task}: under the floor of {floor}")


def refined(samples):
    """`star-lp` and `exact-star` against `star`, on vowels_cnn_lstm at MFSI 90%."""
    task = Task("vowels_cnn_lstm", "mfsi", 0.9)
    methods = "star", "star-lp", "exact-star"
    runs = {method: verify_alone(task, samples, method=method) for method in methods}
    print_header("Method", "Correct", "Verified", "Tighter", "Looser", "Mean gain in margin", *COST)
    for method, run in runs.items():
        pairs = zip(run.rows, runs["star"].rows, strict=True)
        gains = [row.margin_lower - base.margin_lower for row, base in pairs]
        tighter, looser = sum(gain > 1e-6 for gain in gains), sum(gain < 0 for gain in gains)
        counts = len(run.rows), run.count(), tighter, looser
        print_row(method, *counts, f"{fmean(gains):.4f}", *cost(run))
        check(not looser, f"{method} is looser than star")
        check(samples or tighter or method == "star", f"{method} is nowhere tighter than star")


def starv(samples):
    """`star` on StarV's MNIST networks. The published times are from its authors' hardware."""
    published = {}
    for row in common.read_csv("public/starv/published.csv"):
        result = int(row["verified_of_100"]), float(row["mean_seconds"]), row["method"]
        published.setdefault(Task(row["net"], "linf", float(row["epsilon"])), []).append(result)
    peer = "Best published, of 100", "Its method", "Its mean ms"
    print_header("Network", "Set", "Images", "Verified", *COST, *peer)
    for task, results in published.items():
        best, seconds, method = min(results, key=lambda result: (-result[0], result[1]))
        run = verify_alone(task, samples, method="star")
        ours = len(run.rows), run.count(), *cost(run)
        print_row(*task.cells, *ours, best, method, f"{1000 * seconds:.0f}")
        check(samples or run.count() >= best, f"{task}: under the published {best}")


def crown(samples):
    """`deeppoly` against the recorded run of auto_LiRPA's CROWN."""
    peer = "CROWN verified", "Only by CROWN", "CROWN mean ms"
    print_header("Network", "Set", "Correct", "Verified", *COST, *peer)
    for task, margins in recorded(common.CROWN, "margin_lower").items():
        run = verify_alone(task, samples, method="deeppoly")
        proved = [row for row in run.rows if margins[row.sample] > 0]
        missed = sum(row.verdict != "verified" for row in proved)
        times = recorded(common.CROWN, "cpu_seconds")[task]
        theirs = len(proved), missed, f"{1000 * fmean(times[row.sample] for row in run.rows):.0f}"
        print_row(*task.cells, len(run.rows), run.count(), *cost(run), *theirs)
        floor = max(len(proved), 0 if samples else FLOORS.get(task, 0))
        check(run.count() >= floor, f"{task}: deeppoly proves fewer than {floor}")


def attacks(samples):
    """`star` against every recorded attack. A slack under 0 would be a false bound."""
    counts = "Correct", "Verified", "Not refuted", "Bounds above an attack"
    print_header("Network", "Set", *counts, "Least slack", "Mean ms")
    for task, margins in recorded(common.ATTACKS[0], "attack_margin").items():
        run = verify(task, samples, method="star")
        standing = sum(margins[row.sample] > 0 for row in run.rows)
        slack = min(margins[row.sample] - row.margin_lower for row in run.rows)
        counts = len(run.rows), run.count(), standing, len(run.unsound)
        print_row(*task.cells, *counts, f"{slack:.1e}", f"{run.milliseconds:.2f}")


if __name__ == "__main__":
    common.run_sections(__doc__, star, refined, starv, crown, attacks)
