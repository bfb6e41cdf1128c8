"""References from labeled cells, a fitted mixture or a table of rates, aligned by name with the cells to classify."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.storage import columns
from umifit._core.storage.containers import MultimodalData, cast_to_anndata
from umifit._core.storage.records import load_record
from umifit._core.storage.transaction import is_mudata
from umifit._core.utils.arrays import Floats, Ints, Seed, create_rng
from umifit._core.utils.messages import format_truncated_list
from umifit._core.utils.validation import validate_dispersion
from umifit._mixture.block_data import BlockData
from umifit._mixture.components import ComponentParameters, DispersionMode
from umifit._mixture.fit import fit_reference
from umifit._mixture.model import BlockFit, ReferenceModel

from . import storage
from .alignment import (
    AlignedReference,
    ClassificationQuery,
    align_reference,
    match_blocks,
    match_feature_names,
    validate_feature_overlap,
)
from .block_locations import locate_blocks, validate_multimodal_target
from .inputs import read_block_data, require_nonempty_blocks
from .settings import DEFAULT_LIKELIHOOD, BlockSettings, PerBlock, is_finite_and_nonnegative

type Reference = MultimodalData | pd.DataFrame
type TableDispersion = float | Sequence[float] | np.ndarray | pd.Series | pd.DataFrame
type ReferenceDispersion = PerBlock[DispersionMode] | TableDispersion | None
type ClassPrior = str | Sequence[float] | Mapping[Any, float] | np.ndarray | pd.Series | None


def build_reference(
    query: ClassificationQuery,
    reference: Reference,
    *,
    groupby: str | None,
    mixture_key: str,
    dispersion: ReferenceDispersion,
    rng: Seed,
) -> AlignedReference:
    """Validate the arguments of `tl.classify` for this kind of `reference`, and return it aligned with `query`.

    `dispersion` is the user's argument, which replaces that of `query.settings`.
    """
    if isinstance(reference, pd.DataFrame):
        if groupby is not None:
            raise ValueError(
                f"groupby={groupby!r} needs reference cells. A table of rates has its labels as its index."
            )
        _reject_fitting_arguments(query.settings, dispersion=None)
        return _build_reference_from_rates(query, reference, dispersion)
    if not (isinstance(reference, AnnData) or is_mudata(reference)):
        raise TypeError(f"reference must be an AnnData, a MuData or a DataFrame, not a {type(reference).__name__}.")
    validate_multimodal_target(reference, copy=False)
    if groupby is None:
        _reject_fitting_arguments(query.settings, dispersion)
        if not storage.has_mixture(reference, mixture_key):
            raise ValueError(
                f"The reference has no mixture {mixture_key!r}. Pass groupby= to name its column of labels."
            )
        return _build_reference_from_mixture(query, reference, mixture_key)
    if dispersion is not None:
        query = replace(query, settings=replace(query.settings, dispersion=dispersion))
    return _build_reference_from_labels(query, reference, groupby, rng)


def resolve_class_prior(prior: ClassPrior, labels: np.ndarray, default: Floats) -> Floats:
    """Validate `prior`, and return it as probabilities in the order of `labels`; `default` if it is None."""
    if prior is None:
        return default
    if isinstance(prior, str):
        weights = np.ones(len(labels) if prior == "uniform" else 0)
    elif isinstance(prior, Mapping | pd.Series):
        weights = np.asarray(pd.Series(prior).rename(str).reindex(labels.astype(str)), dtype=np.float64)
    else:
        weights = np.asarray(prior, dtype=np.float64)
    if weights.shape != labels.shape or not is_finite_and_nonnegative(weights) or not weights.any():
        raise ValueError(
            'prior must be "uniform", or have a finite, non-negative number, not all 0, for each of the classes '
            f"{format_truncated_list(labels.tolist())}."
        )
    return weights / weights.sum()


def _reject_fitting_arguments(settings: BlockSettings, dispersion: ReferenceDispersion) -> None:
    """Raise a ValueError if `likelihood`, `mask_var` or `dispersion` is set, for a reference that is already fitted."""
    if settings.likelihood != DEFAULT_LIKELIHOOD or settings.mask_var is not None or dispersion is not None:
        raise ValueError(
            "Without groupby=, the reference is already fitted. Omit likelihood= and mask_var=, and for a mixture also "
            "dispersion=."
        )


def _build_reference_from_labels(
    query: ClassificationQuery, data: MultimodalData, groupby: str, rng: Seed
) -> AlignedReference:
    """Fit a component to each class of `data.obs[groupby]`, on the blocks and features that `query` has too."""
    remedy = f"Exclude them: reference[reference.obs[{groupby!r}].notna()]."
    columns.validate_labels(cast_to_anndata(data), groupby, None, remedy=remedy, owner="reference")
    # If only one of the two objects has the layer, the other is read from `X`.
    layer = query.layer
    if isinstance(data, AnnData) and layer not in data.layers:
        layer = None
    if layer is not None and isinstance(query.data, AnnData) and layer not in query.data.layers:
        query = replace(query, layer=None)

    locations = locate_blocks(data, query.block_names, layer)
    block_names = [location.name for location in locations]
    query.settings.validate_block_names(block_names)
    query_locations = match_blocks(block_names, locate_blocks(query.data, query.block_names, query.layer))
    shared_locations = [locations[index] for index in query_locations]
    all_cells = np.ones(data.n_obs, dtype=bool)
    try:
        block_data, _ = read_block_data(data, shared_locations, query.settings, all_cells, query.n_jobs)
    except ValueError as error:
        raise ValueError(f"In the reference: {error}") from None
    require_nonempty_blocks(block_data)
    features = [
        _select_shared_features(block, location.feature_names)
        for block, location in zip(block_data, query_locations.values(), strict=True)
    ]

    has_any_block = np.any([block.exposure for block in block_data], axis=0)
    class_codes = np.zeros(data.n_obs, dtype=np.int64)
    class_codes[has_any_block], labels = columns.encode_group_labels(cast_to_anndata(data), groupby, has_any_block)
    reference = fit_reference(block_data, features, class_codes, create_rng(rng))
    return align_reference(query, reference, labels, list(query_locations.values()))


def _select_shared_features(block: BlockData, query_names: pd.Index) -> Ints:
    """Return the features of a reference block that are in its mask and in `query_names`, in hash order.

    Raises a ValueError if the overlap is too small.
    """
    mask = np.ones(len(block.feature_names), dtype=bool) if block.feature_mask is None else block.feature_mask
    is_shared = match_feature_names(block.feature_names, query_names) >= 0
    reference_count = block.get_reference_counts()
    validate_feature_overlap(block.name, block.feature_names[mask], is_shared[mask], reference_count[mask], query_names)
    return block.order_features_by_hash(mask & is_shared)


def _build_reference_from_mixture(query: ClassificationQuery, data: MultimodalData, key: str) -> AlignedReference:
    """Load the mixture `data.uns[key]`, restricted to the blocks of `query`; by default those it was fitted with."""
    reference, labels = storage.load_mixture(data, key)
    fitted_blocks = load_record(data.uns, key)["params"]["blocks"]
    requested_blocks = query.block_names
    if requested_blocks is None and fitted_blocks is not None:
        requested_blocks = list(fitted_blocks)
    block_names = [block.name for block in reference.blocks]
    query_locations = match_blocks(block_names, locate_blocks(query.data, requested_blocks, query.layer))
    query.settings.validate_block_names(block_names)
    reference = replace(reference, blocks=[reference.blocks[index] for index in query_locations])
    return align_reference(query, reference, labels, list(query_locations.values()))


def _build_reference_from_rates(
    query: ClassificationQuery, rates: pd.DataFrame, dispersion: ReferenceDispersion
) -> AlignedReference:
    """Use `rates` (classes, genes) as the components, with a uniform prior and the query's exposures unscaled.

    Each column is assigned to the block of `query` that has its gene.
    """
    mean = rates.to_numpy(np.float64, na_value=np.nan)
    if rates.empty or not rates.index.is_unique or not is_finite_and_nonnegative(mean):
        raise ValueError(
            "A table of rates needs one uniquely named row of finite, non-negative numbers for each class."
        )
    components = ComponentParameters(mean, _resolve_table_dispersion(rates, dispersion), np.zeros_like(mean))
    locations = locate_blocks(query.data, query.block_names, query.layer)
    query.settings.validate_block_names([location.name for location in locations])
    gene_names = rates.columns.astype(str)
    query_names = locations[0].feature_names.append([location.feature_names for location in locations[1:]])
    query_index = match_feature_names(gene_names, query_names)
    validate_feature_overlap("rates", gene_names, query_index >= 0, mean.sum(axis=0), query_names)

    block_fits = []
    query_features = []
    shared_locations = []
    offset = 0  # of the block's features in `query_names`
    for location in locations:
        n_features = len(location.feature_names)
        genes = np.flatnonzero((query_index >= offset) & (query_index < offset + n_features))
        if len(genes):
            block_fit = BlockFit(
                name=location.name,
                is_gaussian=False,
                feature_names=gene_names,
                exposure_method="column",
                reference_count=mean.mean(axis=0),
                feature_indices=genes,
                components=components.select_features(genes),
                weight=1.0,
            )
            block_fits.append(block_fit)
            query_features.append(query_index[genes] - offset)
            shared_locations.append(location)
        offset += n_features
    query_blocks, changes = query.read_blocks(shared_locations, BlockSettings(size_factors=query.settings.size_factors))

    labels = np.array(rates.index.tolist())
    if labels.dtype.kind not in "biuf":  # only numbers and strings can be saved
        labels = labels.astype(str).astype(object)
    reference = ReferenceModel(block_fits, np.full(len(mean), 1 / len(mean)))
    return AlignedReference(reference, labels, query_blocks, query_features, changes)


def _resolve_table_dispersion(rates: pd.DataFrame, dispersion: ReferenceDispersion) -> Floats:
    """Validate `dispersion`, and return it as (1 or classes, genes) in the order of the table `rates`."""
    if dispersion is None:
        raise ValueError("A table of rates needs dispersion=: 0 for Poisson counts, a number, or a Series by gene.")
    if isinstance(dispersion, pd.DataFrame):
        dispersion = dispersion.reindex_like(rates)
    elif isinstance(dispersion, pd.Series):
        dispersion = dispersion.reindex(rates.columns)
    if np.asarray(dispersion).ndim == 0:
        return np.full((1, rates.shape[1]), validate_dispersion(dispersion))
    values = np.atleast_2d(np.asarray(dispersion, dtype=np.float64))
    if values.shape not in {rates.shape, (1, rates.shape[1])} or not is_finite_and_nonnegative(values):
        raise ValueError("dispersion must have a finite, non-negative number for each gene of the table of rates.")
    return values
