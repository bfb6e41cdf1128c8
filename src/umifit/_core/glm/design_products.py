"""Products with one row x of a sparse design matrix, for a different gene in each SIMD lane.

`design` holds the design rows in CSR form, with sorted indices. Vectors and matrices are tables in the layout of
:class:`GlmWorkspace`.
"""

import numpy as np

from umifit._core.counts.tile import SparseEntries, get_entry_range
from umifit._core.numerics.jit import inline_jitable
from umifit._core.numerics.simd import SimdVector, fill_lanes, load_row
from umifit._core.numerics.simd_linalg import add_to_row
from umifit._core.utils.arrays import Floats


@inline_jitable
def compute_linear_predictor(design: SparseEntries, design_row: int, coefficients: Floats) -> SimdVector:
    """Compute x·β in each lane, for x = `design[design_row]` and the table β = `coefficients`."""
    eta = fill_lanes(0.0)
    for entry in get_entry_range(design, design_row):
        eta = eta + design.data[entry] * load_row(coefficients, design.indices[entry])
    return eta


@inline_jitable
def add_scaled_design_row(design: SparseEntries, design_row: int, factor: SimdVector, vector: Floats) -> None:
    """Add `factor` × x to `vector` in each lane, for x = `design[design_row]`."""
    for entry in get_entry_range(design, design_row):
        add_to_row(vector, np.int64(design.indices[entry]), design.data[entry] * factor)


@inline_jitable
def add_scaled_outer_product(
    design: SparseEntries, design_row: int, factor: SimdVector, matrix: Floats, n: int
) -> None:
    """Add `factor` × xx' to the lower triangle of the n × n `matrix` in each lane, for x = `design[design_row]`."""
    for i in get_entry_range(design, design_row):
        scaled = design.data[i] * factor
        for j in range(np.uint64(design.indptr[design_row]), i + np.uint64(1)):
            add_to_row(matrix, np.int64(design.indices[i]) * n + np.int64(design.indices[j]), design.data[j] * scaled)


@inline_jitable
def compute_quadratic_form(design: SparseEntries, design_row: int, matrix: Floats, n: int) -> SimdVector:
    """Compute x'Ax in each lane, for x = `design[design_row]` and a symmetric n × n A stored in `matrix`."""
    result = fill_lanes(0.0)
    for i in get_entry_range(design, design_row):
        for j in range(np.uint64(design.indptr[design_row]), i + np.uint64(1)):
            element = load_row(matrix, np.int64(design.indices[i]) * n + np.int64(design.indices[j]))
            result = result + (1.0 if i == j else 2.0) * design.data[i] * design.data[j] * element
    return result
