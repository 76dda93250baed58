"""MATLAB files: cell arrays of features × time, as NNV's users keep them.

scipy parses the file. This module turns its variables into the named arrays that `arrays` reads.
"""

import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.errors import InputError, UnsupportedError
from starreach.base.reading import damaged
from starreach.datasets.arrays import find_parts, from_parts
from starreach.datasets.dataset import Dataset
from starreach.datasets.options import ReadOptions

# The types of data elements in a level 5 MAT-file.
_MATRIX, _COMPRESSED = 14, 15
_PLAIN = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_MAX_NESTING = 16


def read_mat(path: Path, options: ReadOptions) -> Dataset:
    """Read a file of MATLAB's version 7 or older. Numbered labels count from 1 there."""
    from scipy.io import matlab

    options.check_size(path.stat().st_size)
    with damaged("a MATLAB file"):
        version = matlab.matfile_version(path)[0]
        if version == 2:
            raise UnsupportedError("this is a version 7.3 file; save it again with '-v7'")
        if version == 1:
            _check_elements(memoryview(path.read_bytes()), options)
        loaded: dict[str, Any] = dict(matlab.loadmat(path))
    objects = [name for name, value in loaded.items() if isinstance(value, matlab.MatlabOpaque)]
    named = {k: v for k, v in loaded.items() if k not in objects and not k.startswith("__")}
    # A variable that was set to [] is not there.
    empty = [name for name, value in named.items() if 0 in value.shape]
    found = find_parts({k: _count(v) for k, v in named.items() if k not in empty}, options)
    found.unused.extend(objects + empty)
    names = found.known
    if objects and not {"y", "targets"} & set(names):
        raise UnsupportedError(
            "it holds a categorical, string or table, which only MATLAB can read; save the labels "
            "as double(Y) or cellstr(Y)"
        )
    parts = {part: _plain(named[name]) for part, name in names.items() if part != "x"}
    y = parts.get("y", parts.get("targets"))
    if isinstance(y, list) and (blank := [i for i, cell in enumerate(y) if cell.size == 0]):
        raise InputError(f"sample {blank[0]} has no label")
    parts["x"] = _sequences(named[names["x"]], y)
    if isinstance(y, np.ndarray) and y.ndim == 2 and len(y) != len(parts["x"]):
        parts["y" if "y" in parts else "targets"] = y = y.T
    counted_from_1 = (
        isinstance(y, np.ndarray)
        and y.dtype.kind in "iuf"
        and y.size == len(parts["x"])
        and np.isin(y, np.arange(1, 10_000)).all()
    )
    if counted_from_1 and "y" in parts and not options.numbers_are_targets:
        labels = parts["y"].astype(np.int64)
        parts.setdefault("class_names", np.arange(1, labels.max() + 1))
        parts["y"] = labels - 1
    values = {name: _plain(named[name]) for name in found.extras.values()}
    values |= {names.setdefault(part, f"<{part}>"): value for part, value in parts.items()}
    return from_parts(found, values.__getitem__, options)


def _count(value: Any) -> int | None:
    """Count the samples of a cell array or a vector. A matrix may have them on either axis."""
    if not isinstance(value, np.ndarray):
        return None
    return value.size if value.dtype == object or value.size == max(value.shape) else None


def _sequences(x: Any, y: Any) -> Any:
    """Arrange cells, or an array with a label in `y` for each sample, with time first."""
    if not isinstance(x, np.ndarray) or x.dtype.names:
        raise InputError("the sequences must be a cell array of features × time matrices")
    if x.dtype == object:
        cells = [np.asarray(cell) for cell in x.ravel(order="F")]
        # trainnet takes time × features, which shows where only the numbers of rows differ.
        rows_differ = len({cell.shape[:1] for cell in cells}) > 1
        if rows_differ and len({cell.shape[1:] for cell in cells}) == 1:
            return cells
        return [cell.T for cell in cells]
    counts = np.shape(y) if isinstance(y, np.ndarray) else ()
    first, last = x.shape[0] in counts, x.shape[-1] in counts
    if first == last:
        raise InputError(
            f"the labels do not tell which axis of the {list(x.shape)} array holds the samples; "
            "save a cell array of features × time matrices"
        )
    return x if first else x.T


def _plain(value: Any) -> Any:
    """Turn cells of text or of single numbers into one array, and other cells into a list."""
    if not isinstance(value, np.ndarray):  # a sparse matrix, such as one-hot labels
        value = value.toarray()
    if value.dtype != object:
        return value.ravel() if value.ndim == 2 and 1 in value.shape else value
    cells = [np.asarray(cell) for cell in value.ravel(order="F")]
    if all(cell.size == 1 for cell in cells):
        return np.array([cell.item() for cell in cells])
    return [cell.T for cell in cells]


def _check_elements(content: memoryview, options: ReadOptions) -> None:
    """Walk the file's tags first: scipy trusts them, with no limit on what it inflates."""
    order = "<" if bytes(content[126:128]) == b"IM" else ">"
    inflated = 0

    def walk(block: memoryview, depth: int) -> None:
        nonlocal inflated
        at = 0
        while at < len(block):
            kind, size = struct.unpack_from(order + "II", block, at)
            if kind >> 16:  # a small element, which keeps its data inside the tag
                kind, size = kind & 0xFFFF, 0
            body = block[at + 8 : at + 8 + size]
            at += 8 + size + (0 if kind == _COMPRESSED else -size % 8)
            if len(body) < size:
                raise ValueError("it ends early")
            if kind == _COMPRESSED and depth == 0:
                tag = zlib.decompressobj().decompress(body, 8)
                size = 8 + struct.unpack(order + "II", tag)[1]
                inflated += size
                options.check_size(inflated)
                walk(memoryview(zlib.decompressobj().decompress(body, size)), 1)
            elif kind == _MATRIX and depth < _MAX_NESTING:
                walk(body, depth + 1)
            elif kind not in _PLAIN:
                raise ValueError(f"an element of type {kind} at depth {depth}")

    walk(content[128:], 0)
