"""Stamps of source code: hashes that change whenever what a kernel compiles to may change."""

import ast
import hashlib
import sys
import time
import uuid
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from starreach.base import IMPORTED_AT

_ROOT = Path(__file__).parents[2]
#: Its options shape every kernel. What it imports only stores and times them.
_COMPILER = "starreach.jit.compiler"


@cache
def stamp(module: str) -> str:
    """A hash of the text of a module and of the starreach modules that it imports, at any depth."""
    texts: dict[str, bytes] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in texts:
            texts[name], imported = _read(name)
            pending += imported if name != _COMPILER else []
    return hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()[:16]


@cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """The hash of one module's text, and the starreach modules that it names in imports."""
    path = _path(module) or Path(getattr(sys.modules.get(module), "__file__", None) or "")
    try:
        text = path.read_bytes()
        # After an edit or an upgrade under a running process, this may not be the text that runs.
        known = module not in sys.modules or not IMPORTED_AT < path.stat().st_mtime <= time.time()
        tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError):
        known = False
    if not known:
        return uuid.uuid4().bytes, []
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    return hashlib.sha256(text).digest(), [name for name in _imports(tree, package) if _path(name)]


def _imports(node: ast.AST, package: str) -> Iterator[str]:
    """Every dotted name in the import statements under `node`, be it a module or not."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        origin = resolve_name("." * node.level + (node.module or ""), package)
        yield origin
        yield from (f"{origin}.{alias.name}" for alias in node.names)
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, package)


@cache
def _path(name: str) -> Path | None:
    """The file of a starreach module, found without importing it."""
    if name.partition(".")[0] != "starreach":
        return None
    stem = _ROOT.joinpath(*name.split("."))
    return next(filter(Path.is_file, [stem / "__init__.py", stem.with_suffix(".py")]), None)
