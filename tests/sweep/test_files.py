"""Files that other tools wrote, as their readers return them."""

import anndata
import numpy as np
import pytest

from umifit_testing.calls import CALLS, FLUCTUATION_CALLS, MOST_EXPRESSED_GENE, STANDALONE_CALLS, make_example_adata
from umifit_testing.support import get_data_path, to_dense

SLOW_CALLS = ["tl.fit_telegraph", "tl.differential_bursting"]  # these run on the four most expressed genes


def read_with_example_labels(name):
    """Read the data file `name`, and give it the `.obs` columns and the top gene's name that `CALLS` expects."""
    import scanpy

    path = get_data_path(f"formats/{name}")
    readers = {".h5": scanpy.io.read_10x_h5, ".h5ad": anndata.read_h5ad}
    adata = readers.get(path.suffix, scanpy.io.read_10x_mtx)(path)
    adata.obs = adata.obs.assign(
        **{column: np.resize(values, adata.n_obs) for column, values in make_example_adata().obs.items()}
    )
    adata.var["top"] = np.argsort(np.argsort(-to_dense(adata.X).sum(axis=0), kind="stable")) < 4
    top_gene = adata.var_names[to_dense(adata.X).sum(axis=0).argmax()]
    adata.var_names = [MOST_EXPRESSED_GENE if gene == top_gene else gene for gene in adata.var_names]
    return adata


# The readers warn about old files, and tests are skipped in a file of twelve cells with one count each.
@pytest.mark.filterwarnings("ignore:::anndata", "ignore:::scanpy", "ignore:Skipped", "ignore:Moving element")
@pytest.mark.filterwarnings("ignore:.*written without encoding metadata")
@pytest.mark.parametrize("file", ["10x_v3.h5", "10x_v3_mtx", "10x_v1.2.h5", "anndata_v0.7.8.h5ad"])
def test_every_call_runs_on_a_file_from_another_tool(file):
    adata = read_with_example_labels(file)
    counts = to_dense(adata.X)
    assay = adata[:, MOST_EXPRESSED_GENE].copy()
    # The two forms of the same 10x run differ only in how they store the counts.
    dependent_calls = [
        name for name in CALLS if name not in STANDALONE_CALLS and not (file.endswith("mtx") and name.startswith("pl."))
    ]
    for name in [*STANDALONE_CALLS, "tl.fit_nb", "tl.differential_expression", *dependent_calls]:
        call = CALLS[name]
        options = {"reference": adata, "min_cells": 1}
        if name in SLOW_CALLS:
            options["mask_var"] = "top"
        target = assay if name in [*FLUCTUATION_CALLS, "pl.fluctuation"] else adata
        call.call_function(target, **call.select_supported_options(options))
    np.testing.assert_array_equal(to_dense(adata.X), counts)
    np.testing.assert_allclose(
        adata.var["poisson_mean"].fillna(0), counts.sum(axis=0) / adata.obs["size_factors"].sum()
    )
    assert (adata.var["nb_status"] == np.where(counts.any(axis=0), "ok", "all_zero")).all()
    for values in (adata.layers["quantile_residuals"], adata.obsm["X_pca"], adata.obsm["mixture_posterior"]):
        assert np.isfinite(values).all()
