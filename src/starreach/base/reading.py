"""What all readers of users' files share, and the one reader of their arrays and numpy's files.

`reading` turns whatever goes wrong with a file into one line that names it, and `check_size`
refuses a file before it is unpacked. `base.audio` and `base.tables` build on both. Nothing here
unpickles.
"""

import os
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError, UnsupportedError

#: The default limit on the size of a file's content once it is decompressed or decoded.
MAX_BYTES = 2**31


def check_size(size: int, max_bytes: int) -> None:
    """Refuse content that takes `size` bytes in memory, if that is more than `max_bytes`."""
    if size > max_bytes:
        raise UnsupportedError(
            f"the data unpacks to more than the limit of {max_bytes / 2**20:g} MiB; "
            "divide it, or raise max_bytes= in load_dataset"
        )


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Check that a file or folder is there, and put its name before any error in reading it.

    Raises:
        InputError: The path is missing or unreadable, or the block raised this error.
    """
    path = Path(path)
    try:
        if not (path.is_file() or path.is_dir()):
            raise InputError("no such file or folder")
        yield path
    except InputError as error:
        # An inner reader may have named this file, or one inside this folder.
        if not str(error).startswith((f"{path}: ", f"{path} is ", f"{path}{os.sep}")):
            error.args = (f"{path}: {error}",)
        raise
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror or error}") from error


@contextmanager
def damaged(kind: str) -> Iterator[None]:
    """Surround a library's parser, which may raise anything on bytes that it does not expect."""
    try:
        yield
    except (InputError, PermissionError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise InputError(f"it is damaged or not {kind} ({cause})") from error


def real_array(
    values: ArrayLike, name: str, ndim: int | None = None, *, infinite: bool = False
) -> Floats:
    """Copy a user's array or tensor as float64, so that a later change to it changes nothing.

    Args:
        values: What the user passed.
        name: What messages call it.
        ndim: The number of axes that it must have, if that matters.
        infinite: Whether an entry may be infinite. None may be NaN.
    """
    try:
        if "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor):
            tensor = cast(Any, values).detach().cpu()
            values = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
        array = np.asarray(values).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of real numbers") from error
    if ndim is not None and array.ndim != ndim:
        raise InputError(f"{name} must have {ndim} axes, but its shape is {list(array.shape)}")
    if np.isnan(array).any() if infinite else not np.isfinite(array).all():
        raise InputError(f"{name} holds a NaN{'' if infinite else ' or an infinite value'}")
    return array


def read_npy(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> Array:
    """Read the array of an .npy file."""
    with reading(path) as path, damaged("an .npy file"), path.open("rb") as file:
        check_size(path.stat().st_size, max_bytes)
        return _parse(file, "the array")


class NpzArchive(Mapping[str, Array]):
    """The arrays of an open .npz file by name. Each is decompressed when it is asked for."""

    def __init__(self, archive: zipfile.ZipFile, max_bytes: int) -> None:
        self._archive, self._max_bytes = archive, max_bytes
        self._members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        self._unpacked: set[str] = set()
        self._size = 0

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> Array:
        if name not in self._unpacked:
            self._size += self.size(name)
            self._unpacked.add(name)
        check_size(self._size, self._max_bytes)
        with damaged("an .npz file"), self._archive.open(self._members[name]) as file:
            return _parse(file, name)

    def size(self, name: str) -> int:
        """Return the bytes that an array declares. zipfile never gives more than those."""
        return self._members[name].file_size

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return an array's shape from its header, or None if the member cannot be loaded."""
        npy = np.lib.format
        with damaged("an .npz file"), self._archive.open(self._members[name]) as file:
            try:
                old = npy.read_magic(file) == (1, 0)
                header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                shape, _, dtype = header(file)
            except ValueError:
                return None
        return None if dtype.hasobject else shape


@contextmanager
def open_npz(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> Iterator[NpzArchive]:
    """Open an .npz file. Any `InputError` inside the block gets the file's name before it.

    Args:
        path: The file.
        max_bytes: The limit on the decompressed size of all the arrays that are asked for.
    """
    with reading(path) as path:
        with damaged("an .npz file"):
            archive = zipfile.ZipFile(path)
        with archive:
            yield NpzArchive(archive, max_bytes)


def read_arrays(path: str | os.PathLike[str], *names: str) -> list[Array]:
    """Read the named arrays of an .npz file.

    Where one name is asked for, the file may also be an .npy file, or hold one array of any name.

    Raises:
        InputError: The file is damaged, holds pickled objects or lacks one of the arrays.
    """
    if len(names) == 1 and Path(path).suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
        return [read_npy(path)]
    with open_npz(path) as archive:
        if len(names) == len(archive) == 1:
            return list(archive.values())
        if missing := [name for name in names if name not in archive]:
            found = ", ".join(list(archive)[:12]) or "none"
            raise InputError(f"no array is called {missing[0]} (found: {found})")
        return [archive[name] for name in names]


def _parse(file: IO[bytes], name: str) -> Array:
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"{name} holds pickled objects, which are never loaded; save sequences padded to one "
            "length with `lengths`, and names with dtype=str"
        ) from error
    return array
