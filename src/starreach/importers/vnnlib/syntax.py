"""The S-expressions of a VNN-LIB file."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from starreach.base import clock
from starreach.base.errors import InputError, UnsupportedError

MAX_NESTING = 100

#: A list of nothing but words is a tuple, so that it can be looked up when it comes again.
Expression: TypeAlias = "str | list[Expression] | tuple[str, ...]"
Bracket: TypeAlias = "list[Expression] | tuple[str, ...]"

_TOKEN = re.compile(r'\(([^();"|]+)\)|;[^\n]*|[()]|"[^"]*"|\|[^|]*\||[^\s();]+')


def line_at(text: str, position: int) -> str:
    line = text.count("\n", 0, position) + 1
    return f"line {line}"


def commands(text: str) -> Iterator[tuple[int, Bracket]]:
    """Each top-level list, with the position at which it starts."""
    stack: list[list[Expression]] = []
    flat: dict[str, tuple[str, ...]] = {}
    start = 0
    for count, match in enumerate(_TOKEN.finditer(text)):
        if count % 1024 == 0:
            clock.check()
        if not stack:
            start = match.start()
        finished: Bracket
        if words := match[1]:
            finished = flat.get(words) or flat.setdefault(words, tuple(words.split()))
        elif (token := match[0]) == "(":
            stack.append([])
            if len(stack) > MAX_NESTING:
                raise UnsupportedError(
                    f"{line_at(text, start)}: brackets nest past the limit of {MAX_NESTING}; "
                    "flatten them"
                )
            continue
        elif token[0] == ";":
            continue
        elif not stack:
            raise InputError(f"{line_at(text, start)}: {token[:40]!r} stands outside any bracket")
        elif token == ")":
            finished = stack.pop()
        else:
            stack[-1].append(token.strip("|"))
            continue
        if stack:
            stack[-1].append(finished)
        else:
            yield start, finished
    if stack:
        raise InputError(
            f"{line_at(text, start)}: this bracket is never closed; is the file cut short?"
        )
