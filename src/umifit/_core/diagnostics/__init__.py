"""Goodness-of-fit tests, residual variances and residual correlations of a per-gene model."""
