"""Clustering and classification with mixtures of count distributions over several modalities."""
