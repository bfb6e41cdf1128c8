"""Save one result of every kind, in a file that later releases must open and plot.

python tests/saved/make.py
"""

from pathlib import Path

import numpy as np

import umifit as uf


def make_annotated_adata():
    """Return a small AnnData with one stored result of every kind."""
    adata = uf.datasets.simulate_experiment(3, 30, 24)
    assay = uf.datasets.simulate_fluctuation(adata.n_obs * adata.n_vars, m=3)
    adata.layers["mutants"] = assay["mutants"].to_numpy(np.int32).reshape(adata.shape)

    uf.pp.size_factors(adata)
    uf.pp.highly_variable_genes(adata, 10)
    uf.pp.pca(adata, 3)
    for family in ("poisson", "binomial", "nb", "zinb", "telegraph"):
        getattr(uf.tl, f"fit_{family}")(adata)
    uf.tl.compare_models(adata)
    uf.tl.fit_nb(adata, groupby="cell_type", key_added="grouped")
    uf.tl.fit_nb(adata, design="~ condition", mask_obs=adata.obs["cell_type"] == "T cell", key_added="regression")
    for model in ("nb", "telegraph"):
        uf.tl.diagnose(adata, model, groupby="donor")

    contrast = ("condition", "stim", "ctrl")
    uf.tl.differential_expression(
        adata, "~ donor + condition", contrast, sample_key=["donor", "condition"], groupby="cell_type", shrink=True
    )
    uf.tl.differential_bursting(adata, contrast, sample_key=None)
    uf.tl.mixture(adata)
    uf.tl.fit_fluctuation(adata, layer="mutants", groupby=[], final_cells=1e9)
    uf.tl.differential_mutation(adata, "~ condition", contrast, layer="mutants", final_cells="equal")
    return adata


if __name__ == "__main__":
    path = Path(__file__).with_name(f"umifit_{uf.__version__}.h5ad")
    make_annotated_adata().write_h5ad(path)
    print(f"Wrote {path} ({path.stat().st_size / 1000:,.0f} kB)")
