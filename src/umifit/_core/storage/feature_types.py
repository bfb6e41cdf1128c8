"""Telling genes from the antibodies, peaks, guides and tags that Cell Ranger puts in the same matrix.

Each feature type is sequenced as a separate library with a separate library size, but a cell has one size factor. The
genes are therefore analyzed without the other features.
"""

import logging
import re
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.utils.arrays import Bools
from umifit._core.utils.messages import format_truncated_list

from . import columns, keys
from .columns import Mask

logger = logging.getLogger("umifit")

GENE_FEATURE_TYPE = "genes"  # stored as `params["features"]` of size factors that were computed from genes
_GENE_TYPE_PATTERN = re.compile(r"gene[ _.]?expression|genes?|gex|rna", re.IGNORECASE)
# As in "Antibody Capture", "X_adt" and "protein_counts", but not in the biotype "protein_coding".
_ANTIBODY_NAME_PATTERN = re.compile(r"antibod|(?<![a-z])(adts?|prot(eins?)?)(?![a-z]|.coding)", re.IGNORECASE)


def _get_feature_types(adata: AnnData) -> pd.Series:
    """Return `var["feature_types"]`, or NaN for each feature if that column is absent."""
    var = columns.get_annotation_frame(adata, "var")
    return var[keys.FEATURE_TYPES_COLUMN] if keys.FEATURE_TYPES_COLUMN in var else pd.Series(np.full(len(var), np.nan))


def _match_feature_types(types: pd.Series, predicate: Callable[[str], object]) -> Bools:
    """Return the mask of the entries of `types` for which `predicate` is true. Missing types never match."""
    return types.isin([name for name in types.dropna().unique() if predicate(str(name))]).to_numpy(bool)


def is_antibody_panel_name(name: str) -> bool:
    """Return whether the name of a feature type or a block denotes an antibody panel, as "ADT" or "protein" do."""
    return bool(_ANTIBODY_NAME_PATTERN.search(name))


def get_library_size_gene_mask(adata: AnnData) -> Bools:
    """Return the mask of the features that count toward the library size.

    These are the genes and the untyped features if `var["feature_types"]` marks any feature as a gene, and else all.
    """
    types = _get_feature_types(adata)
    is_gene = _match_feature_types(types, _GENE_TYPE_PATTERN.fullmatch)
    return is_gene | types.isna().to_numpy(bool) if is_gene.any() else np.ones(len(is_gene), dtype=bool)


def has_gene_feature_type(adata: AnnData) -> bool:
    """Return whether `var["feature_types"]` explicitly marks at least one feature as a gene."""
    return bool(_match_feature_types(_get_feature_types(adata), _GENE_TYPE_PATTERN.fullmatch).any())


def has_only_antibodies(adata: AnnData) -> bool:
    """Return whether `var["feature_types"]` marks every feature as an antibody."""
    return bool(_match_feature_types(_get_feature_types(adata), is_antibody_panel_name).all())


def resolve_feature_mask(adata: AnnData, mask_var: Mask, *, has_custom_exposures: bool = False) -> Bools:
    """Convert a user's `mask_var` to a boolean array over all features, without those that are not genes.

    Excluded features are logged, and a ValueError is raised if none remain. Nothing is excluded if the user passed both
    a `mask_var` and non-default size factors (`has_custom_exposures`).
    """
    var_mask = columns.resolve_mask(adata, "var", mask_var)
    non_gene_mask = var_mask & ~get_library_size_gene_mask(adata)
    if not non_gene_mask.any() or (has_custom_exposures and mask_var is not None):
        return var_mask
    gene_mask = var_mask & ~non_gene_mask
    type_names = format_truncated_list(sorted(map(str, _get_feature_types(adata)[non_gene_mask].unique())))
    remedy = (
        "To model another feature type, copy it to a separate object, adata[:, adata.var['feature_types'] == "
        "...].copy(), and run umifit.pp.size_factors on that."
    )
    if not gene_mask.any():
        raise ValueError(
            f"mask_var selects only {type_names}, whose counts do not scale with the genes' library size. {remedy}"
        )
    logger.warning(
        "Excluding %d %s feature(s), whose counts do not scale with the genes' library size. %s",
        non_gene_mask.sum(),
        type_names,
        remedy,
    )
    return gene_mask


def check_size_factor_feature_type(adata: AnnData, key: str) -> None:
    """Raise a ValueError if the size factors `obs[key]` were computed from genes and only other features remain."""
    record = adata.uns.get(key)
    if not isinstance(record, Mapping) or record.get("params", {}).get("features") != GENE_FEATURE_TYPE:
        return
    types = _get_feature_types(adata)
    if types.notna().all() and not has_gene_feature_type(adata):
        raise ValueError(
            f"adata.obs[{key!r}] has size factors computed from genes, which do not apply to "
            f"{format_truncated_list(types.unique().tolist())} counts. Run umifit.pp.size_factors(adata) again to "
            "compute them from these features."
        )
