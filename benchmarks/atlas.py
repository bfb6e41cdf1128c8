"""Measure the time and memory from a file of a million cells to principal components, also on a Dask cluster.

python benchmarks/atlas.py [write] [memory] [backed] [lazy] [cluster]

The files take 9 GB in the temporary directory, and `memory` loads the larger one. Each row runs in a new process.
"""

import pickle
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd

import umifit as uf
from umifit_testing.benchmarking import get_simulated_droplet_data, measure_time

CELL_COUNTS = (100_000, 1_000_000)
N_GENES = 20_000
CHUNK_CELL_COUNT = 5000
# The calls, in order, each with the size of the result that it returns for one cell.
RESULT_BYTES_PER_CELL = {
    uf.pp.size_factors: 8,
    uf.tl.fit_nb: 0,
    uf.tl.diagnose: 24,
    uf.pp.highly_variable_genes: 0,
    uf.pp.pca: 200,
}
CALLS = tuple(RESULT_BYTES_PER_CELL)
READERS = {
    "memory": anndata.read_h5ad,
    "backed": partial(anndata.read_h5ad, backed="r"),
    "lazy": anndata.experimental.read_lazy,
}


def get_atlas_path(n_cells: int) -> Path:
    """Return the path, in the temporary directory, of the h5ad file with `n_cells` cells."""
    return Path(tempfile.gettempdir()) / f"umifit_atlas_{n_cells}.h5ad"


def write_atlas(n_cells: int) -> str:
    """Write the file of `n_cells` cells, and return a line with its size.

    Each cell has about 1,000 non-zeros, and is an independent binomial thinning of a simulated droplet.
    """
    droplets = get_simulated_droplet_data(50_000).X
    rng = np.random.default_rng(n_cells)
    obs = pd.DataFrame(index=[f"cell_{i}" for i in range(n_cells)])
    var = pd.DataFrame(index=[f"gene_{i}" for i in range(N_GENES)])
    anndata.AnnData(obs=obs, var=var).write_h5ad(get_atlas_path(n_cells))
    with h5py.File(get_atlas_path(n_cells), "r+") as file:
        for start in range(0, n_cells, CHUNK_CELL_COUNT):
            chunk = droplets[rng.integers(droplets.shape[0], size=CHUNK_CELL_COUNT)]
            chunk.data = rng.binomial(chunk.data.astype(np.int64), 0.41).astype(np.float32)
            chunk.eliminate_zeros()
            if start == 0:
                anndata.io.write_elem(file, "X", chunk, dataset_kwargs={"indptr_dtype": np.int64})
            else:
                anndata.io.sparse_dataset(file["X"]).append(chunk)
        return f"{n_cells:,} cells: {len(file['X/data']):,} non-zeros"


def read_all_chunks(matrix) -> None:
    """Read and discard every chunk of the backed or Dask `matrix`, as a baseline for one pass."""
    if hasattr(matrix, "dask"):
        matrix.map_blocks(lambda _: np.zeros((1, 1)), chunks=(1, 1), meta=np.zeros((0, 0))).compute()
    else:
        for start in range(0, matrix.shape[0], CHUNK_CELL_COUNT):
            matrix[start : start + CHUNK_CELL_COUNT]


def compile_kernels() -> None:
    """Run all `CALLS` on 3,000 cells, so that this process has compiled or loaded their kernels."""
    adata = anndata.read_h5ad(get_atlas_path(CELL_COUNTS[0]), backed="r")[:3000].to_memory()
    for call in CALLS:
        call(adata)


def benchmark_single_process(reader_name: str, n_cells: int) -> str:
    """Return a table row with the times of one pass and of `CALLS`, and the peak RSS, for `READERS[reader_name]`."""
    compile_kernels()
    adata = READERS[reader_name](get_atlas_path(n_cells))
    pass_time = ""
    if reader_name != "memory":
        pass_time = f"{min(measure_time(partial(read_all_chunks, adata.X)) for _ in range(2)):.3g} s"
    call_times = [f"{measure_time(partial(call, adata)):.3g} s" for call in CALLS]
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"| {reader_name}, {n_cells:,} cells | {pass_time} | {' | '.join(call_times)} | {peak_bytes / 1e9:.2f} GB |"


def benchmark_dask_cluster(n_workers: int, n_cells: int) -> str:
    """Return a table row with each call's time on `n_workers` workers, and the bytes gathered beyond cell results."""
    from distributed import Client

    class ByteCountingClient(Client):
        """A Dask client that sums the pickled sizes of the results that it gathers."""

        received_bytes = 0

        def gather(self, *arguments, **options):
            """Gather the results, and add their size to `received_bytes`."""
            results = super().gather(*arguments, **options)
            self.received_bytes += len(pickle.dumps(results, protocol=5))
            return results

    compile_kernels()
    with ByteCountingClient(n_workers=n_workers, threads_per_worker=1, dashboard_address=None) as client:
        client.run(compile_kernels)
        adata = READERS["lazy"](get_atlas_path(n_cells))
        adata.obs = adata.obs.to_memory()
        adata.var = adata.var.to_memory()
        fields = []
        for call, bytes_per_cell in RESULT_BYTES_PER_CELL.items():
            client.received_bytes = 0
            seconds = measure_time(partial(call, adata))
            fields.append(f"{seconds:.3g} s, {(client.received_bytes - bytes_per_cell * n_cells) / 1e6:.1f} MB")
    return f"| {n_workers} worker(s), {n_cells:,} cells | {' | '.join(fields)} |"


def run_in_subprocess(function: Callable[..., str], *arguments: object) -> None:
    """Call `function(*arguments)` in a new process, and print its result."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        print(executor.submit(function, *arguments).result(), flush=True)


if __name__ == "__main__":
    for step in sys.argv[1:] or ("write", *READERS, "cluster"):
        for n_cells in CELL_COUNTS:
            if step == "write":
                # Not in this process, whose peak RSS its later children would inherit.
                run_in_subprocess(write_atlas, n_cells)
            elif step == "cluster":
                run_in_subprocess(benchmark_dask_cluster, 1, n_cells)
                run_in_subprocess(benchmark_dask_cluster, 2, n_cells)
            else:
                run_in_subprocess(benchmark_single_process, step, n_cells)
