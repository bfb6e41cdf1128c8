"""Tools: count models for each gene, tests of fit and of differences, clusters, and mutation rates."""

from ._bursting import differential_bursting, fit_telegraph
from ._classify import classify
from ._compare import compare_models
from ._diagnose import diagnose
from ._differential_expression import differential_expression
from ._fits import fit_binomial, fit_nb, fit_poisson, fit_zinb
from ._fluctuation import differential_mutation, fit_fluctuation
from ._mixture import mixture

__all__ = [
    "classify",
    "compare_models",
    "diagnose",
    "differential_bursting",
    "differential_expression",
    "differential_mutation",
    "fit_binomial",
    "fit_fluctuation",
    "fit_nb",
    "fit_poisson",
    "fit_telegraph",
    "fit_zinb",
    "mixture",
]
