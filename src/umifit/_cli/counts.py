"""Select the matrix of counts, and explain which option to use when it holds something else."""

import itertools
import logging
import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from umifit._core.counts.zarr_integrity import get_component

from .arrays import iterate_chunks
from .errors import CommandError, format_names
from .store_reader import ORIGINAL_GENES_KEY

logger = logging.getLogger("umifit")

_RAW_LAYER = "raw_counts"
_COMPRESSED_TYPES = (sparse.csr_matrix, sparse.csr_array, sparse.csc_matrix, sparse.csc_array)


def select_raw_counts(adata: AnnData) -> tuple[AnnData, str | None]:
    """Return an AnnData with all the contents of `adata`, and its layer that holds `.raw.X` (None for X)."""
    raw = adata.raw
    if raw is None:
        raise CommandError(f"The input has no .raw. {_suggest_matrix(adata) or 'Omit --raw.'}")
    if raw.var_names.equals(adata.var_names):
        names = itertools.chain([_RAW_LAYER], (f"{_RAW_LAYER}_{number}" for number in itertools.count(2)))
        layer = next(name for name in names if name not in adata.layers)
        adata.layers[layer] = raw.X
        return adata, layer

    logger.warning(
        ".raw has other genes than X. In the output, X holds its counts, and .uns[%r] the input's X, layers and .var.",
        ORIGINAL_GENES_KEY,
    )
    uns = dict(adata.uns)
    original: dict[str, Any] = {"var": adata.var, "varm": dict(adata.varm), "varp": dict(adata.varp)}
    original["layers"] = _get_layers(adata)
    if adata.X is not None:
        original["X"] = adata.X
    if "log1p" in uns:  # it marks X as log-transformed
        original["log1p"] = uns.pop("log1p")
    uns[ORIGINAL_GENES_KEY] = original
    slots: dict[str, Any] = {"X": raw.X, "var": raw.var, "varm": dict(raw.varm)}
    slots |= {"obs": adata.obs, "obsm": dict(adata.obsm), "obsp": dict(adata.obsp), "uns": uns}
    slots["raw"] = {"X": raw.X, "var": raw.var.copy(), "varm": dict(raw.varm)}
    return AnnData(**slots), None


def check_layer(adata: AnnData, layer: str | None) -> None:
    """Check that `layer`, or X if it is None, exists."""
    if layer is None and adata.X is None:
        raise CommandError(f"The input has no X. {_suggest_matrix(adata) or 'Pass a file of raw counts.'}")
    if layer is not None and layer not in adata.layers:
        raise CommandError(
            f"--layer {layer!r} is not a layer of the input, which has {format_names(_get_layers(adata))}. "
            f"{_suggest_matrix(adata)}".rstrip()
        )


def describe_matrix(layer: str | None, *, from_raw: bool) -> str:
    """Name the selected matrix as the input has it."""
    if from_raw:
        return ".raw"
    return "X" if layer is None else f"layer {layer!r}"


def check_counts(adata: AnnData, layer: str | None, *, from_raw: bool, max_chunk_count: int | None) -> None:
    """Check that the first `max_chunk_count` chunks of the selected matrix, or all if it is None, hold counts."""
    matrix = adata.X if layer is None else adata.layers[layer]
    if (defect := _find_defect(matrix, max_chunk_count)) is not None:
        remedy = (
            _suggest_matrix(adata, excluded=matrix) or "No other matrix in the input holds counts: pass raw counts."
        )
        raise CommandError(f"{describe_matrix(layer, from_raw=from_raw)} holds {defect}. {remedy}")


def _get_layers(adata: AnnData) -> dict[str, Any]:
    """Return the named layers of `adata`, without the entry None that stands for X."""
    return {name: matrix for name, matrix in adata.layers.items() if name is not None}


def _suggest_matrix(adata: AnnData, excluded: object = None) -> str:
    """Return a sentence with the options that select a matrix whose first chunk holds counts, or "" if none does."""
    matrices = {f"pass --layer {shlex.quote(name)}": matrix for name, matrix in _get_layers(adata).items()}
    matrices["pass --raw"] = None if adata.raw is None else adata.raw.X
    matrices["pass neither --layer nor --raw"] = adata.X
    options = [
        option
        for option, matrix in matrices.items()
        if matrix is not None and matrix is not excluded and _find_defect(matrix, max_chunk_count=1) is None
    ]
    return f"To use the counts in the input, {' or '.join(options)}." if options else ""


def _find_defect(matrix: Any, max_chunk_count: int | None) -> str | None:
    """Describe the values that show `matrix` not to be counts. NaN is valid, and means not observed."""
    if matrix.dtype.kind not in "biuf":
        return f"values of type {matrix.dtype}, not numbers"
    has_counts = False
    for chunk_index, values in enumerate(_iterate_values(matrix)):
        if chunk_index == max_chunk_count:
            return None
        if np.isinf(values).any():
            return "infinite values"
        if (values < 0).any():
            return f"negative values (such as {np.nanmin(values):.7g}), so it appears scaled"
        positive_values = values[values > 0]
        fractional_values = positive_values[positive_values % 1 != 0]
        if fractional_values.size:
            return (
                f"non-integer values (such as {fractional_values[0]:.7g}): normalized data, or expected counts that "
                "must be rounded first"
            )
        has_counts |= positive_values.size > 0
    return None if has_counts else "no count above 0"


def _iterate_values(matrix: Any) -> Iterator[np.ndarray]:
    """Yield the stored values of `matrix` in chunks."""
    if isinstance(matrix, CSRDataset | CSCDataset):
        array = get_component(matrix, "data")
    else:
        array = matrix.data if isinstance(matrix, _COMPRESSED_TYPES) else matrix
    for chunk in iterate_chunks(array):
        yield np.asarray(array[chunk])
