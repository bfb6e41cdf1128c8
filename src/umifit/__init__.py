"""Exact, fast count likelihoods for AnnData."""

from importlib.metadata import version

from . import datasets, distributions, get, pl, pp, tl

__version__ = version("umifit")
__all__ = ["__version__", "datasets", "distributions", "get", "pl", "pp", "tl"]
