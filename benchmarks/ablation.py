"""What each heuristic of `auto` buys: it is turned off in turn, on queries that need a search.

python benchmarks/ablation.py [--groups LETTERS] [--only NAME...] [--set FIELD=VALUE...]

Each source gives its first few queries that the zonotope and the first attack leave open, and that
`auto` decides within the time-out. The engines' clock is replaced by CPU time, so other load on
the machine changes little.
"""

import argparse
import ast
import time
import warnings
from itertools import islice
from math import inf
from statistics import geometric_mean
from types import SimpleNamespace
from unittest.mock import patch

import common
import numpy as np
import vnncomp
from disturbances import background
from search import near_the_least, random_network, random_relu_network

import starreach as sr
from starreach.base import clock
from starreach.engines import decide as engine
from starreach.engines.branching import selection
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.methods import METHODS
from starreach.engines.settings import Settings

TIMEOUT = 1.5
#: Each source gives at most this many queries, out of at most this many open ones.
TAKEN, TRIED = 3, 6
MANY_BRANCHES = 60
#: These slices of ACAS Xu are of its properties 1, 2, 3 and 4, 5 to 7, and 8 to 10.
ACAS_PARTS = (0, 45, 7), (45, 90, 4), (90, 180, 7), (180, 183), (183, 186)


def _asked(function, *arguments, **options):
    """The queries that a call hands to the engines."""
    with patch.object(engine, "Findings", wraps=engine.Findings) as findings:
        function(*arguments, method="star", jobs=1, **options)
    return list({id(call.args[0]): call.args[0] for call in findings.call_args_list}.values())


def samples(network, perturbation):
    path, data = common.Task(network, "", 0).load()
    model = sr.load_model(path)
    for k in range(len(data)):
        yield from _asked(sr.verify, model, data, perturbation, samples=[k])


def instances(suite, *chosen):
    for row in vnncomp.instances(suite)[slice(*chosen or [None])]:
        yield from _asked(sr.verify_vnnlib, *row["files"])[:1]


def small_recurrent(*seeds):
    for seed in seeds:
        model, x = random_network(seed)
        yield near_the_least(model, x[None] - 1, x[None] + 1, 0.02)


def _classifier(rng, seed, steps=12, units=12):
    kind, gates = (sr.GRU, 3) if seed % 3 == 2 else (sr.LSTM, 4)
    shapes = (gates * units, 3), (gates * units, units), (3, units)
    *cell, last = (2.5 * rng.normal(size=shape) / shape[1] ** 0.5 for shape in shapes)
    return sr.Sequential(kind(*cell), sr.Dense(last)), rng.normal(size=(steps, 3))


def recurrent(parameters, first_seed=0):
    """Random LSTMs and GRUs, on a set that is grown until its proof takes many branches.

    The set spans this many random directions or, with 0, is a box around every input.
    """
    for seed in range(first_seed, first_seed + TRIED):
        model, x = _classifier(rng := np.random.default_rng([seed, parameters]), seed)
        basis, data = rng.normal(size=(parameters, *x.shape)), sr.Dataset([x])
        for eps in np.geomspace(1e-3, 1, 80):
            moved = sr.Directions(eps, basis) if parameters else sr.Linf(eps)
            (query,) = _asked(sr.verify, model, data, moved)
            outcome = engine.decide(query, Settings(timeout=TIMEOUT))
            if outcome.verdict != "verified":
                break
            if outcome.branches > MANY_BRANCHES:
                yield query
                break


def barely_false(radius):
    """The same networks, with a claim that is 1% beyond the least that a long attack finds."""
    for seed in range(2 * TRIED):
        model, x = _classifier(np.random.default_rng(seed), seed)
        yield near_the_least(model, x[None] - radius, x[None] + radius, -0.01)


def relu(inputs, radius):
    for seed in range(TRIED):
        x = np.random.default_rng(seed).normal(size=(1, inputs))
        model = random_relu_network(seed, inputs, 40, 40)
        yield near_the_least(model, x - radius, x + radius, 0.02)


def groups():
    """The sources of each group. docs/benchmarks.md describes them."""
    fsdd, vowels = "fsdd_waveform", "vowels_lstm"
    chain = sr.Gain(3).then(sr.Mix(-30, background(), offsets=[0])).then(sr.Hum(-30))
    return {
        "A": [
            samples(fsdd, sr.Gain(6)),
            samples(fsdd, sr.Equaliser(2, [500, 1500])),
            samples(fsdd, chain),
            small_recurrent(1, 2, 3, 9, 10, 11),
        ],
        "B": [recurrent(2), recurrent(3), recurrent(4)],
        "C": [recurrent(6), recurrent(10), recurrent(16)],
        "D": [recurrent(0), recurrent(0, TRIED)],
        "E": [
            samples(vowels, sr.SFAI(0.3)),
            samples(vowels, sr.MFAI(0.07)),
            samples("noise_lstm", sr.SFAI(0.5)),
            samples(fsdd, sr.SNR(-60)),
            instances("eran_sigmoid"),
        ],
        "F": [barely_false(0.1), barely_false(0.3)],
        "G": [
            *(instances("acasxu", *part) for part in ACAS_PARTS),
            instances("safenlp"),
            relu(9, 0.5),
            relu(16, 0.3),
            relu(56, 0.1),
        ],
    }


def tuned(**values):
    return patch.dict(vars(HEURISTICS), values)


def without(name, share):
    """Leave out the stage of `auto` that has this name and this share of the time."""
    auto = METHODS["auto"]
    stages = tuple(stage for stage in auto.stages if (stage.name, stage.share) != (name, share))
    assert len(stages) == len(auto.stages) - 1
    return patch.dict(METHODS, auto=auto._replace(stages=stages))


#: For each ablation: the groups that it can affect, and how to make it.
ABLATIONS = {
    "Nothing (noise)": ("ABCDEFG", tuned()),
    "Branching before DeepPoly": ("ABC", without("branch-and-bound", 0.1)),
    "DeepPoly": ("CDE", without("deeppoly", 0.25)),
    "Optimised slopes": ("CDE", without("slopes", 0.25)),
    "The long attack": ("CDEF", without("attack", 0.1)),
    "Attacks inside branches": ("ABCDEF", tuned(branch_attack_share=0)),
    "Forecasts": ("CDEG", tuned(forecast_power=0)),
    "Domain contraction": ("ABCG", tuned(contraction_floor=inf)),
    "The generator's part of the score": ("ABC", tuned(generator_weight=0)),
    "Skipping blown-up passes": ("ABCDE", tuned(blow_up_share=inf)),
    "Finishing some blown-up passes": ("ABC", tuned(blow_up_probes=inf)),
    "The rank of skipped passes": ("ABCDE", tuned(skipped_deficit=0)),
    "Hyperplane splitting": ("CDE", patch.object(selection, "_hyperplane_splitting", lambda _: [])),
    "Splitting later than the last cut": ("CDE", tuned(earlier_split_worth=(1, 1))),
    "Equal weight for each step's error": ("CDE", tuned(step_error_power=1)),
    "Earlier cuts behind a front end": ("E", tuned(front_end_error_share=0.2)),
    "Splitting a band": ("E", tuned(dominant_band_share=inf)),
    "Optimising α and β": ("G", tuned(ascent_steps=(1, 1))),
    "Random points in ReLU branches": ("G", tuned(random_points=0)),
}


def timed(query, stages=()):
    """Whether `auto` decides the query, its CPU seconds and its branches."""
    began = clock.now()
    outcome = engine.decide(query, Settings(timeout=TIMEOUT), stages)
    return outcome.verdict != "unknown", clock.now() - began, outcome.branches


def chosen(source):
    hard = (query for query in source if not timed(query, METHODS["auto"].stages[:2])[0])
    return list(islice((query for query in islice(hard, TRIED) if timed(query)[0]), TAKEN))


def compared(queries, baseline):
    """The geometric means of the ratios of time and of branches, and the queries that are lost."""
    runs = list(zip(map(timed, queries), baseline, strict=True))
    seconds = geometric_mean(new[1] / old[1] for new, old in runs)
    branches = geometric_mean((new[2] + 1) / (old[2] + 1) for new, old in runs)
    lost = sum(old[0] - new[0] for new, old in runs)
    return f"{seconds:.2f}, {branches:.2f}" + (f", {lost} lost" if lost else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--groups", default="ABCDEFG", help="their letters")
    parser.add_argument("--only", nargs="*", default=[""], help="ablations that start like these")
    parser.add_argument("--set", nargs="+", default=[], help="also try each FIELD=VALUE")
    arguments = parser.parse_args()
    ablations = {k: v for k, v in ABLATIONS.items() if k.startswith(tuple(arguments.only))}
    for setting in arguments.set:
        field, value = setting.split("=")
        getattr(HEURISTICS, field)
        ablations[setting] = (
            arguments.groups.replace("F", ""),
            tuned(**{field: ast.literal_eval(value)}),
        )

    queries = {
        name: [query for source in sources for query in chosen(source)]
        for name, sources in groups().items()
        if name in arguments.groups
    }
    baselines = {group: list(map(timed, queries[group])) for group in queries}
    common.print_header("Turned off", *queries)
    totals = (np.sum(runs, axis=0) for runs in baselines.values())
    common.print_row(
        "Queries, CPU s, branches", *(f"{n:.0f}, {s:.1f}, {b:.0f}" for n, s, b in totals)
    )
    for name, (places, change) in ablations.items():
        if set(places) & set(arguments.groups):
            with change:
                cells = [compared(queries[g], baselines[g]) if g in places else "" for g in queries]
            common.print_row(name, *cells)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "the clean accuracy|the data has no labels")
    with patch.object(clock, "time", SimpleNamespace(perf_counter=time.process_time)):
        main()
