"""A results folder, which survives being interrupted at any moment.

A row is appended as one line, after the files that it names. A last line that stops short was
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
from starreach.results.manifest import MANIFEST, read_manifest, resumed
from starreach.results.reading import read_rows
from starreach.results.rows import AnyRow, Result, columns, csv_line, to_line


def original_path(sample: int) -> str:
    return f"originals/{sample}.npy"


def load_array(folder: Path, name: str) -> Array:
    try:
        if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise ValueError("it is outside the folder")
        return np.asarray(np.load(path))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {name} in {folder}: {error}") from error


def time_first(x: Array, axes: str) -> Array:
    """A stored input as [time, feature]. One with no time axis becomes a column."""
    x = np.moveaxis(x, axes.index("t"), 0) if "t" in axes else x.ravel()
    return x.reshape(len(x), -1)


class Folder(Generic[AnyRow]):
    """Get one from `open_folder`. `rows` has every row so far, by key."""

    def __init__(self, path: Path, kind: type[AnyRow], manifest: dict[str, Any]) -> None:
        self.path = path
        self._kind: type[AnyRow] = kind
        stored = read_manifest(path) if (path / MANIFEST).exists() else None
        if stored is None and (path / kind.file).exists():
            raise InputError(
                f"{path} holds a {kind.file} of unknown origin (no {MANIFEST}); move it or choose "
                "another folder"
            )
        self.manifest = manifest if stored is None else resumed(path, stored, manifest)
        self.rows: dict[tuple[Any, ...], AnyRow] = {
            row.key: row
            for row in read_rows(path, kind)
            # A counterexample that is gone refutes nothing.
            if not row.counterexample or (path / row.counterexample).is_file()
        }
        if self.manifest != stored:
            self._replace(MANIFEST, [json.dumps(self.manifest, indent=2).encode(), b"\n"])
        self.tidy()

    def add(self, result: Result[AnyRow]) -> AnyRow:
        row, counterexample, original = result
        if counterexample is not None and original is not None and not row.counterexample:
            row = replace(row, counterexample=f"counterexamples/{_stem(row.key)}.npy")
            self._save(original_path(row.sample), original)
            self._save(row.counterexample, counterexample)
            if (rate := self.manifest["sample_rate"]) is not None:
                clip = time_first(counterexample, self.manifest["layout"])
                write_wav((self.path / row.counterexample).with_suffix(".wav"), clip, rate)
        with (self.path / self._kind.file).open("ab") as file:
            file.write(to_line(row).encode())
        self.rows[row.key] = row
        return row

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
