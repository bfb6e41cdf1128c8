"""Every matrix format gives the results of a canonical CSR matrix."""

import tracemalloc

import anndata
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import umifit as uf
from umifit._core.counts.counts import Counts
from umifit_testing.support import (
    assert_annotations_close,
    make_adata,
    make_small_adata,
    run_fits_and_diagnostics,
    to_dense,
)

# Formats in addition to those with which sweep/test_invariance.py tests every call.
MATRIX_CONVERTERS = {
    "strided": lambda counts: np.repeat(counts, 2, axis=1)[:, ::2],
    "big-endian": lambda counts: counts.astype(">i4"),
    "unsorted": lambda counts: sparse.csr_matrix(counts[:, ::-1])[:, np.arange(counts.shape[1])[::-1]],
    "dask by gene": lambda counts: da.from_array(counts, chunks=(-1, 7)).map_blocks(sparse.csc_matrix),
    "dask by both": lambda counts: da.from_array(counts, chunks=(40, 5)),
}


@pytest.fixture(scope="module")
def expected_adata():
    """The small example with the fits and diagnostics of its canonical CSR counts."""
    return run_fits_and_diagnostics(make_small_adata(), groupby="type")


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("matrix_format", MATRIX_CONVERTERS)
def test_every_matrix_format_gives_the_same_results_and_is_not_modified(matrix_format, expected_adata):
    reference = make_small_adata()
    adata = anndata.AnnData(
        MATRIX_CONVERTERS[matrix_format](to_dense(reference.X)), obs=reference.obs, var=reference.var
    )
    original_arrays = [array.copy() for array in (adata.X.data, adata.X.indices)] if sparse.issparse(adata.X) else None
    assert_annotations_close(run_fits_and_diagnostics(adata, groupby="type"), expected_adata)
    if original_arrays is not None:
        np.testing.assert_array_equal([adata.X.data, adata.X.indices], original_arrays)


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_matrix, to_dense])
def test_backed_files_are_streamed_and_not_modified(convert, expected_adata, tmp_path, monkeypatch):
    adata = make_small_adata()
    path = tmp_path / "counts.h5ad"
    adata.X = convert(adata.X)
    adata.write_h5ad(path)
    original_bytes = path.read_bytes()
    backed = anndata.read_h5ad(path, backed="r")
    monkeypatch.setattr(
        type(backed.X), "to_memory", lambda _: pytest.fail("The whole matrix was loaded into memory."), raising=False
    )
    if convert is to_dense:
        monkeypatch.undo()
    assert_annotations_close(run_fits_and_diagnostics(backed, groupby="type"), expected_adata)
    with pytest.raises(ValueError, match=r"mask_obs.*read_lazy"):
        uf.tl.fit_nb(backed[:10])
    with pytest.raises(ValueError, match=r"mask_obs.*read_lazy"):
        uf.tl.fit_nb(backed, copy=True)
    backed.file.close()
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    "convert", [lambda values: values, lambda values: da.from_array(values, (1, 2), asarray=False)]
)
def test_masked_entries_are_missing(convert):
    adata = make_adata(convert(np.ma.masked_greater([[1, 2], [99, 4]], 50)))
    uf.tl.fit_poisson(adata, size_factors=None)
    np.testing.assert_allclose(adata.var["poisson_mean"], [1, 3])


def test_raw_raises_an_error_that_suggests_to_adata():
    adata = make_small_adata()
    adata.raw = adata
    with pytest.raises(TypeError, match="to_adata"):
        uf.tl.fit_nb(adata.raw)


def test_residuals_never_replace_counts_that_have_moved_to_a_layer():
    adata = uf.tl.fit_nb(make_small_adata(), copy=True)
    adata.layers["counts"] = adata.X
    adata.X = adata.X.log1p()
    with pytest.raises(ValueError, match="overwrite"):
        uf.pp.residuals(adata, model="nb", key_added="counts")


@given(st.integers(0, 999), st.sampled_from([sparse.csr_array, sparse.csc_array, np.array, np.asfortranarray]))
def test_nested_selections_match_numpy_indexing(seed, convert):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 0, 1, 7, np.nan], (12, 9))
    counts = Counts.from_matrix(convert(values))
    for _ in range(2):
        cells, genes = (np.r_[True, rng.random(length - 1) < 0.7] for length in values.shape)
        values = values[cells][:, genes]
        counts = counts.select(cells=cells, genes=genes)
    np.testing.assert_array_equal(counts.to_sparse().toarray(), values)


@pytest.mark.parametrize(
    ("dtype", "count"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 2**24 - 1), (np.int64, 2**33 + 1)]
)
@pytest.mark.parametrize("convert", [np.array, sparse.csr_matrix, sparse.csc_matrix])
def test_large_sums_stay_exact(dtype, count, convert):
    counts = np.full((301, 11), count, dtype=dtype)
    counts[0, 0] = 2
    adata = make_adata(convert(counts))
    uf.pp.size_factors(adata)
    uf.tl.fit_poisson(adata, size_factors=None)
    exact_counts = counts.astype(object)
    np.testing.assert_allclose(
        adata.obs["size_factors"], (exact_counts.sum(1) * 301 / exact_counts.sum()).astype(float), rtol=1e-14
    )
    np.testing.assert_allclose(adata.var["poisson_mean"], (exact_counts.sum(0) / 301).astype(float), rtol=1e-14)


def test_sparse_counts_are_never_made_dense():
    rng = np.random.default_rng(0)
    shape = 40_000, 10_000
    matrix = sparse.csr_matrix((np.ones(200_000), [rng.integers(n, size=200_000) for n in shape]), shape=shape)
    adata = make_adata(matrix)
    run_fits_and_diagnostics(make_small_adata())  # keeps compilation out of the measurement
    tracemalloc.start()
    uf.tl.fit_nb(adata, n_jobs=2)
    uf.tl.diagnose(adata, n_jobs=2)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < shape[0] * shape[1] / 3  # a dense float32 copy takes twelve times this limit
