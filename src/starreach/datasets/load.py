"""One entry to every reader."""

from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.errors import InputError
from starreach.datasets.dataset import Dataset


def load_dataset(source: Any) -> Dataset:
    """Read an .npz or a .ts file."""
    if isinstance(source, Dataset):
        return source
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            x = arrays["x"]
            if "lengths" in arrays:
                x = [s[:n] for s, n in zip(x, arrays["lengths"], strict=True)]
            return Dataset(x, arrays.get("y"))
    head, body = path.read_text().split("@data")
    rows = [line.split(":") for line in body.split()]
    x = [np.array([field.split(",") for field in row[:-1]], float).T for row in rows]
    return Dataset(
        x, [row[-1] for row in rows], class_names=head.split("@classLabel")[1].split()[1:]
    )
