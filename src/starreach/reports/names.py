"""Puts the perturbations and counterexamples of rows into words.

A folder may hold a user's own kinds, whose code is not at hand when it is opened. So titles and
units come from the descriptions in its manifest.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, cast

from starreach.perturbations import KINDS, Description, Perturbation
from starreach.results.rows import BaseRow, ProbabilityRow, RadiusRow, Row

PROBABILITY_COLUMNS = "proved low", "proved high", "estimate", "interval", "draws"
#: How an array enters a perturbation's options: after its files' names, or as the whole value.
_DIGEST = re.compile(r"(@|\b\w+=)[0-9a-f]{12}\b(?![.@])")


def _without_digests(options: str) -> str:
    return " ".join(_DIGEST.sub("", options).split())


class Names:
    """The titles and units of the perturbations that one table or plot shows.

    Args:
        manifests: They keep a description of each kind. A kind that they lack is built in.
        shown: The kinds and options that appear together. A digest is left out of a title unless
            it tells two of them apart.
    """

    def __init__(
        self, manifests: Iterable[Mapping[str, Any]] = (), shown: Iterable[tuple[str, str]] = ()
    ) -> None:
        self._stored: dict[str, Any] = {}
        for manifest in manifests:
            self._stored |= manifest.get("perturbations") or {}
        self._alike = Counter((kind, _without_digests(options)) for kind, options in set(shown))

    @classmethod
    def of(cls, perturbations: Sequence[Perturbation]) -> "Names":
        stored = {p.name: p.description.stored() for p in perturbations}
        return cls([{"perturbations": stored}], [(p.name, p.options) for p in perturbations])

    def __getitem__(self, kind: str) -> Description:
        if kind in self._stored:
            return Description.from_stored(self._stored[kind])
        return KINDS[kind].description if kind in KINDS else Description()

    def title(self, kind: str, options: str = "") -> str:
        title = self[kind].title
        if self._alike[kind, short := _without_digests(options)] == 1:
            options = short
        return f"{kind if title is None else title} {options}".strip()

    def size(self, kind: str, eps: float, digits: int = 10) -> str:
        """Write ε with its unit and any signal-to-noise ratio, as in "-20 dB (20 dB SNR)"."""
        about = self[kind]
        snr = f" ({about.text(-eps, digits)} SNR)" if about.snr else ""
        return about.text(eps, digits) + snr

    def radii(self, kind: str, proved: float, refuted: float) -> list[str]:
        """Write a proved and a refuted radius, each rounded to claim no more than is known."""
        return [self[kind].text(proved, 4, "down"), self[kind].text(refuted, 4, "up")]

    def heading(self, kind: str, options: str, eps: float) -> str:
        return f"{self.title(kind, options)} at {self.size(kind, eps, 4)}"


def refuted_at(row: BaseRow) -> float:
    """Return the ε at which a row's counterexample was found."""
    return row.refuted if isinstance(row, RadiusRow) else cast(Row, row).eps


def moves_weights(row: BaseRow) -> bool:
    """Tell whether a row is about noise on the weights, alone or in a chain."""
    return "weights" in row.perturbation.split("+")


def finding(row: BaseRow) -> str:
    """Put a row's counterexample into words, as in "gain -5.2 dB turns 3 into 8"."""
    if not row.becomes:
        return row.parameters
    if not row.class_name:
        when = "" if (moment := getattr(row, "moment", None)) is None else f" ({moment:.2f} s)"
        return f"{row.parameters or 'the noise'} gives {row.becomes}{when}"
    return f"{row.parameters or 'the noise'} turns {row.class_name} into {row.becomes}"


def grade(row: Row) -> str:
    """Say how far an open query came, or nothing if it came nowhere. The share is rounded down.

    Example:
        >>> from types import SimpleNamespace
        >>> grade(SimpleNamespace(proved_share=0.978, draws=12000))
        '97% of the range is proved, and 12,000 draws found no failure'
        >>> grade(SimpleNamespace(proved_share=0.99996, draws=0))
        '99.99% of the range is proved'
    """
    parts, share = [], row.proved_share or 0.0
    scale = 1 if 0.01 <= share < 0.99 else 100
    if percent := min(math.floor(100 * scale * share) / scale, 99.99):
        parts.append(f"{percent:g}% of the range is proved")
    if row.draws:
        parts.append(f"{row.draws:,} draw{'s' * (row.draws > 1)} found no failure")
    return ", and ".join(parts)


def probability_text(value: float | None, rounding: Literal["nearest", "down", "up"]) -> str:
    """Write a probability with three digits. A bound is rounded outwards."""
    return "n/a" if value is None else Description().number(value, 3, rounding)


def probability_cells(row: ProbabilityRow) -> dict[str, str]:
    """Write a row's bounds and its estimate, by the heading of their column."""
    low, least = (probability_text(end, "down") for end in (row.low, row.estimate_low))
    high, most = (probability_text(end, "up") for end in (row.high, row.estimate_high))
    cells = low, high, probability_text(row.estimate, "nearest"), f"{least} to {most}", row.draws
    shown = row.verdict != "misclassified"
    return {name: str(cell) * shown for name, cell in zip(PROBABILITY_COLUMNS, cells, strict=True)}


def kind_order(kind: str) -> int:
    """Return a sort key that puts the built-in kinds first, in the order of the manual."""
    return [*KINDS, kind].index(kind)
