"""Saves and restores a run's state, and undoes unwanted changes to it."""
