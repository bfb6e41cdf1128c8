"""DESeq as first published (Anders and Huber 2010): a variance function for each condition, and an exact test.

In the paper's notation, q and w are the mean and the variance of a condition's normalized counts, z is the shot noise,
and w − z is the raw variance.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from umifit._core.numerics.jit import inline_jitable, kernel
from umifit._core.numerics.local_regression import fit_local_regression
from umifit._core.utils.arrays import Bools, Floats
from umifit._core.utils.threads import run_in_threads, split_by_equal_cost

from .contrast_fit import PRIOR_COUNT, ContrastData, TestResult

type RawVarianceMode = Literal["auto", "gene", "fit"]

MIN_GENEWISE_REPLICATES = 10
_VARIANCE_TREND_SPAN = 0.7
_MIN_RAW_DISPERSION = 1e-8  # the minimum of the raw variance divided by the squared mean
_MAX_BIAS_CORRECTION = 10.0
_TAIL_SUM_TOLERANCE = 1e-17  # relative: a smaller term does not change the sum
_MAX_TAIL_SUM = 1e305  # just below overflow; the p-value is then 0
_MAX_TERMS_PER_GENE = 2e6  # larger totals are scaled down to this, which adds about 1e-6 to their dispersion
_TERMS_PER_TASK = 2**21

# The slots that describe a condition's total count: its observed value, and its mean and dispersion under the null.
_COUNT = 0
_MEAN = 1
_DISPERSION = 2


@dataclass(frozen=True)
class _ConditionStatistics:
    """The samples of one condition, and their statistics by gene."""

    counts: Floats  # samples × genes
    size_factors: Floats  # by sample
    mean: Floats  # q
    sample_variance: Floats  # w; NaN if there is one sample
    shot_noise: Floats  # z

    @classmethod
    def from_samples(cls, data: ContrastData, sample_mask: Bools) -> _ConditionStatistics:
        """Compute q, w and z from the samples of `data` that `sample_mask` selects."""
        normalized_counts = data.normalized_counts[sample_mask]
        size_factors = data.size_factors[sample_mask]
        mean = normalized_counts.mean(axis=0)
        variance = normalized_counts.var(axis=0, ddof=1) if len(size_factors) > 1 else np.full(len(mean), np.nan)
        return cls(data.counts[sample_mask], size_factors, mean, variance, mean * np.mean(1 / size_factors))

    @property
    def n_samples(self) -> int:
        """The number of samples."""
        return len(self.counts)

    def fit_variance_trend(self, query_means: Floats) -> Floats:
        """Return the variance w at `query_means`, from a local gamma regression of w / q on log q over the genes.

        Beyond the range of the observed means, w / q is constant.
        """
        is_expressed = self.mean > 0
        variance = np.zeros(len(query_means))
        if is_expressed.any():
            is_positive = query_means > 0
            variance_to_mean = fit_local_regression(
                np.log(self.mean[is_expressed]),
                self.sample_variance[is_expressed] / self.mean[is_expressed],
                np.log(query_means[is_positive]),
                span=_VARIANCE_TREND_SPAN,
                degree=2,
                use_gamma_likelihood=True,
            )
            variance[is_positive] = query_means[is_positive] * variance_to_mean
        return variance

    def compute_raw_variance(self, variance: Floats, mean: Floats) -> Floats:
        """Return `variance` minus this condition's shot noise at `mean`, but at least 10⁻⁸ `mean`²."""
        return np.maximum(variance - mean * np.mean(1 / self.size_factors), _MIN_RAW_DISPERSION * mean**2)

    def estimate_null_dispersion(self, pooled_mean: Floats, use_genewise_variance: bool) -> Floats:
        """Return each gene's raw variance divided by its squared mean, corrected for the bias from estimating the mean.

        The variance is the trend's at the `pooled_mean` of both conditions. With `use_genewise_variance`, a gene with
        counts in this condition uses its sample variance and mean.
        """
        dispersion = self.compute_raw_variance(self.fit_variance_trend(pooled_mean), pooled_mean) / pooled_mean**2
        if use_genewise_variance:
            raw_variance = self.compute_raw_variance(self.sample_variance, self.mean)
            np.divide(raw_variance, self.mean**2, out=dispersion, where=self.mean > 0)
        return dispersion / np.maximum(1 - dispersion / self.n_samples, 1 / _MAX_BIAS_CORRECTION)

    def summarize_total_count(self, pooled_mean: Floats, dispersion: Floats) -> Floats:
        """Return genes × (observed value, null mean, null dispersion) of the sum of this condition's counts.

        The sum is approximated by a negative binomial with its mean and variance, given the genes' `pooled_mean` and
        the `dispersion` of one sample.
        """
        exposure = self.size_factors.sum()
        total_dispersion = dispersion * (self.size_factors**2).sum() / exposure**2
        return np.column_stack([self.counts.sum(axis=0), pooled_mean * exposure, total_dispersion])


def run_exact_test(data: ContrastData, is_test: Bools, raw_variance_mode: RawVarianceMode) -> TestResult:
    """Test each gene for a difference between the samples `is_test` and the others, with DESeq's exact test.

    `raw_variance_mode` selects each gene's sample variance, the fitted trend, or ("auto") the former from 10 replicates
    on. A condition with one sample uses the trend of the other condition.
    """
    test = _ConditionStatistics.from_samples(data, is_test)
    reference = _ConditionStatistics.from_samples(data, ~is_test)
    larger_condition = test if test.n_samples >= reference.n_samples else reference
    extra_columns: dict[str, np.ndarray] = {}
    variance_trends = {}
    dispersions = []
    totals = np.empty((len(data.gene_indices), 2, 3))
    for i, (name, condition) in enumerate((("test", test), ("reference", reference))):
        variance_source = condition if condition.n_samples > 1 else larger_condition
        if variance_source is not condition:
            use_genewise_variance = False
        elif raw_variance_mode == "auto":
            use_genewise_variance = condition.n_samples >= MIN_GENEWISE_REPLICATES
        else:
            use_genewise_variance = raw_variance_mode == "gene"
        variance_trends[name] = variance_source.fit_variance_trend(condition.mean)
        variance = condition.sample_variance if use_genewise_variance else variance_trends[name]
        extra_columns |= {
            f"mean_{name}": condition.mean,
            f"w_{name}": condition.sample_variance,
            f"z_{name}": condition.shot_noise,
            f"raw_variance_{name}": variance_source.compute_raw_variance(variance, condition.mean),
        }
        dispersion = variance_source.estimate_null_dispersion(data.base_mean, use_genewise_variance)
        dispersions.append(dispersion)
        totals[:, i] = condition.summarize_total_count(data.base_mean, dispersion)

    has_counts_in_both = totals[:, :, _COUNT].all(axis=1)
    pseudo_rate = np.where(has_counts_in_both, 0, PRIOR_COUNT / data.size_factors.mean())
    means = [test.mean + pseudo_rate, reference.mean + pseudo_rate]
    log_mean_variances = [
        (np.mean(1 / condition.size_factors) / mean + dispersion) / condition.n_samples
        for condition, mean, dispersion in zip((test, reference), means, dispersions, strict=True)
    ]
    effect = np.log(means[0] / means[1])
    standard_error = np.sqrt(sum(log_mean_variances))
    return TestResult(
        effect=effect,
        standard_error=standard_error,
        statistic=effect / standard_error,
        pvalue=_compute_exact_pvalues(totals, data.n_jobs),
        unbounded=pseudo_rate > 0,
        dispersion=np.mean(dispersions, axis=0),
        dispersion_estimates=variance_trends,
        extra_columns=extra_columns,
    )


def _compute_exact_pvalues(totals: Floats, n_jobs: int | None) -> Floats:
    """Return each gene's exact p-value from `totals`: genes × conditions × (count, null mean, null dispersion).

    The cost grows with the counts, so very large counts and their means are scaled down first.
    """
    divisor = np.maximum(totals[:, :, _COUNT].sum(axis=1) / _MAX_TERMS_PER_GENE, 1)[:, None]
    scaled_totals = totals.copy()
    scaled_totals[:, :, _COUNT] = np.round(totals[:, :, _COUNT] / divisor)
    scaled_totals[:, :, _MEAN] /= divisor
    pvalues = np.empty(len(totals))
    batches = split_by_equal_cost(scaled_totals[:, :, _COUNT].sum(axis=1), _TERMS_PER_TASK)
    run_in_threads(
        lambda batch: _fill_exact_pvalues(scaled_totals[batch], pvalues[batch]), batches, n_jobs=n_jobs, label="Testing"
    )
    return pvalues


@kernel
def _fill_exact_pvalues(totals: Floats, pvalues: Floats) -> None:
    """Write to `pvalues` twice the probability of a split at least as extreme, given both conditions' total count.

    `totals` is genes × conditions × (count, null mean, null dispersion). The tail is that on the observed side of the
    expected split.
    """
    for gene in range(len(pvalues)):
        lower = totals[gene, 0]
        higher = totals[gene, 1]
        if lower[_COUNT] * higher[_MEAN] > higher[_COUNT] * lower[_MEAN]:
            lower, higher = higher, lower
        tail = 1.0 + _sum_relative_tail(higher, lower)
        remainder = _sum_relative_tail(lower, higher)
        pvalues[gene] = min(2 * tail / (tail + remainder), 1.0) if remainder < _MAX_TAIL_SUM else 0.0


@inline_jitable
def _sum_relative_tail(increasing: Floats, decreasing: Floats) -> float:
    """Return Σ_{n ≥ 1} P(a + n) P(b − n) / (P(a) P(b)) for two negative binomial counts a and b.

    `increasing` is (a, μ, φ) and `decreasing` is (b, μ, φ). P(y + 1) / P(y) = (1 + φy) μ / ((y + 1)(1 + φμ)). If both
    φ ≤ 1 the terms are unimodal, so the sum stops once they are negligible.
    """
    a = increasing[_COUNT]
    b = decreasing[_COUNT]
    phi_a = increasing[_DISPERSION]
    phi_b = decreasing[_DISPERSION]
    odds = increasing[_MEAN] * (1 + phi_b * decreasing[_MEAN]) / (decreasing[_MEAN] * (1 + phi_a * increasing[_MEAN]))
    tolerance = _TAIL_SUM_TOLERANCE if max(phi_a, phi_b) <= 1 else 0.0
    term = 1.0
    tail_sum = 0.0
    while b > 0 and tolerance * tail_sum < term and tail_sum < _MAX_TAIL_SUM:
        term *= odds * (1 + phi_a * a) * b / ((a + 1) * (1 + phi_b * (b - 1)))
        tail_sum += term
        a += 1
        b -= 1
    return tail_sum
