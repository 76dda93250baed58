"""The Free Spoken Digit Dataset and Speech Commands, with their official splits."""

from pathlib import Path

from starreach.datasets.audio import read_clips
from starreach.datasets.dataset import Dataset


def fsdd(folder: str | Path, *, split: str = "test") -> Dataset:
    """The Free Spoken Digit Dataset. Each speaker's takes 0 to 4 are the test split."""
    folder = Path(folder)
    if (folder / "recordings").is_dir():
        folder /= "recordings"
    names = [
        path.name
        for path in sorted(folder.glob("*.wav"))
        if (int(path.stem.split("_")[2]) < 5) == (split == "test")
    ]
    return read_clips(folder, names, [name[0] for name in names], "0123456789")
