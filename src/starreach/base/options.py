"""Options that are declared once, as the fields of a dataclass.

One call of `option` gives a keyword its default, its line in `help()` and its command-line flag.
`engines.settings` declares the options of a method in this way, and `claims.options` the others.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from starreach.base.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Option:
    """What is known of one option. One whose default is False is a flag that takes no value."""

    default: Any
    #: One line that suits both Python and the command line. It does not repeat the default.
    help: str
    #: The heading of its flag in `--help`. None for an option that only Python can give.
    group: str | None = None
    metavar: str | None = None
    #: Turns a word of the command line into a value, or raises ValueError.
    parse: Callable[[str], Any] = str
    nargs: str | None = None
    choices: tuple[str, ...] | None = None
    #: The only methods that it matters to. Empty if it matters to all.
    methods: tuple[str, ...] = ()


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a dataclass's field as an option. `details` are further fields of `Option`."""
    return field(default=default, metadata={Option: Option(default=default, help=help, **details)})


def declared(*records: Any) -> dict[str, Option]:
    """Return the options of these dataclasses by name. Of two with one name, the later counts."""
    return {each.name: each.metadata[Option] for record in records for each in fields(record)}


def check_names(given: Mapping[str, Any], *records: Any) -> None:
    """Raise an `InputError` that lists the options, if a keyword is not among them."""
    known = declared(*records)
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"unknown option {unknown[0]!r}; choose from {', '.join(known)}")


def lists_options(*records: Any) -> Callable[[Function], Function]:
    """Show a function's `**options` in its signature and its docstring.

    The function still takes `**options`, so that a misspelt one is an `InputError` that lists the
    right ones.

    Args:
        records: Dataclasses whose fields were declared with `option`.
    """
    types = {each.name: each.type for record in records for each in fields(record)}

    def decorate(function: Function) -> Function:
        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        *parameters, _ = signature.parameters.values()
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Keyword Args:"]
        for name, each in declared(*records).items():
            if name not in signature.parameters:
                parameters.append(
                    inspect.Parameter(name, keyword, default=each.default, annotation=types[name])
                )
                choices = f" (one of {', '.join(map(repr, each.choices))})" if each.choices else ""
                lines.append(f"    {name}: {each.help}{choices}.")
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(lines)
        return function

    return decorate
