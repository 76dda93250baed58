"""Compiled kernels on disk: one file for each kernel and signature, named by a hash of content.

No path or date enters a name, so installations with the same source share their files. A file is
put in place whole and carries a checksum. Whatever goes wrong here costs a compilation, no more.
"""

import hashlib
import os
import pickle
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
from numba.core import config
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps

from starreach.jit.sources import stamp

#: Beyond this, the files that have gone unused for longest are deleted.
MAX_BYTES = 200 * 2**20
#: How long to wait for another process that is compiling the same kernel.
_PATIENCE_SECONDS = 180
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def keep_on_disk(dispatcher: Any) -> None:
    """Give a numba function this cache in place of numba's, which is keyed by one file's path."""
    cache = dispatcher._cache = _KernelCache(dispatcher.py_func)
    build = dispatcher.compile

    def build_and_unlock(signature: Any) -> Any:
        with global_compiler_lock, cache.locks:
            return build(signature)

    dispatcher.compile = build_and_unlock


class _KernelCache(NullCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        self.function = function
        #: Held from a miss until the build is stored or has failed.
        self.locks = ExitStack()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        name = self._name(signature, context.codegen())
        payload = _load(name)
        if payload is None:
            self._wait_for_turn(name)
            payload = _load(name)
        if payload is not None:
            with suppress(Exception):  # such as a class that has moved since it was pickled
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, built: Any) -> None:
        if not built.library.has_dynamic_globals:  # addresses, which only this process can use
            _store(self._name(signature, built.codegen), dumps(built._reduce()))

    def _wait_for_turn(self, name: str) -> None:
        """Let one process compile while the others wait for its file."""
        import filelock

        for folder in _folders():
            with suppress(OSError, NotImplementedError):
                folder.mkdir(parents=True, exist_ok=True)
                # Kernels share 256 locks, so that lock files do not pile up.
                lock = filelock.FileLock(folder / f"{name[-2:]}.lock", timeout=_PATIENCE_SECONDS)
                with suppress(filelock.Timeout):
                    self.locks.enter_context(lock)
                return

    def _name(self, signature: Any, codegen: Any) -> str:
        function = self.function
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        key = (
            (function.__module__, function.__qualname__, function.__code__.co_firstlineno),
            dumps(closure) if closure else None,
            [_describe(argument) for argument in signature],
            (sys.version, np.__version__, numba.__version__, llvmlite.__version__),
            (codegen.magic_tuple(), config.BOUNDSCHECK, repr(config.OPT)),
        )
        return f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"


def _describe(argument: Any) -> object:
    """A numba type in full: its name leaves out a named tuple's fields and an enum's values."""
    origin = getattr(getattr(argument, "instance_class", None), "__module__", None)
    members = [_describe(member) for member in getattr(argument, "types", ())]
    return str(argument), origin and stamp(origin), members


def _folders() -> list[Path]:
    """Where files may be, in the order in which they are tried."""
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR, "starreach")]
    beside_the_code = Path(__file__).parent / "__pycache__"
    # For a user with no home the first is "~/.cache", which would lie in the working folder.
    places = platformdirs.user_cache_path("starreach"), beside_the_code
    return [place / "kernels" for place in places if place.is_absolute()]


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _load(name: str) -> bytes | None:
    for folder in _folders():
        path = folder / f"{name}.kernel"
        with suppress(OSError):
            content = path.read_bytes()
            payload = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == _checksum(name, payload):
                with suppress(OSError):
                    os.utime(path)  # marks it as in use
                return payload
    return None


def _store(name: str, payload: bytes) -> None:
    for folder in _folders():
        draft = folder / f"draft-{uuid.uuid4().hex}.kernel"
        try:
            draft.write_bytes(_checksum(name, payload) + payload)
            draft.replace(folder / f"{name}.kernel")
        except OSError:
            with suppress(OSError):
                draft.unlink()
        else:
            _prune(folder)
            return


def _prune(folder: Path) -> None:
    with suppress(OSError):  # another process may be pruning too
        files = [(path.stat(), path) for path in folder.glob("*.kernel")]
        total = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total += status.st_size
            if total > MAX_BYTES:
                path.unlink()
