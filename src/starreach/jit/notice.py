"""Tells the user, once in a run, that kernels are being compiled.

The notice is a warning of the logger `starreach.jit`, which Python prints on stderr unless the
program has set up logging in another way.
"""

import hashlib
import logging
import multiprocessing
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from starreach.jit import store

#: The notice appears once a process has spent this long on compilation in all.
NOTICEABLE_SECONDS = 1.5
TEXT = "starreach: compiling kernels, which can take a minute or two; later runs reuse them"

_spent = 0.0
_shown = False


@contextmanager
def compiling() -> Iterator[None]:
    """Mark a block in which this process compiles a kernel, or waits for another to do so."""
    global _spent
    timer, began = threading.Timer(NOTICEABLE_SECONDS - _spent, _show), time.perf_counter()
    timer.daemon = True
    if not _shown:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _spent += time.perf_counter() - began


def _show() -> None:
    global _shown
    # Workers inherit this random key from the process that started them, so it names the run.
    run = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:32]
    if not _shown and store.claim(f"{run}.notice"):
        logging.getLogger(__package__).warning(TEXT)
    _shown = True
