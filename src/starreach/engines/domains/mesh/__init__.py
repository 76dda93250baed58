"""The mesh domain, for sets with one to a few parameters.

The program is evaluated at the nodes of a mesh over the parameters, and each value is held as the
multilinear interpolant of its results there, plus a deviation. Only what lies between the nodes
becomes an error, so a kink or a bend that many values share costs far less than in a zonotope.
docs/mesh.md has the derivations.

Read `state` first, for the invariant. `passes` is the Python interface, and `driver` the compiled
loop, which calls `transformers` for the nodes and the zonotope domain for the deviations.
`branching.mesh_splitting` chooses the meshes.
"""
