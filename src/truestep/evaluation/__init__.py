"""Validation, testing and prediction."""
