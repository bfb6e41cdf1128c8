"""The order of cells and genes, the array type, the tile size and the number of threads change no result."""

import multiprocessing
import os

import anndata
import dask
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from umifit_testing.calls import (
    CALLS,
    N_CELLS,
    N_GENES,
    STANDALONE_CALLS,
    assert_tables_close,
    filter_call_names,
    get_baseline_results,
    make_example_adata,
)
from umifit_testing.support import to_dense

pytestmark = pytest.mark.filterwarnings("ignore:.*matrix")  # anndata and NumPy discourage np.matrix


def make_noncanonical_matrix(counts, matrix_type):
    """Return `counts` as a CSR or CSC `matrix_type` with duplicate entries, stored zeros and unsorted int64 indices."""
    by_major_axis = counts if "csr" in matrix_type.__name__ else counts.T
    n_major, n_minor = by_major_axis.shape
    data = np.hstack([by_major_axis // 2, by_major_axis - by_major_axis // 2])[:, ::-1].ravel()
    indices = np.tile(np.r_[:n_minor, :n_minor][::-1], n_major)
    matrix = matrix_type((data, indices, 2 * n_minor * np.arange(n_major + 1)))
    matrix.indices = matrix.indices.astype(np.int64)
    matrix.indptr = matrix.indptr.astype(np.int64)
    return matrix


# The names also seed the random choices of each case.
MATRIX_FORMS = {
    "untidy csr_array": lambda counts: make_noncanonical_matrix(counts.astype(np.int32), sparse.csr_array),
    "untidy csc_matrix": lambda counts: make_noncanonical_matrix(counts, sparse.csc_matrix),
    "uint8 csc_array": lambda counts: sparse.csc_array(counts.astype(np.uint8)),
    "uint16 dense": lambda counts: counts.astype(np.uint16),
    "float16 fortran": lambda counts: np.asfortranarray(counts, np.float16),
    "int64 np.matrix": lambda counts: np.asmatrix(counts.astype(np.int64)),
}


def get_buffers(matrix):
    """Return the NumPy arrays that store a sparse or dense matrix."""
    return (matrix.data, matrix.indices, matrix.indptr) if sparse.issparse(matrix) else (matrix,)


@pytest.mark.parametrize(
    ("name", "form"),  # each call that reads a stored result gets every third form
    [
        (name, form)
        for call_index, name in enumerate(CALLS)
        for form_index, form in enumerate(MATRIX_FORMS)
        if name in STANDALONE_CALLS or (call_index - form_index) % 3 == 0
    ],
)
def test_order_array_type_tile_size_and_threads_change_no_result(name, form, monkeypatch, request):
    expected = get_baseline_results(name)
    rng = np.random.default_rng(list(f"{name} {form}".encode()))
    adata = make_example_adata()[rng.permutation(N_CELLS), rng.permutation(N_GENES)].copy()
    if not name.startswith("pl."):  # plots depend on the order of the categories
        for column in ("cell type", "donor", "sample"):
            categories = rng.permutation([*set(adata.obs[column]), "unused"])
            adata.obs[column] = pd.Categorical(adata.obs[column], categories)
    adata = anndata.AnnData(MATRIX_FORMS[form](to_dense(adata.X)), obs=adata.obs, var=adata.var)
    original_buffers = [buffer.copy() for buffer in get_buffers(adata.X)]
    for buffer in get_buffers(adata.X):
        buffer.flags.writeable = False
    if "untidy" in form or rng.random() < 0.3:
        request.getfixturevalue("tiny_tiles")
        monkeypatch.setattr("umifit._core.counts.backends.TILE_ENTRIES", int(rng.integers(200, 700)))
    assert_tables_close(CALLS[name](adata, n_jobs=int(rng.integers(1, 4))), expected, CALLS[name].rtol)
    for buffer, original in zip(get_buffers(adata.X), original_buffers, strict=True):
        np.testing.assert_array_equal(buffer, original)


@pytest.mark.parametrize("name", CALLS)
def test_a_view_with_its_counts_in_a_layer_gives_the_same_results_and_leaves_its_parent_unchanged(name):
    parent = anndata.concat([make_example_adata(), make_example_adata(rng=3)[:5]], keys=["", "other"], index_unique="")
    parent.layers["counts"] = parent.X
    parent.X = parent.X.log1p()
    call = CALLS[name]
    reference = make_example_adata(rng=1)
    results = call(parent[:N_CELLS], layer="counts", reference=reference)
    assert_tables_close(results, get_baseline_results(name), call.rtol)
    assert (list(parent.obs), list(parent.var), dict(parent.uns)) == (list(reference.obs), [], {})


def run_call(name):
    """Return the tables of the call `name` on the example, without caching."""
    return CALLS[name](make_example_adata())


def run_in_dask_threads(names):
    """Run the calls `names` concurrently in three Dask threads, and return their tables."""
    return dask.compute(*map(dask.delayed(run_call), names), scheduler="threads", num_workers=3)


def run_in_forked_workers(names):
    """Run the calls `names` in two forked processes, and return their tables."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map_async(run_call, names).get(timeout=300)


CONCURRENT_RUNNERS = [run_in_dask_threads, run_in_forked_workers] if hasattr(os, "fork") else [run_in_dask_threads]


@pytest.mark.filterwarnings("ignore:.*fork")  # Python's warning about forking after threads have run
@pytest.mark.parametrize("run_calls", CONCURRENT_RUNNERS)
def test_calls_from_other_threads_and_processes_give_the_same_results(run_calls):
    names = [name for name in CALLS if not name.startswith("pl.")]
    expected = list(map(get_baseline_results, names))
    for results, baseline in zip(run_calls(names), expected, strict=True):
        assert_tables_close(results, baseline, 1e-12)


@pytest.mark.parametrize(
    "name", filter_call_names(lambda call: "donor" in str(call.arguments.values()) and "classify" not in call.name)
)
def test_renaming_batches_changes_nothing(name):
    adata = make_example_adata()
    adata.obs["donor"] = adata.obs["donor"].map({"a": "z", "b": "x", "c": "y"})
    assert_tables_close(CALLS[name](adata), get_baseline_results(name), CALLS[name].rtol)


@pytest.mark.parametrize("name", [name for name in STANDALONE_CALLS if CALLS[name].has_parameter("mask_obs")])
def test_cells_outside_a_mask_do_not_affect_the_results(name):
    tables = []
    for rng in (3, 4):
        adata = anndata.concat(
            [make_example_adata(), make_example_adata(rng)[:24]], keys=["", "other"], index_unique=""
        )
        adata.obs["size_factors"] = np.resize([0.7, 1, 1.4, 1.1, 0.9], adata.n_obs)
        adata.obs.loc[adata.obs_names[N_CELLS:], ["cell type", "sample", "condition", "mito"]] = np.nan
        results = CALLS[name](adata, mask_obs=np.arange(adata.n_obs) < N_CELLS)
        tables.append({key: table for key, table in results.items() if "size_factors" not in key})
    if "binomial" in name:  # its mean is at the mean library size of all cells
        for results in tables:
            del results["var.binomial_mean"]
    assert_tables_close(*tables, CALLS[name].rtol)
