"""Back-substitution through plain ReLU neurons, with optimised slopes and cut neurons."""
