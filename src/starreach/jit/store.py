"""The folder on disk that holds compiled kernels and the summaries of source files.

A file is put in place whole and carries a checksum, so processes and installations can share the
folder. Whatever goes wrong here costs a compilation and nothing more.
"""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

import platformdirs
from numba.core import config

#: Beyond this size, the files that have gone unused for longest are deleted.
MAX_BYTES = 200 * 2**20
#: Even an empty file counts for this much, so that small files cannot pile up.
_LEAST_BYTES = 1024
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folders() -> list[Path]:
    """Return the places where files may be, in the order in which they are tried."""
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR, "starreach")]
    beside_the_code = Path(__file__).parent / "__pycache__"
    # For a user with no home the first is "~/.cache", which would lie in the working folder.
    places = platformdirs.user_cache_path("starreach"), beside_the_code
    return [place / "kernels" for place in places if place.is_absolute()]


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def load(name: str) -> bytes | None:
    """Return what was saved under `name`, or None if it is missing or damaged."""
    for folder in folders():
        with suppress(OSError):
            content = (folder / name).read_bytes()
            payload = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == _checksum(name, payload):
                with suppress(OSError):
                    os.utime(folder / name)  # This marks the file as in use.
                return payload
    return None


def save(name: str, payload: bytes) -> None:
    """Write `payload` to the first folder that takes it, if any does."""
    for folder in folders():
        draft = folder / f"{uuid.uuid4().hex}.draft"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(name, payload) + payload)
            draft.replace(folder / name)
            return
        except OSError:
            with suppress(OSError):
                draft.unlink()


def claim(name: str) -> bool:
    """Create an empty file, and return False if another process has done so already."""
    for folder in folders():
        with suppress(OSError):
            try:
                (folder / name).touch(exist_ok=False)
            except FileExistsError:
                return False
            break
    return True


def prune() -> None:
    """Delete the least recently used files until each folder is within `MAX_BYTES`."""
    for folder in folders():
        with suppress(OSError):  # Another process may be pruning too.
            files = [(path.stat(), path) for path in folder.iterdir() if path.suffix != ".lock"]
            total = 0
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                total += max(status.st_size, _LEAST_BYTES)
                if total > MAX_BYTES:
                    path.unlink()
