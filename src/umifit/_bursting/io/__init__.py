"""The arguments of burst analyses, resolved against an AnnData."""
