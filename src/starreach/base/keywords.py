"""Shows a function's `**options` to help() and to editors that ask at run time."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def lists_options(keywords: list[Any], defaults: list[Any]) -> Callable[[Function], Function]:
    """Put the keys of the TypedDicts `keywords` in the signature, and their text in the help.

    `defaults` are dataclasses with a field for each key. The function still takes `**options`, so
    that a misspelt one is an `InputError` that lists the right ones.
    """
    types = {name: kind for each in keywords for name, kind in each.__annotations__.items()}
    values = {field.name: field.default for kind in defaults for field in fields(kind)}

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(name, keyword, default=values[name], annotation=kind)
            for name, kind in types.items()
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=named + added)  # type: ignore[attr-defined]
        texts = [function.__doc__, *(kind.__doc__ for kind in keywords)]
        function.__doc__ = "\n\n".join(inspect.cleandoc(text) for text in texts if text)
        return function

    return decorate
