"""A table of text, in every format that it is shown in. Text stays text in each."""

import html
import re
from dataclasses import dataclass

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
    "ε": r"$\varepsilon$",
}


@dataclass(frozen=True)
class Table:
    """The first `labels` columns and the last `remarks` are aligned left, and the rest right."""

    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    remarks: int = 0

    @property
    def _left(self) -> list[bool]:
        columns = len(self.header)
        return [not self.labels <= i < columns - self.remarks for i in range(columns)]

    def _cells(self) -> list[list[str]]:
        return [[one_line(cell) for cell in row] for row in (self.header, *self.rows)]

    def _padded(self, cells: list[list[str]]) -> list[list[str]]:
        widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
        return [
            [
                cell.ljust(width) if left else cell.rjust(width)
                for cell, width, left in zip(row, widths, self._left, strict=True)
            ]
            for row in cells
        ]

    def to_text(self) -> str:
        header, *rows = self._padded(self._cells())
        rule = ["-" * len(cell) for cell in header]
        return "\n".join("  ".join(row).rstrip() for row in (header, rule, *rows))

    def to_markdown(self) -> str:
        cells = [[re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", c) for c in r] for r in self._cells()]
        header, *rows = self._padded(cells)
        rule = ["-" * (len(c) - 1) + ":-"[left] for c, left in zip(header, self._left, strict=True)]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def to_latex(self) -> str:
        """A tabular that needs no package."""
        cells = [["".join(_LATEX.get(c, c) for c in cell) for cell in r] for r in self._cells()]
        header, *rows = (" & ".join(row) + r" \\" for row in self._padded(cells))
        align = "".join("l" if left else "r" for left in self._left)
        lines = [rf"\begin{{tabular}}{{{align}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
        return "\n".join([*lines, r"\end{tabular}", ""])

    def to_html(self) -> str:
        def line(tag: str, row: list[str]) -> str:
            sides = ["left" if left else "right" for left in self._left]
            cells = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>\n"

        header, *rows = self._cells()
        body = "".join(line("td", row) for row in rows)
        return f"<table>\n<thead>{line('th', header)}</thead>\n<tbody>\n{body}</tbody>\n</table>"
