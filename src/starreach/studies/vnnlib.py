"""Decide a VNN-LIB property of a model."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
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
from starreach.engines.problem import program_for
from starreach.engines.query import Query
from starreach.engines.settings import Settings
from starreach.importers import load_model, vnnlib
from starreach.importers.vnnlib.cases import UnsafeCase
from starreach.importers.vnnlib.declarations import Network
from starreach.importers.vnnlib.joining import join
from starreach.importers.vnnlib.posing import Poser
from starreach.ir.nodes import Graph
from starreach.ir.signs import exact_ranges
from starreach.model.agreement import NO_CHECK, disagreements
from starreach.model.base import Model
from starreach.model.tracer import UndecidedError
from starreach.perturbations.inputs import InputSet
from starreach.studies.undecided import find_counterexample

#: Seconds.
SHORTEST_TURN = 0.2
#: Where no proof is possible, the attack ends early enough for the answer to be "unknown".
UNDECIDED_SHARE = 0.8


@dataclass(frozen=True, eq=False)
class VnnlibResult:
    """`answer` is "unsat" (proved safe), "sat", "unknown" or "timeout".

    With "sat", `x` is an unsafe input and `y` the deployed model's output there. For version 2.0
    those are flat, and `assignment` has each declared tensor by name, with its type in `types`.
    `note` says why a proof was not accepted. `str` gives VNN-COMP's result file.

    >>> print(VnnlibResult("unsat", seconds=0.1))
    unsat
    """

    answer: str
    seconds: float
    x: Floats | None = None
    y: Floats | None = None
    note: str = ""
    assignment: dict[str, Array] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.assignment:
            lines = [self.answer]
            for name, values in self.assignment.items():
                lines.append(f"{name} {self.types[name]} [{','.join(map(str, values.shape))}]")
                lines += map(_decimal, values.ravel())
            return "\n".join(lines)
        if self.x is None or self.y is None:
            return self.answer
        pairs = [
            f"({letter}_{k} {_decimal(value)})"
            for letter, values in (("X", self.x), ("Y", self.y))
            for k, value in enumerate(values.ravel())
        ]
        return f"{self.answer}\n(" + "\n ".join(pairs) + ")"


def _decimal(value: float) -> str:
    return np.format_float_positional(float(value), trim="0")


def _assigned(result: VnnlibResult, networks: list[Network]) -> VnnlibResult:
    """With the flat inputs and outputs dealt out to the declared tensors."""
    if result.x is None or result.y is None:
        return result
    x, y, assignment, types = iter(result.x), iter(result.y), {}, {}
    for network in networks:
        for values, tensors in ((x, network.inputs), (y, network.results)):
            for name, kind, shape, _ in tensors:
                dtype = np.dtype(float if kind == "real" else kind)
                assignment[name] = np.fromiter(values, dtype, prod(shape)).reshape(shape)
                types[name] = kind
    return replace(result, assignment=assignment, types=types)


class _Question:
    """One case about one model."""

    def __init__(
        self, poser: Poser, case: UnsafeCase, whole: vnnlib.Specification, settings: Settings
    ) -> None:
        self.whole = whole
        self.model, self.case, self.settings = poser.model, case, settings
        self.posed, self.box = poser(case)
        self.covered = poser.dtype

    def answer(self, deadline: Deadline) -> VnnlibResult:
        try:
            graph = self.posed.graph(self.box.lower.shape, self.box)
        except UndecidedError as error:
            return self._refutation(deadline) or VnnlibResult("unknown", 0.0, note=str(error))
        return self._settle(graph, deadline)

    def _refutation(self, deadline: Deadline) -> VnnlibResult | None:
        def if_sat(result: VnnlibResult) -> VnnlibResult | None:
            return result if result.answer == "sat" else None

        return find_counterexample(
            InputSet(self.box),
            np.float64,
            deadline.left * UNDECIDED_SHARE,
            replay=lambda x, _: if_sat(self._replayed(x)),
            graph_at=self.posed.graph_at,
            attack=lambda graph, seconds: if_sat(self._settle(graph, Deadline(seconds))),
        )

    def _replayed(self, near: Array) -> VnnlibResult:
        """The deployed model at a point of the case's inputs: "sat" if that is unsafe."""
        point = self.case.point(near, self.model.dtype)
        x = point.x.reshape(self.box.lower.shape)
        with np.errstate(over="ignore"):
            cast = x.astype(self.model.dtype)
            y = self.model.replay(cast, False).astype(np.float64)
        x = cast.astype(np.float64) if self.whole.is_typed else x
        is_sat = self.case.is_unsafe(point, y.ravel()) and self.whole.confirms(x, y)
        return VnnlibResult("sat" if is_sat else "unknown", 0.0, x, y)

    def _sizes(self) -> Floats:
        """Bounds on the outputs' magnitudes, if the rounding of a coefficient must be paid for."""
        if not self.case.is_rounded:
            return np.zeros(self.graph.output.size)
        program = program_for(self.graph, False, self.settings)
        ranges = star_ranges(program, self.box, self.settings.arithmetic, variables=False)
        clock.check()
        sizes = np.maximum(-ranges.lower, ranges.upper)[program.outputs.ravel()]
        if not sizes.max() < 1e290:
            raise UnsupportedError(
                "the outputs overflow; write their coefficients as whole numbers"
            )
        return np.asarray(sizes)

    def _open_part(self) -> UnsafeCase:
        """Engines prove a margin above 0, which an output that touches a strict limit lacks."""
        if not any(atom.strict for clause in self.case.clauses for atom in clause):
            return self.case
        real = self.settings.arithmetic == "real"
        ranges = exact_ranges(self.graph, self.box.lower, self.box.upper, real)
        return self.case.possible(*ranges)

    def _second_opinion(self, weakest: Floats | None) -> VnnlibResult:
        """Tries a proof against the model's own file, at the centre and two opposite corners."""
        box, case, dtype = self.box, self.case, self.model.dtype
        up = np.random.default_rng(0).random(box.lower.shape) < 0.5
        corner = np.where(up, box.upper, box.lower) if weakest is None else weakest
        tied, watched = ([case.variables.inputs[n] for n in ns] for ns in (case.ties, case.watched))
        points, outputs, logits = [], [], []
        for near in (box.centre, corner, np.where(corner > box.centre, box.lower, box.upper)):
            point = case.point(near, dtype)
            with np.errstate(over="ignore"):
                x = point.x.astype(dtype)
            y, z, *_ = self.model.run(x.reshape(box.lower.shape))
            # A proof over the reals says nothing of a cast that leaves the limits.
            is_inside = (x == point.x).all() and case.is_unsafe(point, y.ravel())
            if is_inside and (result := self._replayed(near)).answer == "sat":
                return result
            outputs.append(np.concatenate([y.ravel(), x[watched]]).reshape(self.graph.output.shape))
            logits.append(z)
            x[tied] = 0
            points.append(x)
        reasons = disagreements(self.graph, np.array(points), outputs, logits)
        # An output may overflow at a corner of a vast box, but some point must confirm the graph.
        doubt = next((r for r in reasons if r not in ("", NO_CHECK)), min(reasons))
        return VnnlibResult("unknown" if doubt else "unsat", 0.0, note=doubt)

    def _settle(self, graph: Graph, deadline: Deadline) -> VnnlibResult:
        self.graph = graph
        if not (case := self._open_part()).clauses:
            return self._second_opinion(None)

        def violates(x: Array) -> bool:
            return self._replayed(x).answer == "sat"

        prop = case.safe(self._sizes(), self.covered)
        query = Query(self.graph, self.box, prop, violates, np.float64, logits=False)
        if not (left := deadline.left):
            return VnnlibResult("timeout", 0.0)
        outcome = decide(query, replace(self.settings, timeout=left))
        if outcome.counterexample is not None:
            return self._replayed(outcome.counterexample)
        if outcome.verdict == "verified":
            return self._second_opinion(outcome.weakest)
        return VnnlibResult("timeout" if outcome.timed_out or deadline.passed else "unknown", 0.0)


def _settle_all(
    model: Model, specification: vnnlib.Specification, settings: Settings
) -> VnnlibResult:
    """Each case gets an equal share of the time left, and another turn if that has since grown."""
    verdict, whole = VnnlibResult("unsat", 0.0), Deadline()
    if not (cases := specification.cases):
        return verdict
    poser = Poser(model, cases[0], np.float32 if settings.arithmetic == "float32" else np.float64)
    waiting = deque((case, 0.0) for case in cases)
    while waiting:
        clock.check()
        share = max(whole.left / len(waiting), min(whole.left, SHORTEST_TURN))
        case, spent = waiting.popleft()
        if share <= spent:
            verdict = VnnlibResult("timeout", 0.0)
            continue
        result = _Question(poser, case, specification, settings).answer(Deadline(share))
        if result.answer == "sat":
            return result
        if result.answer == "timeout":
            waiting.append((case, share))
        elif result.answer == "unknown" and verdict.answer == "unsat":
            verdict = result
    return verdict


def _settle_file(
    model: Any, whole: vnnlib.Specification, settings: Settings, choices: dict[str, Any]
) -> VnnlibResult:
    others: Mapping[str, Any] = choices.pop("networks") or {}
    if whole.query is None:
        if others or model is None:
            raise InputError("this is VNN-LIB 1.0, which has one model and no names for networks")
        return _settle_all(load_model(model, **choices), whole, settings)
    if chosen := [name for name, choice in choices.items() if choice is not None]:
        raise InputError(f"VNN-LIB 2.0 declares every input and output; leave out `{chosen[0]}=`")
    networks = whole.query.networks
    if model is not None:
        if (first := networks[0].name) in others:
            raise InputError(f"network {first} is given two models")
        others = {first: model, **others}
    if whole.is_typed:
        settings = replace(settings, arithmetic="float32")
    return _assigned(_settle_all(join(networks, others), whole, settings), networks)


def verify_vnnlib(model: Any, prop: str | PathLike[str], **options: Any) -> VnnlibResult:
    """Is there an input that meets every assertion of the VNN-LIB file `prop`?

    `model` is a `Model` or anything that `load_model` takes. The options are `method`, `timeout`,
    `jobs` and the others of `verify`'s methods, and `load_model`'s `inputs`, `output` and `states`.
    The timeout covers reading both files.

    In version 2.0, `model` is the first network and those declared equal to it. `networks` gives
    any others by name, or all of them if `model` is None. The proof covers the rounding of the
    declared types, unless `arithmetic="real"` is given.

    >>> import pathlib, tempfile, starreach as sr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "p.vnnlib")
    ...     _ = path.write_text('''(declare-const X_0 Real) (declare-const Y_0 Real)
    ...                            (assert (<= 0 X_0 1)) (assert (>= Y_0 2.5))''')
    ...     print(sr.verify_vnnlib(sr.Dense([[2.0]]), path))
    unsat
    """
    choices = {name: options.pop(name, None) for name in ("inputs", "output", "states", "networks")}
    if not isinstance(choices["networks"], Mapping | None):
        raise InputError("networks must be a dictionary, with the networks' names as keys")
    if unknown := options.keys() - vars(Settings()):
        raise InputError(f"verify_vnnlib has no option {min(unknown)!r}")
    settings = Settings(**options)
    import_module("starreach.importers.onnx.model")  # start-up is not part of the time
    began = clock.now_with_set_up()
    try:
        with clock.limit(settings.timeout):
            whole = vnnlib.read(prop, as_real=options.get("arithmetic") == "real")
            result = _settle_file(model, whole, settings, choices)
    except TimeoutError:
        result = VnnlibResult("timeout", 0.0)
    return replace(result, seconds=clock.now_with_set_up() - began)
