"""starreach and auto_LiRPA's CROWN side by side: the same networks and queries, one thread each.

If auto_LiRPA can be imported it runs, with equal lengths batched and `compare_crown_with_ibp` on.
Otherwise its recorded figures stand in. Each run has a process of its own. It exits with 1 if a
bound of ours is above a margin that an attack reached, or a query ends in an error.
"""

from dataclasses import replace
from importlib.util import find_spec

import common
import numpy as np
from common import CROWN, Task, print_header, print_row, recorded

TASKS = [
    Task("vowels_lstm", "mfsi", 0.5),
    Task("vowels_lstm", "sfai", 0.5),
    Task("vowels_lstm", "mfai", 0.05),
    Task("vowels_lstm", "mfai", 0.1),
    Task("vowels_cnn_lstm", "sfai", 0.5),
    Task("vowels_cnn_lstm", "mfai", 0.1),
    Task("noise_lstm", "sfai", 0.5),
]
METHODS = "star", "deeppoly"


def _bound(path, queries):
    import crown  # Only the peer's process is to hold PyTorch.

    return crown.bound(path, queries)


def run_peer(task, chosen):
    path, data = task.load()
    boxes = [task.perturbation.box(data.sequences[i].astype(np.float32)) for i in chosen]
    logits = common.onnxruntime_outputs(path, [np.float32(box.lower[None]) for box in boxes])
    queries = zip(boxes, data.labels[chosen], logits, strict=True)
    return common.in_new_process(_bound, path, [(b.lower, b.upper, *rest) for b, *rest in queries])


def recorded_peer(task, chosen):
    columns = (recorded(CROWN, name)[task] for name in ("margin_lower", "cpu_seconds"))
    return *(np.array([column[i] for i in chosen]) for column in columns), None, None


def no_peer(task, chosen):
    return None, None, None, None


def figure(value, digits=0, over=1):
    return "-" if value is None else f"{value / over:.{digits}f}"


def compare(task, samples, peer):
    """Prints the task's rows, and returns the peer's margins by sample."""
    runs = {method: common.verify_alone(task, samples, method=method) for method in METHODS}
    chosen = [row.sample for row in runs["star"].rows]
    margins, seconds, wall, megabytes = peer(task, chosen)
    start, milliseconds = (*task.cells, len(chosen)), None
    if margins is not None:
        milliseconds = 1000 * seconds.mean()
        cost = figure(milliseconds), figure(wall, 1), figure(megabytes)
        print_row(*start, "CROWN", (margins > 0).sum(), *cost, "-", "-", "-")
    for method, run in runs.items():
        cost = figure(run.milliseconds, 1), figure(run.wall, 1), figure(run.megabytes)
        pairs = (milliseconds, run.milliseconds), (wall, run.wall), (megabytes, run.megabytes)
        print_row(*start, method, run.count(), *cost, *(figure(a, 1, b) for a, b in pairs))
    return {} if margins is None else dict(zip(chosen, margins, strict=True))


def main():
    parser = common.parser(__doc__)
    networks = sorted({task.network for task in TASKS})
    parser.add_argument(
        "--only", nargs="+", choices=networks, default=networks, help="these networks"
    )
    parser.add_argument("--bundled", action="store_true", help="use the package's own networks")
    arguments = parser.parse_args()
    tasks = [replace(t, bundled=arguments.bundled) for t in TASKS if t.network in arguments.only]
    if find_spec("auto_LiRPA"):
        peer, note = run_peer, "auto_LiRPA runs here, beside starreach."
    elif arguments.bundled:
        peer, note = no_peer, "auto_LiRPA is not installed, and has no record on these networks."
    else:
        peer, note = recorded_peer, "auto_LiRPA is not installed: comparing with recorded figures."
    print(f'{note}\n"Mean ms" leaves out graph building. "All s" is the whole set with it.')
    print_header(
        *("Network", "Set", "Correct", "Method", "Verified", "Mean ms", "All s", "Peak MB"),
        *("CROWN's ms / ours", "CROWN's s / ours", "CROWN's MB / ours"),
    )
    margins = {task: compare(task, arguments.samples, peer) for task in tasks}
    if peer is run_peer and not arguments.bundled:
        print("\nCROWN's margins in this run, against the recorded ones.")
        print_header("Network", "Set", "Verified", "Verified in the record", "Largest difference")
        for task, now in margins.items():
            then = recorded(CROWN, "margin_lower")[task]
            counts = (sum(run[i] > 0 for i in now) for run in (now, then))
            print_row(*task.cells, *counts, f"{max(abs(now[i] - then[i]) for i in now):.1e}")
    common.finish()


if __name__ == "__main__":
    main()
