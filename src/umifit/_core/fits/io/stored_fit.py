"""A fit loaded from an AnnData, with access to the cells and the counts that it describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.counts.counts import Counts
from umifit._core.models.base import Model
from umifit._core.storage import columns, keys
from umifit._core.storage.counts import get_counts
from umifit._core.storage.schema import ModelRecord
from umifit._core.summaries.cells import Cells
from umifit._core.summaries.totals import compute_gene_totals
from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.messages import format_suggestion, format_truncated_list

from .inputs import CellSelection

_N_CELLS_TO_INSPECT = 100  # to test whether a layer still contains counts
_GENE_TOTAL_RTOL = 1e-14  # sums of counts are exact up to 2⁵³, and beyond that depend on the order of summation


class StaleFitError(ValueError):
    """The data have changed since a fit was made."""


@dataclass(frozen=True)
class StoredFit:
    """A loaded fit that has been verified against the current cells of `adata`, or a subset of its genes or groups."""

    adata: AnnData
    key: str  # in `adata.uns`
    record: ModelRecord  # a mixture's, if `model` is the per-gene fit of its clusters
    model: Model  # groups × selected genes
    cell_selection: CellSelection
    gene_mask: Bools  # (all genes,) the selected genes
    has_all_groups: bool = True  # False after `select_group`

    @property
    def cells(self) -> Cells:
        """The exposures, group indices and covariates of the fitted cells."""
        return self.cell_selection.cells

    @property
    def gene_names(self) -> pd.Index:
        """The names of the selected genes."""
        return self.adata.var_names[self.gene_mask]

    @property
    def total_counts(self) -> Floats:
        """Each selected gene's total count over all groups."""
        return self.model.total.sum(axis=0)

    @property
    def mean_counts(self) -> Floats:
        """Each selected gene's mean count over the cells in which it is not missing."""
        return self.total_counts / np.maximum(self.model.n_cells.sum(axis=0), 1)

    @property
    def usable_gene_mask(self) -> Bools:
        """The mask, over the selected genes, of those with a positive total count and estimates."""
        return self.model.is_complete & (self.total_counts > 0)

    def find_gene_indices(self, names: str | Sequence[str]) -> Ints:
        """Return the indices of the genes `names` among the selected genes; a duplicated name gives all its matches.

        Raise if a name is unknown, or if none of its genes has counts and estimates.
        """
        usable_gene_mask = self.usable_gene_mask
        indices = []
        for name in columns.to_unique_list(names):
            if name not in self.adata.var_names:
                raise KeyError(f"{name!r} is not in adata.var_names. {format_suggestion(name, self.adata.var_names)}")
            is_match = usable_gene_mask & (self.gene_names == name)
            if not is_match.any():
                raise ValueError(
                    f"{name!r} has no counts or no estimates in the fit {self.key!r}. Choose another gene."
                )
            indices += np.flatnonzero(is_match).tolist()
        if not indices:
            raise ValueError("genes is empty. Name at least one gene.")
        return np.array(indices)

    def select_genes(self, genes: Bools) -> StoredFit:
        """Return the fit restricted to `genes`, a mask over the currently selected genes."""
        gene_mask = self.gene_mask.copy()
        gene_mask[self.gene_mask] = genes
        return replace(self, model=self.model[:, genes], gene_mask=gene_mask)

    def select_group(self, group: object) -> StoredFit:
        """Return the fit restricted to the cells and estimates of the group labeled `group`, or unchanged for None."""
        if group is None:
            return self
        labels = self.cell_selection.group_labels
        if labels is None:
            raise ValueError(f"group={group!r} needs a fit made with groupby=, and {self.key!r} was made without.")
        group_mask = labels.astype(str) == str(group)
        if not group_mask.any():
            raise KeyError(f"group={group!r} is not in the fit {self.key!r}. {format_suggestion(group, labels)}")
        is_member = group_mask[self.cells.group]
        fitted_mask = self.cell_selection.fitted_mask.copy()
        fitted_mask[self.cell_selection.fitted_mask] = is_member
        cells = Cells.from_exposures(self.cells.exposure[is_member])
        selection = CellSelection(fitted_mask, fitted_mask, cells, labels[group_mask])
        return replace(self, model=self.model[group_mask], cell_selection=selection, has_all_groups=False)

    def get_counts(self, n_jobs: int | None = None, *, verify: bool = True) -> Counts:
        """Return the counts of the fitted cells and the selected genes.

        `verify` makes one pass to check their gene totals against the fit. A caller that computes those totals anyway
        can skip it and call :meth:`verify_gene_totals`.
        """
        counts = get_counts(self.adata, self.layer, n_jobs)
        counts = counts.select(cells=self.cell_selection.fitted_mask, genes=self.gene_mask)
        if verify:
            self.verify_gene_totals(compute_gene_totals(counts))
        return counts

    @cached_property
    def layer(self) -> str | None:
        """The layer that currently contains the fitted counts, or None for `X`."""

        def has_matching_totals(totals: Floats) -> bool:
            return not self._flag_changed_genes(totals).any()

        fitted_mask = self.cell_selection.fitted_mask
        return find_counts_layer(self.adata, self.key, self.record, fitted_mask, self.gene_mask, has_matching_totals)

    def verify_gene_totals(self, totals: Floats) -> None:
        """Raise a `StaleFitError` if `totals`, the selected genes' current total counts, differ from the fit's."""
        is_changed = self._flag_changed_genes(totals)
        if is_changed.any():
            gene_names = format_truncated_list(self.gene_names[is_changed], 3)
            raise build_stale_fit_error(self.key, self.record, f"the counts of {gene_names} have")

    def _flag_changed_genes(self, totals: Floats) -> Bools:
        """Return the mask of the selected genes whose entry in `totals` differs from their total count in the fit."""
        return ~np.isclose(totals, self.total_counts, rtol=_GENE_TOTAL_RTOL, atol=0)


def find_counts_layer(
    adata: AnnData,
    key: str,
    record: ModelRecord,
    obs_mask: Bools,
    gene_mask: Bools,
    has_matching_totals: Callable[[Floats], bool],
) -> str | None:
    """Return the layer (None for `X`) that now contains the counts of the fit or mixture `key`.

    Users often move the counts to a layer and normalize `X`, also after a fit. The layer in `record` is returned if it
    still contains counts, or if it is `X` and there are no layers. Otherwise the result is the first layer whose gene
    totals, within `obs_mask` and `gene_mask`, satisfy `has_matching_totals`. Raise a `StaleFitError` if none does.
    """

    def try_compute_totals(layer: str | None, cell_mask: Bools) -> Floats | None:
        """Return the gene totals of `layer` over `cell_mask`, or None if it does not contain counts."""
        if layer is None and not adata.isbacked and adata.X is None:
            return None
        counts = get_counts(adata, layer, None).select(cells=cell_mask, genes=gene_mask)
        try:
            return compute_gene_totals(counts)
        except ValueError:
            return None

    recorded_layer = record["params"]["layer"]
    layers = list(dict.fromkeys([None, *adata.layers]))
    if recorded_layer is None and layers == [None]:
        return None
    first_cells_mask = obs_mask & (np.cumsum(obs_mask) <= _N_CELLS_TO_INSPECT)
    if recorded_layer in layers and try_compute_totals(recorded_layer, first_cells_mask) is not None:
        return recorded_layer
    for layer in layers:
        if try_compute_totals(layer, first_cells_mask) is None:
            continue
        totals = try_compute_totals(layer, obs_mask)
        if totals is not None and has_matching_totals(totals):
            return layer
    location = "X" if recorded_layer is None else repr(recorded_layer)
    raise build_stale_fit_error(key, record, f"the counts in {location}, of which no layer has a copy, have")


def build_stale_fit_error(key: str, record: ModelRecord, subject: str) -> StaleFitError:
    """Return the error that the fit or mixture `key` is stale, which names the function to run again.

    `subject` says what changed and ends in its verb, as in "the genes have".
    """
    if keys.MIXTURE_TYPE_KEY in record:
        kind = "mixture"
        function = "mixture"
    else:
        kind = "fit"
        function = f"fit_{record['family']}"
    return StaleFitError(
        f"The {kind} {key!r} is stale: {subject} changed since it was computed. Run umifit.tl.{function} again."
    )
