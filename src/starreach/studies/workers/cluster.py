"""A worker pool on a Dask cluster, through joblib's back end. It needs no shared disk."""

import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

import joblib

from starreach.base.errors import InputError
from starreach.base.text import warn
from starreach.studies.context import Context
from starreach.studies.workers.pool import Task, Turn, WorkerDied, advance, one_blas_thread

try:
    import distributed
    from distributed.protocol import pickle
except ImportError as error:
    raise InputError(
        "a scheduler needs Dask: install starreach with its `cluster` extra"
    ) from error

#: Without workers, a run warns after the first many seconds and ends after the second. A worker
#: that has died usually restarts before either.
WARN_AFTER, GIVE_UP_AFTER = 5.0, 30.0


class _ContextPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """Takes the context once to each worker, also to those that join or restart later."""

    def __init__(self, context: Context) -> None:
        self.name = f"starreach-{uuid.uuid4().hex}"
        self._pickled = pickle.dumps(context)
        self._copies: dict[int, Context] = {}

    def context(self) -> Context:
        # A model caches graphs and buffers, so each of a worker's threads gets its own.
        thread = threading.get_ident()
        if thread not in self._copies:
            one_blas_thread()
            self._copies[thread] = pickle.loads(self._pickled)
        return self._copies[thread]


def _advance_on_cluster(call: tuple[str, Task, float]) -> Turn:
    name, task, seconds = call
    return advance(distributed.get_worker().plugins[name].context(), task, seconds)


class ClusterPool:
    """The workers of the Dask scheduler at `address`.

    Dask moves a dead worker's calls elsewhere, and gives up on one that keeps killing workers.
    """

    shared = True

    def __init__(self, context: Context, address: str) -> None:
        self._address = address
        with ExitStack() as stack:
            try:
                self._client = distributed.Client(address, set_as_default=False)
                stack.callback(self._client.close)
                # One tuple a call: the back end would scatter a large bare argument to one
                # worker, and lose it with that worker.
                config = joblib.parallel_config(backend="dask", client=self._client)
                with config:
                    self._backend, _ = joblib.parallel.get_active_backend()
                # Two calls a thread hide the round trip.
                self.count: int = 2 * self._backend.effective_n_jobs(-1)
            except (OSError, ValueError) as error:
                cause = str(error).splitlines()[0]
                raise InputError(f"cannot use the Dask scheduler at {address}: {cause}") from error
            plugin = _ContextPlugin(context)
            self._name = plugin.name
            self._client.register_plugin(plugin)
            stack.callback(self._unregister)
            self._backend.start_call()
            stack.callback(self._backend.stop_call)
            self._stack = stack.pop_all()
        self._staffed_at, self._warned = time.monotonic(), False

    def submit(self, slot: int, task: Task, seconds: float) -> Future[Any]:
        # joblib.Parallel never hears of a call that killed its workers, so use the back end itself.
        batch = SimpleNamespace(items=[(_advance_on_cluster, [(self._name, task, seconds)], {})])
        future: Future[Any] = self._backend.submit(batch, callback=lambda _: None)
        return future

    def collect(self, slot: int, future: Future[Any]) -> Turn:
        try:
            answer = future.result()
        except distributed.KilledWorker as error:
            raise WorkerDied from error
        if isinstance(answer, BaseException):  # The call was cancelled.
            raise self._lost()
        progress: Turn = self._backend.retrieve_result_callback(answer)[0]
        return progress

    def check(self) -> None:
        if self._client.status != "running":
            raise self._lost()
        now = time.monotonic()
        if now - self._staffed_at < 1.0:  # Asking takes a round trip.
            return
        try:
            staffed = bool(self._client.nthreads())
        except OSError as error:
            raise self._lost() from error
        empty = f"the Dask cluster at {self._address} has no workers left"
        if staffed:
            self._staffed_at, self._warned = now, False
        elif now - self._staffed_at > GIVE_UP_AFTER and self._warned:
            raise InputError(
                f"{empty}; start some and run the same command, which keeps every finished row"
            )
        elif now - self._staffed_at > WARN_AFTER and not self._warned:
            self._warned = True
            warn(f"{empty}; waiting up to {GIVE_UP_AFTER:g} s for one")

    def _lost(self) -> InputError:
        return InputError(
            f"lost the Dask scheduler at {self._address}; restart it and run the same command, "
            "which keeps every finished row"
        )

    def _unregister(self) -> None:
        if self._client.status == "running":
            with suppress(OSError):
                self._client.unregister_worker_plugin(self._name)

    def close(self) -> None:
        self._stack.close()
