"""The keys that umifit writes or reads in an AnnData, and the rules for replacing a record in `.uns`.

The columns of a single analysis are named beside the code that stores them: see `_core.residuals.io`,
`_mixture.io.storage` and `_fluctuation.io.keys`.
"""

from collections.abc import Mapping

FORMAT_VERSION = 1

# Columns of `.obs` and `.var`.
FEATURE_TYPES_COLUMN = "feature_types"
TOTAL_COUNT_COLUMNS = ("total_counts", "n_counts", "nCount_RNA")  # as scanpy and Seurat write them
BEST_MODEL_COLUMN = "best_model"

# Default keys in `.uns`.
SIZE_FACTORS_KEY = "size_factors"  # also the `.obs` column
COMPARISON_KEY = "compare_models"
HVG_KEY = "hvg"  # as in scanpy
PCA_KEY = "pca"  # as in scanpy
MIXTURE_KEY = "mixture"
DIFFERENTIAL_EXPRESSION_KEY = "differential_expression"
DIFFERENTIAL_BURSTING_KEY = "differential_bursting"

# Type keys: the kind of a record is identified by the presence of one key, in the record or in its "params".
FIT_TYPE_KEY = "umifit_format"
RESULTS_TYPE_KEY = "umifit_results"
MIXTURE_TYPE_KEY = "umifit_mixture"
PREDICTION_TYPE_KEY = "umifit_prediction"
SIZE_FACTORS_TYPE_KEY = "totals"
COMPARISON_TYPE_KEY = "models"
PCA_TYPE_KEY = "variance"

# The keys of `.uns` that are reserved even while absent, each with the type key of the only record allowed there.
_RESERVED_UNS_KEYS = {
    SIZE_FACTORS_KEY: SIZE_FACTORS_TYPE_KEY,
    COMPARISON_KEY: COMPARISON_TYPE_KEY,
    PCA_KEY: PCA_TYPE_KEY,
    HVG_KEY: None,  # never available to `key_added`
}


def format_column_name(key: str, name: str) -> str:
    """Return the name of the `.var` or `.obs` column for the quantity `name` of the result `key`."""
    return f"{key}_{name}"


def format_fit_array_key(key: str) -> str:
    """Return the `.varm` key of the estimates (genes × groups × fields) of the fit `key`."""
    return f"{key}_fit"


def format_coefficients_key(key: str) -> str:
    """Return the `.varm` key of the regression coefficients (genes × coefficients) of the fit `key`."""
    return f"{key}_coef"


def format_obs_mask_key(key: str) -> str:
    """Return the name of the `.obs` column that stores the `mask_obs` of the fit `key`."""
    return f"{key}_fitted"


def format_fit_size_factors_key(key: str) -> str:
    """Return the name of the `.obs` column of size factors that belong to the fit `key` alone, as the binomial's do."""
    return format_column_name(key, SIZE_FACTORS_KEY)


def format_pooling_clusters_key(key: str) -> str:
    """Return the name of the `.obs` column of the clusters that were computed for the pooled size factors `key`."""
    return format_column_name(key, "clusters")


def format_diagnosis_key(key: str) -> str:
    """Return the `.varm` key of the diagnostics (genes × fields) of the fit `key`."""
    return f"{key}_diagnosis"


def format_cell_variance_key(key: str) -> str:
    """Return the name of the `.obs` column of each cell's residual variance under the fit `key`."""
    return format_column_name(key, "residual_variance")


def format_residuals_key(kind: str) -> str:
    """Return the name of the layer for residuals of one `kind`, such as "pearson"."""
    return f"{kind}_residuals"


def validate_key_name(key: object) -> str:
    """Return a user's `key_added`, or raise a ValueError if it is not a valid name in an HDF5 or Zarr file."""
    if not isinstance(key, str) or not key or key in {".", ".."} or {"/", "\\"} & set(key):
        raise ValueError(f"key_added must be a non-empty name without slashes, which cannot be saved, not {key!r}.")
    return key


def check_format_version(key: str, version: int, *, is_known_type: bool = True) -> None:
    """Raise a ValueError if the record `uns[key]` is from a later umifit: its `version` or its type is unknown."""
    if version > FORMAT_VERSION or not is_known_type:
        raise ValueError(f"adata.uns[{key!r}] was saved by a later version of umifit. Upgrade umifit to read it.")


def has_record(uns: Mapping[str, object], key: str, type_key: str) -> bool:
    """Return whether `uns[key]` is a record of the kind identified by `type_key`, in the record or its "params"."""
    record = uns.get(key)
    if not isinstance(record, Mapping):
        return False
    params = record.get("params")
    return type_key in record or (isinstance(params, Mapping) and type_key in params)


def validate_output_key(uns: Mapping[str, object], key: object, type_key: str) -> str:
    """Return `key` if a new record of the kind `type_key` may be written to `uns[key]`, or raise a ValueError.

    The key must be a valid name that is not reserved for another kind, and be unused or hold a record of the same kind.
    """
    key = validate_key_name(key)
    is_reserved = _RESERVED_UNS_KEYS.get(key, type_key) != type_key
    if is_reserved or (key in uns and not has_record(uns, key, type_key)):
        raise ValueError(
            f"adata.uns[{key!r}] is used or reserved by another kind of result. Rename that entry, or pass another "
            "key_added=."
        )
    return key
