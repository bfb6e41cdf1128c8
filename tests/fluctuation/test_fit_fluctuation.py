"""`tl.fit_fluctuation`, against an independent likelihood, simulated assays and the R packages."""

import dataclasses
import inspect

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse, stats

import umifit as uf
from umifit._fluctuation.io.arguments import FitArguments
from umifit.datasets import simulate_fluctuation
from umifit.distributions import luria_delbruck
from umifit.tl import fit_fluctuation
from umifit_testing import fluctuation_oracles as oracles
from umifit_testing.fluctuation_reference import compute_reference_differences
from umifit_testing.support import capture_annotation_state, get_data_path

COUNTS = np.array([0, 3, 1, 0, 27, 2, 0, 5, 140, 1, 9, 4])
M_COLUMNS = ["m", "m_low", "m_high"]


def fit_assay(data, **options):
    """Return the first row of the results of `fit_fluctuation`."""
    return fit_fluctuation(data, **options).iloc[0]


def simulate_assays(n_assays, m, **options):
    """Return a table of `n_assays` simulated assays of 30 cultures each."""
    return simulate_fluctuation(30 * n_assays, m, **options).assign(assay=np.repeat(range(n_assays), 30))


@pytest.mark.parametrize(
    "model", [{}, {"plating": 0.1}, {"fitness": 0.6, "plating": 0.5}, {"death": 0.3}, {"cv": 0.4, "fitness": 1.5}]
)
@pytest.mark.parametrize("censor_at", [np.inf, 20])
def test_the_estimate_and_its_interval_match_the_oracle_likelihood(model, censor_at):
    relative_size = np.resize([0.5, 1.5], len(COUNTS))
    result = fit_assay(COUNTS, final_cells=2e8 * relative_size, censor_at=censor_at, **model)
    loglik = oracles.make_loglik_function(
        np.minimum(COUNTS, censor_at).astype(int), censor_at <= COUNTS, relative_size, **model
    )
    best_log_m, max_loglik = oracles.maximize_scalar(loglik)
    assert (result["m"], result["loglik"]) == pytest.approx((np.exp(best_log_m), max_loglik), rel=1e-6)
    endpoint_deficits = [max_loglik - loglik(np.log(result[column])) for column in M_COLUMNS[1:]]
    assert endpoint_deficits == pytest.approx([oracles.LOGLIK_THRESHOLD] * 2, abs=1e-7)
    assert result[["rate", "rate_low", "rate_high"]].tolist() == pytest.approx(
        (result[M_COLUMNS] / 2e8).tolist(), abs=0
    )
    assert result["m_low"] < result["m"] < result["m_high"]


def test_estimated_fitness_maximizes_the_likelihood_and_widens_the_interval():
    counts = np.minimum(COUNTS, 40)
    result = fit_assay(counts, fitness="estimate")
    fixed_fit = fit_assay(counts)

    def compute_profile_loglik(fitness):
        """Return the oracle log-likelihood at `fitness`, maximized over m."""
        return oracles.maximize_scalar(oracles.make_loglik_function(counts, fitness=fitness))[1]

    assert compute_profile_loglik(result["fitness"]) == pytest.approx(result["loglik"], abs=1e-7)
    assert max(compute_profile_loglik(result["fitness"] * factor) for factor in (0.999, 1.001)) < result["loglik"]
    for column in ("fitness_low", "fitness_high"):
        assert result["loglik"] - compute_profile_loglik(result[column]) == pytest.approx(
            oracles.LOGLIK_THRESHOLD, abs=1e-6
        )
    _, endpoint_loglik = oracles.maximize_scalar(
        lambda fitness: luria_delbruck(result["m_high"], 1, fitness).logpmf(counts).sum(), 0.1, 10
    )
    assert result["loglik"] - endpoint_loglik == pytest.approx(oracles.LOGLIK_THRESHOLD, abs=1e-6)
    assert result["m_high"] / result["m_low"] > fixed_fit["m_high"] / fixed_fit["m_low"]


@pytest.mark.filterwarnings("ignore:.*fitness_at_limit")
@pytest.mark.parametrize("counts", [[1e9], [1e11], [1e9, 1.1e9], 1e7 + 1e4 * np.arange(5), [1e9, 3, 0, 1]], ids=str)
def test_fitness_is_estimated_on_the_narrow_ridge_of_huge_counts(counts):
    result = fit_assay(counts, fitness="estimate")
    fixed_fits = [fit_assay(counts, fitness=fitness) for fitness in np.geomspace(0.1, 10, 15)]
    assert result["loglik"] >= max(fixed_fit["loglik"] for fixed_fit in fixed_fits) - 1e-7
    assert result["m"] == pytest.approx(fit_assay(counts, fitness=min(result["fitness"], 10))["m"], rel=1e-6)
    for fixed_fit in fixed_fits:
        is_in_region = result["loglik"] - fixed_fit["loglik"] < oracles.LOGLIK_THRESHOLD
        assert is_in_region == (result["fitness_low"] < fixed_fit["fitness"] < result["fitness_high"])
        assert not is_in_region or result["m_low"] < fixed_fit["m"] < result["m_high"]


def test_fitness_that_the_counts_do_not_bound_is_flagged():
    with pytest.warns(UserWarning, match="fitness_at_limit"):
        result = fit_assay([3, 4, 3, 5, 4, 4], fitness="estimate")
    assert result[["fitness", "fitness_low"]].tolist() == pytest.approx([0.1, 0])


@pytest.mark.parametrize(("m", "plating"), [(800, 1), (5000, 0.005), (1e4, 1), (0.05, 1)])
def test_the_true_m_is_recovered_from_extreme_assays(m, plating):
    result = fit_assay(simulate_fluctuation(200, m, plating=plating))
    assert abs(np.log(result["m"] / m)) < np.log(result["m_high"] / result["m_low"]) < (2 if m < 1 else 0.1)


def test_a_jackpot_count_gives_the_same_estimate_when_censored():
    exact = fit_assay([*COUNTS, 10**9])
    censored = fit_assay([*COUNTS, ">1e9"])
    assert exact[M_COLUMNS].tolist() == pytest.approx(censored[M_COLUMNS].tolist(), rel=1e-6)
    assert exact["m"] == pytest.approx(fit_assay([*COUNTS, 10**5])["m"], rel=1e-3)


@pytest.mark.parametrize("plating", [1, 0.1])
def test_an_assay_of_zeros_gives_an_upper_bound(plating):
    detection_probability = 1 if plating == 1 else -plating * np.log(plating) / (1 - plating)
    loglik_thresholds = {"ml": oracles.LOGLIK_THRESHOLD, "p0": -np.log(0.025), "gf": -np.log(0.025)}
    for method, loglik_threshold in loglik_thresholds.items():
        result = fit_assay([0] * 20, plating=plating, method=method)
        upper_bound = loglik_threshold / 20 / detection_probability
        assert result[[*M_COLUMNS, "loglik", "poisson_pvalue"]].tolist() == pytest.approx([0, 0, upper_bound, 0, 1])
        assert result["status"] == "all_zero"
    assert np.isnan(fit_assay([0] * 20, fitness="estimate")["fitness"])


@pytest.mark.parametrize("cv", [0, 2])
def test_a_fully_censored_assay_gives_a_lower_bound(cv):
    with pytest.warns(UserWarning, match="all_censored"):
        result = fit_assay(["TNTC"] * 8, censor_at=100, cv=cv)
    assert result["m"] == result["m_high"] == np.inf
    loglik = oracles.make_loglik_function([100] * 8, True, cv=cv)
    assert loglik(np.log(result["m_low"])) == pytest.approx(-oracles.LOGLIK_THRESHOLD, abs=1e-6)


@pytest.mark.parametrize(
    "prior",
    [None, stats.loguniform(0.01, 1000), stats.loguniform(2, 3), stats.lognorm(1e-3, scale=40), stats.gamma(0.5)],
)
@pytest.mark.parametrize("counts", [np.minimum(COUNTS, 30), np.zeros(10, int)])
def test_the_posterior_matches_a_riemann_sum(prior, counts):
    result = fit_assay(counts, method="bayes", prior=prior)
    prior = prior or stats.lognorm(4, scale=3)
    edges = np.linspace(*np.log(np.clip(prior.ppf([1e-30, 1 - 1e-16]), 1e-18, 1e3)), 20_001)
    if prior.std() < 0.1:  # the likelihood shifts the posterior into the prior's lower tail
        edges -= 0.002
    m = np.exp((edges[1:] + edges[:-1]) / 2)
    log_density = luria_delbruck(m[:, None]).logpmf(counts).sum(axis=1) + prior.logpdf(m) + np.log(m)
    cumulative_mass = np.r_[0, np.exp(log_density - log_density.max()).cumsum()]
    np.testing.assert_allclose(
        result[M_COLUMNS].tolist(),
        np.exp(np.interp([0.5, 0.025, 0.975], cumulative_mass / cumulative_mass[-1], edges)),
        rtol=5e-5,
    )


def test_a_gamma_prior_is_conjugate_to_zeros():
    for shape in (0.05, 3):
        result = fit_assay([0] * 10, method="bayes", prior=stats.gamma(shape))
        expected = stats.gamma(shape, scale=1 / 11).ppf([0.5, 0.975])
        np.testing.assert_allclose(result[["m", "m_high"]].tolist(), expected, rtol=1e-3)


def test_classical_estimators_follow_their_formulas():
    p0_fit = fit_assay(COUNTS, method="p0")
    zero_interval = stats.binomtest(3, 12).proportion_ci()
    assert p0_fit[M_COLUMNS].tolist() == pytest.approx(-np.log([0.25, zero_interval.high, zero_interval.low]))
    m = fit_assay(COUNTS, method="median")["m"]
    assert 2.5 / m - np.log(m) == pytest.approx(1.24)
    assert fit_assay(COUNTS[:-1], method="jones", plating=0.5)["m"] == pytest.approx((4 - 0.693) / (np.log(4) + 0.367))
    assert fit_assay(COUNTS, method="gf")["m"] == pytest.approx(np.log(np.mean(0.8**COUNTS)) * 4 / np.log(0.2))


@pytest.mark.parametrize("method", ["p0", "median", "jones", "gf", "bayes"])
def test_every_method_accounts_for_all_model_parameters(method, few_bootstrap_draws):
    model = {"fitness": 0.7, "death": 0.2, "cv": 0.3}
    assay = simulate_fluctuation(4000, 8, plating=0.2, final_cells=np.resize([1e8, 3e8], 4000), **model)
    result = fit_assay(assay, method=method, **model)
    assert result["m"] == pytest.approx(8, rel=0.1)
    assert result["m_low"] < result["m"] < result["m_high"] < 1.8 * result["m_low"]
    assert result["loglik"] < fit_assay(assay, **model)["loglik"]


@pytest.mark.parametrize(
    ("counts", "method", "status"),
    [
        ([1, 2, 3], "p0", "no_zeros"),
        ([0, 0, 3], "median", "median_zero"),
        ([1, ">5", ">5"], "median", "median_censored"),
        ([1, ">5", 2], "gf", "too_censored"),
        ([1e16, 1e17], "ml", "m_too_large"),
    ],
)
def test_an_inapplicable_estimator_warns_and_sets_the_status(counts, method, status):
    with pytest.warns(UserWarning, match=status):
        result = fit_assay(counts, method=method)
    assert np.isnan(result["m"])
    assert result["status"] == status


@pytest.mark.parametrize(
    ("m", "options", "method"),
    [(1, {}, "ml"), (100, {"plating": 0.1, "censor_at": 90}, "ml"), (3, {}, "bayes"), (5, {}, "gf")],
)
def test_intervals_have_nominal_coverage(m, options, method, few_bootstrap_draws):
    fits = fit_fluctuation(simulate_assays(250, m, **options), method=method)
    assert 0.91 < ((fits["m_low"] < m) & (m < fits["m_high"])).mean() < 0.985


@pytest.mark.parametrize("case", ["equal", "known", "cv", "censored", "text_bounds"])
def test_the_test_against_induced_mutation_controls_the_type_i_error(case, few_bootstrap_draws):
    rng = np.random.default_rng(1)
    cells = np.ones(6000) if case in {"equal", "text_bounds"} else rng.gamma(6.25, 0.16, 6000)
    table = pd.DataFrame({"assay": np.arange(6000) // 20, "mutants": rng.poisson(12 * cells)})
    if case == "text_bounds":
        table["mutants"] = table["mutants"].astype(object).where(table["mutants"] < 15, ">14")
    options = {"cv": 0.4} if case == "cv" else {"final_cells": cells, "censor_at": 18 if case == "censored" else None}
    pvalues = fit_fluctuation(table, **options)["poisson_pvalue"]
    assert (pvalues <= 0.05).mean() < 0.085  # 5% and three standard errors
    assert 0.45 < pvalues.mean() < 0.6


def test_the_bootstrap_agrees_with_chi_squared_and_has_power():
    counts = np.array([88, 112, 95, 130, 101, 79, 104, 99])
    assert fit_assay(counts)["poisson_pvalue"] == pytest.approx(stats.chisquare(counts).pvalue, abs=0.01)
    assert (
        fit_assay(counts, rng=1)["poisson_pvalue"]
        != fit_assay(counts)["poisson_pvalue"]
        == fit_assay(counts)["poisson_pvalue"]
    )
    assert (fit_fluctuation(simulate_assays(20, 4))["poisson_pvalue"] == 0.0005).all()


@given(
    st.lists(st.integers(0, 30) | st.integers(0, 10**9), min_size=1, max_size=6), st.floats(-3, 0), st.floats(0.3, 3)
)
def test_any_counts_give_the_maximum_likelihood(counts, log_plating, fitness):
    result = fit_assay([*counts, 1], plating=10**log_plating, fitness=fitness)

    def compute_loglik(log_m):
        return luria_delbruck(np.exp(log_m), 10**log_plating, fitness).logpmf([*counts, 1]).sum()

    reference_optimum = optimize.minimize_scalar(
        lambda log_m: -compute_loglik(log_m), bounds=(-8, 22), options={"maxiter": 12}
    )
    assert result["loglik"] == pytest.approx(compute_loglik(np.log(result["m"])), abs=1e-7)
    assert result["loglik"] >= -reference_optimum.fun - 1e-7
    assert result["loglik"] - compute_loglik(np.log(result["m_high"])) == pytest.approx(
        oracles.LOGLIK_THRESHOLD, abs=1e-5
    )


def make_two_agent_adata():
    """Return an AnnData of 12 cultures × 2 agents, with one missing count and each agent's plating in `.var`."""
    counts = np.column_stack([COUNTS, COUNTS[::-1] * 2]).astype(np.float32)
    counts[0, 1] = np.nan
    adata = anndata.AnnData(sparse.csr_array(counts))
    adata.var_names = ["rif/+", "nal é"]
    adata.var["plating"] = [1, 0.1]
    adata.obs["final_cells"] = 2e8
    return adata


def test_an_anndata_has_an_assay_for_each_agent_and_can_be_saved(tmp_path):
    adata = make_two_agent_adata()
    table = fit_fluctuation(adata, method="bayes", prior=stats.lognorm(2, scale=5))
    expected = fit_assay(
        COUNTS[-2::-1] * 2, plating=0.1, final_cells=2e8, method="bayes", prior=stats.lognorm(2, scale=5)
    )
    assert table.iloc[1].drop("agent").equals(expected)
    assert adata.var["fluctuation_rate"].tolist() == table["rate"].tolist()
    adata.write_h5ad(tmp_path / "a.h5ad")
    saved = uf.get.results(anndata.read_h5ad(tmp_path / "a.h5ad"), "fit_fluctuation")
    assert saved.to_csv() == table.to_csv()


def test_a_refit_replaces_the_stored_results_and_a_failed_fit_changes_nothing():
    adata = make_two_agent_adata()
    fit_fluctuation(adata, fitness="estimate")
    fit_fluctuation(adata)
    assert "fluctuation_fitness_low" not in adata.var
    adata.obs["strain"] = np.resize(["T/NK", "b"], 12)
    adata.layers["logged"] = adata.X.log1p()
    original_state = capture_annotation_state(adata)
    for options, message in (({}, "groupby"), ({"layer": "logged"}, "non-integer")):
        with pytest.raises(ValueError, match=message):
            fit_fluctuation(adata, **options)
    assert capture_annotation_state(adata) == original_state
    table = fit_fluctuation(adata, groupby="strain")
    expected_labels = [[agent, strain] for agent in adata.var_names for strain in ("T/NK", "b")]
    assert table[["agent", "strain"]].to_numpy().tolist() == expected_labels
    assert list(adata.var) == ["plating"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "mle"}, ValueError, "one of"),
        ({"method": "gf", "fitness": "estimate"}, ValueError, "known fitness"),
        ({"prior": stats.lognorm(1)}, ValueError, "ignore the prior"),
        ({"method": "bayes", "prior": stats.lognorm}, TypeError, "frozen"),
        ({"method": "bayes", "prior": stats.norm(3)}, ValueError, "positive"),
        ({"method": "bayes", "prior": stats.loguniform(1e-10, 1e-7)}, ValueError, "prior for the rate"),
        ({"death": 0.5}, ValueError, "dies rather than divides"),
        ({"cv": 30}, ValueError, r"mean 0\.3\?"),
        ({"fitness": 0}, ValueError, "growth rate"),
        ({"plating": np.nan}, ValueError, "must be a number"),
        ({"censor_at": 0}, ValueError, "at least 1"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        fit_assay(COUNTS, **options)


def test_fit_arguments_has_a_field_for_every_fitting_parameter():
    parameters = set(inspect.signature(fit_fluctuation).parameters) - {"data", "key_added"}
    assert parameters == {field.name for field in dataclasses.fields(FitArguments)}


def test_real_assays_agree_with_the_r_packages(few_bootstrap_draws):
    assays = pd.read_csv(get_data_path("fluctuation_assays.csv"))
    rows = compute_reference_differences(assays, pd.read_csv(get_data_path("fluctuation_reference.csv")))
    assert rows["assay"].nunique() == 45
    assert (rows["difference"] < 1e-5).all(), rows[~(rows["difference"] < 1e-5)]
    with pytest.warns(UserWarning, match="no_plating"):
        fits = fit_fluctuation(assays).set_index("assay")
    assert fits.loc["demerec1945", M_COLUMNS].tolist() == pytest.approx([10.84383, 8.650538, 13.19476], rel=1e-6)
    assert fits.loc["crane1996_1", "rate"] == pytest.approx(283.93 / 3.6e9, rel=1e-5)


def test_the_true_m_is_recovered_from_every_simulated_assay():
    table = pd.read_csv(get_data_path("fluctuation_simulated.csv"))
    fits = fit_fluctuation(table, fitness="fitness")
    assert (fits["status"] == "ok").all()
    np.testing.assert_allclose(fits["m"], table.groupby("assay")["true_m"].first(), rtol=0.1)
