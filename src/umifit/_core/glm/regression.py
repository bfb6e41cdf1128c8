"""The negative binomial regression of every gene on one design: log μ = log exposure + x·β."""

from copy import copy
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import SparseEntries
from umifit._core.counts.validation import MAX_COUNT
from umifit._core.models.nb_fit import DispersionMode, fit_nb_group
from umifit._core.models.nb_likelihood import ProfileLikelihood, estimate_poisson_mean, sum_count_terms
from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.threads import run_in_threads, split_by_equal_cost

from .dispersion import ProfileFunction, optimize_glm_dispersions
from .model import NegativeBinomialRegression
from .observations import MAX_BATCH_ENTRIES, GlmObservations, ObservationBatches
from .solver import fit_glm_coefficients
from .workspace import CONVERGED, N_RESULTS, GlmProblems, GlmWorkspace

# The fraction of a gene's overall rate that is added to every cell. A level with no counts then converges to this rate
# instead of diverging to 0, however the design is coded, and other estimates change by about this fraction.
RELATIVE_RATE_FLOOR = 1e-10

# Tolerances for the last Newton step in the coefficients; the error after that step is its square.
_FINAL_TOLERANCE = 3e-5
_SEARCH_TOLERANCE = 0.02  # the dispersion's score is corrected for that error, and the last fits start nearly converged
_SCAN_TOLERANCE = 0.2  # only the sign of the score is needed

_N_TREND_GENES = 2000  # up to twice as many are selected
_MIN_TREND_COUNTS_PER_COEFFICIENT = 2  # with fewer, a gene's score is biased
_BINS_PER_LOG_TOTAL = 16  # the resolution at which genes are sorted by their total counts
_MIN_CELLS_PER_PATTERN = 8  # with fewer, initializing from summed cells saves too little
_ENTRIES_PER_TASK = 2**21  # observations × genes; a few milliseconds for each Newton step
_MIN_GENES_PER_TASK = 64  # enough to fill several SIMD vectors


class GlmEstimates(NamedTuple):
    """The estimates of some genes at fixed dispersions."""

    coefficients: Floats  # genes × coefficients
    profile: ProfileLikelihood  # `mean` is Σ μ / Σ exposure over the gene's cells, and `loglik` is NaN on failure
    covariance: Floats  # genes × n × n, of the last n = `n_covariances` coefficients
    predictor_variance: Floats  # genes × design rows: the variance of x·β; no columns unless requested


class RegressionLikelihood:
    """The :class:`DispersionLikelihood` of counts under a design. Each gene's fit starts from its latest estimates."""

    def __init__(self, counts: Counts, exposure: Floats, matrix: Floats, design_row: Ints) -> None:
        """Summarize `counts` for the distinct design rows in `matrix`, given each cell's index `design_row` into it."""
        self.n_jobs = counts.n_jobs
        self._batches = ObservationBatches(counts, exposure, design_row)
        self.marginals = self._batches.marginals
        # Genes in one SIMD vector iterate until the slowest converges, and similar totals need similar step counts.
        self._log_total_bin = (_BINS_PER_LOG_TOTAL * np.log1p(self.marginals.total_count)).astype(np.uint16)
        nodes = self.marginals.observation_weights
        self._total_exposure = nodes.sum_over_cells(nodes.exposure)
        expressed_genes = np.flatnonzero(self.marginals.total_count)
        self._poisson_rate = np.ones(counts.shape[1])
        self._poisson_rate[expressed_genes] = estimate_poisson_mean(self.marginals, expressed_genes)
        self._set_design_matrix(matrix)
        self._initialize_from_sums(exposure, design_row)

    def with_design_matrix(self, matrix: Floats) -> Self:
        """Return the likelihood of the same counts with each design row replaced by that of `matrix`.

        Its estimates restart from the Poisson rates, and this object's do not change.
        """
        likelihood = copy(self)
        likelihood._set_design_matrix(matrix)
        return likelihood

    @property
    def coefficients(self) -> Floats:
        """The latest estimates of β: all genes × coefficients."""
        return self._to_original_basis(self._conditioned_coefficients)

    def _to_original_basis(self, conditioned_coefficients: Floats) -> Floats:
        """Convert coefficients of the preconditioned design (genes × coefficients) to those of `design_matrix`."""
        return np.einsum("gj,ij->gi", conditioned_coefficients, self._conditioning_transform)

    def _set_design_matrix(self, matrix: Floats) -> None:
        """Store `matrix` and its preconditioned form, and reset every gene's estimates to its Poisson rate."""
        self.design_matrix = matrix
        conditioned, self._conditioning_transform = _precondition_design(matrix)
        compressed = sparse.csr_array(conditioned)
        self._conditioned_design = SparseEntries.from_arrays(
            compressed.indptr, compressed.indices, compressed.data, True
        )
        self._intercept_coefficients = np.linalg.lstsq(conditioned, np.ones(len(matrix)))[0]
        self._conditioned_coefficients = self._compute_constant_rate_coefficients(np.arange(len(self._poisson_rate)))

    def _compute_constant_rate_coefficients(self, genes: Ints) -> Floats:
        """Compute the preconditioned coefficients of `genes` that best give all cells the gene's Poisson rate."""
        return np.log(self._poisson_rate[genes, None]) * self._intercept_coefficients

    def _initialize_from_sums(self, exposure: Floats, design_row: Ints) -> None:
        """Initialize the indicator columns' coefficients by a Poisson fit to counts summed by pattern of indicators.

        A level with no counts needs many Newton steps, which are cheap on the sums. Do nothing if there is one pattern
        or too many, or if the indicators do not span the intercept.
        """
        indicator_columns = np.flatnonzero(_find_indicator_columns(self.design_matrix))
        patterns, pattern_index = np.unique(self.design_matrix[:, indicator_columns], axis=0, return_inverse=True)
        pattern_index = pattern_index.ravel()
        max_patterns = min(len(exposure) / _MIN_CELLS_PER_PATTERN, MAX_BATCH_ENTRIES / len(self._poisson_rate))
        if not 1 < len(patterns) < max_patterns:
            return
        if not np.allclose(patterns @ np.linalg.lstsq(patterns, np.ones(len(patterns)))[0], 1):
            return
        count_sums = self._batches.sum_counts_by_pattern(pattern_index)
        exposure_sums = np.bincount(pattern_index[design_row], exposure).astype(np.float64)
        genes = np.flatnonzero(count_sums.any(axis=0))
        if len(patterns) == patterns.shape[1]:  # a saturated model has a closed form
            rates = count_sums[:, genes] / exposure_sums[:, None] + RELATIVE_RATE_FLOOR * self._poisson_rate[genes]
            coefficients = np.einsum("ip,pg->gi", np.linalg.inv(patterns), np.log(rates))
        else:
            summed_counts = Counts.from_matrix(np.minimum(count_sums, MAX_COUNT), n_jobs=self.n_jobs)
            likelihood = RegressionLikelihood(summed_counts, exposure_sums, patterns, np.arange(len(patterns)))
            estimates = likelihood.fit_coefficients(genes, np.zeros(len(genes)), tolerance=_SEARCH_TOLERANCE)
            coefficients = estimates.coefficients
        self._conditioned_coefficients[genes[:, None], indicator_columns] = coefficients

    def fit_coefficients(
        self,
        genes: Ints,
        dispersion: Floats,
        *,
        pseudo_rate: Floats | float = 0.0,
        n_covariances: int = 0,
        with_predictor_variance: bool = False,
        tolerance: float = _FINAL_TOLERANCE,
    ) -> GlmEstimates:
        """Fit the coefficients of `genes` (sorted, all with counts), each at its fixed `dispersion`.

        The estimates maximize the likelihood of the counts plus exposure × `pseudo_rate`, but the returned profile is
        that of the counts alone. The result includes the covariance of the last `n_covariances` coefficients, and
        `with_predictor_variance` the variance of each design row's x·β. `tolerance` bounds the last Newton step.
        """
        parameters = self._build_solver_parameters(genes, dispersion, pseudo_rate)
        results = np.empty((len(genes), N_RESULTS))
        lower_triangle = np.zeros((len(genes), n_covariances, n_covariances))
        predictor_variance = np.empty((len(genes), len(self.design_matrix) if with_predictor_variance else 0))
        for observations, batch, first_gene in self._batches.iter_batches(genes):
            problems = GlmProblems(
                genes[batch] - first_gene,
                parameters[batch],
                results[batch],
                lower_triangle[batch],
                predictor_variance[batch],
            )
            batch_coefficients = self._conditioned_coefficients[first_gene:]
            self._run_solver(observations, first_gene, problems, batch_coefficients, tolerance, with_inverse=True)
        # The transform is upper triangular, so the last coefficients depend only on the last preconditioned ones.
        first_column = len(self._conditioning_transform) - n_covariances
        transform = self._conditioning_transform[first_column:, first_column:]
        conditioned_covariance = lower_triangle + np.tril(lower_triangle, -1).swapaxes(1, 2)
        return GlmEstimates(
            self._to_original_basis(self._conditioned_coefficients[genes]),
            self._assemble_profile(genes, dispersion, results),
            transform @ conditioned_covariance @ transform.T,
            predictor_variance,
        )

    def evaluate_profile(self, genes: Ints, dispersion: Floats, *, low_precision: bool = False) -> ProfileLikelihood:
        """Evaluate the likelihood of each of `genes` at its `dispersion`, maximized over the coefficients."""
        tolerance = _SEARCH_TOLERANCE if low_precision else _FINAL_TOLERANCE
        return self.fit_coefficients(genes, dispersion, tolerance=tolerance).profile

    def select_trend_genes(self, genes: Ints) -> Ints:
        """Return sorted indices into `genes` of a few thousand for the trend, evenly spaced in rank of total count.

        Genes with few counts for each coefficient have a biased score, and are excluded unless there are no others.
        """
        totals = self.marginals.total_count[genes]
        # Ties are broken by a statistic of the counts, so that the selection does not depend on the order of the genes.
        order = np.lexsort((self.marginals.loglik_constant[genes].astype(np.float32), totals))
        has_enough_counts = totals[order] > _MIN_TREND_COUNTS_PER_COEFFICIENT * self.design_matrix.shape[1]
        if has_enough_counts.any():
            order = order[has_enough_counts]
        return np.sort(order[:: max(len(order) // _N_TREND_GENES, 1)])

    def optimize_dispersions(
        self, genes: Ints, prior_mean: Floats, prior_precision: float, *, cox_reid: bool = False
    ) -> Floats:
        """Return each gene's φ ≥ 0 that maximizes ℓ − prior_precision · (log φ − prior_mean)² / 2; NaN on failure.

        The search is local, and starts from `prior_mean`. With `cox_reid`, ℓ is the Cox-Reid adjusted likelihood.
        """
        dispersion = np.empty(len(genes))
        n_adjusted = self.design_matrix.shape[1] if cox_reid else 0
        cells_per_detection = self.marginals.observation_weights.n_cells[genes] / self.marginals.n_exceeding[genes, 0]
        for observations, batch, first_gene in self._batches.iter_batches(genes):
            evaluate_profile = self._make_profile_function(observations, first_gene, genes[batch], cox_reid)
            dispersion[batch] = optimize_glm_dispersions(
                evaluate_profile, prior_mean[batch], prior_precision, cells_per_detection[batch], n_adjusted
            )
        return dispersion

    def _make_profile_function(
        self, observations: GlmObservations, first_gene: int, batch_genes: Ints, with_score_bias: bool
    ) -> ProfileFunction:
        """Return the function that evaluates the profile likelihood of `batch_genes` during a dispersion search.

        `observations` hold the batch that starts at `first_gene`. The profile's `score_bias` is 0 unless
        `with_score_bias`.
        """
        batch_coefficients = self._conditioned_coefficients[first_gene : batch_genes[-1] + 1]
        # A scan visits distant dispersions, so it updates a copy of the estimates, made on first use.
        get_scan_coefficients = cache(batch_coefficients.copy)

        def evaluate_batch_profile(genes: Ints, dispersion: Floats, *, sign_only: bool = False) -> ProfileLikelihood:
            """Fit `batch_genes[genes]` at their `dispersion`, in low precision if `sign_only`; return the profile."""
            selected_genes = batch_genes[genes]
            problems = GlmProblems(
                genes=selected_genes - first_gene,
                parameters=self._build_solver_parameters(selected_genes, dispersion, 0.0),
                results=np.empty((len(genes), N_RESULTS)),
                covariance=np.empty((len(genes), 0, 0)),
                predictor_variance=np.empty((len(genes), 0)),
            )
            coefficients = get_scan_coefficients() if sign_only else batch_coefficients
            tolerance = _SCAN_TOLERANCE if sign_only else _SEARCH_TOLERANCE
            self._run_solver(observations, first_gene, problems, coefficients, tolerance, with_inverse=with_score_bias)
            return self._assemble_profile(selected_genes, dispersion, problems.results)

        return evaluate_batch_profile

    def _build_solver_parameters(self, genes: Ints, dispersion: Floats, pseudo_rate: Floats | float) -> Floats:
        """Build `GlmProblems.parameters` (genes × 2): the dispersion, and `pseudo_rate` plus the gene's rate floor."""
        return np.column_stack([dispersion, RELATIVE_RATE_FLOOR * self._poisson_rate[genes] + pseudo_rate])

    def _run_solver(
        self,
        observations: GlmObservations,
        first_gene: int,
        problems: GlmProblems,
        coefficients: Floats,
        tolerance: float,
        *,
        with_inverse: bool,
    ) -> None:
        """Run :func:`fit_glm_coefficients` on all `problems` in threads, writing their outputs and `coefficients`.

        `problems.genes` and the rows of `coefficients` count from `first_gene`. A gene that does not converge is
        fitted once more, starting from its Poisson rate.
        """
        n_coefficients = len(self._conditioning_transform)
        order = np.argsort(self._log_total_bin[first_gene:][problems.genes], kind="stable")

        def solve_problems(indices: Ints, workspace: GlmWorkspace) -> None:
            """Fit the `problems` with these `indices`."""
            fit_glm_coefficients(
                self._conditioned_design,
                observations,
                problems,
                indices,
                tolerance,
                with_inverse,
                workspace,
                coefficients,
            )

        def run_task(task: slice) -> None:
            """Fit the problems `order[task]`, and restart those that fail."""
            indices = order[task]
            workspace = GlmWorkspace.from_observations(observations, n_coefficients)
            solve_problems(indices, workspace)
            # Estimates from a very different dispersion can be a worse start than a constant rate.
            failed_indices = indices[problems.results[indices, CONVERGED] == 0]
            if len(failed_indices):
                failed_genes = problems.genes[failed_indices]
                coefficients[failed_genes] = self._compute_constant_rate_coefficients(first_gene + failed_genes)
                solve_problems(failed_indices, workspace)

        gene_cost = len(observations.exposure) + n_coefficients**2
        task_cost = max(_ENTRIES_PER_TASK, _MIN_GENES_PER_TASK * gene_cost)
        tasks = split_by_equal_cost(np.full(len(order), gene_cost), task_cost)
        run_in_threads(run_task, tasks, n_jobs=self.n_jobs, label="Fitting coefficients")

    def _assemble_profile(self, genes: Ints, dispersion: Floats, results: Floats) -> ProfileLikelihood:
        """Build the profile of `genes` from the solver's `results`, adding the terms that do not depend on β."""
        partial_loglik, fitted_total, score, information, expected_information, score_bias, is_converged = results.T
        count_terms = np.empty((3, len(genes)))
        sum_count_terms(self.marginals, genes, np.array(dispersion), count_terms)
        count_loglik, count_score, count_second_derivative = count_terms
        loglik = partial_loglik + count_loglik + self.marginals.loglik_constant[genes]
        return ProfileLikelihood(
            dispersion=dispersion,
            mean=fitted_total / self._total_exposure[genes],
            loglik=np.where(is_converged, loglik, np.nan),
            score=score + count_score,
            information=information - count_second_derivative,
            expected_information=expected_information,
            score_bias=score_bias,
        )


def _find_indicator_columns(matrix: Floats) -> Bools:
    """Return the mask of the columns of `matrix` that hold only −1, 0 and 1."""
    return np.asarray(np.isin(matrix, (-1, 0, 1)).all(axis=0))


def _precondition_design(matrix: Floats) -> tuple[Floats, Floats]:
    """Return the design `matrix` @ T, whose entries lie in [−1, 1], and the invertible upper triangular matrix T.

    Indicator columns do not change, since the solver skips their zeros. Every other column is replaced by its scaled
    residual from a regression on the earlier columns.
    """
    conditioned = matrix.copy()
    transform = np.eye(matrix.shape[1])
    for j in np.flatnonzero(~_find_indicator_columns(matrix)):
        slopes = np.linalg.lstsq(conditioned[:, :j], matrix[:, j])[0]
        residual = matrix[:, j] - conditioned[:, :j] @ slopes
        scale = np.abs(residual).max()
        conditioned[:, j] = residual / scale
        transform[:, j] = (transform[:, j] - transform[:, :j] @ slopes) / scale
    return conditioned, transform


def fit_nb_regression(likelihood: RegressionLikelihood, mode: DispersionMode | float) -> NegativeBinomialRegression:
    """Fit each gene's coefficients and dispersion; `mode` is the dispersion estimator's name or a fixed value."""
    fit = fit_nb_group(likelihood, mode)
    fit = replace(fit, n_parameters=fit.n_parameters + likelihood.design_matrix.shape[1] - 1)
    coefficients = np.where(fit.is_fitted[:, None], likelihood.coefficients, np.nan)
    return NegativeBinomialRegression(**fit.to_arrays(), coefficients=coefficients)
