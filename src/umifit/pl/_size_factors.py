"""The plot of the distribution of size factors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from umifit._core.storage import columns, keys
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.transaction import validate_adata
from umifit._docs import add_shared_docs

from . import _utils

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@accept_accessors()
@add_shared_docs
def size_factors(
    adata: AnnData, *, key: Key = keys.SIZE_FACTORS_KEY, groupby: Key | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the distribution of the size factors, as a histogram or as a box plot for each group.

    Cells with no positive finite size factor are counted in the title.

    Parameters
    ----------
    adata
        Holds the size factors, as from :func:`umifit.pp.size_factors`.
    key
        The `.obs` column of size factors.
    groupby
        An `.obs` column whose groups each get a box plot, with the mean, the central 50% and the central 90%.
    $ax

    Examples
    --------
    >>> import umifit as uf
    >>> ax = uf.pl.size_factors(uf.datasets.simulate_nb())
    """
    validate_adata(adata, copy=False)
    if key == keys.SIZE_FACTORS_KEY and key not in adata.obs:
        raise KeyError(f"adata.obs has no {key!r}. Run umifit.pp.size_factors(adata) first.")
    factors = columns.get_numeric_column(adata, key, "key")
    is_shown = np.isfinite(factors) & (factors > 0)
    if not is_shown.any():
        raise ValueError(f"adata.obs[{key!r}] holds no positive numbers. Run umifit.pp.size_factors(adata).")
    factors = factors[is_shown]
    groups = None
    if groupby is not None:
        groups = columns.encode_group_labels(adata, groupby, is_shown, missing_label=_utils.MISSING_GROUP_LABEL)

    ax = _utils.get_axes(ax)
    ax.set_xscale("log")
    if groups is None:
        n_bins = int(np.clip(np.sqrt(len(factors)), 10, 100))
        histogram, log_edges = np.histogram(np.log(factors), bins=n_bins)
        ax.stairs(histogram, np.exp(log_edges), fill=True, color=_utils.SKY_BLUE)
    else:
        _utils.draw_box_plots(ax, factors, *groups)
    title = f"{len(factors):,} cells"
    if not is_shown.all():
        title += f", and {np.count_nonzero(~is_shown):,} with no size factor"
    return _utils.label_axes(ax, title, "Size factor", groupby or "Cells")
