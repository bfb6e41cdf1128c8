"""Classification of cells with a reference."""

from collections.abc import Mapping

from umifit._core.storage import columns, keys, transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.columns import Mask
from umifit._core.storage.containers import MultimodalData, cast_to_anndata
from umifit._core.utils.arrays import Seed
from umifit._docs import add_shared_docs
from umifit._mixture.classification import classify_cells
from umifit._mixture.io import storage
from umifit._mixture.io.alignment import ClassificationQuery
from umifit._mixture.io.block_locations import BlockNames, validate_multimodal_target
from umifit._mixture.io.references import (
    ClassPrior,
    Reference,
    ReferenceDispersion,
    build_reference,
    resolve_class_prior,
)
from umifit._mixture.io.settings import BlockSettings


@accept_accessors()
@add_shared_docs
def classify(
    adata: MultimodalData,
    reference: Reference,
    *,
    groupby: Key | None = None,
    blocks: BlockNames = None,
    dispersion: ReferenceDispersion = None,
    prior: ClassPrior = None,
    likelihood: str | Mapping[str, str] = "nb",
    model: str = storage.DEFAULT_MIXTURE_KEY,
    size_factors: Key | Mapping[Key, Key | None] | None = keys.SIZE_FACTORS_KEY,
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask | Mapping[str, Mask] = None,
    key_added: str = storage.DEFAULT_PREDICTION_KEY,
    rng: Seed = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> MultimodalData | None:
    """Assign cells to the classes of a reference by the likelihood of their counts. Features are matched by name.

    Writes `obs["predicted"]`, `obs["predicted_confidence"]`, and `obs["predicted_outlier"]`, which flags cells that are
    atypical of their class. With columns in the order of the categories, it also writes `obsm["predicted_posterior"]`,
    the log-likelihoods `obsm["predicted_loglik"]`, and each block's in `obsm["predicted_loglik_<block>"]`.

    Parameters
    ----------
    adata
        The cells to classify, as an AnnData or a MuData.
    reference
        With `groupby`, labeled cells, on which the posterior is calibrated by cross-validation. Without it, an object
        with a fitted :func:`mixture`. In both cases, size factors are put on the reference's scale. Or a DataFrame of
        rates (classes × genes), which uses the size factors unscaled and gives the uncalibrated Bayes posterior.
    groupby
        The reference's `.obs` column of labels.
    blocks
        The modalities to use, named as for :func:`mixture`. For a fitted mixture, by default those it was fitted on.
    dispersion
        For labeled cells, `"gene"` (the default), `"shared"`, `"cluster"`, a number, or a dict of those by block. A
        table of rates needs a number, a Series by gene, or a DataFrame with the same rows and columns.
    prior
        `"uniform"`, or a number for each class, in order or by label. By default the reference's class proportions.
    likelihood
        For labeled cells, `"nb"`, `"poisson"`, `"gaussian"`, or a dict of those by block.
    model
        The key of the reference's mixture.
    size_factors
        The `.obs` column of size factors, None for equal ones, or a dict of those by block, with the defaults of
        :func:`mixture`. It applies to a labeled reference too.
    layer
        The layer of raw counts; by default `X`. If only one of `adata` and a labeled reference has the layer, the
        other's `X` is used.
    mask_obs
        The cells to classify: a boolean array, or the name of a boolean `.obs` column. The others get no label.
    mask_var
        For labeled cells, the reference's features to use: a boolean array, the name of a boolean `.var` column, or a
        dict of those by block. By default all shared features.
    key_added
        Replaces the prefix `predicted` of the stored keys.
    $rng
    $n_jobs
    $copy

    Examples
    --------
    >>> import anndata, numpy as np, pandas as pd, umifit as uf
    >>> cell = anndata.AnnData(np.array([[8, 1]]))
    >>> rates = pd.DataFrame([[4, 2], [8, 1]], index=["A", "B"], columns=cell.var_names)
    >>> uf.tl.classify(cell, rates, dispersion=0.5, size_factors=None)
    >>> cell.obs["predicted"].item(), round(cell.obs["predicted_confidence"].item(), 3)
    ('B', 0.647)
    """
    validate_multimodal_target(adata, copy=copy)
    key = keys.validate_output_key(adata.uns, key_added, keys.PREDICTION_TYPE_KEY)
    obs_mask = columns.resolve_mask(cast_to_anndata(adata), "obs", mask_obs)
    settings = BlockSettings(likelihood=likelihood, size_factors=size_factors, mask_var=mask_var)
    query = ClassificationQuery(adata, blocks, layer, settings, obs_mask, n_jobs)
    aligned = build_reference(query, reference, groupby=groupby, mixture_key=model, dispersion=dispersion, rng=rng)
    class_prior = resolve_class_prior(prior, aligned.class_labels, aligned.reference.mixing_weights)

    classification = classify_cells(
        aligned.reference, aligned.query_blocks, aligned.query_feature_indices, obs_mask, class_prior
    )

    changes = storage.build_prediction_changes(
        adata, key, aligned.reference, aligned.class_labels, classification, obs_mask, class_prior
    )
    return transaction.apply_changes(cast_to_anndata(adata), aligned.size_factor_changes | changes, copy=copy)
