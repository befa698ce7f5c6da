"""Runs a model on one rank or many. Start at `engine.py`, then `parallelize.py`."""
