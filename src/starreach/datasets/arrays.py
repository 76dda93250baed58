"""Arrays by name, from memory or from numpy's files. Nothing is unpickled."""

import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset, numbers
from starreach.datasets.options import Options, damaged
from starreach.datasets.parts import Parts, find_parts


def name_parts(source: Any) -> dict[str, Any]:
    """Sequences, a pair of them and their labels, or (sequence, label) pairs, by name."""
    if hasattr(source, "columns"):
        raise InputError(
            "a data frame is not read directly; save it as CSV with the columns "
            "id,time,<features>,label, or pass an array [sample, time, feature]"
        )
    if hasattr(source, "batch_sampler"):
        raise InputError("a DataLoader may shuffle and pad; pass loader.dataset")
    if _is_pair(source):
        return {"x": _plain(source[0]), "y": _plain(source[1])}
    indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if indexed and not hasattr(source, "shape"):  # a list, or a Dataset of PyTorch's
        source = [source[i] for i in range(len(source))]
        if source and all(map(_is_pair, source)):
            return {name: _plain([pair[k] for pair in source]) for k, name in enumerate("xy")}
    return {"x": _plain(source)}


def _is_pair(value: Any) -> bool:
    pair = isinstance(value, tuple) and len(value) == 2
    return pair and _depth(value[0]) > min(_depth(value[1]), 2)


def _plain(values: Any) -> Any:
    """Without PyTorch's tensors, which numpy cannot read on a GPU or with gradients."""
    if isinstance(values, list):
        return [_plain(value) for value in values] if _depth(values) > 1 else values
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values


def from_named(named: Mapping[str, Any], options: Options) -> Dataset:
    """`x` [sample, time, feature] or a list, with any other parts."""
    keys = {str(key): key for key in named if not str(key).startswith("__")}
    counts: dict[str, int | None] = dict.fromkeys(keys)
    for name, key in keys.items():
        with suppress(ValueError):  # an open .npz file refuses to give its pickled members
            values = _plain(named[key])
            counts[name] = len(values) if _depth(values) else 0
    return from_parts(find_parts(counts, options), lambda name: _plain(named[keys[name]]), options)


def from_parts(names: Parts, read: Callable[[str], Any], options: Options) -> Dataset:
    """The data set of the arrays with these names."""
    parts = {part: read(name) for part, name in names.known.items()}
    extras = {key: read(name) for key, name in names.extras.items()}
    x = parts["x"]
    if _depth(x) == 0:
        raise InputError("the data must be a path, an array [sample, time, feature] or a list")
    stored = isinstance(x, np.ndarray) and x.size * (4 if x.dtype == np.float32 else 8)
    options.check_size(stored, len(x))
    answers = options.answers(parts.get("y", parts.get("targets")))
    if "y" in parts and "targets" in parts:
        answers["targets"] = parts["targets"]
    if "lengths" in parts:
        lengths = _lengths(parts["lengths"], x)
        if "targets" in answers:
            answers["targets"] = _unpadded(answers["targets"], x, lengths)
        extras = {name: _unpadded(values, x, lengths) for name, values in extras.items()}
        x = [sequence[:n] for sequence, n in zip(x, lengths, strict=True)]
    if "class_names" in parts and "labels" in answers:
        answers["class_names"] = list(np.ravel(parts["class_names"]))
    if "sample_rate" in parts:
        rate = numbers(parts["sample_rate"], "sample_rate").ravel()
        if rate.size != 1 or rate[0] < 1 or rate[0] % 1:
            raise InputError("sample_rate must be one whole number of Hz")
        answers["sample_rate"] = int(rate[0])
    data = Dataset(x, **answers, extras={k: v for k, v in extras.items() if _is_numeric(v)})
    names.warn_of_unused()
    return data


def read_npz(path: Path, options: Options) -> Dataset:
    with damaged("an .npz file"), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        counts = {name: _count(archive, info) for name, info in members.items()}
        parts = find_parts(counts, options)
        # zipfile never gives more bytes than a member declares.
        sizes = {name: info.file_size for name, info in members.items()}
        wanted = {*parts.known.values(), *parts.extras.values()}
        if sum(sizes[name] for name in wanted) > options.max_bytes:
            asked = {key: name for key, name in parts.extras.items() if key in options.extras}
            parts, wanted = replace(parts, extras=asked), {*parts.known.values(), *asked.values()}
        options.check_size(sum(sizes[name] for name in wanted))
        named = {}
        for name in sorted(wanted):
            with archive.open(members[name]) as file:
                named[name] = _parse(file, name)
    return from_parts(parts, named.__getitem__, options)


def _count(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int | None:
    """The length of an array's first axis, from its header. None if it will not be loaded."""
    npy = np.lib.format
    try:
        with archive.open(member) as file:
            old = npy.read_magic(file) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
                file
            )
    except ValueError:
        return None
    return None if dtype.hasobject else int(shape[0]) if shape else 0


def read_npy(path: Path, options: Options) -> Dataset:
    return from_named({"x": read_array(path, options)}, options)


def read_array(path: Path, options: Options) -> Array:
    options.check_size(path.stat().st_size)
    with damaged("an .npy file"), path.open("rb") as file:
        return _parse(file, "the array")


def _parse(file: Any, name: str) -> Array:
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


def _lengths(values: Any, x: Any) -> list[int]:
    lengths = numbers(values, "lengths").ravel()
    if lengths.size == 1 and all(_depth(s) and len(s) == lengths[0] for s in x):
        lengths = lengths.repeat(len(x))  # a note of the one length that all have
    if len(lengths) != len(x):
        raise InputError(f"there are {len(x)} samples but {len(lengths)} lengths")
    for i, (sequence, n) in enumerate(zip(x, lengths, strict=True)):
        steps = len(sequence) if _depth(sequence) else 0
        if n % 1 or not 1 <= n <= steps:
            raise InputError(
                f"lengths[{i}] is {n:g}, but must be a whole number from 1 to the {steps} steps "
                "of x [sample, time, feature]"
            )
    return [int(n) for n in lengths]


def _unpadded(values: Any, x: Any, lengths: list[int]) -> Any:
    """`values` cut as the sequences are, if they have an entry for each step."""
    if _depth(values) < 2 or list(map(len, values)) != list(map(len, x)):
        return values
    return [steps[:n] for steps, n in zip(values, lengths, strict=True)]


def _is_numeric(values: Any) -> bool:
    try:
        return all(np.asarray(entry).dtype.kind in "biuf" for entry in values)
    except ValueError:
        return False


def _depth(values: Any) -> int:
    """The number of axes, also of a list of arrays of different lengths."""
    if isinstance(values, list | tuple) or (
        isinstance(values, np.ndarray) and values.dtype == object and values.ndim
    ):
        return 1 + (_depth(values[0]) if len(values) else 0)
    return int(np.ndim(values)) if hasattr(values, "__len__") else 0
