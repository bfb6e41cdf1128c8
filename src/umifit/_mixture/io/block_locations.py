"""The locations of a mixture's blocks in an AnnData or a MuData."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.experimental.backed import Dataset2D

from umifit._core.storage import columns, keys, transaction
from umifit._core.storage.accessors import Key
from umifit._core.storage.containers import MultimodalData, cast_to_anndata
from umifit._core.utils.arrays import Bools, Ints
from umifit._core.utils.messages import format_suggestion

type BlockNames = Key | Sequence[Key] | None


@dataclass(frozen=True)
class BlockLocation:
    """The location of one block: an entry of `.obsm`, or some features of `X` or a layer."""

    name: str
    adata: AnnData  # the object that holds the block; in a MuData, the modality
    row_index: Ints  # (cells,): each cell's row in `adata`, or −1
    layer: str | None = None
    obsm_key: str | None = None
    var_mask: Bools | None = None  # (adata.n_vars,): the block's features; None for all

    @property
    def feature_names(self) -> pd.Index:
        """The names of the block's features; for an array in `.obsm`, its column numbers as strings."""
        if self.obsm_key is None:
            return self.adata.var_names if self.var_mask is None else self.adata.var_names[self.var_mask]
        values = self.adata.obsm[self.obsm_key]
        if isinstance(values, Dataset2D):  # `Dataset2D.columns` has no fixed order
            values = values.iloc[:1].to_memory()
        n_features = cast("int", values.shape[1])  # anndata's array types allow an unknown length
        return pd.Index(getattr(values, "columns", range(n_features))).astype(str)


def validate_multimodal_target(data: MultimodalData, *, copy: bool) -> None:
    """Raise unless `data` is an AnnData or a MuData of modalities that can be annotated, and copied if `copy`."""
    if isinstance(data, AnnData) or not transaction.is_mudata(data):
        transaction.validate_adata(cast_to_anndata(data), copy=copy)
        return
    if data.axis == 1:
        raise ValueError(
            "This MuData has axis=1, so its members are sets of cells and not modalities. Concatenate them first: "
            'anndata.concat(dict(mdata.mod), label="sample").'
        )
    for modality in data.mod.values():
        transaction.validate_adata(cast_to_anndata(modality), copy=copy)


def list_block_names(blocks: BlockNames) -> list[str] | None:
    """Return the argument `blocks` as a list, or None for the default."""
    if blocks is None:
        return None
    return [blocks] if isinstance(blocks, str) else list(blocks)


def locate_blocks(data: MultimodalData, blocks: BlockNames, layer: str | None) -> list[BlockLocation]:
    """Return the locations of `blocks`, with `layer` in place of `X`.

    The default is the modalities of a MuData, and the feature types of an AnnData, or else its `X`.
    """
    names = list_block_names(blocks)
    if isinstance(data, AnnData):
        if names is None:
            has_feature_types = keys.FEATURE_TYPES_COLUMN in columns.get_annotation_frame(data, "var")
            names = [keys.FEATURE_TYPES_COLUMN if has_feature_types else "X"]
        locations = [location for name in names for location in _locate_anndata_blocks(data, name, layer)]
    else:
        names = list(data.mod) if names is None else names
        locations = [_locate_modality(data.mod, data.obs_names, name, layer) for name in names]
    if not locations or len({location.name for location in locations}) < len(locations):
        raise ValueError(f"blocks must name at least one block and have no duplicates, but it is {blocks!r}.")
    return locations


def _locate_modality(
    modalities: Mapping[str, MultimodalData], obs_names: pd.Index, name: str, layer: str | None
) -> BlockLocation:
    """Return the location of the modality `name`, with its rows matched to the MuData's `obs_names`."""
    if name not in modalities:
        raise KeyError(f"blocks names {name!r}, which is not a modality. {format_suggestion(name, modalities)}")
    adata = cast_to_anndata(modalities[name])
    if adata.obs_names.equals(obs_names):
        return BlockLocation(name, adata, np.arange(adata.n_obs), layer)
    if not adata.obs_names.is_unique:
        raise ValueError(
            f"The modality {name!r} has duplicate obs_names, so its cells cannot be matched to those of the MuData. "
            "Run obs_names_make_unique()."
        )
    return BlockLocation(name, adata, adata.obs_names.get_indexer(obs_names), layer)


def _locate_anndata_blocks(adata: AnnData, name: str, layer: str | None) -> list[BlockLocation]:
    """Look `name` up as `X`, a layer, an `.obsm` key, a `.var` column and a feature type, in that order.

    A `.var` column gives one block for each of its values, and the others give one block.
    """
    row_index = np.arange(adata.n_obs)
    var = columns.get_annotation_frame(adata, "var")
    layers = [key for key in adata.layers if key is not None]
    if name == "X" or name in layers:
        return [BlockLocation(name, adata, row_index, layer if name == "X" else name)]
    if name in adata.obsm:
        return [BlockLocation(name, adata, row_index, obsm_key=name)]
    if name in var:
        return _split_features_by_column(adata, var[name], layer)
    feature_type_locations = []
    if keys.FEATURE_TYPES_COLUMN in var:
        feature_type_locations = _locate_anndata_blocks(adata, keys.FEATURE_TYPES_COLUMN, layer)
    if matches := [location for location in feature_type_locations if location.name == name]:
        return matches
    choices = ["X", *layers, *adata.obsm, *(location.name for location in feature_type_locations), *var.columns]
    raise KeyError(
        f"blocks names {name!r}, which is not a layer, .obsm key or .var column. {format_suggestion(name, choices)}"
    )


def _split_features_by_column(adata: AnnData, column: pd.Series, layer: str | None) -> list[BlockLocation]:
    """Return one block for each value of the `.var` column, in descending order of size and then by name."""
    if column.isna().any():
        raise ValueError(
            f"adata.var[{column.name!r}] has missing values, so some features have no block. Label or drop them."
        )
    feature_labels = column.astype(str).to_numpy(object)
    sizes = pd.Series(feature_labels).value_counts().sort_index().sort_values(ascending=False, kind="stable")
    row_index = np.arange(adata.n_obs)
    return [
        BlockLocation(name, adata, row_index, layer, var_mask=feature_labels == name if len(sizes) > 1 else None)
        for name in sizes.index
    ]
