"""Decide a VNN-LIB property of a model."""

from collections import deque
from dataclasses import dataclass, replace
from math import prod
from os import PathLike
from typing import Any

import numpy as np

from starreach.base import clock
from starreach.base.arrays import Array, Floats
from starreach.base.clock import Deadline
from starreach.base.errors import InputError, UnsupportedError
from starreach.engines.decide import decide
from starreach.engines.forward import star_ranges
from starreach.engines.one_pass import program_for
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.graph.nodes import Graph
from starreach.importers import load_model, vnnlib
from starreach.importers.vnnlib.cases import Case
from starreach.layers.model import Model
from starreach.specs.box import Box


@dataclass(frozen=True, eq=False)
class VnnlibResult:
    """`answer` is "unsat" (proved safe), "sat", "unknown" or "timeout".

    With "sat", `x` is an unsafe input and `y` the deployed model's output there. `str` gives
    VNN-COMP's result file.
    """

    answer: str
    seconds: float
    x: Floats | None = None
    y: Floats | None = None

    def __str__(self) -> str:
        if self.x is None or self.y is None:
            return self.answer
        pairs = [
            f"({letter}_{k} {np.format_float_positional(value, trim='0')})"
            for letter, values in (("X", self.x), ("Y", self.y))
            for k, value in enumerate(values.ravel())
        ]
        return f"{self.answer}\n(" + "\n ".join(pairs) + ")"


def _graph(model: Model, case: Case, outputs: int, dtype: type[np.floating]) -> tuple[Graph, Box]:
    """Free axes have length 1, but for the one that takes up the inputs and fits the outputs."""
    declared = (None,) if model.input_shape is None else model.input_shape
    base = tuple(n if isinstance(n, int) else 1 for n in declared)
    free = [k for k, n in enumerate(declared) if not isinstance(n, int)]
    shapes = [(*base[:k], case.inputs // max(prod(base), 1), *base[k + 1 :]) for k in free[::-1]]
    problem = InputError(
        f"the property has {case.inputs} inputs, but the model takes the shape {list(declared)}"
    )
    for shape in (s for s in shapes or [base] if prod(s) == case.inputs):
        try:
            graph = model.graph(shape, box := case.box(shape, dtype))
        except InputError as error:
            problem = error
            continue
        if graph.output.size == outputs:
            return graph, box
        problem = InputError(f"the property has {outputs} outputs, the model {graph.output.size}")
    raise problem


def _settle(
    model: Model, case: Case, outputs: int, settings: Settings, deadline: Deadline
) -> VnnlibResult:
    covered = np.float32 if settings.arithmetic == "float32" else np.float64
    (graph, box), sizes = _graph(model, case, outputs, covered), np.zeros(outputs)
    if case.is_rounded:
        program = program_for(graph, False, settings)
        ranges = star_ranges(program, box, settings.arithmetic, variables=False)
        sizes = np.maximum(-ranges.lower, ranges.upper)[program.outputs.ravel()]
        if not sizes.max() < 1e290:
            raise UnsupportedError(
                "the outputs overflow; write their coefficients as whole numbers"
            )
    lower, upper = (side.reshape(graph.input_shape) for side in case.witness_box(model.dtype))

    def replay(x: Array) -> tuple[Floats, Floats]:
        with np.errstate(over="ignore"):
            point = np.clip(x.astype(model.dtype).astype(np.float64), lower, upper)
            return point, model.replay(point.astype(model.dtype), False).astype(np.float64)

    def violates(x: Array) -> bool:
        return case.is_unsafe(replay(x)[1].ravel())

    query = Query(graph, box, case.safe(sizes), violates, np.float64, logits=False)
    if not (left := deadline.left):
        return VnnlibResult("timeout", 0.0)
    outcome = decide(query, replace(settings, timeout=left))
    if outcome.counterexample is not None:
        return VnnlibResult("sat", 0.0, *replay(outcome.counterexample))
    if outcome.verdict == "verified":
        return VnnlibResult("unsat", 0.0)
    return VnnlibResult("timeout" if outcome.timed_out or deadline.passed else "unknown", 0.0)


def _settle_all(
    model: Model, specification: vnnlib.Specification, settings: Settings, deadline: Deadline
) -> VnnlibResult:
    """Each case gets an equal share of the time left, and another turn if that has since grown."""
    waiting = deque((case, 0.0) for case in specification.cases)
    answers = set()
    while waiting and not deadline.passed:
        share = max(deadline.left / len(waiting), min(deadline.left, 0.2))
        case, spent = waiting.popleft()
        if share <= spent:
            answers.add("timeout")
            continue
        result = _settle(model, case, specification.outputs, settings, Deadline(share))
        if result.answer == "sat":
            return result
        if result.answer == "timeout":
            waiting.append((case, share))
        else:
            answers.add(result.answer)
    if waiting or "timeout" in answers:
        return VnnlibResult("timeout", 0.0)
    return VnnlibResult("unknown" if "unknown" in answers else "unsat", 0.0)


def verify_vnnlib(model: Any, prop: str | PathLike[str], **options: Any) -> VnnlibResult:
    """Is there an input that meets every assertion of the VNN-LIB 1.0 file `prop`?

    `model` is a `Model` or anything that `load_model` takes. The options are `method`, `timeout`,
    `jobs` and the others of `verify`'s methods. The timeout covers reading both files.

    >>> import pathlib, tempfile, starreach as sr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "p.vnnlib")
    ...     _ = path.write_text('''(declare-const X_0 Real) (declare-const Y_0 Real)
    ...                            (assert (<= 0 X_0 1)) (assert (>= Y_0 2.5))''')
    ...     print(sr.verify_vnnlib(sr.Dense([[2.0]]), path))
    unsat
    """
    settings, began = Settings(**options), clock.now()
    deadline = Deadline(settings.timeout)
    try:
        specification = vnnlib.read(prop, deadline)
    except TimeoutError:
        return VnnlibResult("timeout", clock.now() - began)
    result = _settle_all(load_model(model), specification, settings, deadline)
    return replace(result, seconds=clock.now() - began)
