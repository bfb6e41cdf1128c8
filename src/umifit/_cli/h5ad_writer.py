"""Write an AnnData as h5ad without loading the matrices that it has on disk, as anndata's writer would."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import zarr
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from anndata.io import write_elem

from umifit._core.counts.zarr_integrity import get_component

from .arrays import iterate_chunks


def write_h5ad(adata: AnnData, path: Path) -> None:
    """Write all slots of `adata` to the new file `path`."""
    slots: dict[str, Any] = {name: getattr(adata, name) for name in ("obs", "var", "obsm", "varm", "obsp", "varp")}
    slots["uns"] = adata.uns
    slots["layers"] = {name: matrix for name, matrix in adata.layers.items() if name is not None}
    if adata.X is not None:
        slots["X"] = adata.X
    if adata.raw is not None:
        slots["raw"] = {"X": adata.raw.X, "var": adata.raw.var, "varm": adata.raw.varm}

    with h5py.File(path, "x") as file:
        for name, value in slots.items():
            _write_element(file, name, value)
        _set_encoding(file, "anndata", "0.1.0")
        if "raw" in slots:
            _set_encoding(file["raw"], "raw", "0.1.0")


def _write_element(group: h5py.Group, key: str, value: Any) -> None:
    """Write `value` as `group[key]` in anndata's encoding, streaming any matrix in it that is on disk."""
    if isinstance(value, Mapping):
        write_elem(group, key, {})
        for child_key, child in value.items():
            _write_element(group[key], child_key, child)
    elif isinstance(value, CSRDataset | CSCDataset):
        matrix_group = group.create_group(key)
        _set_encoding(matrix_group, f"{value.format}_matrix", "0.1.0")
        matrix_group.attrs["shape"] = value.shape
        for name in ("data", "indices", "indptr"):
            _copy_array(matrix_group, name, get_component(value, name))
    elif isinstance(value, h5py.Dataset | zarr.Array):
        _copy_array(group, key, value)
        _set_encoding(group[key], "array", "0.2.0")
    else:
        write_elem(group, key, value)


def _copy_array(group: h5py.Group, key: str, source: Any) -> None:
    """Copy the HDF5 or Zarr array `source` to `group[key]` without loading all of it."""
    if isinstance(source, h5py.Dataset) and not source.is_virtual and source.external is None:
        group.copy(source, key)  # copies compressed chunks as they are
        return
    target = group.create_dataset(key, shape=source.shape, dtype=source.dtype)
    for chunk in iterate_chunks(source):
        target[chunk] = source[chunk]


def _set_encoding(element: h5py.HLObject, encoding_type: str, encoding_version: str) -> None:
    """Set the attributes of `element` by which anndata selects its reader."""
    element.attrs["encoding-type"] = encoding_type
    element.attrs["encoding-version"] = encoding_version
