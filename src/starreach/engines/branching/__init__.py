"""Branch and bound: splitting a set until an abstract domain proves each part.

`driver` runs any `strategy.BranchingStrategy`, and `selection` says which ones a problem gets.

| Strategy | Splits | Bounds each branch by |
|---|---|---|
| `input_splitting` | A parameter's range | The zonotope |
| `hyperplanes` | A recurrent state, or a band of a front end | The zonotope under constraints |
| `relu_splitting` | A ReLU or an input of a small network | Back-substitution with α and β |
| `relu_splitting_deeppoly` | A ReLU of a large network | DeepPoly with optimised slopes |
| `relu_splitting_lp` | Any piecewise-linear unit, or a gate | A star with constraints |

The scheme is that of Bunel, Turkaslan, Torr, Kohli and Kumar, "A Unified View of Piecewise Linear
Neural Network Verification", NeurIPS 2018.
"""
