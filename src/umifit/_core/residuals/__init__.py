"""Residuals, the selection of highly variable genes, and PCA."""
