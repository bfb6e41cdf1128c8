"""Files and Dask arrays give the results of a matrix in memory, in the number of passes that the manual states."""

import os
from collections import Counter
from functools import cache
from itertools import chain, count

import anndata
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import umifit as uf
from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import Tile
from umifit_testing.calls import CALLS, N_CELLS, N_GENES, assert_tables_close, make_example_adata
from umifit_testing.storages import STORAGE_FACTORIES, make_dask_storage, open_backed, open_lazy, to_sparse_dask_array
from umifit_testing.support import capture_annotation_state, make_small_adata, to_dense

# The calls that read the counts. The others read only what these have stored.
CALL_NAMES = [name for name in CALLS if name.startswith(("pp.", "tl.")) and "mutation" not in name]
CALL_NAMES += ["pl.diagnostics", "pl.gene_fit", "pl.telegraph_profile"]


@cache
def compute_expected_tables(name):
    """Return the result tables of the call `name` on the example in memory."""
    return CALLS[name](make_example_adata())


def read_all_files(directory):
    """Return the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", params=STORAGE_FACTORIES)
def open_example(request, tmp_path_factory):
    """A function that opens the example in one kind of storage. Teardown asserts that its files are unchanged."""
    directory = tmp_path_factory.mktemp("stored")
    store_and_open = STORAGE_FACTORIES[request.param]
    adata = store_and_open(make_example_adata(), directory)
    original_files = read_all_files(directory)
    if "zarr" in request.param:  # its lazy tables are slow to read, so only the first call gets them
        later_adatas = (anndata.AnnData(adata.X, make_example_adata().obs, make_example_adata().var) for _ in count())
        yield chain([adata], later_adatas).__next__
    else:
        yield lambda: store_and_open(make_example_adata(), directory)
    assert read_all_files(directory) == original_files


@pytest.mark.parametrize("name", CALL_NAMES)
def test_every_storage_gives_the_same_results(name, open_example):
    assert_tables_close(CALLS[name](open_example()), compute_expected_tables(name), min(CALLS[name].rtol, 1e-5))


def generate_chunk_sizes(length):
    """Return a Hypothesis strategy for up to five chunk sizes, possibly 0, that sum to `length`."""
    return st.lists(st.integers(0, length), max_size=4).map(
        lambda boundaries: tuple(np.diff([0, *sorted(boundaries), length]))
    )


@pytest.mark.usefixtures("tiny_tiles")
@settings(max_examples=15)
@given(
    generate_chunk_sizes(N_CELLS),
    generate_chunk_sizes(N_GENES),
    st.sampled_from([sparse.csr_array, sparse.csc_matrix, np.asfortranarray]),
)
def test_results_do_not_depend_on_the_chunk_sizes(row_chunks, column_chunks, convert):
    for name in ("tl.fit_nb", "pp.pca", "pp.residuals", "pp.size_factors poscounts"):
        store_and_open = make_dask_storage(
            lambda counts: to_sparse_dask_array(counts, (row_chunks, column_chunks), convert)
        )
        adata = store_and_open(make_example_adata(), None)
        results = CALLS[name](adata)
        assert_tables_close(results, compute_expected_tables(name), 1e-5)
        if name == "tl.fit_nb":
            np.testing.assert_allclose(
                results["var.nb_loglik"], compute_expected_tables(name)["var.nb_loglik"], rtol=1e-8
            )


def wrap_with_read_counter(adata, chunks):
    """Return `adata` with its counts as a Dask array of `chunks`, and a Counter of the reads of each chunk."""
    read_counts = Counter()

    def read_chunk(chunk, block_id=None):
        """Record a read of the chunk `block_id`, and return it as CSR."""
        read_counts[block_id] += 1
        return sparse.csr_matrix(chunk)

    matrix = da.from_array(to_dense(adata.X), chunks).map_blocks(
        read_chunk, meta=sparse.csr_matrix((0, 0)), name="read"
    )
    return anndata.AnnData(matrix, obs=adata.obs, var=adata.var), read_counts


EXPECTED_PASSES = {
    "pp.size_factors": 1,
    "pp.size_factors poscounts": 2,
    "pp.size_factors pooling": 2,
    "pp.residuals": 1,
    "pp.highly_variable_genes": 2,
    "pp.highly_variable_genes deviance": 2,
    "pp.pseudobulk": 1,
    "tl.fit_poisson": 1,
    "tl.fit_binomial": 3,
    "tl.fit_nb": 1,
    "tl.fit_nb groups": 1,
    "tl.fit_zinb": 1,
    "tl.fit_telegraph": 2,
    "tl.differential_expression": 1,
    "tl.fit_nb design": 3,
    "tl.diagnose": 1,
    "pp.pca": 3,
    "tl.mixture": 2,
    "tl.classify": 2,
    "pl.qq": 1,
}


@pytest.mark.parametrize("chunks", [(50, -1), (-1, 7)])
@pytest.mark.parametrize("name", EXPECTED_PASSES)
def test_each_call_makes_the_documented_number_of_passes(name, chunks):
    adata, read_counts = wrap_with_read_counter(make_example_adata(), chunks)
    uf.pp.size_factors(adata)
    CALLS[name].run_prerequisites(adata)
    read_counts.clear()
    CALLS[name].call_function(adata)
    assert max(read_counts.values()) == EXPECTED_PASSES[name]


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("chunks", [(50, -1), (-1, 7)])
def test_many_groups_are_partitioned_in_one_pass(chunks):
    reference = make_small_adata()
    reference.obs["group"] = np.arange(reference.n_obs) % 25
    uf.pp.size_factors(reference)
    adata, read_counts = wrap_with_read_counter(reference, chunks)
    for fitted in (adata, reference):
        uf.tl.fit_nb(fitted, groupby="group")
    assert set(read_counts.values()) == {1}
    np.testing.assert_allclose(adata.var["nb_loglik"], reference.var["nb_loglik"], rtol=1e-10)


def test_a_temporary_copy_of_a_grid_can_be_read_by_cell():
    counts = to_dense(make_example_adata().X)
    tiles = Counts.from_matrix(to_sparse_dask_array(counts, (50, 7))).materialize().map_cell_tiles(Tile.to_sparse)
    np.testing.assert_array_equal(sparse.vstack(list(tiles)).toarray(), counts)


def test_residuals_of_lazy_counts_are_lazy():
    reference = make_example_adata()
    reference.X = sparse.csr_matrix(to_dense(reference.X) * (np.arange(N_CELLS) != 3)[:, None])
    adata, read_counts = wrap_with_read_counter(reference, (50, 7))
    for fitted in (reference, adata):
        uf.tl.fit_nb(fitted, mask_obs=np.arange(N_CELLS) < 99, mask_var=np.arange(N_GENES) % 5 > 0)
        read_counts.clear()
        uf.pp.residuals(fitted, "quantile", model="nb")
    layer = adata.layers["quantile_residuals"]
    read_counts.clear()
    np.testing.assert_allclose(layer[:10, :7].compute(), reference.layers["quantile_residuals"][:10, :7], atol=1e-5)
    assert read_counts == {(0, 0): 1}
    assert layer.dtype == np.float32
    np.testing.assert_allclose(layer.compute(), reference.layers["quantile_residuals"], atol=1e-5)


@pytest.mark.parametrize("storage", ["lazy h5ad csr", "lazy zarr csc"])
def test_lazy_views_and_copies_work_and_can_be_saved(storage, tmp_path):
    cells = np.arange(N_CELLS) % 3 > 0
    reference = make_example_adata()
    lazy = STORAGE_FACTORIES[storage](reference, tmp_path)
    actual = uf.tl.fit_nb(lazy[cells], copy=True)
    expected = uf.tl.fit_nb(reference[cells], copy=True)
    assert "size_factors" not in lazy.obs
    uf.pp.residuals(actual, model="nb")
    uf.pp.residuals(expected, model="nb")
    actual.write_zarr(tmp_path / "results.zarr")
    saved = anndata.read_zarr(tmp_path / "results.zarr")
    np.testing.assert_allclose(uf.get.params(saved)["loglik"], uf.get.params(expected)["loglik"], rtol=1e-10)
    np.testing.assert_allclose(saved.layers["pearson_residuals"], expected.layers["pearson_residuals"], atol=1e-5)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("convert", [sparse.csr_matrix, to_dense])
@pytest.mark.parametrize("open_file", [open_backed, open_lazy])
def test_a_truncated_file_raises_an_oserror_and_changes_nothing(open_file, convert, compression, tmp_path):
    stored = make_small_adata(3000, 100)
    path = tmp_path / "counts.h5ad"
    stored.X = convert(stored.X)
    stored.write_h5ad(path, compression=compression)
    adata = open_file(path)
    uf.tl.fit_poisson(adata)
    os.truncate(path, path.stat().st_size // 3)
    original_state = capture_annotation_state(adata)
    original_bytes = path.read_bytes()
    for call in (uf.tl.fit_nb, uf.pp.pca, lambda adata: uf.tl.diagnose(adata, "poisson")):
        with pytest.raises(OSError, match="truncated"):
            call(adata)
    assert capture_annotation_state(adata) == original_state
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize("array", ["data", "indices", "indptr"])
def test_a_truncated_zarr_chunk_raises_an_oserror(array, tmp_path):
    group = zarr.open_group(tmp_path, zarr_format=3)
    anndata.io.write_elem(
        group, "X", make_small_adata(3000, 100).X, dataset_kwargs={"compressors": zarr.codecs.ZstdCodec()}
    )
    chunk = max((tmp_path / "X" / array / "c").iterdir())
    os.truncate(chunk, chunk.stat().st_size // 2)
    adata = anndata.AnnData(anndata.experimental.read_elem_lazy(group["X"]))
    with pytest.raises(OSError, match="truncated"):
        uf.tl.fit_nb(adata)
    assert "size_factors" not in adata.obs


@pytest.mark.parametrize("pointer", [-5, 10**6])
def test_invalid_index_pointers_raise_a_valueerror(pointer):
    adata = make_small_adata()
    adata.X.indptr[70] = pointer
    with pytest.raises(ValueError, match="corrupt"):
        uf.tl.fit_nb(adata)
