"""LiteRT: the optional package, a first trial of each file, and the interpreter that runs it."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from starreach.base import clock
from starreach.base.arrays import Array
from starreach.base.errors import InputError, UnsupportedError
from starreach.importers.onnx.file import first_line
from starreach.importers.tflite import trial

#: A file that has not run three times after this many seconds is taken to loop for ever.
TRIAL_SECONDS = 120


def litert(module: str = "") -> Any:
    """Import ai-edge-litert or one of its modules, or say how to install it."""
    try:
        return import_module(f"ai_edge_litert.{module}".rstrip("."))
    except ImportError as error:
        raise InputError(
            "a TFLite file needs LiteRT; install it with: pip install 'starreach[tflite]'"
        ) from error


def working_kernel_sets(content: bytes, name: str) -> tuple[str, ...]:
    """Run a file in another process, and list the kernel sets that can run it.

    Args:
        content: The flatbuffer.
        name: What messages call the file.

    Raises:
        InputError: The file is damaged, so that LiteRT refuses it or crashes.
        UnsupportedError: It has a custom operator, or is past a limit.
    """
    litert()
    command = [sys.executable, "-P", trial.__file__]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    try:
        with clock.paused():
            done = subprocess.run(
                command, input=content, capture_output=True, timeout=TRIAL_SECONDS, env=variables
            )
    except subprocess.TimeoutExpired:
        raise UnsupportedError(f"{name} takes LiteRT over {TRIAL_SECONDS} s to run") from None
    if done.returncode:
        raise InputError(f"{name} is damaged, and crashes LiteRT; convert the model again")
    errors: dict[str, str] = json.loads(done.stdout.splitlines()[-1])
    if working := tuple(kernels for kernels, error in errors.items() if not error):
        return working
    error = errors["optimised"]
    if error == trial.TOO_LARGE:
        raise UnsupportedError(f"{name} is damaged or too large: {error}")
    if custom := re.search(r"unresolved custom op: (\S+)\.|Node number \d+ \((Flex\w+)\)", error):
        raise UnsupportedError(
            f"{name} has the custom operator {(custom[1] or custom[2])[:80]!r}, which LiteRT does "
            "not ship; convert the model with built-in operators only"
        )
    raise InputError(f"{name} is damaged or cut short; LiteRT says: {first_line(Exception(error))}")


@contextmanager
def _quietly() -> Iterator[None]:
    """Drop the notice that LiteRT's C++ code prints as it applies XNNPACK. It has no switch."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


class Interpreter:
    """A file under one kernel set, on one thread. Tensors are named by their indices.

    Attributes:
        net: LiteRT's own interpreter.
    """

    def __init__(self, content: bytes, kernels: str) -> None:
        with clock.paused(), _quietly(), naming_litert():
            litert()
            self.net = trial.interpreter(content, kernels)
            self.net.allocate_tensors()
        self._shapes = {p["index"]: tuple(p["shape"]) for p in self.net.get_input_details()}

    def __call__(self, feeds: Mapping[int, Array], wanted: Sequence[int]) -> list[Array]:
        """Set these tensors, run the file once, and return copies of the wanted tensors."""
        net, shapes = self.net, self._shapes
        with naming_litert():
            resized = {k: x.shape for k, x in feeds.items() if shapes.get(k, x.shape) != x.shape}
            if resized:
                shapes.update(dict.fromkeys(resized, (-1,)))  # They are unknown if this fails.
                for index, shape in resized.items():
                    net.resize_tensor_input(index, shape)
                net.allocate_tensors()
                shapes.update(resized)
            for index, x in feeds.items():
                net.set_tensor(index, x)
            net.invoke()
            return [net.get_tensor(index) for index in wanted]


@contextmanager
def naming_litert() -> Iterator[None]:
    """Report an error of LiteRT's as the input's fault."""
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:
        raise InputError(f"LiteRT cannot run the model: {first_line(error)}") from error
