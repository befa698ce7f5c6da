"""General helpers that do not depend on the training loop."""
