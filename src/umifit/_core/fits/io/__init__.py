"""The inputs of a per-gene fit, its storage in an AnnData, and its staleness."""
