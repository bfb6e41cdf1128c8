"""Loading the stored fits to compare, and the columns and the record that store their comparison."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.fits.model_comparison import (
    compute_information_criteria,
    compute_nested_model_pvalues,
    find_best_model_indices,
    is_nested_pair,
)
from umifit._core.numerics.pvalues import adjust_pvalues
from umifit._core.storage import columns, keys
from umifit._core.storage.records import load_record
from umifit._core.storage.schema import ModelComparisonRecord
from umifit._core.storage.transaction import Changes, build_removal_changes
from umifit._core.utils.arrays import Floats

from .storage import iter_non_stale_fits, list_fit_keys, load_fit
from .stored_fit import StoredFit

type ComparisonColumns = dict[str, Floats | pd.Categorical[str]]  # by `.var` column name


def load_comparable_fits(adata: AnnData, models: Sequence[str] | None) -> list[StoredFit]:
    """Load the fits with the keys `models`, or all that are not stale, over all genes and simplest family first.

    Raise a ValueError unless there are at least two, of the same cells and counts.
    """
    fit_keys = list_fit_keys(adata)
    if models is None:
        fits = list(iter_non_stale_fits(adata, fit_keys, min_fits=2, with_masked=True))
    else:
        fits = [load_fit(adata, key, with_masked=True) for key in columns.to_unique_list(models)]
        fits.sort(key=lambda fit: fit_keys.index(fit.key))
    if len(fits) < 2:
        raise ValueError(
            f"A comparison needs at least two fits, not {len(fits)}. Run, for example, umifit.tl.fit_poisson and "
            "umifit.tl.fit_nb."
        )
    for fit in fits[1:]:
        _check_same_data(fits[0], fit)
    return fits


def _check_same_data(first: StoredFit, second: StoredFit) -> None:
    """Raise a ValueError if two fits differ in their cells, their gene totals or their layer."""
    if not np.array_equal(first.cell_selection.fitted_mask, second.cell_selection.fitted_mask):
        difference = "cells"
    elif (abs(first.total_counts - second.total_counts) > 0).any() or not _has_same_layer(first, second):
        difference = "counts"  # a masked gene's total is NaN, which this test ignores
    else:
        return
    raise ValueError(
        f"The fits {first.key!r} and {second.key!r} are of different {difference}, so their likelihoods are not "
        "comparable. Refit them with the same arguments, or select comparable fits with models=."
    )


def _has_same_layer(first: StoredFit, second: StoredFit) -> bool:
    """Return whether two fits were made from the same layer, or now find their counts in the same layer."""
    return first.record["params"]["layer"] == second.record["params"]["layer"] or first.layer == second.layer


def compute_comparison_columns(fits: list[StoredFit], criterion: str) -> ComparisonColumns:
    """Return the `.var` columns that compare `fits`, which cover all genes and are ordered simplest first.

    These are each fit's AIC and BIC, the best model by `criterion` ("aic" or "bic"), and the p-values of each nested
    pair of maximum-likelihood fits with the same cells, size factors, groups and covariates.
    """
    var_columns: ComparisonColumns = {}
    for fit in fits:
        for name, values in compute_information_criteria(fit.model, fit.usable_gene_mask).items():
            var_columns[keys.format_column_name(fit.key, name)] = values
    criteria = np.array([var_columns[keys.format_column_name(fit.key, criterion)] for fit in fits])
    fit_keys = pd.Index([fit.key for fit in fits])
    var_columns[keys.BEST_MODEL_COLUMN] = pd.Categorical.from_codes(find_best_model_indices(criteria), fit_keys)

    maximum_likelihood_fits = [fit for fit in fits if fit.record["params"].get("dispersion", "gene") == "gene"]
    for full, null in product(maximum_likelihood_fits, repeat=2):
        has_same_fingerprint = full.record.get("cells") == null.record.get("cells")
        if is_nested_pair(full.model, null.model) and has_same_fingerprint:
            usable_gene_mask = full.usable_gene_mask & null.usable_gene_mask
            pvalues = compute_nested_model_pvalues(full.model, null.model, usable_gene_mask)
            prefix = f"{full.key}_vs_{null.key}"
            var_columns[keys.format_column_name(prefix, "pvalue")] = pvalues
            var_columns[keys.format_column_name(prefix, "padj")] = adjust_pvalues(pvalues)
    return var_columns


def build_comparison_changes(
    adata: AnnData, fits: list[StoredFit], criterion: str, var_columns: ComparisonColumns
) -> Changes:
    """Return the changes that replace any stored comparison with `var_columns` and a record of `fits`."""
    written = Changes(var=var_columns)
    record: ModelComparisonRecord = {
        "params": {"criterion": criterion},
        "models": [fit.key for fit in fits],
        "slots": written.list_keys_by_slot(),
    }
    removed = build_removal_changes(load_record(adata.uns, keys.COMPARISON_KEY))
    return removed | written | Changes(uns={keys.COMPARISON_KEY: record})
