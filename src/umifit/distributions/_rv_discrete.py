"""Subclasses of `scipy.stats.rv_discrete` that replace its generic sums by each model's formulas.

SciPy calls hooks such as `_pmf` with float arrays of counts and of shape parameters, which broadcast together.
"""

# scipy-stubs declares the hooks with generic `*args`, whereas SciPy expects a subclass to name its shape parameters.
# mypy: disable-error-code=override

from collections.abc import Callable
from functools import wraps
from typing import Any, override

import numpy as np
import pandas as pd
from scipy.special import comb, stirling2
from scipy.stats import rv_discrete

from umifit._core.models.nb_distribution import compute_nb_cdf, compute_nb_log_pmf
from umifit._core.models.telegraph_distribution import TelegraphParameters, compute_telegraph_log_probs
from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._fluctuation.distribution import (
    EVENT_EQUAL,
    EVENT_GREATER,
    EVENT_LESS_EQUAL,
    VALUE_ROW,
    GrowthParameters,
    LuriaDelbruck,
)
from umifit._fluctuation.sampling import AnyGenerator, sample_mutant_counts

type _FourMoments = tuple[Floats, Floats, Floats, Floats]  # moments or cumulants of orders 1 to 4
type _Shape = tuple[int, ...]

_MEAN_FLOOR = 1e-300  # replaces a mean of 0, whose logarithm would give NaN
_MAX_QUANTILE = 1e100  # far below where squares overflow
_QUANTILE_TOLERANCE = 1e-15  # relative; large counts that differ by less have no float between them
_MAX_DIRECT_LOG_TAIL = -1e-3  # a log-probability closer to 0 is computed from the complementary tail
# The order of the results of `compute_telegraph_log_probs`: log P(Y = y), log P(Y > y) and log P(Y < y).
_TELEGRAPH_EQUAL, _TELEGRAPH_GREATER, _TELEGRAPH_LESS = range(3)


def _evaluate_distinct_counts(method: Callable[..., Floats]) -> Callable[..., Floats]:
    """Decorate `method(self, counts, *parameters)` to evaluate each distinct count once if all parameters are constant.

    A quantile search repeats most of its counts.
    """

    @wraps(method)
    def evaluate_counts(self: rv_discrete, counts: Floats, *parameters: Floats, **options: int) -> Floats:
        """Return `method` at `counts`, with the broadcast shape of `counts` and `parameters`."""
        if np.size(counts) <= 1 or any(np.ptp(values) != 0 for values in parameters):
            return method(self, counts, *parameters, **options)
        counts, *broadcast_parameters = np.broadcast_arrays(counts, *parameters)
        codes, distinct_counts = pd.factorize(counts.ravel(), use_na_sentinel=False)
        constant_parameters = (values.flat[:1] for values in broadcast_parameters)
        return method(self, distinct_counts, *constant_parameters, **options)[codes].reshape(counts.shape)

    return evaluate_counts


def _find_min_count_satisfying(condition: Callable[[Floats], Bools], initial_count: Floats) -> Floats:
    """Return the smallest count at which the monotone, elementwise `condition` holds, or infinity above the limit.

    `initial_count` is doubled until it satisfies `condition`, and the bracket is then bisected.
    """
    low = np.full_like(initial_count, -1)
    high = initial_count
    while True:
        is_bracketed = condition(high) | (high > _MAX_QUANTILE)
        if is_bracketed.all():
            break
        low = np.where(is_bracketed, low, high)
        high = np.where(is_bracketed, high, 2 * high + 1)
    while (high - low > np.maximum(1, _QUANTILE_TOLERANCE * high)).any():
        middle = np.ceil((low + high) / 2)
        is_satisfied = condition(middle)
        low = np.where(is_satisfied, low, middle)
        high = np.where(is_satisfied, middle, high)
    return np.where(high > _MAX_QUANTILE, np.inf, high)


class _CountDistribution(rv_discrete):
    """A distribution of counts whose quantiles are found by bisection."""

    _shape_names: str  # as SciPy's `shapes`

    def __init__(self, **options: Any) -> None:
        """Pass `options` to `rv_discrete`, with the class's shape parameters."""
        options["shapes"] = self._shape_names
        super().__init__(**options)

    def _compute_initial_quantile(self, *parameters: Floats) -> Floats:
        """Return a typical count, at which a quantile search starts. Abstract: each subclass implements it."""
        raise NotImplementedError

    def _logpmf(self, counts: Floats, *parameters: Floats) -> Floats:
        """Return log P(Y = `counts`). Abstract: each subclass implements it."""
        raise NotImplementedError

    def _pmf(self, counts: Floats, *parameters: Floats) -> Floats:
        """Return P(Y = `counts`)."""
        return np.exp(self._logpmf(counts, *parameters))

    @override
    def _cdf(self, counts: Floats, *parameters: Floats) -> Floats:
        """Return P(Y ≤ `counts`). Abstract: each subclass implements it."""
        raise NotImplementedError

    @override
    def _sf(self, counts: Floats, *parameters: Floats) -> Floats:
        """Return P(Y > `counts`). Abstract: each subclass implements it."""
        raise NotImplementedError

    @override
    def _argcheck(self, *parameters: Floats) -> Bools:
        """Return where all `parameters` are finite. The public constructors have validated their ranges."""
        return np.isfinite(sum(parameters))

    @override
    def _ppf(self, q: Floats, *parameters: Floats) -> Floats:
        """Return the smallest count with P(Y ≤ count) ≥ `q`."""
        initial_count = np.ceil(self._compute_initial_quantile(*parameters)) + np.zeros_like(q)
        return _find_min_count_satisfying(lambda counts: self._cdf(counts, *parameters) >= q, initial_count)

    @override
    def _isf(self, q: Floats, *parameters: Floats) -> Floats:
        """Return the smallest count with P(Y > count) ≤ `q`."""
        initial_count = np.ceil(self._compute_initial_quantile(*parameters)) + np.zeros_like(q)
        return _find_min_count_satisfying(lambda counts: self._sf(counts, *parameters) <= q, initial_count)


class _MixedPoissonDistribution(_CountDistribution):
    """A Poisson distribution with a random rate."""

    def _compute_rate_cumulants(self, *parameters: Floats) -> _FourMoments:
        """Return the first four cumulants of the rate. Abstract: each subclass implements it."""
        raise NotImplementedError

    @override
    def _compute_initial_quantile(self, *parameters: Floats) -> Floats:
        """Return the mean count."""
        return self._compute_rate_cumulants(*parameters)[0]

    @override
    def _stats(self, *parameters: Floats) -> _FourMoments:
        """Return the mean, variance, skewness and excess kurtosis. The last two are NaN for a mean of 0."""
        k1, k2, k3, k4 = self._compute_rate_cumulants(*parameters)
        variance = np.where(k1 > 0, k1 + k2, np.nan)
        return k1, k1 + k2, (k1 + 3 * k2 + k3) / variance**1.5, (k1 + 7 * k2 + 6 * k3 + k4) / variance**2


class NegativeBinomialDistribution(_MixedPoissonDistribution):
    """A Poisson distribution with a gamma-distributed rate."""

    _shape_names = "mean, dispersion"

    @override
    def _compute_rate_cumulants(self, mean: Floats, dispersion: Floats) -> _FourMoments:
        """Return the first four cumulants of the gamma distribution with this `mean` and variance φ · mean²."""
        return mean, dispersion * mean**2, 2 * dispersion**2 * mean**3, 6 * dispersion**3 * mean**4

    @override
    @_evaluate_distinct_counts
    def _logpmf(self, counts: Floats, mean: Floats, dispersion: Floats) -> Floats:
        """Return log P(Y = `counts`)."""
        log_pmf = compute_nb_log_pmf(counts, np.maximum(mean, _MEAN_FLOOR), dispersion)
        return np.where(mean > 0, log_pmf, np.where(counts, -np.inf, 0))

    @override
    @_evaluate_distinct_counts
    def _cdf(self, counts: Floats, mean: Floats, dispersion: Floats) -> Floats:
        """Return P(Y ≤ `counts`)."""
        return compute_nb_cdf(np.floor(counts), mean, dispersion)

    @override
    @_evaluate_distinct_counts
    def _sf(self, counts: Floats, mean: Floats, dispersion: Floats) -> Floats:
        """Return P(Y > `counts`)."""
        return compute_nb_cdf(np.floor(counts), mean, dispersion, upper=True)

    @override
    def _rvs(self, mean: Floats, dispersion: Floats, *, size: _Shape, random_state: AnyGenerator) -> Ints:
        """Draw counts of shape `size`, as Poisson counts with gamma-distributed rates."""
        gamma_shape = 1 / np.where(dispersion > 0, dispersion, 1)
        relative_rate = random_state.gamma(gamma_shape, 1 / gamma_shape, size)
        return random_state.poisson(mean * np.where(dispersion > 0, relative_rate, 1))


class TelegraphDistribution(_MixedPoissonDistribution):
    """A Poisson distribution with a beta-distributed rate. Its `rates` are k_on, k_off and k_syn."""

    _shape_names = "k_on, k_off, k_syn"

    @override
    def _compute_rate_cumulants(self, k_on: Floats, k_off: Floats, k_syn: Floats) -> _FourMoments:
        """Return the first four cumulants of `k_syn` × Beta(`k_on`, `k_off`)."""
        switching_rate = k_on + k_off
        on_fraction = k_on / switching_rate
        off_fraction = k_off / switching_rate
        asymmetry = off_fraction - on_fraction
        k2 = on_fraction * off_fraction / (switching_rate + 1)
        k3 = 2 * k2 * asymmetry / (switching_rate + 2)
        k4 = 6 * k2 * (asymmetry**2 / (switching_rate + 2) - k2) / (switching_rate + 3)
        return k_syn * on_fraction, k_syn**2 * k2, k_syn**3 * k3, k_syn**4 * k4

    @_evaluate_distinct_counts
    def _compute_log_probability(self, counts: Floats, *rates: Floats, event: int) -> Floats:
        """Return log P(Y = `counts`), log P(Y > `counts`) or log P(Y < `counts`), for the `_TELEGRAPH_*` `event`."""
        counts, k_on, k_off, k_syn = np.broadcast_arrays(np.floor(counts), *rates)
        # The count of a gene that is never transcribed is 0.
        holds_at_zero = {
            _TELEGRAPH_EQUAL: counts == 0,
            _TELEGRAPH_GREATER: np.zeros(counts.shape, dtype=bool),
            _TELEGRAPH_LESS: counts > 0,
        }
        log_probability = np.where(holds_at_zero[event], 0, -np.inf)
        is_expressed = k_on * k_syn > 0
        log_probability[is_expressed] = _compute_telegraph_log_probability(
            counts[is_expressed], k_on[is_expressed], k_off[is_expressed], k_syn[is_expressed], event
        )
        return np.minimum(log_probability, 0)

    @override
    def _logpmf(self, counts: Floats, *rates: Floats) -> Floats:
        """Return log P(Y = `counts`)."""
        return self._compute_log_probability(counts, *rates, event=_TELEGRAPH_EQUAL)

    @override
    def _logsf(self, counts: Floats, *rates: Floats) -> Floats:
        """Return log P(Y > `counts`)."""
        return self._compute_log_probability(counts, *rates, event=_TELEGRAPH_GREATER)

    @override
    def _logcdf(self, counts: Floats, *rates: Floats) -> Floats:
        """Return log P(Y ≤ `counts`)."""
        return self._compute_log_probability(counts + 1, *rates, event=_TELEGRAPH_LESS)

    @override
    def _sf(self, counts: Floats, *rates: Floats) -> Floats:
        """Return P(Y > `counts`)."""
        return np.exp(self._logsf(counts, *rates))

    @override
    def _cdf(self, counts: Floats, *rates: Floats) -> Floats:
        """Return P(Y ≤ `counts`), computed from the smaller tail."""
        upper_tail = self._sf(counts, *rates)
        return np.where(upper_tail < 0.5, 1 - upper_tail, np.exp(self._logcdf(counts, *rates)))

    @override
    def _rvs(self, k_on: Floats, k_off: Floats, k_syn: Floats, *, size: _Shape, random_state: AnyGenerator) -> Ints:
        """Draw counts of shape `size`, as Poisson counts with beta-distributed rates."""
        is_switching = (k_on > 0) & (k_off > 0)
        activity = random_state.beta(np.where(is_switching, k_on, 1), np.where(is_switching, k_off, 1), size)
        return random_state.poisson(k_syn * np.where(is_switching, activity, k_on > 0))


def _compute_telegraph_log_probability(
    counts: Floats, k_on: Floats, k_off: Floats, k_syn: Floats, event: int
) -> Floats:
    """Return the log-probabilities of the `_TELEGRAPH_*` `event`, with one recurrence for each pair of switching rates.

    All arrays have shape (n,), and `k_on` and `k_syn` are positive.
    """
    log_probability = np.empty(len(counts))
    rate_pairs, pair_index = np.unique(np.column_stack([k_on, k_off]), axis=0, return_inverse=True)
    indices_by_pair = np.split(np.argsort(pair_index), np.cumsum(np.bincount(pair_index)))[:-1]
    for indices, (on_rate, off_rate) in zip(indices_by_pair, rate_pairs, strict=True):
        on_fraction = on_rate / (on_rate + off_rate)
        off_fraction = off_rate / (on_rate + off_rate)
        # With k_syn as the exposure, the mean at unit exposure is the on fraction.
        parameters = TelegraphParameters(*np.array([[on_fraction], [on_rate], [on_fraction], [off_fraction]]))
        indices = indices[np.argsort(counts[indices])]
        if np.ptp(k_syn[indices]) == 0:  # one table of probabilities serves all counts
            count_grid = counts[indices, None]
            exposure = k_syn[indices[:1]]
        else:
            count_grid = counts[None, indices]
            exposure = k_syn[indices]
        results = compute_telegraph_log_probs(parameters, count_grid, exposure, lower_tail=event == _TELEGRAPH_LESS)
        log_probability[indices] = results[event].ravel()
    return log_probability


def _compute_factorial_cumulants(max_order: int, m: Floats, plating: Floats, fitness: Floats) -> list[Floats]:
    """Return the factorial cumulants f_1 to f_`max_order` of the Luria-Delbrück distribution.

    With `plating` e and `fitness` w, f_1 = m e / (1 − w) and f_r = f_(r−1) r (r − 1) e w / (1 − r w), which is
    infinite for r w ≥ 1.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        cumulants = [m * plating / np.maximum(1 - fitness, 0)]
        for r in range(2, max_order + 1):
            ratio = r * (r - 1) * plating * fitness / np.maximum(1 - r * fitness, 0)
            cumulants.append(cumulants[-1] * ratio)
    return [np.where(m > 0, cumulant, 0) for cumulant in cumulants]


class LuriaDelbruckDistribution(_CountDistribution):
    """The plated cells of a Poisson number of mutant clones. Its `parameters` are m, plating and fitness."""

    _shape_names = "m, plating, fitness"

    @override
    def _compute_initial_quantile(self, m: Floats, plating: Floats, fitness: Floats) -> Floats:
        """Return `m` × `plating`, since the mean may be infinite."""
        return m * plating

    @override
    def _stats(self, m: Floats, plating: Floats, fitness: Floats) -> _FourMoments:
        """Return the mean, variance, skewness and excess kurtosis, any of which may be infinite."""
        f1, f2, f3, f4 = _compute_factorial_cumulants(4, m, plating, fitness)
        with np.errstate(invalid="ignore"):  # with an infinite variance, the skewness and kurtosis are NaN
            variance = f1 + f2
            return f1, variance, (f1 + 3 * f2 + f3) / variance**1.5, (f1 + 7 * f2 + 6 * f3 + f4) / variance**2

    @override
    def _munp(self, order: int, m: Floats, plating: Floats, fitness: Floats) -> Floats:
        """Return the raw moment E[Y^`order`], from the factorial moments and Stirling numbers of the second kind."""
        order = int(order)
        cumulants = _compute_factorial_cumulants(order, m, plating, fitness)
        factorial_moments = [np.ones_like(m)]
        for n in range(order):
            terms = [comb(n, j) * cumulants[j] * factorial_moments[n - j] for j in range(n + 1)]
            factorial_moments.append(np.sum(terms, axis=0))
        return np.sum([stirling2(order, n) * factorial_moments[n] for n in range(1, order + 1)], axis=0)

    @_evaluate_distinct_counts
    def _compute_log_probability(self, counts: Floats, *parameters: Floats, event: int) -> Floats:
        """Return log P(Y = `counts`), log P(Y ≤ `counts`) or log P(Y > `counts`), by the `EVENT_*` code `event`."""
        counts, m, plating, fitness = np.broadcast_arrays(np.floor(counts), *parameters)
        # With no mutations, the count is 0. The same values hold for any m at a negative or infinite count.
        holds_at_zero = {EVENT_EQUAL: counts == 0, EVENT_LESS_EQUAL: counts >= 0, EVENT_GREATER: counts < 0}
        log_probability = np.where(holds_at_zero[event], 0, -np.inf)
        is_nontrivial = (m > 0) & (counts >= 0) & (counts < np.inf)
        counts = counts[is_nontrivial]
        if (counts > 10 * _MAX_QUANTILE).any():  # a quantile search can overshoot the limit
            raise ValueError(
                f"Counts are limited to {_MAX_QUANTILE:g}, but one is {counts.max():g}. For the upper end of the "
                "support, pass numpy.inf."
            )
        distribution = LuriaDelbruck(plating[is_nontrivial], fitness[is_nontrivial], GrowthParameters())
        results = distribution.compute_log_probability(counts, m[is_nontrivial], event)
        log_probability[is_nontrivial] = results[VALUE_ROW]
        return np.minimum(log_probability, 0)

    def _compute_log_tail(self, event: int, complementary_event: int, counts: Floats, *parameters: Floats) -> Floats:
        """Return the log-probability of the tail `event`. Near 0 it is computed from `complementary_event`."""
        arguments = np.broadcast_arrays(counts, *parameters)
        log_tail = np.array(self._compute_log_probability(*arguments, event=event))
        is_near_zero = log_tail > _MAX_DIRECT_LOG_TAIL
        selected_arguments = (values[is_near_zero] for values in arguments)
        log_complement = self._compute_log_probability(*selected_arguments, event=complementary_event)
        log_tail[is_near_zero] = np.log1p(-np.exp(log_complement))
        return log_tail

    @override
    def _logpmf(self, counts: Floats, *parameters: Floats) -> Floats:
        """Return log P(Y = `counts`)."""
        return self._compute_log_probability(counts, *parameters, event=EVENT_EQUAL)

    @override
    def _logcdf(self, counts: Floats, *parameters: Floats) -> Floats:
        """Return log P(Y ≤ `counts`)."""
        return self._compute_log_tail(EVENT_LESS_EQUAL, EVENT_GREATER, counts, *parameters)

    @override
    def _logsf(self, counts: Floats, *parameters: Floats) -> Floats:
        """Return log P(Y > `counts`)."""
        return self._compute_log_tail(EVENT_GREATER, EVENT_LESS_EQUAL, counts, *parameters)

    @override
    def _cdf(self, counts: Floats, *parameters: Floats) -> Floats:
        """Return P(Y ≤ `counts`)."""
        return np.exp(self._compute_log_probability(counts, *parameters, event=EVENT_LESS_EQUAL))

    @override
    def _sf(self, counts: Floats, *parameters: Floats) -> Floats:
        """Return P(Y > `counts`)."""
        return np.exp(self._compute_log_probability(counts, *parameters, event=EVENT_GREATER))

    @override
    def _rvs(self, *parameters: Floats, size: _Shape, random_state: AnyGenerator) -> Ints:
        """Draw counts of shape `size`, by simulating each clone."""
        m, plating, fitness = (np.broadcast_to(values, size).ravel() for values in parameters)
        distribution = LuriaDelbruck(plating, fitness, GrowthParameters())
        return sample_mutant_counts(m, distribution, random_state).reshape(size)
