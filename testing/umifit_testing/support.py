"""Data sets and assertions that many tests use."""

import copy
import os
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import umifit as uf

DATA_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"
REFERENCE_OUTPUTS_DIRECTORY = Path(__file__).parents[2] / "tests" / "reference_outputs"


def get_data_path(name):
    """Return the path of the real data file `name`, which is not part of the repository.

    If it is absent, skip the current test, or fail it if `UMIFIT_REQUIRE_DATA` is set.
    """
    path = DATA_DIRECTORY / name
    if not path.exists():
        message = f"{name} is not in {DATA_DIRECTORY}"
        if os.environ.get("UMIFIT_REQUIRE_DATA"):
            pytest.fail(message)
        pytest.skip(message)
    return path


def read_dataset(name):
    """Read `<name>.h5ad` from the data directory into memory; see `get_data_path` if it is absent."""
    return anndata.read_h5ad(get_data_path(f"{name}.h5ad"))


def to_dense(matrix):
    """Return a float64 NumPy copy of a sparse or dense matrix."""
    return np.array(matrix.toarray() if sparse.issparse(matrix) else matrix, dtype=np.float64)


def make_adata(counts, exposure=None):
    """Return an AnnData of `counts`, with `exposure` as `obs["size_factors"]` if it is given."""
    adata = anndata.AnnData(counts)
    if exposure is not None:
        adata.obs["size_factors"] = np.asarray(exposure, dtype=np.float64)
    return adata


def make_small_adata(n_cells=150, n_genes=24, rng=0):
    """Return negative binomial counts without size factors, with three groups in `obs["type"]`."""
    adata = uf.datasets.simulate_nb(n_cells, n_genes, mean=np.geomspace(0.1, 15, n_genes), dispersion=0.5, rng=rng)
    adata.obs = pd.DataFrame({"type": np.resize(["B", "T/NK", "é +"], n_cells)}, index=adata.obs_names)
    return adata


def run_fits_and_diagnostics(adata, **options):
    """Annotate and return `adata` with four models, fitted with `options` and diagnosed, and NB quantile residuals."""
    for model in ("poisson", "nb", "zinb", "telegraph"):
        getattr(uf.tl, f"fit_{model}")(adata, **options)
        uf.tl.diagnose(adata, model)
    uf.pp.residuals(adata, "quantile", model="nb")
    return adata


def assert_annotations_close(actual, expected):
    """Assert that two AnnData objects have the same `.obs`, `.var` and quantile residuals, up to rounding.

    Telegraph and zero-inflated estimates and p-values get a looser tolerance, since those likelihoods are nearly flat.
    """
    for actual_table, expected_table in ((actual.var, expected.var), (actual.obs, expected.obs)):
        assert list(actual_table.columns) == list(expected_table.columns)
        for name in actual_table.columns:
            if pd.api.types.is_float_dtype(actual_table[name]):
                is_flat = name.startswith(("telegraph", "zinb")) and not name.endswith("loglik")
                tolerance = {"rtol": 5e-3, "atol": 1e-4} if is_flat else {"rtol": 1e-6, "atol": 1e-7}
                np.testing.assert_allclose(actual_table[name], expected_table[name], **tolerance, err_msg=name)
            else:
                assert actual_table[name].astype(str).tolist() == expected_table[name].astype(str).tolist(), name
    if "quantile_residuals" in expected.layers:
        np.testing.assert_allclose(
            actual.layers["quantile_residuals"], expected.layers["quantile_residuals"], atol=1e-5
        )


def capture_annotation_state(adata):
    """Return a snapshot of the annotations of `adata`, which equals a later one only if none has changed."""
    arrays = {name: np.asarray(values).tobytes() for name, values in [*adata.varm.items(), *adata.obsm.items()]}
    return adata.obs.to_csv(), adata.var.to_csv(), arrays, repr(copy.deepcopy(dict(adata.uns))), set(adata.layers)
