"""Runs each sample's task, in this process or in a pool of workers that may die.

A pool has numbered slots, each of which runs one call at a time, so a death has one suspect. Calls
are short, so that rows come back as they finish. After a death the suspect task goes on with one
query in each call, which finds the query at fault.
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

from threadpoolctl import threadpool_limits

from starreach.base import clock
from starreach.base.threads import ONE_THREAD
from starreach.studies.context import Context

#: A call to a worker starts no new query after this many seconds.
SLICE = 0.1


class Task(Protocol):
    """What is left to do for one sample. It travels to a worker and back."""

    @property
    def done(self) -> bool: ...

    def step(self, context: Context) -> list[Any]:
        """Answer the next query, and give a `Result` for each row that it settles.

        A task on a piece of a recording gives a `PieceResult` instead.
        """

    def fail(self, context: Context, message: str) -> list[Any]:
        """Give the next query up, with an error row."""


#: What one call to a worker returns: the results so far, and the rest of the task.
Turn = tuple[list[Any], Task]


class WorkerDied(Exception):
    """A worker crashed or was killed while it had a call."""


class WorkerPool(Protocol):
    """Workers on this machine or on a cluster, behind `count` slots."""

    count: int
    #: Whether one death can take several slots' calls with it.
    shared: bool

    def submit(self, slot: int, task: Task, seconds: float) -> Future[Any]:
        """Have a worker `advance` the task for about this many seconds."""

    def collect(self, slot: int, future: Future[Any]) -> Turn:
        """The result of a finished call. Raises WorkerDied, after which the slot works again."""

    def check(self) -> None:
        """Raise if calls can no longer finish."""

    def close(self) -> None: ...


def advance(context: Context, task: Task, seconds: float) -> Turn:
    """Answer one query of the task, and then more until the seconds have passed."""
    end = time.perf_counter() + seconds
    results = task.step(context)
    while not task.done and time.perf_counter() < end:
        results += task.step(context)
    return results, task


def one_blas_thread() -> Any:
    """Limit BLAS to one thread, for good or as a context manager.

    Small products run faster that way, and a query's time does not depend on `jobs`.
    """
    with clock.paused():
        # The limit reaches only libraries that are loaded, and the engines load scipy's.
        import starreach.engines.decide  # noqa: F401

        return threadpool_limits(1)


def run_here(context: Context, tasks: Iterable[Task]) -> Generator[Any]:
    """Run the tasks one after another in this process, and yield their results."""
    with one_blas_thread():
        for task in tasks:
            while not task.done:
                yield from task.step(context)


def run_on(pool: WorkerPool, context: Context, tasks: Iterable[Task]) -> Generator[Any]:
    """Run the tasks in a pool, yield their results as they finish, and close the pool.

    A query during which a worker dies twice becomes an error row, and the rest go on. `tasks`
    is asked again after each result, so it may have more once it has had none.
    """
    waiting = iter(tasks)
    running: dict[Future[Any], tuple[int, Task, bool]] = {}
    deferred: list[Task] = []

    def start(slot: int, task: Task | None, suspect: bool) -> None:
        if task is None or task.done:
            task, suspect = next(waiting, None), False
        if task is not None:
            running[pool.submit(slot, task, 0.0 if suspect else SLICE)] = slot, task, suspect

    with closing(pool):
        while True:
            for slot in set(range(pool.count)) - {slot for slot, *_ in running.values()}:
                # A task that is tried alone must have the worker to itself.
                if not (pool.shared and any(suspect for *_, suspect in running.values())):
                    start(slot, None, False)
            if not (running or deferred):
                break
            if not running:
                start(0, deferred.pop(), True)
            finished, _ = wait(running, timeout=1.0, return_when=FIRST_COMPLETED)
            pool.check()
            for future in finished:
                slot, task, suspect = running.pop(future)
                rest: Task | None
                try:
                    results, rest = pool.collect(slot, future)
                except WorkerDied:
                    message = "the worker process died: it crashed or ran out of memory"
                    results = task.fail(context, message) if suspect else []
                    rest, suspect = task, not suspect
                    if pool.shared and not task.done:
                        # Any call on that worker may be at fault, so each is tried alone, last.
                        deferred.append(task)
                        rest = None
                if rest is not None and not rest.done:
                    start(slot, rest, suspect)
                yield from results


class ProcessPool:
    """One of joblib's process executors for each slot, so that a death stops no other slot."""

    shared = False

    def __init__(self, context: Context, count: int) -> None:
        self.count, self._context = count, context
        self._executors: dict[int, tuple[Any, Future[Any]]] = {}
        #: The slots whose workers have the context. It goes in a call, as starting a process with
        #: a large argument would hold up the other slots.
        self._informed: set[int] = set()
        # joblib replaces a worker that has grown by 300 MB, which loses nothing.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs", module="joblib")

    def submit(self, slot: int, task: Task, seconds: float) -> Future[Any]:
        from joblib.externals import loky

        if slot in self._executors:
            try:
                return self._call(slot, self._executors[slot][0], task, seconds)
            except loky.BrokenProcessPool:  # It died between two calls.
                self._retire(slot)
        executor = loky.ProcessPoolExecutor(
            1, initializer=_serve, initargs=(os.getpid(),), env=ONE_THREAD
        )
        return self._call(slot, executor, task, seconds)

    def _call(self, slot: int, executor: Any, task: Task, seconds: float) -> Future[Any]:
        context = None if slot in self._informed else self._context
        future: Future[Any] = executor.submit(_advance_in_worker, context, task, seconds)
        self._informed.add(slot)
        self._executors[slot] = executor, future
        return future

    def collect(self, slot: int, future: Future[Any]) -> Turn:
        from joblib.externals import loky

        try:
            progress: Turn = future.result()
        except loky.BrokenProcessPool as error:
            self._retire(slot)
            raise WorkerDied from error
        if not progress[0]:  # joblib has replaced the worker, so it needs the context again.
            self._informed.discard(slot)
        return progress

    def check(self) -> None:
        """A local worker that dies is replaced, so calls can always finish."""

    def _retire(self, slot: int) -> None:
        executor, last = self._executors.pop(slot)
        self._informed.discard(slot)
        # The executor's own thread fails if it is shut down with a call not yet handed over.
        while not (last.running() or last.done()):
            time.sleep(0.001)
        executor.shutdown(kill_workers=True)

    def close(self) -> None:
        for slot in list(self._executors):
            self._retire(slot)


_context: Context | None = None
# joblib collects garbage every second, and need not walk what the first call has loaded.
_freeze_once = cache(gc.freeze)


def _advance_in_worker(context: Context | None, task: Task, seconds: float) -> Turn:
    global _context
    if (_context := context or _context) is None:
        return [], task
    progress = advance(_context, task, seconds)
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
