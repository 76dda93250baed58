"""Clocks that leave out one-off costs, and deadlines on them.

A query's clock stands still during compilation and set-up, such as imports and lowering. The clock
behind `limit` stands still during compilation alone.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _Clock(threading.local):
    depth = 0
    since = 0.0
    total = 0.0
    end = math.inf

    def stop(self) -> None:
        if self.depth == 0:
            self.since = time.perf_counter()
        self.depth += 1

    def resume(self) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.total += time.perf_counter() - self.since

    def now(self) -> float:
        return (self.since if self.depth else time.perf_counter()) - self.total


_query, _whole = _Clock(), _Clock()


def stop() -> None:
    """Stop this thread's clocks for compilation, until the matching `resume`."""
    _query.stop()
    _whole.stop()


def resume() -> None:
    _query.resume()
    _whole.resume()


@contextmanager
def paused() -> Iterator[None]:
    """Leave a one-off cost, such as an import, out of every query's time."""
    _query.stop()
    try:
        yield
    finally:
        _query.resume()


def now() -> float:
    """Read this thread's query clock, in seconds."""
    return _query.now()


def now_with_set_up() -> float:
    """Read the clock that leaves out compilation alone."""
    return _whole.now()


@contextmanager
def limit(seconds: float) -> Iterator[None]:
    """After this long in the block, set-up included, `check` raises and every deadline passes."""
    outer, _whole.end = _whole.end, min(_whole.end, _whole.now() + seconds)
    try:
        yield
    finally:
        _whole.end = outer


def check() -> None:
    """Raise `TimeoutError` if the enclosing `limit` has passed. Long loops of set-up call this."""
    if _whole.now() >= _whole.end:
        raise TimeoutError("the time is up")


class Deadline:
    """The moment `seconds` from now, or the end of the enclosing `limit`."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._end = now() + seconds

    @property
    def left(self) -> float:
        return max(min(self._end - now(), _whole.end - _whole.now()), 0.0)

    @property
    def passed(self) -> bool:
        return self.left <= 0

    def share(self, fraction: float) -> "Deadline":
        """Return an earlier deadline, which takes this fraction of the time left."""
        return Deadline(self.left * fraction)
