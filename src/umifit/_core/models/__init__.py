"""Count distributions, the `Model` classes, and their fits to sufficient statistics."""
