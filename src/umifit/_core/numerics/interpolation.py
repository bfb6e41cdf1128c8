"""Piecewise polynomial interpolation in log exposure, which reduces a sum over cells to a sum over a few nodes.

For f smooth in t = log s, Σ_i f(t_i) = Σ_k f(t_k) Σ_i L_k(t_i), with L_k the Lagrange basis on the nodes t_k. Each
group's range of t is split into subintervals of `SIMD_WIDTH` Chebyshev nodes, so a cell updates one SIMD vector of
weights however wide the range. A subinterval with at most `SIMD_WIDTH` distinct exposures uses them as its nodes, and
is exact.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from umifit._core.utils.arrays import Bools, Floats, Ints

from .jit import kernel
from .simd import SIMD_WIDTH, allocate_zero_rows, fill_lanes, load_row, simd_sum, store_row

# log(1 + a e^t) is analytic within π of the real line, so 16 nodes on this width have an error of about 1e-14.
MAX_SUBINTERVAL_WIDTH = 2.0
_CELLS_PER_CHUNK = 2**16  # limits the basis to 8 MB at a time

_CHEBYSHEV_ANGLES = np.pi * np.arange(SIMD_WIDTH) / (SIMD_WIDTH - 1)
_CHEBYSHEV_NODES = (1 - np.cos(_CHEBYSHEV_ANGLES)) / 2  # on [0, 1]
_BARYCENTRIC_WEIGHTS = ((-1.0) ** np.arange(SIMD_WIDTH) * np.r_[0.5, np.ones(SIMD_WIDTH - 2), 0.5])[None]

# Row j: the Chebyshev polynomial T_j at the nodes.
CHEBYSHEV_POLYNOMIALS = np.cos(np.arange(SIMD_WIDTH)[:, None] * _CHEBYSHEV_ANGLES)
# Row j: the weights that map a function's values at the nodes to its coefficient of T_j.
CHEBYSHEV_TRANSFORM = np.ascontiguousarray(np.linalg.inv(CHEBYSHEV_POLYNOMIALS).T)


@dataclass(frozen=True)
class InterpolationGrid:
    """The subintervals of all groups of cells, ordered by group and then by exposure. `len` is their number."""

    log_exposure: Floats  # (cells,)
    cell_subinterval: Ints  # (cells,): the subinterval that contains each cell
    group: Ints  # (subintervals,): the group of each subinterval
    nodes: Floats  # (subintervals, SIMD_WIDTH): log exposures; lanes beyond `n_nodes` repeat the last, with weight 0
    n_nodes: Ints  # (subintervals,): the number of distinct nodes
    is_exact: Bools  # (subintervals,): whether the nodes are the cells' distinct log exposures

    @classmethod
    def from_exposures(
        cls, exposure: Floats, groups: Ints, max_width: float = MAX_SUBINTERVAL_WIDTH
    ) -> InterpolationGrid:
        """Build the grid for cells with positive `exposure` and the group indices `groups`.

        Subintervals are at most `max_width` wide in log exposure, unless a whole group fits in one exact subinterval.
        """
        # A point is a distinct pair of a group and a log exposure. Points are sorted by both.
        log_exposure = np.log(exposure)
        unique_values, cell_value = np.unique(log_exposure, return_inverse=True)
        point_keys, cell_point = np.unique(groups * len(unique_values) + cell_value, return_inverse=True)
        point_group, point_value = np.divmod(point_keys, len(unique_values))
        points = unique_values[point_value]

        first_points = _find_subinterval_starts(points, point_group, max_width)
        n_points = np.diff(first_points, append=len(points))
        is_exact = n_points <= SIMD_WIDTH
        lower = points[first_points, None]
        upper = points[first_points + n_points - 1, None]
        exact_nodes = points[first_points[:, None] + np.minimum(np.arange(SIMD_WIDTH), n_points[:, None] - 1)]
        return cls(
            log_exposure=log_exposure,
            cell_subinterval=np.repeat(np.arange(len(first_points)), n_points)[cell_point],
            group=point_group[first_points],
            nodes=np.where(is_exact[:, None], exact_nodes, lower + (upper - lower) * _CHEBYSHEV_NODES),
            n_nodes=np.minimum(n_points, SIMD_WIDTH),
            is_exact=is_exact,
        )

    def __len__(self) -> int:
        return len(self.group)

    def get_subinterval_slice(self, start_group: int, stop_group: int) -> slice:
        """Return the slice of the subintervals of the groups in `range(start_group, stop_group)`."""
        return slice(*np.searchsorted(self.group, [start_group, stop_group]).tolist())

    def select_groups(self, groups: slice, cell_mask: Bools) -> InterpolationGrid:
        """Return the grid of a range of `groups`, whose cells `cell_mask` marks, with all indices restarting at 0."""
        subintervals = self.get_subinterval_slice(groups.start, groups.stop)
        return InterpolationGrid(
            log_exposure=self.log_exposure[cell_mask],
            cell_subinterval=self.cell_subinterval[cell_mask] - subintervals.start,
            group=self.group[subintervals] - groups.start,
            nodes=self.nodes[subintervals],
            n_nodes=self.n_nodes[subintervals],
            is_exact=self.is_exact[subintervals],
        )

    def compute_basis(self, cells: slice) -> Floats:
        """Return the Lagrange basis L_k(t_i) of each of `cells` on its subinterval, of shape (cells, SIMD_WIDTH)."""
        log_exposure = self.log_exposure[cells]
        basis = allocate_zero_rows(len(log_exposure))
        _evaluate_lagrange_basis(log_exposure, self.cell_subinterval[cells], self.nodes, _BARYCENTRIC_WEIGHTS, basis)
        return basis

    @cached_property
    def weights(self) -> Floats:
        """The quadrature weights Σ_i L_k(t_i), of shape (subintervals, SIMD_WIDTH).

        They may be negative, so they serve for sums and not for sampling.
        """
        weights = allocate_zero_rows(len(self))
        for cells in self._split_cells_into_chunks():
            scatter_add_rows(self.cell_subinterval[cells], self.compute_basis(cells), weights)
        return weights

    def interpolate_at_cells(self, node_values: Floats) -> Floats:
        """Return a function's value at each cell, from its `node_values` of shape (subintervals, SIMD_WIDTH)."""
        chunk_values = [
            (self.compute_basis(cells) * node_values[self.cell_subinterval[cells]]).sum(axis=1)
            for cells in self._split_cells_into_chunks()
        ]
        return np.concatenate(chunk_values)

    def _split_cells_into_chunks(self) -> list[slice]:
        """Return consecutive slices of at most `_CELLS_PER_CHUNK` cells that cover all cells."""
        n_cells = len(self.cell_subinterval)
        return [slice(start, start + _CELLS_PER_CHUNK) for start in range(0, n_cells, _CELLS_PER_CHUNK)]


def _find_subinterval_starts(points: Floats, groups: Ints, max_width: float) -> Ints:
    """Return the index of the first of `points` in each non-empty subinterval.

    `points` are log exposures, sorted and distinct within each of the sorted `groups`. A group with more than
    `SIMD_WIDTH` of them has its range divided into equal subintervals of at most `max_width`.
    """
    _, first, group_index, n_points = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    extent = points[first + n_points - 1] - points[first]
    n_subintervals = np.where(n_points <= SIMD_WIDTH, 1, np.ceil(extent / max_width))[group_index]
    relative_position = (points - points[first][group_index]) / np.where(extent > 0, extent, 1)[group_index]
    subinterval = np.minimum(np.floor(relative_position * n_subintervals), n_subintervals - 1)
    return np.flatnonzero(np.r_[True, (np.diff(subinterval) != 0) | (np.diff(groups) != 0)])


@kernel
def scatter_add_rows(destination: Ints, rows: Floats, sums: Floats) -> None:
    """Add `rows[i]` to `sums[destination[i]]` for every i. `rows` and `sums` have `SIMD_WIDTH` columns."""
    for i in range(len(destination)):
        store_row(sums, destination[i], load_row(sums, destination[i]) + load_row(rows, i))


@kernel
def _evaluate_lagrange_basis(
    t: Floats, subinterval: Ints, nodes: Floats, barycentric_weights: Floats, basis: Floats
) -> None:
    """Write L_k(t) = (b_k / (t − t_k)) / Σ_j b_j / (t − t_j) to `basis`, or 1 for the node t_k that equals t.

    `t` and `subinterval` (cells,) are the cells' log exposures and their rows of `nodes` (subintervals, SIMD_WIDTH).
    `barycentric_weights` (1, SIMD_WIDTH) holds b. `basis` (cells, SIMD_WIDTH) must be zero on entry.
    """
    for i in range(len(t)):
        for k in range(SIMD_WIDTH):
            if nodes[subinterval[i], k] == t[i]:
                basis[i, k] = 1.0
                break
        else:
            terms = load_row(barycentric_weights, 0) / (fill_lanes(t[i]) - load_row(nodes, subinterval[i]))
            store_row(basis, i, terms / simd_sum(terms))
