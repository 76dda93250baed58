"""Branch and bound over any kind of branch: anytime, in bounded memory, on several workers."""

import heapq
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline

#: Open branches wait in order of promise until they fill this much; then the search is depth first.
MAX_BYTES = 2**26
#: How long a search runs alone. Processes take seconds to start, which a short one never wins back.
SERIAL_SECONDS = {"threads": 0.02, "processes": 1.0}


class Branch(Protocol):
    @property
    def bounds(self) -> Floats:
        """A lower bound on each clause."""

    @property
    def promise(self) -> float:
        """The lowest goes first."""


B = TypeVar("B", bound=Branch)


class Progress(NamedTuple):
    """What became of some branches. `settled` bounds the margin on all that is no longer open."""

    open: list[Any]
    settled: float
    suspects: list[Floats]


class Explorer(Protocol[B]):
    #: joblib's name for the workers that suit it, and how long each runs between reports.
    workers: str
    turn: float
    branch_bytes: int

    def explore(self, stack: list[B], seconds: float, deadline: Deadline) -> Progress:
        """Go depth first from the stack's last branch, for about `seconds` but for one at least."""


def _remote(explorer: Explorer[B], stack: list[B], end: float) -> Progress:
    # Only the wall clock means the same in two processes.
    return explorer.explore(stack, explorer.turn, Deadline(end - time.time()))


class Search(Generic[B]):
    """A search that can be paused and resumed."""

    def __init__(self, explorer: Explorer[B], roots: list[B], jobs: int = 1) -> None:
        self._explorer, self._jobs = explorer, jobs
        self._order = count(0, -1)
        self._heap = sorted((root.promise, next(self._order), root) for root in roots)
        self._stack: list[B] = []
        self._settled = np.inf
        self._began = time.time()

    @property
    def finished(self) -> bool:
        return not self._heap and not self._stack

    @property
    def bound(self) -> float:
        """The proved lower bound on the margin, over all the roots."""
        waiting = [*self._stack, *(branch for _, _, branch in self._heap)]
        return min([self._settled, *(float(branch.bounds.min()) for branch in waiting)])

    def _take(self, most: int) -> list[B]:
        taken = [self._stack.pop() for _ in range(min(most, len(self._stack)))]
        # While a subtree is being finished depth first, only idle workers start another.
        more = min(most - len(taken), len(self._heap), self._jobs - len(taken) if taken else most)
        return taken + [heapq.heappop(self._heap)[2] for _ in range(more)]

    def _turn(self, deadline: Deadline) -> Sequence[Progress]:
        explorer, jobs = self._explorer, self._jobs
        costly = explorer.workers == "processes"
        early = time.time() - self._began < SERIAL_SECONDS[explorer.workers]
        if jobs == 1 or early or (costly and deadline.left < 3) or len(self._heap) < jobs:
            return [explorer.explore(self._take(1), 0.0, deadline)]
        from joblib import Parallel, delayed, parallel_config

        taken, end = self._take(8 * jobs), time.time() + deadline.left
        tasks = [delayed(_remote)(explorer, taken[k::jobs][::-1], end) for k in range(jobs)]
        options = {"backend": "loky", "inner_max_num_threads": 1} if costly else {}
        with parallel_config(**(options or {"backend": "threading"})):
            return list(Parallel(jobs, max_nbytes=None)(tasks))

    def run(
        self, pause: Deadline, deadline: Deadline, witness: Callable[[Array], Array | None]
    ) -> Array | None:
        """Search until `pause`, or until a suspect is a counterexample, which is returned."""
        while not (self.finished or pause.passed or deadline.passed):
            suspects = []
            for progress in self._turn(deadline):
                self._settled = min(self._settled, progress.settled)
                suspects += progress.suspects
                for branch in progress.open:
                    if len(self._heap) * self._explorer.branch_bytes < MAX_BYTES:
                        heapq.heappush(self._heap, (branch.promise, next(self._order), branch))
                    else:
                        self._stack.append(branch)
            for suspect in suspects:
                if (found := witness(suspect)) is not None:
                    return found
        return None
