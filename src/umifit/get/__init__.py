"""Stored results as tidy tables."""

from ._params import params
from ._results import results

__all__ = ["params", "results"]
