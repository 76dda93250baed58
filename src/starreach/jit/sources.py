"""Stamps of source code, which key the cache of compiled kernels.

A stamp is a hash of syntax trees. It changes whenever what a kernel compiles to may change, and it
ignores comments, docstrings and layout. Each file's summary is kept on disk under the hash of its
text, so a file is parsed once and not at every start.
"""

import ast
import hashlib
import json
import sys
import time
import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from starreach.base import IMPORTED_AT
from starreach.jit import store

_ROOT = Path(__file__).parents[2]
#: These only store, time or interpret kernels, so they have no part in any machine code.
_UNSTAMPED = {
    "starreach.base.clock",
    "starreach.jit.cache",
    "starreach.jit.interpreter",
    "starreach.jit.sources",
}


class _Summary(NamedTuple):
    code: str  # the hash of the syntax tree, without docstrings
    imports: list[str]  # every dotted name in an import statement, be it a module or not
    functions: list[int]  # the line of each function's definition, in order


@cache
def stamp(module: str) -> str:
    """Hash the code of a module and of the starreach modules that it imports, at any depth."""
    codes: dict[str, str] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in codes:
            codes[name], imports, _ = _read(name)
            pending += [each for each in imports if each not in _UNSTAMPED and _path(each)]
    return hashlib.sha256(repr(sorted(codes.items())).encode()).hexdigest()[:16]


def ordinal(function: Callable[..., Any]) -> int:
    """Count the functions that its module defines before this one, which may have its name."""
    return bisect_left(_read(function.__module__).functions, function.__code__.co_firstlineno)


@cache
def _read(module: str) -> _Summary:
    """Summarise a module. If its text is not certain, the hash is one that nothing else has."""
    path = _path(module) or Path(getattr(sys.modules.get(module), "__file__", None) or "")
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    try:
        text = path.read_bytes()
        # After an edit or an upgrade under a running process, this may not be the text that runs.
        if module not in sys.modules or not IMPORTED_AT < path.stat().st_mtime <= time.time():
            return _stored_summary(text, package)
    except (OSError, SyntaxError, ValueError):
        pass
    return _Summary(uuid.uuid4().hex, [], [])


def _stored_summary(text: bytes, package: str) -> _Summary:
    key = repr((_own_version(), package)).encode() + text
    name = f"{hashlib.sha256(key).hexdigest()[:32]}.source"
    if (payload := store.load(name)) is not None:
        return _Summary(*json.loads(payload))
    summary = _summarise(text, package)
    store.save(name, json.dumps(summary).encode())
    return summary


@cache
def _own_version() -> tuple[str, str]:
    """A stored summary also depends on the parser and on this module."""
    return sys.version, hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


def _summarise(text: bytes, package: str) -> _Summary:
    tree, imports, functions = ast.parse(text), list[str](), []
    for node in ast.walk(tree):
        imports += _imported(node, package)
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            functions.append(node.lineno)
        documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if documented and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return _Summary(hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imports, sorted(functions))


def _imported(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        origin = resolve_name("." * node.level + (node.module or ""), package)
        yield origin
        yield from (f"{origin}.{alias.name}" for alias in node.names)


@cache
def _path(name: str) -> Path | None:
    """Find the file of a starreach module without importing it."""
    if name.partition(".")[0] != "starreach":
        return None
    stem = _ROOT.joinpath(*name.split("."))
    return next(filter(Path.is_file, [stem / "__init__.py", stem.with_suffix(".py")]), None)
