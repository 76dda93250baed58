"""A clock that stands still during start-up and compilation, and deadlines on it."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _Pauses(threading.local):
    depth = 0
    since = 0.0
    total = 0.0


_pauses = _Pauses()


def stop() -> None:
    """Stop this thread's clock until the matching `resume`."""
    if _pauses.depth == 0:
        _pauses.since = time.perf_counter()
    _pauses.depth += 1


def resume() -> None:
    _pauses.depth -= 1
    if _pauses.depth == 0:
        _pauses.total += time.perf_counter() - _pauses.since


@contextmanager
def paused() -> Iterator[None]:
    """Leave a one-off cost, such as an import, out of every query's time."""
    stop()
    try:
        yield
    finally:
        resume()


def now() -> float:
    return (_pauses.since if _pauses.depth else time.perf_counter()) - _pauses.total


class Deadline:
    """The moment `seconds` from now."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._end = now() + seconds

    @property
    def left(self) -> float:
        return max(self._end - now(), 0.0)

    @property
    def passed(self) -> bool:
        return now() >= self._end

    def share(self, fraction: float) -> "Deadline":
        """An earlier deadline, which takes this fraction of the time left."""
        return Deadline(self.left * fraction)
