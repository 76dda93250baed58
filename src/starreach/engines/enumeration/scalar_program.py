"""A front end on a set of inputs, as a straight-line program of scalar operations.

Its inputs are two variables. All that the front end computes linearly from its input, such as a
spectrum, is computed here once, as a combination of the set's few coefficients. Unlike a `Program`,
it can be run for a single feature, which then pays only for the values that it reads.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.errors import UnsupportedError
from starreach.base.rounding import TINY, gamma, up
from starreach.ir.draft import Draft
from starreach.ir.gates import fuse_gates
from starreach.ir.nodes import Binary, Graph, Linear, Node, Sum, Unary
from starreach.jit.structs import by_address
from starreach.perturbations.inputs import InputSet
from starreach.relaxations.functions import Fn

#: The first slots hold the variables. A set with fewer parameters has the others fixed at 0.
PARAMETERS = 2
#: The `function` of a weighted sum, and the slot of a value that has not been written.
AFFINE = NOWHERE = -1
#: A program with more operands than this would take over 250 MB.
MAX_OPERANDS = 10_000_000
#: Where a sample is 0, an error under this share of what is added is the rounding of that alone.
_DATA_ROUNDING = 2.0**-32
#: Vectorised quantisers take this many values at a time, and may round the last few another way.
_LANES = (8, 16)


@by_address
class ScalarProgram(NamedTuple):
    """Slot s applies functions[s] to the slots operands[starts[s] : starts[s + 1]].

    Attributes:
        functions: For each slot, the code of an `Fn` or an `Fn2`, or `AFFINE`.
        constants: [slot, 2]. They are a function's p and q, or a sum's bias and its error.
        starts: Where each slot's operands start, and last their count.
        operands: Earlier slots.
        weights: [operand, 2]. In a sum, they are the weight and its error. The errors cover the
            rounding of the sum too.
        features: The slots of the distinct features.
        copies: For each value of the front end's flat output, its position in `features`.
    """

    functions: Ints
    constants: Floats
    starts: Ints
    operands: Ints
    weights: Floats
    features: Ints
    copies: Ints


class _Terms(NamedTuple):
    """Result owners[i] of an affine node has the term weights[i] · operands[i], in that order."""

    owners: Ints
    operands: Ints
    weights: Floats


def _terms(node: Linear | Sum, operands: Ints) -> _Terms:
    """List a node's terms, given a slot or `NOWHERE`, which stands for 0, for each of `node.x`."""
    if isinstance(node, Sum):
        owners, k = np.nonzero(((operands >= 0) & (node.scale != 0)).T)
        return _Terms(owners, operands[k, owners], node.scale[k, owners])
    present, width = operands >= 0, len(node.weight)
    if present.sum(axis=0) @ np.count_nonzero(node.weight, axis=0) > MAX_OPERANDS:
        raise UnsupportedError("the front end is too large to enumerate on this set")
    parts = []
    for rows in [np.arange(len(operands))] if present.all() else np.c_[: len(operands)]:
        columns = np.flatnonzero(present[rows[0]])
        results, k = np.nonzero(weight := node.weight[:, columns])
        owners, read = rows[:, None] * width + results, operands[rows][:, columns[k]]
        parts.append((owners.ravel(), read.ravel(), np.tile(weight[results, k], len(rows))))
    return _Terms(*map(np.concatenate, zip(*parts, strict=True)))


class _Writer:
    """Collects the operations of a `ScalarProgram`. Each method returns the new slots."""

    def __init__(self) -> None:
        self._parts: list[tuple[Ints, Floats, Ints, Ints, Floats]] = []
        self._size = self._operands = 0
        self.parameters = self.constants(np.zeros(PARAMETERS))

    def _add(
        self, function: int, constants: Floats, counts: Ints, operands: Ints, weights: Floats
    ) -> Ints:
        self._parts.append((np.full(len(counts), function), constants, counts, operands, weights))
        self._size, self._operands = self._size + len(counts), self._operands + len(operands)
        if self._operands > MAX_OPERANDS:
            raise UnsupportedError("the front end is too large to enumerate on this set")
        return np.arange(self._size - len(counts), self._size)

    def constants(self, values: Floats) -> Ints:
        none = np.empty(0, np.int64)
        return self.affine(_Terms(none, none, np.empty(0)), values)

    def affine(
        self,
        terms: _Terms,
        bias: Floats,
        errors: Floats | float = 0.0,
        bias_error: Floats | float = 0.0,
    ) -> Ints:
        """Write sums whose true weights and biases are within these errors of the given ones."""
        counts = np.bincount(terms.owners, minlength=len(bias))
        rounding = gamma(int(counts.max(initial=0)) + 16)
        weights, constants = (
            np.column_stack([values, (error + rounding * np.abs(values)) * (1 + rounding)])
            for values, error in ((terms.weights, errors), (bias, bias_error))
        )
        return self._add(AFFINE, constants, counts, terms.operands, weights)

    def combinations(self, forms: Floats, coefficients: Ints, extra: Ints) -> Ints:
        """Write values that are linear in the coefficients, plus an `extra` slot or `NOWHERE`.

        `forms` is [2, coefficients + 1, values]: the weights and last the bias, then their errors.
        """
        operands = np.column_stack([np.tile(coefficients, (len(extra), 1)), extra])
        weights = forms.transpose(0, 2, 1).copy()
        weights[:, :, -1] = [[1.0], [0.0]]
        at = np.nonzero((operands >= 0) & weights.any(axis=0))
        terms = _Terms(at[0], operands[at], weights[0][at])
        return self.affine(terms, forms[0, -1], weights[1][at], forms[1, -1])

    def node(self, node: Node, operands: Ints) -> Ints:
        """Write a graph's node, given the slot of each of `node.x`."""
        if isinstance(node, Linear | Sum):
            bias = node.bias if isinstance(node, Sum) else np.zeros(node.size)
            return self.affine(_terms(node, operands), bias)
        if not isinstance(node, Unary | Binary):
            raise UnsupportedError("a front end with attention cannot be enumerated")
        given = (node.p, node.q) if isinstance(node, Unary) else (0.0, 0.0)
        constants, counts = np.tile(given, (node.size, 1)), np.full(node.size, operands.ndim)
        unused = np.zeros((operands.size, 2))
        return self._add(node.function, constants, counts, operands.T.ravel(), unused)

    def program(self, features: Ints, copies: Ints) -> ScalarProgram:
        functions, constants, counts, operands, weights = map(
            np.concatenate, zip(*self._parts, strict=True)
        )
        starts = np.concatenate([[0], np.cumsum(counts)])
        return ScalarProgram(functions, constants, starts, operands, weights, features, copies)


_fused: WeakKeyDictionary[Graph, tuple[list[tuple[int, Node]], int]] = WeakKeyDictionary()


def _nodes(graph: Graph) -> tuple[list[tuple[int, Node]], int]:
    """Return the nodes after fusion, each after its first slot, and the number of slots."""
    if graph not in _fused:
        draft = Draft(graph)
        for node, start in zip(graph.nodes, graph.starts, strict=False):
            draft.add(fuse_gates(draft, node), start)
        _fused[graph] = draft.live_nodes(graph.output.ravel()), draft.size
    return _fused[graph]


def _coefficients(writer: _Writer, inputs: InputSet) -> Ints:
    """Write the set's coefficients φ(θ)."""
    theta = writer.parameters[: inputs.parameters.lower.size]
    if (graph := inputs.coefficient_graph) is None:
        return theta
    slots = np.resize(theta, graph.starts[-1])
    for node, start in zip(graph.nodes, graph.starts, strict=False):
        slots[start : start + node.size] = writer.node(node, slots[node.x])
    return np.asarray(slots[graph.output])


def _input_forms(inputs: InputSet, count: int) -> Floats:
    """Return the input before it saturates, as `_Writer.combinations` takes it."""
    offset, ranges = inputs.offset, inputs.parameters
    low, high, centre = offset.lower.ravel(), offset.upper.ravel(), offset.centre.ravel()
    basis = inputs.basis.reshape(count, len(centre))
    error = np.broadcast_to(inputs.error, inputs.shape).ravel()
    forms = np.zeros((2, count + 1, len(centre)))
    forms[0] = np.vstack([basis, centre])
    if count:
        # The rounding of an added signal shrinks with its level. Taken as a fixed error, it would
        # swamp the floor under a logarithm wherever the clip is digitally silent.
        largest = np.abs(inputs.coefficients(np.array([ranges.lower, ranges.upper]))).max()
        scaled = (centre == 0) & (error <= _DATA_ROUNDING * largest * np.abs(basis).sum(axis=0))
        forms[1, :-1] = _DATA_ROUNDING * np.abs(basis) * (scaled & (error > 0))
        error = np.where(scaled, 0.0, error)
    noise = np.where(low < high, up(np.maximum(high - centre, centre - low)), 0.0)
    forms[1, -1] = (error + noise) * (1 + gamma(1))
    return forms


def _less_excess(writer: _Writer, inputs: InputSet, coefficients: Ints) -> Ints:
    """Write clip(u) − u for each input that can saturate, and give the others `NOWHERE`."""
    slots = np.full(inputs.offset.lower.size, NOWHERE)
    if inputs.saturation is not None:
        level, positions, centre, basis = inputs.saturation
        forms = np.vstack([basis, centre])
        before = writer.combinations(np.array([forms, 0 * forms]), coefficients, slots[positions])
        after = writer.node(Unary(Fn.CLIP, before, -level, level), before)
        both, signs = np.array([after, before]), np.outer([1.0, -1.0], np.ones(len(before)))
        slots[positions] = writer.node(Sum(signs, both, np.zeros(len(before))), both)
    return slots


@np.errstate(all="ignore")
def _mapped(node: Linear | Sum, forms: Floats) -> Floats:
    """Apply an affine node to linear forms [2, coefficients + 1, *node.x.shape] and errors."""
    count = node.x.shape[1] if isinstance(node, Linear) else len(node.x)
    rounding = gamma(count + 16)
    values, errors = forms[0], forms[1] + rounding * np.abs(forms[0])
    if isinstance(node, Linear):
        values = values.reshape(-1, count) @ node.weight.T
        errors = errors.reshape(-1, count) @ np.abs(node.weight).T
    else:
        values, errors = (values * node.scale).sum(1), (errors * np.abs(node.scale)).sum(1)
        values[-1] += node.bias
        errors[-1] += rounding * np.abs(node.bias)
    result = np.array([values, errors * (1 + rounding)]).reshape(2, forms.shape[1], node.size)
    result[1, -1] += TINY
    return result


def _distinct(graph: Graph, forms: Floats, extra: Ints) -> tuple[Ints, Ints]:
    """Find the outputs that are always equal, such as the steps of a constant series.

    They cross each threshold together, which would otherwise count as every mixture of two codes.

    Returns:
        The position of the first of each kind, and each output's kind.
    """
    slots, size = graph.output.ravel(), graph.output[0].size
    exact = (slots < graph.input_size) & (extra[slots] < 0) & ~forms[1][:, slots].any(axis=0)
    tails = [np.arange(len(slots)) % size >= size - size % lanes for lanes in _LANES]
    keys = np.vstack([np.where(exact, -1, slots), *tails, forms[0][:, slots]])
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True, axis=1)
    return firsts, kinds.ravel()


def scalar_programs(graph: Graph, inputs: InputSet) -> tuple[ScalarProgram, ScalarProgram]:
    """Write two variables as a function of a set's parameters, and a front end as one of those.

    The variables are the set's coefficients if it has two, as a hum does, since a spectrum is
    linear in those. Otherwise they are the parameters.

    Args:
        graph: The front end. Each row of its output is the input of one run of the model.
        inputs: The set, with at most `PARAMETERS` parameters. Any noise is taken as an error.

    Raises:
        UnsupportedError: The front end is too large, or has a vector operation.
    """
    first, writer, (nodes, size) = _Writer(), _Writer(), _nodes(graph)
    variables, coefficients = _coefficients(first, inputs), writer.parameters
    if len(variables) != PARAMETERS:
        variables, coefficients = first.parameters, _coefficients(writer, inputs)
    # A linear value is its form plus what saturation adds, and gets a slot only once it is read.
    forms, is_linear = np.zeros((2, len(coefficients) + 1, size)), np.zeros(size, np.bool_)
    slots, extra = np.full((2, size), NOWHERE)
    own = slice(graph.input_size)
    forms[..., own], is_linear[own] = _input_forms(inputs, len(coefficients)), True
    extra[own] = _less_excess(writer, inputs, coefficients)

    def written(x: Ints) -> Ints:
        new = np.zeros(size, np.bool_)
        new[x[slots[x] < 0]] = True
        slots[new] = writer.combinations(forms[..., new], coefficients, extra[new])
        return np.asarray(slots[x])

    for start, node in nodes:
        own = slice(start, start + node.size)
        if not (isinstance(node, Linear | Sum) and is_linear[node.x].all()):
            slots[own] = writer.node(node, written(node.x))
            continue
        forms[..., own], is_linear[own] = _mapped(node, forms.take(node.x, axis=2)), True
        if (extra[node.x] >= 0).any():
            terms = _terms(node, extra[node.x])
            results, owners = np.unique(terms.owners, return_inverse=True)
            terms = terms._replace(owners=owners)
            extra[start + results] = writer.affine(terms, np.zeros(len(results)))
    firsts, copies = _distinct(graph, forms, extra)
    features = writer.program(written(graph.output.ravel()[firsts]), copies)
    return first.program(variables, np.arange(PARAMETERS)), features
