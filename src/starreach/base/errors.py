"""Errors that are the input's fault. The command line prints them as one line and exits with 2.

A message names an option as Python spells it, in backticks: "give `output_step=-1`", or "leave
`split=` out". The command line prints "--output-step -1" and "--split" in their place.
"""


class InputError(ValueError):
    """A file, an array or an option cannot be used. The message is one line and names the cause."""


class UnsupportedError(InputError):
    """The input is valid, but is past a stated limit or uses something without a sound bound."""


class TooLargeError(UnsupportedError):
    """A model is past a limit at this input shape. A shorter input may be within it."""
