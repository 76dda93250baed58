"""Hardening any model, and the recipes of the bundled ones. Only this folder needs PyTorch.

`harden` checks its arguments and starts a `fine_tuning` run on a `training_set`, and `train`
follows one of the `recipes`. Both use the `trainer`, which runs the model's graph as a PyTorch
`network` whose coefficients follow the file's `weights` through a `weight_map`.
"""
