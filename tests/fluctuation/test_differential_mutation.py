"""`tl.differential_mutation`, against an independent likelihood and simulated assays."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import umifit as uf
from umifit.datasets import simulate_fluctuation
from umifit.tl import differential_mutation, fit_fluctuation
from umifit_testing import fluctuation_oracles as oracles

FOLD_CHANGE_COLUMNS = ["log2FoldChange", "log2FoldChange_low", "log2FoldChange_high"]
B_OVER_A = ("strain", "b", "a")
TABLE = pd.DataFrame(
    {
        "strain": list("aaaaaabbbbbb"),
        "mutants": [5, 9, 30, 4, 12, 7, 0, 2, 1, 6, 0, 3],
        "final_cells": [1e9] * 6 + [1e8] * 6,
        "plating": [1] * 6 + [0.4] * 6,
    }
)


def compare_strains(table, design="~ strain", contrast=B_OVER_A, **options):
    """Return the first row of the results of `differential_mutation`."""
    return differential_mutation(table, design, contrast, **options).iloc[0]


@pytest.mark.parametrize("model", [{}, {"fitness": 0.7, "death": 0.2, "cv": 0.3}])
def test_the_statistic_and_the_interval_match_the_oracle_likelihood(model):
    result = compare_strains(TABLE, censor_at=20, **model)
    counts = TABLE["mutants"].clip(upper=20).to_numpy()
    loglik_a = oracles.make_loglik_function(counts[:6], counts[:6] == 20, **model)
    loglik_b = oracles.make_loglik_function(counts[6:], plating=0.4, **model)
    log_m_a, max_loglik_a = oracles.maximize_scalar(loglik_a)
    log_m_b, max_loglik_b = oracles.maximize_scalar(loglik_b)

    def compute_loglik_deficit(log2_fold_change):
        """Return how far the profile log-likelihood at `log2_fold_change` is below the maximum."""
        log_m_ratio = np.log(2**log2_fold_change / 10)
        _, profile_loglik = oracles.maximize_scalar(lambda log_m: loglik_a(log_m) + loglik_b(log_m + log_m_ratio))
        return max_loglik_a + max_loglik_b - profile_loglik

    assert log_m_b < log_m_a  # a lower m
    assert result["log2FoldChange"] == pytest.approx((log_m_b - log_m_a + np.log(10)) / np.log(2), abs=1e-6)
    assert result["log2FoldChange_low"] > 0  # but a higher rate
    assert (result["stat"], result["pvalue"]) == pytest.approx(
        (2 * compute_loglik_deficit(0), stats.chi2.sf(2 * compute_loglik_deficit(0), 1))
    )
    endpoint_deficits = [compute_loglik_deficit(result[column]) for column in FOLD_CHANGE_COLUMNS[1:]]
    assert endpoint_deficits == pytest.approx([oracles.LOGLIK_THRESHOLD] * 2, abs=1e-6)


def test_equivalent_designs_and_contrasts_give_the_same_result():
    expected = compare_strains(TABLE)[[*FOLD_CHANGE_COLUMNS, "stat"]].tolist()
    text_table = TABLE.astype(str).rename(columns={"strain": "my strain "}).reindex(range(14, -1, -1))
    for result in (
        compare_strains(TABLE, contrast="strain"),
        compare_strains(TABLE, "~ 0 + strain", [-1, 1]),
        compare_strains(text_table, "~ my strain", ("my strain", "b", "a")),
        compare_strains(TABLE.assign(final_cells=TABLE["final_cells"] / 1e9)),
    ):
        assert result[[*FOLD_CHANGE_COLUMNS, "stat"]].tolist() == pytest.approx(expected)
    assert compare_strains(TABLE, contrast=("strain", "a", "b"))["log2FoldChange_low"] == pytest.approx(-expected[2])


@pytest.mark.parametrize("unit", [1, 1e-9, 1e6])
def test_a_slope_is_recovered_in_any_unit(unit):
    dose = np.repeat([0, 0.5, 1.5, 3], 40)
    rng = np.random.default_rng(0)
    table = simulate_fluctuation(160, 2 * 2**dose, final_cells=rng.uniform(1e8, 4e8, 160), plating=0.5)
    result = compare_strains(table.assign(dose=(dose * unit).astype(str)), "~ I(dose)", "dose")
    slope, low, high = result[FOLD_CHANGE_COLUMNS] * unit
    assert 0.7 < low < min(slope, 1) <= max(slope, 1) < high < 1.3


def test_a_float_covariate_is_numeric_unless_it_may_be_integers_with_blanks():
    table = TABLE.assign(day=[1.0, 2.0, 3.0] * 4)
    assert compare_strains(table, "~ day + strain")["stat"] == compare_strains(table, "~ I(day) + strain")["stat"]
    with pytest.raises(ValueError, match=r"C\(day\)"):
        compare_strains(table.reindex([*table.index, "blank"]), "~ day + strain")


def test_a_joint_test_compares_separate_fits_with_the_pooled_fit():
    table = pd.concat([TABLE, TABLE[:6].assign(strain="c", mutants=[1, 1, 0, 8, 2, 3])])
    result = compare_strains(table, contrast="strain")
    separate_loglik = fit_fluctuation(table, groupby="strain")["loglik"].sum()
    pooled_loglik = fit_fluctuation(table, groupby=[])["loglik"][0]
    statistic = 2 * (separate_loglik - pooled_loglik)
    assert result[["stat", "pvalue", "df"]].tolist() == pytest.approx([statistic, stats.chi2.sf(statistic, 2), 2])
    assert result[FOLD_CHANGE_COLUMNS].isna().all()


def test_fitness_can_differ_between_strains_or_be_estimated():
    table = TABLE.assign(w=np.repeat([0.6, 1.2], 6))
    rates = fit_fluctuation(table, groupby="strain", fitness="w")["rate"]
    assert compare_strains(table, fitness="w")["log2FoldChange"] == pytest.approx(np.log2(rates[1] / rates[0]))
    estimated = compare_strains(TABLE, fitness="estimate")
    assert estimated["log2FoldChange"] == pytest.approx(
        compare_strains(TABLE, fitness=estimated["fitness"])["log2FoldChange"], abs=1e-5
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_a_strain_with_no_mutants_has_a_finite_test_and_a_bound(sign):
    table = TABLE.assign(mutants=[1, 0, 2, 0, 5, 1] + [0] * 6, plating=1, final_cells=1e9)
    result = compare_strains(table, contrast=B_OVER_A if sign > 0 else ("strain", "a", "b"))
    loglik_a = oracles.make_loglik_function(table["mutants"][:6])
    _, max_loglik = oracles.maximize_scalar(loglik_a)

    def compute_loglik_deficit(fold_change):
        """Return how far the profile log-likelihood at `fold_change` is below the maximum."""
        _, profile_loglik = oracles.maximize_scalar(lambda log_m: loglik_a(log_m) - 6 * fold_change * np.exp(log_m))
        return max_loglik - profile_loglik

    infinite_endpoint, estimate, finite_endpoint = np.sort(sign * result[FOLD_CHANGE_COLUMNS].to_numpy(float))
    assert infinite_endpoint == estimate == -np.inf
    assert (result["stat"], compute_loglik_deficit(2**finite_endpoint)) == pytest.approx(
        (2 * compute_loglik_deficit(1), oracles.LOGLIK_THRESHOLD)
    )
    assert result["status"] == "unbounded"


def test_a_third_strain_with_no_mutants_changes_nothing():
    result = compare_strains(pd.concat([TABLE, TABLE[:6].assign(strain="0", mutants=0)]))
    assert result[[*FOLD_CHANGE_COLUMNS, "stat"]].tolist() == pytest.approx(
        compare_strains(TABLE)[[*FOLD_CHANGE_COLUMNS, "stat"]].tolist(), abs=1e-6
    )


def test_groups_that_cannot_be_tested_do_not_stop_the_others():
    table = pd.concat([TABLE.assign(day=1), TABLE[:6].assign(day=2), TABLE.assign(day=3, mutants=0)])
    with pytest.warns(UserWarning, match="not_estimable.*'2'"):
        tests = differential_mutation(table, "~ strain", B_OVER_A, groupby="day")
    assert tests["status"].tolist() == ["ok", "not_estimable", "all_zero"]
    pvalue = compare_strains(TABLE)["pvalue"]
    np.testing.assert_allclose(tests[["pvalue", "padj"]], [[pvalue, pvalue], [np.nan] * 2, [1, np.nan]])


def test_null_pvalues_are_uniform_and_agree_with_the_intervals():
    assay = np.arange(9000) // 30
    strain_a = simulate_fluctuation(9000, 6, final_cells=3e9, rng=1).assign(strain="a", assay=assay)
    strain_b = simulate_fluctuation(9000, 2, final_cells=1e9, plating=0.4, rng=2).assign(strain="b", assay=assay)
    tests = differential_mutation(pd.concat([strain_a, strain_b]), "~ strain", B_OVER_A, groupby="assay")
    assert stats.kstest(tests["pvalue"], "uniform").pvalue > 0.01
    covers_zero = (tests["log2FoldChange_low"] < 0) & (tests["log2FoldChange_high"] > 0)
    assert covers_zero.equals(tests["pvalue"] > 0.05)


def test_the_result_is_stored_in_an_anndata_and_can_be_saved(tmp_path):
    adata = anndata.AnnData(TABLE[["mutants"]].to_numpy(), obs=TABLE.drop(columns="mutants").rename(index=str))
    table = differential_mutation(adata, "~ strain", B_OVER_A)
    assert table.iloc[0].drop("agent").equals(compare_strains(TABLE))
    assert adata.var["differential_mutation_pvalue"].tolist() == table["pvalue"].tolist()
    fit_fluctuation(adata, groupby=["strain"], final_cells=TABLE["final_cells"].to_numpy())
    adata.write_zarr(tmp_path / "a.zarr")
    assert uf.get.results(anndata.read_zarr(tmp_path / "a.zarr"), "differential_mutation").to_csv() == table.to_csv()


def test_equal_cell_numbers_must_be_stated():
    with pytest.raises(ValueError, match='final_cells="equal"'):
        compare_strains(TABLE.drop(columns="final_cells"))
    shift = compare_strains(TABLE)["log2FoldChange"] - compare_strains(TABLE, final_cells="equal")["log2FoldChange"]
    assert shift == pytest.approx(np.log2(10))


@pytest.mark.parametrize(
    ("table", "design", "message"),
    [
        (TABLE.assign(plating=[np.nan, *[1] * 11]), "~ strain", "plating is missing in the rows '0'"),
        (TABLE.assign(day=[None, *"xy" * 5, "x"]), "~ day + strain", "'day' is blank in the rows '0'"),
        (TABLE.assign(day=TABLE["strain"]), "~ day + strain", "confounded"),
        (TABLE.assign(batch=[1, 2, 3] * 4), "~ batch + strain", r"C\(batch\)"),
        (TABLE, "~ strain + print(1)", "not run as code"),
    ],
)
def test_an_invalid_design_or_missing_value_raises(table, design, message):
    with pytest.raises(ValueError, match=message):
        compare_strains(table, design)
