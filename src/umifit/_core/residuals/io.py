"""Highly variable genes, principal components and residual layers of an AnnData, under scanpy's keys."""

import os
import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.fits.io.inputs import CellSelection, FitInputs
from umifit._core.fits.io.storage import check_arguments_match_fit, load_fit
from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.models.base import Model
from umifit._core.size_factors.io import resolve_binomial_trials
from umifit._core.size_factors.provenance import MIN_SIZE_FACTOR_GENES
from umifit._core.storage import columns, feature_types, keys
from umifit._core.storage.columns import Mask
from umifit._core.storage.counts import get_counts, require_complete_counts
from umifit._core.storage.schema import Params
from umifit._core.storage.transaction import Changes
from umifit._core.utils.arrays import Bools, Seed
from umifit._core.utils.hashing import hash_names
from umifit._core.utils.memory import require_memory
from umifit._core.utils.ranking import rank_names
from umifit._core.utils.validation import ClipOption, validate_clip

from .pca import PrincipalComponents
from .residuals import ResidualKind, ResidualSpec
from .variable_genes import (
    DEFAULT_DISPERSION,
    VariabilityScores,
    compute_deviance_scores,
    compute_pearson_scores,
    select_top_genes,
)


class PcaKeys(NamedTuple):
    """The keys under which one PCA is stored."""

    obsm: str  # the scores
    varm: str  # the loadings
    uns: str  # the parameters and variances


HIGHLY_VARIABLE_COLUMN = "highly_variable"
RANK_COLUMN = "highly_variable_rank"
N_BATCHES_COLUMN = "highly_variable_nbatches"
INTERSECTION_COLUMN = "highly_variable_intersection"
MEANS_COLUMN = "means"
VARIANCES_COLUMN = "residual_variances"
DEVIANCES_COLUMN = "residual_deviances"
_STALE_SELECTION_COLUMNS = (DEVIANCES_COLUMN, "variances", "variances_norm", "dispersions", "dispersions_norm")
_V1_PCA_KEYS = PcaKeys("X_pca", "PCs", keys.PCA_KEY)
_V2_PCA_KEYS = PcaKeys("pca", "pca", keys.PCA_KEY)


def load_fit_with_inputs(
    adata: AnnData, key: str, layer: str | None, size_factors: str | None, n_jobs: int | None
) -> tuple[StoredFit, FitInputs]:
    """Load the fit stored under `key`, and rebuild the counts, cells and genes that it was fitted to.

    Raise ValueError if `layer` or `size_factors` conflicts with the fit's. The caller must check the counts with
    :meth:`StoredFit.verify_gene_totals`, so that it can choose which genes to read.
    """
    fit = load_fit(adata, key)
    check_arguments_match_fit(fit, layer, size_factors)
    counts = fit.get_counts(n_jobs, verify=False)
    return fit, FitInputs(counts, fit.cell_selection, fit.gene_mask, fit.record["params"], Changes())


def get_highly_variable_mask(adata: AnnData) -> Bools | None:
    """Return `var["highly_variable"]` as a mask, or None if the column is absent or marks no gene."""
    var = columns.get_annotation_frame(adata, "var")
    if HIGHLY_VARIABLE_COLUMN not in var:
        return None
    column = var[HIGHLY_VARIABLE_COLUMN]
    is_marked = column.astype(object).where(column.notna(), False)  # an outer join leaves missing values
    if not is_marked.isin([True, False]).all():
        raise ValueError(
            f"adata.var[{HIGHLY_VARIABLE_COLUMN!r}] must hold True or False. Run umifit.pp.highly_variable_genes again."
        )
    return is_marked.to_numpy(bool) if is_marked.any() else None


def select_genes_by_pearson_residuals(
    adata: AnnData, inputs: FitInputs, n_top_genes: int, dispersion: float | None, clip: ClipOption
) -> Changes:
    """Select the `n_top_genes` whose Pearson residuals vary most, and return the changes that store the selection.

    The residuals are those of the offset model with `dispersion` (by default DEFAULT_DISPERSION), and the groups of
    `inputs` are the batches. The counts of `inputs` must reject NaN.
    """
    if dispersion is None:
        dispersion = DEFAULT_DISPERSION
    scores = compute_pearson_scores(inputs.counts, inputs.cell_selection.cells, dispersion, validate_clip(clip))
    params = {
        "flavor": "pearson",
        "n_top_genes": n_top_genes,
        "batch_key": inputs.params["groupby"],
        "layer": inputs.params["layer"],
        "dispersion": dispersion,
        "clip": clip,
        "size_factors": inputs.params["size_factors"],
    }
    return _build_gene_selection_changes(adata, inputs.cell_selection, inputs.gene_mask, scores, params)


def select_genes_by_deviance(
    adata: AnnData,
    n_top_genes: int,
    *,
    batch_key: str | None,
    layer: str | None,
    mask_obs: Mask,
    mask_var: Mask,
    n_jobs: int | None,
) -> Changes:
    """Select the `n_top_genes` with the highest binomial deviance, and return the changes that store the selection.

    The library sizes are the numbers of trials. The keyword arguments are those of `pp.highly_variable_genes`.
    """
    counts = get_counts(adata, layer, n_jobs)
    obs_mask = columns.resolve_mask(adata, "obs", mask_obs)
    gene_mask = feature_types.resolve_feature_mask(adata, mask_var)
    trials = resolve_binomial_trials(adata, counts, layer, min_genes=MIN_SIZE_FACTOR_GENES)
    cell_selection = CellSelection.from_exposures(adata, obs_mask, trials, batch_key)
    counts = counts.select(cells=cell_selection.fitted_mask, genes=gene_mask)
    scores = compute_deviance_scores(require_complete_counts(adata, counts, "Gene selection"), cell_selection.cells)
    params = {"flavor": "deviance", "n_top_genes": n_top_genes, "batch_key": batch_key, "layer": layer}
    return _build_gene_selection_changes(adata, cell_selection, gene_mask, scores, params)


def _build_gene_selection_changes(
    adata: AnnData, cell_selection: CellSelection, gene_mask: Bools, scores: VariabilityScores, params: Params
) -> Changes:
    """Select the top genes by their `scores`, and return the changes that store them and remove any earlier selection.

    `scores` covers the genes in `gene_mask`, with the groups of `cell_selection` as batches. `params` is stored, and
    supplies `n_top_genes` and `flavor`.
    """
    selection = select_top_genes(scores, params["n_top_genes"], rank_names(adata.var_names[gene_mask]))
    cells = cell_selection.cells
    has_batches = cell_selection.group_labels is not None
    rank = _expand_by_mask(gene_mask, selection.rank, np.nan)
    n_batches = _expand_by_mask(gene_mask, selection.n_batches, 0)
    new_columns = {
        HIGHLY_VARIABLE_COLUMN: np.isfinite(rank),
        RANK_COLUMN: rank,
        MEANS_COLUMN: _expand_by_mask(gene_mask, scores.totals.sum(axis=0) / len(cells), np.nan),
        VARIANCES_COLUMN: _expand_by_mask(gene_mask, scores.batch_average, np.nan),
        N_BATCHES_COLUMN: n_batches if has_batches else None,
        INTERSECTION_COLUMN: n_batches == cells.n_groups if has_batches else None,
    }
    if params["flavor"] == "deviance":
        deviances = np.bincount(cells.group) @ scores.mean_squares
        new_columns[DEVIANCES_COLUMN] = _expand_by_mask(gene_mask, deviances, np.nan)
    had_selection = keys.HVG_KEY in adata.uns or HIGHLY_VARIABLE_COLUMN in columns.get_annotation_frame(adata, "var")
    removed_columns = dict.fromkeys(_STALE_SELECTION_COLUMNS if had_selection else ())
    record = {"flavor": params["flavor"], "params": params}
    return Changes(var=removed_columns | new_columns, uns={keys.HVG_KEY: record})


def load_gene_selection(adata: AnnData) -> tuple[str, pd.DataFrame]:
    """Return the stored selection's flavor, and a table of each gene's `mean`, `variance`, `selected` and `rank`.

    Raise KeyError unless the genes were selected by residuals, by umifit or by scanpy.
    """
    var = columns.get_annotation_frame(adata, "var")
    flavor = adata.uns.get(keys.HVG_KEY, {}).get("flavor")
    table_names = {
        MEANS_COLUMN: "mean",
        VARIANCES_COLUMN: "variance",
        HIGHLY_VARIABLE_COLUMN: "selected",
        RANK_COLUMN: "rank",
    }
    if flavor not in {"pearson", "deviance", "pearson_residuals"} or not set(table_names) <= set(var.columns):
        raise KeyError(
            "adata has no genes selected by Pearson residuals or deviance. Run umifit.pp.highly_variable_genes(adata) "
            "first."
        )
    return flavor, var[list(table_names)].rename(columns=table_names)


def resolve_pca_keys(adata: AnnData, key: str | None) -> list[PcaKeys]:
    """Return each set of keys to store a PCA under; raise if `key` would replace anything but an earlier PCA.

    Without `key`, they are the defaults of scanpy's current preset. An existing `X_pca` is always replaced, since
    `scanpy.pp.neighbors` reads it first under either preset.
    """
    if key is not None:
        key = keys.validate_output_key(adata.uns, key, keys.PCA_TYPE_KEY)
        return [PcaKeys(key, key, key)]
    if not _is_v2_preset():
        return [_V1_PCA_KEYS]
    return [_V1_PCA_KEYS, _V2_PCA_KEYS] if _V1_PCA_KEYS.obsm in adata.obsm else [_V2_PCA_KEYS]


def _is_v2_preset() -> bool:
    """Return whether scanpy's preset stores components under "pca", importing scanpy only if a preset can be set."""
    if "scanpy" not in sys.modules and "SCANPY_PRESET" not in os.environ:
        return False
    import scanpy

    return scanpy.settings.preset.pca.key_added is not None


def build_pca_changes(
    key_sets: list[PcaKeys],
    cell_selection: CellSelection,
    gene_mask: Bools,
    components: PrincipalComponents,
    params: Params,
) -> Changes:
    """Return the changes that store `components` and `params` under each of `key_sets`.

    Genes outside `gene_mask` get loadings of 0. Cells outside `cell_selection` get NaN, and its cells with no counts
    get the scores of residuals that are all 0.
    """
    scores = components.scores
    if not cell_selection.fitted_mask.all():
        scores = _expand_by_mask(cell_selection.fitted_mask, scores, np.nan)
        scores[cell_selection.obs_mask & ~cell_selection.fitted_mask] = components.zero_residual_scores
    variance_ratio = components.explained_variance / components.total_variance
    record = {"params": params, "variance": components.explained_variance, "variance_ratio": variance_ratio}
    return Changes(
        obsm={key_set.obsm: scores for key_set in key_sets},
        varm={key_set.varm: _expand_by_mask(gene_mask, components.loadings, 0) for key_set in key_sets},
        uns={key_set.uns: record for key_set in key_sets},
    )


def require_dense_layer_memory(adata: AnnData, layer: str | None) -> None:
    """Raise MemoryError if a dense float32 layer would not fit in memory, unless the counts in `layer` are lazy."""
    if not get_counts(adata, layer, None).is_lazy:
        require_memory(
            4 * adata.n_obs * adata.n_vars,
            f"A dense layer of residuals for {adata.n_obs:,} cells × {adata.n_vars:,} genes",
            "Store the size factors and subset the genes first, open the file with anndata.experimental.read_lazy for "
            "a lazy layer, or use umifit.pp.highly_variable_genes, umifit.pp.pca or umifit.tl.diagnose, which need no "
            "such matrix.",
        )


def build_residual_layer_changes(
    adata: AnnData, key: str, inputs: FitInputs, model: Model, kind: ResidualKind, clip: float | None, rng: Seed
) -> Changes:
    """Compute the residuals of `model` (groups × genes) for `inputs`, and return the change that sets `layers[key]`.

    A `clip` of None means √n for Pearson residuals of n cells, and no limit for the other kinds. `rng` and the names of
    the cells and genes seed quantile residuals.
    """
    cell_selection = inputs.cell_selection
    if clip is None:
        clip = np.sqrt(len(cell_selection.cells)) if kind == "pearson" else np.inf
    cell_hashes = hash_names(adata.obs_names[cell_selection.fitted_mask], rng)
    gene_hashes = hash_names(adata.var_names[inputs.gene_mask], rng)
    spec = ResidualSpec(model, cell_selection.cells, kind, float(clip), cell_hashes, gene_hashes)
    residuals = spec.to_layer(inputs.counts, cell_selection.obs_mask, cell_selection.fitted_mask, inputs.gene_mask)
    return Changes(layers={key: residuals})


def _expand_by_mask(mask: Bools, values: np.ndarray, fill_value: float) -> np.ndarray:
    """Return an array with the rows of `values` where `mask` is True, and `fill_value` in the other rows."""
    expanded = np.full((len(mask), *values.shape[1:]), fill_value, dtype=values.dtype)
    expanded[mask] = values
    return expanded
