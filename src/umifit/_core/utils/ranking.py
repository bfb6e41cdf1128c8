"""Sort keys that depend neither on the order of the input nor on rounding error."""

import numpy as np
import pandas as pd

from .arrays import Floats, Ints

_ROUNDING_DECIMALS = 11  # sums taken in another order agree to more significant digits than this


def rank_names(names: pd.Index) -> Ints:
    """Return each name's dense rank from 0, by length and then alphabetically, so that "9" precedes "10"."""
    codes, unique_names = pd.factorize(np.asarray(names, dtype=object), sort=True)
    lengths = np.fromiter(map(len, map(str, unique_names)), dtype=np.int64, count=len(unique_names))
    return np.argsort(np.argsort(lengths, kind="stable"))[codes]


def make_descending_sort_key(scores: Floats) -> Floats:
    """Return keys that sort non-negative `scores` from high to low, and tie scores that differ only by rounding."""
    return -np.round(np.log(np.maximum(scores, np.finfo(np.float64).tiny)), _ROUNDING_DECIMALS)
