"""How many branches input splitting needs with its branching score, and by the widest range.

The models are those of the zoo. Each query asks that the outputs
stay within a little more than the largest change that 300 points of its set show, so that it is
true or nearly so, and needs a search.
"""

import csv
from dataclasses import replace
from statistics import geometric_mean
from unittest.mock import patch

import common
import numpy as np

import starreach as sr
from starreach.base.clock import Deadline
from starreach.claims.options import split_options
from starreach.engines.branching.driver import BranchAndBound
from starreach.engines.branching.input_splitting import InputSplitting
from starreach.engines.findings import Findings
from starreach.engines.heuristics import HEURISTICS
from starreach.engines.settings import Settings
from starreach.studies.study import Study

#: A search that has not ended after this many branches counts as that many.
MOST_BRANCHES = 1000
ROOM = 1.15
RULES = {"score": {}, "widest": {"score_power": 0.0}}


def series_sets(x):
    rng = np.random.default_rng(0)
    uneven = rng.normal(size=(6, *x.shape)) * 0.5 ** np.arange(6).reshape(-1, *[1] * x.ndim)
    return {
        "bias": sr.Bias(0.6, features=[0, 1, 2]),
        "uneven directions": sr.Directions(0.5, uneven),
        "bias, then scale": sr.Bias(0.4, features=[0, 1]).then(sr.Scale(0.3, features=[0, 2])),
    }


def audio_sets(rate):
    return {
        "hum": sr.Hum(-15, hz=rate / 20),
        "gain, then hum": sr.Gain(3).then(sr.Hum(-25, hz=rate / 20)),
        "eq": sr.Equaliser(4, [rate / 16, rate / 5]),
    }


def zoo_queries(samples):
    folder = common.EVIDENCE / "zoo"
    for row in list(csv.DictReader((folder / "index.csv").read_text().splitlines()))[:samples]:
        if not row["time_axis"]:
            continue
        x, axes = (
            np.load(folder / f"{row['name']}.npz")["x"][0],
            "tf"[: 1 + bool(row["feature_axis"])],
        )
        places = [int(row[name]) for name in ("time_axis", "feature_axis")[: len(axes)]]
        layout = "".join(axes[places.index(k)] if k in places else "b" for k in range(x.ndim))
        x = np.moveaxis(x, places, range(len(places))).reshape([x.shape[k] for k in places])
        data, options = sr.Dataset([x]), {"layout": layout.replace("bb", "b1")}
        options |= {} if x.ndim > 1 else {"sample_rate": 8000}
        for name, kind in (series_sets(x) if x.ndim > 1 else audio_sets(8000)).items():
            yield name, row["name"], (folder / f"{row['name']}.onnx", data, kind), options


def close_query(model, data, kind, **options):
    """The query that the outputs stay within `ROOM` times their sampled change, and that margin."""
    study = Study(model, data, [kind], *split_options({"tolerance": 1.0} | options))
    (case,), rng = study.cases, np.random.default_rng(0)
    query = study.context.query(case, next(case.members(study.perturbations[0])))
    drawn = query.distribution
    pairs = [drawn.corner(rng, k) if k < 64 else drawn.draw(rng) for k in range(300)]
    ys = query.graph.evaluate(np.array([query.inputs.point(*pair, float) for pair in pairs]))
    atoms = ys.reshape(len(ys), -1) @ query.prop.weight.T
    margins = (ROOM - 1) * np.ptp(atoms, axis=0)
    return replace(query, prop=replace(query.prop, bias=margins - atoms.min(axis=0))), margins.min()


def branches(query, scale, rule, most):
    """The branches of a proof, or `most`."""
    with patch.dict(vars(HEURISTICS), rule):
        findings = Findings(query, Settings())
        strategy = InputSplitting(findings.problem, findings.problem.free, scale)
        search = BranchAndBound(findings, [strategy], None, scale)
        search.run(Deadline(), lambda: findings.branches >= most)
    return findings.branches if findings.settled else most


def zoo(samples):
    """The geometric mean of the branches, on the queries that either rule proves."""
    counts, most = {}, MOST_BRANCHES
    for name, model, asked, options in zoo_queries(samples):
        try:
            query, scale = close_query(*asked, **options)
        except (sr.InputError, sr.UnsupportedError) as error:
            print(f"  {model}, {name}: skipped ({error})")
            continue
        row = [min(branches(query, scale, rule, most), most) for rule in RULES.values()]
        if min(row) < most:
            counts.setdefault(name, {})[model] = row
    common.print_header("Set", "Queries", *RULES, "Worst ratio", "On")
    for name, rows in counts.items():
        means = (f"{geometric_mean(column):.0f}" for column in zip(*rows.values(), strict=True))
        ratio, model = max((row[0] / row[-1], model) for model, row in rows.items())
        common.print_row(name, len(rows), *means, f"{ratio:.2f}", model)


if __name__ == "__main__":
    common.run_sections(__doc__, zoo)
