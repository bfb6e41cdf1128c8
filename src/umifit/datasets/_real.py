"""Real data sets: blood cells through scanpy, and Luria and Delbrück's fluctuation assays."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from umifit._fluctuation.io import keys

# By experiment: the final number of cells per culture, the plated fraction, and each culture's mutant count.
_LURIA_TABLE_2 = {
    "11": (4e10, 0.005, (30, 10, 40, 45, 183, 12, 173, 23, 57, 51)),
    "16": (5.6e8, 0.4, (1, 0, 3, 0, 0, 5, 0, 5, 0, 6, 107, 0, 0, 0, 1, 0, 0, 64, 0, 35)),
    "17": (5e8, 0.4, (1, 0, 0, 7, 0, 303, 0, 0, 3, 48, 1, 4)),
    "21a": (1.1e8, 0.25, (0, 0, 0, 0, 8, 1, 0, 1, 0, 15, 0, 0, 19, 0, 0, 17, 11, 0, 0)),
}


def pbmc700() -> AnnData:
    """Load the UMI counts of 765 variable genes in 700 blood cells, with no download.

    They are the counts of scanpy's `pbmc68k_reduced`, a part of 10x Genomics' 68k PBMC data (Zheng et al.
    2017). `obs["n_counts"]` is each cell's library size over all genes. `obs["bulk_labels"]` holds the authors' cell
    types, and `obs["cell_type"]` the same under a more usual name.

    Examples
    --------
    >>> import umifit as uf
    >>> uf.datasets.pbmc700().shape
    (700, 765)
    """
    import scanpy

    source = scanpy.datasets.pbmc68k_reduced()
    obs = source.obs[["bulk_labels", "n_counts", "percent_mito", "phase"]].assign(cell_type=source.obs["bulk_labels"])
    counts = sparse.csr_matrix(source.layers["counts"], dtype=np.float32)
    # The key depends on scanpy's preset.
    umap = {key: source.obsm[key] for key in ("X_umap", "umap") if key in source.obsm}
    return AnnData(counts, obs=obs, var=source.var[[]], obsm=umap)


def pbmc3k() -> AnnData:
    """Load 10x Genomics' 2,700 blood cells × 32,738 genes, which scanpy downloads (6 MB) and caches.

    Examples
    --------
    >>> import umifit as uf
    >>> uf.datasets.pbmc3k().shape  # doctest: +SKIP
    (2700, 32738)
    """
    import scanpy

    return scanpy.datasets.pbmc3k()


def luria1943() -> pd.DataFrame:
    """Load counts of phage-resistant colonies in parallel *E. coli* cultures, for :func:`umifit.tl.fit_fluctuation`.

    These are four experiments from Table 2 of Luria and Delbrück (1943), Genetics 28:491, as others have transcribed
    it. There is a row for each culture, with `assay`, `mutants`, `plating` and `final_cells`.

    Examples
    --------
    >>> import umifit as uf
    >>> uf.datasets.luria1943().groupby("assay").size().to_dict()
    {'experiment 11': 10, 'experiment 16': 20, 'experiment 17': 12, 'experiment 21a': 19}
    """
    rows = [
        (f"experiment {name}", mutant_count, plating, final_cells)
        for name, (final_cells, plating, mutant_counts) in _LURIA_TABLE_2.items()
        for mutant_count in mutant_counts
    ]
    return pd.DataFrame(
        rows, columns=[keys.ASSAY_COLUMN, keys.MUTANTS_COLUMN, keys.PLATING_COLUMN, keys.FINAL_CELLS_COLUMN]
    )
