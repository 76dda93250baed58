"""`load_dataset`, the one entry to every reader. It chooses a reader, and attaches the labels."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.audio import SUFFIXES
from starreach.base.errors import InputError
from starreach.base.reading import MAX_BYTES, read_npy, reading
from starreach.base.tables import TextTable, read_text
from starreach.datasets import arrays, audio, folders, label_files, matlab, tables, ts
from starreach.datasets.dataset import Dataset
from starreach.datasets.options import NoSuchSplitError, ReadOptions

_TABLES = (".csv", ".tsv", ".txt")
_READERS: dict[str, Callable[[Path, ReadOptions], Dataset]] = {
    ".npz": arrays.read_npz,
    ".npy": lambda path, o: arrays.from_named({"x": read_npy(path, o.max_bytes)}, o),
    ".mat": matlab.read_mat,
    ".ts": ts.read_ts,
    **dict.fromkeys(_TABLES, tables.read_table_file),
    **dict.fromkeys(SUFFIXES, lambda path, o: audio.read_clips(path.parent, [path.name], o)),
}
_COLUMNS = ("id", "time", "label", "target")
_NO_ANSWERS = {"labels": None, "targets": None, "class_names": None, "labels_every_step": False}


def load_dataset(
    source: Any,
    labels: Any = None,
    *,
    targets: Any = None,
    split: str | None = None,
    regression: bool = False,
    every_step: bool = False,
    id: str | None = None,
    time: str | None = None,
    label: str | None = None,
    target: str | None = None,
    features: str | Sequence[str] | None = None,
    row_samples: bool = False,
    extras: Collection[str] = (),
    max_bytes: int = MAX_BYTES,
) -> Dataset:
    """Read data from a file, a folder of audio, a data frame or arrays.

    Args:
        source: A path, a pandas data frame, an array [sample, time, feature], a list of
            [time, feature], an (x, y) pair of those and their labels, a list or PyTorch `Dataset`
            of (sequence, label) pairs, or a mapping like that of an .npz file.
        labels: An array or a file of labels, which replace any that the source has.
        targets: An array or a file of a regression's targets, which do so too.
        split: "train", "validation", "test" or "all", for a source that has splits. The default is
            the test split.
        regression: Whether to read labels as targets even if they are whole numbers.
        every_step: Whether the labels are those of time steps. They are then kept in `targets`.
        id: The column of a table that says which sample a row belongs to.
        time: The column of a table that orders the steps.
        label: The column of a table, or the named array, that holds the classes, or "none". For a
            table with no header it is "first" or "last".
        target: The column or the named array that holds a regression's targets.
        features: The feature columns of a table, in the model's order.
        row_samples: Whether each row of a table with no ids and no times is a sample of one step.
        extras: The names of further arrays that the model takes. Every array with an entry for each
            sample is kept, and a warning names those that are neither used nor listed here.
        max_bytes: The limit on the decompressed size.

    Raises:
        InputError: The data is damaged or ambiguous. The message names the cause.

    Example:
        >>> load_dataset([np.zeros((5, 2)), np.ones((3, 2))], [0, 1])
        <Dataset of 2 samples [3..5, 2], 2 classes>
    """
    options = ReadOptions(
        split=split,
        regression=regression,
        every_step=every_step,
        features=features.split(",") if isinstance(features, str) else features,
        id=id,
        time=time,
        label=label,
        target=target,
        row_samples=row_samples,
        max_bytes=max_bytes,
        extras=[extras] if isinstance(extras, str) else extras,
    )
    if labels is None and targets is None:
        data = _read(source, options)
        return data if target is None else data.replace(target_name=target)
    # The named columns are the data's if it is a table, and otherwise those of the labels' table.
    plain = replace(options, id=None, time=None, label=None, target=None)
    for_data, for_answers = (options, plain) if _is_table(source) else (plain, options)
    if _has_named_arrays(source):
        for_data = replace(for_data, label="none")
    lacking = None
    try:
        data = _read(source, for_data)
    except NoSuchSplitError as error:
        if error.splits:
            raise
        data, lacking = _read(source, replace(for_data, split=None)), error
    found = dict(_NO_ANSWERS)
    for given, how in (labels, for_answers), (targets, replace(for_answers, regression=True)):
        if given is not None:
            data, answers, has_splits = _read_answers(given, data, how)
            found, lacking = found | answers, None if has_splits else lacking
    if lacking is not None:
        raise lacking
    return data.replace(**found, target_name=target)


def _is_table(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in _TABLES
    return hasattr(source, "columns")


def _has_named_arrays(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in (".npz", ".mat")
    return isinstance(source, Mapping)


def _read(source: Any, options: ReadOptions) -> Dataset:
    """Read a source with the labels that it holds itself."""
    if not _is_table(source):
        for name in ("features", *(("id", "time") if _has_named_arrays(source) else _COLUMNS)):
            if getattr(options, name) is not None:
                raise InputError(f"`{name}=` names a table's columns, and this data has none")
    if isinstance(source, Dataset):
        if not (options.every_step and source.labels_every_step):
            return source
        values = source.targets if source.labels is None else source.labels
        steps = [np.full(len(x), y) for x, y in zip(source.sequences, values, strict=True)]  # type: ignore[arg-type]
        return source.replace(labels=None, targets=steps, labels_every_step=False)
    if not isinstance(source, str | os.PathLike):
        if _is_table(source):
            return tables.read_table(TextTable.from_frame(source), Path(), options)
        named = source if isinstance(source, Mapping) else arrays.name_parts(source)
        return arrays.from_named(named, options)
    with reading(source) as path:
        if path.is_dir():
            return folders.read_folder(path, options)
        if path.stat().st_size == 0:
            raise InputError("the file is empty")
        if (suffix := path.suffix.lower()) not in _READERS:
            raise InputError(f"unknown kind of data; give a folder or one of {', '.join(_READERS)}")
        if suffix not in (".npz", ".mat", *_TABLES):
            options.check_no_split()
        return _READERS[suffix](path, options)


def _read_answers(
    given: Any, data: Dataset, options: ReadOptions
) -> tuple[Dataset, dict[str, Any], bool]:
    """Read labels or targets that are given beside the data.

    Returns:
        The samples that they are for, the keywords of `Dataset` that hold them, and whether they
        came from a table with splits.
    """
    steps = [len(x) for x in data.sequences]
    if not isinstance(given, str | os.PathLike):
        return data, options.answers(given, steps), False
    with reading(given) as path:
        if path.suffix.lower() == ".npy":
            return data, options.answers(read_npy(path, options.max_bytes), steps), False
        if not (content := read_text(path, options.max_bytes)):
            raise InputError("the file is empty")
        if table := tables.find_table(content, options):
            has_splits = tables.ColumnRoles.of(table, options).split is not None
            return *label_files.answers_from_table(table, data, options), has_splits
        return data, label_files.answers_from_rows(content, data, options), False
