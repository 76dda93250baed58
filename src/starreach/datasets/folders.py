"""Folders of audio: FSDD's layout, that of Speech Commands, or a folder for each class."""

import re
import warnings
from pathlib import Path

from starreach.base.errors import InputError
from starreach.datasets.audio import SUFFIXES, is_hidden, list_clips, read_clips
from starreach.datasets.dataset import Dataset, class_name
from starreach.datasets.options import SPLIT_NAMES, Options
from starreach.datasets.text import read_text

_FSDD_NAME = re.compile(r"(\d)_[^_]+_(\d+)\.\w+")
_SPLIT_ENDING = re.compile(r"[\W_]?(set|data|split|audio|clips|files|wavs?)$", re.IGNORECASE)
_LISTS = {"test": "testing_list.txt", "validation": "validation_list.txt"}


def read_folder(folder: Path, options: Options) -> Dataset:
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
        others = " or ".join(f'`split="{own}"`' for own in dict.fromkeys(splits.values()))
        fix = f"give {others}" if others else "leave `split=` out"
        raise InputError(f"there is no {split} split here; {fix}")
    if len(chosen) == 1:
        return _read_classes(folder / chosen[0], [""], options)
    if split != "all":
        raise InputError(f"{' and '.join(chosen)} are both {split} splits; give one as the data")
    return _read_classes(folder, [f"{name}/" for name in chosen], options)


def _splits(folder: Path, options: Options) -> dict[str, str]:
    """The split of each folder that is one. A lone `train` among other folders is a class."""
    names = _subfolders(folder)
    # As in train_set or test-data. Without folders of classes in it, that is a class's name.
    words = {n: _SPLIT_ENDING.sub("", n) if _subfolders(folder / n) else n for n in names}
    splits = {n: s for n in names for s, own in SPLIT_NAMES.items() if words[n].casefold() in own}
    kinds = set(splits.values())
    if options.split in kinds or {"train", "test"} <= kinds:
        return splits
    # Splits hold folders of classes. Classes such as `valid` and `invalid` hold clips.
    nested = all(_subfolders(folder / name) for name in splits)
    alone = not any(list_clips(folder / name, "**/*") for name in names if name not in splits)
    return splits if (nested and alone) or (len(kinds) > 1 and (nested or alone)) else {}


def read_fsdd(folder: Path, options: Options) -> Dataset:
    """{digit}_{speaker}_{take}.wav, where takes 0 to 4 are the official test split."""
    split, folder = options.split or "test", _recordings(folder)
    if split == "validation":
        raise InputError("FSDD has no validation split; choose from train, test, all")
    names = []
    for name in list_clips(folder):
        if not (match := _FSDD_NAME.fullmatch(name)):
            raise InputError(f"{name} is not named digit_speaker_take, as FSDD's files are")
        if split in ("all", "test" if int(match[2]) < 5 else "train"):
            names.append(name)
    _require(names, folder, split)
    labels = [name[0] for name in names]
    return read_clips(folder, names, options, labels=labels, class_names="0123456789")


def read_speech_commands(folder: Path, options: Options) -> Dataset:
    """A folder for each word, and lists of the test and validation clips. The rest train."""
    split = options.split or "test"
    listed: set[str] = set()
    for part, name in _LISTS.items():
        if split in (part, "train"):
            if not (folder / name).is_file():
                raise InputError(f"the {split} split needs {name}, which is not in {folder}")
            lines = read_text(folder / name, options).replace("\\", "/").splitlines()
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
            warnings.warn(message, stacklevel=2)
    labels = [name.split("/")[0] for name in names]
    return read_clips(folder, names, options, labels=labels, class_names=words)


def _read_classes(folder: Path, prefixes: list[str], options: Options) -> Dataset:
    """The classes are the sorted folders under any prefix, empty ones too.

    Numbers stand for themselves.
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
    names = (path.name for path in folder.iterdir() if path.is_dir())
    kept = (name for name in names if not is_hidden(name) and name != "_background_noise_")
    return sorted(kept, key=class_name)


def _require(names: list[str], folder: Path, split: str) -> None:
    if not names:
        raise InputError(f"no clip in {folder} is in the {split} split; choose another `split=`")
