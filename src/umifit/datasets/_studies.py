"""Simulated studies with the layout of real ones, for the tutorials."""

from itertools import product
from typing import cast

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from umifit._core.storage.columns import get_annotation_frame
from umifit._core.utils.arrays import Floats, Seed, create_rng
from umifit._docs import add_shared_docs

from ._sampling import check_positive_sizes, sample_default_means
from ._simulated import simulate_nb

# By cell type: its fraction of the cells, and the fraction of its genes that respond to the stimulus.
_CELL_TYPE_RESPONSES = {"Monocyte": (0.3, 0.1), "T cell": (0.5, 0.02), "B cell": (0.2, 0.0)}

# By cell type: its fraction of the cells, the index of its vector of RNA means, and the antibodies that bind it.
_CELL_TYPE_PHENOTYPES = {
    "CD4 T": (0.3, 0, ("CD3", "CD4")),
    "CD8 T": (0.2, 0, ("CD3", "CD8")),
    "B": (0.15, 1, ("CD19", "HLA-DR")),
    "Resting monocyte": (0.25, 2, ("CD14", "HLA-DR")),
    "Activated monocyte": (0.1, 3, ("CD14", "HLA-DR")),
}
_N_RNA_TYPES = 4  # the two T cell types share their RNA means
_ANTIBODIES = ("CD3", "CD4", "CD8", "CD14", "CD19", "HLA-DR", "IgG1 control", "IgG2a control")


@add_shared_docs
def simulate_experiment(n_donors: int = 6, n_cells: int = 300, n_genes: int = 1000, *, rng: Seed = None) -> AnnData:
    """Simulate cells of three types, from a control and a stimulated sample of each donor.

    `.obs` has `donor`, `condition` (`"ctrl"` or `"stim"`) and `cell_type`. The stimulus changes about 10% of the genes
    in monocytes and 2% in T cells, by 2 to 8-fold, and none in B cells. Each gene's rate also varies by 30% between
    donors and by 15% between samples. The true effects are in `varm["true_log2FoldChange"]`, a table of genes ×
    cell types.

    Parameters
    ----------
    n_donors
        The number of donors.
    n_cells
        The number of cells in each sample, up to the rounding of each cell type's number.
    n_genes
        The number of genes.
    $rng

    Examples
    --------
    >>> import umifit as uf
    >>> uf.datasets.simulate_experiment(2, 10, 50).obs["cell_type"].value_counts().to_dict()
    {'T cell': 20, 'Monocyte': 12, 'B cell': 8}
    """
    check_positive_sizes(n_donors=n_donors, n_cells=n_cells, n_genes=n_genes)
    rng = create_rng(rng)
    type_means = _sample_cell_type_means(len(_CELL_TYPE_RESPONSES), n_genes, rng)
    shape = type_means.shape
    is_responsive = rng.random(shape) < [[gene_fraction] for _, gene_fraction in _CELL_TYPE_RESPONSES.values()]
    log2_fold_changes = np.where(is_responsive, rng.choice([-1, 1], shape) * rng.uniform(1, 3, shape), 0)
    donor_effects = rng.lognormal(0, 0.3, (n_donors, n_genes))
    populations = []
    for donor, condition in product(range(n_donors), ("ctrl", "stim")):
        for type_index, (cell_type, (cell_fraction, _)) in enumerate(_CELL_TYPE_RESPONSES.items()):
            mean = type_means[type_index] * donor_effects[donor] * rng.lognormal(0, 0.15, n_genes)
            if condition == "stim":
                mean *= 2 ** log2_fold_changes[type_index]
            labels = {"donor": f"donor_{donor + 1}", "condition": condition, "cell_type": cell_type}
            populations.append(_simulate_labeled_cells(cell_fraction * n_cells, mean, labels, rng))
    adata = _concatenate_populations(populations)
    adata.varm["true_log2FoldChange"] = pd.DataFrame(
        log2_fold_changes.T, index=adata.var_names, columns=list(_CELL_TYPE_RESPONSES)
    )
    return adata


@add_shared_docs
def simulate_citeseq(n_cells: int = 1000, n_genes: int = 500, *, rng: Seed = None) -> AnnData:
    """Simulate RNA and antibody counts of five cell types, which neither modality alone can distinguish.

    CD4 and CD8 T cells have the same RNA, and resting and activated monocytes the same proteins. RNA is in `X`, eight
    antibodies are in the table `obsm["protein"]`, and the true labels are in `obs["true_type"]`.

    Parameters
    ----------
    n_cells, n_genes
        The numbers of cells and genes, up to the rounding of each cell type's number.
    $rng

    Examples
    --------
    >>> import umifit as uf
    >>> uf.datasets.simulate_citeseq(100, 50).obsm["protein"].shape
    (100, 8)
    """
    check_positive_sizes(n_cells=n_cells, n_genes=n_genes)
    rng = create_rng(rng)
    rna_means = _sample_cell_type_means(_N_RNA_TYPES, n_genes, rng)
    background = rng.uniform(4, 12, len(_ANTIBODIES))
    populations = []
    for cell_type, (cell_fraction, rna_index, bound_antibodies) in _CELL_TYPE_PHENOTYPES.items():
        labels = {"true_type": cell_type}
        population = _simulate_labeled_cells(cell_fraction * n_cells, rna_means[rna_index], labels, rng)
        protein_means = background * np.where(np.isin(_ANTIBODIES, bound_antibodies), 12, 1)
        protein = simulate_nb(population.n_obs, len(_ANTIBODIES), mean=protein_means, rng=rng)
        protein_counts = cast(sparse.csr_matrix, protein.X).toarray()  # `X` is declared as any array type
        population.obsm["protein"] = pd.DataFrame(protein_counts, index=population.obs_names, columns=list(_ANTIBODIES))
        populations.append(population)
    return _concatenate_populations(populations)


def _sample_cell_type_means(n_types: int, n_genes: int, rng: np.random.Generator) -> Floats:
    """Draw mean counts (types × genes): a shared baseline, which each type multiplies by 4 in about 10% of genes."""
    return sample_default_means(n_genes, rng) * np.where(rng.random((n_types, n_genes)) < 0.1, 4, 1)


def _simulate_labeled_cells(n_cells: float, mean: Floats, labels: dict[str, str], rng: np.random.Generator) -> AnnData:
    """Simulate negative binomial counts with the gene means `mean` for `n_cells` cells, rounded and at least 1.

    `.obs` has a constant column for each entry of `labels` and, like a user's raw data, no size factors.
    """
    population = simulate_nb(max(round(n_cells), 1), len(mean), mean=mean, rng=rng)
    population.obs = pd.DataFrame(labels, index=population.obs_names)
    return population


def _concatenate_populations(populations: list[AnnData]) -> AnnData:
    """Concatenate `populations` along the cell axis, with unique cell names and categorical `.obs` columns."""
    adata = anndata.concat(populations, index_unique="-")
    adata.obs = get_annotation_frame(adata, "obs").astype("category")
    return adata
