"""Engines lay a model out over ranks. The loop never asks which one it has."""
