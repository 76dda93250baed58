"""Makes users' text safe to show. Names come from files and models, and may hold anything."""

import re

#: Control characters, line separators, and the marks that reorder the text after them.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]+")


def one_line(text: str) -> str:
    """Return text with no line breaks or control characters, and nothing that UTF-8 cannot hold."""
    return _UNSAFE.sub(" ", text.encode(errors="backslashreplace").decode())
