"""While a first run compiles the star's pass, a second process compiles the later stages of `auto`.

It learns their argument types from a rehearsal on a made-up network, in which no kernel runs, and
leaves its work in the cache on disk. If it fails, the first process compiles them as usual.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import joblib
import numpy as np
from numba.core import event

from starreach.base.clock import Deadline
from starreach.engines.domains.zonotope.driver import run
from starreach.engines.domains.zonotope.state import State
from starreach.engines.settings import Settings
from starreach.jit import linking

#: An LSTM of so many units has generators of this type.
_UNITS = {"float64": 2, "float32": 64}


class _OnFirstPass(event.Listener):  # type: ignore[misc]
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def on_start(self, compilation: Any) -> None:
        if compilation.data["dispatcher"] is not vars(run)["entry"] or joblib.cpu_count() < 2:
            return
        arena = compilation.data["args"][1].content[State._fields.index("arena")]
        with suppress(OSError):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(arena.dtype)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            self._stack.enter_context(process)
            self._stack.callback(process.kill)

    def on_end(self, _: object) -> None:
        """The process goes on until the study ends."""


@contextmanager
def compiling_ahead(settings: Settings) -> Iterator[None]:
    with ExitStack() as stack:
        if settings.method == "auto":
            stack.enter_context(event.install_listener("numba:compile", _OnFirstPass(stack)))
        yield


def rehearse(dtype: str, stand_in: Callable[[Any, tuple[Any, ...]], None]) -> None:
    """Tell `stand_in` of the kernels that `auto` calls, in that order.

    DeepPoly's planes are left out: they compile far faster where the pass's parts are at hand.
    """
    from starreach.engines.branching.hyperplanes.duals import Slabs, tighten
    from starreach.engines.branching.hyperplanes.slabs import reaches
    from starreach.engines.branching.input_splitting import InputSplitting
    from starreach.engines.domains.deeppoly.analysis import DeepPoly
    from starreach.engines.problem import Problem, program_for
    from starreach.ir.concrete import Evaluator
    from starreach.layers.recurrent import LSTM
    from starreach.properties.linear import Property
    from starreach.relaxations.balls import ball_norm
    from starreach.sets.box import Box

    units, settings, one = _UNITS[dtype], Settings(), np.zeros(1, np.int64)
    graph = LSTM(np.ones((4 * units, 1)), np.ones((4 * units, units))).graph((1, 3, 1))
    program = program_for(graph, True, settings)
    prop = Property(np.eye(1, program.outputs.size), np.zeros(1), one)
    problem = Problem(program, Box(np.zeros(3), np.ones(3)), prop, settings)
    linking.stand_in = stand_in
    try:
        analysis = DeepPoly(problem, np.dtype(dtype).type)
        forward, evaluator, table = analysis.forward, Evaluator(program, 1), np.zeros((1, 1))
        ball_norm(forward.clause_row(0), forward.balls)
        evaluator.gradients(evaluator.outputs(np.zeros((3, 1))))
        analysis.traced(one)
        reaches(rows := forward.rows(one), forward.balls)
        InputSplitting(problem, problem.free, 1.0).roots(np.zeros(1), Deadline())
        slabs = Slabs(rows, table, rows[0], rows, table, table[0])
        tighten(slabs, rows, forward.balls, forward.state.values, one, table, *forward.limits)
    finally:
        linking.stand_in = None


def _compile(entry: Any, kinds: tuple[Any, ...]) -> None:
    if entry is not vars(run)["entry"]:
        entry.compile(kinds)


if __name__ == "__main__":
    rehearse(sys.argv[1], _compile)
