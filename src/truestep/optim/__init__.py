"""Optimizers and learning-rate schedulers: building, stepping, saving and loading them."""
