"""Planes and error bounds for each non-linear function: maths only, no sets, no graphs."""
