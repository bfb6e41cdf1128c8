"""`pp.residuals`: a dense layer of Pearson, deviance or quantile residuals."""

from anndata import AnnData

from umifit._core.fits.fit import fit_offset_model
from umifit._core.fits.io.inputs import resolve_fit_inputs
from umifit._core.models.base import Model
from umifit._core.residuals import io as residuals_io
from umifit._core.residuals.residuals import ResidualKind
from umifit._core.residuals.variable_genes import DEFAULT_DISPERSION
from umifit._core.storage import keys, transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.summaries.totals import compute_gene_totals
from umifit._core.utils.arrays import Seed
from umifit._core.utils.validation import ClipOption, validate_choice, validate_clip, validate_dispersion
from umifit._docs import add_shared_docs


@accept_accessors()
@add_shared_docs
def residuals(
    adata: AnnData,
    kind: ResidualKind = "pearson",
    *,
    model: str | None = None,
    dispersion: float | None = None,
    clip: ClipOption = "auto",
    layer: Key | None = None,
    size_factors: Key | None = keys.SIZE_FACTORS_KEY,
    key_added: str | None = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Compute the residual of every count.

    Writes the dense float32 `layers["<kind>_residuals"]`, which is a lazy Dask array if the counts are. Genes and cells
    with no counts get 0. Missing counts, and genes or cells that `model` did not fit, get NaN.

    Parameters
    ----------
    adata
        Raw counts, cells × genes.
    kind
        `"pearson"` is (y − μ) / sd. `"deviance"` is the signed square root of the deviance for the model's variance
        function. `"quantile"` is randomized, and standard normal at any mean if the model is correct.
    model
        The key of a stored fit, which determines the layer and the size factors. By default the offset model:
        μ = size factor × Σ counts / Σ size factors, with one `dispersion` for all genes.
    dispersion
        φ of the offset model; by default 0.01.
    clip
        The maximum absolute residual, or None for no limit. `"auto"` is √n for Pearson residuals of n cells with
        counts, and no limit for the other kinds.
    $layer
        Only for the offset model.
    $size_factors
        Only for the offset model.
    key_added
        The name of the layer to write, in place of the default.
    $rng
        Each draw for a quantile residual depends on the names of its cell and gene, and not on their order.
    $n_jobs
    $copy

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_nb(500, 20, dispersion=0.3)
    >>> uf.tl.fit_nb(adata)
    >>> uf.pp.residuals(adata, "quantile", model="nb")
    >>> round(float(adata.layers["quantile_residuals"].std()), 1)
    1.0
    """
    validate_choice("kind", kind, ("pearson", "deviance", "quantile"))
    clip_limit = validate_clip(clip)
    transaction.validate_adata(adata, copy=copy)
    key = keys.validate_key_name(keys.format_residuals_key(kind) if key_added is None else key_added)

    fitted_model: Model
    if model is None:
        dispersion = DEFAULT_DISPERSION if dispersion is None else validate_dispersion(dispersion)
        residuals_io.require_dense_layer_memory(adata, layer)
        inputs = resolve_fit_inputs(adata, layer=layer, size_factors=size_factors, n_jobs=n_jobs)
        fitted_model = fit_offset_model(inputs.counts, inputs.cell_selection.cells, dispersion)
    else:
        fit, inputs = residuals_io.load_fit_with_inputs(adata, model, layer, size_factors, n_jobs)
        if dispersion is not None:
            raise ValueError(
                f"dispersion={dispersion!r} cannot be combined with model={model!r}, since that fit determines the "
                "dispersions. Omit one of the two."
            )
        layer = fit.layer
        residuals_io.require_dense_layer_memory(adata, layer)
        fit.verify_gene_totals(compute_gene_totals(inputs.counts))
        fitted_model = fit.model
    if key == layer:
        raise ValueError(f"key_added={key!r} would overwrite the counts. Choose another name.")

    changes = residuals_io.build_residual_layer_changes(adata, key, inputs, fitted_model, kind, clip_limit, rng)
    return transaction.apply_changes(adata, inputs.size_factor_changes | changes, copy=copy)
