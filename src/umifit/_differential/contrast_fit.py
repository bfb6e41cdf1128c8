"""What the differential expression tests share: the data of one contrast, its regression fit, and a test's result."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.glm.regression import RELATIVE_RATE_FLOOR, RegressionLikelihood
from umifit._core.glm.solver import MAX_LOG_RATE
from umifit._core.utils.arrays import Bools, Floats, Ints

PRIOR_COUNT = 0.125  # added to a sample of average size factor, where a fold change would otherwise be infinite
_ZERO_RATE_TOLERANCE = 1e4 * RELATIVE_RATE_FLOOR  # relative to a gene's base mean: a lower fitted rate is the limit 0
_UNBOUNDED_VARIANCE_RATIO = 100.0  # an effect whose variance the prior count reduces this much depends on it alone


@dataclass(frozen=True)
class FullModelFit:
    """The negative binomial regression on all columns of the design, at fixed dispersions."""

    dispersion: Floats  # by gene
    loglik: Floats  # by gene
    mean: Floats  # the fitted counts: samples × genes
    leverage: Floats  # samples × genes
    effect: Floats  # in natural logs: genes × tested coefficients
    covariance: Floats  # of `effect`: genes × tested coefficients × tested coefficients
    unbounded: Bools  # by gene: the maximum-likelihood effect is infinite, so `effect` includes the prior count


@dataclass(frozen=True)
class ContrastData:
    """The samples of one group, and the genes that have counts in them, with a design for one contrast."""

    counts: Floats  # samples × genes
    size_factors: Floats  # by sample
    design_matrix: Floats  # samples × coefficients, with the tested coefficients last
    n_tested_coefficients: int
    n_jobs: int | None

    @property
    def gene_indices(self) -> Ints:
        """The indices of all genes."""
        return np.arange(self.counts.shape[1])

    @property
    def residual_df(self) -> int:
        """The residual degrees of freedom: the number of samples minus the number of coefficients."""
        return self.design_matrix.shape[0] - self.design_matrix.shape[1]

    @cached_property
    def normalized_counts(self) -> Floats:
        """The counts divided by the size factors: samples × genes."""
        return self.counts / self.size_factors[:, None]

    @cached_property
    def base_mean(self) -> Floats:
        """Each gene's mean normalized count."""
        return self.normalized_counts.mean(axis=0)

    @cached_property
    def design_row(self) -> Ints:
        """Each sample's index among the distinct rows of the design matrix, which replicates share."""
        return np.unique(self.design_matrix, axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def regression(self) -> RegressionLikelihood:
        """The likelihood of the full model."""
        counts = Counts.from_matrix(self.counts, n_jobs=self.n_jobs)
        return RegressionLikelihood(counts, self.size_factors, np.unique(self.design_matrix, axis=0), self.design_row)

    def with_counts(self, counts: Floats) -> ContrastData:
        """Return the same samples and design with other `counts` (samples × any number of genes)."""
        return replace(self, counts=counts)

    def fit_full_model(self, dispersion: Floats) -> FullModelFit:
        """Fit the coefficients of the full design to every gene, at the genes' fixed `dispersion`.

        An infinite effect and its covariance are replaced with those of a fit in which `PRIOR_COUNT` is added.
        """
        regression = self.regression
        n_tested = self.n_tested_coefficients
        estimates = regression.fit_coefficients(
            self.gene_indices, dispersion, n_covariances=n_tested, with_predictor_variance=True
        )
        rate = np.exp(np.maximum(self.design_matrix @ estimates.coefficients.T, -MAX_LOG_RATE))
        mean = rate * self.size_factors[:, None]
        leverage = mean / (1 + dispersion * mean) * estimates.predictor_variance.T[self.design_row]
        effect = estimates.coefficients[:, -n_tested:]
        covariance = estimates.covariance

        # A fitted rate of 0 means that some coefficient is infinite, though not necessarily a tested one.
        has_zero_rate = (self.counts == 0) & (rate < _ZERO_RATE_TOLERANCE * self.base_mean)
        candidates = np.flatnonzero(has_zero_rate.any(axis=0))
        pseudo_rate = PRIOR_COUNT / self.size_factors.mean() + _ZERO_RATE_TOLERANCE * self.base_mean[candidates]
        regularized = regression.with_design_matrix(regression.design_matrix).fit_coefficients(
            candidates, dispersion[candidates], pseudo_rate=pseudo_rate, n_covariances=n_tested
        )
        total_variance = np.einsum("gii->g", covariance[candidates])
        is_unbounded = total_variance > _UNBOUNDED_VARIANCE_RATIO * np.einsum("gii->g", regularized.covariance)
        unbounded_genes = candidates[is_unbounded]
        effect[unbounded_genes] = regularized.coefficients[is_unbounded, -n_tested:]
        covariance[unbounded_genes] = regularized.covariance[is_unbounded]
        unbounded = np.isin(self.gene_indices, unbounded_genes)
        return FullModelFit(dispersion, estimates.profile.loglik, mean, leverage, effect, covariance, unbounded)

    def compute_lrt_statistic(self, fit: FullModelFit, gene_indices: Ints) -> Floats:
        """Return 2 (ℓ − ℓ₀) for `gene_indices`, of `fit` against a fit without the tested coefficients.

        Both models have the dispersions of `fit`.
        """
        null_design = self.regression.design_matrix[:, : -self.n_tested_coefficients]
        null_regression = self.regression.with_design_matrix(null_design)
        null_loglik = null_regression.evaluate_profile(gene_indices, fit.dispersion[gene_indices]).loglik
        return np.maximum(2 * (fit.loglik[gene_indices] - null_loglik), 0)


@dataclass(frozen=True)
class TestResult:
    """The result of one test method. Each array has one element for each gene."""

    effect: Floats  # the natural log of the fold change; NaN for a joint test
    standard_error: Floats  # of `effect`
    statistic: Floats
    pvalue: Floats
    unbounded: Bools  # as in `FullModelFit`
    dispersion: Floats  # the φ that the test used
    dispersion_estimates: dict[str, Floats]  # the steps of the variance estimation, for plots
    extra_columns: dict[str, np.ndarray] = field(default_factory=dict)  # the result columns of this method only
    outlier_mask: Bools | None = None  # the genes whose result is determined by one sample

    @classmethod
    def from_fit(
        cls,
        fit: FullModelFit,
        statistic: Floats,
        pvalue: Floats,
        quasi_dispersion: Floats | float,
        dispersion_estimates: dict[str, Floats],
    ) -> TestResult:
        """Build a result with the effects of `fit`, whose variances are multiplied by `quasi_dispersion`."""
        nan_if_joint = 1.0 if fit.effect.shape[1] == 1 else np.nan
        effect = nan_if_joint * fit.effect[:, 0]
        standard_error = nan_if_joint * np.sqrt(quasi_dispersion * fit.covariance[:, 0, 0])
        return cls(effect, standard_error, statistic, pvalue, fit.unbounded, fit.dispersion, dispersion_estimates)
