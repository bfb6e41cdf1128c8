"""The null cumulants of the goodness-of-fit statistics, corrected for the estimation of the model's parameters.

Estimating a parameter removes from a statistic its regression on that parameter's score (Neyman's C(α)). The cumulants
of the remainder are computed from the model's probabilities, on a grid of counts × exposure nodes.

A *grid table* holds a function on that grid. It has SIMD_WIDTH columns, one for each node of a subinterval, and the row
count_index × n_subintervals + subinterval. `pmf` is the grid table of the probabilities, and `features` a stack of grid
tables: the parameters' scores, the mean's first, and then the N_TESTS statistics. `weights` (at least n_subintervals
rows of SIMD_WIDTH) turns values at the nodes into a sum over one gene's cells.
"""

import numpy as np

from umifit._core.models.base import Model
from umifit._core.numerics.jit import inline_jitable, jitable, kernel
from umifit._core.numerics.quadrature import build_count_quadrature
from umifit._core.numerics.simd import SIMD_WIDTH, allocate_zero_rows, fill_lanes, load_row, simd_sum, store_row
from umifit._core.summaries.observation_weights import ObservationWeights
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import iter_with_progress, run_in_threads

from .residual_sums import (
    DISPERSION_SCORE,
    MEAN,
    N_TESTS,
    OVERDISPERSION,
    SHOT_NOISE,
    ResidualSums,
    compute_diagnostic_terms,
)

# The cumulant columns of a statistic: its expectation at the true parameters, its bias from their estimation, and its
# second to fourth cumulants.
N_CUMULANT_COLUMNS = 5
EXPECTATION, BIAS, VARIANCE, THIRD_CUMULANT, FOURTH_CUMULANT = range(N_CUMULANT_COLUMNS)

_TABLE_ENTRIES_PER_TASK = 2**18  # small enough that a task's grid tables stay in cache
_MIN_POINTS_PER_OCTAVE = 8
_GRID_CODE_BASE = 64  # a count grid's code is log₂(points per octave) × this + its number of octaves
_BIAS_UNCERTAINTY = 0.5  # the assumed error of a group's bias correction, relative to the terms that it consists of
_MIN_VARIANCE_FRACTION = 1e-4  # of a statistic's uncorrected variance; always added, since no optimum is exact
_COLLINEARITY_TOLERANCE = 1e-9  # a score that keeps less of its variance is collinear with the earlier scores
_MIN_SCORE_VARIANCE = 1e-20  # a finite-difference score with less variance is rounding error


def sum_null_cumulants(model: Model, sums: ResidualSums, *, n_jobs: int | None) -> Floats:
    """Sum the statistics' null cumulants over the groups of `model`; return genes × N_TESTS × N_CUMULANT_COLUMNS.

    `sums` supplies each group's node weights and mean log exposure. The bias correction is an expansion in 1 / counts.
    Its error is negligible in one group, but grows over many small groups faster than the sampling noise does, so the
    variance is increased by the products of the errors assumed for different groups.
    """
    n_genes = model.mean.shape[1]
    n_groups = len(sums.observation_weights)
    cumulants = np.zeros((n_genes, N_TESTS, N_CUMULANT_COLUMNS))
    total_bias_error = np.zeros((n_genes, N_TESTS))
    for group in iter_with_progress(iter(range(n_groups)), n_groups, "Testing groups"):
        observation_weights = sums.observation_weights[group]
        group_cumulants = compute_null_cumulants(
            model[group], observation_weights, observation_weights.weights, sums.mean_log_exposure[group], n_jobs
        )
        effective_size = np.maximum(np.minimum(model.total[group], model.n_cells[group]), 1)[:, None]
        bias_scale = np.sqrt(np.abs(group_cumulants[..., VARIANCE]) / effective_size)
        bias_error = _BIAS_UNCERTAINTY * (np.abs(group_cumulants[..., BIAS]) + bias_scale)
        cumulants += group_cumulants
        cumulants[..., VARIANCE] += 2 * bias_error * total_bias_error
        total_bias_error += bias_error
    return cumulants


def compute_null_cumulants(
    model: Model,
    observation_weights: ObservationWeights,
    leverage_weights: Floats,
    mean_log_exposure: float,
    n_jobs: int | None,
) -> Floats:
    """Compute the statistics' null cumulants for one group's `model`; return genes × N_TESTS × N_CUMULANT_COLUMNS.

    `leverage_weights` is laid out like `observation_weights.weights`, but weights each cell by the relative variance of
    its estimated log mean. `mean_log_exposure` centers the library size score. Genes with no fit get zeros.
    """
    cumulants = np.zeros((len(model.mean), N_TESTS, N_CUMULANT_COLUMNS))
    genes = np.flatnonzero(model.is_fitted)
    fitted_model = model[genes]
    exposure = observation_weights.exposure.ravel()
    centered_log_exposure = np.log(observation_weights.exposure) - mean_log_exposure
    grid_codes, min_count, max_count = _choose_count_grids(fitted_model, exposure[[0, -1]])

    def compute_batch(batch: Ints) -> None:
        """Write to `cumulants` those of `genes[batch]`, which share a grid code."""
        counts, count_weights = _build_truncated_count_grid(
            grid_codes[batch[0]], float(min_count[batch].min()), float(max_count[batch].max())
        )
        batch_model = fitted_model[batch]
        pmf, scores, loglik_increases = _tabulate_pmf_and_scores(batch_model, counts, count_weights, exposure)
        n_features = loglik_increases.shape[1]
        features = allocate_zero_rows(n_features * pmf.shape[1]).reshape(n_features, -1, SIMD_WIDTH)
        batch_cumulants = np.zeros((len(batch), N_TESTS, N_CUMULANT_COLUMNS))
        _accumulate_gene_cumulants(
            observation_weights,
            leverage_weights,
            genes[batch],
            batch_model.build_variance_table(),
            counts,
            centered_log_exposure,
            pmf,
            scores,
            loglik_increases,
            features,
            batch_cumulants,
        )
        cumulants[genes[batch]] = batch_cumulants

    batches = _split_genes_by_grid(grid_codes, max_count, len(exposure))
    run_in_threads(compute_batch, batches, n_jobs=n_jobs, label="Testing fits")
    return cumulants


def _choose_count_grids(model: Model, exposure_range: Floats) -> tuple[Ints, Floats, Floats]:
    """Return for each gene of `model` the code of its count grid, and the lowest and highest count to cover.

    `exposure_range` is (lowest, highest). The grid is wide enough for the fourth power of a statistic, and fine enough
    for the narrowest peak of the distribution.
    """
    mean, variance = model.compute_moments(exposure_range)
    sd = np.sqrt(variance)
    max_count = (mean + 7 * sd + 14 * variance / mean)[:, 1]
    min_count = np.maximum(mean - 9 * sd, 0)[:, 0]
    points_per_octave = np.maximum(2 * max_count / model.compute_min_peak_width(max_count), _MIN_POINTS_PER_OCTAVE)
    log2_points_per_octave = np.ceil(np.log2(points_per_octave))
    n_octaves = np.maximum(np.ceil(np.log2(max_count)) - log2_points_per_octave - 1, 0)
    return log2_points_per_octave.astype(int) * _GRID_CODE_BASE + n_octaves.astype(int), min_count, max_count


def _split_genes_by_grid(grid_codes: Ints, max_count: Floats, n_nodes: int) -> list[Ints]:
    """Split the genes' indices into batches with one grid code and a similar `max_count`.

    A batch's grid tables on `n_nodes` exposure nodes have about _TABLE_ENTRIES_PER_TASK entries at most.
    """
    batches: list[Ints] = []
    for grid_code in np.unique(grid_codes):
        genes = np.flatnonzero(grid_codes == grid_code)
        counts, _ = _build_truncated_count_grid(grid_code, 0, np.inf)
        n_batches = min(len(genes), 1 + len(genes) * n_nodes * len(counts) // _TABLE_ENTRIES_PER_TASK)
        batches += np.array_split(genes[np.argsort(max_count[genes])], n_batches)
    return batches


def _build_truncated_count_grid(grid_code: int, min_count: float, max_count: float) -> tuple[Floats, Floats]:
    """Return the counts and quadrature weights of the grid `grid_code`, truncated to `min_count` … `max_count`."""
    log2_points_per_octave, n_octaves = divmod(int(grid_code), _GRID_CODE_BASE)
    counts, weights = build_count_quadrature(2**log2_points_per_octave, n_octaves)
    in_range = slice(counts.searchsorted(min_count), counts.searchsorted(max_count) + 1)
    return counts[in_range], weights[in_range]


def _tabulate_pmf_and_scores(
    model: Model, counts: Floats, count_weights: Floats, exposure: Floats
) -> tuple[Floats, Floats, Floats]:
    """Evaluate each gene of `model` on the grid of `counts` × `exposure` nodes, and return three arrays by gene.

    They are the grid table of the probabilities times `count_weights`; the concatenated grid tables of the
    finite-difference scores of the estimated parameters; and the observed sum of each score, which is the
    log-likelihood increase of its step, followed by N_TESTS zeros.
    """
    n_genes = len(model.mean)
    perturbations = model.perturb_parameters(exposure[-1])[: int(model.n_parameters[0])]
    log_pmf = model.log_pmf(counts[:, None], exposure)
    scores = np.stack(
        [perturbed.log_pmf(counts[:, None], exposure) - log_pmf for perturbed, _ in perturbations], axis=1
    )
    pmf = np.exp(log_pmf) * count_weights[:, None]
    loglik_increases = np.column_stack([increase for _, increase in perturbations] + [np.zeros((n_genes, N_TESTS))])
    return pmf.reshape(n_genes, -1, SIMD_WIDTH), scores.reshape(n_genes, -1, SIMD_WIDTH), loglik_increases


@kernel
def _accumulate_gene_cumulants(
    observation_weights: ObservationWeights,
    leverage_weights: Floats,
    genes: Ints,
    parameters: Floats,
    counts: Floats,
    t: Floats,
    pmfs: Floats,
    scores: Floats,
    loglik_increases: Floats,
    features: Floats,
    cumulants: Floats,
) -> None:
    """Fill the zero-initialized `cumulants` (genes × N_TESTS × N_CUMULANT_COLUMNS) with the statistics' null cumulants.

    `genes` indexes `observation_weights` and `leverage_weights`. `parameters` is the variance table of those genes, and
    `pmfs`, `scores` and `loglik_increases` come from :func:`_tabulate_pmf_and_scores`; the first and the last are
    overwritten. The grid is `counts` × the centered log exposures `t` (subintervals × SIMD_WIDTH). `features` is
    scratch space for one grid table for each score and each statistic.
    """
    n_subintervals = len(t)
    n_scores = len(features) - N_TESTS
    for i in range(len(genes)):
        pmf = pmfs[i]
        first_row = observation_weights.first_row[genes[i]]
        weights = observation_weights.weights[first_row:]
        observed_sums = loglik_increases[i]
        for row in range(len(pmf)):
            subinterval = row % n_subintervals
            terms = compute_diagnostic_terms(
                fill_lanes(counts[row // n_subintervals]),
                parameters[i, MEAN] * load_row(observation_weights.exposure, subinterval),
                parameters[i, OVERDISPERSION],
                parameters[i, SHOT_NOISE],
                load_row(t, subinterval),
            )
            for score in range(n_scores):
                store_row(features[score], row, load_row(scores[i], score * len(pmf) + row))
            for test in range(N_TESTS):
                store_row(features[n_scores + test], row, terms[test])
        _normalize_pmf(pmf, n_subintervals)
        for feature in range(len(features)):
            expectation = _center_feature(features[feature], pmf, weights, n_subintervals)
            if feature >= n_scores:
                cumulants[i, feature - n_scores, EXPECTATION] = expectation
        for test in range(N_TESTS):
            statistic = features[n_scores + test]
            uncorrected_variance = _compute_feature_covariance(statistic, statistic, pmf, weights, n_subintervals)
            cumulants[i, test, VARIANCE] = _MIN_VARIANCE_FRACTION * uncorrected_variance
        _orthogonalize_features(features, pmf, weights, n_subintervals, observed_sums)
        for test in range(N_TESTS):
            _add_statistic_cumulants(
                features, test, pmf, weights, leverage_weights[first_row:], n_subintervals, cumulants[i, test]
            )
            cumulants[i, test, BIAS] -= observed_sums[n_scores + test]


@inline_jitable
def _normalize_pmf(pmf: Floats, n_subintervals: int) -> None:
    """Scale the grid table `pmf` in place, so that it sums to 1 over the counts at each exposure node."""
    for subinterval in range(n_subintervals):
        total = fill_lanes(0.0)
        for row in range(subinterval, len(pmf), n_subintervals):
            total = total + load_row(pmf, row)
        for row in range(subinterval, len(pmf), n_subintervals):
            store_row(pmf, row, load_row(pmf, row) / total)


@inline_jitable
def _center_feature(feature: Floats, pmf: Floats, weights: Floats, n_subintervals: int) -> float:
    """Subtract from the grid table `feature`, in place, its expectation under `pmf` at each exposure node.

    Return the sum of those expectations over the cells, which the node `weights` represent.
    """
    total_expectation = 0.0
    for subinterval in range(n_subintervals):
        expectation = fill_lanes(0.0)
        for row in range(subinterval, len(pmf), n_subintervals):
            expectation = expectation + load_row(pmf, row) * load_row(feature, row)
        for row in range(subinterval, len(pmf), n_subintervals):
            store_row(feature, row, load_row(feature, row) - expectation)
        total_expectation += simd_sum(expectation * load_row(weights, subinterval))
    return total_expectation


@inline_jitable
def _compute_feature_covariance(
    left: Floats, right: Floats, pmf: Floats, weights: Floats, n_subintervals: int
) -> float:
    """Return Σ_cells E[left · right] for two centered grid tables, under `pmf` and with the node `weights`."""
    covariance = 0.0
    for subinterval in range(n_subintervals):
        node_covariance = fill_lanes(0.0)
        for row in range(subinterval, len(pmf), n_subintervals):
            node_covariance = node_covariance + load_row(pmf, row) * load_row(left, row) * load_row(right, row)
        covariance += simd_sum(node_covariance * load_row(weights, subinterval))
    return covariance


@inline_jitable
def _orthogonalize_features(
    features: Floats, pmf: Floats, weights: Floats, n_subintervals: int, observed_sums: Floats
) -> None:
    """Orthonormalize the scores in `features` by Gram-Schmidt, and project them out of the statistics, in place.

    `observed_sums` has one entry for each feature and undergoes the same linear operations. A collinear score becomes
    0. Only the mean's score is projected out of the dispersion statistic, which is tested only if no dispersion was
    estimated.
    """
    n_scores = len(features) - N_TESTS
    for score in range(n_scores):
        table = features[score]
        initial_variance = _compute_feature_covariance(table, table, pmf, weights, n_subintervals)
        _subtract_score_projections(features, score, score, pmf, weights, n_subintervals, observed_sums)
        variance = _compute_feature_covariance(table, table, pmf, weights, n_subintervals)
        is_independent = variance > _COLLINEARITY_TOLERANCE * abs(initial_variance) + _MIN_SCORE_VARIANCE
        scale = 1 / np.sqrt(variance) if is_independent else 0.0
        observed_sums[score] *= scale
        for row in range(len(pmf)):
            store_row(table, row, scale * load_row(table, row))
    for test in range(N_TESTS):
        n_projections = 1 if test == DISPERSION_SCORE else n_scores
        _subtract_score_projections(
            features, n_scores + test, n_projections, pmf, weights, n_subintervals, observed_sums
        )


@jitable
def _subtract_score_projections(
    features: Floats,
    target: int,
    n_scores: int,
    pmf: Floats,
    weights: Floats,
    n_subintervals: int,
    observed_sums: Floats,
) -> None:
    """Subtract from `features[target]`, in place, its regression on the first `n_scores` features (orthonormal scores).

    `observed_sums[target]` loses the same multiples of those scores' entries.
    """
    for score in range(n_scores):
        slope = _compute_feature_covariance(features[target], features[score], pmf, weights, n_subintervals)
        observed_sums[target] -= slope * observed_sums[score]
        for row in range(len(pmf)):
            store_row(features[target], row, load_row(features[target], row) - slope * load_row(features[score], row))


@inline_jitable
def _add_statistic_cumulants(
    features: Floats,
    test: int,
    pmf: Floats,
    weights: Floats,
    leverage_weights: Floats,
    n_subintervals: int,
    cumulants: Floats,
) -> None:
    """Add to `cumulants` (N_CUMULANT_COLUMNS) the bias and the second to fourth cumulants of the statistic `test`.

    `features` must be orthogonalized. With r for the statistic and u_a for the scores, the first-order bias given the
    estimates is −½ Σ_a E[r u_a²]. The mean's term is summed over the cells with `leverage_weights`, and all else with
    `weights`.
    """
    n_scores = len(features) - N_TESTS
    n_projections = 1 if test == DISPERSION_SCORE else n_scores
    for subinterval in range(n_subintervals):
        mean_bias = other_bias = second_moment = third_moment = fourth_moment = fill_lanes(0.0)
        for row in range(subinterval, len(pmf), n_subintervals):
            r = load_row(features[n_scores + test], row)
            p = load_row(pmf, row)
            second_moment = second_moment + p * r * r
            third_moment = third_moment + p * r * r * r
            fourth_moment = fourth_moment + p * r * r * r * r
            u = load_row(features[0], row)
            mean_bias = mean_bias + p * r * u * u
            for score in range(1, n_projections):
                u = load_row(features[score], row)
                other_bias = other_bias + p * r * u * u
        weight = load_row(weights, subinterval)
        cumulants[BIAS] -= simd_sum(load_row(leverage_weights, subinterval) * mean_bias + weight * other_bias) / 2
        cumulants[VARIANCE] += simd_sum(weight * second_moment)
        cumulants[THIRD_CUMULANT] += simd_sum(weight * third_moment)
        cumulants[FOURTH_CUMULANT] += simd_sum(weight * (fourth_moment - 3.0 * second_moment * second_moment))
