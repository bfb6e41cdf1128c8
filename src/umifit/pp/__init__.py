"""Preprocessing: size factors, residuals, gene selection, PCA and pseudobulk."""

from ._highly_variable_genes import highly_variable_genes
from ._pca import pca
from ._pseudobulk import pseudobulk
from ._residuals import residuals
from ._size_factors import size_factors

__all__ = ["highly_variable_genes", "pca", "pseudobulk", "residuals", "size_factors"]
