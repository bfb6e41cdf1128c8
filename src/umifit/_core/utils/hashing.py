"""Pseudorandom numbers derived from names, so that reordering cells or genes changes no result."""

import numpy as np
import pandas as pd

from .arrays import Floats, Ints, Seed, create_rng

_MANTISSA_BITS = 52  # of a float64


def hash_array(values: np.ndarray) -> Ints:
    """Return a well-mixed uint64 hash of each number or string in `values`, in the same shape."""
    return pd.util.hash_array(values.ravel(), categorize=False).reshape(values.shape)


def hash_names(names: pd.Index, rng: Seed) -> Ints:
    """Return a uint64 hash of each name, seeded by `rng`. Each occurrence of a repeated name gets its own hash."""
    hashes = hash_array(np.asarray(names, dtype=object))
    if not names.is_unique:
        occurrence = pd.Series(hashes).groupby(hashes).cumcount().to_numpy(np.uint64)
        hashes = hashes + occurrence
    salt = create_rng(rng).integers(2**64, dtype=np.uint64)
    return hash_array(hashes ^ salt)


def hash_to_uniform(gene_keys: Ints, cell_keys: Ints) -> Floats:
    """Return a genes × cells array of uniform numbers in (0, 1), determined by keys from :func:`hash_names`."""
    # A cell and a gene may share a name, and so a key. Hashing the gene's key again makes the combination asymmetric.
    hashes = hash_array(hash_array(gene_keys)[:, None] + cell_keys)
    return ((hashes >> np.uint64(64 - _MANTISSA_BITS)) + 0.5) / 2.0**_MANTISSA_BITS


def find_smallest_indices(keys: Ints, n_smallest: int) -> Ints:
    """Return the indices of the `n_smallest` smallest `keys` (or of all, if fewer), in ascending order of key.

    For hashed keys, this is a random sample without replacement, in random order.
    """
    indices = np.argpartition(keys, n_smallest)[:n_smallest] if n_smallest < len(keys) else np.arange(len(keys))
    return indices[np.argsort(keys[indices])]
