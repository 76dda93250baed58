"""A results folder, which survives being interrupted at any moment.

A row is appended as one line, after the files that it names. A line without its line break was
torn, and counts for nothing. Every other file is written aside and then renamed.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any, Generic

import numpy as np
from filelock import FileLock, Timeout

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.datasets.audio import write_wav
from starreach.engines.settings import Settings
from starreach.studies.folders.rows import AnyRow, Result, columns, csv_line, from_lines, to_line

FORMAT = 1
MANIFEST = "manifest.json"
#: What must agree before rows of two runs may stand in one table.
_IDENTITY = {
    "kind": "another command",
    "model_sha256": "another model",
    "data_sha256": "another data set",
    "layout": "another layout",
    "classes": "another order of classes",
    "goal": "another property",
    "settings": "other settings",
}


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{folder} is not a results folder: {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}); choose another folder") from None
    if not isinstance(manifest, dict) or "format" not in manifest:
        raise InputError(f"{path} was not written by starreach; choose another folder")
    if manifest["format"] != FORMAT:
        raise InputError(f"{path} has format {manifest['format']}; upgrade starreach to open it")
    if missing := [key for key in _IDENTITY if key not in manifest]:
        raise InputError(f"{path} is damaged (it has no {missing[0]}); choose another folder")
    return manifest


def read_rows(folder: Path, kind: type[AnyRow]) -> list[AnyRow]:
    path = folder / kind.file
    content = path.read_bytes() if path.exists() else b""
    *lines, _torn = content.decode("utf-8-sig", errors="replace").split("\n")
    return from_lines(kind, lines, str(path))


def original_path(sample: int) -> str:
    return f"originals/{sample}.npy"


def time_first(x: Array, axes: str) -> Array:
    """A stored input as [time, feature]. One with no time axis becomes a column."""
    x = np.moveaxis(x, axes.index("t"), 0) if "t" in axes else x.ravel()
    return x.reshape(len(x), -1)


class Folder(Generic[AnyRow]):
    """Get one from `open_folder`. `rows` has every row so far, by key."""

    def __init__(self, path: Path, kind: type[AnyRow], manifest: dict[str, Any]) -> None:
        self.path, self._manifest = path, manifest
        self._kind: type[AnyRow] = kind
        if (path / MANIFEST).exists():
            self._check_identity(read_manifest(path))
        elif (path / kind.file).exists():
            raise InputError(
                f"{path} holds a {kind.file} of unknown origin (no {MANIFEST}); move it or choose "
                "another folder"
            )
        else:
            self._replace(MANIFEST, [json.dumps(manifest, indent=2).encode(), b"\n"])
        self.rows: dict[tuple[Any, ...], AnyRow] = {
            row.key: row
            for row in read_rows(path, kind)
            # A counterexample that is gone refutes nothing.
            if not row.counterexample or (path / row.counterexample).is_file()
        }
        self.tidy()

    def _check_identity(self, stored: dict[str, Any]) -> None:
        for key, what in _IDENTITY.items():
            before, now = stored[key], self._manifest[key]
            if key == "settings" and isinstance(before, dict):
                # A setting that a later version added was at its default when these rows were made.
                before = {name: getattr(Settings(), name) for name in now} | before
                changed = [name for name in before if before[name] != now.get(name)]
                before, now = ({name: s.get(name) for name in changed} for s in (before, now))
            if before != now:
                detail = "" if key.endswith("sha256") else f" ({before}, not {now})"
                raise InputError(
                    f"{self.path} holds results for {what}{detail}; choose another folder"
                )

    def add(self, result: Result[AnyRow]) -> None:
        row, counterexample, original = result
        if counterexample is not None and original is not None and not row.counterexample:
            row = replace(row, counterexample=f"counterexamples/{_stem(row.key)}.npy")
            self._save(original_path(row.sample), original)
            self._save(row.counterexample, counterexample)
            if (rate := self._manifest["sample_rate"]) is not None:
                clip = time_first(counterexample, self._manifest["layout"])
                write_wav((self.path / row.counterexample).with_suffix(".wav"), clip, rate)
        with (self.path / self._kind.file).open("ab") as file:
            file.write(to_line(row).encode())
        self.rows[row.key] = row

    def tidy(self) -> None:
        """Rewrite the table in order, with one line for each key."""
        lines: list[bytes] = [to_line(self.rows[key]).encode() for key in sorted(self.rows)]
        self._replace(self._kind.file, [csv_line(columns(self._kind)).encode(), *lines])

    def _save(self, name: str, x: Array) -> None:
        content = BytesIO()
        np.save(content, x)
        (self.path / name).parent.mkdir(exist_ok=True)
        self._replace(name, [content.getvalue()], sync=False)

    def _replace(self, name: str, parts: Iterable[bytes], *, sync: bool = True) -> None:
        aside = self.path / ".partial"
        try:
            with aside.open("wb") as file:
                file.writelines(parts)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            aside.replace(self.path / name)
        finally:
            aside.unlink(missing_ok=True)


def _stem(key: tuple[Any, ...]) -> str:
    sample, perturbation, options, *eps = key
    tag = [hashlib.sha256(options.encode()).hexdigest()[:8]] if options else []
    return "_".join(map(str, [sample, perturbation, *tag, *eps]))


@contextmanager
def open_folder(
    path: Path, kind: type[AnyRow], manifest: dict[str, Any]
) -> Iterator[Folder[AnyRow]]:
    """Start or resume the folder, and keep other runs out of it until the block ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        # The system drops this lock when its process dies, however it dies.
        with FileLock(path / ".lock", timeout=0):
            folder = Folder(path, kind, manifest)
            yield folder
            folder.tidy()
    except Timeout:
        raise InputError(
            f"another run is writing to {path}; wait for it, or choose another folder"
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot write to {path}: {error.strerror or error}; mend that and run the same "
            "command, which keeps every finished row"
        ) from error
