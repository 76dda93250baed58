"""Keeps compiled kernels on disk, one file for each kernel and signature.

numba's own cache is keyed by the path and date of a single file, so it misses an edit to a callee.
Here the key is a hash of all the code that a kernel depends on (`sources`). No path, date or line
number enters it, so installations with the same code share their files.
"""

import hashlib
import pickle
import sys
from contextlib import ExitStack, suppress
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import config
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps

from starreach.jit import notice, store
from starreach.jit.sources import ordinal, stamp

#: A process waits this long for another that is compiling the same kernel.
_PATIENCE_SECONDS = 180


def keep_on_disk(dispatcher: Any) -> None:
    """Give a numba function this cache in place of numba's."""
    cache = dispatcher._cache = _KernelCache(dispatcher.py_func)
    build = dispatcher.compile

    def build_and_unlock(signature: Any) -> Any:
        with global_compiler_lock, cache.during_miss:
            return build(signature)

    dispatcher.compile = build_and_unlock


class _KernelCache(NullCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        self.function = function
        #: The lock and the notice last from a miss until the build is stored or has failed.
        self.during_miss = ExitStack()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        name = self._name(signature, context.codegen())
        payload = store.load(name)
        if payload is None:
            self.during_miss.enter_context(notice.compiling())
            self._wait_for_turn(name)
            payload = store.load(name)
        if payload is not None:
            with suppress(Exception):  # A class may have moved since it was pickled.
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, built: Any) -> None:
        if not built.library.has_dynamic_globals:  # Those are addresses in this process.
            store.save(self._name(signature, built.codegen), dumps(built._reduce()))
            store.prune()

    def _wait_for_turn(self, name: str) -> None:
        """Let one process compile while the others wait for its file."""
        import filelock

        for folder in store.folders():
            with suppress(OSError, NotImplementedError):
                folder.mkdir(parents=True, exist_ok=True)
                # Kernels share 256 locks, so that lock files do not pile up.
                path = folder / f"{name.removesuffix('.kernel')[-2:]}.lock"
                with suppress(filelock.Timeout):
                    self.during_miss.enter_context(filelock.FileLock(path, _PATIENCE_SECONDS))
                return

    def _name(self, signature: Any, codegen: Any) -> str:
        function = self.function
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        key = (
            (function.__module__, function.__qualname__, ordinal(function)),
            dumps(closure) if closure else None,
            [_describe(argument) for argument in signature],
            (sys.version, np.__version__, numba.__version__, llvmlite.__version__),
            (codegen.magic_tuple(), config.BOUNDSCHECK, repr(config.OPT)),
        )
        return f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.kernel"


def _describe(argument: Any) -> object:
    """Describe a numba type in full. Its name omits a named tuple's fields and an enum's values."""
    origin = getattr(getattr(argument, "instance_class", None), "__module__", None)
    members = [_describe(member) for member in getattr(argument, "types", ())]
    return str(argument), origin and stamp(origin), members
