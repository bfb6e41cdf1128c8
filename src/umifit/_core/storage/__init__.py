"""AnnData columns, stored keys and atomic writes."""
