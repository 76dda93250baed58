"""Hyperplane splitting: branching on a linear function of a recurrent network's state.

With many parameters, bisecting one of them gains little. But the state has only a few directions
that matter, so halving its range along one of those tightens every later step. `splitting` is the
strategy, and `choice` says where to split. `passes` runs the zonotope under a branch's constraints,
which `slabs` writes in noise symbols and `duals` turns into tighter bounds.
"""
