"""Reading the blocks of a mixture: each one's matrix, feature mask and exposures."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.experimental.backed import Dataset2D
from scipy import sparse

from umifit._core.counts.counts import Counts
from umifit._core.counts.validation import InvalidEntryError
from umifit._core.fits.io.inputs import is_default_size_factor_key, resolve_exposures
from umifit._core.size_factors.estimators import MIN_PANEL_FEATURES, estimate_median_exposures, normalize_library_sizes
from umifit._core.size_factors.provenance import MIN_SIZE_FACTOR_GENES
from umifit._core.storage import columns, feature_types
from umifit._core.storage.containers import MultimodalData
from umifit._core.storage.counts import get_counts
from umifit._core.storage.transaction import Changes
from umifit._core.utils.arrays import Bools, Floats
from umifit._core.utils.threads import resolve_n_threads
from umifit._mixture.block_data import BlockData
from umifit._mixture.block_summary import summarize_block
from umifit._mixture.split_merge import MIN_CELLS_FOR_AUTO_CLUSTERS

from .block_locations import BlockLocation
from .settings import BlockSettings

_RNA_BLOCK_NAME_PATTERN = re.compile("^x$|rna|gex|gene", re.IGNORECASE)
_MAX_PANEL_FEATURES = 300  # a larger block is an antibody panel only if its name says so


@dataclass(frozen=True)
class _BlockExposures:
    """The exposures of a block's rows, and their source."""

    method: str  # "total", "median", "column" or "equal"
    exposure: Floats  # (rows,)
    reference_count: Floats | None = None  # (features,): the denominators of the ratios of the method "median"
    size_factor_changes: Changes = field(default_factory=Changes)  # stores default size factors that were computed


def read_block_data(
    data: MultimodalData, locations: list[BlockLocation], settings: BlockSettings, obs_mask: Bools, n_jobs: int | None
) -> tuple[list[BlockData], Changes]:
    """Validate and summarize the blocks at `locations`, and resolve the exposures of the cells in `obs_mask`.

    Also returns the changes that store the default size factors in `data`, if those had to be computed.
    """
    resolve_n_threads(n_jobs)  # validates it, which no Gaussian block would do
    block_data = []
    changes = Changes()
    for location in locations:
        block, size_factor_changes = _read_block(location, locations, settings, obs_mask, n_jobs)
        block_data.append(block)
        if location.adata is data:
            changes |= size_factor_changes
    return block_data, changes


def require_nonempty_blocks(block_data: list[BlockData]) -> None:
    """Raise a ValueError if a block has no cell with a positive exposure."""
    for block in block_data:
        if not block.exposure.any():
            raise ValueError(f"No selected cell has counts in the block {block.name!r}. Check mask_obs and blocks.")


def require_enough_cells(block_data: list[BlockData], n_clusters: int | None) -> None:
    """Raise a ValueError if too few cells have any block to fill `n_clusters`, or to select it if it is None."""
    n_cells = np.count_nonzero(np.any([block.exposure for block in block_data], axis=0))
    if n_cells < (n_clusters or MIN_CELLS_FOR_AUTO_CLUSTERS):
        goal = "choose the number of clusters" if n_clusters is None else f"fill n_clusters={n_clusters}"
        raise ValueError(f"{n_cells} cell(s) with counts are too few to {goal}. Pass n_clusters= of at most {n_cells}.")


def _read_block(
    location: BlockLocation,
    all_locations: list[BlockLocation],
    settings: BlockSettings,
    obs_mask: Bools,
    n_jobs: int | None,
) -> tuple[BlockData, Changes]:
    """Return the block at `location`, and the changes that store any size factors computed for `location.adata`."""
    dispersion_mode = settings.resolve_dispersion_mode(location.name)
    feature_mask = _resolve_feature_mask(location, settings)
    is_gaussian = settings.get_likelihood(location.name) == "gaussian"
    matrix = _load_dense_matrix(location) if is_gaussian else _get_block_counts(location, n_jobs)
    selected_rows = location.row_index[obs_mask & (location.row_index >= 0)]
    row_mask = np.bincount(selected_rows, minlength=location.adata.n_obs) > 0
    summary = summarize_block(matrix, location.feature_names, row_mask)
    row_mask = _select_complete_rows(location, row_mask, summary.n_missing)

    size_factors = settings.get_size_factors(location.name)
    if isinstance(matrix, Counts) and size_factors is not None:
        exposures = _resolve_exposures(location, all_locations, matrix, size_factors, row_mask, summary.library_size)
    else:
        exposures = _BlockExposures("equal", np.ones(len(row_mask)))
    # The row index −1 of a cell that lacks the block selects the appended 0.
    cell_exposure = np.append(np.where(row_mask, exposures.exposure, 0), 0)[location.row_index]
    block = BlockData(
        name=location.name,
        feature_names=location.feature_names,
        matrix=matrix,
        row_index=location.row_index,
        exposure=cell_exposure,
        cell_hash=np.where(cell_exposure > 0, summary.row_hash[location.row_index], np.uint64(0)),
        exposure_method=exposures.method,
        feature_totals=summary.feature_totals,
        reference_count=exposures.reference_count,
        dispersion_mode=dispersion_mode,
        feature_mask=feature_mask,
    )
    return block, exposures.size_factor_changes


def _select_complete_rows(location: BlockLocation, row_mask: Bools, n_missing: Floats) -> Bools:
    """Return `row_mask` without the rows that are all NaN. Raise a ValueError if a selected row is partly NaN."""
    is_partial = row_mask & (n_missing > 0) & (n_missing < len(location.feature_names))
    if is_partial.any():
        cell_name = location.adata.obs_names[int(is_partial.argmax())]
        raise ValueError(
            f"A mixture needs all of a block or none of it, but {location.name!r} has a NaN (not observed) in cell "
            f"{cell_name!r}. Drop the features or the cells with missing values."
        )
    return row_mask & (n_missing == 0)


def _resolve_exposures(
    location: BlockLocation,
    all_locations: list[BlockLocation],
    counts: Counts,
    size_factors: str,
    row_mask: Bools,
    library_size: Floats,
) -> _BlockExposures:
    """Return the exposures of a block of counts, from the `.obs` column `size_factors` unless that is the default.

    By default, an antibody panel uses a median of ratios, the block that defines the library size uses the default
    column, and any other block uses its own `library_size` (rows,).
    """
    is_default = is_default_size_factor_key(size_factors)
    if is_default and _is_antibody_panel(location, all_locations):
        _require_min_features(location, MIN_PANEL_FEATURES)
        return _estimate_panel_exposures(counts, row_mask & (library_size > 0))
    if is_default and not (library_size.any() and _is_default_size_factor_block(location, all_locations)):
        _require_min_features(location, MIN_SIZE_FACTOR_GENES)
        return _BlockExposures("total", normalize_library_sizes(library_size) if library_size.any() else library_size)
    adata = location.adata
    all_counts = counts if location.var_mask is None else get_counts(adata, location.layer, counts.n_jobs)
    exposure, changes = resolve_exposures(
        adata, [all_counts], size_factors, row_mask, location.layer, location.var_mask
    )
    return _BlockExposures("total" if is_default else "column", exposure, size_factor_changes=changes)


def _estimate_panel_exposures(counts: Counts, row_mask: Bools) -> _BlockExposures:
    """Return median-of-ratios exposures for the rows of an antibody panel in `row_mask`, and 0 for the others."""
    exposure = np.zeros(len(row_mask))
    reference_count = None
    if row_mask.any():
        exposure[row_mask], reference_count = estimate_median_exposures(counts.select(cells=row_mask))
    return _BlockExposures("median", exposure, reference_count)


def _is_default_size_factor_block(location: BlockLocation, all_locations: list[BlockLocation]) -> bool:
    """Return whether `location` is the first block of its AnnData with all the genes of the default size factors."""
    for other in all_locations:
        if other.adata is not location.adata or other.obsm_key is not None:
            continue
        if other.var_mask is None or (other.var_mask == feature_types.get_library_size_gene_mask(other.adata)).all():
            return other is location
    return False


def _is_antibody_panel(location: BlockLocation, all_locations: list[BlockLocation]) -> bool:
    """Return whether a block is named like an antibody panel, or is a small non-RNA block beside a larger one."""
    if feature_types.is_antibody_panel_name(location.name):
        return True
    n_features = len(location.feature_names)
    has_larger_block = any(len(other.feature_names) > n_features for other in all_locations)
    return n_features <= _MAX_PANEL_FEATURES and has_larger_block and not _RNA_BLOCK_NAME_PATTERN.search(location.name)


def _require_min_features(location: BlockLocation, min_features: int) -> None:
    """Raise a ValueError if a block has fewer than the `min_features` that its size factors need."""
    n_features = len(location.feature_names)
    if n_features < min_features:
        raise ValueError(
            f"The block {location.name!r} has only {n_features} feature(s), too few to estimate size factors. Pass "
            f"size_factors={{{location.name!r}: None}} for equal size factors, or an .obs column in place of None."
        )


def _resolve_feature_mask(location: BlockLocation, settings: BlockSettings) -> Bools | None:
    """Return `mask_var` as a mask of the block's features, or None if it does not apply to the block.

    A single mask refers to `.var`, and so skips blocks in `.obsm`. One in a dict may also have the block's length.
    """
    mask_var = settings.get_mask_var(location.name)
    is_per_block = isinstance(settings.mask_var, Mapping)
    is_in_obsm = location.obsm_key is not None
    if mask_var is None or (is_in_obsm and not is_per_block):
        return None
    n_features = len(location.feature_names)
    if is_in_obsm or (is_per_block and not isinstance(mask_var, str) and len(mask_var) == n_features):
        placeholder = AnnData(var=pd.DataFrame(index=range(n_features)).rename(str))
        return columns.resolve_mask(placeholder, "var", mask_var)
    mask = columns.resolve_mask(location.adata, "var", mask_var)
    if location.var_mask is None:
        return mask
    block_mask = mask[location.var_mask]
    if not block_mask.any():
        raise ValueError(f"mask_var selects no feature of the block {location.name!r}. Pass a dict of masks by block.")
    return block_mask


def _get_block_counts(location: BlockLocation, n_jobs: int | None) -> Counts:
    """Return the block at `location` as counts, which are validated when they are read."""
    if location.obsm_key is None:
        return get_counts(location.adata, location.layer, n_jobs).select(genes=location.var_mask)

    def build_error(error: InvalidEntryError) -> ValueError:
        """Return the user's error for an entry of `.obsm` that is not a count."""
        return ValueError(
            f"adata.obsm[{location.name!r}] has values that are not counts ({error.value:.7g} in cell "
            f"{location.adata.obs_names[error.cell]!r}). Use the raw counts, or pass "
            f"likelihood={{{location.name!r}: 'gaussian'}}."
        )

    return Counts.from_matrix(_get_stored_matrix(location), n_jobs=n_jobs, make_invalid_error=build_error)


def _get_stored_matrix(location: BlockLocation) -> Any:
    """Return the matrix that holds the block, in any of anndata's array types. A table becomes a float array."""
    if location.obsm_key is None:
        return location.adata.X if location.layer is None else location.adata.layers[location.layer]
    values = location.adata.obsm[location.obsm_key]
    if isinstance(values, Dataset2D):
        values = values.to_memory()
    return values.to_numpy(np.float64, na_value=np.nan) if isinstance(values, pd.DataFrame) else values


def _load_stored_matrix(location: BlockLocation) -> Any:
    """Return the matrix that holds a Gaussian block as a dense or sparse array, loading it only from `.obsm`."""
    matrix = _get_stored_matrix(location)
    if isinstance(matrix, np.ndarray) or sparse.issparse(matrix):
        return matrix
    if location.obsm_key is None:  # `X` and layers can be too large to load implicitly
        raise ValueError(
            f"The Gaussian block {location.name!r} must be in memory or in .obsm. Load it with to_memory()."
        )
    return AnnData(matrix).to_memory().X


def _load_dense_matrix(location: BlockLocation) -> Floats:
    """Return a Gaussian block as a C-ordered float64 array (rows, features). Raise a ValueError if it is infinite."""
    matrix = _load_stored_matrix(location)
    if location.var_mask is not None:
        matrix = matrix[:, location.var_mask]
    if sparse.issparse(matrix):
        matrix = matrix.toarray()  # type: ignore[attr-defined]  # the stub's base class lacks this method
    values = np.asarray(matrix, dtype=np.float64, order="C")
    if np.isinf(values).any():
        raise ValueError(
            f"The block {location.name!r} has infinite values. Drop those cells, or use log1p and not log."
        )
    return values
