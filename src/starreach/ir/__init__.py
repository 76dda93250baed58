"""The intermediate representation: what a model becomes on its way to the abstract domains.

- `tensor` records a model's arithmetic as a `nodes.Graph`, and `repeats` unrolls recurrences.
- `lowering` turns a graph into an `ops.Program`. It fuses nodes (`gates`, `vectors`, `bands`) in a
  `draft`, cuts them into `pieces`, and orders those in time. `levels` is one more, optional, pass.
- `packing` lays a program out as the flat tables of `packed`, which compiled kernels read.
- `concrete` evaluates a program and its gradient, and `signs` is an analysis of graphs.

docs/lowering.md describes the stages.
"""
