"""The negative binomial and telegraph distributions, against known values and mpmath."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import umifit as uf
from umifit.distributions import nb, telegraph
from umifit_testing import oracles


def test_nb_at_zero_dispersion_matches_known_poisson_values():
    np.testing.assert_allclose([*nb(0.25, 0).pmf([0, 1]), nb(0.25, 0).sf(1)], [0.7788, 0.1947, 0.0265], atol=5e-5)
    np.testing.assert_allclose(nb([16, 0.3, 3, 0], 0).pmf([16, 0, 0, 0]), [0.0992, 0.7408, 0.04979, 1], atol=5e-5)


def test_nb_matches_known_values():
    np.testing.assert_allclose(nb([4, 6, 3], [0.5, 0.25, 1 / 3]).var(), [12, 15, 6])
    np.testing.assert_allclose(nb([4, 8, 2, 1], 0.5).pmf([8, 8, 1, 1]), [0.03902, 0.06040, 0.25, 0.2963], atol=5e-6)
    likelihoods = nb([[4, 2], [8, 1]], 0.5).pmf([8, 1]).prod(axis=1)
    np.testing.assert_allclose(
        [*likelihoods, likelihoods[1] / likelihoods.sum()], [0.009755, 0.01790, 0.647], rtol=5e-4
    )


@given(st.integers(0, 3000), st.floats(-8, 8), st.floats(-35, 10))
def test_nb_matches_mpmath_down_to_the_poisson(count, log_mean, log_dispersion):
    parameters = np.exp([log_mean, log_dispersion])
    assert nb(*parameters).logpmf(count) == pytest.approx(
        float(oracles.compute_nb_log_pmf(count, *parameters)), abs=1e-10, rel=1e-13
    )


@given(st.floats(-7, 7), st.floats(-7, 7), st.floats(-5, 8.5), st.floats(0, 1.3))
def test_telegraph_matches_mpmath(log_k_on, log_k_off, log_k_syn, relative_count):
    rates = np.exp([log_k_on, log_k_off, log_k_syn])
    counts = np.round([0, 1, relative_count * rates[2], relative_count * telegraph(*rates).mean() + 5])
    expected = [oracles.compute_telegraph_log_pmf(count, *rates) for count in counts]
    np.testing.assert_allclose(telegraph(*rates).logpmf(counts), expected, atol=1e-9, rtol=0)
    np.testing.assert_allclose([telegraph(*rates).logpmf(count) for count in counts], expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("rates", [(1e-9, 1e-9, 300), (50, 1e-12, 2000), (1e9, 1e9, 40), (0.01, 1e5, 1e-25)])
def test_telegraph_matches_mpmath_at_extremes(rates):
    counts = [0, 3, 150, 320]
    expected = [oracles.compute_telegraph_log_pmf(count, *rates) for count in counts]
    np.testing.assert_allclose(telegraph(*rates).logpmf(counts), expected, atol=1e-9, rtol=0)


def test_telegraph_has_the_known_moments_and_limits():
    distribution = telegraph(2, 6, 50)
    assert (distribution.mean(), distribution.var() / distribution.mean()) == pytest.approx((50 / 4, 1 + 50 * 0.75 / 9))
    counts = np.arange(60)
    np.testing.assert_allclose(telegraph(2, 1e10, 3e10).pmf(counts), nb(6, 0.5).pmf(counts), rtol=1e-6)
    np.testing.assert_allclose(telegraph(2, 0, 7).pmf(counts), stats.poisson.pmf(counts, 7), rtol=1e-12)
    np.testing.assert_array_equal(telegraph([0, 1], 1, [5, 0]).pmf([[0], [1]]), [[1, 1], [0, 0]])


@pytest.mark.parametrize(
    "distribution", [nb(7, 0.8), nb(30, 1e-9), nb(0.01, 0), telegraph(0.3, 0.5, 60), telegraph(40, 5, 90)]
)
def test_every_method_agrees_with_the_pmf(distribution):
    counts = np.arange(1500)
    pmf = distribution.pmf(counts)
    np.testing.assert_allclose(distribution.cdf(counts[:80] + 0.5), np.cumsum(pmf)[:80], rtol=1e-10)
    np.testing.assert_allclose(distribution.sf(counts[:80]), np.cumsum(pmf[::-1])[::-1][1:81], rtol=1e-10)
    variance, third_moment, fourth_moment = (pmf @ (counts - pmf @ counts) ** power for power in (2, 3, 4))
    moments = pmf @ counts, variance, third_moment / variance**1.5, fourth_moment / variance**2 - 3
    np.testing.assert_allclose(distribution.stats("mvsk"), moments, rtol=1e-7)
    probabilities = np.array([1e-9, 0.2, 0.5, 0.999])
    np.testing.assert_array_equal(distribution.ppf(probabilities), np.cumsum(pmf).searchsorted(probabilities))
    np.testing.assert_array_equal(distribution.isf(1 - probabilities), distribution.ppf(probabilities))
    assert distribution.rvs(20_000, random_state=0).mean() == pytest.approx(
        distribution.mean(), abs=4 * distribution.std() / 141
    )
    assert distribution.pmf([-1, 0.5]).tolist() == [0, 0]


def test_parameters_broadcast():
    k_on = np.array([[0.5], [2]])
    k_syn = np.array([5, 20, 80])
    counts = np.array([9, 0, 30])
    expected = np.vectorize(oracles.compute_telegraph_log_pmf)(counts, k_on, 1.5, k_syn)
    np.testing.assert_allclose(telegraph(k_on, 1.5, k_syn).logpmf(counts), expected, atol=1e-10)


def test_invalid_parameters_raise():
    with pytest.raises(ValueError, match="dispersion"):
        nb(1, -0.1)
    with pytest.raises(ValueError, match="stationary"):
        telegraph(0, 0, 1)
    with pytest.raises(ValueError, match="negative binomial"):
        telegraph(1, 1, 1e9).pmf(3)


@pytest.mark.parametrize(
    "distribution",
    [uf.distributions.nb(4, 0.5), uf.distributions.telegraph(1, 3, 20), uf.distributions.luria_delbruck(2)],
)
@pytest.mark.parametrize("method", ["pmf", "cdf", "sf"])
def test_repeated_counts_match_scalar_evaluation(distribution, method):
    counts = np.array([[7, 0, 7], [3, 3, 40]])
    np.testing.assert_allclose(
        getattr(distribution, method)(counts), np.vectorize(getattr(distribution, method))(counts), rtol=1e-12
    )
