"""`pp.highly_variable_genes`: gene selection by Pearson residuals or by deviance."""

from dataclasses import replace
from typing import Literal

from anndata import AnnData

from umifit._core.fits.io.inputs import resolve_fit_inputs
from umifit._core.residuals import io as residuals_io
from umifit._core.storage import columns, keys, transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.columns import Mask
from umifit._core.storage.counts import require_complete_counts
from umifit._core.utils.validation import (
    ClipOption,
    validate_choice,
    validate_clip,
    validate_dispersion,
    validate_positive_integer,
)
from umifit._docs import add_shared_docs

N_TOP_GENES = 2000


@accept_accessors()
@add_shared_docs
def highly_variable_genes(
    adata: AnnData,
    n_top_genes: int = N_TOP_GENES,
    *,
    flavor: Literal["pearson", "deviance"] = "pearson",
    dispersion: float | None = None,
    batch_key: Key | None = None,
    clip: ClipOption = "auto",
    layer: Key | None = None,
    size_factors: Key | None = keys.SIZE_FACTORS_KEY,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Mark the genes that deviate most from a constant fraction of each cell's counts.

    Writes `var["highly_variable"]`, `["highly_variable_rank"]` (from 0, and NaN for the other genes),
    `["residual_variances"]`, `["means"]` and `uns["hvg"]`; with `batch_key`, also `var["highly_variable_nbatches"]` and
    `["highly_variable_intersection"]`. The columns of any earlier selection, including scanpy's, are removed.

    Parameters
    ----------
    adata
        Raw counts, cells × genes, with no NaN.
    n_top_genes
        The number of genes to mark. Genes that do not vary at all, such as those with no counts, are never marked.
    flavor
        `"pearson"` ranks by the variance of the Pearson residuals of the offset model. `"deviance"` ranks by the
        binomial deviance of the counts out of each cell's library size, which it writes to
        `var["residual_deviances"]`; `"residual_variances"` is then the deviance per cell. `dispersion`, `clip` and
        `size_factors` apply only to `"pearson"`.
    dispersion
        φ of the offset model; by default 0.01.
    batch_key
        An `.obs` column of batches. Genes are scored within each, and ranked by the number of batches in which they are
        among the top genes, then by their median rank in those. `"residual_variances"` is the mean over batches.
    $clip
        With `batch_key`, n is counted within each batch.
    $layer
    $size_factors
    $mask_obs
    $mask_var
        Library sizes are still computed from all genes.
    $n_jobs
    $copy

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_nb(500, 20, mean=5, dispersion=[0.01] * 18 + [1, 2])
    >>> uf.pp.highly_variable_genes(adata, 2)
    >>> adata.var["highly_variable_rank"].dropna().to_dict()
    {'gene_18': 1.0, 'gene_19': 0.0}
    """
    validate_choice("flavor", flavor, ("pearson", "deviance"))
    n_top_genes = validate_positive_integer("n_top_genes", n_top_genes)
    clip_limit = validate_clip(clip)
    has_pearson_options = dispersion is not None or clip_limit is not None or size_factors != keys.SIZE_FACTORS_KEY
    if flavor == "deviance" and has_pearson_options:
        raise ValueError(
            'dispersion, clip and size_factors apply only to flavor="pearson"; flavor="deviance" uses the library '
            "sizes. Omit them."
        )
    transaction.validate_adata(adata, copy=copy)
    if batch_key is not None:
        columns.get_column(adata, "obs", batch_key, "batch_key")  # so that an error names batch_key, not groupby

    if flavor == "pearson":
        dispersion = None if dispersion is None else validate_dispersion(dispersion)
        inputs = resolve_fit_inputs(
            adata,
            layer=layer,
            size_factors=size_factors,
            groupby=batch_key,
            mask_obs=mask_obs,
            mask_var=mask_var,
            n_jobs=n_jobs,
        )
        inputs = replace(inputs, counts=require_complete_counts(adata, inputs.counts, "Gene selection"))
        changes = residuals_io.select_genes_by_pearson_residuals(adata, inputs, n_top_genes, dispersion, clip)
        changes = inputs.size_factor_changes | changes
    else:
        changes = residuals_io.select_genes_by_deviance(
            adata, n_top_genes, batch_key=batch_key, layer=layer, mask_obs=mask_obs, mask_var=mask_var, n_jobs=n_jobs
        )
    return transaction.apply_changes(adata, changes, copy=copy)
