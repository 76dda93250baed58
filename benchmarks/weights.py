"""The proved and refuted radii of vowels_lstm under noise on its weights.

The samples are spread evenly over the test set. ε is a share of each tensor's largest magnitude, so
rounding to int8 is 1/254, or 0.0039.

    python benchmarks/weights.py [--samples N] [--timeout SECONDS]
"""

import argparse
import time

import numpy as np

import starreach as sr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=10)
    given = parser.parse_args()
    model = sr.load_model(sr.case_studies.model_path("vowels_lstm"))
    data, start = sr.case_studies.vowels("test"), time.process_time()
    samples = np.linspace(0, len(data) - 1, given.samples).astype(int).tolist()
    noise = sr.WeightNoise(0.002)
    report = sr.radius(model, data, noise, samples=samples, timeout=given.timeout, precision=0.1)
    print("| Sample | Steps | Proved | Refuted |\n|--:|--:|--:|--:|")
    for row in report.rows:
        radii = " | ".join(report.names.radii("weights", row.proved, row.refuted))
        print(f"| {row.sample} | {len(data.sequences[row.sample])} | {radii} |", row.note)
    print(f"{time.process_time() - start:.0f} CPU seconds")


if __name__ == "__main__":
    main()
