"""Writing files without losing any: the one atomic write, and the one guard before it.

Whatever writes to a path that the user chose calls `check_replaceable` before it does any work,
and `write_atomically` when the content is ready.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from starreach.base.errors import InputError

DRAFT_PREFIX = ".partial-"
"""How the name of a file that is still being written begins. A killed process may leave one."""


def write_atomically(
    path: str | Path, content: str | bytes | Iterable[bytes], *, sync: bool = True
) -> None:
    """Write a file so that it holds either its old content or all of the new, at every moment.

    A symbolic link is followed, and a replaced file keeps its permissions. A device or a pipe,
    such as /dev/stdout, is written to directly.

    Args:
        path: The file. Its folder must exist.
        content: Text, which is written as UTF-8 with its line ends unchanged, or bytes, whole or
            in parts.
        sync: Whether to wait until the content is on the disk, so that it outlasts a power cut.

    Raises:
        OSError: The file cannot be written. It is then as it was.
    """
    content = content.encode() if isinstance(content, str) else content
    parts = [content] if isinstance(content, bytes) else content
    if Path(path).exists() and not Path(path).is_file():
        with open(path, "wb") as file:
            file.writelines(parts)
        return
    target = Path(path).resolve()
    draft = target.with_name(DRAFT_PREFIX + os.urandom(8).hex())
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.filename == str(draft):  # The user knows the file by the name that they gave.
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def check_replaceable(
    path: str | Path, kind: str, is_own: Callable[[Path], bool], inputs: Iterable[object] = ()
) -> None:
    """Refuse an output path at which writing would lose something.

    A path is free if nothing is there, or an empty file, or an earlier output of the same kind.

    Args:
        path: The file that is about to be written.
        kind: What is written, for the message, such as "a plot by starreach".
        is_own: Tells from the content of an existing file whether it is of that kind. A file on
            which it raises `ValueError` is not.
        inputs: What the command reads. Anything that is not a path, such as an array or None, is
            passed over, so that arguments can be handed in as they came.

    Raises:
        InputError: The path is a folder, an input under any of its names, a read-only file or a
            file of another kind, or its folder does not exist.
    """
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not path.is_file():
        return
    for source in inputs:
        if isinstance(source, str | Path) and os.path.exists(source) and path.samefile(source):
            raise InputError(f"{path} is an input, which is never overwritten; choose another name")
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only; choose another name")
    try:
        replaceable = path.stat().st_size == 0 or is_own(path)
    except ValueError:
        replaceable = False
    if not replaceable:
        raise InputError(f"{path} exists and is not {kind}; choose another name, or remove it")


def head(path: Path, size: int = 4096) -> bytes:
    """Return the first bytes of a file, by which most kinds of output are recognised."""
    with path.open("rb") as file:
        return file.read(size)
