"""The S-expressions of a VNN-LIB file."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from starreach.base.errors import InputError, UnsupportedError

MAX_NESTING = 100

Expression: TypeAlias = "str | list[Expression]"

_TOKEN = re.compile(r';[^\n]*|\n|[()]|"[^"]*"|\|[^|]*\||[^\s();]+')


def commands(text: str) -> Iterator[tuple[int, list[Expression]]]:
    """Each top-level list, with the line on which it starts."""
    stack: list[list[Expression]] = []
    line = start = 1
    for match in _TOKEN.finditer(text):
        token = match.group()
        if token == "(":
            start = start if stack else line
            stack.append([])
            if len(stack) > MAX_NESTING:
                raise UnsupportedError(
                    f"line {line}: brackets nest past the limit of {MAX_NESTING}; flatten them"
                )
        elif token == "\n" or token[0] == ";":
            line += token == "\n"
        elif not stack:
            raise InputError(f"line {line}: {token[:40]!r} stands outside any bracket")
        elif token != ")":
            line += token.count("\n")
            stack[-1].append(token.strip("|"))
        elif len(stack) > 1:
            finished = stack.pop()
            stack[-1].append(finished)
        else:
            yield start, stack.pop()
    if stack:
        raise InputError(f"line {start}: this bracket is never closed; is the file cut short?")
