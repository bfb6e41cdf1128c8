"""Plots of a fit with one point for each gene: its variance, its dispersion and its fraction of zeros."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from umifit._core.diagnostics.gene_diagnostics import GeneDiagnostics
from umifit._core.diagnostics.io import load_or_compute_diagnostics
from umifit._core.diagnostics.predictive import compute_marginal_variance
from umifit._core.fits.io.storage import load_fit
from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.models.nb import NegativeBinomial
from umifit._core.numerics.pvalues import adjust_pvalues
from umifit._core.storage import keys
from umifit._core.storage.results import list_result_keys
from umifit._core.storage.transaction import validate_adata
from umifit._core.summaries.totals import compute_gene_power_sums
from umifit._docs import add_shared_docs
from umifit._mixture.io.storage import has_mixture, load_gene_fit_or_mixture

from . import _utils
from ._differential_dispersion import draw_differential_dispersions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@add_shared_docs
def mean_variance(adata: AnnData, model: str | None = None, *, group: object = None, ax: Axes | None = None) -> Axes:
    """Plot each gene's variance against its mean, with the model's median variance and the Poisson line.

    Both variances are of the raw counts, so both include the variation in library size.

    Parameters
    ----------
    adata
        Holds the counts and the fit.
    $model
    $group
    $ax

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_nb(uf.datasets.simulate_nb(), copy=True)
    >>> ax = uf.pl.mean_variance(adata)
    """
    fit = load_gene_fit_or_mixture(adata, model).select_group(group)
    totals, sums_of_squares = compute_gene_power_sums(fit.get_counts(verify=False))
    fit.verify_gene_totals(totals)
    variance = sums_of_squares / np.maximum(fit.model.n_cells.sum(axis=0), 1) - fit.mean_counts**2
    is_shown = fit.model.is_complete & (variance > 0)
    mean = fit.mean_counts[is_shown]
    model_variance = compute_marginal_variance(fit.model, fit.cells)

    ax = _utils.get_axes(ax)
    ax.set(xscale="log", yscale="log")
    _utils.draw_points(ax, mean, variance[is_shown], _utils.GRAY, "genes")
    _utils.draw_binned_statistic(ax, mean, model_variance[is_shown], "median", "model (median)")
    mean_range = np.sort(mean)[[0, -1]] if is_shown.any() else np.ones(2)
    ax.plot(mean_range, mean_range, label="variance = mean", **_utils.REFERENCE_LINE_STYLE)
    return _utils.label_axes(ax, _utils.format_fit_title(fit), _utils.MEAN_COUNT_LABEL, "Variance", "upper left")


@add_shared_docs
def dispersion(
    adata: AnnData, model: str | None = None, *, group: object = None, ax: Axes | None = None
) -> Axes | Figure:
    """Plot negative binomial dispersions against the mean count, with their trend; estimates of 0 are at the bottom.

    A test for differential expression gets a subplot for each group, with the gene-wise estimates, the trend and the
    values that the test used or, for `method="deseq"`, the variances w with their local fits.

    Parameters
    ----------
    adata
        Holds the fit or the results of the test.
    model
        The key of a negative binomial fit, of a mixture, or of a test from :func:`umifit.tl.differential_expression`.
        By default `"nb"`, or else `"differential_expression"`.
    $group
    ax
        The axes to draw a fit, or a single group of a test, on; by default those of a new figure.

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_nb(uf.datasets.simulate_nb(), copy=True)
    >>> ax = uf.pl.dispersion(adata)
    """
    validate_adata(adata, copy=False)
    if model is None:
        has_only_test = keys.DIFFERENTIAL_EXPRESSION_KEY in adata.uns and NegativeBinomial.family not in adata.uns
        model = keys.DIFFERENTIAL_EXPRESSION_KEY if has_only_test else NegativeBinomial.family
    if model == keys.DIFFERENTIAL_EXPRESSION_KEY or model in list_result_keys(adata):
        return draw_differential_dispersions(adata, model, group, ax)
    if has_mixture(adata, model):
        fit = load_gene_fit_or_mixture(adata, model)
    else:
        fit = load_fit(adata, model, family=NegativeBinomial)
    return _draw_fit_dispersions(fit.select_group(group), ax)


def _draw_fit_dispersions(fit: StoredFit, ax: Axes | None) -> Axes:
    """Draw the dispersions and trends of the negative binomial `fit` against the mean count, and return the axes."""
    nb = fit.model
    assert isinstance(nb, NegativeBinomial)
    mean_counts = nb.total / np.maximum(nb.n_cells, 1)
    is_positive = nb.dispersion > 0
    is_zero = nb.dispersion == 0

    ax = _utils.get_axes(ax)
    ax.set(xscale="log", yscale="log")
    label = "shrunk" if str(fit.record["params"]["dispersion"]) == "shrunk" else "genes"
    _utils.draw_points(ax, mean_counts[is_positive], nb.dispersion[is_positive], _utils.GRAY, label)
    if is_zero.any():
        floor = np.r_[nb.dispersion[is_positive], nb.dispersion_trend[is_zero]].min() / 3
        floors = np.full(is_zero.sum(), floor)
        label = f"φ = 0, drawn at the bottom ({is_zero.sum():,})"
        _utils.draw_points(
            ax, mean_counts[is_zero], floors, _utils.ORANGE, label, n_total_points=int(nb.is_fitted.sum())
        )

    has_one_group = len(nb.mean) == 1
    trend_label = "trend" if has_one_group else "trend of each group"
    line_width = 1.8 if has_one_group else 0.8
    for group_index, (mean, trend) in enumerate(zip(mean_counts, nb.dispersion_trend, strict=True)):
        n_without_counts = np.count_nonzero(mean == 0)
        order = np.argsort(mean)[n_without_counts:]
        legend_entry = trend_label if group_index == 0 else None
        ax.plot(mean[order], trend[order], color=_utils.BLUE, linewidth=line_width, label=legend_entry)
    _utils.extend_y_axis_for_legend(ax)
    return _utils.label_axes(ax, _utils.format_fit_title(fit), _utils.MEAN_COUNT_LABEL, "Dispersion φ", "upper right")


@add_shared_docs
def zeros(adata: AnnData, model: str | None = None, *, group: object = None, ax: Axes | None = None) -> Axes:
    """Plot each gene's observed fraction of zeros against the model's expected fraction, marking excesses at 5% FDR.

    Parameters
    ----------
    adata
        Holds the counts and the fit.
    $model
    $group
    $ax

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_nb(uf.datasets.simulate_nb(), copy=True)
    >>> ax = uf.pl.zeros(adata)
    """
    fit = load_gene_fit_or_mixture(adata, model).select_group(group)
    gene_diagnostics, _ = load_or_compute_diagnostics(fit)
    return draw_zero_fractions(fit, gene_diagnostics, ax, _utils.format_fit_title(fit))


def draw_zero_fractions(fit: StoredFit, gene_diagnostics: GeneDiagnostics, ax: Axes | None, title: str) -> Axes:
    """Draw each gene's observed against its expected fraction of zeros, marking excesses, and return the axes."""
    is_tested = np.isfinite(gene_diagnostics.zeros_pvalue)
    n_cells = fit.model.n_cells.sum(axis=0)[is_tested]
    expected = gene_diagnostics.zeros_expected[is_tested] / n_cells
    observed = gene_diagnostics.zeros_observed[is_tested] / n_cells
    has_excess = adjust_pvalues(gene_diagnostics.zeros_pvalue[is_tested]) < _utils.FALSE_DISCOVERY_RATE
    ax = _utils.get_axes(ax)
    _utils.draw_flagged_points(ax, expected, observed, has_excess, "excess at 5% FDR")
    ax.plot([0, 1], [0, 1], **_utils.REFERENCE_LINE_STYLE)
    return _utils.label_axes(ax, title, "Expected fraction of zeros", "Observed fraction of zeros", "lower right")
