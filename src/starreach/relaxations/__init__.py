"""Linear relaxations of the non-linear functions. This package knows nothing of sets or graphs.

A linear relaxation of f is a pair of planes with low ≤ f(x, y) − a·x − b·y ≤ high on given
pre-activation bounds. The slopes a and b are always a guess. Soundness rests on the bounds on the
*residual* f − a·x − b·y, which hold for any slopes and include their own rounding.

- `functions` is the table of elementwise functions, and `lookup` compiles it for kernels.
- `unary`, `binary` and `narrow_gates` bound the residual of each family of functions.
- `elementwise` chooses the slopes for one element, and `planes` does so for arrays.
- `vectors` relaxes functions of whole vectors, such as softmax.
- `norms` and `balls` give the support functions of norm balls.

docs/relaxations.md has the derivations, and docs/rounding.md counts the rounding errors.
"""
