"""A run's folder and its checkpoints. `docs/checkpoints.md` states the format."""
