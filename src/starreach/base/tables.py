"""The one reader of text tables: rows, numbers and labels, as people and spreadsheets write them.

A CSV file and a data frame both become a `TextTable`, whose cells stay text until a caller asks for
numbers or labels. So every error can name its line. `datasets.tables` says what the columns mean.
"""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError
from starreach.base.reading import MAX_BYTES, check_size
from starreach.base.text import warn

MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null"}
#: Marks of a missing value that are also names: of a null class, North America, Min Nan.
_ALSO_NAMES = {"na", "nan", "null"}
_NUMBER = re.compile(r"[-+−]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+−]?\d+)?")
#: Of texts with only these characters, `float` reads just those that `_NUMBER` matches, once they
#: have a plain minus sign and a decimal point.
_NUMERALS = re.compile(r"[-+−.,0-9eE\d]*")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 100

#: The number of a line in its file, and its cells.
NumberedRow = tuple[int, list[str]]


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Read a UTF-8 file, with or without a byte-order mark."""
    # Split into Python strings, text takes about eight times its size.
    check_size(8 * path.stat().st_size, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError("the file is not UTF-8 text; save it as UTF-8 (CSV UTF-8)") from error


def split_rows(text: str, separator: str) -> Iterator[NumberedRow]:
    """Yield the rows that are neither blank nor comments, with their cells stripped."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            if any(cells) and (cells[0][:1] != "#" or any(cells[1:])):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} cannot be read: {error}") from error


def composed(text: str) -> str:
    """Return the one spelling of a text whose accents may be composed or not."""
    return unicodedata.normalize("NFC", text)


def column_key(name: str) -> str:
    """Return a column's name without case, spaces, punctuation or a unit in brackets."""
    return re.sub(r"[(\[].*[)\]]$|[\W_]", "", composed(name).casefold())


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


@dataclass(frozen=True)
class Cells:
    """Cells of one file that are read together, such as a column.

    Attributes:
        texts: The text of each cell.
        lines: The line that each is on.
        separator: What separates the file's cells, which says what decimal mark is usual.
        unit: What messages call a line. A data frame has rows.

    Example:
        >>> Cells(["1,5", "−2"], [1, 2], ";").numbers().tolist()
        [1.5, -2.0]
    """

    texts: Sequence[str]
    lines: Sequence[int] | Array
    separator: str = ","
    unit: str = "line"

    @classmethod
    def of(cls, rows: Sequence[NumberedRow], separator: str) -> "Cells":
        """Collect all cells of some rows, in reading order."""
        lines = [line for line, cells in rows for _ in cells]
        return cls([cell for _, cells in rows for cell in cells], lines, separator)

    def place(self, i: int) -> str:
        return f"{self.unit} {self.lines[i]}"

    def take(self, positions: Sequence[int] | Array) -> "Cells":
        at = np.asarray(positions).tolist()
        return replace(self, texts=[self.texts[i] for i in at], lines=[self.lines[i] for i in at])

    def numbers(self) -> Floats:
        """Read the cells as numbers, with one decimal mark for all.

        Raises:
            InputError: A cell is no number, or its mark may be a thousands separator.
        """
        joined = "".join(self.texts)
        try:
            if not _NUMERALS.fullmatch(joined):
                raise ValueError
            plain = self.plain_numbers() if "," in joined or "−" in joined else self.texts
            values = np.fromiter(map(float, plain), np.float64, len(plain))
        except ValueError:
            raise self._not_a_number() from None
        if "." in joined and "," in joined:
            raise InputError(
                f"{self._first_with('.')} but {self._first_with(',')}; use one decimal mark and no "
                "thousands separators"
            )
        # Semicolons come with decimal commas, and other separators with decimal points.
        mark = "." if self.separator == ";" else ","
        if mark in joined and all(_GROUPED.fullmatch(c) for c in self.texts if mark in c):
            raise InputError(
                f"{self._first_with(mark)}, which may be a decimal or thousands; save with commas "
                "between cells, decimal points and no thousands separators"
            )
        return values

    def plain_numbers(self) -> list[str]:
        """Return cells that are numbers as Python spells them."""
        return " ".join(self.texts).replace(",", ".").replace("−", "-").split(" ")

    def _not_a_number(self) -> InputError:
        i, cell = next((i, c) for i, c in enumerate(self.texts) if not is_number(c))
        if cell.casefold() in MISSING:
            return InputError(
                f"{self.place(i)} has a missing value or NaN ({cell!r}); fill or remove it"
            )
        return InputError(
            f"{self.place(i)} has {cell[:40]!r} where a number belongs; write it like -1234.5, "
            "with no thousands separators"
        )

    def _first_with(self, mark: str) -> str:
        return next(f"{self.place(i)} has {c!r}" for i, c in enumerate(self.texts) if mark in c)

    def labels(self) -> Array:
        """Read the cells as numbers if all are, and otherwise as names."""
        distinct = set(self.texts)
        words = {cell for cell in distinct if not is_number(cell)}
        if not words:
            return self.numbers()
        named = len(distinct) > 1 and words == distinct
        doubtful = {cell for cell in words if named and cell.casefold() in _ALSO_NAMES}
        missing = {c for c in words if c.casefold() in MISSING or re.fullmatch(r"#[A-Z/0]+[!?]", c)}
        missing -= doubtful | ({"-"} if "+" in words else set())
        at = [i for i, cell in enumerate(self.texts) if cell in (missing or words)]
        place, cell = self.place(at[0]), self.texts[at[0]][:40]
        if missing:
            raise InputError(f"{place} has no label ({cell!r}); fill it or remove the row")
        if len(at) == 1 and len(self.texts) > 2:
            raise InputError(
                f"{place} has the only label that is not a number, {cell!r}; correct it"
            )
        for name in sorted(doubtful):
            warn(f"the label {name!r} is read as a class, not as missing")
        return np.array(self.respelt().texts)

    def respelt(self) -> "Cells":
        """Give one spelling to names that differ only in case, Unicode form or a last full stop.

        The commonest spelling is kept. Names of one or two letters keep their case, which tells
        letters and phonemes apart.
        """
        counts = Counter(self.texts)
        lower = 2 * sum(map(str.islower, counts)) >= len(counts)
        kept: dict[str, str] = {}
        spelling = {}
        for name in sorted(counts, key=lambda name: (-counts[name], name.islower() != lower, name)):
            key = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
            spelling[name] = kept.setdefault(key if len(key) > 2 else name, composed(name))
        return replace(self, texts=[spelling[name] for name in self.texts])


@dataclass(frozen=True)
class TextTable:
    """Named columns of text.

    Attributes:
        header: The name of each column, which may be empty.
        columns: The cells of each column. All have the same lines.
    """

    header: list[str]
    columns: list[Cells]

    @classmethod
    def of(cls, header: list[str], rows: Iterable[NumberedRow], separator: str) -> "TextTable":
        """Arrange rows under a header. A row that repeats the header is left out."""
        lines, width = [], len(header)
        body: list[str] = []  # With a list for each row, the garbage collector takes the most time.
        for line, cells in rows:
            if len(cells) != width:
                if len(cells) < width or any(cells[width:]):
                    raise InputError(
                        f"line {line} has {len(cells)} cells and the header has {width}; remove "
                        f"notes and totals, and quote any cell that contains {separator!r}"
                    )
                cells = cells[:width]
            if cells != header:
                lines.append(line)
                body += cells
        if not body:
            raise InputError("there are no rows under the header")
        return cls(header, [Cells(body[c::width], lines, separator) for c in range(width)])

    @classmethod
    def find(cls, text: str, score: Callable[[list[str]], int]) -> "TextTable | None":
        """Find the header under any title rows, and the separator with it.

        Args:
            text: The content of a file.
            score: Says how much a row's cells look like the header, or 0 if they cannot be it.

        Returns:
            The table under the best row, or None if no row can be the header. Of equally good
            rows, the widest and then the first is taken.
        """
        found = []
        for order, separator in enumerate(_SEPARATORS):
            try:
                top = list(islice(split_rows(text, separator), _MAX_TITLE_ROWS))
            except InputError:  # under the wrong separator, a whole line is one overlong cell
                continue
            for line, cells in top:
                if points := score(cells):
                    found.append((-points, -sum(map(bool, cells)), line, order, cells))
        if not found:
            return None
        _, _, start, order, header = min(found)
        while not header[-1]:
            header.pop()
        rows = split_rows(text, _SEPARATORS[order])
        return cls.of(header, dropwhile(lambda row: row[0] <= start, rows), _SEPARATORS[order])

    @classmethod
    def from_frame(cls, frame: Any) -> "TextTable":
        """Take the columns of a pandas data frame, and the named levels of its index."""
        import pandas as pd

        frame = frame.to_pandas() if hasattr(frame, "to_pandas") else pd.DataFrame(frame)
        if frame.empty:
            raise InputError("the data frame is empty")
        if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
            frame = frame.rename_axis("timestamp")
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        frame = frame.reset_index(levels) if levels else frame
        columns = []
        for _, column in frame.items():
            # Python prints a float so that it reads back exactly.
            values = (column.astype(int) if column.dtype == bool else column).astype(object)
            texts = [str(value).strip() for value in values.where(column.notna(), "")]
            columns.append(Cells(texts, range(len(frame)), unit="row"))
        return cls([str(name).strip() for name in frame.columns], columns)

    def __len__(self) -> int:
        return len(self.columns[0].texts)

    def position(self, keys: Iterable[str]) -> int | None:
        """Return the column whose `column_key` is the first of `keys` that any column has."""
        own = list(map(column_key, self.header))
        for key in keys:
            if own.count(key) > 1:
                raise InputError(f"two columns are called {key}; rename or remove one")
            if key in own:
                return own.index(key)
        return None

    def named(self, name: str) -> int:
        """Return the column that a user has named, in any case."""
        folded = [composed(each).casefold() for each in self.header]
        if folded.count(wanted := composed(name).strip().casefold()) != 1:
            raise InputError(f"no one column is called {name!r} in {self.names()}")
        return folded.index(wanted)

    def names(self, columns: Iterable[int] | None = None) -> str:
        """List the names of some columns, or of all, for a message."""
        names = self.header if columns is None else [self.header[c] for c in columns]
        return ", ".join(names if len(names) <= 30 else [*names[:24], "...", *names[-4:]])

    def block(self, columns: Sequence[int]) -> Cells:
        """Return the cells of some columns row by row, which is their order in memory too."""
        first, rows = self.columns[0], zip(*(self.columns[c].texts for c in columns), strict=True)
        lines = np.repeat(first.lines, len(columns))
        return replace(first, texts=list(chain.from_iterable(rows)), lines=lines)

    def take(self, rows: Sequence[int]) -> "TextTable":
        return TextTable(self.header, [column.take(rows) for column in self.columns])
