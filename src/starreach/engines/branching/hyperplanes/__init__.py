"""Cuts of the state along its main direction, for sets with too many inputs to halve."""
