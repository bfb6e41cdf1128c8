"""Open an h5ad file or a Zarr store as an AnnData whose matrices stay on disk.

anndata's backed mode loads every layer, and its lazy mode needs Dask and xarray, which are optional.
"""

from typing import Any

import h5py
import zarr
from anndata import AnnData
from anndata.io import read_elem, sparse_dataset

ORIGINAL_GENES_KEY = "umifit_original"  # in .uns: the slots of an input whose .raw has other genes than its .var
_STREAMED_SLOTS = ("X", "layers", "obsm", "obsp", "varp")
_LOADED_SLOTS = ("obs", "var", "varm")


def read_store(root: h5py.Group | zarr.Group) -> AnnData:
    """Read the annotations under `root`, and open its matrices without reading their values."""
    slots: dict[str, Any] = {name: _open_element(root[name]) for name in _STREAMED_SLOTS if name in root}
    slots |= {name: read_elem(root[name]) for name in _LOADED_SLOTS if name in root}
    if "uns" in root:
        slots["uns"] = _read_group(root["uns"], streamed_key=ORIGINAL_GENES_KEY)
    if "raw" in root and isinstance(root["raw"], h5py.Group | zarr.Group) and "raw/X" in root:
        slots["raw"] = _read_group(root["raw"], streamed_key="X")
    return AnnData(**slots)


def _read_group(group: Any, streamed_key: str) -> dict[str, Any]:
    """Read the elements of the HDF5 or Zarr `group`, leaving the matrices under `streamed_key` on disk."""
    return {key: _open_element(group[key]) if key == streamed_key else read_elem(group[key]) for key in group}


def _open_element(element: Any) -> Any:
    """Open a numeric matrix or a mapping of them on disk, and read any other element."""
    encoding = element.attrs.get("encoding-type")
    if isinstance(element, h5py.Dataset | zarr.Array):
        is_matrix = element.ndim == 2 and element.dtype.kind in "biuf"
        return element if is_matrix else read_elem(element)
    if encoding in {"csr_matrix", "csc_matrix"}:
        return sparse_dataset(element)
    if encoding in {"dict", None}:  # anndata 0.7 wrote no encoding for mappings
        return {key: _open_element(element[key]) for key in element}
    return read_elem(element)
