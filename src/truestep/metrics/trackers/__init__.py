"""Experiment trackers, fed from `metrics.jsonl` off the training thread."""
