"""Small dense linear algebra on `SIMD_WIDTH` independent problems at once, one in each lane.

A vector of n elements is a table of shape (n, SIMD_WIDTH). A symmetric n × n matrix is a table of shape
(n², SIMD_WIDTH) with element (i, j) in row i n + j. Only its lower triangle, j ≤ i, is read or written.
"""

from umifit._core.utils.arrays import Floats, Index

from .jit import inline_jitable, jitable
from .simd import SimdVector, fill_lanes, load_row, select_if_less, simd_sqrt, store_row

_MIN_RELATIVE_PIVOT = 1e-15  # relative to its diagonal element; a smaller pivot is rounding error
_MIN_PIVOT = 1e-100  # prevents division by zero if the diagonal element is 0


@inline_jitable
def simd_max(left: SimdVector, right: SimdVector) -> SimdVector:
    """Return the maximum of `left` and `right` in each lane. `right` may be a scalar, but `left` must be a vector."""
    return select_if_less(left, right, right, left)


@inline_jitable
def simd_abs(values: SimdVector) -> SimdVector:
    """Return the absolute value of each lane."""
    return simd_max(values, 0.0 - values)


@inline_jitable
def clear_rows(table: Floats) -> None:
    """Set all of `table` (rows, SIMD_WIDTH) to 0."""
    for row in range(len(table)):
        store_row(table, row, fill_lanes(0.0))


@inline_jitable
def add_to_row(table: Floats, row: Index, values: SimdVector) -> None:
    """Add the SIMD vector `values` to `table[row]`."""
    store_row(table, row, load_row(table, row) + values)


@jitable
def factorize_cholesky(matrix: Floats, n: int) -> None:
    """Overwrite `matrix` (n², SIMD_WIDTH), one positive semidefinite matrix per lane, with its Cholesky factor.

    The factor is lower triangular, and its diagonal is stored as reciprocals. Pivots are floored just above 0.
    """
    for i in range(n):
        for j in range(i + 1):
            element = load_row(matrix, i * n + j)
            remainder = element
            for k in range(j):
                remainder = remainder - load_row(matrix, i * n + k) * load_row(matrix, j * n + k)
            if j < i:
                store_row(matrix, i * n + j, remainder * load_row(matrix, j * n + j))
            else:
                pivot = simd_max(remainder, _MIN_RELATIVE_PIVOT * simd_abs(element) + _MIN_PIVOT)
                store_row(matrix, i * n + i, 1.0 / simd_sqrt(pivot))


@jitable
def solve_cholesky(factor: Floats, vector: Floats, start: Index) -> None:
    """Overwrite b in `vector` (n, SIMD_WIDTH) with A⁻¹b, given the `factor` of A from :func:`factorize_cholesky`.

    The elements of b before the index `start` are taken as 0, and are not written.
    """
    n = len(vector)
    for i in range(start, n):
        remainder = load_row(vector, i)
        for k in range(start, i):
            remainder = remainder - load_row(factor, i * n + k) * load_row(vector, k)
        store_row(vector, i, remainder * load_row(factor, i * n + i))
    for i in range(n - 1, start - 1, -1):
        remainder = load_row(vector, i)
        for k in range(i + 1, n):
            remainder = remainder - load_row(factor, k * n + i) * load_row(vector, k)
        store_row(vector, i, remainder * load_row(factor, i * n + i))


@jitable
def invert_symmetric_matrix(matrix: Floats, scratch_column: Floats) -> None:
    """Overwrite the lower triangle of `matrix` (n², SIMD_WIDTH), positive definite in each lane, with its inverse's.

    `scratch_column` (n, SIMD_WIDTH) is overwritten too.
    """
    n = len(scratch_column)
    factorize_cholesky(matrix, n)
    # Column j of the inverse needs the factor only from column j on, so it can replace that column.
    for j in range(n):
        clear_rows(scratch_column)
        store_row(scratch_column, j, fill_lanes(1.0))
        solve_cholesky(matrix, scratch_column, j)
        for i in range(j, n):
            store_row(matrix, i * n + j, load_row(scratch_column, i))
