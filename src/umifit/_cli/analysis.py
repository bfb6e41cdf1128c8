"""Fit and test the models, and summarize the input and the results."""

from typing import cast

import pandas as pd
from anndata import AnnData

from umifit import tl

from .counts import check_counts, describe_matrix
from .errors import CommandError, format_names

CELL_TYPE_COLUMNS = ("cell_type", "celltype", "bulk_labels", "leiden", "louvain")
FALSE_DISCOVERY_RATE = 0.05
_TESTED_MODELS = {"poisson": "Poisson", "nb": "Negative binomial"}
_SIZE_FACTOR_COLUMN = "size_factors"
_MIN_GENE_COUNT = 10  # fits compute no size factors from fewer genes
_LISTED_NAME_COUNT = 3


def find_cell_type_column(adata: AnnData, requested: str | None) -> str | None:
    """Return the `.obs` column of cell types: `requested`, or else the first of CELL_TYPE_COLUMNS with labels."""
    obs = cast("pd.DataFrame", adata.obs)
    if requested is None:
        return next((name for name in CELL_TYPE_COLUMNS if name in obs and _holds_labels(obs[name])), None)
    label_columns = [name for name in obs.columns if _holds_labels(obs[name])]
    if requested not in label_columns:
        cause = "holds no labels shared by several cells" if requested in obs else "is not a column of .obs"
        remedy = f"Choose from {format_names(label_columns)}." if label_columns else "No column has labels: omit it."
        raise CommandError(f"--cell-type {requested!r} {cause}. {remedy}")
    return requested


def _holds_labels(column: pd.Series) -> bool:
    """Return whether `column` has a repeated value and no fractional numbers, ignoring missing values."""
    values = column.dropna()
    is_measurement = pd.api.types.is_float_dtype(values) and (values % 1 != 0).any()
    return not is_measurement and bool(values.duplicated().any())


def _select_most_frequent_type(adata: AnnData, column: str) -> tuple[object, pd.Series]:
    """Return the most frequent label in `column`, and the mask of its cells."""
    labels = cast("pd.DataFrame", adata.obs)[column]
    label = labels.mode().iloc[0]
    return label, labels.isin([label])


def fit_models(
    adata: AnnData, layer: str | None, cell_type_column: str | None, *, from_raw: bool, equal_exposures: bool
) -> None:
    """Store the Poisson and negative binomial fits with their tests, and the telegraph fit, in `adata`."""
    # The fits validate every entry, so the whole matrix is scanned here only to explain their failure.
    check_counts(adata, layer, from_raw=from_raw, max_chunk_count=1)
    size_factors = None if equal_exposures else _SIZE_FACTOR_COLUMN
    try:
        tl.fit_poisson(adata, layer=layer, size_factors=size_factors)
    except ValueError as error:
        check_counts(adata, layer, from_raw=from_raw, max_chunk_count=None)
        if size_factors is not None:
            _check_size_factors(adata, layer, error)
        raise
    tl.fit_nb(adata, layer=layer, size_factors=size_factors)
    for model in _TESTED_MODELS:
        tl.diagnose(adata, model)
    # A mixture of cell types is confounded with bursting.
    mask = None if cell_type_column is None else _select_most_frequent_type(adata, cell_type_column)[1].to_numpy(bool)
    tl.fit_telegraph(adata, layer=layer, size_factors=size_factors, mask_obs=mask)


def _check_size_factors(adata: AnnData, layer: str | None, error: ValueError) -> None:
    """Replace the `error` of a fit if the size factors explain it."""
    obs = cast("pd.DataFrame", adata.obs)
    if _SIZE_FACTOR_COLUMN in obs:
        values = pd.to_numeric(obs[_SIZE_FACTOR_COLUMN], errors="coerce").astype(float)
        is_invalid = ~values.between(0, float("inf"), inclusive="neither")
        if is_invalid.any():
            raise CommandError(
                f".obs[{_SIZE_FACTOR_COLUMN!r}] is not a positive number in {is_invalid.sum():,} cell(s), such as "
                f"{obs.index[is_invalid][0]!r}. Correct or remove that column, or pass --equal-exposures."
            ) from error
        source_layer = adata.uns.get(_SIZE_FACTOR_COLUMN, {}).get("params", {}).get("layer")
        if source_layer not in {None, layer}:
            raise CommandError(
                f".obs[{_SIZE_FACTOR_COLUMN!r}] was computed from layer {source_layer!r} and does not match these "
                "counts. Pass a file without that column, such as the original input, or pass --equal-exposures."
            ) from error
    elif adata.n_vars < _MIN_GENE_COUNT:
        raise CommandError(
            f"Size factors cannot be computed from {adata.n_vars} gene(s). Pass --equal-exposures, or store them in "
            f".obs[{_SIZE_FACTOR_COLUMN!r}]."
        ) from error


def summarize_input(adata: AnnData, layer: str | None, *, from_raw: bool, equal_exposures: bool) -> dict[str, str]:
    """Describe the input before the fits, as texts by label."""
    matrix_name = describe_matrix(layer, from_raw=from_raw)
    summary = {"Counts": f"{adata.n_obs:,} cells × {adata.n_vars:,} genes, from {matrix_name}"}
    for label, names in (("Cells", adata.obs_names), ("Genes", adata.var_names)):
        summary[label] = format_names(names[:_LISTED_NAME_COUNT]) + (", …" if len(names) > _LISTED_NAME_COUNT else "")
        if names.has_duplicates:
            summary[label] += f"; duplicate names stay separate: {format_names(names[names.duplicated()].unique())}"
    if equal_exposures:
        summary["Size factors"] = "none (--equal-exposures)"
    elif _SIZE_FACTOR_COLUMN in adata.obs:
        summary["Size factors"] = f"the input's .obs[{_SIZE_FACTOR_COLUMN!r}]"
    else:
        summary["Size factors"] = "computed from the counts"
    return summary


def summarize_fits(adata: AnnData, cell_type_column: str | None) -> dict[str, str]:
    """Describe the results of :func:`fit_models`, as texts by label."""
    var = cast("pd.DataFrame", adata.var)
    summary = {}
    for model, label in _TESTED_MODELS.items():
        adjusted_pvalues = var[f"{model}_fit_padj"].dropna()
        rejected_count = (adjusted_pvalues < FALSE_DISCOVERY_RATE).sum()
        summary[label] = (
            f"rejected for {rejected_count:,} of {len(adjusted_pvalues):,} tested genes at "
            f"{FALSE_DISCOVERY_RATE:.0%} FDR"
        )
    regimes = [f"{count:,} {regime}" for regime, count in var["telegraph_regime"].value_counts().items() if count]
    summary["Telegraph regimes"] = ", ".join(regimes) or "no gene was fitted"
    if cell_type_column is None:
        summary["Telegraph cells"] = (
            "all, so differences between cell types are confounded with bursting; name a column with --cell-type"
        )
    else:
        cell_type, mask = _select_most_frequent_type(adata, cell_type_column)
        summary["Telegraph cells"] = (
            f"the {mask.sum():,} of type {str(cell_type)!r}, the most frequent in .obs[{cell_type_column!r}]"
        )
    return summary
