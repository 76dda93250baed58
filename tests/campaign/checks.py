"""What each engine claims, against the oracle. A check returns whether a bound was finite,
or None if it does not suit the case.
"""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from starreach.base.clock import Deadline
from starreach.engines.branching.hyperplanes.passes import CutPass
from starreach.engines.branching.hyperplanes.slabs import EmptyBranch, StateCut
from starreach.engines.branching.relu_splitting import compiled_strategies
from starreach.engines.branching.relu_splitting_deeppoly import DeepPolyReluSplitting
from starreach.engines.decide import decide
from starreach.engines.domains import deeppoly as backward
from starreach.engines.domains import star_lp as lp
from starreach.engines.domains.deeppoly.analysis import DeepPoly
from starreach.engines.domains.zonotope import ellipsoidal_reduction
from starreach.engines.domains.zonotope.clauses import Clauses
from starreach.engines.domains.zonotope.order_reduction import live_ops, slots_of
from starreach.engines.domains.zonotope.passes import ZonotopePass, generator_types
from starreach.engines.problem import Problem, program_for
from starreach.engines.query import Query
from starreach.engines.reach import reach
from starreach.ir.lowering import lower
from starreach.ir.nodes import Binary, Unary
from starreach.ir.packed import OpKind
from starreach.sets.box import Box
from starreach.sets.star import Star, StarUnion
from starreach.solvers.matrices import dense
from tests.campaign.meshes import mesh_pass, mesh_search
from tests.campaign.oracle import Escape, larger
from tests.networks import explored, heuristics

#: For the methods that would go on splitting.
SEARCH_SECONDS = 0.1


def outside(values, low, high):
    """An undefined value is inside no bound."""
    return ~((values >= low) & (values <= high))


def _ranges(case, name, program, values):
    low, high = values["lower"], values["upper"]
    case.oracle.refute(f"{name}: a range", lambda v, _: outside(v, low, high), program)
    low, high = low[program.outputs.ravel()], high[program.outputs.ravel()]
    case.oracle.refute(f"{name}: an output", lambda v, _: outside(v[:, case.slots], low, high))


def interval_pass(case):
    program = lower(case.graph, logits=case.logits)
    run = ZonotopePass(program, case.inputs.box, arithmetic=case.settings.arithmetic, symbols=False)
    if run.run():
        _ranges(case, "intervals", program, run.state.values)
    return not run.failed


def _in_balls(factor, rest, shape):
    """The β with factor @ β = rest, for a triangular factor, with each row drawn into its ball."""
    beta = rest * 0
    for k in np.flatnonzero(factor.diagonal()):
        beta[:, k] = (rest[:, k] - beta @ factor[k]) / factor[k, k]
    rows = beta.reshape(-1, *shape)
    lengths = larger((rows * rows).sum(axis=2, keepdims=True) ** 0.5, 1)
    return (rows / lengths).reshape(beta.shape)


def star_pass(case):
    """Each value must be its affine form at one α for the whole pass, which is solved for."""
    program = lower(case.graph, logits=case.logits)
    options = {"dtype": generator_types(program)[0], "arithmetic": case.settings.arithmetic}
    run, first = ZonotopePass(program, case.inputs.box, **options), program.first
    count = first[-1]
    generators, forms = np.zeros((count, 2 * count)), run.state.values.copy()
    reductions = case.draw.chance(0.3)
    for i in range(len(program.ops)):
        if reductions:
            run.state.control["reduce_at"] = 0
        slots = np.arange(first[i], first[i + 1])
        rows = run.rows(slots) if run.run(i + 1) else None
        if run.failed:
            return False
        v = forms[slots] = run.state.values[slots]
        # A column is named after the slot that made it. Folding carries these names along.
        owning = v["own"] != 0
        run.state.origins[v["own_column"][owning]] = slots[owning]
        # What is left without a name is in the operation's balls.
        origins = run.state.origins[: run.columns]
        origins[origins < 0] = count + slots[: np.count_nonzero(origins < 0)]
        np.add.at(generators, (slots[:, None], origins), rows)
    np.fill_diagonal(generators, 0)

    def off_form(values, lift):
        rest, alpha = values - forms["centre"], lift(np.zeros((len(values), 2 * count)))
        own, scale = lift(np.abs(forms["own"])), np.where(forms["own"] == 0, 1.0, forms["own"])
        for op, part in zip(program.ops, map(slice, first[:-1], first[1:]), strict=True):
            used = np.flatnonzero(generators[part].any(axis=0))
            rest[:, part] -= alpha[:, used] @ generators[part, used].T
            factor = generators[part, count:][:, part]
            if factor.any():
                ball = alpha[:, count:][:, part] = _in_balls(factor, rest[:, part], op.shape)
                rest[:, part] -= ball @ factor.T
            alpha[:, part] = np.clip(rest[:, part] / scale[part], -1, 1)
        return outside(abs(rest), 0, own + forms["error"])

    case.oracle.refute("star: an affine form", off_form, program)
    _ranges(case, "star", program, run.state.values)
    return True


def support(run, slots, directions, ignored=()):
    """The support function of these values about their centres, in long doubles."""
    rows = directions @ run.rows(slots).astype(np.longdouble)
    rows[:, list(ignored)] = 0
    total = np.abs(directions).astype(np.longdouble) @ run.state.values["error"][slots]
    for start, stop, order, _ in run.balls:
        total += np.linalg.norm(rows[:, start:stop], 2 if order == 2 else np.inf, axis=1)
        rows[:, start:stop] = 0
    return total + np.abs(rows).sum(axis=1)


def ellipsoidal_pass(case):
    """An ellipsoidal order reduction is tried before every operation. It must lose no point."""
    program, reduced = lower(case.graph, logits=case.logits), False
    options = {"dtype": generator_types(program)[0], "arithmetic": case.settings.arithmetic}
    run = ZonotopePass(program, case.inputs.box, **options)
    for i in range(len(program.ops)):
        if not run.run(i):
            return False if reduced else None
        slots, symbols = slots_of(run.packed, live_ops(run.packed, run.state)), run.columns
        directions = np.vstack([np.eye(len(slots)), case.rng.normal(size=(8, len(slots)))])
        before = support(run, slots, directions)
        with heuristics(ellipsoid_period=0):
            ellipsoidal_reduction.reduce_to_ellipsoid(run.packed, run.state)
        if run.columns < symbols:
            reduced = True
            after = support(run, slots, directions)
            if (after < before * (1 - 64 * np.finfo(np.longdouble).eps)).any():
                raise Escape("an ellipsoid does not hold the noise symbols that it replaces")
    if run.run():
        _ranges(case, "ellipsoids", program, run.state.values)
    return not run.failed if reduced else None


def deeppoly_pass(case):
    """Every range, every octagon and both planes of every unit."""
    settings = _settings(case, "deeppoly")
    program = program_for(case.graph, case.logits, settings)
    analysis = DeepPoly(
        Problem(program, case.inputs.box, case.prop, settings), generator_types(program)[0]
    )
    if not analysis.run(Deadline()):
        return False
    _ranges(case, "deeppoly", program, analysis.forward.state.values)
    elements = [
        (*np.atleast_2d(op.x)[[0, -1]], at + np.arange(op.size))
        for op, at in zip(program.ops, program.first, strict=False)
        if isinstance(op, Unary | Binary)
    ]
    if not elements:
        return True
    xs, ys, zs = np.hstack(elements)
    (below, above), (kx, ky, sl, su, dl, du) = (
        analysis.planes.transpose(1, 2, 0),
        analysis.forward.state.preactivations.T[4:],
    )
    slack = analysis.forward.state.values["slack"][zs]

    def off_planes(v, lift):
        x, y, z = v[:, xs], v[:, ys], v[:, zs]
        under = z - x * below[0] - y * below[1] + slack < below[2]
        return under | (z - x * above[0] - y * above[1] - slack > above[3])

    def off_octagon(v, lift):
        p, q = v[:, xs] * kx, v[:, ys] * ky
        return outside(p + q, sl, su) | outside(p - q, dl, du)

    case.oracle.refute("deeppoly: a plane", off_planes, program)
    case.oracle.refute("deeppoly: an octagon", off_octagon, program)
    return True


def cut_pass(case):
    """One branch, under random cuts through the points. Its bounds hold for those inside."""
    program, draw = lower(case.graph, logits=case.logits), case.draw
    options = {"dtype": generator_types(program)[0], "arithmetic": case.settings.arithmetic}
    run = ZonotopePass(
        program,
        case.inputs.box,
        keep_preactivations=True,
        clauses=Clauses(program, case.prop, early=False),
        **options,
    )
    ops, owners, cuts = run.packed.ops, run.packed.slots["owner"], []
    for _ in range(draw.count(1, 4)):
        op = draw.pick([*np.flatnonzero(ops["kind"] == OpKind.ELEMENTWISE).tolist(), len(ops)])
        slots = np.flatnonzero((owners < op) & (ops["last_use"][owners] >= op))
        weight = case.rng.normal(size=len(slots))
        at = np.nan_to_num(float(draw.pick(case.oracle.screened(program)[:, slots] @ weight)))
        cuts.append(StateCut(op, slots, weight, *draw.pick([(-np.inf, at), (at, np.inf)])))

    def inside(v):
        return ~np.any([outside(v[:, c.slots] @ c.weight, c.lower, c.upper) for c in cuts], axis=0)

    try:
        walk = CutPass(run, tuple(cuts), Deadline())
        if not walk.advance(len(ops), persist=True):
            return False
        bounds = walk.finish(case.prop, np.full(case.prop.clause_count, -np.inf))
    except EmptyBranch:
        case.oracle.refute("cuts: an empty branch", lambda v, _: inside(v), program)
        return True
    if run.failed:
        return False
    low, high, prop = run.state.values["lower"], run.state.values["upper"], case.prop

    def broken(v, lift):
        under = _margins(prop, v[:, program.outputs.ravel()]) < bounds
        return inside(v) & (outside(v, low, high).any(axis=1) | under.any(axis=1))

    case.oracle.refute("cuts: a range or an atom", broken, program)
    return True


def _settings(case, method):
    draw, options = case.draw, {}
    if method == "deeppoly":
        options = {"depth": draw.pick([None, None, 0, 1]), "standalone": draw.chance(0.4)}
        options["transformers"] = draw.pick(["joint", "joint", "dac"])
    elif method in ("star-lp", "exact-star", "auto"):
        options = {"timeout": SEARCH_SECONDS, "split_gates": draw.chance(0.5)}
        options["max_stars"] = draw.pick([None, None, 4])
    return replace(case.settings, method=method, **options)


def _margins(prop, y):
    """[point, clause]. An atom is undefined only if an output that it reads is."""
    atoms = np.array([y[:, row != 0] @ row[row != 0] for row in prop.weight]) + prop.bias[:, None]
    return np.transpose([reduce(larger, atoms[prop.clause == k]) for k in np.unique(prop.clause)])


def clauses_hold(case, name, bounds):
    def under(v, lift):
        return outside(_margins(case.prop, v[:, case.slots]), bounds, np.inf) & (bounds != -np.inf)

    case.oracle.refute(f"{name}: the bounds {bounds} on the clauses", under)
    return bool(np.min(bounds) > -np.inf)


def decided(method, case):
    """No bound is over a true margin. A blind replay makes searches go on past a violation."""
    graph, box, prop, blind = case.graph, case.inputs.box, case.prop, case.draw.chance(0.7)
    settings, dtype = _settings(case, method), np.float32 if case.network.single else np.float64

    def violates(x):
        return not blind and prop.margin(graph.evaluate(x, logits=case.logits)) <= 0

    members, bounds = [box] if box else case.inputs.members, np.inf
    for inputs in members:
        share = replace(settings, timeout=settings.timeout / len(members))
        outcome = decide(Query(graph, inputs, prop, violates, dtype, case.logits), share)
        x = outcome.counterexample
        if x is not None and not (violates(x) and (box is None or box.contains(x))):
            raise Escape(f"{method}: a false counterexample")
        bounds = np.minimum(bounds, np.maximum(outcome.margin_lower, outcome.clause_lower))
    return clauses_hold(case, f"{method} ({outcome.stage})", bounds)


def optimised_slopes(case):
    """Each atom's bound is pushed towards its least sampled value, whatever its prospects."""
    settings, prop = _settings(case, "deeppoly"), case.prop
    program = program_for(case.graph, case.logits, settings)
    analysis = backward.analyse(Problem(program, case.inputs.box, prop, settings), Deadline())
    if not analysis.finished:
        return False
    atoms, _ = analysis.traced(np.arange(len(prop.bias)))
    y = case.oracle.screened(program)[:, program.outputs.ravel()].astype(float)
    gaps = (y @ dense(prop.weight).T + prop.bias).min(axis=0) - atoms
    steps = range(case.draw.count(2, 6))
    with heuristics(
        first_slope_steps=steps, later_slope_steps=steps, deeppoly_splits=3, chord_yield=1e9
    ):
        for k in np.flatnonzero(np.isfinite(gaps)):
            enough = atoms[k] + case.draw.pick([0.1, 0.5, 1.0]) * gaps[k]
            strategy = DeepPolyReluSplitting(analysis, k, enough)
            atoms[k] = explored(strategy, prop.clause_count, 16)[prop.clause[k]]
    return clauses_hold(case, "optimised slopes", prop.clause_margins(atoms))


def as_if_deep(check, case):
    """A small network takes the way of a deep, wide one, and its layers are judged early."""
    with (
        heuristics(deep_min_layers=0, deep_min_symbols=-1, deep_layer_steps=1e-9),
        heuristics(triage_trials=case.draw.count(1, 8)),
    ):
        return check(case)


def relu_search(case):
    """Some branches of each compiled search of a ReLU network, with no other stage to hide it."""
    program, box = lower(case.graph, logits=case.logits), case.inputs.box
    problem = Problem(program, Box(box.lower.ravel(), box.upper.ravel()), case.prop, case.settings)
    if not program.is_piecewise_linear() or (walk := lp.walk_for(problem, Deadline())).overflowed:
        return None
    bounded = None
    for strategy in compiled_strategies(walk, problem):
        bounds = explored(strategy, case.prop.clause_count, case.draw.count(1, 4))
        bounded = clauses_hold(case, "a ReLU search", bounds)
    return bounded


def _directions(case, joint):
    """Over (input, output): each output less its part in the input, and mixtures of those."""
    n, generators = case.graph.input_size, dense(joint.parts.forms.generators)
    size = np.maximum(np.abs(generators[:n]).sum(axis=1, keepdims=True), 1e-300)
    slopes = generators[n:] @ np.linalg.pinv(generators[:n] / size) / size.T
    rows = np.hstack([-slopes, np.eye(len(slopes))])
    rows = np.vstack([rows, case.rng.choice([-1, 0, 1], (4, len(rows))) @ rows])
    return np.nan_to_num(rows, posinf=0, neginf=0)


def reached(method, case):
    """The set holds each output, jointly with the input that gave it."""
    graph, source = case.graph, case.inputs.star
    result = reach(graph, source, _settings(case, method))
    low, high = (side.ravel() for side in result.bounds(timeout=SEARCH_SECONDS))
    if np.isnan([low, high]).any():
        raise Escape(f"{method}: a bound is NaN")
    outputs = graph.output.ravel()
    case.oracle.refute(
        f"{method}: the set's box", lambda v, _: (v[:, outputs] < low) | (v[:, outputs] > high)
    )
    if not np.isfinite(high - low).all():
        return False
    slots = np.concatenate([np.arange(graph.input_size), outputs])
    members = result if isinstance(result, StarUnion) else [result]
    joints = [Star.concatenate([source.reshape(-1), star.reshape(-1)]) for star in members]
    rows = _directions(case, joints[0])
    images = [joint.parts.mapped(rows) for joint in joints]

    def off_forms(v, lift):
        y = v[:, slots] @ rows.T
        return np.all([((y < s.lower) | (y > s.upper)).any(axis=1) for s in images], axis=0)

    def off_constraints(v, lift):
        marks = np.zeros(len(v), bool)
        for k in case.rng.permutation(len(v))[:2]:
            if np.isfinite(y := v[k, slots].astype(float)).all():
                around = np.nextafter(y, -np.inf), np.nextafter(y, np.inf)
                marks[k] = all(joint.within(*around).is_empty() for joint in joints)
        return marks

    case.oracle.refute(f"{method}: the set's generators", off_forms)
    if any(len(joint.parts.predicate) for joint in joints):
        case.oracle.refute(f"{method}: the set's constraints", off_constraints)
    return True


#: Each check, and the share of cases that get it in a campaign: the slow ones get fewer.
BOX_CHECKS = {
    "interval pass": (interval_pass, 1.0),
    "star pass": (star_pass, 0.6),
    "deeppoly pass": (deeppoly_pass, 0.2),
    "cut pass": (cut_pass, 0.2),
    "relu search": (relu_search, 0.5),
    "decide interval": (partial(decided, "interval"), 0.3),
    "decide star": (partial(decided, "star"), 1.0),
    "decide deeppoly": (partial(decided, "deeppoly"), 0.2),
    "decide star-lp": (partial(decided, "star-lp"), 0.015),
    "decide exact-star": (partial(decided, "exact-star"), 0.015),
    "decide auto": (partial(decided, "auto"), 0.025),
    "optimised slopes": (optimised_slopes, 0.1),
    "decide deep": (partial(as_if_deep, partial(decided, "star")), 0.1),
    "ellipsoidal pass": (ellipsoidal_pass, 0.2),
    "mesh pass": (partial(mesh_pass, _margins), 0.4),
}
STAR_CHECKS = {
    "reach interval": (partial(reached, "interval"), 0.02),
    "reach star": (partial(reached, "star"), 0.08),
    "reach deeppoly": (partial(reached, "deeppoly"), 0.04),
    "reach deep": (partial(as_if_deep, partial(reached, "star")), 0.01),
    "reach star-lp": (partial(reached, "star-lp"), 0.006),
    "reach exact-star": (partial(reached, "exact-star"), 0.004),
}
SET_CHECKS = {
    f"disturbed, {method}": (partial(decided, method), share)
    for method, share in {
        **{"interval": 0.2, "star": 1.0, "deeppoly": 0.2},
        **{"star-lp": 0.03, "exact-star": 0.03, "auto": 0.1},
    }.items()
} | {"disturbed, mesh": (partial(mesh_search, clauses_hold), 0.5)}
