"""α,β-CROWN for small piecewise-linear networks, compiled into the searches that use it.

`network` writes a program as one matrix over plain ReLU neurons, and `substitution` bounds it on
one branch.
"""
