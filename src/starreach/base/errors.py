"""Errors that are the input's fault. The command line prints them as one line and exits with 2.

A message names an option as Python spells it, in backticks: "give `output_step=-1`", or "leave
`split=` out". The command line prints "--output-step -1" and "--split" in their place.
"""


class InputError(ValueError):
    """A file, an array or an option cannot be used. The message is one line and names the cause.

    Example:
        >>> import starreach as sr
        >>> sr.Linf(-1)
        Traceback (most recent call last):
        starreach.base.errors.InputError: eps of linf is negative (-1); give 0 or more
    """


class UnsupportedError(InputError):
    """The input is valid, but is past a stated limit or uses something without a sound bound.

    Example:
        >>> import numpy as np, starreach as sr
        >>> try:
        ...     sr.Drop(3).box(np.zeros((1000, 1)))
        ... except sr.UnsupportedError as error:
        ...     print(error)
        drop at eps 3 has more combinations on 1000 steps than the limit of 100,000; lower eps
    """


class TooLargeError(UnsupportedError):
    """A model is past a limit at this input shape. A shorter input may be within it."""


class NoBoundError(UnsupportedError):
    """A model runs in its runtime, but has no graph that could be bounded."""


class MismatchError(UnsupportedError):
    """A file has two readings, such as its runtime's and its standard's, so it gets no verdict."""
