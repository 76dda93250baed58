"""Layers and models: each writes its maths as primitives, and can be called or given a star."""
