"""Library sizes and size factors of an AnnData's cells: finding, validating and storing them."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.counts.counts import Counts
from umifit._core.storage import columns, feature_types, keys
from umifit._core.storage.schema import SizeFactorRecord
from umifit._core.storage.transaction import Changes
from umifit._core.summaries.totals import compute_cell_totals, compute_gene_totals
from umifit._core.utils.arrays import Bools, Floats, make_index_mask

from . import provenance
from .estimators import MIN_PANEL_FEATURES, estimate_median_exposures, normalize_library_sizes

logger = logging.getLogger("umifit")

_N_LARGEST_LIBRARIES = 12  # enough cells that their totals are never all equal by chance
_AUTOMATIC_KEY = "automatic"  # marks the record of size factors that another call computed implicitly from its layer


def compute_default_size_factors(
    adata: AnnData, *matrices: Counts, key: str, layer: str | None, min_genes: int
) -> tuple[Floats, Changes]:
    """Return the default size factors, and the changes that store them under `key` as computed from `layer`.

    They are the normalized library sizes, summed over `matrices`, which need `min_genes` genes. An antibody panel,
    whose totals depend on the cell type, gets medians of ratios.
    """
    if len(matrices) == 1 and feature_types.has_only_antibodies(adata) and adata.n_vars >= MIN_PANEL_FEATURES:
        logger.warning("Antibody totals depend on the cell type, so the size factors are medians of ratios.")
        factors = normalize_library_sizes(compute_cell_totals(matrices[0]))
        factors[factors > 0] = estimate_median_exposures(matrices[0].select(cells=factors > 0))[0]
        if np.isnan(factors).any():
            raise ValueError(
                "The antibody panel has NaN counts, so its medians of ratios are undefined. Drop those antibodies, or "
                "pass size_factors=."
            )
        return factors, build_size_factor_changes(adata, key, factors, "median", None, layer)
    library_sizes, totals_column = resolve_library_sizes(adata, *matrices, min_genes=min_genes)
    factors = normalize_library_sizes(library_sizes)
    changes = build_size_factor_changes(adata, key, factors, "total", totals_column, layer)
    changes.uns[key] |= {
        "mean_depth": library_sizes[library_sizes > 0].mean(),
        "n_genes": int(feature_types.get_library_size_gene_mask(adata).sum()),
    }
    return factors, changes


def compute_automatic_size_factors(
    adata: AnnData, matrices: Sequence[Counts], layer: str | None
) -> tuple[Floats, Changes]:
    """Return the default size factors of `matrices`, and the changes that store them, for a call that finds none.

    Library sizes from a `layer` are marked as automatic, for :func:`check_size_factor_layer`.
    """
    key = keys.validate_output_key(adata.uns, keys.SIZE_FACTORS_KEY, keys.SIZE_FACTORS_TYPE_KEY)
    factors, changes = compute_default_size_factors(
        adata, *matrices, key=key, layer=layer, min_genes=provenance.MIN_SIZE_FACTOR_GENES
    )
    if layer is not None and "mean_depth" in changes.uns[key]:
        changes.uns[key][_AUTOMATIC_KEY] = True
    return factors, changes


def check_size_factor_layer(
    adata: AnnData, matrices: Sequence[Counts], factors: Floats, key: str, layer: str | None
) -> None:
    """Raise ValueError if the `factors` in `obs[key]` came automatically from a layer of lower depth than `matrices`.

    An example is the unspliced counts. `layer` is the layer of the current call.
    """
    if not keys.has_record(adata.uns, key, _AUTOMATIC_KEY):
        return
    source_layer = adata.uns[key]["params"]["layer"]
    if source_layer == layer:
        return
    source_totals = _invert_size_factors(factors, adata.uns[key]["mean_depth"])
    if source_totals is not None and provenance.is_lower_depth_layer(
        source_totals, _compute_row_sums(matrices, feature_types.get_library_size_gene_mask(adata))
    ):
        layer_argument = "" if layer is None else f", layer={layer!r}"
        raise ValueError(
            f"An earlier call computed adata.obs[{key!r}] from layer {source_layer!r}, whose library sizes are lower "
            f"than those of these counts and not proportional to them. Run umifit.pp.size_factors(adata{layer_argument}"
            f") and repeat that call, or confirm them with umifit.pp.size_factors(adata, layer={source_layer!r})."
        )


def resolve_binomial_trials(adata: AnnData, counts: Counts, layer: str | None, *, min_genes: int) -> Floats:
    """Return each cell's number of binomial trials: its library size, including any genes that were dropped since.

    That is recovered from the stored size factors if possible, and else found by :func:`resolve_library_sizes`.
    """
    recovered = _recover_stored_library_sizes(adata, counts, layer)
    return resolve_library_sizes(adata, counts, min_genes=min_genes)[0] if recovered is None else recovered


def find_original_library_sizes(adata: AnnData, counts: Counts, layer: str | None) -> Floats | None:
    """Return the library sizes from before genes were dropped, or None if neither size factors nor `.obs` show that."""
    gene_mask = feature_types.get_library_size_gene_mask(adata)
    recovered = _recover_stored_library_sizes(adata, counts, layer)
    if recovered is not None or not any(name in adata.obs for name in keys.TOTAL_COUNT_COLUMNS):
        return recovered
    column, recorded = _find_recorded_library_sizes(adata, [counts], gene_mask, _compute_row_sums([counts], gene_mask))
    return None if column is None else recorded


def _recover_stored_library_sizes(adata: AnnData, counts: Counts, layer: str | None) -> Floats | None:
    """Return the library sizes behind the stored default size factors if genes were dropped since, and else None."""
    key = keys.SIZE_FACTORS_KEY
    gene_mask = feature_types.get_library_size_gene_mask(adata)
    record = adata.uns[key] if keys.has_record(adata.uns, key, "mean_depth") and key in adata.obs else None
    if record is not None and gene_mask.sum() < record["n_genes"] and record["params"]["layer"] in {None, layer}:
        feature_types.check_size_factor_feature_type(adata, key)
        recovered = _invert_size_factors(columns.get_numeric_column(adata, key, "size_factors"), record["mean_depth"])
        if recovered is not None and (recovered >= _compute_row_sums([counts], gene_mask)).all():
            return recovered
    return None


def _invert_size_factors(factors: Floats, mean_library_size: float) -> Floats | None:
    """Return the library sizes `factors` × `mean_library_size`, or None if non-integers show a replaced column."""
    library_sizes = factors * mean_library_size
    return library_sizes.round() if np.allclose(library_sizes, library_sizes.round(), rtol=1e-12) else None


def resolve_library_sizes(adata: AnnData, *matrices: Counts, min_genes: int) -> tuple[Floats, str | None]:
    """Return each cell's library size, and the `.obs` column that it comes from if genes were dropped.

    Otherwise that name is None, and they are the row sums of `matrices`, which must have `min_genes` genes.
    """
    gene_mask = feature_types.get_library_size_gene_mask(adata)
    row_sums = _compute_row_sums(matrices, gene_mask)
    column, library_sizes = _find_recorded_library_sizes(adata, matrices, gene_mask, row_sums)
    if column is None:
        check_min_gene_count(int(gene_mask.sum()), min_genes)
    else:
        message = (
            "Using the library sizes in adata.obs[%r]: these genes appear to be a subset, with %.0f%% of the counts."
        )
        logger.warning(message, column, 100 * row_sums.sum() / library_sizes.sum())
    return library_sizes, column


def _find_recorded_library_sizes(
    adata: AnnData, matrices: Sequence[Counts], gene_mask: Bools, row_sums: Floats
) -> tuple[str | None, Floats]:
    """Return the name and values of an `.obs` column of totals before genes were dropped; else None, `row_sums`."""
    # For a whole transcriptome a recorded total adds nothing, and may include other feature types that were dropped.
    is_trusted = (
        gene_mask.sum() < provenance.MIN_TRANSCRIPTOME_GENES
        or keys.FEATURE_TYPES_COLUMN not in columns.get_annotation_frame(adata, "var")
    )
    for name in [name for name in keys.TOTAL_COUNT_COLUMNS if is_trusted and name in adata.obs]:
        recorded = columns.get_numeric_column(adata, name, "totals")
        if not gene_mask.all():
            without_other_features = recorded - _compute_row_sums(matrices, ~gene_mask)
            recorded = without_other_features if (without_other_features >= row_sums).all() else recorded
        if provenance.are_plausible_original_totals(recorded, row_sums) and _detect_gene_subsetting(
            adata, matrices[0], gene_mask, recorded, row_sums
        ):
            return name, recorded
    return None, row_sums


def _compute_row_sums(matrices: Sequence[Counts], gene_mask: Bools) -> Floats:
    """Return each cell's total count over the genes in `gene_mask`, summed over all `matrices`."""
    return np.sum([compute_cell_totals(counts.select(genes=gene_mask)) for counts in matrices], axis=0)


def check_min_gene_count(n_genes: int, min_genes: int) -> None:
    """Raise ValueError if `n_genes` is below `min_genes`, the number needed to compute size factors."""
    if n_genes < min_genes:
        raise ValueError(
            f"With only {n_genes} gene(s), a cell's total is mostly the count itself and cannot serve as its size "
            'factor. Fit with size_factors=None for equal size factors, or name an .obs column: size_factors="volume".'
        )


def _detect_gene_subsetting(
    adata: AnnData, counts: Counts, gene_mask: Bools, recorded: Floats, row_sums: Floats
) -> bool:
    """Return whether `row_sums` are below the `recorded` totals because genes were dropped, not counts downsampled.

    Recorded totals by gene in `.var` decide this if they can.
    """
    var = columns.get_annotation_frame(adata, "var")
    for name in [name for name in keys.TOTAL_COUNT_COLUMNS if name in var and pd.api.types.is_numeric_dtype(var[name])]:
        gene_totals = var[name].to_numpy(np.float64, na_value=np.nan)[gene_mask]
        if np.isclose(gene_totals.sum(), recorded.sum(), rtol=1e-6):
            return False  # all genes are present
        if np.isclose(gene_totals.sum(), row_sums.sum(), rtol=1e-6) and np.allclose(
            gene_totals, compute_gene_totals(counts)[gene_mask]
        ):
            return True  # the remaining genes have all their counts
    return not provenance.detect_downsampling(recorded, row_sums, int(gene_mask.sum()))


def detect_separate_normalization(adata: AnnData, key: str) -> bool:
    """Return whether `obs[key]` joins default size factors of several objects, and if so log that they are recomputed.

    Such factors hide the differences in library size between the objects.
    """
    is_separate = provenance.were_normalized_separately(columns.get_numeric_column(adata, key, "size_factors"))
    if is_separate:
        logger.warning("Recomputing the size factors, which were normalized separately in several objects.")
    return is_separate


def check_not_downsampled(adata: AnnData, counts: Counts, factors: Floats, key: str) -> None:
    """Raise ValueError if umifit stored `factors` in `obs[key]` before the cells were downsampled to one library size.

    Only the cells with the largest factors are read, and only if `counts` is in memory.
    """
    if (
        len(factors) < 2 * _N_LARGEST_LIBRARIES
        or not counts.is_in_memory
        or not keys.has_record(adata.uns, key, keys.SIZE_FACTORS_TYPE_KEY)
    ):
        return
    largest = make_index_mask(np.argpartition(-factors, _N_LARGEST_LIBRARIES)[:_N_LARGEST_LIBRARIES], len(factors))
    totals = compute_cell_totals(counts.select(cells=largest, genes=feature_types.get_library_size_gene_mask(adata)))
    if np.ptp(totals) == 0 and totals[0] >= _N_LARGEST_LIBRARIES and np.ptp(factors[largest]) > 0.01 * factors.max():
        raise ValueError(
            f"adata.obs[{key!r}] was computed before the cells were downsampled to {totals[0]:,.0f} counts each. Run "
            "umifit.pp.size_factors again."
        )


def validate_exposures(adata: AnnData, counts: Counts, values: Floats, name: str, obs_mask: Bools) -> Floats:
    """Return `values`, the column `obs[name]`, after checking it for the cells in `obs_mask`.

    Raise ValueError unless each of their values is positive and finite, or is 0 in a cell with no `counts`.
    """
    is_invalid = obs_mask & ~((values >= 0) & np.isfinite(values))
    is_zero = obs_mask & (values == 0)
    if not is_invalid.any() and is_zero.any():
        is_invalid[is_zero] = compute_cell_totals(counts.select(cells=is_zero)) > 0
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise ValueError(
            f"adata.obs[{name!r}] must be positive and finite for every cell with counts, but is {values[index]:g} in "
            f"cell {adata.obs_names[index]!r} ({is_invalid.sum():,} such cells). Recompute it with "
            "umifit.pp.size_factors, or drop those cells."
        )
    return values


def build_size_factor_changes(
    adata: AnnData, key: str, factors: Floats, method: str, totals: str | None, layer: str | None
) -> Changes:
    """Return the changes that store `factors` in `obs[key]`, and how they were computed in `uns[key]`.

    `totals` names the `.obs` column of library sizes that they come from, if any.
    """
    feature_type = feature_types.GENE_FEATURE_TYPE if feature_types.has_gene_feature_type(adata) else None
    params = {"method": method, "totals": totals, "layer": layer, "features": feature_type}
    return Changes(obs={key: factors}, uns={key: SizeFactorRecord(params=params)})
