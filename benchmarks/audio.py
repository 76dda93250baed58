"""Certify Prover's two speech models from the waveform, 100 clips each.

Usage: python benchmarks/audio.py [METHOD]. It exits with 1 if a bound is above a margin that an
attack reached, a query ends in an error, or a count is under its floor. Time and memory are only
printed. Peak memory is the whole process's so far, so run it twice: the first run compiles.
"""

import csv
import sys

from common import peak_megabytes, print_header, print_row, shared

import starreach as sr

#: For each model, the noise levels and the fewest clips that must be proved at each.
FLOORS = {"fsdd": {-90: 90, -80: 82, -70: 41}, "gsc": {-110: 0, -100: 0, -90: 0, -80: 0}}
#: The attacks' margins are rounded to nine decimals.
ROUNDING = 5e-10


def main(method="deeppoly"):
    folder = shared() / "public" / "prover"
    with (folder / "fsdd_100_attack.csv").open() as file:
        attacks = {
            (row["model"], int(row["eps"]), int(row["sample"])): float(row["attack_margin"])
            for row in csv.DictReader(file)
        }
    print_header(
        *("Model", "dB", "Correct", "Verified", "Floor", "Not refuted", "Bounds above an attack"),
        *("Errors", "Mean seconds", "Peak MB"),
    )
    failed = False
    for name, floors in FLOORS.items():
        stem = f"{name}_waveform"
        model = sr.load_model(folder / f"{stem}.onnx")
        data = sr.load_dataset(folder / f"{name}_100.csv")
        for db, floor in floors.items():
            # One level a call, since a sweep would reuse the proofs of louder levels.
            report = sr.verify(model, data, sr.Decibel(db), method=method)
            rows = [row for row in report.rows if row.verdict != "misclassified"]
            verified = sum(row.verdict == "verified" for row in rows)
            errors = sum(row.verdict == "error" for row in rows)
            attacked = [
                (row.margin_lower, attacks[key])
                for row in rows
                if (key := (stem, db, row.sample)) in attacks
            ]
            unsound = sum(bound > margin + ROUNDING for bound, margin in attacked)
            standing = sum(margin > 0 for _, margin in attacked)
            print_row(
                *(stem, db, len(rows), verified, floor or "-"),
                *((standing, unsound) if attacked else ("-", "-")),
                errors,
                f"{sum(row.seconds for row in rows) / len(rows):.3f}",
                f"{peak_megabytes():.0f}",
            )
            failed |= bool(unsound or errors or verified < floor)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
