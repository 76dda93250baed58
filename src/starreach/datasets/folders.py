"""Folders of audio: a folder for each class, or the layout of FSDD or of Speech Commands.

This module decides which files belong to a split and what their labels are. `audio` reads them.
"""

import re
from pathlib import Path

from starreach.base.audio import SUFFIXES
from starreach.base.errors import InputError
from starreach.base.tables import read_text
from starreach.base.text import warn
from starreach.datasets.audio import is_hidden, is_results_folder, list_clips, read_clips
from starreach.datasets.dataset import Dataset, class_name
from starreach.datasets.options import SPLIT_OF, NoSuchSplitError, ReadOptions

_FSDD_NAME = re.compile(r"(\d)_[^_]+_(\d+)\.\w+")
_SPLIT_ENDING = re.compile(r"[\W_]?(set|data|split|audio|clips|files|wavs?)$", re.IGNORECASE)
_LISTS = {"test": "testing_list.txt", "validation": "validation_list.txt"}


def read_folder(folder: Path, options: ReadOptions) -> Dataset:
    """Read the chosen split of a folder of audio, in whichever of the layouts it has."""
    if (folder / _LISTS["test"]).is_file():
        return read_speech_commands(folder, options)
    takes = list_clips(_recordings(folder))
    if sum(_FSDD_NAME.fullmatch(name) is not None for name in takes) > len(takes) / 2:
        return read_fsdd(folder, options)
    splits = _splits(folder, options)
    if not splits and options.split in (None, "all"):
        return _read_classes(folder, [""], options)
    split = options.split or "test"
    chosen = [name for name, own in splits.items() if split in (own, "all")]
    if not chosen:
        raise NoSuchSplitError.among(split, splits.values())
    if len(chosen) == 1:
        return _read_classes(folder / chosen[0], [""], options)
    if split != "all":
        raise InputError(f"{' and '.join(chosen)} are both {split} splits; give one as the data")
    return _read_classes(folder, [f"{name}/" for name in chosen], options)


def _splits(folder: Path, options: ReadOptions) -> dict[str, str]:
    """Return the split of each folder that is one. A lone `train` among others is a class."""
    names = _subfolders(folder)
    # As in train_set or test-data. Without folders of classes in it, that is a class's name.
    words = {n: _SPLIT_ENDING.sub("", n) if _subfolders(folder / n) else n for n in names}
    splits = {n: split for n in names if (split := SPLIT_OF.get(words[n].casefold()))}
    kinds = set(splits.values())
    if options.split in kinds or {"train", "test"} <= kinds:
        return splits
    # Splits hold folders of classes. Classes such as `valid` and `invalid` hold clips.
    nested = all(_subfolders(folder / name) for name in splits)
    alone = not any(list_clips(folder / name, "**/*") for name in names if name not in splits)
    return splits if (nested and alone) or (len(kinds) > 1 and (nested or alone)) else {}


def read_fsdd(folder: Path, options: ReadOptions) -> Dataset:
    """Read files named {digit}_{speaker}_{take}.wav. Takes 0 to 4 are the official test split."""
    split, folder = options.split or "test", _recordings(folder)
    if split == "validation":
        raise NoSuchSplitError.among(split, ("train", "test"))
    names = []
    for name in list_clips(folder):
        if not (match := _FSDD_NAME.fullmatch(name)):
            raise InputError(f"{name} is not named digit_speaker_take, as FSDD's files are")
        if split in ("all", "test" if int(match[2]) < 5 else "train"):
            names.append(name)
    _require(names, folder, split)
    labels = [name[0] for name in names]
    return read_clips(folder, names, options, labels=labels, class_names="0123456789")


def read_speech_commands(folder: Path, options: ReadOptions) -> Dataset:
    """Read a folder for each word. Clips that neither list names are the training split."""
    split = options.split or "test"
    listed: set[str] = set()
    for part, name in _LISTS.items():
        if split in (part, "train"):
            if not (folder / name).is_file():
                raise InputError(f"the {split} split needs {name}, which is not in {folder}")
            lines = read_text(folder / name, options.max_bytes).replace("\\", "/").splitlines()
            listed.update(class_name(line.strip()).removeprefix("./") for line in lines)
    words = _subfolders(folder)
    names = [
        name
        for name in list_clips(folder, "*/*")
        if name.split("/")[0] in words and (class_name(name) in listed) == (split in _LISTS)
    ]
    _require(names, folder, split)
    if split in _LISTS:  # a whole word may be left out on purpose
        absent = {n for n in listed if n.split("/")[0] in words} - set(map(class_name, names))
        if absent:
            message = f"{len(absent)} clips of {_LISTS[split]} are missing, such as {min(absent)}"
            warn(message)
    labels = [name.split("/")[0] for name in names]
    return read_clips(folder, names, options, labels=labels, class_names=words)


def _read_classes(folder: Path, prefixes: list[str], options: ReadOptions) -> Dataset:
    """Read a folder for each class, under each of the `prefixes`, which are those of the splits.

    The classes are the sorted folders, empty ones too. Numbers stand for themselves.
    """
    loose = [p + name for p in prefixes for name in list_clips(folder / p)]
    homes = [(p, c) for p in prefixes for c in _subfolders(folder / p)]
    labelled = {f"{p}{c}/{n}": c for p, c in homes for n in list_clips(folder / p / c, "**/*")}
    names, labels = list(labelled), list(labelled.values())
    classes = sorted({class_name(c) for _, c in homes})
    if not (names or loose):
        raise InputError(f"there are no audio files here ({', '.join(SUFFIXES)})")
    if not names:
        return read_clips(folder, loose, options)
    if loose:
        raise InputError(f"{loose[0]} is in no class's folder; move it into one")
    if all(c.isdecimal() for c in classes):
        return read_clips(folder, names, options, labels=list(map(int, labels)))
    return read_clips(folder, names, options, labels=labels, class_names=classes)


def _recordings(folder: Path) -> Path:
    return folder / "recordings" if (folder / "recordings").is_dir() else folder


def _subfolders(folder: Path) -> list[str]:
    """List the folders that may be classes or splits. Those that only hold results are neither."""
    kept = (
        path.name
        for path in folder.iterdir()
        if path.is_dir() and not is_hidden(path.name) and path.name != "_background_noise_"
        if not _holds_only_results(path)
    )
    return sorted(kept, key=class_name)


def _holds_only_results(folder: Path) -> bool:
    if is_results_folder(folder):
        return True
    inside = (manifest.parent for manifest in folder.glob("**/manifest.json"))
    return any(map(is_results_folder, inside)) and not list_clips(folder, "**/*")


def _require(names: list[str], folder: Path, split: str) -> None:
    if not names:
        raise InputError(f"no clip in {folder} is in the {split} split; choose another `split=`")
