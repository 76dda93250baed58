"""Groups of flags."""

import argparse
from typing import Any


def group(parser: argparse.ArgumentParser, title: str) -> Any:
    """Flags that are not given stay absent, so each default is written once, in Python."""
    return parser.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument
