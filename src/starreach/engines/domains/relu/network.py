"""Writes a piecewise-linear program as plain ReLU neurons, for the compiled branch and bound."""

from typing import NamedTuple

import numpy as np

from starreach.base.arrays import Floats, Ints
from starreach.base.rounding import TINY, gamma
from starreach.engines.domains.star_lp.walk import Values, Walk, parameters
from starreach.engines.heuristics import HEURISTICS
from starreach.ir.nodes import Binary, Unary
from starreach.properties.linear import Property
from starreach.relaxations.functions import Fn, Fn2
from starreach.sets.enclosure import Enclosure
from starreach.sets.forms import Forms, positions
from starreach.sets.predicate import Predicate
from starreach.solvers.matrices import dense

#: The functions that `_NeuronWriter.apply` can write as ReLU neurons.
_WRITTEN_AS_RELUS = (Fn.LEAKY_RELU, Fn.CLIP, Fn2.MAXIMUM)


class ReluNetwork(NamedTuple):
    """A ReLU network as one lower-triangular matrix.

    The values v are the free inputs, then the neurons, and then the property's atoms. Past the
    inputs,

        z[j] = weight[j, start[j] : stop[j]] @ v[start[j] : stop[j]] + bias[j] ± error[j],

    and v[j] is max(z[j], 0) for a neuron and z[j] for an atom. `error` also covers the rounding of
    substituting row j once. Clause k owns rows clauses[k] to clauses[k + 1].
    """

    inputs: int
    weight: Floats
    bias: Floats
    error: Floats
    start: Ints
    stop: Ints
    clauses: Ints
    #: What underflow can cost one substitution.
    tiny: float


class _NeuronWriter:
    """Collects the neurons of a network, each with its definition in earlier values.

    Each value is a new noise symbol times a power of two, so that `Forms` compose the affine maps
    between neurons and account for their rounding.
    """

    def __init__(self) -> None:
        self.definitions: list[Enclosure] = []
        self.values: list[Forms] = []
        self.count = 0

    def declare(self, definition: Enclosure, live: Ints) -> Enclosure:
        """Make new values for the `live` rows of a definition. The other rows become 0."""
        scale = np.zeros(len(definition))
        size = np.maximum(np.abs(definition.lower), np.abs(definition.upper))[live]
        scale[live] = np.ldexp(1.0, np.frexp(np.clip(size, 1e-30, 1e300))[1])
        forms = Forms.constant(np.zeros(len(scale)), scale).named(live)
        self.definitions.append(definition.take(live))
        self.values.append(forms.take(live))
        self.count += len(live)
        return Enclosure.of(forms, Predicate())

    def relu(self, z: Enclosure, at: float = 0.0) -> Enclosure:
        """Return max(z − at, 0), with a neuron for each row that may be positive."""
        z = z + Enclosure.point(np.full(len(z), -at)) if at else z
        h = self.declare(z, np.flatnonzero(z.upper > 0))
        return h.within(np.maximum(z.lower, 0), np.maximum(z.upper, 0))

    def apply(self, op: Unary | Binary, x: Enclosure, y: Enclosure | None = None) -> Enclosure:
        """Write a leaky ReLU, a clip or a maximum in terms of ReLU neurons."""
        p, q = parameters(op)
        if op.function is Fn2.MAXIMUM and y is not None:
            return y + self.relu(x + -y)
        if op.function is Fn.LEAKY_RELU:
            h = self.relu(x)
            return h + (x + -h).mapped(np.full(len(x), p)) if p else h
        floored = self.relu(x, p) + Enclosure.point(np.full(len(x), p)) if p > -np.inf else x
        return floored + -self.relu(x, q) if q < np.inf else floored


@np.errstate(all="ignore")
def network_of(walk: Walk, prop: Property) -> tuple[ReluNetwork, Ints, Floats] | None:
    """Write a program and a property as a ReLU network, or give None if the kernel cannot take it.

    Returns:
        The network, the positions of its inputs, and the bounds [lower or upper, value] of each z.
    """
    rows, source = _NeuronWriter(), walk.source
    free = np.flatnonzero(source.lower < source.upper)
    if len(free) > HEURISTICS.relu_max_neurons:
        return None
    pinned = Enclosure.point(np.where(source.lower < source.upper, 0.0, source.lower))
    inputs = (rows.declare(source, free) + pinned).within(source.lower, source.upper)
    values: Values = {}
    for i in walk.moving:
        op, slots = walk.program.ops[i], walk.slots(i)
        if isinstance(op, Unary | Binary):
            if op.function not in _WRITTEN_AS_RELUS:
                return None
            result = rows.apply(op, *walk.operands(op, values, Predicate()))
            result = result.widened(walk.ranges.slack[slots])
        else:
            result = walk.linear(i, values, inputs)
        values = walk.store(values, i, result.within(*(b[slots] for b in walk.ranges[:2])))
        if rows.count + len(prop.bias) > HEURISTICS.relu_max_neurons:
            return None
    atoms = walk.output(values, Predicate()).mapped(prop.weight) + Enclosure.point(prop.bias)
    rows.declare(atoms, np.arange(len(atoms)))

    declared, n = Forms.stack(rows.values), rows.count
    scale = dense(declared.generators).diagonal()
    z = Enclosure.stack([inputs.take(free), *rows.definitions[1:]])
    weight = np.zeros((n, n))
    columns = positions(z.forms.variables, declared.variables)
    weight[:, columns] = dense(z.forms.generators) / scale[columns]
    size = z.forms.spread + np.abs(z.forms.centre) + z.forms.error
    error = z.forms.error * (1 + gamma(n)) + gamma(2 * n + 8) * size + TINY * scale.sum()
    if not (size.max() < 1e100 and scale.max() < 1e100):
        return None
    used = weight != 0
    start, stop = used.argmax(axis=1), np.where(used.any(axis=1), n - used[:, ::-1].argmax(1), 0)
    clauses = n - len(atoms) + np.searchsorted(prop.clause, np.arange(prop.clause[-1] + 2))
    tiny = float(TINY * (1 + scale.sum()))
    network = ReluNetwork(len(free), weight, z.forms.centre, error, start, stop, clauses, tiny)
    return network, free, np.array([z.lower, z.upper])
