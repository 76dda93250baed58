"""Seeded recipes for the bundled models, and provable training. Only this folder needs PyTorch."""
