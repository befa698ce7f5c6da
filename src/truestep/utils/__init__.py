"""Helpers that know nothing about training."""
