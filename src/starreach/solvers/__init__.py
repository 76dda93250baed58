"""Bounds on linear programs. A solver only suggests multipliers; the proof is rebuilt from them."""
