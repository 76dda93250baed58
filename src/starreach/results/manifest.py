"""A folder's manifest: what its rows are about, and which runs may add to them."""

import json
from pathlib import Path
from typing import Any

from starreach.base.errors import InputError
from starreach.engines.settings import Settings

FORMAT = 2
MANIFEST = "manifest.json"
#: What must agree before rows of two runs may stand in one table.
_IDENTITY = {
    "kind": "another command",
    "model_sha256": "another model",
    "trace_sha256": "another model",
    "data_sha256": "another data set",
    "layout": "another layout",
    "classes": "another order of classes",
    "goal": "another property",
    "threshold": "another threshold",
    "settings": "other settings",
}
#: Format 1 did not record these. Each of its rows is checked when a run next asks for it.
_SINCE_FORMAT_2 = ("trace_sha256", "threshold")


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{folder} is not a results folder: {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}); choose another folder") from None
    if not isinstance(manifest, dict) or "format" not in manifest:
        raise InputError(f"{path} was not written by starreach; choose another folder")
    if manifest["format"] not in (1, FORMAT):
        raise InputError(f"{path} has format {manifest['format']}; upgrade starreach to open it")
    if missing := [key for key in _identity(manifest) if key not in manifest]:
        raise InputError(f"{path} is damaged (it has no {missing[0]}); choose another folder")
    return manifest


def _identity(stored: dict[str, Any]) -> list[str]:
    return [key for key in _IDENTITY if stored["format"] > 1 or key not in _SINCE_FORMAT_2]


def resumed(folder: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """The manifest for a folder that a further run adds to, which must be of the same study."""
    for key in _identity(stored):
        before, now = stored[key], wanted[key]
        if key == "settings" and isinstance(before, dict):
            # A setting that a later version added was at its default when these rows were made.
            before = {name: getattr(Settings(), name) for name in now} | before
            changed = [name for name in before if before[name] != now.get(name)]
            before, now = ({name: s.get(name) for name in changed} for s in (before, now))
        if key == "trace_sha256" and None in (before, now):
            continue  # A subclass has taken the digest of one of our own models.
        if before != now:
            detail = "" if key.endswith("sha256") else f" ({before}, not {now})"
            raise InputError(
                f"{folder} holds results for {_IDENTITY[key]}{detail}; choose another folder"
            )
    # The rate places a hum, an echo or a band. Format 1 had no set that depends on it.
    rate = stored.get("sample_rate") if stored["format"] > 1 else None
    if rate and wanted["sample_rate"] not in (None, rate):
        raise InputError(
            f"{folder} holds results for another sample rate ({rate}, not "
            f"{wanted['sample_rate']}); choose another folder"
        )
    stored = stored | {"sample_rate": rate or wanted["sample_rate"]}
    if stored["format"] == 1:
        stored = wanted | {"title": stored.get("title", wanted["title"])}
    if "perturbations" in wanted and isinstance(known := stored.get("perturbations", {}), dict):
        return stored | {"perturbations": known | wanted["perturbations"]}
    return stored
