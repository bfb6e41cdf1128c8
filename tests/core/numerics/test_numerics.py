"""SIMD functions, special functions, interpolation, quadrature and p-values agree with reference values."""

import mpmath
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from umifit._core.models.nb_distribution import compute_nb_tails
from umifit._core.numerics import pvalues, simd
from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.numerics.quadrature import build_count_quadrature
from umifit._core.numerics.special import compute_log1p_ratio_derivatives, compute_rising_antidifference
from umifit._core.utils.threads import split_by_cost, split_by_equal_cost


def test_vector_logarithm_matches_numpy():
    @numba.njit
    def apply_log(table):
        """Replace each element of `table` with its logarithm."""
        for row in range(len(table)):
            simd.store_row(table, row, simd.simd_log(simd.load_row(table, row)))

    rng = np.random.default_rng(0)
    wide_range = np.exp(rng.uniform(-700, 700, 8000))
    near_one = 1 + rng.normal(0, 1e-6, 8000)
    values = np.r_[wide_range, near_one].reshape(-1, simd.SIMD_WIDTH)
    expected = np.log(values)
    apply_log(values)
    np.testing.assert_allclose(values, expected, rtol=1e-15)


def test_vector_exponential_matches_numpy():
    @numba.njit
    def apply_exp(table):
        """Replace each element of `table` with its exponential."""
        for row in range(len(table)):
            simd.store_row(table, row, simd.simd_exp(simd.load_row(table, row)))

    arguments = np.random.default_rng(0).uniform(-1, 1, (500, simd.SIMD_WIDTH)) * np.geomspace(1e-6, 700, 500)[:, None]
    values = arguments.copy()
    apply_exp(values)
    assert (np.abs(values / np.exp(arguments) - 1) < 5e-16 * (1 + np.abs(arguments))).all()


@pytest.mark.parametrize("x", [1e-12, 1e-4, 0.0099, 0.0101, 1.0, 1e6])
def test_log1p_ratio_derivatives_match_mpmath(x):
    with mpmath.workdps(60):
        expected = [float(mpmath.diff(lambda v: mpmath.log1p(v) / v, x, order)) for order in range(3)]
    np.testing.assert_allclose(compute_log1p_ratio_derivatives(np.float64(x)), expected, rtol=1e-10)


@pytest.mark.parametrize("dispersion", [0, 1e-9, 1e-3, 0.5, 1e4])
def test_antidifference_sums_the_rising_terms(dispersion):
    j = np.arange(16.0, 500)
    expected = [np.log1p(j * dispersion), j / (1 + j * dispersion), -((j / (1 + j * dispersion)) ** 2)]
    actual = np.subtract(
        compute_rising_antidifference(500.0, dispersion), compute_rising_antidifference(16.0, dispersion)
    )
    np.testing.assert_allclose(actual, np.sum(expected, axis=1), rtol=1e-9, atol=1e-12)


@given(st.integers(1, 400), st.floats(0, 14), st.integers(1, 4), st.integers(0, 99))
def test_interpolation_reproduces_values_and_sums_over_cells(n_cells, log_range, n_groups, seed):
    exposure = np.exp(np.random.default_rng(seed).uniform(-log_range / 2, log_range / 2, n_cells))
    groups = np.arange(n_cells) % n_groups
    grid = InterpolationGrid.from_exposures(exposure, groups)
    node_values = np.log1p(3 * np.exp(grid.nodes))
    np.testing.assert_allclose(grid.interpolate_at_cells(node_values), np.log1p(3 * exposure), rtol=1e-11)
    sums = np.bincount(grid.group, (grid.weights * node_values).sum(axis=1))
    np.testing.assert_allclose(sums, np.bincount(groups, np.log1p(3 * exposure)), rtol=1e-12)


@pytest.mark.parametrize(("size", "mean"), [(0.1, 50), (1, 20), (10, 300), (2, 1e5)])
def test_count_quadrature_reproduces_total_probability_and_mean(size, mean):
    counts, weights = build_count_quadrature(8, 20)
    weighted_pmf = weights * stats.nbinom.pmf(counts, size, size / (size + mean))
    np.testing.assert_allclose([weighted_pmf.sum(), weighted_pmf @ counts], [1, mean], rtol=2e-4)


@pytest.mark.parametrize("mean", [0.01, 0.5, 10, 1e4])
def test_tail_from_cumulants_approximates_the_poisson_tail(mean):
    counts = stats.poisson.isf([0.04, 1e-3, 1e-6], mean) + 1
    approximate = pvalues.compute_upper_tail_pvalue(counts - mean, *np.full((3, 3), float(mean)))
    ratio = approximate / stats.poisson.sf(counts - 1, mean)
    assert ((ratio > 0.4) & (ratio < 4)).all(), ratio


def test_simes_and_adjusted_pvalues_skip_nan():
    np.testing.assert_allclose(
        pvalues.compute_simes_pvalue(np.array([[0.04, np.nan, 0.03], [np.nan] * 3])), [0.04, np.nan]
    )
    np.testing.assert_allclose(pvalues.adjust_pvalues(np.array([0.01, np.nan, 0.5])), [0.02, np.nan, 0.5])


@given(
    st.lists(st.integers(0, 50), max_size=30),
    st.integers(1, 200),
    st.sampled_from([split_by_cost, split_by_equal_cost]),
)
def test_splits_contain_every_item_once_in_order(costs, budget, split):
    index_ranges = [range(len(costs))[items] for items in split(np.array(costs, dtype=float), budget)]
    assert all(index_ranges)
    assert [index for index_range in index_ranges for index in index_range] == list(range(len(costs)))


@given(st.integers(0, 3000), st.floats(-8, 8), st.sampled_from([0, 1e-3, 0.3, 40]), st.booleans())
def test_negative_binomial_tails_match_scipy_even_when_tiny(count, log_mean, dispersion, is_near_mean):
    mean = np.exp(log_mean)
    count = int(mean + count % 5) if is_near_mean else count
    distribution = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean)) if dispersion else stats.poisson(mean)
    tails = compute_nb_tails(np.array([count]), np.array([mean]), np.array([dispersion]))
    np.testing.assert_allclose(
        np.ravel(tails), [distribution.cdf(count - 1), distribution.sf(count)], rtol=1e-6, atol=1e-290
    )


def test_boundary_pvalues_of_many_groups_never_exceed_one():
    actual = pvalues.compute_boundary_lrt_pvalue(np.full(50, 1e-3), np.arange(951, 1001))
    assert (actual <= 1).all()
    assert actual.min() > 0.999
