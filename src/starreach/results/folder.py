"""A results folder: a manifest, a table of rows, and the counterexamples that the rows name.

The manifest holds the `Claim` that the rows are about, and only a run with the same claim may add
to them. No run removes a row, and a run may be interrupted at any moment: a row is appended as one
line, after the files that it names, and every other write is atomic.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Generic, NamedTuple
from zipfile import BadZipFile

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import InputError
from starreach.base.files import DRAFT_PREFIX, write_atomically
from starreach.claims.claim import Claim
from starreach.results.migrations import FORMAT, Manifest, migrated_manifest
from starreach.results.rows import AnyRow, BaseRow, Key, Result, Row, cells
from starreach.results.tables import csv_line, read_rows, to_csv

MANIFEST, COUNTEREXAMPLES, ORIGINALS = "manifest.json", "counterexamples", "originals"
CHECKPOINTS = "checkpoints"
#: Superseded lines may add this many bytes to a table before it is rewritten.
_MOST_SUPERSEDED = 2**22
#: The length of the audio that is shown around a failure, and how much of it comes before.
EXCERPT_SECONDS, SECONDS_BEFORE = 5.0, 3.5
#: Every format has recorded these. Any other field of a claim may be absent.
_ESSENTIAL = ("kind", "model_digest", "data_sha256", "layout", "classes", "goal", "settings")


def read_manifest(folder: Path) -> Manifest:
    """Read a folder's manifest, in today's format.

    Raises:
        InputError: There is none, it is damaged, or a later release wrote it.
    """
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{folder} is not a results folder: {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}); choose another folder") from None
    if not (isinstance(manifest, dict) and isinstance(manifest.get("format"), int)):
        raise InputError(f"{path} was not written by starreach; choose another folder")
    if not 1 <= manifest["format"] <= FORMAT:
        raise InputError(f"{path} has format {manifest['format']}; upgrade starreach to open it")
    manifest = migrated_manifest(manifest)
    if missing := [key for key in _ESSENTIAL if key not in manifest]:
        raise InputError(f"{path} is damaged (it has no {missing[0]}); choose another folder")
    return manifest


def _resumed(folder: Path, stored: Manifest, wanted: Manifest) -> Manifest:
    """The manifest of a folder to which a further run adds. That run must make the same claim."""
    ours, theirs = Claim.from_json(stored), Claim.from_json(wanted)
    try:
        difference, claim = ours.difference(theirs), ours.joined(theirs).to_json()
        kinds = stored.get("perturbations", {}) | wanted["perturbations"]
    except (TypeError, KeyError, ValueError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged; choose another folder") from error
    if difference:
        raise InputError(f"{folder} holds results for {difference}; choose another folder")
    # The first run's remarks stay, unless another release worded them.
    same_release = stored.get("starreach") == wanted["starreach"]
    kept = stored if same_release else {"title": stored.get("title", wanted["title"])}
    manifest = wanted | kept | claim | {"perturbations": kinds}
    if "precision" in ours.unrecorded and theirs.precision:
        del manifest["precision"]  # Radii that this run does not reach may be coarser.
    return manifest


def original_path(row: BaseRow) -> str:
    """Where a folder keeps the sample, or the excerpt, that a row's counterexample came from."""
    if row.excerpt_start is None:
        return f"{ORIGINALS}/{row.sample}.npy"
    return f"{ORIGINALS}/{Path(row.counterexample).name}"


class CleanFailure(NamedTuple):
    """The first failure of a recording without noise, and the excerpt that a folder keeps of it.

    Attributes:
        moment: The second at which the model is first wrong.
        start: The excerpt's first sample.
        stop: The sample after its last, if the recording is that long.
        path: Its file in the folder, which holds [samples, channel].
    """

    moment: float
    start: int
    stop: int
    path: str


def clean_failure(row: BaseRow, rate: int | None) -> CleanFailure | None:
    """Locate a row's first step that is wrong without noise, if it has one and its time."""
    failures = row.failures() if isinstance(row, Row) and rate else []
    moment = next((time for time, _, verdict in failures if verdict == "misclassified"), None)
    if moment is None or rate is None:
        return None
    start = max(round((moment - SECONDS_BEFORE) * rate), 0)
    stop = start + round(EXCERPT_SECONDS * rate)
    return CleanFailure(moment, start, stop, f"{ORIGINALS}/{row.sample}_from_{start}.npy")


def _stem(key: Key) -> str:
    sample, perturbation, options, *eps = key
    tag = [hashlib.sha256(options.encode()).hexdigest()[:8]] if options else []
    return "_".join(map(str, [sample, perturbation, *tag, *eps]))


def _checkpoint_path(key: Key) -> str:
    return f"{CHECKPOINTS}/{_stem(key)}.npz"


def load_array(folder: Path, name: str) -> Array:
    """Read a counterexample or an original. Raises `InputError` if that cannot be done."""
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
    """A results folder that this run has locked. `open_folder` gives one.

    Attributes:
        path: The folder.
        manifest: Its manifest, which covers the earlier runs and this one.
        rows: Every row so far, by key.
    """

    def __init__(self, path: Path, kind: type[AnyRow], manifest: Manifest) -> None:
        self.path, self._kind = path, kind
        self.manifest: Manifest = json.loads(json.dumps(manifest))
        if (path / MANIFEST).exists():
            self.manifest = _resumed(path, read_manifest(path), self.manifest)
        elif foreign := [n for n in (kind.file, COUNTEREXAMPLES, ORIGINALS) if (path / n).exists()]:
            raise InputError(
                f"{path} holds {foreign[0]} of unknown origin (no {MANIFEST}); move it or choose "
                "another folder"
            )
        self.rows: dict[Key, AnyRow] = {row.key: row for row in read_rows(path, kind)}
        #: The row that each stored counterexample belongs to.
        self._owners = {row.counterexample: key for key, row in self.rows.items()}
        for draft in path.glob(f"{DRAFT_PREFIX}{'[0-9a-f]' * 16}"):  # A killed run left these.
            draft.unlink()
        for draft in path.glob(f"{CHECKPOINTS}/{DRAFT_PREFIX}*"):
            draft.unlink()
        write_atomically(path / MANIFEST, json.dumps(self.manifest, indent=2) + "\n")
        self.tidy()

    def has_lost(self, row: AnyRow) -> bool:
        """Whether the file of the row's counterexample is gone."""
        return bool(row.counterexample) and not (self.path / row.counterexample).is_file()

    def add(self, result: Result[AnyRow]) -> AnyRow:
        """Store a result, and return its row with the path of any counterexample."""
        row, counterexample, original, details, model_file = result
        if counterexample is not None and original is not None and not row.counterexample:
            row = replace(row, counterexample=self._free_name(row.key))
            self.save_array(original_path(row), original)
            if details:
                self.save_array(str(Path(row.counterexample).with_suffix(".npz")), details)
            if model_file:
                write_atomically((self.path / row.counterexample).with_suffix(".onnx"), model_file)
            self.save_array(row.counterexample, counterexample)
            if (rate := self.manifest.get("sample_rate")) is not None:
                from starreach.datasets.audio import write_wav

                clip = time_first(counterexample, self.manifest["layout"])
                write_wav((self.path / row.counterexample).with_suffix(".wav"), clip, rate)
        with (self.path / self._kind.file).open("ab") as file:
            size = file.write(csv_line(cells(row)).encode())
        self._superseded += size * (row.key in self.rows)
        self.rows[row.key] = row
        if self._superseded > _MOST_SUPERSEDED:
            self.tidy()
        return row

    def tidy(self) -> None:
        """Rewrite the table in order, with one line for each key."""
        ordered = (self.rows[key] for key in sorted(self.rows))
        write_atomically(self.path / self._kind.file, to_csv(self._kind, ordered))
        self._superseded = 0

    def has_checkpoint(self, key: Key) -> bool:
        """Whether a run stopped part of the way through this row's recording."""
        return (self.path / _checkpoint_path(key)).is_file()

    def checkpoint(self, key: Key) -> dict[str, Array]:
        """Return what `save_checkpoint` kept. The row has every verdict, so damage loses none."""
        try:
            with np.load(self.path / _checkpoint_path(key)) as arrays:
                return dict(arrays)
        except (OSError, ValueError, EOFError, TypeError, BadZipFile):
            return {}

    def save_checkpoint(self, key: Key, arrays: dict[str, Array] | None) -> None:
        """Keep where the work on a row's recording stands. None says that it is finished."""
        if arrays is not None:
            self.save_array(_checkpoint_path(key), arrays)
        elif self.has_checkpoint(key):
            (self.path / _checkpoint_path(key)).unlink()
            with suppress(OSError):  # Other rows may have one.
                (self.path / CHECKPOINTS).rmdir()

    def _free_name(self, key: Key) -> str:
        """A path for a row's counterexample. A migrated row may hold the one that its key gives."""
        stem = f"{COUNTEREXAMPLES}/{_stem(key)}"
        names = (f"{stem}{f'-{k}' if k > 1 else ''}.npy" for k in count(1))
        return next(name for name in names if self._owners.setdefault(name, key) == key)

    def save_array(self, name: str, x: Array | dict[str, Array]) -> None:
        """Store an array, or several by name, at this path inside the folder."""
        content = BytesIO()
        if isinstance(x, dict):
            np.savez(content, allow_pickle=False, **x)
        else:
            np.save(content, x)
        (self.path / name).parent.mkdir(exist_ok=True)
        write_atomically(self.path / name, content.getvalue(), sync=False)


@contextmanager
def open_folder(path: Path, kind: type[AnyRow], manifest: Manifest) -> Iterator[Folder[AnyRow]]:
    """Start or resume a folder, and keep other runs out of it until the block ends.

    Args:
        path: The folder, which need not exist.
        kind: The class of its rows.
        manifest: This run's claim, with what reports need besides.

    Raises:
        InputError: The folder is about another claim, damaged, in use or not writable.
    """
    from filelock import FileLock, Timeout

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
