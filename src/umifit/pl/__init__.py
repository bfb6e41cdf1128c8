"""Plots. Each takes `ax=` and returns the Axes, or returns a Figure if it has several subplots.

`model=` is the key of a stored fit: by default `"nb"`, or else the most general stored fit. `group=` selects one group
of a fit made with `groupby`. A mixture's key selects a negative binomial fitted within its clusters. Diagnostics
that :func:`umifit.tl.diagnose` has not stored are computed for the plot.
"""

from ._bursting import bursting, telegraph_profile
from ._diagnostics import diagnostics
from ._differential import ma, volcano
from ._fluctuation import fluctuation
from ._gene_fit import gene_fit
from ._genes import dispersion, mean_variance, zeros
from ._highly_variable_genes import highly_variable_genes
from ._mixture import mixture
from ._residuals import qq, residual_correlation, residuals
from ._size_factors import size_factors

__all__ = [
    "bursting",
    "diagnostics",
    "dispersion",
    "fluctuation",
    "gene_fit",
    "highly_variable_genes",
    "ma",
    "mean_variance",
    "mixture",
    "qq",
    "residual_correlation",
    "residuals",
    "size_factors",
    "telegraph_profile",
    "volcano",
    "zeros",
]
