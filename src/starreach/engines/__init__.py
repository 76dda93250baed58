"""The methods that bound, attack and decide. They know primitives, never layers."""
