"""Additive sufficient statistics, each from one pass over the counts."""
