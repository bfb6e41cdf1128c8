"""The grouping of an AnnData's cells into pseudobulk samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.counts.counts import Counts
from umifit._core.summaries.pseudobulk import sum_by_sample
from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.messages import format_truncated_list

from . import columns


@dataclass(frozen=True)
class PseudobulkSamples:
    """A partition of the selected cells into samples, one for each combination of labels, in the labels' order."""

    adata: AnnData
    obs_mask: Bools  # (all cells,) the selected cells
    sample_indices: Ints  # (selected cells,) each cell's sample
    first_cell_indices: Ints  # (samples,) the index of each sample's first cell among the selected cells
    names: pd.Index  # (samples,)
    key_columns: list[str]  # the `.obs` columns whose labels define the samples

    @classmethod
    def from_obs_columns(
        cls, adata: AnnData, sample_key: str | Sequence[str], groupby: str | None, obs_mask: Bools
    ) -> PseudobulkSamples:
        """Group the cells of `obs_mask` by their labels in the `.obs` columns `sample_key` and `groupby`.

        A sample's name is its labels joined by "_", with a numeric suffix if that would be a duplicate.
        """
        sample_columns = [sample_key] if isinstance(sample_key, str) else sample_key
        if not isinstance(sample_columns, Sequence) or len(sample_columns) == 0:
            raise TypeError(f"sample_key must name one or several columns of adata.obs, not {sample_key!r}.")
        key_columns = columns.to_unique_list(sample_columns if groupby is None else [*sample_columns, groupby])
        codes = {}
        labels = {}
        for column in key_columns:
            argument = "sample_key" if column in sample_columns else "groupby"
            codes[column], labels[column] = columns.encode_group_labels(adata, column, obs_mask, argument=argument)
        sample_indices = pd.DataFrame(codes).groupby(key_columns).ngroup().to_numpy(np.int64, copy=True)
        _, first_cell_indices = np.unique(sample_indices, return_index=True)
        sample_labels = (labels[column][codes[column][first_cell_indices]].astype(str) for column in key_columns)
        names = pd.Series(["_".join(row) for row in zip(*sample_labels, strict=True)])
        occurrence = names.groupby(names).cumcount()  # ("a_b", "c") and ("a", "b_c") join to the same name
        names = names.where(occurrence == 0, names + "-" + occurrence.astype(str))
        return cls(adata, obs_mask, sample_indices, first_cell_indices, pd.Index(names), key_columns)

    @classmethod
    def from_rows(cls, adata: AnnData, obs_mask: Bools) -> PseudobulkSamples:
        """Treat each row of `obs_mask` as one sample, as in bulk data."""
        n_samples = obs_mask.sum()
        return cls(adata, obs_mask, np.arange(n_samples), np.arange(n_samples), adata.obs_names[obs_mask], [])

    @property
    def n_cells(self) -> Ints:
        """The number of cells in each sample."""
        return np.bincount(self.sample_indices)

    def find_inconsistent_samples(self, values: pd.Series) -> pd.Index:
        """Return the names of the samples within which `values`, a column of `.obs`, is not constant."""
        codes, _ = pd.factorize(values[self.obs_mask])
        differs_from_first = codes != codes[self.first_cell_indices][self.sample_indices]
        return self.names[np.unique(self.sample_indices[differs_from_first])]

    def get_sample_metadata(self, names: Sequence[str]) -> pd.DataFrame:
        """Return the `.obs` columns `names` with one row for each sample. Raise if one varies within a sample."""
        obs = columns.get_annotation_frame(self.adata, "obs")
        for name in names:
            inconsistent = self.find_inconsistent_samples(obs[name])
            if len(inconsistent):
                raise ValueError(
                    f"The cells of the samples {format_truncated_list(inconsistent, 3)} disagree on {name!r}. If that "
                    f"column distinguishes samples, pass sample_key={[*self.key_columns, name]!r}. If it is measured "
                    "per cell, store one value for each sample, such as the mean, or omit it."
                )
        first_rows = np.flatnonzero(self.obs_mask)[self.first_cell_indices]
        return obs.iloc[first_rows][list(names)].set_axis(self.names)

    def sum_counts(self, counts: Counts, gene_mask: Bools) -> Floats:
        """Sum `counts` (all cells × all genes) by sample, giving samples × the genes of `gene_mask`. Raise on NaN."""
        selected_counts = counts.select(cells=self.obs_mask, genes=gene_mask)
        sums = sum_by_sample(selected_counts, self.sample_indices, len(self.first_cell_indices))
        is_missing = np.isnan(sums)
        if is_missing.any():
            gene_names = self.adata.var_names[gene_mask][is_missing.any(axis=0)]
            sample_names = self.names[is_missing.any(axis=1)]
            raise ValueError(
                f"The counts contain NaN for the genes {format_truncated_list(gene_names, 3)} in the samples "
                f"{format_truncated_list(sample_names, 3)}, and a sum with missing entries would be too low. Drop "
                "those genes or cells, or replace NaN with 0 if that is its meaning."
            )
        return sums
