"""The negative binomial profile likelihood of each gene, from its marginal statistics, and its maximization.

Interpolation node k stands for w_k cells with exposure s_k whose counts sum to u_k. Its mean is μ_k = s_k × mean. N_j
is the number of cells with a count above j, φ is the dispersion, and h(x) = log(1 + x) / x.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from umifit._core.numerics.jit import inline_jitable, kernel
from umifit._core.numerics.simd import SIMD_WIDTH, SimdVector, fill_lanes, load_row, simd_sum
from umifit._core.numerics.special import compute_log1p_ratio_derivatives, compute_rising_antidifference
from umifit._core.summaries.marginals import MarginalStatistics
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import run_in_threads, split_by_equal_cost

from .nb_terms import compute_log_posterior_derivatives, compute_mean_derivatives, compute_observation_terms

_RELATIVE_STEP_TOLERANCE = 1e-6  # of the last Newton step; the error after that step is its square
_SCAN_RATIO = 2.5  # a maximum that exceeds an earlier one has a positive score over at least a factor of 3 in φ
_SCAN_START_FACTOR = 0.05  # of φ times the largest count or mean; below it the score is nearly linear in φ
_SCAN_END_FACTOR = 10  # of φ times the fraction of positive counts; above it they lose more than the zeros gain
_MAX_STEPS = 200  # more than bisection needs to exhaust double precision
_ROWS_PER_TASK = 2**18  # SIMD row evaluations; a few milliseconds
_EVALUATIONS_PER_PROFILE = 8  # typical passes over a gene's rows, to balance the tasks
_EVALUATIONS_PER_SEARCH = 32
_LANE_INDICES = np.arange(SIMD_WIDTH, dtype=np.float64)[None]


class ProfileLikelihood(NamedTuple):
    """The log-likelihood at a dispersion, maximized over the mean: scalars in kernels, and arrays by gene outside."""

    dispersion: SimdVector  # φ
    mean: SimdVector  # the maximum-likelihood mean at φ, for exposure 1
    loglik: SimdVector  # ℓ
    score: SimdVector  # dℓ/dφ
    information: SimdVector  # −d²ℓ/dφ²
    expected_information: SimdVector  # ½ Σ μ² / ((1 + φμ)(1 + φ + φμ)): exact as φ → 0 or μ → 0, else approximate
    score_bias: SimdVector  # how much fitting the mean lowers the score, to first order (Cox and Reid 1987)


def estimate_poisson_mean(marginals: MarginalStatistics, genes: Ints) -> Floats:
    """Estimate the mean of each of `genes` as Σ counts / Σ exposures over the cells where it is not NaN."""
    nodes = marginals.observation_weights
    return marginals.total_count[genes] / nodes.sum_over_cells(nodes.exposure)[genes]


class DispersionLikelihood(Protocol):
    """Each gene's likelihood as a function of its dispersion. `genes` are sorted indices of genes with counts."""

    @property
    def marginals(self) -> MarginalStatistics:
        """The marginal statistics of all cells together."""

    def evaluate_profile(self, genes: Ints, dispersion: Floats, *, low_precision: bool = False) -> ProfileLikelihood:
        """Evaluate the profile likelihood of each of `genes` at its `dispersion`.

        `low_precision` requires only the accuracy that the next step of a search needs.
        """

    def optimize_dispersions(self, genes: Ints, prior_mean: Floats, prior_precision: float) -> Floats:
        """Return each gene's φ ≥ 0 that maximizes ℓ − prior_precision · (log φ − prior_mean)² / 2; NaN on failure."""

    def select_trend_genes(self, genes: Ints) -> Ints:
        """Return the indices into `genes` of those to which the dispersion trend should be fitted."""


@dataclass(frozen=True)
class InterceptOnlyLikelihood:
    """The :class:`DispersionLikelihood` with one mean for each gene, and no covariates."""

    marginals: MarginalStatistics
    n_jobs: int | None

    def evaluate_profile(self, genes: Ints, dispersion: Floats, *, low_precision: bool = False) -> ProfileLikelihood:
        """Evaluate the profile likelihood of each of `genes` at its `dispersion`, always in full precision."""
        results = np.empty((len(genes), len(ProfileLikelihood._fields)))
        dispersion = np.array(dispersion)
        initial_mean = estimate_poisson_mean(self.marginals, genes)
        run_in_threads(
            lambda task: _evaluate_gene_profiles(
                self.marginals, genes[task], dispersion[task], initial_mean[task], results[task]
            ),
            _split_genes_into_tasks(self.marginals, genes, _EVALUATIONS_PER_PROFILE),
            n_jobs=self.n_jobs,
            label="Fitting means",
        )
        return ProfileLikelihood(*results.T)

    def optimize_dispersions(self, genes: Ints, prior_mean: Floats, prior_precision: float) -> Floats:
        """Return each gene's φ ≥ 0 at the global maximum of ℓ − prior_precision · (log φ − prior_mean)² / 2."""
        dispersion = np.empty(len(genes))
        n_cells = self.marginals.observation_weights.n_cells[genes]
        initial_mean = estimate_poisson_mean(self.marginals, genes)
        run_in_threads(
            lambda task: _optimize_gene_dispersions(
                self.marginals,
                genes[task],
                n_cells[task],
                initial_mean[task],
                prior_mean[task],
                prior_precision,
                dispersion[task],
            ),
            _split_genes_into_tasks(self.marginals, genes, _EVALUATIONS_PER_SEARCH),
            n_jobs=self.n_jobs,
            label="Fitting dispersions",
        )
        return dispersion

    def select_trend_genes(self, genes: Ints) -> Ints:
        """Return every index into `genes`: the dispersion trend is fitted to all of them."""
        return np.arange(len(genes))


def _split_genes_into_tasks(marginals: MarginalStatistics, genes: Ints, n_evaluations: int) -> list[slice]:
    """Split `genes` into slices of nearly equal cost for threads, given `n_evaluations` passes over each gene."""
    n_rows = 1 + len(marginals.observation_weights.exposure) + np.diff(marginals.large_indptr)[genes]
    return split_by_equal_cost(n_rows * n_evaluations, _ROWS_PER_TASK)


@inline_jitable
def _solve_nb_mean(marginals: MarginalStatistics, gene: int, phi: float, initial_mean: float) -> float:
    """Return the maximum-likelihood mean of `gene` at dispersion `phi`: the root of Σ_k (u_k − w_k μ_k) / (1 + φμ_k).

    That sum is convex in the mean and concave in its inverse. Newton's method therefore never overshoots if it
    increases the mean in the former and decreases it in the latter.
    """
    nodes = marginals.observation_weights
    n_genes = len(marginals.total_count)
    mean = initial_mean
    for _ in range(_MAX_STEPS):
        score = information = fill_lanes(0.0)
        for subinterval in range(len(nodes.exposure)):
            u = load_row(marginals.weighted_counts, subinterval * n_genes + gene)
            w = load_row(nodes.weights, nodes.first_row[gene] + subinterval)
            mu = mean * load_row(nodes.exposure, subinterval)
            node_score, node_information = compute_mean_derivatives(u, w, mu, phi)
            score = score + node_score
            information = information + node_information
        step = simd_sum(score) / simd_sum(information)
        mean = mean * (1 + step) if step > 0 else mean / (1 - step)
        if not abs(step) > _RELATIVE_STEP_TOLERANCE:
            break
    return mean


@inline_jitable
def compute_count_terms(
    marginals: MarginalStatistics, gene: int, phi: float
) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Compute the part of a gene's log-likelihood that depends on the dispersion `phi` but not on the mean.

    Return three SIMD vectors, whose lanes sum to Σ_j N_j log(1 + jφ) and to its first and second derivatives in φ. N_j
    is the number of cells with a count above j.
    """
    j = load_row(_LANE_INDICES, 0)
    n_exceeding = load_row(marginals.n_exceeding, gene)
    slope = j / (1.0 + j * phi)
    value = n_exceeding * j * phi * compute_log1p_ratio_derivatives(j * phi)[0]
    first_derivative = n_exceeding * slope
    second_derivative = 0.0 - n_exceeding * slope * slope
    if marginals.large_indptr[gene] < marginals.large_indptr[gene + 1]:
        # A large count y adds the terms SIMD_WIDTH ≤ j < y, whose sum is a difference of the antidifference.
        start_value, start_first, start_second = compute_rising_antidifference(fill_lanes(SIMD_WIDTH), phi)
        for row in range(marginals.large_indptr[gene], marginals.large_indptr[gene + 1]):
            frequency = load_row(marginals.large_frequencies, row)
            end_value, end_first, end_second = compute_rising_antidifference(load_row(marginals.large_counts, row), phi)
            value = value + frequency * (end_value - start_value)
            first_derivative = first_derivative + frequency * (end_first - start_first)
            second_derivative = second_derivative + frequency * (end_second - start_second)
    return value, first_derivative, second_derivative


@inline_jitable
def _evaluate_nb_profile(
    marginals: MarginalStatistics, gene: int, phi: float, initial_mean: float
) -> ProfileLikelihood:
    """Evaluate the profile likelihood of `gene` at dispersion `phi`, fitting the mean from `initial_mean`.

    ℓ = Σ_j N_j log(1 + jφ) + Σ y · log mean − Σ_k (w_k + φ u_k) μ_k h(φμ_k) + constant.
    """
    nodes = marginals.observation_weights
    n_genes = len(marginals.total_count)
    mean = _solve_nb_mean(marginals, gene, phi, initial_mean)

    value, score, second_derivative = compute_count_terms(marginals, gene, phi)
    mixed_information = mean_information = squared_weight = expected_information = fill_lanes(0.0)
    for subinterval in range(len(nodes.exposure)):
        u = load_row(marginals.weighted_counts, subinterval * n_genes + gene)
        w = load_row(nodes.weights, nodes.first_row[gene] + subinterval)
        mu = mean * load_row(nodes.exposure, subinterval)
        terms = compute_observation_terms(u, w, mu, phi)
        value = value - terms.log_normalizer
        score = score - terms.negative_score
        second_derivative = second_derivative + terms.second_derivative
        mixed_information = mixed_information + terms.mixed_information
        mean_information = mean_information + terms.mean_information
        squared_weight = squared_weight + terms.squared_weight
        expected_information = expected_information + terms.expected_information

    loglik = simd_sum(value) + marginals.total_count[gene] * np.log(mean) + marginals.loglik_constant[gene]
    information = -simd_sum(second_derivative) - simd_sum(mixed_information) ** 2 / simd_sum(mean_information)
    bias = simd_sum(squared_weight) / (2 * simd_sum(mean_information))
    return ProfileLikelihood(phi, mean, loglik, simd_sum(score), information, simd_sum(expected_information) / 2, bias)


@inline_jitable
def _apply_dispersion_prior(
    profile: ProfileLikelihood, prior_mean: float, prior_precision: float
) -> tuple[float, float, float]:
    """Return ℓ − prior_precision · (log φ − prior_mean)² / 2, its derivative in φ, and minus its second derivative."""
    if prior_precision == 0:
        return profile.loglik, profile.score, profile.information
    phi = profile.dispersion
    log_deviation = np.log(phi) - prior_mean
    log_slope, log_curvature = compute_log_posterior_derivatives(
        phi, profile.score, profile.information, log_deviation, prior_precision
    )
    objective = profile.loglik - prior_precision * log_deviation**2 / 2
    return objective, log_slope / phi, (log_curvature + log_slope) / phi**2  # the chain rule, from log φ to φ


@inline_jitable
def _maximize_nb_profile(
    marginals: MarginalStatistics,
    gene: int,
    lower: float,
    upper: float,
    initial_mean: float,
    prior_mean: float,
    prior_precision: float,
) -> tuple[float, float]:
    """Find a local maximum in φ of a gene's penalized profile likelihood, and return φ and the objective there.

    The slope must be positive at the dispersion `lower` and negative at `upper`. Newton steps that would leave this
    bracket are replaced by bisection. The penalty is that of :func:`_apply_dispersion_prior`.
    """
    phi = (lower + upper) / 2
    mean = initial_mean
    for _ in range(_MAX_STEPS):
        profile = _evaluate_nb_profile(marginals, gene, phi, mean)
        objective, slope, curvature = _apply_dispersion_prior(profile, prior_mean, prior_precision)
        mean = profile.mean
        if slope > 0:
            lower = phi
        else:
            upper = phi
        step = slope / curvature
        if curvature > 0 and abs(step) < _RELATIVE_STEP_TOLERANCE * phi:
            return phi + step, objective
        if upper - lower < _RELATIVE_STEP_TOLERANCE**2 * upper:
            break
        phi = phi + step if curvature > 0 and lower < phi + step < upper else (lower + upper) / 2
    return phi, objective


@kernel
def _optimize_gene_dispersions(
    marginals: MarginalStatistics,
    genes: Ints,
    n_cells: Floats,
    initial_mean: Floats,
    prior_mean: Floats,
    prior_precision: float,
    dispersion: Floats,
) -> None:
    """Write to `dispersion` each gene's global maximizer φ of ℓ − prior_precision · (log φ − prior_mean)² / 2.

    All arrays have one entry for each of `genes`; a failed search gives NaN. With unequal exposures there can be
    several local maxima, so φ is scanned geometrically and each sign change of the slope from + to − is refined.
    """
    max_exposure = marginals.observation_weights.exposure[-1, -1]
    for i in range(len(genes)):
        gene = genes[i]
        profile = _evaluate_nb_profile(marginals, gene, 0.0, initial_mean[i])
        was_increasing = prior_precision > 0 or profile.score > 0
        best_phi = np.nan if was_increasing else 0.0
        best_objective = -np.inf if was_increasing else profile.loglik
        lower = 0.0
        upper = _SCAN_START_FACTOR / max(marginals.max_count[gene], profile.mean * max_exposure)
        scan_end = _SCAN_END_FACTOR * n_cells[i] / marginals.n_exceeding[gene, 0]
        for _ in range(_MAX_STEPS):
            profile = _evaluate_nb_profile(marginals, gene, upper, profile.mean)
            slope = _apply_dispersion_prior(profile, prior_mean[i], prior_precision)[1]
            is_increasing = slope > 0
            if was_increasing and not is_increasing:
                phi, objective = _maximize_nb_profile(
                    marginals, gene, lower, upper, profile.mean, prior_mean[i], prior_precision
                )
                if objective > best_objective:
                    best_phi = phi
                    best_objective = objective
            if upper > scan_end and not is_increasing:
                break
            lower = upper
            upper *= _SCAN_RATIO
            was_increasing = is_increasing
        dispersion[i] = best_phi


@kernel
def _evaluate_gene_profiles(
    marginals: MarginalStatistics, genes: Ints, dispersion: Floats, initial_mean: Floats, results: Floats
) -> None:
    """Write to row i of `results` the fields of the :class:`ProfileLikelihood` of `genes[i]` at `dispersion[i]`."""
    for i in range(len(genes)):
        profile = _evaluate_nb_profile(marginals, genes[i], dispersion[i], initial_mean[i])
        for column, value in enumerate(profile):
            results[i, column] = value


@kernel
def sum_count_terms(marginals: MarginalStatistics, genes: Ints, dispersion: Floats, sums: Floats) -> None:
    """Write to `sums` (3 × genes) Σ_j N_j log(1 + jφ) and its first two derivatives in φ, at each gene's `dispersion`.

    This is the part of the log-likelihood that does not depend on the mean; see :func:`compute_count_terms`.
    """
    for i in range(len(genes)):
        value, first_derivative, second_derivative = compute_count_terms(marginals, genes[i], dispersion[i])
        sums[0, i] = simd_sum(value)
        sums[1, i] = simd_sum(first_derivative)
        sums[2, i] = simd_sum(second_derivative)
