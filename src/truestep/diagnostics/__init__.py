"""Checks and summaries of a run. None of them changes its result."""
