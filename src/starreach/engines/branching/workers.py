"""The worker pools of one search, which are made on demand.

Strategies that run in kernels release the interpreter's lock, and get threads. The others get
processes, which are kept for the next query. A process that dies costs only time, and Ctrl-C
reaches the parent alone, which ends the workers.
"""

import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from importlib import import_module
from typing import Any

from starreach.base.threads import ONE_THREAD

#: A worker process ends after this long without a task.
IDLE_SECONDS = 10


def _block_ctrl_c() -> None:
    """Block SIGINT in this thread. The processes that it starts inherit that from birth."""
    if hasattr(signal, "pthread_sigmask"):
        # Each of these unblocks the signal when it starts, so they must start first.
        for package in ("multiprocessing", "joblib.externals.loky.backend"):
            import_module(f"{package}.resource_tracker").ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows cannot block it.
    for strategy in ("hyperplanes.splitting", "relu_splitting_lp"):
        import_module(f"{__package__}.{strategy}")


class _SearchProcesses(Executor):
    """A pool of our own, since loky's shared one would break the caller's `joblib.Parallel`.

    A thread starts the processes, because Ctrl-C could stop the main thread halfway through that.
    """

    def __init__(self, jobs: int) -> None:
        from joblib.externals import loky

        self._starter = ThreadPoolExecutor(1, initializer=_block_ctrl_c)
        self._pool = loky.ProcessPoolExecutor(
            jobs, timeout=IDLE_SECONDS, initializer=_prepare_worker, env=ONE_THREAD
        )

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        """Submit a task. If the pool is broken, the future says so."""
        submitted = self._starter.submit(self._pool.submit, function, *arguments)
        return submitted if submitted.exception() else submitted.result()

    def kill(self) -> None:
        self._starter.submit(self._pool.shutdown, kill_workers=True).result()


_kept: dict[int, _SearchProcesses] = {}


class WorkerPools(ExitStack):
    """A context that offers `jobs` threads and as many processes."""

    def __init__(self, jobs: int) -> None:
        super().__init__()
        self._jobs = jobs
        #: Once a process has died, the rest of this search does without processes.
        self.broken = False

    def __exit__(self, kind: type[BaseException] | None, *rest: Any) -> bool | None:
        if (kind is not None or self.broken) and self._jobs in _kept:
            _kept.pop(self._jobs).kill()
        return super().__exit__(kind, *rest)

    @cached_property
    def threads(self) -> Executor:
        return self.enter_context(ThreadPoolExecutor(self._jobs))

    @property
    def processes(self) -> Executor:
        if self._jobs not in _kept:
            _kept[self._jobs] = _SearchProcesses(self._jobs)
        return _kept[self._jobs]

    def has_processes(self) -> bool:
        """Start the processes without waiting, and say whether one is ready.

        A task that was sent before then would end long past its deadline.
        """
        if self._first_task.done() and self._first_task.exception():
            self.broken = True
        return self._first_task.done() and not self.broken

    @cached_property
    def _first_task(self) -> Future[int]:
        task = self.processes.submit(int)
        if task.done() and isinstance(task.exception(), BrokenExecutor):
            _kept.pop(self._jobs).kill()  # A worker has died since the last query.
            task = self.processes.submit(int)
        return task
