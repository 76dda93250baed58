"""Lets a command survive a crash in native code, without importing everything twice.

A worker process would keep a crash from ending the run, but it has to import the libraries and load
the model again, which doubles the time of a short run. So the program forks before its first heavy
import, and the child does all the work by itself. Only if a signal kills that child does the parent
run the command again, with workers. That run resumes from the results folder, and the query that
crashes gets an error row.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from starreach.cli.terminal import complain

INTERRUPTED = "interrupted: with the same --out, the same command goes on from here"
#: A child inside a compiled kernel cannot stop by itself. After this many seconds it is killed.
_GRACE_SECONDS = 2
_SHOW_CURSOR = "\x1b[?25h\n"


def supervised(command: Callable[[], int]) -> int | None:
    """Run a command in a forked child, and wait for it.

    Returns:
        The command's exit status, both in the child and in the parent, so that each leaves through
        Python's ordinary exit. The parent gets None if the child was killed by a signal.
    """
    lifeline, held_by_parent = os.pipe()
    if (child := os.fork()) == 0:
        os.close(held_by_parent)
        # Ctrl-C reaches both processes. The parent passes it on, so that the child sees it once.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, _interrupt)
        threading.Thread(target=_exit_with_parent, args=[lifeline], daemon=True).start()
        return command()
    interrupted = False

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, number)

    def pass_on(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
        signal.alarm(_GRACE_SECONDS)
        send(signal.SIGUSR1)

    before = signal.getsignal(signal.SIGINT)
    if before is not signal.SIG_IGN:  # A shell's background job is meant to outlive Ctrl-C.
        signal.signal(signal.SIGINT, pass_on)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(0)
    signal.signal(signal.SIGINT, before)
    if status >= 0:
        return status
    if sys.stderr.isatty():  # The progress bar had no chance to clean up.
        sys.stderr.write(_SHOW_CURSOR)
    if interrupted:
        complain(INTERRUPTED)
        return 130
    return None


def _interrupt(*_: object) -> NoReturn:
    # Inside one of LLVM's callbacks, Python would print the exception and carry on.
    sys.unraisablehook = lambda _: None
    raise KeyboardInterrupt


def _exit_with_parent(lifeline: int) -> NoReturn:
    os.read(lifeline, 1)  # Nothing is ever written, so this returns when the parent ends.
    os._exit(1)
