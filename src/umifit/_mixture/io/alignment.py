"""The alignment of a reference with the query cells: matching blocks and features by name, and scaling exposures."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from umifit._core.size_factors.estimators import estimate_median_exposures
from umifit._core.storage import keys
from umifit._core.storage.containers import MultimodalData
from umifit._core.storage.transaction import Changes
from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.messages import format_truncated_list
from umifit._mixture.block_data import BlockData
from umifit._mixture.model import BlockFit, ReferenceModel

from .block_locations import BlockLocation, BlockNames
from .inputs import read_block_data
from .settings import BlockSettings

_MIN_FEATURE_OVERLAP = 0.5  # the fraction of the reference's features, or else of its counts, that a query must have


@dataclass(frozen=True)
class ClassificationQuery:
    """The cells to classify, and the user's arguments for reading them."""

    data: MultimodalData
    block_names: BlockNames
    layer: str | None
    settings: BlockSettings
    obs_mask: Bools  # (cells,)
    n_jobs: int | None

    def read_blocks(self, locations: list[BlockLocation], settings: BlockSettings) -> tuple[list[BlockData], Changes]:
        """Return the query's blocks at `locations`, and the changes that store any size factors computed for them."""
        return read_block_data(self.data, locations, settings, self.obs_mask, self.n_jobs)


@dataclass(frozen=True)
class AlignedReference:
    """A reference restricted to the features that the query has, and the query's blocks on the reference's scale."""

    reference: ReferenceModel
    class_labels: np.ndarray  # (classes,)
    query_blocks: list[BlockData]  # one for each block of `reference`
    query_feature_indices: list[Ints]  # by block: the query's feature for each column of the components
    size_factor_changes: Changes  # stores default size factors that were computed for the query


def match_blocks(reference_names: list[str], query_locations: list[BlockLocation]) -> dict[int, BlockLocation]:
    """Map the index of each reference block to the query's block of the same name, if there is one.

    The first blocks of the two are paired if neither is matched by name, or if no block is.
    """
    locations_by_name = {location.name: location for location in query_locations}
    if query_locations[0].name not in reference_names:
        locations_by_name.setdefault(reference_names[0], query_locations[0])
    matches = {
        index: locations_by_name[name] for index, name in enumerate(reference_names) if name in locations_by_name
    }
    return matches or {0: query_locations[0]}


def match_feature_names(reference_names: pd.Index, query_names: pd.Index) -> Ints:
    """Return the index in `query_names` of each of `reference_names`, or −1. Duplicate names are paired in order."""
    if reference_names.is_unique and query_names.is_unique:
        return query_names.get_indexer(reference_names)
    return _enumerate_duplicates(query_names).get_indexer(_enumerate_duplicates(reference_names))


def validate_feature_overlap(
    block_name: str, reference_names: pd.Index, is_shared: Bools, reference_count: Floats, query_names: pd.Index
) -> None:
    """Raise a ValueError if the features that the query lacks are most of the reference's, and have most of its counts.

    `is_shared` and `reference_count` have one entry for each of `reference_names`.
    """
    has_few_features = is_shared.mean() < _MIN_FEATURE_OVERLAP
    if has_few_features and reference_count[is_shared].sum() <= _MIN_FEATURE_OVERLAP * reference_count.sum():
        raise ValueError(
            f"Only {is_shared.sum():,} of the reference's {len(reference_names):,} genes ({block_name!r}) are in "
            f"adata, which is too small an overlap. The reference has "
            f"{format_truncated_list(reference_names[~is_shared], 3)}; adata has "
            f"{format_truncated_list(query_names, 3)}. Use the same type of gene identifier in both, or subset the "
            "reference to the shared genes."
        )


def align_reference(
    query: ClassificationQuery, reference: ReferenceModel, labels: np.ndarray, query_locations: list[BlockLocation]
) -> AlignedReference:
    """Restrict `reference` to the shared features, and read the query's blocks with exposures on its scale.

    `query_locations` has one entry for each block of `reference`, and `labels` names its classes.
    """
    block_fits = []
    query_indices = []  # by block: the query's index of each of the reference's features, or −1
    likelihood = {}
    size_factors: dict[str, str | None] = {}
    for fit, location in zip(reference.blocks, query_locations, strict=True):
        query_index = match_feature_names(fit.feature_names, location.feature_names)
        query_indices.append(query_index)
        block_fits.append(_restrict_block_fit(fit, query_index[fit.feature_indices] >= 0, location.feature_names))
        likelihood[location.name] = "gaussian" if fit.is_gaussian else "nb"
        column = query.settings.get_size_factors(fit.name)
        if column == keys.SIZE_FACTORS_KEY and fit.exposure_method in {"equal", "median"}:
            column = None  # a median is taken below, of ratios to the reference's counts and not to the query's
        size_factors[location.name] = column

    settings = BlockSettings(likelihood=likelihood, size_factors=size_factors)
    query_blocks, changes = query.read_blocks(query_locations, settings)
    query_features = []
    for index, (fit, query_index) in enumerate(zip(block_fits, query_indices, strict=True)):
        query_features.append(query_index[fit.feature_indices])
        has_equal_exposures = query.settings.get_size_factors(fit.name) is None or fit.exposure_method == "equal"
        if not has_equal_exposures and query_blocks[index].exposure.any():
            is_shared = query_index >= 0
            query_blocks[index] = _rescale_query_exposures(
                query_blocks[index], fit.reference_count[is_shared], query_index[is_shared]
            )
    return AlignedReference(replace(reference, blocks=block_fits), labels, query_blocks, query_features, changes)


def _enumerate_duplicates(names: pd.Index) -> pd.MultiIndex:
    """Return a unique index that pairs each name with the number of its earlier occurrences."""
    values = pd.Series(np.asarray(names, dtype=object))
    return pd.MultiIndex.from_arrays([values, values.groupby(values).cumcount()])


def _restrict_block_fit(fit: BlockFit, is_shared: Bools, query_names: pd.Index) -> BlockFit:
    """Return `fit` with only the fitted features in the mask `is_shared`. Raise a ValueError if those are too few."""
    features = fit.feature_indices
    validate_feature_overlap(
        fit.name, fit.feature_names[features], is_shared, fit.reference_count[features], query_names
    )
    return replace(fit, feature_indices=features[is_shared], components=fit.components.select_features(is_shared))


def _rescale_query_exposures(block: BlockData, reference_count: Floats, features: Ints) -> BlockData:
    """Return a query block with exposures on the scale at which its `features` have the counts `reference_count`.

    Equal exposures are replaced by medians of ratios. Others are multiplied by one factor, which matches the totals.
    """
    if block.exposure_method != "equal":
        query_count = replace(block, reference_count=None).get_reference_counts()
        ratio = query_count[features].sum() / reference_count.sum()
        return replace(block, exposure=block.exposure * (ratio or 1))
    cells = block.sort_cells_by_row(np.flatnonzero(block.exposure))
    counts = block.select_counts(cells, features)
    exposure = np.zeros(len(block.exposure))
    exposure[cells], _ = estimate_median_exposures(counts, reference_count[np.argsort(features)])
    return replace(block, exposure=exposure)
