"""Threads for the trees that run in kernels and processes for the others, made on demand."""

from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any

from starreach.base.threads import ONE_THREAD

#: A worker process ends after this long without a turn.
IDLE_SECONDS = 10


class Pools(ExitStack):
    def __init__(self, jobs: int) -> None:
        super().__init__()
        self._jobs = jobs

    def __exit__(self, kind: type[BaseException] | None, *rest: Any) -> bool | None:
        if kind is not None:  # The processes may be broken, or busy with turns that nobody wants.
            _processes.cache_clear()
        return super().__exit__(kind, *rest)

    @cached_property
    def threads(self) -> Executor:
        return self.enter_context(ThreadPoolExecutor(self._jobs))

    @property
    def processes(self) -> Executor:
        return _processes(self._jobs)

    def has_processes(self) -> bool:
        """Starts them without waiting: a turn sent before one is up would end past its deadline."""
        return self._greeting.done()

    @cached_property
    def _greeting(self) -> Future[int]:
        try:
            return self.processes.submit(int)
        except BrokenExecutor:  # A worker died since the last query.
            _processes.cache_clear()
            return self.processes.submit(int)


@lru_cache(1)
def _processes(jobs: int) -> Executor:
    """Kept for the next query. loky's shared pool would break the caller's `joblib.Parallel`."""
    from joblib.externals import loky

    processes: Executor = loky.ProcessPoolExecutor(
        jobs,
        timeout=IDLE_SECONDS,
        initializer=import_module,
        initargs=(f"{__package__}.trees",),
        env=ONE_THREAD,
    )
    return processes
