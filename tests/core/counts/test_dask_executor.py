"""Calls on a Dask cluster of separate processes give the results of calls in memory."""

import os
from functools import partial

import anndata
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream
from scipy import sparse

import umifit as uf
from umifit._core.counts.counts import Counts
from umifit_testing.calls import CALLS, assert_tables_close, make_example_adata
from umifit_testing.storages import STORAGE_FACTORIES, make_dask_storage, to_sparse_dask_array
from umifit_testing.support import capture_annotation_state, make_small_adata, to_dense

CALL_NAMES = [name for name in CALLS if name.startswith(("pp.", "tl.")) and "mutation" not in name] + ["pl.diagnostics"]
DASK_STORAGE_FACTORIES = {
    "lazy h5ad csr": STORAGE_FACTORIES["lazy h5ad csr"],
    "grid": make_dask_storage(lambda counts: to_sparse_dask_array(counts, (70, 9))),
    "persisted": make_dask_storage(lambda counts: to_sparse_dask_array(counts, (40, -1)).persist()),
    "dask rechunked": STORAGE_FACTORIES["dask rechunked"],
    "lazy zarr csc": STORAGE_FACTORIES["lazy zarr csc"],
}


@pytest.fixture(scope="module")
def client():
    """The default Dask client, with two single-threaded worker processes on this machine."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize(
    ("name", "storage"),
    [(name, "grid") for name in CALL_NAMES]
    + [
        (name, storage) for name in ("pp.pca", "tl.diagnose") for storage in DASK_STORAGE_FACTORIES if storage != "grid"
    ],
)
def test_results_on_workers_match_results_in_memory(name, storage, tmp_path):
    expected = CALLS[name](make_example_adata())
    assert_tables_close(
        CALLS[name](DASK_STORAGE_FACTORIES[storage](make_example_adata(), tmp_path)),
        expected,
        min(CALLS[name].rtol, 1e-5),
    )


@pytest.mark.usefixtures("client", "tiny_tiles")
def test_groups_fitted_in_batches_match_results_in_memory():
    reference = make_small_adata()
    reference.obs["group"] = np.arange(reference.n_obs) % 12
    adata = DASK_STORAGE_FACTORIES["grid"](reference, None)
    for fitted in (reference, adata):
        uf.tl.fit_nb(fitted, groupby="group")
    np.testing.assert_allclose(adata.var["nb_loglik"], reference.var["nb_loglik"], rtol=1e-10)


def test_workers_read_chunks_add_summaries_and_run_solvers(client):
    adata = make_dask_storage(lambda counts: to_sparse_dask_array(counts, (10, -1)))(make_example_adata(), None)
    reader_pids = Counts.from_matrix(adata.X).reduce(lambda tiles: [os.getpid() for _ in tiles], table_size=0)
    assert len(reader_pids) == 12
    assert set(reader_pids) <= set(client.run(os.getpid).values())
    with get_task_stream(client) as stream:
        uf.tl.fit_telegraph(adata)
    steps = {task["key"][0].split("-")[1] for task in stream.data if isinstance(task["key"], tuple)}
    assert {"summarize", "add", "solve"} <= steps


def test_a_worker_crash_does_not_change_the_results(client, tmp_path):
    def read_chunk(chunk, block_id=None):
        """Return `chunk` as CSR, but exit the worker process on the first read of the tenth chunk."""
        if block_id == (9, 0) and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        return sparse.csr_matrix(chunk)

    reference = make_example_adata()
    uf.pp.size_factors(reference)
    adata = make_dask_storage(
        lambda counts: da.from_array(counts, (10, -1)).map_blocks(read_chunk, meta=sparse.csr_matrix((0, 0)))
    )(reference, None)
    assert_tables_close(CALLS["tl.fit_nb"](adata), CALLS["tl.fit_nb"](reference), 1e-8)
    assert (tmp_path / "crashed").exists()
    client.wait_for_workers(2)


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("call", [uf.pp.highly_variable_genes, partial(uf.pp.pca, mask_var=np.arange(16) > 2)])
@pytest.mark.parametrize(("value", "message"), [(0.5, "non-integer"), (np.nan, "needs every count")])
def test_errors_name_the_cell_and_gene_of_an_invalid_entry(call, value, message):
    reference = make_example_adata()
    uf.pp.size_factors(reference)
    counts = to_dense(reference.X)
    counts[101, 12] = value
    adata = anndata.AnnData(to_sparse_dask_array(counts, (70, 9)), obs=reference.obs, var=reference.var)
    original_state = capture_annotation_state(adata)
    with pytest.raises(ValueError, match=f"{message}.*'cell_101', gene 'gene_12'"):
        call(adata)
    assert capture_annotation_state(adata) == original_state


@pytest.mark.usefixtures("client")
def test_a_truncated_file_raises_an_oserror(tmp_path):
    adata = STORAGE_FACTORIES["lazy h5ad csr"](make_small_adata(3000, 100), tmp_path)
    uf.pp.size_factors(adata)
    os.truncate(tmp_path / "counts.h5ad", 50_000)
    with pytest.raises(OSError, match="truncated"):
        uf.tl.fit_nb(adata)


def test_a_call_inside_a_worker_runs_in_that_worker(client):
    def fit_loglik(counts):
        """Return each gene's negative binomial log-likelihood, from a fit of `counts` as a Dask array."""
        return uf.tl.fit_nb(anndata.AnnData(da.from_array(counts, 50)), copy=True).var["nb_loglik"].to_numpy()

    expected = uf.tl.fit_nb(make_example_adata(), copy=True).var["nb_loglik"]
    futures = [client.submit(fit_loglik, to_dense(make_example_adata().X), pure=False) for _ in range(2)]
    for result in client.gather(futures):
        np.testing.assert_allclose(result, expected, rtol=1e-10)
