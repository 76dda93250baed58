"""Messages name an option as Python spells it, in backticks. This respells it as a flag."""

import ast
import re

_OPTION = re.compile(r"`([a-z][a-z0-9_]*)=([^`]*)`")
#: What the command line does not spell as Python does.
_FLAGS = {"inputs": "input", "states": "state", "networks": "network"}
_PHRASES = {
    "`MFCC.before`": "--front-end",
    "`Stream(model, window=N, hop=N, pad=N)`": "--window N --hop N --pad N",
}


def with_flags(message: str) -> str:
    """The message for someone at the command line.

    >>> print(with_flags('give `output_step=-1`, `layout="btf"`, `every_step=True` or `classes=`'))
    give --output-step -1, --layout btf, --every-step or --classes
    >>> print(with_flags('give `inputs={"sr": 16000}` or `threshold=(0.35, 0.5)`'))
    give --input sr=16000 or --threshold 0.35 0.5
    """
    for phrase, flag in _PHRASES.items():
        message = message.replace(phrase, flag)
    return _OPTION.sub(lambda option: _flag(*option.groups()), message)


def _flag(name: str, text: str) -> str:
    flag = "--" + _FLAGS.get(name, name).replace("_", "-")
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
