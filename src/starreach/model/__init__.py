"""The `Model` base class, its tracing into a graph, and the layouts of its input."""
