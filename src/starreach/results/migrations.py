"""Every migration of a results folder, from each earlier format to today's.

A folder is migrated in memory whenever it is read, and on disk when a run next adds to it. Nothing
outside this file knows how an earlier format looked.

| Format | Written by | It differs from the next in this |
|---|---|---|
| 1 | 0.1.0 | Rows end at `note`. The manifest has no threshold, and may lack a known sample rate. |
| 2 | 0.2.0 | The manifest is no `Claim`. Audio did not saturate, and `mix` had one stretch. |
| 3 | 0.3.0 | |

The manifest and the table are two files, and a run may be killed between writing them. So a row's
migration goes by the row's own `version`, and changes nothing when it is applied again.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from starreach.results.rows import COUNTS_AS_OPEN, UNCHECKED, AnyRow, Key, RadiusRow, Row

FORMAT = 3
PREDATES = (
    f"proved by starreach {UNCHECKED}, which predates fixes of false verdicts; {COUNTS_AS_OPEN}"
)
#: What format 1's rows hold in the columns that it lacks, where that is not their default.
FORMAT_1_CELLS = {"version": UNCHECKED}
#: The kinds that saturate at full scale since format 3.
_SATURATING = {"gain", "mix", "hum", "eq", "echo"}
_UNSATURATED = "full_scale=inf"

Manifest = dict[str, Any]


def _from_format_1(manifest: Manifest) -> Manifest:
    """Leave out an empty sample rate: no set of that format needed one, so it was not sought."""
    return {key: value for key, value in manifest.items() if (key, value) != ("sample_rate", None)}


def _from_format_2(manifest: Manifest) -> Manifest:
    """Give the claim's fields their names. Those that stay absent are unrecorded, and match any."""
    # This hash also covered any front end and stream, so it was not that of the file.
    renamed = {"model_sha256": "model_digest"}
    manifest = {renamed.get(key, key): value for key, value in manifest.items()}
    if isinstance(goal := manifest.get("goal"), str):
        manifest["goal"] = re.sub(r" at the threshold \S+( to \S+)?", "", goal)
    return manifest


_MIGRATIONS: dict[int, Callable[[Manifest], Manifest]] = {1: _from_format_1, 2: _from_format_2}


def migrated_manifest(manifest: Manifest) -> Manifest:
    """Bring a manifest of any format from 1 to `FORMAT` up to date."""
    for number in range(manifest["format"], FORMAT):
        manifest = _MIGRATIONS[number](manifest)
    return manifest | {"format": FORMAT}


def migrated_row(row: AnyRow) -> AnyRow:
    """Bring a stored row up to date. It keeps its verdict, and stays about the same set."""
    if not row.version.startswith(("0.1.", "0.2.")):
        return row
    if row.version == UNCHECKED and row.has_proof:
        own = row.note.partition(f"proved by starreach {UNCHECKED}")[0].removesuffix("; ")
        row = replace(row, note="; ".join(filter(None, [own, PREDATES])))
    # A false proof at 0 dB left the radius there or above.
    if isinstance(row, RadiusRow) and row.perturbation.split("+")[-1] == "hum" and row.proved >= 0:
        row = _doubted(row, "could skip a part of the set at 0 dB")
    return replace(row, options=_old_set(row.perturbation, row.options))


def doubted_rows(
    rows: Mapping[Key, AnyRow], rounds_coarsely: Callable[[], bool]
) -> dict[Key, AnyRow]:
    """Return the rows whose proofs count as open because of how the model rounds, with a note.

    Format 2 does not record that, so only a run that resumes the folder can tell.

    Args:
        rows: The folder's rows.
        rounds_coarsely: Tells whether the model has a tie or an absorption that 0.2.0 overlooked.
    """
    noted = {key: _doubted(row, "overlooked how this model rounds") for key, row in rows.items()}
    changed = {key: row for key, row in noted.items() if row is not rows[key]}
    return changed if changed and rounds_coarsely() else {}


def _doubted(row: AnyRow, fault: str) -> AnyRow:
    """Make whatever 0.2.0 proved in this row count as open, and say why."""
    has_proof = row.has_proof or (isinstance(row, Row) and bool(row.steps_verified))
    if not (has_proof and row.version.startswith("0.2.")) or row.is_unchecked:
        return row
    reason = f"proved by starreach {row.version}, which {fault}; {COUNTS_AS_OPEN}"
    return replace(row, note="; ".join(filter(None, [row.note, reason])))


def _old_set(perturbation: str, options: str) -> str:
    """Spell out today's options for the set that these named in formats 1 and 2.

    Example:
        >>> _old_set("mix+db", "mix -20 dB noise=fan.wav@0123456789ab, then db")
        'mix -20 dB noise=fan.wav@0123456789ab offsets=0, then db full_scale=inf'
    """
    parts = set(perturbation.split("+"))
    if not parts & _SATURATING or options.endswith(_UNSATURATED):
        return options
    if "mix" in parts:
        options = re.sub(r"\bnoise=(.*?@)??[0-9a-f]{12}(?![\w.@])", r"\g<0> offsets=0", options)
    return f"{options} {_UNSATURATED}".lstrip()
