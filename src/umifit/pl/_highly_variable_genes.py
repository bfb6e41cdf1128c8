"""The plot of a selection of highly variable genes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from umifit._core.residuals.io import load_gene_selection
from umifit._core.storage import columns
from umifit._core.storage.transaction import validate_adata
from umifit._core.utils.messages import format_suggestion
from umifit._docs import add_shared_docs

from . import _utils
from ._point_labels import annotate_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_N_ANNOTATED_GENES = 12


@add_shared_docs
def highly_variable_genes(adata: AnnData, *, genes: str | Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Plot each gene's residual variance against its mean count, marking the selected genes.

    Parameters
    ----------
    adata
        Holds the result of :func:`umifit.pp.highly_variable_genes`.
    genes
        The genes to label; by default the 12 of highest rank. A label that does not fit is omitted.
    $ax

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.pp.highly_variable_genes(uf.datasets.simulate_nb(), 20, copy=True)
    >>> ax = uf.pl.highly_variable_genes(adata)
    """
    validate_adata(adata, copy=False)
    flavor, table = load_gene_selection(adata)
    requested_genes = [] if genes is None else columns.to_unique_list(genes)
    for name in requested_genes:
        if name not in table.index:
            raise KeyError(f"{name!r} is not in adata.var_names. {format_suggestion(name, table.index)}")
    table = table[(table["mean"] > 0) & (table["variance"] > 0)]
    mean = table["mean"].to_numpy(np.float64)
    variance = table["variance"].to_numpy(np.float64)

    ax = _utils.get_axes(ax)
    ax.set(xscale="log", yscale="log")
    _utils.draw_flagged_points(ax, mean, variance, table["selected"].to_numpy(bool), "highly variable")
    if flavor != "deviance":
        ax.axhline(1, label="expected under the model", **_utils.REFERENCE_LINE_STYLE)
    _utils.extend_y_axis_for_legend(ax)
    ylabel = "Binomial deviance per cell" if flavor == "deviance" else "Variance of Pearson residuals"
    _utils.label_axes(ax, "Highly variable genes", _utils.MEAN_COUNT_LABEL, ylabel, "upper left")
    if genes is None:
        labeled_genes = table.dropna().nsmallest(_N_ANNOTATED_GENES, "rank")
    else:
        labeled_genes = table[table.index.isin(requested_genes)]
    annotate_points(ax, labeled_genes["mean"].to_numpy(), labeled_genes["variance"].to_numpy(), labeled_genes.index)
    return ax
