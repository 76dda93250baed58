"""Sound robustness proofs for sequence and audio classifiers."""
