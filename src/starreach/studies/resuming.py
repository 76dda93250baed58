"""Which of a folder's rows a resumed run takes as they are."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product
from typing import Any

from starreach.base.errors import InputError
from starreach.claims.cases import Case
from starreach.results.folder import Folder, load_array
from starreach.results.rows import UNCHECKED, AnyRow, RadiusRow, Row
from starreach.studies.context import Context

Key = tuple[Any, ...]


def needs_query(row: Row | RadiusRow | None, timeout: float) -> bool:
    if row is None or row.verdict == "error":
        return True
    return row.is_open and timeout > row.timeout


def standing_rows(
    folder: Folder[AnyRow], context: Context, cases: list[Case], asked: Collection[Key]
) -> dict[Key, AnyRow]:
    """The stored rows that are asked for, less what an unchecked release may have got wrong.

    Its proofs are done again. The rest of a row stands if the model, as read now, bears it out.
    """
    standing: dict[Key, AnyRow] = {}
    rest: Key
    for case, rest in product(cases, asked):
        if (row := folder.rows.get((case.sample, *rest))) is None:
            continue
        if row.version != UNCHECKED:
            standing[row.key] = row
        elif _borne_out(folder, context, case, row):
            # As an error it is asked again, and keeps only a refuted radius.
            standing[row.key] = replace(row.unproved(), verdict="error") if row.has_proof else row
    return standing


def _borne_out(folder: Folder[AnyRow], context: Context, case: Case, row: AnyRow) -> bool:
    if (row.label, row.predicted) != (case.label, case.predicted):
        return False
    if (row.verdict == "misclassified") != (case.verdict == "misclassified"):
        return False
    try:
        x = load_array(folder.path, row.counterexample) if row.counterexample else None
        return x is None or context.violates(case)(x)
    except InputError:
        return False
