"""Layers that are built from numpy arrays, with the mathematics that the importers share."""
