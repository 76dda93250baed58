"""Arrays by name, from memory or from numpy's files. Nothing is unpickled."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset, numbers
from starreach.datasets.options import Options, damaged

#: What people call each part, in lower case without underscores, and in order of preference.
PARTS = {
    "x": ("x", "data", "sequences", "inputs", "features", "arr0"),
    "y": ("y", "labels", "label", "t", "arr1"),
    "targets": ("targets", "target"),
    "lengths": ("lengths", "length", "lens", "seqlen", "seqlens", "seqlengths"),
    "class_names": ("classnames", "classes"),
    "sample_rate": ("samplerate",),
}
_SPLIT_WORDS = {"train": ("train",), "validation": ("validation", "val"), "test": ("test",)}


def find_parts(names: Iterable[str], split: str | None) -> dict[str, str]:
    """Which array is which part: `x`, or `XTest` or `test_x` where there are splits."""
    names = list(names)
    # An exact name comes last, and so wins over one that differs by case.
    plain = {name.lower().replace("_", ""): name for name in sorted(names)}

    def under(words: tuple[str, ...]) -> dict[str, str]:
        found = {}
        for part, aliases in PARTS.items():
            keys = [k for a in aliases for w in words for k in (a + w, w + a) if k in plain]
            # A bare t is a time axis; MATLAB's TTest is labels.
            if keys := [key for key in keys if key != "t"]:
                found[part] = plain[keys[0]]
        return found

    whole, chosen = under(("",)), under(_SPLIT_WORDS.get(split or "test", ()))
    if "x" in whole and split in (None, "all"):
        return whole
    if "x" in chosen:
        return {p: whole[p] for p in ("class_names", "sample_rate") if p in whole} | chosen
    if len(names) == 1 and split is None:
        return {"x": names[0]}
    wanted = "x" if split in (None, "all") else f"x_{split}"
    raise InputError(
        f"no array is called {wanted} (found: {', '.join(names[:12]) or 'none'}); name the "
        "sequences x and the labels y, or choose another --split"
    )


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
    """`x` [sample, time, feature] or a list, with any of the other `PARTS`."""
    parts = {part: named[name] for part, name in find_parts(named, options.split).items()}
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
        steps = answers.get("targets", [])
        if _depth(steps) > 1 and np.shape(steps)[:2] == np.shape(x)[:2]:
            answers["targets"] = [t[:n] for t, n in zip(steps, lengths, strict=True)]
        x = [sequence[:n] for sequence, n in zip(x, lengths, strict=True)]
    if "class_names" in parts and "labels" in answers:
        answers["class_names"] = np.ravel(parts["class_names"]).astype(str).tolist()
    if "sample_rate" in parts:
        rate = numbers(parts["sample_rate"], "sample_rate").ravel()
        if rate.size != 1 or rate[0] < 1 or rate[0] % 1:
            raise InputError("sample_rate must be one whole number of Hz")
        answers["sample_rate"] = int(rate[0])
    return Dataset(x, **answers)


def read_npz(path: Path, options: Options) -> Dataset:
    with damaged("an .npz file"), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        wanted = find_parts(members, options.split).values()
        # zipfile never gives more bytes than a member declares.
        options.check_size(sum(members[name].file_size for name in wanted))
        named = {}
        for name in wanted:
            with archive.open(members[name]) as file:
                named[name] = _parse(file, name)
    return from_named(named, options)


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


def _depth(values: Any) -> int:
    """The number of axes, also of a list of arrays of different lengths."""
    if isinstance(values, list | tuple) or (
        isinstance(values, np.ndarray) and values.dtype == object and values.ndim
    ):
        return 1 + (_depth(values[0]) if len(values) else 0)
    return int(np.ndim(values))
