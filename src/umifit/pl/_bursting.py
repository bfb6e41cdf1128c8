"""Plots of a telegraph fit: the burst parameters of all genes, and the confidence region of one gene's rates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from umifit._bursting.confidence_region import compute_confidence_region
from umifit._core.fits.io.storage import load_fit
from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.models.telegraph import Regime, Telegraph
from umifit._core.numerics.pvalues import compute_loglik_threshold
from umifit._core.utils.arrays import Bools, Floats
from umifit._core.utils.messages import format_truncated_list
from umifit._docs import add_shared_docs

from . import _utils
from ._point_labels import annotate_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_REGIME_COLORS = {Regime.bursty: _utils.BLUE, Regime.two_state: _utils.VERMILION}
_CONFIDENCE_LEVELS = (0.5, 0.8, 0.95, 0.999)
_CONFIDENCE_COLORS = ("#2171b5", "#6baed6", "#bdd7e7", "#eff3ff")
_OPEN_BOUND_LIMITS = (1e-30, 1e30)  # replace bounds of 0 and ∞, which a logarithmic axis cannot draw


@add_shared_docs
def bursting(
    adata: AnnData,
    model: str = "telegraph",
    *,
    genes: str | Sequence[str] | None = None,
    per_hour: bool = False,
    group: object = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each gene's burst size against its burst frequency, colored by regime.

    Genes with no estimates are counted in the title.

    Parameters
    ----------
    adata
        Holds the result of :func:`umifit.tl.fit_telegraph`.
    model
        The key of the telegraph fit.
    genes
        The genes to label and to draw with their confidence intervals. An unbounded interval extends beyond the axes.
    per_hour
        Show the frequency per hour instead of per mRNA lifetime, which needs a fit made with `half_life`.
    $group
    $ax

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_telegraph(uf.datasets.simulate_telegraph(), copy=True)
    >>> ax = uf.pl.bursting(adata, genes="gene_0")
    """
    fit = load_fit(adata, model, family=Telegraph).select_group(group)
    params = fit.record["params"]
    if per_hour and params["half_life"] is None:
        raise ValueError(f"per_hour=True needs half-lives. Run umifit.tl.fit_telegraph with half_life=, for {model!r}.")
    is_requested = np.isin(np.arange(len(fit.total_counts)), [] if genes is None else fit.find_gene_indices(genes))
    estimates = fit.model.get_estimate_columns(params)
    unit_suffix = "_per_hour" if per_hour else ""
    frequency = estimates[f"burst_frequency{unit_suffix}"]
    size = estimates["burst_size"]
    is_shown = np.isfinite(frequency * size)

    ax = _utils.get_axes(ax)
    _draw_genes_by_regime(ax, frequency[is_shown], size[is_shown], estimates["regime"][is_shown])
    is_labeled = is_shown & is_requested
    x = frequency[is_labeled]
    y = size[is_labeled]
    ax.scatter(x, y, s=22, facecolors="white", edgecolors="black", linewidths=1, zorder=4)
    if params["intervals"] is not None:
        x_bounds = [estimates[f"burst_frequency_{bound}{unit_suffix}"][is_labeled] for bound in ("low", "high")]
        y_bounds = [estimates[f"burst_size_{bound}"][is_labeled] for bound in ("low", "high")]
        _draw_intervals(ax, x, y, x_bounds, y_bounds)
    _utils.extend_y_axis_for_legend(ax)
    annotate_points(ax, x, y, _format_point_names(fit, is_labeled))

    title = _format_bursting_title(fit, estimates["regime"], is_shown)
    xlabel = f"Burst frequency ({'per hour' if per_hour else params['units']['rates']})"
    return _utils.label_axes(ax, title, xlabel, f"Burst size\n({params['units']['burst_size']})", "upper right")


def _draw_genes_by_regime(ax: Axes, frequency: Floats, size: Floats, regime_names: np.ndarray) -> None:
    """Draw burst `size` against burst `frequency` on logarithmic axes, as one series for each bursting regime."""
    ax.set(xscale="log", yscale="log")
    if len(size) == 0:
        ax.set(xlim=(0.1, 10), ylim=(1, 100))
    for regime, color in _REGIME_COLORS.items():
        in_regime = regime_names == regime.name
        label = f"{_format_regime_name(regime.name)} ({in_regime.sum():,})"
        _utils.draw_points(ax, frequency[in_regime], size[in_regime], color, label, n_total_points=len(size))


def _draw_intervals(ax: Axes, x: Floats, y: Floats, x_bounds: list[Floats], y_bounds: list[Floats]) -> None:
    """Draw horizontal and vertical error bars through the points (`x`, `y`), and fix the limits of `ax`.

    `x_bounds` and `y_bounds` each hold the lower and the upper bounds. Only positive finite bounds widen the limits.
    """
    endpoints = np.column_stack([np.concatenate([*x_bounds, x, x]), np.concatenate([y, y, *y_bounds])])
    ax.update_datalim(endpoints[((endpoints > 0) & (endpoints < np.inf)).all(axis=1)])
    ax.autoscale_view()
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    ax.hlines(y, *np.clip(x_bounds, *_OPEN_BOUND_LIMITS), color="black", linewidth=1)
    ax.vlines(x, *np.clip(y_bounds, *_OPEN_BOUND_LIMITS), color="black", linewidth=1)


def _format_point_names(fit: StoredFit, is_labeled: Bools) -> list[str]:
    """Return the gene name of each true entry of `is_labeled` (groups × genes), with its group if `fit` has several."""
    group_indices, gene_indices = is_labeled.nonzero()
    gene_names = fit.gene_names[gene_indices]
    group_labels = fit.cell_selection.group_labels
    if group_labels is None or len(group_labels) <= 1:
        return list(gene_names)
    return [f"{name}, {label}" for name, label in zip(gene_names, group_labels[group_indices], strict=True)]


def _format_bursting_title(fit: StoredFit, regime_names: np.ndarray, is_shown: Bools) -> str:
    """Return the title of :func:`bursting`: the fit, any capture efficiency, and the numbers of genes not shown.

    `regime_names` and `is_shown` have shape (groups, genes).
    """
    title = _format_telegraph_title(fit)
    capture = fit.record["params"]["capture"]
    if capture < 1:
        title += f", capture {capture:g}"
    n_poisson = np.count_nonzero(regime_names == Regime.poisson.name)
    n_omitted = np.count_nonzero(fit.model.is_fitted & ~is_shown)
    omitted_counts = {"Poisson": n_poisson, "with no estimate": n_omitted - n_poisson}
    note = ", ".join(f"{count:,} {reason}" for reason, count in omitted_counts.items() if count)
    return f"{title}\nnot shown: {note}" if note else title


def _format_telegraph_title(fit: StoredFit) -> str:
    """Return the title of a telegraph `fit`, with its number of cells and whether its rates are per allele."""
    copies = fit.record["params"]["copies"]
    return f"{_utils.format_fit_title(fit)}: {len(fit.cells):,} cells, {'1 copy' if copies == 1 else 'per allele'}"


def _format_regime_name(regime: str) -> str:
    """Return the stored name `regime` for display, such as "two-state" for "two_state"."""
    return regime.replace("_", "-")


@add_shared_docs
def telegraph_profile(
    adata: AnnData, gene: str, *, model: str = "telegraph", group: object = None, ax: Axes | None = None
) -> Axes:
    """Plot the confidence regions of one gene's k_on and k_off, from the likelihood maximized over the mean.

    The 95% region spans each rate's profile likelihood interval. A ridge that extends beyond the top is the negative
    binomial limit: the counts then identify the burst frequency and size, but not k_off or k_syn.

    Parameters
    ----------
    adata
        Holds the counts and the result of :func:`umifit.tl.fit_telegraph`.
    gene
        The gene's name.
    model
        The key of the telegraph fit.
    group
        The label of the group to show, which is required if the fit has several.
    $ax

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_telegraph(uf.datasets.simulate_telegraph(300, 2), copy=True)
    >>> ax = uf.pl.telegraph_profile(adata, "gene_0")
    """
    fit = load_fit(adata, model, family=Telegraph).select_group(group)
    group_labels = fit.cell_selection.group_labels
    if group_labels is not None and fit.cells.n_groups > 1:
        choices = format_truncated_list(group_labels)
        raise ValueError(f"The fit {model!r} has several groups. Pass group=, one of {choices}.")
    fit = fit.select_genes(np.arange(len(fit.total_counts)) == fit.find_gene_indices(gene)[0])
    gene_model = fit.model[0]
    assert isinstance(gene_model, Telegraph)
    loglik_thresholds = [compute_loglik_threshold(confidence_level) for confidence_level in _CONFIDENCE_LEVELS]
    region = compute_confidence_region(fit.get_counts(), fit.cells, gene_model, loglik_thresholds[-1])

    ax = _utils.get_axes(ax)
    ax.set(xscale="log", yscale="log")
    boundaries = np.sqrt([0, *loglik_thresholds])
    contours = ax.contourf(region.k_on, region.k_off, region.likelihood_root.T, boundaries, colors=_CONFIDENCE_COLORS)
    colorbar = ax.figure.colorbar(contours, ax=ax, label="Confidence", shrink=0.8)
    tick_labels = [f"{100 * confidence_level:g}%" for confidence_level in _CONFIDENCE_LEVELS]
    colorbar.set_ticks(list(boundaries[1:]), labels=tick_labels)
    estimates = gene_model.get_estimate_columns(fit.record["params"])
    if np.isfinite(estimates["k_off"] * estimates["burst_size"]).all():
        ax.plot(estimates["k_on"], estimates["k_off"], "o", color="white", markeredgecolor="black")
    title = f"{gene}: {_format_regime_name(estimates['regime'].item())}\n{_format_telegraph_title(fit)}"
    xlabel = "k_on, the burst frequency (per mRNA lifetime)"
    return _utils.label_axes(ax, title, xlabel, "k_off (per mRNA lifetime)", None)
