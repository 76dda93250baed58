"""Digests that tell one set of inputs from another, in a claim and in the key of a stored row.

A verdict may be reused only for the very set that it was found for. A built-in kind is known by its
name and fields. A user's kind also depends on its code and on everything that the code reads, so
`content_digest` follows functions into their helpers, globals and closures.
"""

import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from numbers import Number
from os import PathLike
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from starreach.base import spool
from starreach.base.arrays import Array, Floats

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
#: What Python and `dataclass` put in a class. The rest of its namespace is the user's.
_GENERATED = re.compile(r"_abc_impl|__(?!(init|post_init|call|getitem|getattr|iter)__$)\w+__")


def digest(*arrays: Floats) -> str:
    """Returns a short name for the content of arrays, as `options` shows it."""
    parts = (part for array in arrays for part in (str(array.shape), array))
    return _sha256(*parts).hex()[:12]


def _sha256(*parts: bytes | str | Array) -> bytes:
    """Hashes the parts as one string of bytes. A long array is read a block at a time."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            for block in spool.blocks(part):
                total.update(block.tobytes())
        else:
            total.update(part.encode() if isinstance(part, str) else part)
    return total.digest()


def content_digest(value: object, package: str = "") -> str:
    """Returns a SHA-256 of a value and of all the user's code and data that it can reach.

    Installed libraries enter by name. The digest of code is that of its bytecode, so comments and
    line numbers do not count, while another version of Python gives another digest.

    Args:
        value: Any object, such as a class, a function or a list of them.
        package: A top-level package that counts as the user's even if it is installed.
    """
    total, seen, pending = hashlib.sha256(), {}, [value]  # type: ignore[var-annotated]
    while pending:
        item = pending.pop()
        if item is None or isinstance(item, Number | np.generic | str | bytes):
            text: bytes | str | Array = repr(item)
            if isinstance(item, str) and "." in item and os.path.isfile(item):
                pending.append(Path(item).read_bytes())  # The code may read this file.
        elif id(item) in seen and not isinstance(item, tuple):
            text = f"item {seen[id(item)][0]}"
        else:
            if not isinstance(item, tuple):  # Python shares equal tuples as it pleases.
                seen[id(item)] = len(seen), item  # Holding the item keeps its id from being reused.
            text, parts = _contents(item, package)
            pending += parts
            total.update(f"{type(item).__name__} of {len(parts)}".encode())
        total.update(_sha256(text))
    return total.hexdigest()


def _is_users(module: str | None, package: str) -> bool:
    top = (module or "").partition(".")[0]
    if top == "starreach" or top in sys.builtin_module_names:
        return False
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return top == package or not path.startswith(_INSTALLED)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _read_by(function: FunctionType, package: str) -> list[Any]:
    """Lists the globals and closed-over values of a function, and what it takes from modules."""
    names = sorted(set(_names(function.__code__)))
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            found.append(cell.cell_contents)
    modules = [item for item in found if isinstance(item, ModuleType)]
    for module in modules:
        if _is_users(module.__name__, package):
            members = [vars(module)[name] for name in names if name in vars(module)]
            modules += [m for m in members if isinstance(m, ModuleType) and m not in modules]
            found += members
    return found


def _contents(item: Any, package: str) -> tuple[bytes | str | Array, list[Any]]:
    """Splits an object into what is hashed as it stands, and the objects that it refers to."""
    match item:
        case list() | tuple():
            return "", list(item)
        case dict():
            return "", list(item.items())
        case set() | frozenset():
            return "", sorted(content_digest(member, package) for member in item)
        case np.ndarray() if item.dtype != object:
            return item, [item.dtype.str, item.shape]
        case PathLike():
            return "", [os.fspath(item)]
        case ModuleType():
            return item.__name__, []
        case CodeType():
            return item.co_code, [item.co_consts, item.co_names]
        case FunctionType() if _is_users(item.__module__, package):
            defaults = [item.__defaults__, item.__kwdefaults__]
            return "", [item.__code__, *defaults, *_read_by(item, package)]
        case type() if _is_users(item.__module__, package):
            own = [pair for pair in sorted(vars(item).items()) if not _GENERATED.fullmatch(pair[0])]
            return item.__name__, [item.__bases__, *own]
        case FunctionType():
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            inner = [cell for cell in cells if isinstance(cell, FunctionType | Number | np.ndarray)]
            return f"{item.__module__}.{item.__qualname__}", inner
        case type():
            return f"{item.__module__}.{item.__qualname__}", []
        case MethodType():
            return "", [item.__func__, item.__self__]
        case partial():
            return "", [item.func, item.args, item.keywords]
        case property():
            return "", [item.fget]
        case cached_property():
            return "", [item.func]
    if (wrapped := getattr(item, "__wrapped__", None)) is not None:  # As by `cache` or numba.
        return "", [wrapped]
    state = getattr(item, "__dict__", None)
    if _is_users(type(item).__module__, package) and state is not None:
        return "", [type(item), state, [*item] if isinstance(item, list | tuple) else None]
    import joblib

    try:
        return joblib.hash(item), [type(item)]
    except Exception:  # What cannot be hashed, such as a lock or an open file, matches only itself.
        return repr(item), [type(item)]
