"""Reads the names of the classes from the label file that TFLite's metadata tools pack in a model.

Those tools append a ZIP archive of associated files to the flatbuffer. A label file has one name on
each line, in the order of the outputs.
"""

import zlib
from io import BytesIO
from zipfile import BadZipFile, ZipFile

#: A larger file is no list of labels, and no more than this many files are looked at.
_MOST_BYTES, _MOST_FILES = 2**20, 64


def packed_labels(flatbuffer: bytes, classes: int) -> tuple[str, ...] | None:
    """Return the lines of the one packed file that has a different name for each class, if any."""
    found = set()
    try:
        with ZipFile(BytesIO(flatbuffer)) as archive:
            for entry in archive.infolist()[:_MOST_FILES]:
                if "label" in entry.filename.lower() and entry.file_size <= _MOST_BYTES:
                    lines = archive.read(entry).decode("utf-8-sig").strip().splitlines()
                    found.add(tuple(map(str.strip, lines)))
    except (BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
        return None  # The runtime ignores the archive too.
    fitting = [names for names in found if len(names) == len(set(names) - {""}) == classes > 1]
    return fitting[0] if len(fitting) == 1 else None
