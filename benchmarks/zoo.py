"""How tight the bounds are on every model of the zoo, and on one cell spelled three ways.

At radius 1e-3, the widest output range is set against the widest spread that a gradient attack
reaches, and against that of 100 random corners. 1.00 over the attack means exact.
"""

import csv
import sys
from pathlib import Path

import common
import numpy as np

import starreach as sr

sys.path.append(str(Path(__file__).parents[1]))
from tests.importers.oracles import attacked_outputs, corner_outputs, spellings

RADIUS = 1e-3
METHODS = ("star", "deeppoly")


def widest(model, x, radius, method):
    low, high = model.reach(sr.Star.from_bounds(x - radius, x + radius), method).bounds()
    return float((high - low).max())


def zoo():
    folder = common.EVIDENCE / "zoo"
    columns = [f"{method} / {other}" for other in ("attack", "corners") for method in METHODS]
    common.print_header("Model", "Error", *columns)
    worst = np.zeros(5)
    for row in csv.DictReader((folder / "index.csv").read_text().splitlines()):
        model, data = (
            sr.load_model(folder / f"{row['name']}.onnx"),
            np.load(folder / f"{row['name']}.npz"),
        )
        pairs = [
            p
            for k in ("", "_long")
            if f"x{k}" in data
            for p in zip(data[f"x{k}"], data[f"y{k}"], strict=True)
        ]
        error = max(np.abs(model.evaluate(x) - y).max() for x, y in pairs)
        x = data["x"][0].astype(float)
        spreads = [
            np.ptp(f(model, x, RADIUS), axis=0).max() for f in (attacked_outputs, corner_outputs)
        ]
        widths = [widest(model, x, RADIUS, method) for method in METHODS]
        ratios = [width / spread for spread in spreads for width in widths]
        worst = np.maximum(worst, [error, *ratios])
        common.print_row(row["name"], f"{error:.0e}", *(f"{ratio:.2f}" for ratio in ratios))
    common.print_row("worst", f"{worst[0]:.0e}", *(f"{ratio:.2f}" for ratio in worst[1:]))


def cells():
    common.print_header(
        "Cell", "Radius", "Method", "Native width", "Unrolled / native", "Loop / native"
    )
    x = np.random.default_rng(0).normal(size=(8, 1, 3))
    for cell in ("LSTM", "GRU", "RNN"):
        models = [sr.load_model(proto) for proto in spellings(cell, steps=8, features=3, units=8)]
        for radius in (RADIUS, 0.1):
            for method in METHODS:
                native, *others = (widest(model, x, radius, method) for model in models)
                ratios = (f"{width / native:.4f}" for width in others)
                common.print_row(cell, radius, method, f"{native:.3g}", *ratios)


if __name__ == "__main__":
    zoo()
    cells()
