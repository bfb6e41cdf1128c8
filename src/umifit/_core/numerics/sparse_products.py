"""Products of sparse matrices whose results are dense.

Dense operands and results are split into strips of `STRIP_WIDTH` columns. A strip of n rows is stored as a table of
shape (4 n, SIMD_WIDTH), in which each of its rows is four consecutive SIMD vectors. For each non-zero, both kernels add
a multiple of one row of a strip to sums that are held in registers.
"""

import numpy as np
from scipy import sparse

from umifit._core.utils.arrays import Floats, Index, Ints

from .jit import inline_jitable, kernel
from .simd import SIMD_WIDTH, allocate_zero_rows, fill_lanes, load_row, store_row

_VECTORS_PER_STRIP_ROW = 4  # `_add_row_product` is unrolled for this number
STRIP_WIDTH = _VECTORS_PER_STRIP_ROW * SIMD_WIDTH
GRAM_CHUNK_ROWS = 768  # a strip with this many rows stays in the L2 cache
_DENSE_CHUNK_ROWS = 96  # a strip with this many rows stays in the L1 cache
_DENSITY_THRESHOLD = 0.3  # above this fraction of non-zeros, the shorter strips are faster


class GramAccumulator:
    """The sum of MᵀM, and the `column_sums`, over sparse matrices M with `n_columns` columns.

    Adding a matrix costs non-zeros × columns / 2 operations, and fewer if the densest columns come first.
    """

    def __init__(self, n_columns: int) -> None:
        # Only the lower triangle is stored, so each strip starts at its own diagonal element.
        self._strip_heights = np.arange(n_columns, 0, -STRIP_WIDTH)
        self._strips = _allocate_strip(int(self._strip_heights.sum()))
        self.column_sums = np.zeros(n_columns)

    def add_matrix(self, matrix: sparse.csr_array) -> None:
        """Add `matrix.T @ matrix` and the column sums of `matrix`, which is fastest at about `GRAM_CHUNK_ROWS` rows."""
        n_rows, n_columns = matrix.shape
        rows_per_chunk = _DENSE_CHUNK_ROWS if matrix.nnz > _DENSITY_THRESHOLD * n_rows * n_columns else n_rows
        for start in range(0, n_rows, rows_per_chunk):
            indptr = matrix.indptr[start : start + rows_per_chunk + 1]
            entries = slice(indptr[0], indptr[-1])
            n_chunk_rows = len(indptr) - 1
            chunk = sparse.csr_array(
                (matrix.data[entries], matrix.indices[entries], indptr - indptr[0]), shape=(n_chunk_rows, n_columns)
            )
            scratch_strip = _allocate_strip(n_chunk_rows)
            _accumulate_gram(*_get_compressed_arrays(chunk.tocsc()), scratch_strip, self._strips, self.column_sums)

    def __iadd__(self, other: GramAccumulator) -> GramAccumulator:
        self._strips += other._strips
        self.column_sums += other.column_sums
        return self

    def to_array(self) -> Floats:
        """Return the accumulated sum of MᵀM as a full symmetric matrix."""
        n_columns = len(self.column_sums)
        gram = np.empty((n_columns, n_columns))
        strips = np.split(self._strips.reshape(-1, STRIP_WIDTH), self._strip_heights.cumsum()[:-1])
        for start, strip in zip(range(0, n_columns, STRIP_WIDTH), strips, strict=True):
            unpadded = strip[:, : n_columns - start]
            gram[start:, start : start + STRIP_WIDTH] = unpadded
            gram[start : start + STRIP_WIDTH, start:] = unpadded.T
        return gram


class PackedDenseMatrix:
    """A dense matrix, copied into strips so that many sparse matrices can be multiplied by it."""

    def __init__(self, matrix: Floats) -> None:
        self._n_columns = matrix.shape[1]
        self._strips = []
        for start in range(0, self._n_columns, STRIP_WIDTH):
            strip = _allocate_strip(len(matrix))
            strip.reshape(-1, STRIP_WIDTH)[:, : self._n_columns - start] = matrix[:, start : start + STRIP_WIDTH]
            self._strips.append(strip)

    def multiply_sparse_by_self(self, matrix: sparse.csr_array) -> Floats:
        """Return the dense product `matrix @ self`."""
        indptr, indices, data = _get_compressed_arrays(matrix)
        products = []
        for strip in self._strips:
            product = _allocate_strip(matrix.shape[0])
            _add_strip_product(indptr, indices, data, strip, product)
            products.append(product.reshape(-1, STRIP_WIDTH))
        return np.hstack(products)[:, : self._n_columns]


def _allocate_strip(n_rows: int) -> Floats:
    """Return a strip of `n_rows` × `STRIP_WIDTH` zeros, as an aligned table of shape (4 `n_rows`, SIMD_WIDTH)."""
    return allocate_zero_rows(_VECTORS_PER_STRIP_ROW * n_rows)


def _get_compressed_arrays(matrix: sparse.csr_array | sparse.csc_array) -> tuple[Ints, Ints, Floats]:
    """Return the `indptr`, `indices` and `data` of `matrix`, with the unsigned index types that the kernels take."""
    return matrix.indptr.astype(np.uint64), matrix.indices.astype(np.int32, copy=False).view(np.uint32), matrix.data


@inline_jitable
def _add_row_product(indices: Ints, data: Floats, strip: Floats, sums: Floats, row: Index) -> None:
    """Add the product of a sparse vector and `strip`, Σ_k data[k] · strip[indices[k]], to `row` of the strip `sums`."""
    sum0 = sum1 = sum2 = sum3 = fill_lanes(0.0)
    for position in range(len(data)):
        source = _VECTORS_PER_STRIP_ROW * np.int64(indices[position])
        value = data[position]
        sum0 = sum0 + value * load_row(strip, source)
        sum1 = sum1 + value * load_row(strip, source + 1)
        sum2 = sum2 + value * load_row(strip, source + 2)
        sum3 = sum3 + value * load_row(strip, source + 3)
    target = _VECTORS_PER_STRIP_ROW * row
    store_row(sums, target, load_row(sums, target) + sum0)
    store_row(sums, target + 1, load_row(sums, target + 1) + sum1)
    store_row(sums, target + 2, load_row(sums, target + 2) + sum2)
    store_row(sums, target + 3, load_row(sums, target + 3) + sum3)


@kernel
def _add_strip_product(indptr: Ints, indices: Ints, data: Floats, strip: Floats, sums: Floats) -> None:
    """Add M @ `strip` to the strip `sums`, for the CSR matrix M given by `indptr`, `indices` and `data`."""
    for row in range(len(indptr) - 1):
        start = indptr[row]
        stop = indptr[row + 1]
        _add_row_product(indices[start:stop], data[start:stop], strip, sums, row)


@kernel
def _accumulate_gram(
    indptr: Ints, indices: Ints, data: Floats, scratch_strip: Floats, gram_strips: Floats, column_sums: Floats
) -> None:
    """Add the lower triangle of MᵀM to `gram_strips` and M's column sums to `column_sums` (columns,).

    M is the CSC matrix given by `indptr`, `indices` and `data`. Each `STRIP_WIDTH` of its columns in turn are expanded
    into `scratch_strip`, which has M's number of rows, and multiplied by themselves and all later columns.
    `gram_strips` holds the resulting strips one below the other.
    """
    n_columns = len(indptr) - 1
    gram_row = 0
    for first_column in range(0, n_columns, STRIP_WIDTH):
        for vector in range(len(scratch_strip)):
            store_row(scratch_strip, vector, fill_lanes(0.0))
        for column in range(first_column, min(first_column + STRIP_WIDTH, n_columns)):
            vector = (column - first_column) // SIMD_WIDTH
            lane = column % SIMD_WIDTH
            column_sum = 0.0
            for position in range(indptr[column], indptr[column + 1]):
                scratch_strip[_VECTORS_PER_STRIP_ROW * np.int64(indices[position]) + vector, lane] = data[position]
                column_sum += data[position]
            column_sums[column] += column_sum
        for column in range(first_column, n_columns):
            start = indptr[column]
            stop = indptr[column + 1]
            if start < stop:
                _add_row_product(indices[start:stop], data[start:stop], scratch_strip, gram_strips, gram_row)
            gram_row += 1
