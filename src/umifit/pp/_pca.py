"""`pp.pca`: principal components of the Pearson residuals."""

from dataclasses import replace

from anndata import AnnData

from umifit._core.fits.io.inputs import FitInputs, resolve_fit_inputs
from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.residuals import io as residuals_io
from umifit._core.residuals.pca import compute_principal_components, resolve_n_components
from umifit._core.residuals.pca_inputs import prepare_pca_inputs, replace_fit_dispersion
from umifit._core.residuals.variable_genes import DEFAULT_DISPERSION, MEAN_SQUARE_TOLERANCE
from umifit._core.storage import columns, keys, transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.columns import Mask
from umifit._core.storage.counts import require_complete_counts
from umifit._core.storage.schema import Params
from umifit._core.utils.arrays import Bools
from umifit._core.utils.validation import ClipOption, validate_clip, validate_dispersion, validate_positive_integer
from umifit._docs import add_shared_docs

from ._highly_variable_genes import N_TOP_GENES


@accept_accessors()
@add_shared_docs
def pca(
    adata: AnnData,
    n_comps: int = 50,
    *,
    model: str | None = None,
    dispersion: float | None = None,
    clip: ClipOption = "auto",
    layer: Key | None = None,
    size_factors: Key | None = keys.SIZE_FACTORS_KEY,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Compute the exact principal components of the Pearson residuals, without storing the residuals.

    Writes `obsm["X_pca"]`, `varm["PCs"]` (0 for the excluded genes) and `uns["pca"]` in scanpy's layout; under
    scanpy's preset `ScanpyV2Preview`, all three keys are `"pca"`. If no genes are marked as highly variable, it first
    selects 2,000 as :func:`highly_variable_genes` does, and stores that selection.

    Parameters
    ----------
    adata
        Raw counts, cells × genes, with no NaN.
    n_comps
        The number of components. It is reduced if there are too few cells or genes.
    model
        The key of a stored fit, which determines the cells, the layer and the size factors. Its groups or covariates
        are regressed out. By default the offset model: μ = size factor × Σ counts / Σ size factors.
    dispersion
        One φ for all genes; by default 0.01 for the offset model. With a Poisson or negative binomial `model`, it
        replaces the fitted dispersions, which absorb part of each gene's signal.
    $clip
    $layer
        Only for the offset model.
    $size_factors
        Only for the offset model.
    $mask_obs
        Only for the offset model. Cells that are excluded here, or by the fit, get NaN.
    mask_var
        The genes to use in place of the highly variable ones: a boolean array, or the name of a boolean `.var` column.
        Library sizes are still computed from all genes.
    key_added
        One key for `.obsm`, `.varm` and `.uns`, as in scanpy.
    $n_jobs
    $copy

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_nb(300, 40)
    >>> uf.pp.pca(adata, 5)
    >>> adata.obsm["X_pca"].shape, adata.varm["PCs"].shape
    ((300, 5), (40, 5))
    """
    n_comps = validate_positive_integer("n_comps", n_comps)
    clip_limit = validate_clip(clip)
    if dispersion is not None:
        dispersion = validate_dispersion(dispersion)
    elif model is None:
        dispersion = DEFAULT_DISPERSION
    transaction.validate_adata(adata, copy=copy)
    output_keys = residuals_io.resolve_pca_keys(adata, key_added)
    requested_genes = _resolve_requested_genes(adata, mask_var)
    fit, inputs = _resolve_inputs(adata, model, dispersion, layer, size_factors, mask_obs, mask_var, n_jobs)

    changes = inputs.size_factor_changes
    if requested_genes is None:
        changes |= residuals_io.select_genes_by_pearson_residuals(adata, inputs, N_TOP_GENES, dispersion, clip)
        requested_genes = changes.var[residuals_io.HIGHLY_VARIABLE_COLUMN]
    pca_inputs = prepare_pca_inputs(inputs, requested_genes, fit, dispersion, clip_limit)
    n_comps = resolve_n_components(n_comps, pca_inputs.counts)
    components = compute_principal_components(pca_inputs.counts, pca_inputs.residuals, n_comps)
    if components.total_variance <= MEAN_SQUARE_TOLERANCE:
        raise ValueError(
            "The residuals of the selected genes are the same in all cells. Check the selection in "
            "adata.var['highly_variable'], or mask_var."
        )

    params = _build_scanpy_params(mask_var, requested_genes)
    params |= {"model": model, "dispersion": dispersion, "clip": clip}
    params |= {"layer": inputs.params["layer"], "size_factors": inputs.params["size_factors"]}
    changes |= residuals_io.build_pca_changes(
        output_keys, inputs.cell_selection, pca_inputs.gene_mask, components, params
    )
    return transaction.apply_changes(adata, changes, copy=copy)


def _resolve_requested_genes(adata: AnnData, mask_var: Mask) -> Bools | None:
    """Return `mask_var` as a mask; without it the highly variable genes, or None if no gene is marked."""
    if mask_var is None:
        return residuals_io.get_highly_variable_mask(adata)
    return columns.resolve_mask(adata, "var", mask_var)


def _resolve_inputs(
    adata: AnnData,
    model: str | None,
    dispersion: float | None,
    layer: str | None,
    size_factors: str | None,
    mask_obs: Mask,
    mask_var: Mask,
    n_jobs: int | None,
) -> tuple[StoredFit | None, FitInputs]:
    """Resolve the arguments of :func:`pca` to the stored fit (None for the offset model) and the counts and cells.

    A `dispersion` replaces the fit's dispersions. Reading the returned counts raises ValueError at a NaN.
    """
    if model is None:
        fit = None
        inputs = resolve_fit_inputs(
            adata, layer=layer, size_factors=size_factors, mask_obs=mask_obs, mask_var=mask_var, n_jobs=n_jobs
        )
    else:
        fit, inputs = residuals_io.load_fit_with_inputs(adata, model, layer, size_factors, n_jobs)
        if mask_obs is not None:
            raise ValueError(
                f"mask_obs cannot be combined with model={model!r}, since that fit determines the cells. Pass mask_obs "
                "to the fit, not to the PCA."
            )
        if dispersion is not None:
            fit = replace_fit_dispersion(fit, dispersion)
    inputs = replace(inputs, counts=require_complete_counts(adata, inputs.counts, "PCA"))
    if len(inputs.cell_selection.cells) < 2:
        raise ValueError("PCA needs at least two cells with counts. Check how adata was filtered, and mask_obs.")
    return fit, inputs


def _build_scanpy_params(mask_var: Mask, requested_genes: Bools) -> Params:
    """Return the entries of `uns["pca"]["params"]` that scanpy defines; `requested_genes` is `mask_var` as a mask."""
    stored_mask: str | Bools
    match mask_var:
        case None:
            stored_mask = residuals_io.HIGHLY_VARIABLE_COLUMN
        case str():
            stored_mask = mask_var
        case _:
            stored_mask = requested_genes
    return {"zero_center": True, "use_highly_variable": mask_var is None, "mask_var": stored_mask}
