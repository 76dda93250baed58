"""Short names for the draws that both campaigns make."""

import numpy as np


class Dice:
    def __init__(self, rng):
        self.rng = rng

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def count(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def pick(self, options):
        return list(options)[self.rng.integers(len(options))]

    def weighted(self, shares):
        odds = np.array(list(shares.values()), float)
        return list(shares)[self.rng.choice(len(odds), p=odds / odds.sum())]

    def between(self, low, high):
        return float(np.float32(self.rng.uniform(low, high)))

    def normal(self, *shape):
        return self.rng.normal(size=shape)

    def some(self, **options):
        """Each option, or half of the time its default."""
        return {name: value for name, value in options.items() if self.chance(0.5)}
