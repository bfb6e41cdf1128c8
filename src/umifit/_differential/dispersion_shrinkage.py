"""Cox-Reid dispersion estimates, shrunk toward a trend (Love, Huber and Anders 2014)."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from umifit._core.utils.arrays import Floats

from .contrast_fit import ContrastData

_MIN_DISPERSION = 1e-8
_MIN_INFORMATIVE_DISPERSION = 1e-6  # a lower estimate is on the boundary, so its logarithm is meaningless
_MIN_TREND_RATIO = 1e-4  # a gene whose ratio of estimate to trend is outside these limits is excluded from the trend
_MAX_TREND_RATIO = 15.0
_N_UNFILTERED_TREND_ITERATIONS = 2  # the initial trend is too inaccurate to exclude genes by
_MAX_TREND_ITERATIONS = 100
_TREND_TOLERANCE = 1e-4  # the relative change in the trend at which the iteration has converged
_MIN_PRIOR_VARIANCE = 0.25
_OUTLIER_THRESHOLD_SD = 2.0  # a gene more standard deviations above the trend than this is not shrunk
_MIN_DF_FOR_NORMAL_APPROX = 4  # below this, log χ² is too far from normal for variances to subtract
_MIN_GENES_FOR_PRIOR = 10
_FALLBACK_PRIOR_VARIANCE = 4.0  # used when there are too few genes to estimate the prior variance
_N_QUANTILES = 64  # that represent a distribution, when the prior variance is found numerically
_CANDIDATE_PRIOR_VARIANCES = np.linspace(0, 8, 33)


def estimate_genewise_dispersions(data: ContrastData) -> Floats:
    """Return the dispersion that maximizes each gene's Cox-Reid adjusted likelihood, starting from a moment estimate.

    As in DESeq2, a gene whose moments show no overdispersion stays at the lower bound, and so out of the trend.
    """
    design_matrix = data.design_matrix
    scaled_counts = data.normalized_counts * np.exp(np.log(data.size_factors).mean())  # at the typical size factor
    fitted = np.maximum(design_matrix @ (np.linalg.pinv(design_matrix) @ scaled_counts), 1)
    residual_estimate = (((scaled_counts - fitted) ** 2 - fitted) / fitted**2).sum(axis=0) / data.residual_df
    shot_noise = data.base_mean * np.mean(1 / data.size_factors)
    marginal_estimate = (data.normalized_counts.var(axis=0, ddof=1) - shot_noise) / data.base_mean**2
    initial_estimate = np.minimum(residual_estimate, marginal_estimate)

    overdispersed_genes = np.flatnonzero(initial_estimate > _MIN_DISPERSION)
    dispersions = np.zeros(len(initial_estimate))
    dispersions[overdispersed_genes] = data.regression.optimize_dispersions(
        overdispersed_genes, np.log(initial_estimate[overdispersed_genes]), 0.0, cox_reid=True
    )
    return _clip_dispersions(data, dispersions)


@dataclass(frozen=True)
class DispersionPrior:
    """A normal prior of log φ, centered on the log of the trend `asymptotic_dispersion + extra_poisson / base_mean`."""

    asymptotic_dispersion: float
    extra_poisson: float
    variance: float  # of log φ
    log_residual_sd: float  # of the log genewise estimates around the trend, which includes their sampling error

    @classmethod
    def from_estimates(cls, genewise_dispersions: Floats, base_mean: Floats, residual_df: int) -> DispersionPrior:
        """Fit the trend and the prior variance to the `genewise_dispersions` that are not on the lower boundary.

        With fewer than 10 such genes, the trend is their mean and the prior is wide.
        """
        is_informative = genewise_dispersions > _MIN_INFORMATIVE_DISPERSION
        dispersions = genewise_dispersions[is_informative]
        base_mean = base_mean[is_informative]
        if len(dispersions) < _MIN_GENES_FOR_PRIOR:
            constant_trend = float(np.mean(dispersions)) if len(dispersions) else _MIN_INFORMATIVE_DISPERSION
            return cls(constant_trend, 0.0, _FALLBACK_PRIOR_VARIANCE, np.sqrt(_FALLBACK_PRIOR_VARIANCE))
        asymptotic_dispersion, extra_poisson = _fit_parametric_trend(dispersions, base_mean)
        trend = asymptotic_dispersion + extra_poisson / base_mean
        log_residual_sd = _estimate_robust_sd(np.log(dispersions / trend))
        variance = max(_estimate_prior_variance(log_residual_sd, residual_df), _MIN_PRIOR_VARIANCE)
        return cls(asymptotic_dispersion, extra_poisson, variance, log_residual_sd)

    def shrink_dispersions(self, data: ContrastData, genewise_dispersions: Floats) -> dict[str, Floats]:
        """Return the dispersions of the genes of `data` by step: "gene" (`genewise_dispersions`), "trend" and "final".

        The final dispersion is the posterior mode, or the genewise estimate if that is far above the trend.
        """
        trend = self.asymptotic_dispersion + self.extra_poisson / data.base_mean
        modes = data.regression.optimize_dispersions(data.gene_indices, np.log(trend), 1 / self.variance, cox_reid=True)
        is_outlier = np.log(genewise_dispersions / trend) > _OUTLIER_THRESHOLD_SD * self.log_residual_sd
        final = np.where(is_outlier, genewise_dispersions, _clip_dispersions(data, modes))
        return {"gene": genewise_dispersions, "trend": trend, "final": final}


def _clip_dispersions(data: ContrastData, dispersions: Floats) -> Floats:
    """Return `dispersions` clipped to DESeq2's range: from 10⁻⁸ to the larger of 10 and the number of samples."""
    return np.clip(dispersions, _MIN_DISPERSION, max(10, len(data.design_matrix)))


def _fit_parametric_trend(dispersions: Floats, base_mean: Floats) -> tuple[float, float]:
    """Return the non-negative a and b of the trend `dispersions` ≈ a + b / `base_mean`.

    The fit is a gamma regression with the identity link, which iteratively excludes the genes far from the trend.
    """
    from scipy.optimize import nnls

    basis = np.column_stack([np.ones(len(base_mean)), 1 / base_mean])
    coefficients = np.array([np.median(dispersions), 0.0])
    for iteration in range(_MAX_TREND_ITERATIONS):
        trend = basis @ coefficients
        ratio = dispersions / trend
        is_near_trend = (ratio > _MIN_TREND_RATIO) & (ratio < _MAX_TREND_RATIO)
        is_included = is_near_trend | (iteration < _N_UNFILTERED_TREND_ITERATIONS)
        if not is_included.any():
            break
        coefficients = nnls(basis[is_included] / trend[is_included, None], ratio[is_included])[0]
        if np.abs(basis @ coefficients / trend - 1).max() < _TREND_TOLERANCE:
            break
    return float(coefficients[0]), float(coefficients[1])


def _estimate_robust_sd(values: Floats) -> float:
    """Return the median absolute deviation of `values`, scaled to estimate a normal standard deviation."""
    return float(np.median(np.abs(values - np.median(values))) / special.ndtri(0.75))


def _estimate_prior_variance(log_residual_sd: float, df: int) -> float:
    """Return the variance of a normal variable whose sum with log χ²(`df`) has the robust SD `log_residual_sd`."""
    if df >= _MIN_DF_FOR_NORMAL_APPROX:
        return float(log_residual_sd**2 - special.polygamma(1, df / 2))
    probabilities = (np.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES
    log_chi_square = np.log(special.chdtri(df, probabilities))[:, None]
    normal = special.ndtri(probabilities)
    sds = [_estimate_robust_sd(log_chi_square + np.sqrt(variance) * normal) for variance in _CANDIDATE_PRIOR_VARIANCES]
    return float(np.interp(log_residual_sd, sds, _CANDIDATE_PRIOR_VARIANCES))
