"""The contrast, groups and samples of a test for differential bursting, resolved against an AnnData."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._bursting.differential import MIN_REPLICATES, ContrastGroup, run_bursting_tests
from umifit._core.storage import columns
from umifit._core.storage.counts import get_counts
from umifit._core.storage.results import build_gene_group_columns
from umifit._core.storage.samples import PseudobulkSamples
from umifit._core.utils.arrays import Bools, Floats
from umifit._core.utils.labels import find_label_indices
from umifit._core.utils.messages import format_suggestion

LAYER_CONTRAST_KEY = "layers"


def resolve_contrast_groups(
    adata: AnnData, contrast: object, layer: str | None, obs_mask: Bools, n_jobs: int | None
) -> list[ContrastGroup]:
    """Validate `contrast`, and return the counts and the cells of its test and its reference, within `obs_mask`.

    `contrast` is (column, test, reference) for two levels of an `.obs` column, or ("layers", test, reference).
    """
    if not isinstance(contrast, tuple | list) or len(contrast) != 3 or str(contrast[1]) == str(contrast[2]):
        raise ValueError(
            f'contrast must be (column, test, reference) or ("{LAYER_CONTRAST_KEY}", test, reference), with two '
            f"different levels or layers, not {contrast!r}."
        )
    column, *levels = contrast
    # An `.obs` column may also be called "layers".
    if column == LAYER_CONTRAST_KEY and (column not in adata.obs or all(level in adata.layers for level in levels)):
        if layer is not None:
            raise ValueError(f"contrast={contrast!r} already names the layers of counts. Remove layer={layer!r}.")
        return [ContrastGroup(get_counts(adata, level, n_jobs), obs_mask) for level in levels]

    counts = get_counts(adata, layer, n_jobs)
    codes, labels = columns.encode_group_labels(adata, column, obs_mask, argument="contrast")
    contrast_groups = []
    for level in levels:
        level_codes = find_label_indices(labels.tolist(), level)
        if not level_codes:
            raise KeyError(
                f"No selected cell has {level!r} in adata.obs[{column!r}]. {format_suggestion(level, labels)}"
            )
        level_mask = obs_mask.copy()
        level_mask[obs_mask] = np.isin(codes, level_codes)
        contrast_groups.append(ContrastGroup(counts, level_mask))
    return contrast_groups


def compare_contrast_groups(
    adata: AnnData,
    contrast_groups: list[ContrastGroup],
    exposure: Floats,
    gene_mask: Bools,
    copies: Floats,
    *,
    sample_key: str | Sequence[str] | None,
    groupby: str | None,
) -> pd.DataFrame:
    """Resolve `groupby` and `sample_key` against `adata.obs`, and test for differential bursting.

    `contrast_groups` holds the test and the reference, of which cells with zero `exposure` are excluded. `copies` is by
    gene of `gene_mask`. Return the result table, with a labeled row for each group and selected gene.
    """
    test, reference = (ContrastGroup(group.counts, group.obs_mask & (exposure > 0)) for group in contrast_groups)
    for name, contrast_group in (("test", test), ("reference", reference)):
        if not contrast_group.obs_mask.any():
            raise ValueError(f"The contrast's {name} group has no cells with counts. Check mask_obs and size_factors.")
    obs_mask = test.obs_mask | reference.obs_mask

    group_codes = np.zeros(adata.n_obs, dtype=np.int64)
    group_labels = None
    if groupby is not None:
        group_codes[obs_mask], group_labels = columns.encode_group_labels(adata, groupby, obs_mask)

    sample_codes = None
    if sample_key is not None:
        sample_codes = np.zeros(adata.n_obs, dtype=np.int64)
        sample_codes[obs_mask] = PseudobulkSamples.from_obs_columns(adata, sample_key, None, obs_mask).sample_indices
        if min(len(np.unique(sample_codes[group.obs_mask])) for group in (test, reference)) < MIN_REPLICATES:
            raise ValueError(
                f"sample_key={sample_key!r} has no replicates: the test and the reference each need at least "
                f"{MIN_REPLICATES} samples. sample_key=None tests over cells, but does not generalize to other samples."
            )

    statistics = run_bursting_tests(
        [test, reference], exposure, gene_mask, copies, group_codes=group_codes, sample_codes=sample_codes
    )
    row_labels = pd.DataFrame(build_gene_group_columns(adata.var_names[gene_mask], group_labels))
    return row_labels.join(statistics).astype({"status": "category"}).rename(index=str)
