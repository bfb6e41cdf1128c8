"""Storing per-gene fits in an AnnData, and loading them.

A stored fit is one `.varm` array and a record in `.uns`. The `.var` columns are a report that is never read back.
"""

import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.glm.model import NegativeBinomialRegression
from umifit._core.models.base import FAILED_STATUSES, FITTED_STATUSES, Model, Status, decode_enum_names
from umifit._core.models.binomial import Binomial
from umifit._core.models.nb import NegativeBinomial, Poisson
from umifit._core.models.telegraph import MAX_TELEGRAPH_COUNT, Telegraph
from umifit._core.models.zinb import ZeroInflatedNegativeBinomial
from umifit._core.storage import columns, keys
from umifit._core.storage.records import load_record
from umifit._core.storage.schema import STORED_KEYS, FitRecord, deserialize_fields
from umifit._core.storage.transaction import Changes, build_removal_changes, validate_adata
from umifit._core.utils.messages import format_truncated_list, warn_caller

from .inputs import CellSelection, FitInputs
from .stored_fit import StaleFitError, StoredFit, build_stale_fit_error

logger = logging.getLogger("umifit")

# From the simplest family to the most complex.
MODEL_FAMILIES: dict[str, type[Model]] = {
    model_class.family: model_class
    for model_class in (Poisson, Binomial, NegativeBinomial, ZeroInflatedNegativeBinomial, Telegraph)
}

_FAILURE_HINTS = {
    Status.counts_too_large: f"counts above {MAX_TELEGRAPH_COUNT:,}; use the negative binomial",
    Status.not_converged: "no accurate optimum was found; check their counts and the size factors for extreme values",
}


def list_fit_keys(adata: AnnData) -> list[str]:
    """Return the keys of the per-gene fits in `adata.uns`, simplest family first and then alphabetically."""
    validate_adata(adata, copy=False)
    fit_keys = [key for key in adata.uns if keys.has_record(adata.uns, key, keys.FIT_TYPE_KEY)]
    family_ranks = {family: rank for rank, family in enumerate(MODEL_FAMILIES)}
    return sorted(fit_keys, key=lambda key: (family_ranks.get(adata.uns[key]["family"], len(family_ranks)), key))


def build_fit_changes(adata: AnnData, key: str, inputs: FitInputs, model: Model, **params: object) -> Changes:
    """Return the changes that store `model` (groups × selected genes) under `key`, and warn of genes that failed.

    They also store any size factors computed for `inputs`, and remove an earlier fit of that key with its diagnostics
    and any comparison that includes it. `params` are recorded in addition to `inputs.params`.
    """
    model = model.expand_to_all_genes(inputs.gene_mask)
    selection = inputs.cell_selection
    first_group_report = model[0].get_report_columns(params)
    report = first_group_report if selection.group_labels is None else _summarize_fit_over_groups(model)
    var = {keys.format_column_name(key, name): to_column_values(values) for name, values in report.items()}

    obs = dict(inputs.extra_obs_columns)
    if not selection.obs_mask.all():
        obs[keys.format_obs_mask_key(key)] = selection.obs_mask

    arrays = {STORED_KEYS["model"][field]: values for field, values in model.to_arrays().items()}
    coefficients = arrays.pop("coefficients", None)
    varm = {keys.format_fit_array_key(key): np.stack([values.T for values in arrays.values()], axis=2)}
    if coefficients is not None:
        varm[keys.format_coefficients_key(key)] = coefficients[0]  # a regression has one group

    written = Changes(obs=obs, var=var, varm=varm)
    record: FitRecord = {
        "umifit_format": keys.FORMAT_VERSION,
        "family": model.family,
        "params": inputs.params | params,
        "fields": list(arrays),
        "labels": selection.group_labels,
        "cells": selection.fingerprint,
        "slots": written.list_keys_by_slot(),
    }
    _warn_failed_genes(model, key)
    removed = _build_fit_removal_changes(adata, key, list(first_group_report))
    return removed | inputs.size_factor_changes | written | Changes(uns={key: record})


def _build_fit_removal_changes(adata: AnnData, key: str, report_names: list[str]) -> Changes:
    """Return the changes that remove an earlier fit `key`'s columns and arrays, and any comparison that includes it.

    The `.var` columns with the suffixes `report_names` and those of the diagnostics are removed even if no record lists
    them, since columns can outlive their record, for example in `anndata.concat`.
    """
    suffixes = (*report_names, *STORED_KEYS["gene_diagnostics"].values())
    removed = Changes.from_keys_to_remove({"var": [keys.format_column_name(key, suffix) for suffix in suffixes]})
    removed |= build_removal_changes(load_record(adata.uns, key))
    if keys.has_record(adata.uns, keys.COMPARISON_KEY, keys.COMPARISON_TYPE_KEY):
        comparison = load_record(adata.uns, keys.COMPARISON_KEY)
        if key in list(comparison["models"]):
            removed |= build_removal_changes(comparison) | Changes(uns={keys.COMPARISON_KEY: None})
    return removed


def to_column_values(values: np.ndarray) -> np.ndarray | pd.Categorical:
    """Return an array of strings as a categorical, which can be saved with missing values, and any other as a copy."""
    return pd.Categorical(values) if values.dtype == object else values.copy()


def _summarize_fit_over_groups(model: Model) -> dict[str, np.ndarray]:
    """Return each gene's `"loglik"` summed over the groups of `model`, and one `"status"` name for all groups.

    A failure in any group takes precedence over a fit, and a fit over an absence of counts.
    """
    by_precedence = [*FAILED_STATUSES, *FITTED_STATUSES[::-1], Status.all_zero, Status.all_missing]
    status = np.select([(model.status == code).any(axis=0) for code in by_precedence], by_precedence, Status.masked)
    loglik = np.where(np.isin(status, FITTED_STATUSES), np.nansum(model.loglik, axis=0), np.nan)
    return {"loglik": loglik, "status": decode_enum_names(status, Status)}


def _warn_failed_genes(model: Model, key: str) -> None:
    """Issue one warning with the number of genes of the fit `key` that failed in any group, by cause, if any did."""
    reasons = []
    for status in FAILED_STATUSES:
        n_failed = np.count_nonzero((model.status == status).any(axis=0))
        if n_failed:
            reasons.append(f"{n_failed:,} gene(s) ({status.name}: {_FAILURE_HINTS[status]})")
    if reasons:
        status_column = keys.format_column_name(key, "status")
        warn_caller(f"Could not fit {' and '.join(reasons)}. See adata.var[{status_column!r}].")


def load_fit(
    adata: AnnData, key: str | None, *, family: type[Model] | None = None, with_masked: bool = False
) -> StoredFit:
    """Load the per-gene fit `key`, or raise a `StaleFitError` if its cells, size factors or groups have changed.

    If `key` is None, load the first fit that is not stale: "nb", then the others from the most complex family down.
    `family` is the model class that the caller requires. Genes that were masked in the fit, or added since, are left
    out unless `with_masked` is set.
    """
    fit_keys = list_fit_keys(adata)
    if key is None:
        key = NegativeBinomial.family
        if fit_keys:
            most_complex_first = fit_keys[::-1]
            by_preference = sorted(most_complex_first, key=lambda fit_key: fit_key != NegativeBinomial.family)
            return next(iter_non_stale_fits(adata, by_preference, family=family, with_masked=with_masked))
    record = _load_fit_record(adata, key, fit_keys, family)
    selection = _restore_cell_selection(adata, key, record)
    model = _restore_model(adata, key, record, selection)
    fit = StoredFit(adata, key, record, model, selection, np.ones(adata.n_vars, dtype=bool))
    is_in_fit = np.isfinite(model.total[0])
    if with_masked or is_in_fit.all():
        return fit
    if not is_in_fit.any():
        raise build_stale_fit_error(key, record, "the genes have")
    return fit.select_genes(is_in_fit)


def _load_fit_record(adata: AnnData, key: str, fit_keys: list[str], family: type[Model] | None) -> FitRecord:
    """Return the record `uns[key]`. Raise unless `key` is among `fit_keys`, readable, and of `family` (None: any)."""
    default_family = (family or NegativeBinomial).family
    if keys.has_record(adata.uns, key, keys.MIXTURE_TYPE_KEY):
        raise ValueError(
            f"{key!r} is a mixture, but this function needs a per-gene fit. Fit its clusters: "
            f"umifit.tl.fit_{default_family}(adata, groupby={key!r})."
        )
    if key not in fit_keys:
        suggested_family = key if key in MODEL_FAMILIES else default_family
        function = key if key == keys.MIXTURE_KEY else f"fit_{suggested_family}"
        alternatives = f", or choose from {format_truncated_list(fit_keys)}" if fit_keys else ""
        raise KeyError(f"adata has no fit {key!r}. Run umifit.tl.{function}(adata) first{alternatives}.")
    record: FitRecord = load_record(adata.uns, key)
    keys.check_format_version(key, record["umifit_format"], is_known_type=record["family"] in MODEL_FAMILIES)
    if family is not None and record["family"] != family.family:
        raise ValueError(
            f"This function needs a fit from umifit.tl.fit_{family.family}, but {key!r} is a {record['family']} fit."
        )
    return record


def _restore_cell_selection(adata: AnnData, key: str, record: FitRecord) -> CellSelection:
    """Rebuild the cell selection of the fit `key` from `adata.obs`.

    Raise a `StaleFitError` if an entry that the fit needs is missing, or if the fingerprint differs from the record's.
    """
    params = record["params"]
    size_factors = params["size_factors"]
    groupby = params["groupby"]
    mask_key = keys.format_obs_mask_key(key)
    mask_column = mask_key if mask_key in list(record["slots"].get("obs", [])) else None
    obs_columns = [name for name in (size_factors, groupby, mask_column) if name is not None]
    has_arrays = all(name in adata.varm for name in record["slots"]["varm"])
    if not has_arrays or any(name not in adata.obs for name in obs_columns):
        raise build_stale_fit_error(key, record, "its entries in .varm or the .obs columns that it used have")
    exposure: np.ndarray = np.ones(adata.n_obs)
    if size_factors is not None:
        exposure = columns.get_numeric_column(adata, size_factors, "size_factors")
    try:
        obs_mask = columns.resolve_mask(adata, "obs", mask_column)
        selection = CellSelection.from_exposures(adata, obs_mask, exposure, groupby)
        if "design" in params:
            selection, _ = selection.with_design(adata, params["design"], params["coding"])
    except ValueError, KeyError:  # no cells are left, or some have no label or covariate
        selection = None
    if selection is None or selection.fingerprint != record["cells"]:
        raise build_stale_fit_error(key, record, "the cells, their size factors, their groups or their covariates have")
    return selection


def _restore_model(adata: AnnData, key: str, record: FitRecord, selection: CellSelection) -> Model:
    """Rebuild the model (groups × all genes) of the fit `key` from `.varm`, with groups ordered as in `selection`."""
    estimates = np.asarray(adata.varm[keys.format_fit_array_key(key)])  # genes × groups × fields
    if selection.group_labels is not None and record["labels"] is not None:
        # The categories may have been reordered since the fit.
        stored_labels = pd.Index([str(label) for label in record["labels"]])
        estimates = estimates[:, stored_labels.get_indexer(pd.Index(selection.group_labels.astype(str)))]
    arrays = deserialize_fields("model", dict(zip(record["fields"], np.array(estimates.T, order="C"), strict=True)))
    if selection.cells.covariates is None:
        return MODEL_FAMILIES[record["family"]](**arrays)
    coefficients = np.array(adata.varm[keys.format_coefficients_key(key)])
    return NegativeBinomialRegression(**arrays, coefficients=coefficients[None])


def iter_non_stale_fits(
    adata: AnnData,
    fit_keys: list[str],
    min_fits: int = 1,
    *,
    family: type[Model] | None = None,
    with_masked: bool = False,
) -> Iterator[StoredFit]:
    """Yield the fits `fit_keys` in order, logging and skipping the stale ones, such as those from before a subset.

    Raise the first `StaleFitError` as soon as fewer than `min_fits` candidates remain. The keyword arguments are those
    of :func:`load_fit`.
    """
    errors = []
    for key in fit_keys:
        try:
            fit = load_fit(adata, key, family=family, with_masked=with_masked)
        except StaleFitError as error:
            errors.append(error)
            if len(fit_keys) - len(errors) < min_fits:
                raise errors[0] from None
            logger.warning("Skipping the fit %r, which is stale.", key)
        else:
            yield fit


def check_arguments_match_fit(fit: StoredFit, layer: str | None, size_factors: str | None) -> None:
    """Raise a ValueError if a user's `layer` or `size_factors` is neither the default nor the one that `fit` uses."""
    params = fit.record["params"]
    is_same_layer = layer in {None, params["layer"], fit.layer}
    if not is_same_layer or size_factors not in {keys.SIZE_FACTORS_KEY, params["size_factors"]}:
        raise ValueError(
            f"model={fit.key!r} was fitted with layer={params['layer']!r} and size_factors={params['size_factors']!r}, "
            f"which conflicts with layer={layer!r} and size_factors={size_factors!r}. Omit those arguments, or model=."
        )
