"""The `Model` base class, its tracing into a graph, its input layouts, and its wrappers."""
