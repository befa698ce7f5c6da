"""Turns a data set into each step's micro-batches: ordering, splitting, reading, transfer."""
