"""Atomic writes to an AnnData, and the checks that an object can be annotated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from anndata import AnnData, Raw

from umifit._core.counts.array_types import OnDiskMatrix
from umifit._core.utils.messages import format_truncated_list

from .columns import get_annotation_frame
from .records import load_record
from .schema import SlotNames

_MAPPING_SLOTS = ("obsm", "varm", "layers", "uns")
_SLOTS = ("obs", "var", *_MAPPING_SLOTS)


@dataclass(frozen=True)
class Changes:
    """Pending writes to an AnnData: for each slot, a dict from key to new value. A value of None removes the key."""

    obs: dict[str, Any] = field(default_factory=dict)
    var: dict[str, Any] = field(default_factory=dict)
    obsm: dict[str, Any] = field(default_factory=dict)
    varm: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, Any] = field(default_factory=dict)
    uns: dict[str, Any] = field(default_factory=dict)

    def __or__(self, later: Changes) -> Changes:
        """Merge two sets of changes. `later` takes precedence for a key that is in both."""
        return Changes(**{slot: getattr(self, slot) | getattr(later, slot) for slot in _SLOTS})

    def list_keys_by_slot(self) -> SlotNames:
        """Return the changed keys of each slot that has any, in the form that :meth:`from_keys_to_remove` takes."""
        return {slot: list(getattr(self, slot)) for slot in _SLOTS if getattr(self, slot)}

    @classmethod
    def from_keys_to_remove(cls, keys_by_slot: Mapping[str, Iterable[str]]) -> Changes:
        """Return the changes that remove the listed keys from each slot, where they are present."""
        return cls(**{slot: dict.fromkeys(map(str, keys)) for slot, keys in keys_by_slot.items()})


def build_removal_changes(record: Mapping[str, Any]) -> Changes:
    """Return the changes that remove the columns and arrays of a `.uns` record and of its diagnostics.

    `record` may be of any kind, or empty. The record itself is not removed.
    """
    result_removal = Changes.from_keys_to_remove(record.get("slots", {}))
    diagnosis_removal = Changes.from_keys_to_remove(record.get("diagnosis_slots", {}))
    return result_removal | diagnosis_removal


def is_mudata(data: object) -> bool:
    """Return whether `data` is a MuData, without importing that optional package."""
    return isinstance(getattr(data, "mod", None), Mapping)


def reject_mudata(data: Any) -> None:
    """Raise a TypeError that lists the modalities if `data` is a MuData."""
    if is_mudata(data):
        raise TypeError(
            'This function takes one matrix, not a MuData. Pass one of its AnnData objects, such as mdata["rna"]; this '
            f"MuData has the modalities {format_truncated_list(list(data.mod))}."
        )


def format_raw_conversion(raw: Raw) -> str:
    """Return the source code that converts `adata.raw` to an AnnData without loading a matrix that is on disk."""
    if isinstance(raw.X, OnDiskMatrix):
        return "anndata.AnnData(adata.raw.X, obs=adata.obs, var=adata.raw.var)"
    return "adata.raw.to_adata()"


def require_anndata(data: object) -> AnnData:
    """Return `data` if it is an AnnData, or raise a TypeError that says how to obtain one."""
    reject_mudata(data)
    if isinstance(data, AnnData):
        return data
    if isinstance(data, Raw):
        remedy = f"Use {format_raw_conversion(data)}"
    elif isinstance(data, pd.DataFrame) and "status" in data:  # a table of results
        remedy = "Pass the AnnData that this table was computed from, which also stores it"
    else:
        remedy = "Wrap the counts: anndata.AnnData(counts)"
    raise TypeError(f"Expected an AnnData, not a {type(data).__name__}. {remedy}.")


def validate_adata(adata: object, *, copy: bool) -> None:
    """Raise, before any computation, if `adata` is not an AnnData or if `copy` is set and its arrays are on disk."""
    adata = require_anndata(adata)
    if copy and adata.isbacked:
        raise ValueError(
            "copy=True would load a backed AnnData into memory. Annotate it in place, which does not change the file, "
            "with mask_obs= to select cells, or open the file with anndata.experimental.read_lazy."
        )
    if copy and _has_on_disk_array(adata):
        raise ValueError(
            "copy=True is not possible, since anndata cannot copy an object that holds an HDF5 or Zarr array. Annotate "
            "it in place, which does not change the file, or open the file with anndata.experimental.read_lazy."
        )


def _has_on_disk_array(adata: AnnData) -> bool:
    """Return whether `X`, a layer or an aligned array of `adata` is stored in HDF5 or Zarr and not wrapped in Dask."""
    slots = adata.layers, adata.obsm, adata.varm, adata.obsp, adata.varp  # `layers` includes X
    return any(isinstance(array, OnDiskMatrix) for slot in slots for array in slot.values())


def apply_changes(adata: AnnData, changes: Changes, *, copy: bool) -> AnnData | None:
    """Apply `changes` to a copy of `adata` and return it if `copy` is set, or else in place and return None.

    If a write fails or is interrupted, all earlier writes are rolled back.
    """
    target = adata.copy() if copy else adata
    if target.is_view or not (isinstance(target.obs, pd.DataFrame) and isinstance(target.var, pd.DataFrame)):
        _materialize_annotations(target)
    previous_obs = get_annotation_frame(target, "obs").copy(deep=False)
    previous_var = get_annotation_frame(target, "var").copy(deep=False)
    previous_entries = {
        slot: {key: getattr(target, slot).get(key) for key in getattr(changes, slot)} for slot in _MAPPING_SLOTS
    }
    try:
        _write_changes(target, changes)
    except BaseException:
        target.obs = previous_obs
        target.var = previous_var
        _write_changes(target, Changes(**previous_entries))
        raise
    return target if copy else None


def _materialize_annotations(adata: AnnData) -> None:
    """Replace `.obs`, `.var` and `.uns` of `adata` with copies in memory.

    This detaches a view from its parent, and loads lazy tables and records, which anndata cannot save.
    """
    obs = get_annotation_frame(adata, "obs").copy()
    var = get_annotation_frame(adata, "var").copy()
    adata.obs = obs
    adata.var = var
    adata.uns = {key: load_record(adata.uns, key) for key in adata.uns}


def _write_changes(adata: AnnData, changes: Changes) -> None:
    """Set or delete each entry of `changes` in `adata`, with no rollback."""
    for slot in _SLOTS:
        for key, value in getattr(changes, slot).items():
            if value is not None:
                getattr(adata, slot)[key] = value
            elif key in getattr(adata, slot):
                del getattr(adata, slot)[key]
