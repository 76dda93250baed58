"""A case: a network, a set of inputs, a property, and the points that try to break its bounds."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from starreach.engines.settings import Settings
from starreach.perturbations import Sample
from starreach.perturbations.conversion import input_set
from starreach.properties.linear import Property
from starreach.sets.box import Box
from starreach.sets.star import Star
from tests.campaign.disturbances import RATE, Disturbed
from tests.campaign.execution import execute
from tests.campaign.networks import Draw, network
from tests.campaign.oracle import Oracle

#: Building and lowering a network costs more than a case, so neighbouring cases share one.
SETS_PER_NETWORK = 5
RANDOM_POINTS = 24
CLIMBS, MUTANTS = 2, 6
#: Variables of a star take multiples of this, so that its points are exact even in float32.
GRID = 2.0**-8


@dataclass(frozen=True)
class Boxed:
    box: Box
    draw: Draw

    @property
    def variables(self):
        return self.box.lower.size

    @cached_property
    def star(self):
        return Star.from_bounds(self.box.lower, self.box.upper)

    def at(self, alpha):
        """Points for these rows of [−1, 1]ᵐ."""
        lower, upper = self.box.lower.ravel(), self.box.upper.ravel()
        points = lower * (0.5 - alpha / 2) + upper * (0.5 + alpha / 2)
        return np.clip(self.draw.stored(points), lower, upper)

    def landmarks(self):
        """Most kinks are at 0."""
        return np.clip(0.0, self.box.lower, self.box.upper).reshape(1, -1)


def boxed(draw, shape):
    centre = draw.numbers(*shape)
    width = 10.0 ** draw.rng.uniform(*draw.pick([(-2, 0.5), (-2, 0.5), (-1, 1.5), (-9, -2)]))
    radius = width * draw.rng.random(shape) * (np.abs(centre) if draw.chance(0.3) else 1.0)
    if draw.regime != "plain" and draw.chance(0.5):
        radius = np.abs(draw.numbers(*shape))
    radius = radius * (draw.rng.random(shape) < draw.pick([1, 1, 1, 1, 1, 0.6, 0.6, 0.2, 0.2, 0]))
    lower, upper = centre - radius, centre + radius
    if draw.chance(0.1):  # one end lies on a kink, or just past it
        lower, upper = -draw.pick([0.0, draw.scale()]) * radius.clip(0, 1), 2 * radius
    return Boxed(Box(draw.stored(lower), draw.stored(upper)), draw)


@dataclass(frozen=True)
class Slanted:
    """A star with dense generators, cut by half-spaces and by a box that all hold its centre."""

    star: Star
    centre: np.ndarray
    generators: np.ndarray
    normals: np.ndarray
    limits: np.ndarray
    box = None

    @property
    def variables(self):
        return self.generators.shape[1]

    def at(self, alpha):
        """A point outside moves towards the centre, to the last of 16 stops that is inside."""
        stops = np.round(alpha[:, None] * np.linspace(1, 0, 17)[:, None] / GRID) * GRID
        points = self.centre + stops @ self.generators.T
        inside = (points @ self.normals.T <= self.limits).all(axis=-1)
        return points[np.arange(len(alpha)), inside.argmax(axis=1)]

    def landmarks(self):
        return self.centre[None]


def slanted(draw, shape):
    rng, n, unit = draw.rng, int(np.prod(shape)), 2.0 ** draw.count(-8, -4)
    centre = rng.integers(-32, 33, n) / 16
    generators = rng.integers(-16, 17, (n, draw.count(1, 4))) * unit
    if draw.chance(0.5):
        generators = np.hstack([generators, np.diag(rng.integers(-16, 17, n) * unit)])
    normals = rng.integers(-2, 3, (draw.count(0, 2), n)).astype(float)
    limits = normals @ centre + rng.integers(0, 24, len(normals)) * unit
    star = Star(centre.reshape(shape), generators)
    star = star.intersect(normals, limits) if len(normals) else star
    if draw.chance(0.3):
        top = centre + rng.integers(0, 48, n) * unit
        star = star.within(-np.inf, top.reshape(shape))
        normals, limits = np.vstack([normals, np.eye(n)]), np.concatenate([limits, top])
    return Slanted(star, centre, generators, normals, limits)


@dataclass(frozen=True)
class Shaken:
    """A disturbance. Its points come from the definition, and its `members` from starreach."""

    disturbed: Disturbed
    box = None

    @property
    def variables(self):
        return self.disturbed.variables

    @cached_property
    def members(self):
        sample = Sample(self.disturbed.x, RATE)
        return [input_set(signal) for signal in self.disturbed.perturbation.signals(sample)]

    def at(self, alpha):
        """Just inside the set, since these points are rounded."""
        return np.array([self.disturbed.at(row * (1 - 1e-9)).ravel() for row in alpha])

    def landmarks(self):
        return self.disturbed.x.reshape(1, -1)

    def deployed(self, points):
        """As a float32 model gets them. A box or ball makes no claim for a cast out of it."""
        points = points.astype(np.float32).astype(np.float64)
        if all(member.is_plain for member in self.members):
            points = points[[any(_holds(member, x) for member in self.members) for x in points]]
        return points


def _holds(member, x):
    x, box = x.reshape(member.shape), member.ball.core if member.ball else member.offset
    order, radius = member.ball.norm if member.ball else (1, 0.0)
    return np.linalg.norm((x - np.clip(x, box.lower, box.upper)).ravel(), order) <= radius


def shaken(draw, shape):
    x = draw.stored(draw.normal(*shape) * draw.scale())
    return Shaken(Disturbed.draw(draw, x, 10 ** draw.rng.uniform(*draw.pick([(-5, -2), (-2, 0)]))))


def _property(draw, outputs):
    """Single outputs, differences and mixtures, in clauses of one atom or more."""
    rng, atoms = draw.rng, draw.count(1, 3)
    rows = np.eye(outputs)[rng.integers(outputs, size=(2, atoms))]
    signs, mixed = rng.choice([-1, 1], (atoms, 1)), rng.normal(size=(atoms, outputs))
    weight = draw.pick([rows[0] * signs, rows[0] - rows[1] * signs, mixed])
    clause = np.cumsum([0, *(rng.random(atoms - 1) < 0.7)])
    return Property(weight, np.zeros(atoms), clause)


def attack(graph, inputs, prop, logits, rng):
    """Random points, the corners that secants point to, and a climb on each atom and clause."""
    m, slots = inputs.variables, graph.logits if logits else graph.output
    everything = replace(graph, output=np.concatenate([slots.ravel(), graph.output.ravel()]))

    def scores(alpha):
        y = everything.evaluate(inputs.at(alpha).reshape(-1, *graph.input_shape))
        atoms, outputs = y[:, : slots.size] @ prop.weight.T, y[:, slots.size :]
        table = np.hstack([atoms, prop.clause_margins(atoms), outputs, -outputs])
        return np.where(np.isnan(table), -np.inf, table)  # an undefined value is the worst

    push = np.resize([1, 2, 1e9], (RANDOM_POINTS, 1))  # inside, on faces, and at corners
    random = np.clip(rng.uniform(-1, 1, (RANDOM_POINTS, m)) * push, -1, 1)
    pool = np.vstack([np.eye(m), -np.eye(m), np.zeros(m), random])
    table = scores(pool)
    trials = corners = np.where(table[:m] < table[m : 2 * m], 1.0, -1.0).T
    for climb in range(CLIMBS):
        near = np.repeat(pool[table.argmin(axis=0)] if climb else corners, MUTANTS, axis=0)
        moved = rng.normal(size=near.shape) * rng.choice([0, 0, 0, 0.1, 0.5, 4], near.shape)
        trials = np.vstack([trials[: 0 if climb else None], np.clip(near + moved, -1, 1)])
        pool, table = np.vstack([pool, trials]), np.vstack([table, scores(trials)])
    best = pool[np.unique(table.argmin(axis=0))]
    return np.vstack([inputs.at(np.vstack([best, random, np.zeros(m)])), inputs.landmarks()])


def is_disturbed(network_index):
    return network_index % 5 == 4


@lru_cache(1)
def numbered_network(seed, index):
    return network(np.random.default_rng([seed, index, 0]), is_disturbed(index))


class Case:
    """Everything about case `index` follows from it and the seed."""

    def __init__(self, seed, index):
        self.network = net = numbered_network(seed, index // SETS_PER_NETWORK)
        self.graph = graph = net.graph
        self.rng = rng = np.random.default_rng([seed, index, 1])
        self.draw = draw = Draw(rng, net.regime, net.single)
        make = slanted if draw.chance(0.08) else boxed
        make = shaken if is_disturbed(index // SETS_PER_NETWORK) else make
        self.inputs = make(draw, graph.input_shape)
        self.logits = draw.chance(0.3)
        self.slots = (graph.logits if self.logits else graph.output).ravel()
        prop = _property(draw, len(self.slots))
        points = attack(graph, self.inputs, prop, self.logits, rng)
        single = net.single and draw.chance(0.85) and not graph.not_float32
        points = self.inputs.deployed(points) if single and make is shaken else points
        executed = execute(graph, points, rng) if single else None
        self.oracle = Oracle(graph, points, executed)
        self.settings = Settings(arithmetic="real" if executed is None else "float32")
        # The worst point found only just breaks each clause, or only just meets it.
        atoms = self.oracle.screened(graph)[:, self.slots] @ prop.weight.T
        margins = prop.clause_margins(atoms)
        room = draw.pick([-1e-9, 1e-6, 1e-2, 0.3]) * np.ptp(margins, axis=0)
        bias = np.nan_to_num((room - margins.min(axis=0)).astype(float), posinf=0, neginf=0)
        self.prop = replace(prop, bias=bias[prop.clause])

    def __str__(self):
        net, kind = self.network, type(self.inputs).__name__.lower()
        kind = self.inputs.disturbed.perturbation.name if kind == "shaken" else kind
        return f"{', '.join(net.blocks)}; {net.regime}, {kind}, {self.settings.arithmetic}"
