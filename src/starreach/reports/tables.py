"""A table of text, in every format that it is shown in: plain, Markdown, LaTeX and HTML.

Each format escapes the cells, so users' text stays text.
"""

import html
import re
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from starreach.base.files import check_replaceable, head, write_atomically
from starreach.base.text import one_line

_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's \\, these would be read as its options.
    "[": "{[}",
    "*": "{*}",
    "–": "--",
    "ε": r"$\varepsilon$",
    "σ": r"$\sigma$",
    "±": r"$\pm$",
    "·": r"$\cdot$",
}
#: The whole of a file that holds one table and nothing else. Its rows are padded to one length.
_MARKDOWN_FILE = re.compile(r"(?P<rows>(\| .* \|\n)+)")
_LATEX_FILE = re.compile(
    r"\\begin\{tabular\}\{[lr]+\}\n\\(hline|toprule)\n(.*\\(multicolumn|cline|cmidrule).*\n)*+"
    r"(?P<rows>(.* \\\\\n|\\(hline|midrule|bottomrule)\n)+)\\end\{tabular\}\n"
)
#: The headers of the tables that reports export, so that one of them may replace another.
_OWN_HEADER = re.compile(r"(\| )?((perturbation|class|sample) .*\bproved|ε |\$\\varepsilon\$ )")
_MOST_BYTES = 1 << 26


@dataclass(frozen=True, repr=False)
class Table:
    """Rows of text under a header.

    Each method that takes a `path` also writes its text there. It replaces only a file that holds
    nothing but a table by starreach in the same format.

    Attributes:
        header: The name of each column.
        rows: The cells, row by row.
        labels: How many leading columns are aligned left. Numbers are aligned right.
        remarks: How many trailing columns are aligned left.
        groups: For each column, the headings above its name, from the top down. Neighbours with
            the same headings share them. All columns have equally many, of which some may be "".
    """

    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    remarks: int = 0
    groups: tuple[tuple[str, ...], ...] = ()

    @property
    def _left(self) -> list[bool]:
        columns = len(self.header)
        return [not self.labels <= i < columns - self.remarks for i in range(columns)]

    def _cells(self) -> list[list[str]]:
        return [[one_line(cell) for cell in row] for row in (self.header, *self.rows)]

    def _spans(self) -> list[list[tuple[str, slice]]]:
        """Return, for each line above the header, its headings and the columns under each."""
        lines = []
        for depth in range(len(self.groups[0]) if self.groups else 0):
            line, start = [], 0
            for above, run in groupby(headings[: depth + 1] for headings in self.groups):
                line.append((one_line(above[-1]), slice(start, start := start + len(list(run)))))
            lines.append(line)
        return lines

    def _padded(self, cells: list[list[str]], widths: list[int]) -> list[list[str]]:
        return [
            [
                cell.ljust(width) if left else cell.rjust(width)
                for cell, width, left in zip(row, widths, self._left, strict=True)
            ]
            for row in cells
        ]

    def to_text(self) -> str:
        """Return the table in aligned columns, for a terminal."""
        cells, spans = self._cells(), self._spans()
        widths = _widths(cells)

        def room(columns: slice) -> int:
            return sum(width + 2 for width in widths[columns]) - 2

        for text, columns in (span for line in spans[::-1] for span in line):
            widths[columns.start] += max(len(text) - room(columns), 0)
        above = [[text.center(room(columns)) for text, columns in line] for line in spans]
        header, *rows = self._padded(cells, widths)
        rule = ["-" * width for width in widths]
        return "\n".join("  ".join(row).rstrip() for row in (*above, header, rule, *rows))

    def to_markdown(self, path: str | Path | None = None) -> str:
        """Return the table in Markdown. It has one line of header, so groups join the names."""
        cells = self._cells()
        for k, headings in enumerate(self.groups):
            cells[0][k] = one_line(" ".join(filter(None, [*headings, cells[0][k]])))
        cells = [[re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", c) for c in row] for row in cells]
        header, *rows = self._padded(cells, _widths(cells))
        rule = ["-" * (len(c) - 1) + ":-"[left] for c, left in zip(header, self._left, strict=True)]
        text = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return _written(text, path, "Markdown", _MARKDOWN_FILE)

    def to_latex(self, path: str | Path | None = None, *, booktabs: bool = False) -> str:
        """Return a LaTeX tabular. It needs no package, unless it has the rules of `booktabs`."""
        top, middle, bottom = ("toprule", "midrule", "bottomrule") if booktabs else ("hline",) * 3
        under = r"\cmidrule(lr)" if booktabs else r"\cline"
        align = "".join("l" if left else "r" for left in self._left)
        lines = [rf"\begin{{tabular}}{{{align}}}", f"\\{top}"]
        for line in self._spans():
            parts = (rf"\multicolumn{{{c.stop - c.start}}}{{c}}{{{_latex(t)}}}" for t, c in line)
            lines.append(" & ".join(parts) + r" \\")
            lines.append(" ".join(f"{under}{{{c.start + 1}-{c.stop}}}" for t, c in line if t))
        cells = [list(map(_latex, row)) for row in self._cells()]
        header, *rows = (" & ".join(row) + r" \\" for row in self._padded(cells, _widths(cells)))
        lines += [header, f"\\{middle}", *rows, f"\\{bottom}", r"\end{tabular}"]
        return _written("\n".join(filter(None, lines)) + "\n", path, "LaTeX", _LATEX_FILE)

    def to_html(self) -> str:
        """Return an HTML table element."""

        def line(tag: str, row: list[str]) -> str:
            sides = ["left" if left else "right" for left in self._left]
            cells = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>\n"

        above = ""
        for spans in self._spans():
            cells = (f'<th colspan="{c.stop - c.start}">{html.escape(t)}</th>' for t, c in spans)
            above += f"<tr>{''.join(cells)}</tr>\n"
        header, *rows = self._cells()
        top, body = above + line("th", header), "".join(line("td", row) for row in rows)
        return f"<table>\n<thead>{top}</thead>\n<tbody>\n{body}</tbody>\n</table>"

    __repr__ = to_text
    _repr_html_ = to_html


def _widths(cells: list[list[str]]) -> list[int]:
    return [max(3, *map(len, column)) for column in zip(*cells, strict=True)]


def _latex(text: str) -> str:
    # A hyphen before a number is a minus sign, unless it joins two words.
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", "".join(_LATEX.get(c, c) for c in text))


def _header(text: str, whole_file: re.Pattern[str]) -> str | None:
    """Return the header's words, if the text is exactly one table as this module lays it out."""
    if not (match := whole_file.fullmatch(text)):
        return None
    rows = [row for row in match["rows"].split("\n") if row.endswith(("|", "\\"))]
    return " ".join(rows[0].split()) if len(set(map(len, rows))) == 1 else None


def _written(text: str, path: str | Path | None, form: str, whole_file: re.Pattern[str]) -> str:
    def is_own(file: Path) -> bool:
        header = _header(head(file, _MOST_BYTES).decode().replace("\r\n", "\n"), whole_file)
        return bool(header and (_OWN_HEADER.match(header) or header == _header(text, whole_file)))

    if path is not None:
        check_replaceable(path, f"a {form} table by starreach", is_own)
        write_atomically(path, text)
    return text
