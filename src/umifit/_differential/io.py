"""The arguments of `tl.differential_expression`, resolved against an AnnData into an `Experiment`."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData

from umifit._core.counts.counts import Counts
from umifit._core.glm.design import Contrast, Design
from umifit._core.glm.formula import Formula, check_no_missing_values
from umifit._core.size_factors import io as size_factor_io
from umifit._core.size_factors.provenance import MIN_SIZE_FACTOR_GENES
from umifit._core.storage import columns, feature_types
from umifit._core.storage.columns import Mask
from umifit._core.storage.counts import get_counts
from umifit._core.storage.samples import PseudobulkSamples
from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.messages import format_truncated_list

from .experiment import Experiment

SIZE_FACTOR_ESTIMATORS = ("ratio", "poscounts", "total")
_MAX_GENES_FOR_BIAS_CHECK = 5000  # the median ratio of more genes is stable however they were selected


def resolve_experiment(
    adata: AnnData,
    design: str,
    contrast: Contrast,
    *,
    sample_key: str | Sequence[str] | None,
    groupby: str | None,
    size_factors: str | None,
    min_cells: int,
    layer: str | None,
    mask_obs: Mask,
    gene_mask: Bools,
    n_jobs: int | None,
) -> Experiment:
    """Validate the arguments of `tl.differential_expression`, and then sum the counts of `adata` into samples.

    The sums cover the tested genes `gene_mask`, and all genes that contribute to size factors.
    """
    counts = get_counts(adata, layer, n_jobs)
    obs_mask = columns.resolve_mask(adata, "obs", mask_obs)
    obs = columns.get_annotation_frame(adata, "obs")
    if sample_key is None:
        samples = PseudobulkSamples.from_rows(adata, obs_mask)
    else:
        samples = PseudobulkSamples.from_obs_columns(adata, sample_key, groupby, obs_mask)
    group_index: Ints
    if groupby is None:
        group_index = np.zeros(len(samples.names), np.int64)
        group_labels = None
    else:
        group_codes, group_labels = columns.encode_group_labels(adata, groupby, obs_mask)
        group_index = group_codes[samples.first_cell_indices]

    formula = Formula.from_string(design, obs.columns)
    row_description = "samples" if sample_key is None else "cells"
    check_no_missing_values(obs[formula.columns][obs_mask], formula.columns, row_description=row_description)
    sample_design = Design.from_table(formula, samples.get_sample_metadata(formula.columns), row_description="samples")
    contrast_matrix = sample_design.build_contrast_matrix(contrast)

    summed_mask = gene_mask | feature_types.get_library_size_gene_mask(adata)
    fixed_size_factors = _resolve_fixed_size_factors(adata, counts, samples, size_factors, summed_mask)
    sample_counts = _sum_counts_by_sample(counts, samples, summed_mask)
    # A sample with no counts is informative if its size factor is given, but none can be estimated for it.
    has_size_factor = sample_counts.any(axis=1) if fixed_size_factors is None else fixed_size_factors > 0
    has_enough_cells = samples.n_cells >= (min_cells if samples.key_columns else 1)
    full_library_sizes = None
    if fixed_size_factors is None and summed_mask.sum() <= _MAX_GENES_FOR_BIAS_CHECK:
        full_library_sizes = _find_full_library_sizes(adata, counts, layer, samples, sample_counts)
    return Experiment(
        counts=sample_counts,
        sample_names=samples.names,
        gene_names=adata.var_names,
        n_cells=samples.n_cells,
        design=sample_design,
        contrast=contrast_matrix,
        group_index=group_index,
        group_labels=group_labels,
        usable_mask=has_size_factor & has_enough_cells,
        size_factor_method=size_factors,
        fixed_size_factors=fixed_size_factors,
        full_library_sizes=full_library_sizes,
    )


def is_size_factor_estimator(size_factors: object) -> bool:
    """Return whether the argument `size_factors` names an estimator, rather than an `.obs` column or None."""
    return isinstance(size_factors, str) and size_factors in SIZE_FACTOR_ESTIMATORS


def _sum_counts_by_sample(counts: Counts, samples: PseudobulkSamples, gene_mask: Bools) -> Floats:
    """Return the summed `counts` as samples × all genes, with zeros for the genes outside `gene_mask`."""
    sums = samples.sum_counts(counts, gene_mask)
    if gene_mask.all():
        return sums
    padded_sums = np.zeros((len(sums), len(gene_mask)))
    padded_sums[:, gene_mask] = sums
    return padded_sums


def _sum_library_sizes_by_sample(library_sizes: Floats, samples: PseudobulkSamples) -> Floats:
    """Return each sample's sum of `library_sizes`, which has an element for every cell of the AnnData."""
    return np.bincount(samples.sample_indices, library_sizes[samples.obs_mask]).astype(np.float64)


def _find_full_library_sizes(
    adata: AnnData, counts: Counts, layer: str | None, samples: PseudobulkSamples, sample_counts: Floats
) -> Floats | None:
    """Return each sample's library size from before genes were removed from `adata`.

    Return None if that is not recorded, or if `sample_counts` (samples × genes) hold more than half of it.
    """
    library_sizes = size_factor_io.find_original_library_sizes(adata, counts, layer)
    if library_sizes is None or sample_counts.sum() > library_sizes[samples.obs_mask].sum() / 2:
        return None
    return _sum_library_sizes_by_sample(library_sizes, samples)


def _resolve_fixed_size_factors(
    adata: AnnData, counts: Counts, samples: PseudobulkSamples, size_factors: str | None, gene_mask: Bools
) -> Floats | None:
    """Validate the argument `size_factors`, and return its value for each sample if that does not depend on the group.

    The values are 1 for None, the library sizes for "total", or those of an `.obs` column. Return None for "ratio" and
    "poscounts", which are estimated within each group from the genes `gene_mask`.
    """
    if size_factors is None:
        return np.ones(len(samples.first_cell_indices))
    if not is_size_factor_estimator(size_factors):
        values = columns.get_numeric_column(adata, size_factors, "size_factors")
        selected_counts = counts.select(genes=gene_mask)
        values = size_factor_io.validate_exposures(adata, selected_counts, values, size_factors, samples.obs_mask)
        inconsistent = samples.find_inconsistent_samples(columns.get_column(adata, "obs", size_factors, "size_factors"))
        if len(inconsistent) > 0:
            raise ValueError(
                f"size_factors={size_factors!r} must hold one value for each sample, but differs between the cells of "
                f'{format_truncated_list(inconsistent, 3)}. Use the default, or pass "total" for the library sizes.'
            )
        return values[samples.obs_mask][samples.first_cell_indices]
    if gene_mask.sum() < MIN_SIZE_FACTOR_GENES:
        raise ValueError(
            f"With only {gene_mask.sum()} gene(s), size_factors={size_factors!r} would absorb the differences. Pass "
            "all genes and select with mask_var=, name an .obs column of size factors, or pass size_factors=None."
        )
    if size_factors == "total":
        library_sizes, _ = size_factor_io.resolve_library_sizes(adata, counts, min_genes=MIN_SIZE_FACTOR_GENES)
        return _sum_library_sizes_by_sample(library_sizes, samples)
    return None
