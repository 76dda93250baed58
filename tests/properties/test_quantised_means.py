"""Means of quantised scores, against the sums of their codes."""

import numpy as np

from starreach.properties.decisions import TopK


def test_means_tie_exactly_where_the_sums_of_the_codes_do():
    goal, label = TopK(scores=2, logits=False, head=None, average=3, ties_fail=True), np.array([0])
    random = np.random.default_rng(0)
    for lead in np.tile([-1, 0, 1], 100):
        codes = random.integers(-128, 128, (3, 2))
        codes[0, 0] += lead + codes[:, 1].sum() - codes[:, 0].sum()
        y = (np.float32(codes) * np.float32(0.1472)).astype(float)
        assert goal.wrong(label, goal.decided_scores(label, y))[0] == (lead <= 0)
