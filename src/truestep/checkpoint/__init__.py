"""A run's folder and its checkpoints. `docs/checkpoints.md` describes the format.

Saving starts in `manager.py`, and loading in `load.py`.
"""
