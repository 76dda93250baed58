"""What the commands print.

Messages name an option as Python spells it, in backticks, and this module respells it as a flag.
Names from files and models pass through here too, and lose their control characters, which could
otherwise rewrite the screen.
"""

import ast
import re
import sys

from starreach.base.text import one_line

OPTION = re.compile(r"`([a-z][a-z0-9_]*)=([^`]*)`")
#: What the command line does not spell as Python does.
FLAGS = {"inputs": "input", "states": "state", "networks": "network"}
_PHRASES = {
    "`MFCC.before`": "--front-end",
    "`Stream(model, window=N, hop=N, pad=N)`": "--window N --hop N --pad N",
}


def say(*lines: str) -> None:
    """Print each argument as exactly one line."""
    print(*(with_flags(one_line(line)) for line in lines), sep="\n", flush=True)


def complain(message: str) -> None:
    """Print one line to standard error, after the program's name."""
    print(f"starreach: {with_flags(one_line(message))}", file=sys.stderr, flush=True)


def with_flags(message: str) -> str:
    """Respell the options in a message as flags.

    Example:
        >>> print(with_flags('give `output_step=-1`, `layout="btf"` or `every_step=True`'))
        give --output-step -1, --layout btf or --every-step
        >>> print(with_flags('give `inputs={"sr": 16000}`, `threshold=(0.35, 0.5)` or `classes=`'))
        give --input sr=16000, --threshold 0.35 0.5 or --classes
    """
    for phrase, flag in _PHRASES.items():
        message = message.replace(phrase, flag)
    return OPTION.sub(lambda option: _flag(*option.groups()), message)


def _flag(name: str, text: str) -> str:
    flag = "--" + FLAGS.get(name, name).replace("_", "-")
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return f"{flag} {text}".rstrip()  # Nothing, or a placeholder such as N.
    if isinstance(value, dict):
        items = [(key, "..." if item is ... else item) for key, item in value.items()]
        return " ".join(f"{flag} {key}={item}" for key, item in items)
    if isinstance(value, list | tuple):
        return " ".join([flag, *map(str, value)])
    return flag if value is True or value is ... else f"{flag} {value}"
