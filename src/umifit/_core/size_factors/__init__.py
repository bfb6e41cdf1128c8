"""Size factor estimators, and the provenance of stored size factors."""
