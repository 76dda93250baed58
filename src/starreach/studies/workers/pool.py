"""Doing each sample's work: in this process, or on lanes whose workers may die.

A lane runs one call at a time, so a death has one suspect. Calls are short, so that rows come back
as they finish. After a death the suspect goes on one query a call, which finds the query at fault.
"""

import gc
import os
import signal
import threading
import time
import warnings
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from functools import cache
from typing import Any, Protocol

from joblib.externals import loky
from threadpoolctl import threadpool_limits

from starreach.base import clock
from starreach.base.threads import ONE_THREAD
from starreach.results.rows import Result
from starreach.studies.context import Context

#: A call to a worker starts no new query after this many seconds.
SLICE = 0.1


class Task(Protocol):
    """What is left to do for one sample. It travels to a worker and back."""

    @property
    def done(self) -> bool: ...

    def step(self, context: Context) -> list[Result[Any]]:
        """Answer the next query, and any that its answer settles."""

    def fail(self, context: Context, message: str) -> list[Result[Any]]:
        """Give the next query up, with an error row."""


Turn = tuple[list[Result[Any]], Task]


class WorkerDied(Exception):
    pass


class Lanes(Protocol):
    count: int
    #: Whether one death can take several lanes' calls with it.
    shared: bool

    def submit(self, lane: int, work: Task, seconds: float) -> Future[Any]: ...

    def collect(self, lane: int, future: Future[Any]) -> Turn:
        """The result of a finished call. Raises WorkerDied, after which the lane works again."""

    def check(self) -> None:
        """Raise if calls can no longer finish."""

    def close(self) -> None: ...


def advance(context: Context, work: Task, seconds: float) -> Turn:
    end = time.perf_counter() + seconds
    results = work.step(context)
    while not work.done and time.perf_counter() < end:
        results += work.step(context)
    return results, work


def one_blas_thread() -> Any:
    """A context manager. Small products run faster so, and times do not depend on --jobs."""
    with clock.paused():
        # The limit reaches only libraries that are loaded, and the engines load scipy's.
        import starreach.engines.decide  # noqa: F401

        return threadpool_limits(1)


def run_here(context: Context, works: Iterable[Task]) -> Generator[Result[Any]]:
    with one_blas_thread():
        for work in works:
            while not work.done:
                yield from work.step(context)


def run_on(lanes: Lanes, context: Context, works: Iterable[Task]) -> Generator[Result[Any]]:
    waiting = iter(works)
    running: dict[Future[Any], tuple[int, Task, bool]] = {}
    deferred: list[Task] = []

    def start(lane: int, work: Task | None, suspect: bool) -> None:
        if work is None or work.done:
            work, suspect = next(waiting, None), False
        if work is not None:
            running[lanes.submit(lane, work, 0.0 if suspect else SLICE)] = lane, work, suspect

    with closing(lanes):
        for lane in range(lanes.count):
            start(lane, None, False)
        while running or deferred:
            if not running:
                start(0, deferred.pop(), True)
            finished, _ = wait(running, timeout=1.0, return_when=FIRST_COMPLETED)
            lanes.check()
            for future in finished:
                lane, work, suspect = running.pop(future)
                rest: Task | None
                try:
                    results, rest = lanes.collect(lane, future)
                except WorkerDied:
                    message = "the worker process died: it crashed or ran out of memory"
                    results = work.fail(context, message) if suspect else []
                    rest, suspect = work, not suspect
                    if lanes.shared and not work.done:
                        # Any call on that worker may be at fault, so each is tried alone, last.
                        deferred.append(work)
                        rest = None
                start(lane, rest, suspect)
                yield from results


class Processes:
    """One of joblib's process executors for each lane, so that a death stops no other lane."""

    shared = False

    def __init__(self, context: Context, count: int) -> None:
        self.count, self._context = count, context
        self._lanes: dict[int, tuple[Any, Future[Any]]] = {}
        #: The lanes whose workers have the context. It goes in a call, as starting a process with
        #: a large argument would hold up the other lanes.
        self._informed: set[int] = set()
        # joblib replaces a worker that has grown by 300 MB, which loses nothing.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs", module="joblib")

    def submit(self, lane: int, work: Task, seconds: float) -> Future[Any]:
        if lane in self._lanes:
            try:
                return self._call(lane, self._lanes[lane][0], work, seconds)
            except loky.BrokenProcessPool:  # It died between two calls.
                self._retire(lane)
        executor = loky.ProcessPoolExecutor(
            1, initializer=_serve, initargs=(os.getpid(),), env=ONE_THREAD
        )
        return self._call(lane, executor, work, seconds)

    def _call(self, lane: int, executor: Any, work: Task, seconds: float) -> Future[Any]:
        context = None if lane in self._informed else self._context
        future: Future[Any] = executor.submit(_advance_in_worker, context, work, seconds)
        self._informed.add(lane)
        self._lanes[lane] = executor, future
        return future

    def collect(self, lane: int, future: Future[Any]) -> Turn:
        try:
            progress: Turn = future.result()
        except loky.BrokenProcessPool as error:
            self._retire(lane)
            raise WorkerDied from error
        if not progress[0]:  # A replaced worker.
            self._informed.discard(lane)
        return progress

    def check(self) -> None:
        pass

    def _retire(self, lane: int) -> None:
        executor, last = self._lanes.pop(lane)
        self._informed.discard(lane)
        # The executor's own thread fails if it is shut down with a call not yet handed over.
        while not (last.running() or last.done()):
            time.sleep(0.001)
        executor.shutdown(kill_workers=True)

    def close(self) -> None:
        for lane in list(self._lanes):
            self._retire(lane)


_context: Context | None = None
# joblib collects garbage every second, and need not walk what the first call has loaded.
_freeze_once = cache(gc.freeze)


def _advance_in_worker(context: Context | None, work: Task, seconds: float) -> Turn:
    global _context
    if (_context := context or _context) is None:
        return [], work
    progress = advance(_context, work, seconds)
    _freeze_once()
    return progress


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # Elsewhere an orphan's parent does not change.
        threading.Thread(target=watch, daemon=True).start()
