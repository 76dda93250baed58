"""ONNX import by partial evaluation: constants are computed, the rest becomes primitives."""
