"""Distributions of counts, as frozen :mod:`scipy.stats` distributions."""

from ._frozen import luria_delbruck, nb, telegraph

__all__ = ["luria_delbruck", "nb", "telegraph"]
