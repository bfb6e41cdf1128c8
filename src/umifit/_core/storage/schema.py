"""The file format: the keys of the records in `.uns`, and the stored key of each dataclass field.

Saved files hold these keys, so none may change without a new `keys.FORMAT_VERSION` and a migration. To rename a field
in the code, change only its name in `STORED_KEYS`. A list of strings reads back from a file as an array.
"""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import pandas as pd

type RecordKind = Literal["model", "gene_diagnostics", "correlation", "block", "outlier_model", "cluster_choice"]
type Params = dict[str, Any]  # the arguments of the call, under their public names
type SlotNames = dict[str, list[str]]  # by slot, such as "var": the entries that are removed with the record

# For each kind of record: the name of a field in the code, and its key in saved files.
STORED_KEYS: Mapping[RecordKind, Mapping[str, str]] = {
    "model": {
        "status": "status",
        "n_cells": "n_cells",
        "total": "total",
        "n_parameters": "n_parameters",
        "mean": "mean",
        "loglik": "loglik",
        "dispersion": "dispersion",
        "dispersion_se": "dispersion_se",
        "dispersion_trend": "dispersion_trend",
        "dispersion_score": "dispersion_score",
        "coefficients": "coefficients",
        "library_size": "depth",
        "total_deviance": "total_deviance",
        "zero_fraction": "zero_fraction",
        "zero_loglik_increase": "zero_gain",
        "log_switching_time": "slowness",
        "log_switching_time_score": "slowness_score",
        "regime": "regime",
        "copies": "copies",
        "half_life": "half_life",
        "frequency_low": "frequency_low",
        "frequency_high": "frequency_high",
        "size_low": "size_low",
        "size_high": "size_high",
    },
    # The suffixes of the `.var` columns, in the order of the columns of `varm["<key>_diagnosis"]`.
    "gene_diagnostics": {
        "residual_variance": "residual_variance",
        "fit_pvalue": "fit_pvalue",
        "fit_padj": "fit_padj",
        "zeros_observed": "zeros_observed",
        "zeros_expected": "zeros_expected",
        "zeros_pvalue": "zeros_pvalue",
        "tail_pvalue": "tail_pvalue",
        "depth_pvalue": "depth_pvalue",
    },
    "correlation": {"matrix": "matrix", "eigenvalues": "eigenvalues", "null_eigenvalues": "null_eigenvalues"},
    "block": {
        "name": "name",
        "is_gaussian": "gaussian",
        "exposure_method": "scaling",
        "reference_count": "level",
        "feature_indices": "used",
        "weight": "weight",
        "tempering_exponent": "share",
        "variance_inflation": "spread",
    },
    "outlier_model": {
        "class_exposure": "exposure",
        "whitening": "whitening",
        "biological_variance": "spread",
        "trend_coefficients": "trend",
        "log_exposure_grid": "depths",
        "residual_sd": "scales",
        "thresholds": "limits",
    },
    "cluster_choice": {"loglik_increase": "gain", "standard_error": "error", "n_clusters": "n_clusters"},
}


def serialize_fields(kind: RecordKind, source: object) -> Any:
    """Return a dict of the attributes of `source` that `STORED_KEYS[kind]` lists, under their stored keys."""
    return {key: getattr(source, field) for field, key in STORED_KEYS[kind].items()}


def deserialize_fields(kind: RecordKind, record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `record` that `STORED_KEYS[kind]` lists, under their field names."""
    return {field: record[key] for field, key in STORED_KEYS[kind].items() if key in record}


class SizeFactorRecord(TypedDict):
    """`uns["size_factors"]`."""

    params: Params
    mean_depth: NotRequired[float]  # the mean library size, if the factors are library sizes divided by it
    n_genes: NotRequired[int]  # the number of genes in those library sizes
    automatic: NotRequired[bool]  # whether another call computed the factors from its own layer


class CorrelationRecord(TypedDict):
    """The correlation between the residuals of the most expressed genes."""

    matrix: np.ndarray  # genes × genes
    eigenvalues: np.ndarray
    null_eigenvalues: np.ndarray  # expected if the genes are independent
    genes: np.ndarray  # their names
    n_cells: int


class DiagnosisRecord(TypedDict):
    """The results of `tl.diagnose` that have no row for each gene or cell."""

    params: Params
    correlation: CorrelationRecord
    samples: NotRequired[pd.DataFrame]


class DiagnosableRecord(TypedDict):
    """The entries that `tl.diagnose` adds to the record of a fit or a mixture."""

    diagnosis: NotRequired[DiagnosisRecord]
    diagnosis_slots: NotRequired[SlotNames]


class FitRecord(DiagnosableRecord):
    """A per-gene fit, whose estimates are in `varm["<key>_fit"]`."""

    umifit_format: int  # the format version; this key identifies the kind of record
    family: str  # the name of the distribution, such as "nb"
    params: Params
    fields: list[str]  # the stored keys along the last axis of the `.varm` array
    labels: np.ndarray | None  # the group labels, or None without `groupby`
    cells: str  # the fingerprint of the fitted cells
    slots: SlotNames


class ModelComparisonRecord(TypedDict):
    """`uns["compare_models"]`."""

    params: Params
    models: list[str]  # the keys of the compared fits
    slots: SlotNames


class ResultsRecord(TypedDict):
    """The table of a test or of a fluctuation fit."""

    umifit_results: int  # the format version; this key identifies the kind of record
    function: str  # the name of the `tl` function
    params: Params
    table: pd.DataFrame
    groups: NotRequired[pd.DataFrame]  # this and the next two: `tl.differential_expression`
    samples: NotRequired[pd.DataFrame]
    dispersions: NotRequired[pd.DataFrame]
    var_columns: NotRequired[list[str]]  # the `.var` columns of a fluctuation analysis


class BlockRecord(TypedDict):
    """The components of one block of a mixture."""

    name: str
    gaussian: bool
    scaling: str  # the method of the size factors
    level: np.ndarray  # each feature's reference count
    used: np.ndarray  # the indices of the modeled features in `features`
    weight: float
    share: float  # the tempering exponent
    spread: np.ndarray | None  # the variance inflation
    norms: NotRequired[dict[str, np.ndarray]]  # the outlier model, with the keys of "outlier_model"
    mean: np.ndarray  # clusters × modeled features
    dispersion: np.ndarray
    features: np.ndarray  # the names of all of the block's features


class ClusterChoiceRecord(TypedDict):
    """The held-out log-likelihoods that chose the number of clusters."""

    gain: np.ndarray  # the increases in log-likelihood
    error: np.ndarray  # their standard errors
    n_clusters: int


class MixtureRecord(DiagnosableRecord):
    """`uns["mixture"]`."""

    umifit_mixture: int  # the format version; this key identifies the kind of record
    params: Params
    labels: np.ndarray  # the cluster labels
    prevalence: np.ndarray  # the mixing weights
    blocks: dict[str, BlockRecord]  # by index, as text
    diagnosable: bool  # whether the first block holds counts in `X` or a layer
    slots: SlotNames
    choice: NotRequired[ClusterChoiceRecord]
    diagnosed: NotRequired[str]  # the fingerprint of the clusters and counts that `diagnosis` describes
    family: NotRequired[str]  # of the per-gene fit that was diagnosed


type ModelRecord = FitRecord | MixtureRecord  # what `model=` can refer to


class PredictionRecord(TypedDict):
    """`uns["predicted"]`."""

    umifit_prediction: int  # the format version; this key identifies the kind of record
    params: Params
    labels: np.ndarray  # the class labels
    slots: SlotNames
