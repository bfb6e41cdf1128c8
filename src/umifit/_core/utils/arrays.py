"""Aliases of the array types that pass between packages, and helpers for index arrays and seeds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]
type Index = Any  # a signed or unsigned integer in a kernel: the difference matters only to numba
type Seed = int | np.random.Generator | None


def create_rng(rng: Seed) -> np.random.Generator:
    """Return a NumPy generator for a user's `rng` argument. None means the seed 0, so that results are reproducible."""
    return np.random.default_rng(0 if rng is None else rng)


def make_index_mask(indices: Ints, length: int) -> Bools:
    """Return a boolean array of `length` elements that is True at `indices`."""
    return np.bincount(indices, minlength=length) > 0


def group_indices_by_label(labels: Ints) -> list[Ints]:
    """Return, for each label k from 0 to `labels.max()`, the ascending indices at which `labels == k`."""
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
