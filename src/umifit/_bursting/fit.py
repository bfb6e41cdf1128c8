"""Telegraph fits and their profile likelihoods, on an interpolation grid that is refined as each gene requires."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.models import nb_fit
from umifit._core.models.base import Status
from umifit._core.models.nb import NegativeBinomial, Poisson
from umifit._core.models.telegraph import MAX_TELEGRAPH_COUNT, Regime, Telegraph
from umifit._core.numerics.interpolation import MAX_SUBINTERVAL_WIDTH, InterpolationGrid
from umifit._core.numerics.pvalues import compute_boundary_lrt_pvalue, compute_loglik_threshold
from umifit._core.summaries.cells import Cells
from umifit._core.summaries.marginals import iter_group_marginals
from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.threads import iter_with_progress

from .joint_histogram import JointHistogram, iter_joint_histograms
from .optimizer import TelegraphOptimum, maximize_telegraph_loglik, split_genes_by_cost
from .profile_likelihood import BURST_FREQUENCY, BURST_SIZE, DOWN, THETA, UP, trace_profiles

_MAX_MISSING_FRACTION = 0.2
_INTERPOLATION_TOLERANCE = 1e-3  # of the log-likelihood at the optimum
_PROFILE_INTERPOLATION_TOLERANCE = 10 * _INTERPOLATION_TOLERANCE  # of the log-likelihood along the profiles
_MAX_GRID_REFINEMENTS = 7
_GRID_REFINEMENT_FACTOR = 4  # each refinement divides the width of the subintervals by this
_SIGNIFICANCE_THRESHOLD = 0.05
_TWO_DF_LOGLIK_THRESHOLD = -np.log(0.01)  # the log-likelihood increase whose p-value under χ²₂ is 1%


@dataclass(frozen=True)
class _NestedFits:
    """The fits of the two models that are limits of the telegraph model. All arrays are groups × genes."""

    poisson: Poisson
    nb: NegativeBinomial
    max_count: Floats  # the largest observed count


def fit_telegraph(
    counts: Counts, cells: Cells, *, confidence_level: float | None, copies: Floats, half_life: Floats
) -> Telegraph:
    """Fit the telegraph model to each group and gene, with profile intervals unless `confidence_level` is None.

    `copies` and `half_life` (in hours) have one element for each gene.
    """
    target_roots = [] if confidence_level is None else [np.sqrt(2 * compute_loglik_threshold(confidence_level))]
    model, _ = fit_telegraph_with_profiles(counts, cells, np.array(target_roots), copies, half_life)
    return model


def fit_telegraph_with_profiles(
    counts: Counts, cells: Cells, target_roots: Floats, copies: Floats, half_life: Floats | float = np.nan
) -> tuple[Telegraph, Floats]:
    """Fit the telegraph model to each group and gene, and trace its profiles to the likelihood roots `target_roots`.

    Return the fit, and the curves of :func:`trace_profiles` with a leading axis of groups. A single target root also
    sets the fit's confidence intervals. `copies` and `half_life` are by gene. The counts are read once for the nested
    models, once for this model, and once more if any gene needs a finer grid.
    """
    nested = _fit_nested_models(counts, cells)
    shape = nested.max_count.shape
    status = np.where(nested.max_count > MAX_TELEGRAPH_COUNT, Status.counts_too_large, nested.nb.status)
    optimum, curves = _fit_with_grid_refinement(counts, cells, nested, status == Status.ok, target_roots, copies)
    status[(status == Status.ok) & np.isnan(optimum.loglik)] = Status.not_converged
    is_fitted = status == Status.ok
    observed_fraction = nested.nb.n_cells / np.bincount(cells.group)[:, None]
    status[is_fitted & (observed_fraction < 1 - _MAX_MISSING_FRACTION)] = Status.many_missing
    intervals = np.exp(curves[..., 0, THETA]) if len(target_roots) == 1 else np.full((*shape, 2, 2), np.nan)
    model = Telegraph(
        status=status,
        n_cells=nested.nb.n_cells,
        total=nested.nb.total,
        n_parameters=np.where(is_fitted, 3, np.nan),
        mean=optimum.mean,
        loglik=optimum.loglik,
        dispersion=optimum.dispersion,
        log_switching_time=optimum.log_switching_time,
        dispersion_score=optimum.dispersion_score,
        log_switching_time_score=optimum.log_switching_time_score,
        regime=_classify_regime(nested.poisson.loglik, nested.nb.loglik, optimum.loglik),
        copies=copies + np.zeros(shape),
        half_life=half_life + np.zeros(shape),
        frequency_low=intervals[..., BURST_FREQUENCY, DOWN],
        frequency_high=intervals[..., BURST_FREQUENCY, UP],
        size_low=intervals[..., BURST_SIZE, DOWN],
        size_high=intervals[..., BURST_SIZE, UP],
    )
    return model, curves


def _fit_nested_models(counts: Counts, cells: Cells) -> _NestedFits:
    """Fit the Poisson and the negative binomial to each group and gene, and find the largest counts, in one pass."""
    poisson_fits = []
    nb_fits = []
    max_counts = []
    for marginals in iter_group_marginals(counts, cells):
        poisson_fits.append(nb_fit.fit_poisson_group(marginals, n_jobs=counts.n_jobs))
        nb_fits.append(nb_fit.fit_nb_mle(marginals, n_jobs=counts.n_jobs))
        max_counts.append(marginals.max_count)
    return _NestedFits(Poisson.from_groups(poisson_fits), NegativeBinomial.from_groups(nb_fits), np.stack(max_counts))


def _fit_with_grid_refinement(
    counts: Counts, cells: Cells, nested: _NestedFits, is_pending: Bools, target_roots: Floats, copies: Floats
) -> tuple[TelegraphOptimum, Floats]:
    """Fit the entries of `is_pending` (groups × genes), refitting on narrower subintervals until the fit is accurate.

    Refinement is needed where a sharp upper cutoff in the counts makes the likelihood vary rapidly with the exposure.
    Clear `is_pending` in place for each accurate fit. Return the optima and the profile curves, with leading axes
    groups × genes, and NaN for the entries that have no accurate fit.
    """
    optima = np.full((len(TelegraphOptimum._fields), *is_pending.shape), np.nan)
    curves = np.full((*is_pending.shape, 2, 2, len(target_roots), 2), np.nan)
    remaining_genes = np.arange(counts.shape[1])
    remaining_counts = counts
    for refinement in range(_MAX_GRID_REFINEMENTS):
        is_remaining = is_pending[:, remaining_genes].sum(axis=0) > 0
        if not is_remaining.any():
            break
        remaining_genes = remaining_genes[is_remaining]
        remaining_counts = remaining_counts.select(genes=is_remaining)
        if refinement == 0:
            grid = cells.grid
        else:
            remaining_counts = remaining_counts.materialize()
            subinterval_width = MAX_SUBINTERVAL_WIDTH / _GRID_REFINEMENT_FACTOR**refinement
            grid = InterpolationGrid.from_exposures(cells.exposure, cells.group, subinterval_width)
        histograms = iter_joint_histograms(remaining_counts, grid, (nested.max_count * is_pending)[:, remaining_genes])
        for group, histogram in enumerate(iter_with_progress(histograms, cells.n_groups, "Fitting groups")):
            histogram_indices = np.flatnonzero(is_pending[group, remaining_genes])
            if len(histogram_indices) == 0:
                continue
            tasks = []
            for batch_slice in split_genes_by_cost(histogram, histogram_indices):
                batch = histogram_indices[batch_slice]
                batch_genes = remaining_genes[batch]
                task = partial(
                    _fit_gene_batch,
                    histogram.select_genes(slice(batch[0], batch[-1] + 1)),
                    batch - batch[0],
                    nested.nb[group, batch_genes],
                    nested.poisson.loglik[group, batch_genes],
                    copies[batch_genes],
                    target_roots,
                )
                tasks.append(task)
            batch_optima, batch_curves = zip(*counts.map_tasks(tasks, "Fitting bursts"), strict=True)
            group_optimum = TelegraphOptimum(*np.concatenate(batch_optima, axis=1))
            genes = remaining_genes[histogram_indices]
            optima[:, group, genes] = group_optimum
            curves[group, genes] = np.concatenate(batch_curves)
            is_pending[group, genes] = np.isnan(group_optimum.interpolation_error)
    return TelegraphOptimum(*optima), curves


def _fit_gene_batch(
    histogram: JointHistogram,
    gene_indices: Ints,
    nb: NegativeBinomial,
    poisson_loglik: Floats,
    copies: Floats,
    target_roots: Floats,
) -> tuple[Floats, Floats]:
    """Maximize the likelihood of the genes `gene_indices` of `histogram`, and trace their profiles to `target_roots`.

    `nb`, `poisson_loglik` and `copies` are aligned with `gene_indices`. Return the optima, as the fields of
    `TelegraphOptimum` × genes, and the curves of :func:`trace_profiles`. Both are NaN for a gene whose interpolation
    error is too large in either.
    """
    optimum = maximize_telegraph_loglik(histogram, gene_indices, nb, copies)
    is_accurate = optimum.interpolation_error < _INTERPOLATION_TOLERANCE
    curves = np.empty((len(gene_indices), 2, 2, len(target_roots), 2))
    if len(target_roots) > 0 and is_accurate.any():
        traced = np.flatnonzero(is_accurate)
        traced_optimum = TelegraphOptimum(*(values[traced] for values in optimum))
        curves[traced], errors = trace_profiles(
            histogram, gene_indices[traced], traced_optimum, copies[traced], poisson_loglik[traced], target_roots
        )
        is_accurate[traced] = errors < _PROFILE_INTERPOLATION_TOLERANCE
    curves[~is_accurate] = np.nan
    return np.where(is_accurate, np.stack(optimum), np.nan), curves


def _classify_regime(poisson_loglik: Floats, nb_loglik: Floats, telegraph_loglik: Floats) -> Floats:
    """Return each fit's `Regime` code from the three maximized log-likelihoods, or NaN where there is no telegraph fit.

    A nested model is rejected only if it lies outside the 95% confidence region, so that reported rates are bounded.
    That is stricter than the 5% boundary test, which with few cells classifies 7% of true negative binomials as
    two-state. If the negative binomial does not reject the Poisson, a test with two degrees of freedom is used, which
    detects rare structural zeros that hardly change the dispersion.
    """
    is_overdispersed = compute_boundary_lrt_pvalue(nb_loglik - poisson_loglik) < _SIGNIFICANCE_THRESHOLD
    loglik_threshold = compute_loglik_threshold(1 - _SIGNIFICANCE_THRESHOLD)
    poisson_threshold = np.where(is_overdispersed, loglik_threshold, _TWO_DF_LOGLIK_THRESHOLD)
    rejects_poisson = telegraph_loglik - poisson_loglik > poisson_threshold
    rejects_nb = telegraph_loglik - nb_loglik > loglik_threshold
    regime = np.where(rejects_poisson, np.where(rejects_nb, Regime.two_state, Regime.bursty), Regime.poisson)
    return np.where(np.isnan(telegraph_loglik), np.nan, regime)
