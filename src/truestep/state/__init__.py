"""What a run remembers: its checkpointed state, and how changes to that state are undone."""
