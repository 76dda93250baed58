"""The engines answer one query: does a property hold for every input of a set?

Start at `decide`. It lowers the query to a `problem`, and runs the stages of one of the `methods`.
A stage bounds the problem with one of the abstract `domains`, runs the `attack`, or splits the set
by `branching`. The stages share their results in `findings`. `reach` gives a reachable set in place
of a verdict. The engines know only a program's operations, never a model's layers.
"""
