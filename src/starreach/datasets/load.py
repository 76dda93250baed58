"""One entry to every reader."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from starreach.base.errors import InputError
from starreach.datasets import arrays, audio, folders, matlab, tables, text, ts
from starreach.datasets.dataset import Dataset
from starreach.datasets.options import MAX_BYTES, Options

_READERS: dict[str, Callable[[Path, Options], Dataset]] = {
    ".npz": arrays.read_npz,
    ".npy": arrays.read_npy,
    ".mat": matlab.read_mat,
    ".ts": ts.read_ts,
    ".csv": tables.read_table,
    ".tsv": tables.read_table,
    ".txt": tables.read_table,
    **dict.fromkeys(audio.SUFFIXES, audio.read_clip),
}


def load_dataset(
    source: Any,
    labels: Any = None,
    *,
    targets: Any = None,
    split: str | None = None,
    regression: bool = False,
    features: str | Sequence[str] | None = None,
    extras: Collection[str] = (),
    max_bytes: int = MAX_BYTES,
) -> Dataset:
    """Data from a file, a folder of audio, or arrays.

    Arrays are [sample, time, feature], a list of [time, feature], an (x, y) pair of those and
    their labels, a list or PyTorch `Dataset` of (sequence, label) pairs, or a mapping like an .npz
    file's. `labels` and `targets` are arrays or files, and replace any that the source has. `split`
    chooses from a source that has splits, "test" by default. `regression` reads labels as targets
    even if they are whole numbers. `features` names a table's feature columns in the model's order.
    Further arrays with an entry for each sample are kept for a model's other inputs; a warning
    names those that are not in `extras`, and any other that is not used. `max_bytes` limits the
    decompressed size.

    >>> import numpy as np
    >>> load_dataset([np.zeros((5, 2)), np.ones((3, 2))], [0, 1])
    <Dataset of 2 samples [3..5, 2], 2 classes>
    """
    columns = features.split(",") if isinstance(features, str) else features
    extras = [extras] if isinstance(extras, str) else extras
    options = Options(split, regression, columns, max_bytes, extras)
    if isinstance(source, Dataset):
        data = source
    elif isinstance(source, str | os.PathLike):
        data = _naming(Path(source), _read, options)
    else:
        named = source if isinstance(source, Mapping) else arrays.name_parts(source)
        data = arrays.from_named(named, options)
    if features is not None and data.feature_names is None:
        raise InputError("`features=` names a long-form table's columns, and this data has none")
    if labels is None and targets is None:
        return data
    labels, targets = (
        _naming(Path(y), _read_answers, options) if isinstance(y, str | os.PathLike) else y
        for y in (labels, targets)
    )
    return Dataset(
        data.sequences,
        **{"targets": targets} | options.answers(labels),
        names=data.names,
        feature_names=data.feature_names,
        sample_rate=data.sample_rate,
        pcm_steps=data.pcm_steps,
        extras=data.extras,
    )


def _read(path: Path, options: Options) -> Dataset:
    if path.is_dir():
        return folders.read_folder(path, options)
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise InputError(f"unknown kind of data; give a folder or one of {', '.join(_READERS)}")
    if options.split not in (None, "all") and suffix not in (".npz", ".mat"):
        raise InputError(f"a {suffix} file has no splits; leave `split=` out")
    return _READERS[suffix](path, options)


def _read_answers(path: Path, options: Options) -> Any:
    if path.suffix.lower() == ".npy":
        return arrays.read_array(path, options)
    return text.read_label_list(path, options)


def _naming(path: Path, reader: Callable[[Path, Options], Any], options: Options) -> Any:
    """Run a reader, and put the file's name before whatever it finds wrong."""
    try:
        if not (path.is_file() or path.is_dir()):
            raise InputError("no such file or folder")
        if path.is_file() and path.stat().st_size == 0:
            raise InputError("the file is empty")
        return reader(path, options)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}") from error
