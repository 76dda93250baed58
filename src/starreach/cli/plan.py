"""Reads a sign-off plan: a TOML file in which each requirement is one `starreach verify`.

No option is known here by name. The keys of a plan are read off the parser of `verify`, and each
value goes through its flag's own conversion, so a new flag is a new key. A flag whose metavar
starts with FILE names a file, which a plan gives relative to itself.
"""

import argparse
import ast
import difflib
import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from starreach.base.errors import InputError, UnsupportedError
from starreach.base.reading import reading
from starreach.claims.options import DECLARED, SHARES
from starreach.cli import verify
from starreach.cli.terminal import FLAGS, OPTION, with_flags
from starreach.perturbations import KINDS
from starreach.properties.linear import Property

VERSION = 1
MAX_PLAN_BYTES = 1 << 20
#: The keys that differ from the name of their flag.
_GATES = {share: f"require_{share}" for share in SHARES}
_REQUIRED = {
    "model": 'model = "kws.onnx"',
    "data": 'data = "clips"',
    "perturb": 'perturb = "gain:6"',
}


@dataclass(frozen=True)
class PlannedRequirement:
    """One requirement as the plan states it, with the defaults filled in.

    Attributes:
        name: Its name, which no other requirement has.
        arguments: What the parser of `verify` would give for the same flags.
        inherited: The names in `arguments` that came from the plan's defaults.
        files: Its "model" and its "data", as they are written.
    """

    name: str
    arguments: argparse.Namespace
    inherited: frozenset[str]
    files: dict[str, str]


@dataclass(frozen=True)
class SignOffPlan:
    """A plan's file, with every key and value checked and every file that it names found."""

    path: Path
    text: str
    sha256: str
    title: str | None
    requirements: list[PlannedRequirement]


def read_plan(path: str | Path) -> SignOffPlan:
    """Read and check a plan, without opening the files that it names.

    Raises:
        InputError: It is no plan, a key is unknown, a value is of the wrong type, or a file is
            missing. The message names the requirement and the key.
    """
    with reading(path) as path:
        if path.stat().st_size > MAX_PLAN_BYTES:
            raise UnsupportedError(f"a plan may hold {MAX_PLAN_BYTES:,} bytes")
        content = path.read_bytes()
        try:
            top = _normalised(tomllib.loads(text := content.decode("utf-8-sig")))
        except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
            raise InputError(f"not a TOML file in UTF-8 ({error})") from None
        version, tables = top.pop("version", None), top.pop("requirement", None)
        if str(version) != str(VERSION):
            found = "has no version" if version is None else f"has version {_toml(version)}"
            raise InputError(f"it {found}; this release reads plans that start `version = 1`")
        defaults = _values(top, path.parent, ["requirement"])
        if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
            raise InputError("start each requirement with a line [[requirement]]")
        requirements: dict[str, PlannedRequirement] = {}
        for number, table in enumerate(tables, 1):
            each = _requirement(number, table, top, defaults, path.parent)
            if requirements.setdefault(each.name, each) is not each:
                raise InputError(f"two requirements have the name {_toml(each.name)}")
    digest = hashlib.sha256(content).hexdigest()
    return SignOffPlan(path, text, digest, defaults.get("title"), list(requirements.values()))


@contextmanager
def in_requirement(name: str | int) -> Iterator[None]:
    """Put a requirement's name or number before any error, and spell its options as keys."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"requirement {_toml(name)}: {with_keys(str(error))}") from None


def _requirement(
    number: int, table: dict[str, Any], top: dict[str, Any], defaults: dict[str, Any], folder: Path
) -> PlannedRequirement:
    """Join a requirement's table with the top of the plan, whose values are `defaults`."""
    with in_requirement(number):
        table = _normalised(table)
        name = table.pop("name", None)
        name = name.strip() if isinstance(name, str) else None
    with in_requirement(name or number):
        own = _values(table, folder, ["name"])
        if not name:
            raise InputError('it needs a name, as in `name = "Any gain within 6 dB"`')
        given = {key: value for key, value in (defaults | own).items() if value is not False}
        for key, example in _REQUIRED.items():
            if key not in given:
                raise InputError(f"it needs the key `{key}`, as in `{example}`")
        if not given.keys() & _GATES.values():
            raise InputError("it needs a percentage to meet, as in `accuracy = 95` or `pr = 100`")
        for key in _unused(given) - own.keys():
            given.pop(key, None)
    files = {key: (top | table)[key] for key in ("model", "data")}
    inherited = frozenset(given.keys() - own.keys())
    return PlannedRequirement(name, argparse.Namespace(**given), inherited, files)


def _unused(given: Mapping[str, Any]) -> set[str]:
    """Return the options that mean nothing to this requirement's perturbations and method."""
    used = [KINDS[link.kind].description for chain in given["perturb"] for link in chain]
    unused = {flag.name for kind in KINDS.values() for flag in kind.description.flags}
    unused -= {flag.name for about in used for flag in about.flags}
    method = given.get("method")
    unused |= {name for name, o in DECLARED.items() if o.methods and method not in o.methods}
    if all(chain[-1].eps is not None for chain in given["perturb"]):
        unused.add("eps")
    return unused if any(about.audio for about in used) else unused | {"full_scale"}


@cache
def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    verify.add_arguments(parser)
    return parser


@cache
def plan_keys() -> dict[str, argparse.Action | None]:
    """Return every key that a requirement takes, with its flag. Python's own options have none."""
    keys: dict[str, argparse.Action | None] = dict.fromkeys(DECLARED)
    keys |= {action.dest: action for action in _parser()._actions}
    for share, flag in _GATES.items():
        keys[share] = keys.pop(flag)
    del keys["out"]  # The sign-off gives each requirement its folder.
    return keys


def _normalised(table: Mapping[str, Any]) -> dict[str, Any]:
    """Take a key in any letter case, and as either a flag or a keyword spells it."""
    spellings = FLAGS | {flag: share for share, flag in _GATES.items()}
    keys: dict[str, Any] = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if (key := spellings.get(key, key)) in keys:
            raise InputError(f"the key `{key}` is given twice")
        keys[key] = value
    return keys


def _values(table: Mapping[str, Any], folder: Path, other_keys: list[str]) -> dict[str, Any]:
    """Convert a table to the arguments of `verify`. False stands for an option that is left out.

    Args:
        table: The keys and their values.
        folder: The plan's folder.
        other_keys: The further keys that are right at this place, to suggest for a mistyped one.
    """
    values = {}
    for key, value in table.items():
        if key not in (keys := plan_keys()):
            close = difflib.get_close_matches(key, [*keys, *other_keys], n=1, cutoff=0.7)
            hint = "a plan's keys are the flags of starreach verify"
            hint = {"out": "the sign-off chooses the folders", "name": "give a `title`"}.get(
                key, f"did you mean `{close[0]}`?" if close else hint
            )
            raise InputError(f"unknown key `{key}`; {hint}")
        action = keys[key]
        try:
            if key in _GATES and type(value) in (int, float) and 0 < value <= 1:
                raise InputError(
                    f'it is a percentage; write {100 * value:g}, or "{value:g}%" for so little'
                )
            if value is not False:
                value = _of_flag(action, value, folder) if action else _of_keyword(key, value)
        except (InputError, argparse.ArgumentTypeError) as error:
            raise InputError(f"`{key} = {_toml(table[key])}`: {error}") from None
        values[action.dest if action else key] = value
    return values


def _of_keyword(key: str, value: Any) -> Any:
    """Convert the value of an option that has no flag."""
    if key == "prop":
        try:
            return Property(**{name: np.array(each) for name, each in value.items()})
        except (TypeError, ValueError, AttributeError):
            raise InputError("it takes a table of weight, bias and clause") from None
    if (default := DECLARED[key].default) is not None and type(value) is not type(default):
        raise InputError(f"it takes {'true or false' if isinstance(default, bool) else 'text'}")
    return value


def _of_flag(action: argparse.Action, value: Any, folder: Path) -> Any:
    """Convert a value as its flag would convert the same words on a command line."""
    if action.nargs == 0:
        if value is not True:
            raise InputError("it takes true or false")
        return True
    is_path = not action.option_strings or str(action.metavar).startswith("FILE")
    takes_several = action.nargs is not None or isinstance(action, argparse._AppendAction)
    if isinstance(value, dict) and "=" in str(action.metavar):
        words = [f"{name}={_entry(item, folder)}" for name, item in value.items()]
    else:
        items = value if isinstance(value, list) else [value]
        too_many = len(items) > 1 and not takes_several
        if is_path and (too_many or not all(isinstance(item, str) for item in items)):
            raise InputError("it takes the name of a file, in quotes")
        if not all(type(item) in (str, int, float) and item != "" for item in items):
            raise InputError(f"it takes {_wanted(action)}")
        words = [_located(item, folder) if is_path else str(item) for item in items]
        if "=" in str(action.metavar):
            pairs = (word.partition("=") for word in words)
            words = [name + sign + _entry(item, folder) for name, sign, item in pairs]
    if not words or (isinstance(action.nargs, int) and len(words) != action.nargs):
        raise InputError(f"it takes {action.nargs if words else 'at least one of its'} values")
    if takes_several:
        return [_converted(action, word) for word in words]
    if isinstance(value, list) and action.metavar == "LIST" and _is_text(action):
        return words  # A name may have a comma in it.
    return _converted(action, ",".join(words))


def _is_text(action: argparse.Action) -> bool:
    return getattr(action.type, "__name__", "str") == "str"


def _wanted(action: argparse.Action) -> str:
    """Say what kind of value a flag takes."""
    if action.choices:
        return f"one of {', '.join(map(_toml, action.choices))}"
    kinds = {"int": "a whole number", "float": "a number"}
    return kinds.get(getattr(action.type, "__name__", ""), "text in quotes, or a number")


def _converted(action: argparse.Action, word: str) -> Any:
    try:
        value = action.type(word) if callable(action.type) else word
    except InputError:
        raise
    except ValueError:
        raise InputError(f"it takes {_wanted(action)}") from None
    if action.choices and value not in action.choices:
        raise InputError(f"it takes {_wanted(action)}")
    return value


def _entry(value: Any, folder: Path) -> str:
    """Write the VALUE of a flag that takes NAME=VALUE."""
    if not isinstance(value, str):
        return _toml(value)
    return _located(value.strip(), folder) if value.strip().lower().endswith(".npy") else value


def _located(name: str, folder: Path) -> str:
    """Find a file from the plan's folder. A plan that was written on Windows runs anywhere."""
    for spelling in (name, name.replace("\\", "/")):
        if os.path.exists(path := folder / os.path.expanduser(spelling)):
            return str(path)
    raise InputError(f"there is no file or folder {path}")


def _toml(value: Any) -> str:
    """Write a value as a plan would."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key} = {_toml(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False)
    return "..." if value is ... else str(value)


def with_keys(message: str) -> str:
    """Respell the keywords and flags in a message as the keys of a plan.

    Example:
        >>> print(with_keys('give `every_step=True`, `threshold=(0.3, 0.5)` or `classes=`'))
        give `every_step = true`, `threshold = [0.3, 0.5]` or `classes`
        >>> print(with_keys("--hop needs --window"))
        `hop` needs `window`
    """

    def keyword(match: re.Match[str]) -> str:
        key, text = FLAGS.get(match[1], match[1]), match[2]
        with suppress(ValueError, SyntaxError, TypeError):  # It may be a placeholder such as N.
            text = _toml(ast.literal_eval(text))
        return f"`{key} = {text}`" if text else f"`{key}`"

    def flag(match: re.Match[str]) -> str:
        key = match[1].removeprefix("require-").replace("-", "_")
        return f"`{key}`" if key in plan_keys() else match[0]

    return re.sub(r"(?<![\w-])--([a-z][a-z-]*)", flag, with_flags(OPTION.sub(keyword, message)))
