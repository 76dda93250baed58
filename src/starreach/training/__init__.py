"""Hardening any model, and the recipes of the bundled ones. Only this folder needs PyTorch."""
