"""The blocks and references of a mixture in an AnnData or a MuData, and the storage of its results."""
