"""Ask Prover's method `lp` about one FSDD clip. peers.py runs this with Prover on the path.

Prover's own script takes no choice of clips, and times by the wall clock.
"""

import json
import sys
import time

import gurobipy
import numpy as np
import torch
from models_speech import SpeechClassifierDP
from R2 import DeepPoly
from scipy.io import wavfile


def main(weights, clip, label, db):
    gurobipy.setParam("Threads", 1)
    np.random.seed(0)  # noqa: NPY002 (Prover fits its planes to points from the global generator)
    network = SpeechClassifierDP(batch_size=1)  # the default sizes are the FSDD network's
    network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    network.set_bound_method("lp")
    samples = torch.tensor(wavfile.read(clip)[1], dtype=torch.float32)
    if network(samples[None]).argmax() != int(label):
        sys.exit(f"it misclassifies {clip}")
    box, began = DeepPoly.deeppoly_from_dB_perturbation(samples, float(db)), time.process_time()
    answer = "verified" if network.certify(box, int(label)) else "unknown"
    print(json.dumps({"answer": answer, "seconds": time.process_time() - began}))


if __name__ == "__main__":
    main(*sys.argv[1:])
