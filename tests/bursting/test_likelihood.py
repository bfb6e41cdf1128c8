"""The telegraph likelihood kernel, and the optimizer's handling of limits and bounds."""

import numpy as np
import pytest
from scipy import stats

import umifit as uf
from umifit._bursting.joint_histogram import iter_joint_histograms
from umifit._bursting.likelihood import GeneWorkspace, evaluate_telegraph_loglik, load_gene
from umifit._core.numerics.trust_region import (
    OBJECTIVE_SLOT,
    TrustRegionState,
    advance_optimizer,
    detect_divergence,
    extrapolate_step,
    start_optimizer,
)
from umifit._core.storage.counts import get_counts
from umifit._core.summaries.cells import Cells
from umifit_testing import oracles
from umifit_testing.support import make_adata


@pytest.mark.parametrize(
    ("k_on", "k_off", "k_syn", "counts"),
    [
        (3, 1e4, 1e6, [0, 150, 900]),  # nearly negative binomial
        (0.01, 50, 2e4, [0, 0, 3]),  # a tail far beyond the counts
        (90, 0.3, 178, [40, 53, 0]),  # the series at its longest
        (5.22, 3.92, 2170, [1240, 700, 1100]),  # the largest count just below the largest mean
        (0.0646, 0.0581, 3230, [0, 1700, 12]),
        (1e-4, 2e-5, 1000, [0, 800, 790]),  # below k_syn, of a promoter that hardly switches
        (400, 2, 900, [850, 880, 1010]),  # P(0) underflows
        (0.5, 0.5, 0.1, [0, 2, 1]),
    ],
)
def test_the_likelihood_matches_the_closed_form(k_on, k_off, k_syn, counts):
    exposure = np.array([0.9, 0.95, 1])
    counts = np.array(counts, dtype=float)
    cells = Cells(exposure, np.zeros(3, dtype=np.int64), 1)
    count_matrix = get_counts(make_adata(counts[:, None]), None, 1)
    (histogram,) = iter_joint_histograms(count_matrix, cells.grid, counts.max().reshape(1, 1))
    workspace = GeneWorkspace.from_histogram(histogram, 1)
    load_gene(histogram, 0, 1, workspace)
    on_fraction = k_on / (k_on + k_off)
    dispersion = k_off / (k_on * (k_on + k_off + 1))
    loglik = np.zeros(1)
    evaluate_telegraph_loglik(workspace, np.log([[k_syn * on_fraction, dispersion, 1 / (k_on * dispersion)]]), loglik)
    expected = sum(
        oracles.compute_telegraph_log_pmf(y, k_on, k_off, k_syn * s) for y, s in zip(counts, exposure, strict=True)
    )
    assert loglik.item() == pytest.approx(expected, abs=1e-8)


def maximize_objective(objective, initial_point):
    """Maximize `objective(x, y)` on [0, 30]², extrapolating in y; return the final state and the iteration count."""
    state = TrustRegionState.from_dimension(2)
    state.lower_bounds[:] = 0
    state.upper_bounds[:] = 30
    state.stencil_points[0] = initial_point
    start_optimizer(state)
    n_iterations = 0
    while True:
        state.stencil_values[:] = objective(*state.stencil_points.T)
        n_iterations += 1
        if not advance_optimizer(state):
            return state, n_iterations
        if detect_divergence(state, 1) > 0:
            extrapolate_step(state, 1)


def test_the_optimizer_extrapolates_to_a_limit_at_infinity():
    state, n_iterations = maximize_objective(lambda x, y: -((x - 1) ** 2) - np.exp(-y), (2, 1))
    assert state.scalars[OBJECTIVE_SLOT] > -1e-7
    assert n_iterations < 8


def test_the_optimizer_does_not_extrapolate_past_a_maximum_caused_by_one_outlier():
    state, _ = maximize_objective(lambda x, y: -((x - 1) ** 2) - 1e5 * np.exp(-y) + np.log(1e-12 + np.exp(-y)), (1, 2))
    assert state.position[1] == pytest.approx(np.log(1e5), abs=0.01)


def test_the_optimizer_converges_from_a_point_just_inside_a_bound():
    state, _ = maximize_objective(lambda x, y: -5 - (x - 1) ** 2 - (y + 1) ** 2, (1.3, 1e-17))
    assert state.position == pytest.approx([1, 0], abs=1e-4)


def test_the_maximum_for_a_single_structural_zero_is_found():
    rng = np.random.default_rng(0)
    exposure = rng.lognormal(0, 0.3, 600)
    counts = rng.poisson(exposure[:, None] * np.linspace(7, 14, 100)).astype(float)
    counts[0] = 0
    adata = make_adata(counts, exposure)
    uf.tl.fit_telegraph(adata, intervals=None)
    active_rate = counts.sum(axis=0) / exposure[1:].sum()
    active_loglik = stats.poisson.logpmf(counts[1:], exposure[1:, None] * active_rate).sum(axis=0)
    zero_inflated_loglik = active_loglik + np.log(1 / 600) - 1
    assert (adata.var["telegraph_loglik"] > zero_inflated_loglik).all()
