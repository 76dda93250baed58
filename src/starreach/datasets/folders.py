"""Folders of audio: FSDD's layout, that of Speech Commands, or a folder for each class."""

import re
from pathlib import Path

from starreach.base.errors import InputError
from starreach.datasets.audio import SUFFIXES, list_clips, read_clips
from starreach.datasets.dataset import Dataset
from starreach.datasets.options import Options
from starreach.datasets.text import read_text

_FSDD_NAME = re.compile(r"(\d)_[^_]+_(\d+)\.\w+")
_LISTS = {"test": "testing_list.txt", "validation": "validation_list.txt"}


def read_folder(folder: Path, options: Options) -> Dataset:
    if (folder / _LISTS["test"]).is_file():
        return read_speech_commands(folder, options)
    takes = list_clips(_recordings(folder))
    if sum(_FSDD_NAME.fullmatch(name) is not None for name in takes) > len(takes) / 2:
        return read_fsdd(folder, options)
    classes = _subfolders(folder)
    split = options.split or "test"
    if split in classes and (options.split or "train" in classes):
        return _read_classes(folder / split, options)
    if options.split not in (None, "all"):
        raise InputError(f"there is no {split} split here; leave --split out")
    return _read_classes(folder, options)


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
            listed.update(read_text(folder / name, options).replace("\\", "/").split())
    words = _subfolders(folder)
    names = [
        name
        for name in list_clips(folder, "*/*")
        if name.split("/")[0] in words and (name in listed) == (split in _LISTS)
    ]
    _require(names, folder, split)
    labels = [name.split("/")[0] for name in names]
    return read_clips(folder, names, options, labels=labels, class_names=words)


def _read_classes(folder: Path, options: Options) -> Dataset:
    """The classes are the sorted folders, empty ones too. Numbers stand for themselves."""
    classes, loose = _subfolders(folder), list_clips(folder)
    names = [f"{c}/{name}" for c in classes for name in list_clips(folder / c, "**/*")]
    if not (names or loose):
        raise InputError(f"there are no audio files here ({', '.join(SUFFIXES)})")
    if not names:
        return read_clips(folder, loose, options)
    if loose:
        raise InputError(f"{loose[0]} is in no class's folder; move it into one")
    labels = [name.split("/")[0] for name in names]
    if all(c.isdecimal() for c in classes):
        return read_clips(folder, names, options, labels=list(map(int, labels)))
    return read_clips(folder, names, options, labels=labels, class_names=classes)


def _recordings(folder: Path) -> Path:
    return folder / "recordings" if (folder / "recordings").is_dir() else folder


def _subfolders(folder: Path) -> list[str]:
    names = (path.name for path in folder.iterdir() if path.is_dir())
    return sorted(n for n in names if n[0] != "." and n not in ("_background_noise_", "__MACOSX"))


def _require(names: list[str], folder: Path, split: str) -> None:
    if not names:
        raise InputError(f"no clip in {folder} is in the {split} split; choose another --split")
