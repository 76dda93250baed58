"""Which of a file's named arrays is the sequences, the labels, the lengths and so on."""

import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from starreach.base.errors import InputError
from starreach.datasets.options import SPLIT_NAMES, Options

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
}
_SHARED_BY_SPLITS = ("class_names", "sample_rate")
_UNSPLIT = ""


@dataclass(frozen=True)
class Parts:
    """The names of the arrays of one split."""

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
        warnings.warn(message, stacklevel=2)


def find_parts(counts: Mapping[str, int | None], options: Options) -> Parts:
    """Sort arrays by their names: `x`, or `XTest` or `test_x` where there are splits.

    `counts` has the number of samples that each array has entries for, or None if that is not
    known.
    """
    splits = {_UNSPLIT: ("",)} | SPLIT_NAMES
    found = {split: _named(counts, words, options.extras) for split, words in splits.items()}
    split = options.split or "test"
    if "x" in found[_UNSPLIT] and options.split in (None, "all"):
        split = _UNSPLIT
    elif "x" not in found.get(split, ()):
        if len(counts) == 1 and options.split is None:
            return Parts({"x": next(iter(counts))}, {}, [])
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
    return Parts(known, extras, [name for name in rest if name not in asked])


def _named(names: Collection[str], words: tuple[str, ...], kept: Collection[str]) -> dict[str, str]:
    """The name of each part that is marked with one of these words for a split."""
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
    """`mask_test`, `test_mask` or `maskTest` as `mask`. A `value` is not of the split `val`."""
    for word in filter(None, words):
        spelt = f"(?i:{word})"
        ends = rf"[\W_]{spelt}$|(?<=.){word.title()}$|^{spelt}([\W_]|(?=[A-Z]))|(?<=^.){spelt}$"
        name = re.sub(ends, "", name, count=1)
    return name


def _may_match(count: int | None, other: int | None) -> bool:
    return count is None or other is None or count == other


def _some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:12]) + (", ..." if len(names) > 12 else "")
