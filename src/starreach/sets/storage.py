"""Stars and unions in .npz archives, with no pickle. docs/stars.md describes the format."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import InputError, UnsupportedError
from starreach.base.files import check_replaceable, write_atomically
from starreach.base.reading import open_npz
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import IDENTITY, Forms, Variables
from starreach.sets.predicate import Constraints, Predicate
from starreach.solvers.matrices import Matrix, sparse

VERSION = 1
MAX_BYTES = 2**32


def _matrix_entries(name: str, variables: Variables, matrix: Matrix) -> dict[str, Array]:
    entries = {f"{name}/variables": variables}
    if isinstance(matrix, np.ndarray):
        return {**entries, f"{name}/matrix": matrix}
    return entries | {
        f"{name}/{key}": getattr(matrix, key) for key in ("data", "indices", "indptr")
    }


def _is_star_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with open_npz(path) as archive:
        return "starreach_stars" in archive


def save(
    path: str | PathLike[str], members: Sequence[Enclosure], shape: tuple[int, ...], exact: bool
) -> None:
    """Write the members of a union. Only another file of stars is replaced."""
    check_replaceable(path := Path(path), "a file of stars", _is_star_file)
    entries: dict[str, Any] = {"starreach_stars": VERSION, "count": len(members), "exact": exact}
    entries["shape"] = np.array(shape, np.int64)
    for k, parts in enumerate(members):
        forms = parts.forms
        entries[f"{k}/vectors"] = np.array([forms.centre, forms.error, parts.lower, parts.upper])
        entries[f"{k}/tight"] = parts.tight
        entries[f"{k}/groups"] = np.array([name.hex() for name in parts.predicate.groups], "U32")
        entries |= _matrix_entries(str(k), forms.variables, forms.generators)
        for name, rows in parts.predicate.groups.items():
            entries[f"{name.hex()}/limit"] = rows.limit
            entries |= _matrix_entries(name.hex(), rows.variables, rows.matrix)
    np.savez_compressed(content := io.BytesIO(), **entries)
    try:
        write_atomically(path, content.getvalue())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _floats(array: Array, *shape: int) -> Floats:
    _require(array.dtype == np.float64 and array.shape == shape, "an array has the wrong form")
    _require(not np.isnan(array).any(), "it holds NaN")
    return array


def _matrix(archive: Mapping[str, Array], name: str, height: int) -> tuple[Variables, Matrix]:
    variables = archive[f"{name}/variables"]
    distinct = variables.dtype == IDENTITY and variables.shape == np.unique(variables).shape
    _require(distinct, "its variables are not distinct identities")
    if f"{name}/matrix" in archive:
        return variables, _floats(archive[f"{name}/matrix"], height, len(variables))
    data, indices, indptr = (archive[f"{name}/{key}"] for key in ("data", "indices", "indptr"))
    matrix = sparse().csr_array(
        (_floats(data, data.size), indices, indptr), (height, len(variables))
    )
    matrix.check_format()
    return variables, matrix


def _read(archive: Mapping[str, Array]) -> tuple[list[Enclosure], tuple[int, ...], bool]:
    shape = tuple(int(n) for n in archive["shape"])
    _require(min(shape, default=0) >= 0 and archive["count"] > 0, "its sizes are not positive")
    size, members = int(np.prod(shape)), []
    groups: dict[str, Constraints] = {}
    for k in range(int(archive["count"])):
        centre, error, lower, upper = _floats(archive[f"{k}/vectors"], 4, size)
        _require((error >= 0).all() and (lower <= upper).all(), "an interval is reversed")
        names = [str(name) for name in archive[f"{k}/groups"]]
        for name in set(names) - set(groups):
            limit = archive[f"{name}/limit"]
            groups[name] = Constraints(
                *_matrix(archive, name, limit.size), _floats(limit, limit.size)
            )
        forms = Forms(centre, *_matrix(archive, str(k), size), error)
        predicate = Predicate({bytes.fromhex(name): groups[name] for name in names})
        members.append(
            Enclosure.of(forms, predicate, lower, upper, tight=bool(archive[f"{k}/tight"]))
        )
    return members, shape, bool(archive["exact"])


def load(path: str | PathLike[str]) -> tuple[list[Enclosure], tuple[int, ...], bool]:
    """Return the members, their shape, and whether their union is exact."""
    with open_npz(path, MAX_BYTES) as archive:
        try:
            if (version := int(archive["starreach_stars"])) != VERSION:
                raise UnsupportedError(f"it has format version {version}; upgrade starreach")
            return _read(archive)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"it is damaged, or was not written by Star.save: {error}") from None
