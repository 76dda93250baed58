"""Shows text to users. Names in it come from files and models, and may hold anything."""

import inspect
import re
import warnings

#: Control characters, line separators, and the marks that reorder the text after them.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]+")


def one_line(text: str) -> str:
    """Return text with no line breaks or control characters, and nothing that UTF-8 cannot hold."""
    return _UNSAFE.sub(" ", text.encode(errors="backslashreplace").decode())


def warn(message: str) -> None:
    """Give a warning that points at the line that called starreach, however deep it arises."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "starreach":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
