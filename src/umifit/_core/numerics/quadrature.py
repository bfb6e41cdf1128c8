"""A quadrature rule for sums over the non-negative integers."""

from functools import lru_cache

import numpy as np

from umifit._core.utils.arrays import Floats


@lru_cache(maxsize=64)
def build_count_quadrature(nodes_per_octave: int, n_octaves: int) -> tuple[Floats, Floats]:
    """Return integer nodes and their weights, such that Σ weight · f(node) ≈ Σ_{y ≥ 0} f(y).

    f must be smooth on the scale y / `nodes_per_octave`. Every integer up to 2 · `nodes_per_octave` is a node. Then the
    spacing doubles in each of `n_octaves` octaves. The weights are the trapezoid rule's, with the Euler-Maclaurin
    correction where the spacing changes. The arrays are cached, and must not be modified.
    """
    spacings = np.r_[np.ones(2 * nodes_per_octave), np.repeat(2.0 ** np.arange(1, n_octaves + 1), nodes_per_octave)]
    nodes = np.r_[0, np.cumsum(spacings)]
    weights = (np.r_[1, spacings] + np.r_[spacings, spacings[-1]]) / 2
    octave_starts = nodes_per_octave * np.arange(2, n_octaves + 2)
    correction = spacings[octave_starts - 1] / 16
    weights[octave_starts + 1] += correction
    weights[octave_starts - 2] -= correction
    return nodes, weights
