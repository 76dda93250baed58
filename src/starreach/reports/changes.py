"""What `starreach compare` finds between two sign-offs, or between two results folders.

Requirements are matched first, and each pair is then a `Comparison` of its rows. A results folder
counts as a sign-off with a single requirement that has no name.
"""

from dataclasses import dataclass
from pathlib import Path

from starreach.base.errors import InputError
from starreach.reports.comparison import Comparison, has_any_proof, opened_report
from starreach.reports.markup import written_page
from starreach.reports.requirements import MET, Requirement
from starreach.reports.signoff import is_signoff, load_signoff


@dataclass(frozen=True)
class RequirementChange:
    """One requirement on both sides. A side is None if its plan lacks the requirement.

    Attributes:
        comparison: Their rows side by side, or None if they cannot be matched.
        obstacle: Why they cannot.
    """

    before: Requirement | None
    after: Requirement | None
    comparison: Comparison | None = None
    obstacle: str = ""

    @property
    def name(self) -> str:
        old, new = (side and side.name for side in (self.before, self.after))
        return f"{new} (was {old})" if old and new and old != new else new or old or ""

    @property
    def counts(self) -> tuple[int, int, int]:
        """The proofs that were lost, that were gained, and that the later run did not attempt."""
        if (both := self.comparison) is not None:
            return len(both.lost), len(both.gained), len(both.not_repeated)
        return 0, 0, sum(map(has_any_proof, self.before.report.rows)) if self.before else 0

    @property
    def is_no_longer_met(self) -> bool:
        was_met = self.before is not None and bool(self.name) and self.before.outcome == MET
        return was_met and (self.after is None or self.after.outcome != MET)

    @property
    def summary(self) -> str:
        return _in_words(*self.counts) + f"; {self.obstacle}" * bool(self.obstacle)


class Changes:
    """The requirements of two folders, in the later one's order, with what changed in each.

    Raises:
        InputError: Only one folder is a sign-off, or nothing in them can be compared.
    """

    def __init__(self, before: Path, after: Path) -> None:
        self.before, self.after = before, after
        if is_signoff(before) or is_signoff(after):
            old, new = (load_signoff(folder).requirements for folder in (before, after))
            self.requirements = _matched(old, new)
            if not any(each.before and each.after for each in self.requirements):
                raise InputError(f"{before} and {after} have no requirement in common")
        else:
            reports = opened_report(before), opened_report(after)
            first, second = (Requirement("", report) for report in reports)
            self.requirements = [RequirementChange(first, second, Comparison(*reports))]

    @property
    def has_loss(self) -> bool:
        """Whether the later run lacks any proof of the earlier, or fails to meet what that met."""
        return any(e.counts[0] or e.counts[2] or e.is_no_longer_met for e in self.requirements)

    @property
    def summary(self) -> str:
        """The totals in words, as in "2 lost, 1 gained"."""
        totals = map(sum, zip(*(each.counts for each in self.requirements), strict=True))
        count = sum(each.is_no_longer_met for each in self.requirements)
        unmet = f", {count} requirement{'s' * (count > 1)} no longer met" * bool(count)
        return _in_words(*totals) + unmet

    def to_html(self, path: str | Path | None = None) -> str:
        """Return the page for a reviewer, and write it if there is a path."""
        from starreach.reports.page import comparison_page

        return written_page(lambda: comparison_page(self), path)


def _in_words(lost: int, gained: int, missing: int) -> str:
    absent = f", {missing} proved before but not run after" * bool(missing)
    return f"{lost} lost, {gained} gained{absent}"


def _matched(old: list[Requirement], new: list[Requirement]) -> list[RequirementChange]:
    """Pair requirements by their names, and then any that were renamed by what they ask."""
    names = {each.name for each in new}
    left = {each.name: each for each in old}
    changes = []
    for later in new:
        if later.name in left:
            changes.append(_paired(left.pop(later.name), later))
            continue
        pairs = (_paired(each, later) for name, each in left.items() if name not in names)
        change = next((pair for pair in pairs if pair.comparison), None)
        if change and change.before:
            del left[change.before.name]
        changes.append(change or RequirementChange(None, later, obstacle="it is new"))
    dropped = (RequirementChange(each, None, obstacle="it was dropped") for each in left.values())
    return [*changes, *dropped]


def _paired(before: Requirement, after: Requirement) -> RequirementChange:
    try:
        return RequirementChange(before, after, Comparison(before.report, after.report))
    except InputError as error:
        return RequirementChange(before, after, obstacle=str(error))
