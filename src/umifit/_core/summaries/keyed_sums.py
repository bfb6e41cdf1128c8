"""Sums by integer key, in memory proportional to the number of distinct keys."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from umifit._core.counts.tile import Tile
from umifit._core.numerics.interpolation import InterpolationGrid, scatter_add_rows
from umifit._core.numerics.jit import kernel
from umifit._core.numerics.simd import allocate_zero_rows, load_row, store_row
from umifit._core.utils.arrays import Floats, Ints

_MIN_ROWS_TO_MERGE = 2**18  # fewer rows of partial sums are not worth merging before the end


@dataclass
class KeyedAccumulator:
    """Sums by integer key, either all scalars or all rows of `SIMD_WIDTH` weights. It is false while empty."""

    # Parallel lists of partial sums. The first element is the result of the last merge.
    _keys: list[Ints] = field(default_factory=list)
    _values: list[Floats] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self._keys)

    def count_keys(self, keys: Ints) -> None:
        """Add 1 to a key's scalar sum for each of its occurrences in `keys`."""
        if len(keys):
            unique_keys, frequencies = np.unique(keys, return_counts=True)
            self._append_partial_sums([unique_keys], [frequencies.astype(np.float64)])

    def add_basis_rows(self, keys: Ints, cells: Ints, basis: Floats) -> None:
        """Add `basis[cells[i]]` to the sum of `keys[i]` for every i. `basis` has the shape (cells, SIMD_WIDTH)."""
        key_indices, unique_keys = pd.factorize(keys)
        weights = allocate_zero_rows(len(unique_keys))
        _accumulate_basis_rows(key_indices, cells, basis, weights)
        self.add_weights(unique_keys, weights)

    def add_weights(self, keys: Ints, weights: Floats) -> None:
        """Add each row of `weights` (keys, SIMD_WIDTH) to the sum of its element of `keys`."""
        if len(keys):
            self._append_partial_sums([keys], [weights])

    def __iadd__(self, other: KeyedAccumulator) -> KeyedAccumulator:
        self._append_partial_sums(other._keys, other._values)
        return self

    def to_sorted_arrays(self) -> tuple[Ints, Floats]:
        """Return the distinct keys in ascending order, and their sums. If there are none, both have the shape (0,)."""
        if not self:
            return np.empty(0, dtype=np.int64), np.empty(0)
        self._merge_partial_sums(sort=True)
        return self._keys[0], self._values[0]

    def _append_partial_sums(self, keys: list[Ints], values: list[Floats]) -> None:
        """Append arrays of `keys` and their `values`, and merge once the unmerged rows outnumber the merged ones."""
        self._keys += keys
        self._values += values
        n_unmerged = sum(map(len, self._keys[1:]))
        if self and n_unmerged > max(len(self._keys[0]), _MIN_ROWS_TO_MERGE):
            self._merge_partial_sums(sort=False)

    def _merge_partial_sums(self, *, sort: bool) -> None:
        """Replace all partial sums with one sum for each distinct key, in ascending order of key if `sort`."""
        key_indices, unique_keys = pd.factorize(np.concatenate(self._keys), sort=sort)
        sums: Floats
        if self._values[0].ndim == 1:
            sums = np.bincount(key_indices, np.concatenate(self._values)).astype(np.float64, copy=False)
        else:
            sums = allocate_zero_rows(len(unique_keys))
            start = 0
            for values in self._values:
                scatter_add_rows(key_indices[start : start + len(values)], values, sums)
                start += len(values)
        self._keys = [unique_keys]
        self._values = [sums]


class BasisCache:
    """The Lagrange basis of the last tile's cells on `grid`, cached because all CSC tiles span the same cells."""

    def __init__(self, grid: InterpolationGrid) -> None:
        self._grid = grid
        self._cells = slice(0, 0)
        self._basis = allocate_zero_rows(0)

    def __call__(self, tile: Tile) -> Floats:
        """Return the Lagrange basis of the cells of `tile`, of shape (cells, SIMD_WIDTH)."""
        if tile.cells != self._cells:
            self._basis = self._grid.compute_basis(tile.cells)
            self._cells = tile.cells
        return self._basis


@kernel
def _accumulate_basis_rows(rows: Ints, cells: Ints, basis: Floats, weights: Floats) -> None:
    """Add `basis[cells[i]]` to `weights[rows[i]]` for every i. Both tables have `SIMD_WIDTH` columns."""
    for i in range(len(rows)):
        store_row(weights, rows[i], load_row(weights, rows[i]) + load_row(basis, cells[i]))
