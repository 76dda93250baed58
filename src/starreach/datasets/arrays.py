"""Data sets from named arrays: those of an .npz or .mat file, of a mapping, or given in Python.

`find_parts` decides from the names which array holds the sequences, the labels, the lengths and so
on. `from_parts` then builds the data set.
"""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.errors import InputError
from starreach.base.reading import open_npz
from starreach.base.tables import Cells
from starreach.base.text import warn
from starreach.datasets.dataset import Dataset, as_text, numbers
from starreach.datasets.options import SPLIT_NAMES, NoSuchSplitError, ReadOptions

_LENGTHS = [
    whose + what
    for whose in ("", "seq", "sequence", "x", "input", "series", "valid", "true", "actual", "orig")
    for what in ("lengths", "length", "lens", "len")
]
_LENGTHS += [how + what for how in ("n", "num") for what in ("steps", "timesteps", "frames")]

#: What people call each part, in lower case without punctuation, and in order of preference.
ALIASES = {
    "x": ("x", "data", "sequences", "inputs", "features", "arr0"),
    "y": ("y", "labels", "label", "t", "arr1"),
    "targets": ("targets", "target"),
    "lengths": tuple(_LENGTHS),
    "class_names": ("classnames", "classes"),
    "sample_rate": ("samplerate",),
    "split": ("split", "splits"),
}
_SHARED_BY_SPLITS = ("class_names", "sample_rate")
_UNSPLIT = ""


@dataclass(frozen=True)
class ArrayRoles:
    """The names of the arrays of one split, by what each is for."""

    #: For each key of `ALIASES` that the file has.
    known: dict[str, str]
    #: The other arrays with an entry for each sample, by their names without the split's.
    extras: dict[str, str]
    #: The arrays that nothing asked for, extras among them.
    unused: list[str]

    def warn_of_unused(self) -> None:
        if not self.unused:
            return
        meanings = {"x": "sequences", "y": "labels", "targets": "targets", "lengths": "lengths"}
        read = [f"{self.known[part]} as {m}" for part, m in meanings.items() if part in self.known]
        message = f"the data gives {', '.join(read)}; not used: {_some(self.unused)}"
        if kept := [name for name in self.extras.values() if name in self.unused]:
            message += f" (but a model's input can take {_some(dict.fromkeys(kept))} by name)"
            if "lengths" not in self.known:
                message += "; padding is removed only by an array called lengths"
        warn(message)


def find_parts(counts: Mapping[str, int | None], options: ReadOptions) -> ArrayRoles:
    """Sort arrays by their names: `x`, or `XTest` or `test_x` where there are splits.

    Args:
        counts: For each array, the number of samples that it has entries for, or None if that is
            not known.
        options: The split to choose, and the further arrays that the model takes.
    """
    splits = {_UNSPLIT: ("",)} | SPLIT_NAMES
    found = {split: _named(counts, words, options.extras) for split, words in splits.items()}
    split = options.split or "test"
    # An array called split that names each sample's does what a table's column of that name does.
    marks = found[_UNSPLIT].get("split")
    if marks and counts[marks] != counts.get(found[_UNSPLIT].get("x", "")):
        del found[_UNSPLIT]["split"]
    if "x" in found[_UNSPLIT] and (options.split in (None, "all") or "split" in found[_UNSPLIT]):
        split = _UNSPLIT
    elif "x" not in found.get(split, ()):
        others = [other for other, parts in found.items() if "x" in parts]
        if len(counts) == 1 and options.split is None:
            return ArrayRoles({"x": next(iter(counts))}, {}, [])
        if (others or len(counts) == 1) and options.split != "all":
            raise NoSuchSplitError.among(split, filter(None, others))
        wanted = "x" if options.split in (None, "all") else f"x_{split}"
        raise InputError(
            f"no array is called {wanted} (found: {_some(counts) or 'none'}); name the "
            "sequences x and the labels y, or choose another `split=`"
        )
    known = found.pop(split)
    rivals = {other: parts for other, parts in found.items() if "x" in parts}
    count = counts[known["x"]]

    # A name without a split, such as `lengths` beside `x_test`, is this split's if no other's.
    for part, name in found.get(_UNSPLIT if split else "test", {}).items():
        if part in known or part == "x" or (not split and "test" in rivals):
            continue
        claims = [own["x"] for own in rivals.values() if part not in own or own[part] == name]
        claims = [x for x in claims if _may_match(counts[x], counts[name])]
        if part in _SHARED_BY_SPLITS or not claims:
            if part != "y" or _may_match(count, counts[name]):
                known[part] = name
        elif _may_match(count, counts[name]) and _UNSPLIT not in rivals:
            raise InputError(
                f"{name} may belong to {known['x']} or to {claims[0]}; call it {name}_{split}, "
                "or name its other split"
            )

    if (chosen := options.label or options.target) is not None:
        known = {part: name for part, name in known.items() if part not in ("y", "targets")}
        named = [n for n in counts if chosen in (n, _without(n, splits[split]))]
        if not named and options.label != "none":
            raise InputError(f"no array is called {chosen} (found: {_some(counts)})")
        known |= {"y": max(named, key=len)} if named else {}

    elsewhere = [n for n in counts if any(_without(n, splits[s]) != n for s in rivals if s)]
    elsewhere += rivals.get(_UNSPLIT, {}).values()
    rest = [name for name in counts if name not in known.values()]
    # Lengths cut the sequences, and a model may also take them as an input.
    offered = rest + ([known["lengths"]] if "lengths" in known else [])
    own = [n for n in offered if n not in elsewhere and count is not None and counts[n] == count]
    extras = {name: name for name in own} | {_without(n, splits[split]): n for n in own}
    asked = {extras.get(name) for name in options.extras}
    if options.split is not None:
        asked.update(elsewhere)  # choosing one split leaves the others out on purpose
    return ArrayRoles(known, extras, [name for name in rest if name not in asked])


def _named(names: Collection[str], words: tuple[str, ...], kept: Collection[str]) -> dict[str, str]:
    """Return the name of each part that is marked with one of a split's `words`."""
    # An exact name comes last, and so wins over one that differs by case.
    plain = {re.sub(r"[\W_]", "", name.lower()): name for name in sorted(names)}
    found = {}
    for part, aliases in ALIASES.items():
        keys = [key for a in aliases for w in words for key in (a + w, w + a) if key in plain]
        if part == "lengths":  # a model that takes the lengths wants the padding too
            keys = [key for key in keys if _without(plain[key], words) not in kept]
        # A bare t is a time axis; MATLAB's TTest is labels.
        if keys := [key for key in keys if key != "t"]:
            found[part] = plain[keys[0]]
    return found


def _without(name: str, words: tuple[str, ...]) -> str:
    """Turn `mask_test`, `test_mask` or `maskTest` into `mask`. `value` is not of split `val`."""
    for word in filter(None, words):
        spelt = f"(?i:{word})"
        ends = rf"[\W_]{spelt}$|(?<=.){word.title()}$|^{spelt}([\W_]|(?=[A-Z]))|(?<=^.){spelt}$"
        name = re.sub(ends, "", name, count=1)
    return name


def _may_match(count: int | None, other: int | None) -> bool:
    return count is None or other is None or count == other


def _some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:12]) + (", ..." if len(names) > 12 else "")


def name_parts(source: Any) -> dict[str, Any]:
    """Name the parts of sequences, of an (x, y) pair, or of a list of (sequence, label) pairs."""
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
    """Convert PyTorch's tensors, which numpy cannot read on a GPU or with gradients."""
    if isinstance(values, list):
        return [_plain(value) for value in values] if _depth(values) > 1 else values
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values


def from_named(named: Mapping[str, Any], options: ReadOptions) -> Dataset:
    """Read a mapping whose `x` is [sample, time, feature] or a list, with any other parts."""
    keys = {str(key): key for key in named if not str(key).startswith("__")}
    counts: dict[str, int | None] = dict.fromkeys(keys)
    for name, key in keys.items():
        with suppress(ValueError):  # an open .npz file refuses to give its pickled members
            values = _plain(named[key])
            counts[name] = len(values) if _depth(values) else 0
    return from_parts(find_parts(counts, options), lambda name: _plain(named[keys[name]]), options)


def from_parts(names: ArrayRoles, read: Callable[[str], Any], options: ReadOptions) -> Dataset:
    """Build the data set of the arrays with these names, each of which `read` gives."""
    parts = {part: read(name) for part, name in names.known.items()}
    extras = {key: read(name) for key, name in names.extras.items()}
    x = parts["x"]
    if _depth(x) == 0:
        raise InputError("the data must be a path, an array [sample, time, feature] or a list")
    for key, values in reversed(extras.items()):  # Names without their split's come last.
        if names.extras[key] in names.unused and len(x):
            _check_unused(key, values, parts, options)
    stored = isinstance(x, np.ndarray) and x.size * (4 if x.dtype == np.float32 else 8)
    options.check_size(stored, len(x))
    y, padded = parts.get("y", parts.get("targets")), x
    lengths = _lengths(parts["lengths"], x) if "lengths" in parts else None
    if lengths is not None and y is not None and not _is_numeric(y):
        y = _unpadded(y, padded, lengths)  # names for each step, whose padding is no class
    answers = options.answers(y, [len(sequence) if _depth(sequence) else 0 for sequence in x])
    if "y" in parts and "targets" in parts:
        answers["targets"] = parts["targets"]
    if lengths is not None:
        if "targets" in answers:
            answers["targets"] = _unpadded(answers["targets"], padded, lengths)
        extras = {name: _unpadded(values, padded, lengths) for name, values in extras.items()}
        x = [sequence[:n] for sequence, n in zip(padded, lengths, strict=True)]
    if "class_names" in parts and "labels" in answers:
        answers["class_names"] = list(np.ravel(parts["class_names"]))
    if "sample_rate" in parts:
        rate = numbers(parts["sample_rate"], "sample_rate").ravel()
        if rate.size != 1 or rate[0] < 1 or rate[0] % 1:
            raise InputError("sample_rate must be one whole number of Hz")
        answers["sample_rate"] = int(rate[0])
    data = Dataset(x, **answers, extras={k: v for k, v in extras.items() if _is_numeric(v)})
    names.warn_of_unused()
    if "split" in parts:
        splits = list(map(as_text, np.ravel(parts["split"])))
        return data.subset(options.in_split(Cells(splits, range(len(splits)), unit="sample")))
    return data


def _check_unused(name: str, values: Any, parts: Mapping[str, Any], options: ReadOptions) -> None:
    """Ask about an array that nothing reads, if it looks like missing lengths or labels."""
    x = parts["x"]
    try:
        column = np.asarray(values).reshape(len(x))
    except ValueError:
        return
    is_whole = column.dtype.kind in "iuf" and bool((column.round() == column).all())
    if is_whole and "lengths" not in parts and _depth(x) > 1 and column.min() >= 1:
        padding = (
            np.ravel(each[int(min(n, len(each))) :]) for each, n in zip(x, column, strict=True)
        )
        if len(np.unique(np.concatenate([np.unique(each) for each in padding]))) == 1:
            raise InputError(
                f"the sequences are padded past the lengths in {name}; call it lengths to cut "
                "them. To keep the padding, remove it, or name it in the extras of load_dataset"
            )
    is_labelled = "y" in parts or "targets" in parts or options.label == "none"
    # Names and numbers that are all different identify the samples.
    if not is_labelled and (is_whole or column.dtype.kind in "bSU") and len({*column}) < len(x):
        raise InputError(
            f'no array is called y or labels, but {name} may hold classes; give `label="{name}"`, '
            'or `label="none"` if the samples have no labels'
        )


def read_npz(path: Path, options: ReadOptions) -> Dataset:
    """Read an .npz file. Only the arrays of the chosen split are decompressed."""
    with open_npz(path, options.max_bytes) as archive:
        shapes = {name: archive.shape(name) for name in archive}
        counts = {name: None if s is None else (*s, 0)[0] for name, s in shapes.items()}
        parts = find_parts(counts, options)
        wanted = {*parts.known.values(), *parts.extras.values()}
        if sum(map(archive.size, wanted)) > options.max_bytes:
            asked = {key: name for key, name in parts.extras.items() if key in options.extras}
            parts, wanted = replace(parts, extras=asked), {*parts.known.values(), *asked.values()}
        options.check_size(sum(map(archive.size, wanted)))
        return from_parts(parts, archive.__getitem__, options)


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
    """Cut `values` as the padded sequences `x` are cut, if they have an entry for each step."""
    if _depth(values) < 2 or list(map(len, values)) != list(map(len, x)):
        return values
    return [steps[:n] for steps, n in zip(values, lengths, strict=True)]


def _is_numeric(values: Any) -> bool:
    try:
        return all(np.asarray(entry).dtype.kind in "biuf" for entry in values)
    except ValueError:
        return False


def _depth(values: Any) -> int:
    """Count the axes, also of a list of arrays of different lengths."""
    if isinstance(values, list | tuple) or (
        isinstance(values, np.ndarray) and values.dtype == object and values.ndim
    ):
        return 1 + (_depth(values[0]) if len(values) else 0)
    return int(np.ndim(values)) if hasattr(values, "__len__") else 0
