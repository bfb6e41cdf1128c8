"""Behavior that pooling, gene selection and PCA share: any storage format, clear errors, and savable results."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import umifit as uf
from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import Tile, rechunk_tiles
from umifit_testing.support import capture_annotation_state, make_adata, make_small_adata, to_dense

POOLING_CALL = partial(uf.pp.size_factors, method="pooling")
DEVIANCE_CALL = partial(uf.pp.highly_variable_genes, flavor="deviance")
CALLS = [POOLING_CALL, uf.pp.highly_variable_genes, DEVIANCE_CALL, uf.pp.pca]


def run_pipeline(adata, **options):
    """Run pooling, gene selection and PCA in place, each with `options`, and return `adata`."""
    POOLING_CALL(adata, **options)
    uf.pp.highly_variable_genes(adata, 15, batch_key="type", **options)
    uf.pp.pca(adata, 5, **options)
    return adata


def assert_results_close(actual, expected):
    """Assert that two AnnData objects hold the same results of :func:`run_pipeline`, up to rounding."""
    for slot in ("obs", "var"):
        actual_table = getattr(actual, slot)
        expected_table = getattr(expected, slot)
        assert list(actual_table.columns) == list(expected_table.columns)
        for name in actual_table.columns.drop("type", errors="ignore"):
            np.testing.assert_allclose(
                actual_table[name].astype(float), expected_table[name].astype(float), rtol=1e-9, err_msg=name
            )
    np.testing.assert_allclose(actual.obsm["X_pca"], expected.obsm["X_pca"], atol=1e-5)
    np.testing.assert_allclose(actual.varm["PCs"], expected.varm["PCs"], atol=1e-9)
    np.testing.assert_allclose(actual.uns["pca"]["variance"], expected.uns["pca"]["variance"], rtol=1e-9)


STORAGE_FORMATS = {
    "csc": sparse.csc_matrix,
    "dense": np.array,
    "dask by cell": lambda counts: da.from_array(counts, chunks=(70, -1)).map_blocks(sparse.csc_matrix),
    "dask by gene": lambda counts: da.from_array(counts, chunks=(-1, 7)).map_blocks(sparse.csc_matrix),
    "dask by both": lambda counts: da.from_array(counts, chunks=(90, 13)),
}


@pytest.fixture(scope="module")
def expected_results():
    """The results of the pipeline for 230 cells in memory."""
    return run_pipeline(make_small_adata(230))


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
def test_every_storage_format_gives_the_same_results(storage_format, expected_results, monkeypatch):
    monkeypatch.setattr("umifit._core.counts.spool._MAX_BYTES_IN_MEMORY", 1000)
    source = make_small_adata(230)
    assert_results_close(
        run_pipeline(
            anndata.AnnData(STORAGE_FORMATS[storage_format](to_dense(source.X)), obs=source.obs, var=source.var)
        ),
        expected_results,
    )


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("matrix_type", [sparse.csr_matrix, sparse.csc_matrix, to_dense])
def test_files_are_streamed_and_not_modified(matrix_type, expected_results, tmp_path):
    adata = make_small_adata(230)
    path = tmp_path / "counts.h5ad"
    adata.X = matrix_type(adata.X)
    adata.write_h5ad(path)
    before = path.read_bytes()
    backed = anndata.read_h5ad(path, backed="r")
    assert_results_close(run_pipeline(backed), expected_results)
    for call in CALLS:
        for invalid_call in (partial(call, backed[:10]), partial(call, backed, copy=True)):
            with pytest.raises(ValueError, match="read_lazy"):
                invalid_call()
    backed.file.close()
    assert_results_close(run_pipeline(anndata.experimental.read_lazy(path)), expected_results)
    assert path.read_bytes() == before


def test_views_layers_orders_and_threads_give_the_same_results(expected_results):
    parent = make_small_adata(230)
    layered = make_small_adata(230)
    rng = np.random.default_rng(0)
    layered.layers["counts"] = layered.X
    layered.X = layered.X * 0.37
    view = parent[rng.permutation(230)][:, rng.permutation(24)]
    with ThreadPoolExecutor(2) as executor:
        futures = [
            executor.submit(run_pipeline, view, n_jobs=1),
            executor.submit(run_pipeline, layered, layer="counts"),
        ]
    for future in futures:
        assert_results_close(future.result()[parent.obs_names][:, parent.var_names], expected_results)
    assert capture_annotation_state(parent) == capture_annotation_state(make_small_adata(230))
    assert not parent.obsm


def test_large_counts_and_any_scale_of_size_factors_keep_full_precision():
    counts = to_dense(make_small_adata().X)
    exposure = counts.sum(axis=1)
    huge = make_adata((counts * 2**33).astype(np.int64))
    scaled = make_adata(counts * 2**33, exposure * 1e-9)
    mean = np.outer(exposure, counts.sum(axis=0) / exposure.sum()) * 2**33
    residuals = ((counts * 2**33 - mean) / np.sqrt(mean + 0.01 * mean**2)).clip(-(150**0.5), 150**0.5)
    for adata in (huge, scaled):
        uf.pp.pca(adata, 3)
        np.testing.assert_allclose(adata.var["residual_variances"], residuals.var(axis=0), rtol=1e-10)
        np.testing.assert_allclose(adata.uns["pca"]["variance"], np.linalg.eigvalsh(np.cov(residuals.T))[:-4:-1])


@pytest.mark.filterwarnings("ignore")  # anndata's warnings about duplicate names and Zarr's formats
@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_results_round_trip_through_a_file(file_format, tmp_path):
    adata = make_small_adata(230)
    path = tmp_path / f"saved.{file_format}"
    adata.obs_names = np.resize(["a", "b/c"], 230)
    adata.var_names = np.resize(["é", "x y"], 24)
    uf.pp.pca(run_pipeline(adata), 2, mask_var=np.arange(24) > 5, clip=None, key_added="other")
    getattr(adata, f"write_{file_format}")(path)
    saved = getattr(anndata, f"read_{file_format}")(path)
    assert_results_close(saved, adata)
    assert saved.uns["hvg"] == adata.uns["hvg"]
    assert len(uf.pl.highly_variable_genes(saved).collections[1].get_offsets()) == 15
    uf.pp.size_factors(saved)
    assert "size_factors_clusters" not in saved.obs


def assert_raises_without_changes(call, adata, message, error=ValueError, **options):
    """Assert that `call(adata, **options)` raises `error` matching `message`, and does not modify `adata`."""
    before = capture_annotation_state(adata)
    with pytest.raises(error, match=message):
        call(adata, **options)
    assert capture_annotation_state(adata) == before
    assert not adata.obsm


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("matrix_type", [sparse.csr_matrix, sparse.csc_matrix])
def test_the_error_for_a_missing_count_names_its_cell_and_gene(call, matrix_type):
    adata = make_small_adata()
    counts = to_dense(adata.X)
    counts[0], counts[148, 22] = 0, np.nan
    adata.X = matrix_type(counts)
    assert_raises_without_changes(call, adata, "NaN.*cell_148.*gene_22")


@pytest.mark.parametrize("call", CALLS)
def test_too_few_genes_and_an_all_zero_matrix_raise(call):
    assert_raises_without_changes(call, make_small_adata()[:, :3].copy(), "only 3 gene")
    assert_raises_without_changes(call, make_adata(np.zeros((5, 12))), "empty|any counts")


def test_one_cell_gives_a_result_or_a_clear_error():
    adata = POOLING_CALL(make_small_adata()[:1], copy=True)
    assert adata.obs["size_factors"].tolist() == [1]
    for call in (uf.pp.highly_variable_genes, DEVIANCE_CALL):
        assert not call(adata, copy=True).var["highly_variable"].any()
    assert_raises_without_changes(uf.pp.pca, adata, "at least two cells")


@pytest.mark.parametrize(
    ("call", "options", "error", "message"),
    [
        (uf.pp.highly_variable_genes, {"n_top_genes": 0}, ValueError, "n_top_genes"),
        (uf.pp.highly_variable_genes, {"flavor": "seurat"}, ValueError, "'pearson', 'deviance'"),
        (uf.pp.highly_variable_genes, {"batch_key": "typ"}, KeyError, "batch_key.*Did you mean 'type'"),
        (uf.pp.highly_variable_genes, {"batch_key": "gaps"}, ValueError, "'gaps'.*cell_0"),
        (uf.pp.highly_variable_genes, {"size_factors": "bad"}, ValueError, "'bad'.*cell_0"),
        (uf.pp.highly_variable_genes, {"clip": -1}, ValueError, "clip"),
        (DEVIANCE_CALL, {"dispersion": 0.1}, ValueError, 'apply only to flavor="pearson"'),
        (uf.pp.pca, {"n_comps": 2.5}, ValueError, "n_comps"),
        (uf.pp.pca, {"dispersion": "gene"}, ValueError, "fixed dispersion"),
        (uf.pp.pca, {"model": "nb"}, KeyError, "fit_nb"),
        (uf.pp.pca, {"key_added": "a/b"}, ValueError, "slashes"),
        (uf.pp.pca, {"size_factors": "bad"}, ValueError, "'bad'.*cell_0"),
        (POOLING_CALL, {"groupby": "gaps"}, ValueError, "'gaps'.*cell_0.*leave out groupby"),
        (POOLING_CALL, {"groupby": "typ"}, KeyError, "Did you mean 'type'"),
        (POOLING_CALL, {"min_mean": 0}, ValueError, "min_mean"),
        (uf.pp.size_factors, {"groupby": "type"}, ValueError, 'apply only to method="pooling"'),
    ],
)
def test_invalid_arguments_raise(call, options, error, message):
    adata = make_small_adata()
    adata.obs["gaps"] = pd.Categorical([None, *adata.obs["type"][1:]])
    adata.obs["bad"] = np.arange(150.0)
    assert_raises_without_changes(call, adata, message, error, **options)


@pytest.mark.usefixtures("tiny_tiles")
@given(st.integers(0, 999), st.sampled_from([sparse.csr_array, sparse.csc_array, np.array, np.asfortranarray]))
def test_selections_can_be_read_by_cell_in_batches_and_in_parts(seed, matrix_type):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 0, 1, 2.0 ** rng.integers(40) + 1], (90, 30))
    cells, genes = (np.r_[True, rng.random(length - 1) < 0.8] for length in values.shape)
    counts = Counts.from_matrix(matrix_type(values)).select(cells=cells, genes=genes)
    values = values[cells][:, genes]
    tiles = list(rechunk_tiles(counts.map_cell_tiles(lambda tile: tile), 7))
    assert [tile.cells.start for tile in tiles] == list(range(0, len(values), 7))
    np.testing.assert_array_equal(sparse.vstack(list(map(Tile.to_sparse, tiles))).toarray(), values)
    cell_part = rng.permutation(len(values)) % 3
    for split in (counts.split_cells, counts.split_cells_locally):
        for part_index, subset in enumerate(split(cell_part)):
            np.testing.assert_array_equal(subset.to_sparse().toarray(), values[cell_part == part_index])
    batches = [slice(0, 1), slice(1, 9), slice(9, values.shape[1])]
    for batch, subset in zip(batches, counts.split_genes(batches), strict=True):
        np.testing.assert_array_equal(subset.to_sparse().toarray(), values[:, batch])
