"""Decides a VNN-LIB query, and writes its result in VNN-COMP's format.

`importers.vnnlib` reads the file into cases, each a box of inputs with its unsafe outputs. It is
satisfiable if any case is. The cases share the time as the members of any union do, and each goes
to the engines through the runtime cross-check.
"""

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
from starreach.base.options import check_names
from starreach.engines.domains.zonotope.ranges import star_ranges
from starreach.engines.problem import program_for
from starreach.engines.query import Outcome, Query
from starreach.engines.settings import Settings
from starreach.importers import load_model, vnnlib
from starreach.importers.vnnlib.binding import ModelBinding
from starreach.importers.vnnlib.cases import UnsafeCase
from starreach.importers.vnnlib.constraints import factors
from starreach.importers.vnnlib.declarations import NetworkDeclaration
from starreach.importers.vnnlib.joining import join
from starreach.ir.nodes import Graph
from starreach.ir.signs import exact_ranges
from starreach.model.base import Model
from starreach.model.runtimes import kernel_sets, under
from starreach.model.tracer import UndecidedError
from starreach.perturbations.inputs import InputSet
from starreach.studies.cross_check import CrossCheck, Execution
from starreach.studies.unbounded import decide_unbounded
from starreach.studies.undecided import find_counterexample
from starreach.studies.unions import decide_union

#: Where no proof is possible, the attack ends early enough for the answer to be "unknown".
UNDECIDED_SHARE = 0.8


@dataclass(frozen=True, eq=False)
class VnnlibResult:
    """The answer to a VNN-LIB query. `str` gives the text of VNN-COMP's result file.

    Attributes:
        answer: "unsat" (proved safe), "sat", "unknown" or "timeout".
        seconds: The time that the query took.
        x: With "sat", an unsafe input. It is flat for version 2.0.
        y: With "sat", the deployed model's output there. It is flat for version 2.0.
        note: Why a proof was not accepted.
        assignment: With "sat" in version 2.0, each declared tensor by name.
        types: The declared type of each of those tensors.

    Example:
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


def _decimal(value: Any) -> str:
    is_whole = isinstance(value, np.integer)
    return np.format_float_positional(float(value), trim="-" if is_whole else "0")


def _assigned(result: VnnlibResult, networks: list[NetworkDeclaration]) -> VnnlibResult:
    """Divide a witness's flat inputs and outputs among the declared tensors."""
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


class _CaseQuery:
    """One case of a file, asked of one model.

    Attributes:
        extended: The model as the engines see it, with the case's equations before it and its
            constrained inputs after its outputs.
        box: The inputs of `extended`.
    """

    def __init__(
        self, binding: ModelBinding, case: UnsafeCase, whole: vnnlib.VnnlibFile, settings: Settings
    ) -> None:
        self.model, self.case, self.whole, self.settings = binding.model, case, whole, settings
        self.extended, self.box = binding.for_case(case)
        self.covered, self._kernel_sets = binding.dtype, kernel_sets(self.model) or (None,)

    def decide(self, seconds: float) -> Outcome:
        """Prove the case safe, or find a point of `box` for which `witness` gives a result."""
        deadline = Deadline(seconds)
        try:
            graph = self.extended.graph(self.box.lower.shape, self.box)
        except UndecidedError as error:
            return self._refute(deadline) or Outcome(note=str(error))
        return self._decide_on(graph, deadline)

    def witness(self, near: Array) -> VnnlibResult | None:
        """Run the deployed model at the case's nearest input, and give a result if it is unsafe."""
        return next(filter(None, (self._witness(near, name) for name in self._kernel_sets)), None)

    def _witness(self, near: Array, kernels: str | None) -> VnnlibResult | None:
        point = self.case.point(near, self.model.dtype)
        x = point.x.reshape(self.box.lower.shape)
        with np.errstate(over="ignore"), under(kernels):
            cast = x.astype(self.model.dtype)
            y = self.model.replay(cast, False).astype(np.float64)
        x = cast.astype(np.float64) if self.whole.is_typed else x
        is_sat = self.case.is_unsafe(point, y.ravel(), cast.ravel()) and self.whole.confirms(x, y)
        return VnnlibResult("sat", 0.0, x, y) if is_sat else None

    def _refute(self, deadline: Deadline) -> Outcome | None:
        """Search for a counterexample where no single graph computes the model on the box."""

        def attack(graph: Graph, seconds: float) -> Outcome | None:
            outcome = self._decide_on(graph, Deadline(seconds))
            return None if outcome.counterexample is None else outcome

        return find_counterexample(
            InputSet(self.box),
            np.float64,
            deadline.left * UNDECIDED_SHARE,
            replay=lambda x, _: Outcome(counterexample=x) if self.witness(x) else None,
            graph_at=self.extended.graph_at,
            attack=attack,
        )

    def _decide_on(self, graph: Graph, deadline: Deadline) -> Outcome:
        case = self.case
        if any(atom.strict for clause in case.clauses for atom in clause):
            # Engines prove a margin above 0, which an output that touches a strict limit lacks.
            real = self.settings.arithmetic == "real"
            case = case.possible(*exact_ranges(graph, self.box.lower, self.box.upper, real))
        sizes = self._output_sizes(graph) if case.clauses else np.zeros(graph.output.size)
        prop = (case if case.clauses else replace(case, clauses=[()])).safe(sizes, self.covered)
        query = Query(
            graph, self.box, prop, lambda x: self.witness(x) is not None, np.float64, logits=False
        )
        check = CrossCheck(
            query,
            lambda points: [
                self._execute(x, graph, name) for name in self._kernel_sets for x in points
            ],
            has_runtime=self.model.has_runtime,
        )
        if not case.clauses:
            return check.confirm(Outcome(margin_lower=1.0))
        if not (left := deadline.left):
            return Outcome(timed_out=True)
        return check.decide(replace(self.settings, timeout=left))

    def _execute(self, near: Array, graph: Graph, kernels: str | None) -> Execution:
        """Run the deployed model for the cross-check, and lay the result out as `extended` does."""
        case, shape = self.case, self.box.lower.shape
        with np.errstate(over="ignore"):
            x = case.point(near, self.model.dtype).x.astype(self.model.dtype)
        with under(kernels):
            run = self.model.run(x.reshape(shape))
        inputs, outputs, _ = case.variables
        y = run.output.ravel()
        constrained = [
            prod(float(x[inputs[n]] if n in inputs else y[outputs[n]]) for n in factors(name))
            for name in case.constrained
        ]
        with np.errstate(over="ignore"):
            added = np.array(constrained).astype(x.dtype)
        output = np.concatenate([y, added]).reshape(graph.output.shape)
        x[[case.variables.inputs[name] for name in case.eliminated]] = 0
        return Execution(x.reshape(shape), output, run.logits)

    def _output_sizes(self, graph: Graph) -> Floats:
        """Bound the outputs' magnitudes, if the rounding of a coefficient must be paid for."""
        if not self.case.is_rounded:
            return np.zeros(graph.output.size)
        program = program_for(graph, False, self.settings)
        ranges = star_ranges(program, self.box, self.settings.arithmetic, symbols=False)
        clock.check()
        sizes = np.maximum(-ranges.lower, ranges.upper)[program.outputs.ravel()]
        if not sizes.max() < 1e290:
            raise UnsupportedError(
                "the outputs overflow; write their coefficients as whole numbers"
            )
        return np.asarray(sizes)


def _decide_cases(model: Model, whole: vnnlib.VnnlibFile, settings: Settings) -> VnnlibResult:
    if not (cases := whole.cases):
        return VnnlibResult("unsat", 0.0)
    covered = np.float32 if settings.arithmetic == "float32" else np.float64
    binding = ModelBinding(model, cases[0], covered)
    witnesses: list[VnnlibResult] = []

    def replay(case: UnsafeCase) -> Outcome | None:
        """Try the centre and two corners, which needs no graph."""
        clock.check()
        query = _CaseQuery(binding, case.within(1), whole, settings)
        for near in (query.box.centre, query.box.lower, query.box.upper):
            if found := query.witness(near):
                witnesses.append(found)
                return Outcome(counterexample=near)
        return None

    def decide_bounded(case: UnsafeCase, seconds: float) -> Outcome:
        clock.check()
        query = _CaseQuery(binding, case, whole, settings)
        outcome = query.decide(seconds)
        if outcome.counterexample is not None and (found := query.witness(outcome.counterexample)):
            witnesses.append(found)
        return outcome

    def decide(case: UnsafeCase, seconds: float) -> Outcome:
        if case.unbounded:
            return decide_unbounded(case, binding, settings, decide_bounded, Deadline(seconds))
        return decide_bounded(case, seconds)

    first = replay if settings.method == "auto" else None
    outcome = decide_union(lambda: cases, len(cases), decide, Deadline().left, replay=first)
    if witnesses:
        return witnesses[0]
    if outcome.verdict == "verified":
        return VnnlibResult("unsat", 0.0)
    return VnnlibResult("timeout" if outcome.timed_out else "unknown", 0.0, note=outcome.note)


def _decide_file(
    model: Any, whole: vnnlib.VnnlibFile, settings: Settings, choices: dict[str, Any]
) -> VnnlibResult:
    others: Mapping[str, Any] = choices.pop("networks") or {}
    if whole.query is None:
        if others or model is None:
            raise InputError("this is VNN-LIB 1.0, which has one model and no names for networks")
        return _decide_cases(load_model(model, **choices), whole, settings)
    if chosen := [name for name, choice in choices.items() if choice is not None]:
        raise InputError(f"VNN-LIB 2.0 declares every input and output; leave out `{chosen[0]}=`")
    networks = whole.query.networks
    if model is not None:
        if (first := networks[0].name) in others:
            raise InputError(f"network {first} is given two models")
        others = {first: model, **others}
    if whole.is_typed:
        settings = replace(settings, arithmetic="float32")
    joined = join(networks, others, whole.fixed_value)
    return _assigned(_decide_cases(joined, whole, settings), networks)


def verify_vnnlib(model: Any, prop: str | PathLike[str], **options: Any) -> VnnlibResult:
    """Decide whether some input meets every assertion of a VNN-LIB file.

    In version 2.0 a proof covers the rounding of the declared types, unless `arithmetic="real"` is
    given.

    Args:
        model: A `Model`, or anything that `load_model` takes. In version 2.0 it is the first
            network and those declared equal to it, or None if `networks` gives them all.
        prop: The file.
        **options: `method`, `timeout`, `jobs` and the other options of `verify`'s methods;
            `load_model`'s `inputs`, `output` and `states`; and `networks`, which maps the names of
            further networks to their models. The time-out covers reading the files.

    Example:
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
    check_names(options, Settings)
    settings = Settings(**options)
    import_module("starreach.importers.onnx.model")  # start-up is not part of the time
    began = clock.now_with_set_up()
    try:
        with clock.limit(settings.timeout):
            whole = vnnlib.read(prop, as_real=options.get("arithmetic") == "real")
            result = _decide_file(model, whole, settings, choices)
    except TimeoutError:
        result = VnnlibResult("timeout", 0.0)
    return replace(result, seconds=clock.now_with_set_up() - began)
