"""The count matrix of an AnnData, and the error messages for a matrix that does not contain counts."""

from functools import partial

import numpy as np
from anndata import AnnData

from umifit._core.counts.counts import Counts
from umifit._core.counts.validation import MAX_COUNT, InvalidEntryError, is_positive_count
from umifit._core.utils.arrays import Bools, Floats
from umifit._core.utils.messages import format_suggestion

from .transaction import format_raw_conversion

_N_CELLS_TO_INSPECT = 100  # when looking for counts in another slot

# Limits for telling normalized values from fractional expected counts, which affects only the error message.
_MAX_INTEGER_FRACTION = 0.2  # quantifiers leave integer counts for the genes whose reads map uniquely
_MAX_LOG_VALUE = 40  # larger values are not logarithms of counts
_MAX_SMALLEST_COUNT = 3  # a cell's smallest positive count is assumed to be at most this
_MAX_MEDIAN_COUNT = 1e3  # larger ratios are within the relative tolerance of an integer by chance
_FLOAT32_TOLERANCE = 1e-5  # allows for single-precision rounding in a normalization


def get_counts(adata: AnnData, layer: str | None, n_jobs: int | None) -> Counts:
    """Return `adata.layers[layer]`, or `adata.X` if `layer` is None, as `Counts` that are read with `n_jobs` threads.

    No entry is read yet. An invalid one raises a ValueError that names its cell and gene when it is read.
    """
    if adata.isbacked and adata.is_view:
        raise ValueError(
            "A view of a backed AnnData would be loaded into memory and cannot be annotated. Pass the full object with "
            "mask_obs= or mask_var=, or open the file with anndata.experimental.read_lazy."
        )
    if 0 in adata.shape:
        raise ValueError(f"adata has no {'cells' if adata.n_obs == 0 else 'genes'}. Check the filters applied to it.")
    if layer is not None and layer not in _list_layer_names(adata):
        raise KeyError(f"layer={layer!r} is not in adata.layers. {format_suggestion(layer, _list_layer_names(adata))}")
    if adata.isbacked and not adata.file.is_open:  # anndata closes the file when the object is saved
        adata.file.open()
    matrix: object = None
    if layer is not None:
        matrix = adata.layers[layer]
    elif not adata.isbacked or "X" in adata.file:
        matrix = adata.X
    if matrix is None:
        remedy = _format_counts_location_hint(adata, layer) or "Assign the raw counts to it."
        raise ValueError(f"adata.X is None. {remedy}")
    # The root of the file is always an HDF5 group, although anndata declares that it can be a sparse matrix.
    file = adata.file["/"].file if adata.file.is_open else None  # type: ignore[union-attr]
    build_error = partial(_build_invalid_entry_error, adata, layer, matrix)
    return Counts.from_matrix(matrix, n_jobs=n_jobs, make_invalid_error=build_error, file=file)


def require_complete_counts(adata: AnnData, counts: Counts, purpose: str) -> Counts:
    """Return `counts` set to raise a ValueError when a NaN is read. The message starts with `purpose`, as "PCA"."""

    def build_error(cell: int, gene: int) -> ValueError:
        """Return the error for a NaN at these row and column indices of `adata`."""
        return ValueError(
            f"{purpose} needs every count, but there is a NaN (not observed) in cell {adata.obs_names[cell]!r}, gene "
            f"{adata.var_names[gene]!r}. Drop the genes or the cells with missing counts."
        )

    return counts.reject_missing(build_error)


def _list_layer_names(adata: AnnData) -> list[str]:
    """Return the keys of `adata.layers`, without the key None under which anndata lists `X`."""
    return [name for name in adata.layers if name is not None]


def _read_unvalidated_rows(matrix: object, obs_mask: Bools) -> Floats:
    """Return the non-zero values in the rows `obs_mask` of `matrix` as a flat array, whether or not they are counts."""
    return Counts.from_matrix(matrix).select(cells=obs_mask).read_unvalidated_values()


def _build_invalid_entry_error(
    adata: AnnData, layer: str | None, matrix: object, error: InvalidEntryError
) -> ValueError:
    """Return the user-facing error for an invalid entry of `matrix`, which is `layer` of `adata` (None for `X`).

    The message gives the value, its cell and gene, the likely cause and a remedy.
    """
    slot = "adata.X" if layer is None else f"adata.layers[{layer!r}]"
    value = error.value
    entry = f"({value:.7g} in cell {adata.obs_names[error.cell]!r}, gene {adata.var_names[error.gene]!r})"
    location_hint = _format_counts_location_hint(adata, layer)
    remedy = location_hint or "Start from the raw counts."
    if np.isinf(value):
        return ValueError(f"{slot} has infinite values {entry}. {location_hint or 'Mark missing entries with NaN.'}")
    if value < 0:
        return ValueError(
            f"{slot} has negative values {entry}, so it appears scaled, or it marks missing entries with a value other "
            f"than NaN. {remedy}"
        )
    if value > MAX_COUNT:
        return ValueError(f"{slot} has values above the limit of {MAX_COUNT:g} for a count {entry}. {remedy}")
    row = _read_unvalidated_rows(matrix, np.arange(adata.n_obs) == error.cell).astype(np.float64)
    is_logged_by_scanpy = layer is None and "log1p" in adata.uns
    if (row < 0).any() or is_logged_by_scanpy or _is_likely_normalized(row[is_positive_count(np.ceil(row))]):
        return ValueError(f"{slot} has non-integer values {entry}, so it appears normalized or scaled. {remedy}")
    return ValueError(
        f"{slot} has non-integer values {entry} that appear to be fractional expected counts, as from alevin, kallisto "
        f"or SoupX. If so, round them: {slot} = np.round({slot}). {location_hint}".rstrip()
    )


def _is_likely_normalized(values: Floats) -> bool:
    """Return whether one cell's positive `values` appear normalized, as opposed to being fractional expected counts.

    They do if they sum to a power of 10 or are integers times one factor, either directly or after inverting a
    log(1 + x) or square-root transform.
    """
    if is_positive_count(values).mean() > _MAX_INTEGER_FRACTION:
        return False
    candidates = [values]
    if values.max() < _MAX_LOG_VALUE:
        candidates += [np.expm1(values), np.exp2(values) - 1, 10**values - 1, values**2]
    for untransformed in candidates:
        log_total = np.log10(untransformed.sum())
        if abs(log_total - round(log_total)) < _FLOAT32_TOLERANCE:
            return True
        # One row for each possible value of the smallest count.
        implied_counts = np.arange(1, _MAX_SMALLEST_COUNT + 1)[:, None] * untransformed / untransformed.min()
        is_integer = np.abs(implied_counts - np.round(implied_counts)) < _FLOAT32_TOLERANCE * implied_counts
        if is_integer.all(axis=1).any() and np.median(implied_counts) < _MAX_MEDIAN_COUNT:
            return True
    return False


def _format_counts_location_hint(adata: AnnData, layer: str | None) -> str:
    """Return a sentence on how to use the counts in a slot other than `layer`, or "" if no other slot has counts.

    The other layers, `X` and `.raw` are judged by their first cells. Slots with "count" in their names come first.
    """
    matrices_by_hint: dict[str, object] = {
        f'Pass layer="{name}".': adata.layers[name] for name in _list_layer_names(adata) if name != layer
    }
    if layer is not None and not adata.isbacked:
        matrices_by_hint["adata.X holds counts: pass layer=None."] = adata.X
    if adata.raw is not None:
        matrices_by_hint[f"adata.raw holds counts: use adata = {format_raw_conversion(adata.raw)}."] = adata.raw.X
    for hint in sorted(matrices_by_hint, key=lambda hint: "count" not in hint.lower().partition(":")[0]):
        if matrices_by_hint[hint] is None:
            continue
        values = _read_unvalidated_rows(matrices_by_hint[hint], np.arange(adata.n_obs) < _N_CELLS_TO_INSPECT)
        is_positive = is_positive_count(values)
        if is_positive.any() and (is_positive | (values == 0) | np.isnan(values)).all():
            return hint
    return ""
