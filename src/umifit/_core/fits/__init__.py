"""Per-gene fits, from counts to a model."""
