"""The Luria-Delbrück distribution and its simulation, against independent implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import umifit as uf
from umifit._fluctuation.distribution import (
    EVENT_EQUAL,
    EVENT_GREATER,
    EVENT_LESS_EQUAL,
    GrowthParameters,
    LuriaDelbruck,
)
from umifit.distributions import luria_delbruck
from umifit_testing import fluctuation_oracles as oracles

COUNTS = np.array([0, 1, 2, 5, 17, 60, 127, 128, 129, 130, 200, 350, 600])
FITNESS_STRATEGY = st.one_of(st.sampled_from([1, 0.5, 0.25, 2, 0.8, 1 + 1e-9, 0.5 - 1e-7, 0.1, 10]), st.floats(0.1, 3))


def compute_log_probabilities(counts, m, event, plating=1.0, fitness=1.0, **growth):
    """Return the log-probabilities of `event` at `counts`, and their two derivatives in log m, as three rows."""
    distribution = LuriaDelbruck(
        np.full(len(counts), plating), np.full(len(counts), fitness), GrowthParameters(**growth)
    )
    return distribution.compute_log_probability(counts, m, event)


def test_probabilities_match_known_values():
    distribution = luria_delbruck(1)
    expected = [0.36788, 0.18394, 0.10730, 0.03433, 0.00124, 0.01042]
    np.testing.assert_allclose([*distribution.pmf([0, 1, 2, 5, 30]), distribution.sf(99)], expected, atol=5e-6)


@pytest.mark.parametrize("m", [1e-3, 1, 30, 800, 1e4])
def test_the_basic_model_matches_the_recursion_in_both_tails(m):
    k = np.arange(1.0, 4001)
    expected = oracles.compute_pmf_by_recursion(m, 1 / (k * (k + 1)), 1)
    counts = np.r_[0:140, 140:4000:37]
    np.testing.assert_allclose(luria_delbruck(m).logpmf(counts), np.log(expected[counts]), atol=1e-9, rtol=0)
    np.testing.assert_allclose(luria_delbruck(m).logcdf(counts), np.log(expected.cumsum()[counts]), atol=1e-9, rtol=0)


@given(
    st.floats(-3, 3.7),
    st.floats(-3, 0),
    FITNESS_STRATEGY,
    st.sampled_from([0, 0.2, 0.49]),
    st.sampled_from([0, 0, 0.3, 2]),
)
def test_every_model_matches_the_recursion(log_m, log_plating, fitness, death, cv):
    m = 10**log_m
    model = {"plating": 10**log_plating, "fitness": fitness, "death": death, "cv": cv}
    m = min(m, 2000) if death else m  # beyond that the oracle underflows
    expected = oracles.compute_luria_delbruck_pmf(COUNTS[-1], m, **model)
    log_pmf, log_cdf, log_sf = (
        compute_log_probabilities(COUNTS, m, event, **model)[0]
        for event in (EVENT_EQUAL, EVENT_LESS_EQUAL, EVENT_GREATER)
    )
    mass_up_to_max_count = np.r_[expected[:0:-1].cumsum()[::-1], 0][COUNTS]
    np.testing.assert_allclose(log_pmf, np.log(expected[COUNTS]), atol=1e-8, rtol=0)
    np.testing.assert_allclose(log_cdf, np.log(expected.cumsum()[COUNTS]), atol=1e-8, rtol=0)
    np.testing.assert_allclose(log_sf, np.log(mass_up_to_max_count + np.exp(log_sf[-1])), atol=1e-8, rtol=0)


@pytest.mark.parametrize("m", [1e-3, 1e4])
@pytest.mark.parametrize(("plating", "fitness"), [(1, 1), (0.005, 1), (0.1, 0.7), (1, 0.82), (1, 0.3), (0.4, 1.4)])
def test_a_jackpot_count_matches_mpmath(m, plating, fitness):
    distribution = luria_delbruck(m, plating, fitness)
    expected = [
        oracles.integrate_far_tail_probability(10**9, m, plating, fitness, is_tail) for is_tail in (False, True)
    ]
    np.testing.assert_allclose([distribution.pmf(1e9), distribution.sf(1e9)], expected, rtol=1e-8)


@pytest.mark.parametrize("fitness", [0.15, 0.45, 0.7, 1, 1.2])
def test_tail_differences_equal_pmf_sums_at_large_m(fitness):
    distribution = luria_delbruck(1e4, 1, fitness)
    for start in np.r_[distribution.ppf([1e-30, 0.5]), distribution.isf([1e-2, 1e-4])]:
        mass = distribution.pmf(start + np.arange(1, 41)).sum()
        tails = (
            -distribution.cdf([start, start + 40])
            if distribution.cdf(start) < 0.5
            else distribution.sf([start, start + 40])
        )
        assert tails[0] - tails[1] == pytest.approx(mass, abs=1e-10 * abs(tails[1]))


@given(
    st.floats(-2, 3),
    FITNESS_STRATEGY,
    st.sampled_from([0, 0.4]),
    st.sampled_from([EVENT_EQUAL, EVENT_LESS_EQUAL, EVENT_GREATER]),
)
def test_derivatives_match_finite_differences(log_m, fitness, cv, event):
    counts = np.r_[COUNTS, 1e5, 1e9]
    center, forward, backward = (
        compute_log_probabilities(counts, 10**log_m * np.exp(step), event, 0.3, fitness, cv=cv)
        for step in (0, 1e-4, -1e-4)
    )
    np.testing.assert_allclose(center[1:], (forward - backward)[:2] / 2e-4, rtol=1e-4, atol=1e-4)


def test_quantiles_invert_the_tails():
    distribution = luria_delbruck([[0.5], [300]], 0.2, 1.1)
    probabilities = np.array([1e-9, 0.2, 0.5, 0.999])
    lower = distribution.ppf(probabilities)
    upper = distribution.isf(probabilities[1:])
    assert ((distribution.cdf(lower - 1) < probabilities) & (probabilities <= distribution.cdf(lower))).all()
    assert ((distribution.sf(upper) <= probabilities[1:]) & (probabilities[1:] < distribution.sf(upper - 1))).all()
    assert luria_delbruck(2).isf(1e-30) == pytest.approx(2e30, rel=1e-9)
    assert luria_delbruck(2).logcdf(1e15) == pytest.approx(-2e-15, rel=1e-6, abs=0)


def test_moments_are_finite_only_for_slow_growing_mutants():
    distribution = luria_delbruck(3, 0.6, 0.1)
    counts = np.arange(2000.0)
    pmf = distribution.pmf(counts)
    variance, third_moment, fourth_moment = (pmf @ (counts - pmf @ counts) ** power for power in (2, 3, 4))
    moments = pmf @ counts, variance, third_moment / variance**1.5, fourth_moment / variance**2 - 3
    np.testing.assert_allclose(
        [*distribution.stats("mvsk"), distribution.moment(5)], [*moments, pmf @ counts**5], rtol=1e-8
    )
    assert luria_delbruck(3).stats() == (np.inf, np.inf)
    assert luria_delbruck(3, 1, 0.5).stats() == (6, np.inf)


def test_edge_cases_behave_as_in_scipy():
    distribution = luria_delbruck([0, 1, np.nan])
    np.testing.assert_allclose(
        distribution.pmf([[0], [-1], [0.5]]), [[1, np.exp(-1), np.nan], [0, 0, np.nan], [0, 0, np.nan]]
    )
    np.testing.assert_allclose(distribution.cdf([[0.5], [np.inf]]), [[1, np.exp(-1), np.nan], [1, 1, np.nan]])
    assert (luria_delbruck(0).median(), luria_delbruck(0).mean(), luria_delbruck(0).sf(3)) == (0, 0, 0)
    assert luria_delbruck([1, 2]).rvs((3, 2), random_state=0).shape == (3, 2)
    assert isinstance(luria_delbruck(1).rvs(random_state=0), int)


@pytest.mark.parametrize(
    "model", [{}, {"plating": 0.1, "fitness": 0.6}, {"death": 0.3, "fitness": 1.3}, {"cv": 0.5, "plating": 0.5}]
)
def test_simulated_clones_follow_the_distribution(model, monkeypatch):
    monkeypatch.setattr("umifit._fluctuation.sampling._CLONES_PER_BATCH", 9973)
    counts = uf.datasets.simulate_fluctuation(30_000, 6, **model)["mutants"]
    edges = np.array([0, 1, 2, 3, 5, 9, 20, 50, 150])
    cdf = oracles.compute_luria_delbruck_pmf(150, 6, **model).cumsum()
    expected = len(counts) * np.diff(np.r_[0, cdf[edges], 1].astype(float))
    assert stats.chisquare(np.bincount(edges.searchsorted(counts), minlength=10), expected).pvalue > 0.001


def test_random_variates_follow_the_distribution():
    distribution = luria_delbruck(40, 0.3, 0.8)
    counts = distribution.rvs(5000, random_state=1)
    quantiles = distribution.ppf([0.1, 0.5, 0.9])
    np.testing.assert_allclose((counts[:, None] <= quantiles).mean(axis=0), distribution.cdf(quantiles), atol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: luria_delbruck(-1), "number of mutations"),
        (lambda: luria_delbruck(1, 10), r"Did you mean 0\.1\?"),
        (lambda: luria_delbruck(1, 1, 0), "from 0.1 to 10"),
        (lambda: luria_delbruck(1).sf(1e200), "limited to"),
        (lambda: luria_delbruck(1e9).rvs(100), "fewer cultures"),
        (lambda: uf.datasets.simulate_fluctuation(0), "n_cultures"),
        (lambda: uf.datasets.simulate_fluctuation(3, [1, 2]), "one number or 3"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
