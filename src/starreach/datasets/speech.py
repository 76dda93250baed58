"""The Free Spoken Digit Dataset and Speech Commands, from a folder or downloaded once."""

import hashlib
import os
import re
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from starreach.base.errors import InputError
from starreach.base.reading import damaged
from starreach.datasets.audio import list_clips
from starreach.datasets.dataset import Dataset
from starreach.datasets.folders import read_fsdd, read_speech_commands
from starreach.datasets.options import ReadOptions


@dataclass(frozen=True)
class Archive:
    """A .tar.gz, known by its own SHA-256 or by that of its clips in the order of their names."""

    name: str
    url: str
    sha256: str | None = None
    clips_sha256: str | None = None
    max_bytes: int = 2**33


# GitHub builds its archives on demand and does not promise their bytes, so the clips are hashed.
FSDD = Archive(
    "fsdd-1.0.10",
    "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/refs/tags/v1.0.10.tar.gz",
    clips_sha256="ddb17656a0bca4c5ddace082be188ca630516dc2ef1110afe3c4e9cc71173de4",
    max_bytes=2**28,
)
SPEECH_COMMANDS = Archive(
    "speech-commands-0.02",
    "https://storage.googleapis.com/download.tensorflow.org/data/speech_commands_v0.02.tar.gz",
    sha256="af14739ee7dc311471de98f5f9d2c9191b18aedfe957f4a6ff791c709868ff58",
)
# Only such endings of names are unpacked, so nothing can land outside the folder.
_WANTED = re.compile(r"(?:^|/)(\w+/\w+\.wav|\w+_list\.txt|LICENSE)$")


def fsdd(folder: str | Path | None = None, *, split: str = "test") -> Dataset:
    """Load the Free Spoken Digit Dataset (Zohar Jackson and contributors, CC BY-SA 4.0), at 8 kHz.

    Args:
        folder: A copy of the data set. Without one, it is downloaded.
        split: "test" (300 clips), "train" (2700) or "all".

    Example:
        >>> import soundfile, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     soundfile.write(f"{folder}/7_speaker_0.wav", [0.0, 0.5], 8000)
        ...     fsdd(folder).labels.tolist()
        [7]
    """
    options = ReadOptions(split)
    return read_fsdd(_located(folder, FSDD), options)


def speech_commands(folder: str | Path | None = None, *, split: str = "test") -> Dataset:
    """Load Speech Commands v0.02 (Pete Warden, CC BY 4.0), which has 35 words at 16 kHz.

    Args:
        folder: A copy of the data set. Without one, it is downloaded.
        split: "test", "validation", "train" or "all".

    Example:
        >>> speech_commands("path/to/speech_commands").sample_rate  # doctest: +SKIP
        16000
    """
    options = ReadOptions(split, max_bytes=SPEECH_COMMANDS.max_bytes)
    return read_speech_commands(_located(folder, SPEECH_COMMANDS), options)


def fetch(archive: Archive) -> Path:
    """Download an archive once, and return its folder in $STARREACH_DATA or the user's cache."""
    import pooch

    cache = Path(os.environ.get("STARREACH_DATA") or pooch.os_cache("starreach"))
    folder = cache / archive.name
    if folder.is_dir():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            packed = pooch.retrieve(archive.url, archive.sha256, "archive.tar.gz", scratch)
            _unpack(Path(packed), Path(scratch) / "files", archive)
            if not folder.is_dir():  # another process may have been quicker
                (Path(scratch) / "files").rename(folder)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"cannot fetch {archive.url} ({cause}); download and unpack it, and give its folder"
        ) from error
    return folder


def _unpack(packed: Path, folder: Path, archive: Archive) -> None:
    size = 0
    with damaged("a .tar.gz archive"), tarfile.open(packed, "r|gz") as tar:
        for member in tar:
            size += member.size
            if size > archive.max_bytes:
                raise InputError(f"it unpacks to more than {archive.max_bytes} bytes")
            match = _WANTED.search(member.name)
            if match and member.isfile() and (content := tar.extractfile(member)):
                (folder / match[1]).parent.mkdir(parents=True, exist_ok=True)
                (folder / match[1]).write_bytes(content.read())
    if archive.clips_sha256 is not None:
        digest = hashlib.sha256()
        for name in list_clips(folder, "*/*"):
            digest.update((folder / name).read_bytes())
        if digest.hexdigest() != archive.clips_sha256:
            raise InputError("the SHA256 of its clips is not the known one")


def _located(folder: str | Path | None, archive: Archive) -> Path:
    if folder is None:
        return fetch(archive)
    if not Path(folder).is_dir():
        raise InputError(f"{folder}: no such folder")
    return Path(folder)
