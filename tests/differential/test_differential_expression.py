"""`tl.differential_expression`: agreement with other tools, calibration, edge cases and single-cell input."""

from itertools import combinations

import anndata
import dask.array as da
import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, sparse, stats

import umifit as uf
from umifit._differential.lfc_shrinkage import compute_posterior_moments
from umifit_testing.support import REFERENCE_OUTPUTS_DIRECTORY, capture_annotation_state, read_dataset, to_dense

RESULTS_KEY = "differential_expression"
B_VERSUS_A = ("condition", "b", "a")
STIM_VERSUS_CTRL = ("condition", "stim", "ctrl")
METHODS = ["ql", "wald", "lrt", "deseq"]


def simulate_bulk_samples(n_per_group=4, n_genes=300, *, changed_fraction=0.1, seed=0):
    """Return bulk samples of conditions "a" and "b", where the first `changed_fraction` of genes differ 4-fold."""
    rng = np.random.default_rng(seed)
    n_samples = 2 * n_per_group
    is_b = np.repeat([0, 1], n_per_group)
    mean = rng.lognormal(4, 1.5, n_genes)
    size_factors = rng.lognormal(0, 0.3, n_samples)
    dispersion = (0.04 + 0.5 / mean) * rng.lognormal(0, 0.4, n_genes)
    effect = (np.arange(n_genes) < changed_fraction * n_genes) * rng.choice([-2.0, 2.0], n_genes)
    expected = size_factors[:, None] * mean * 2 ** np.outer(is_b - 0.5, effect)
    obs = {"condition": np.array(["a", "b"])[is_b], "batch": np.resize(["x", "y"], n_samples), "size": size_factors}
    adata = anndata.AnnData(rng.poisson(rng.gamma(1 / dispersion, expected * dispersion)), obs=obs)
    adata.obs["dose"] = rng.normal(2020, 1, n_samples)
    adata.var["effect"] = effect
    return adata


def simulate_cells():
    """Return cells of four paired donors. The type "rare" is in one sample, "pair" in one donor and "é +" in three."""
    adata = uf.datasets.simulate_nb(480, 40, mean=np.geomspace(0.2, 10, 40), dispersion=0.3)
    donor = np.repeat([1, 2, 3, 4], 120)
    cell_type = np.where((np.arange(480) % 120 < 30) & (donor < 4), "é +", "T/NK").astype(object)
    cell_type[[400, 402]] = "rare"
    cell_type[420:440] = "pair"
    obs = {
        "donor": pd.Categorical(donor, [0, 1, 2, 3, 4]),
        "condition": np.resize(["a", "b"], 480),
        "cell type": cell_type,
        "mito": np.linspace(0, 1, 480),
    }
    adata.obs = pd.DataFrame(obs, index=adata.obs_names)
    return adata


def run_test(adata, design="~ condition", contrast=B_VERSUS_A, **options):
    """Return the result of `tl.differential_expression`, by default with each row of `adata` as a sample."""
    return uf.tl.differential_expression(adata, design, contrast, **{"sample_key": None} | options)


def run_pseudobulk_test(adata, **options):
    """Return the result of a test that is paired by donor, with a sample for each donor and condition."""
    return run_test(adata, "~ donor + condition", sample_key=["donor", "condition"], **options)


def compute_jaccard_index(left, right):
    """Return the size of the intersection of two boolean masks, divided by the size of their union."""
    return (left & right).sum() / (left | right).sum()


def assert_tables_close(actual, expected):
    """Assert that two result tables are equal up to numerical tolerance and dtypes."""
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-7, check_dtype=False, check_categorical=False)


# Agreement with reference implementations


@pytest.mark.parametrize("method", ["wald", "lrt"])
def test_pasilla_agrees_with_deseq2(method):
    reference = pd.read_csv(REFERENCE_OUTPUTS_DIRECTORY / "deseq2_pasilla.csv.gz", index_col=0)
    table = run_test(read_dataset("bulk_pasilla"), contrast=("condition", "treated", "untreated"), method=method)
    table = table[table["baseMean"] > 10]
    assert ((table["log2FoldChange"] - reference["log2FoldChange"]).abs() < 0.01).mean() >= 0.99
    assert compute_jaccard_index(table["padj"] < 0.05, reference[method] == 1) >= 0.95


def test_monocytes_agree_with_deseq2_and_respond_to_interferon():
    adata = read_dataset("kang_8v8")
    reference = pd.read_csv(REFERENCE_OUTPUTS_DIRECTORY / "deseq2_monocytes.csv.gz", index_col=0)
    options = {"sample_key": "sample", "mask_obs": adata.obs["cell_type"] == "CD14+ Monocytes"}
    wald = run_test(adata, "~ donor + condition", STIM_VERSUS_CTRL, method="wald", **options)
    assert compute_jaccard_index(wald["padj"][reference.index] < 0.05, reference["wald"] == 1) >= 0.9
    significant = (
        run_test(adata, "~ donor + condition", STIM_VERSUS_CTRL, **options).query("padj < 0.05").set_index("gene")
    )
    assert len(significant) >= 600
    assert (significant["log2FoldChange"][["ISG15", "IFIT1"]] > 3).all()


def test_tagseq_agrees_with_deseq():
    adata = read_dataset("bulk_tagseq")
    reference = pd.read_csv(REFERENCE_OUTPUTS_DIRECTORY / "deseq_tagseq.csv.gz", index_col=0)
    table = run_test(adata, contrast=("condition", "T", "N"), method="deseq", mask_obs=adata.obs_names != "T1a")
    expected = [0.5587394, 1.5823096, 1.1270425, 1.2869337, 0.8746998]
    np.testing.assert_allclose(adata.uns[RESULTS_KEY]["samples"]["size_factor"], expected, rtol=1e-6)
    assert compute_jaccard_index(table["padj"] < 0.1, reference["called"].reindex(table.index) == 1) >= 0.97


@pytest.mark.parametrize(
    ("design", "contrast", "tested_columns"),
    [
        ("~ batch + condition", B_VERSUS_A, [2]),
        ("~ condition + dose", "dose", [2]),
        ("~ condition * batch", "batch:condition", [3]),
        ("~ condition * batch", ["batch", "condition:batch"], [2, 3]),
        ("~ batch + condition", [0, 0, 1], [2]),
    ],
)
def test_estimates_and_tests_match_statsmodels(design, contrast, tested_columns):
    adata = simulate_bulk_samples(4, 40)
    wald, lrt = (run_test(adata, design, contrast, method=method, size_factors="size") for method in ("wald", "lrt"))
    full_design = formulaic.model_matrix(design, adata.obs.eval("dose = dose - 2020")).to_numpy(float)
    null_design = np.delete(full_design, tested_columns, axis=1)
    for gene in np.flatnonzero(adata.X.min(axis=0) > 0)[:6]:
        family = sm.families.NegativeBinomial(alpha=adata.uns[RESULTS_KEY]["dispersions"]["dispersion"][gene])
        full, null = (
            sm.GLM(adata.X[:, gene], design_matrix, family, exposure=adata.obs["size"].to_numpy()).fit(tol=1e-12)
            for design_matrix in (full_design, null_design)
        )
        expected_lrt_pvalue = stats.chi2.sf(2 * (full.llf - null.llf), len(tested_columns))
        assert lrt["pvalue"][gene] == pytest.approx(expected_lrt_pvalue, rel=1e-5)
        expected_wald_pvalue = full.wald_test(np.eye(full_design.shape[1])[tested_columns], scalar=True).pvalue
        assert wald["pvalue"][gene] == pytest.approx(expected_wald_pvalue, rel=1e-4)
        expected = np.nan
        if len(tested_columns) == 1:
            expected = np.array([full.params[tested_columns[0]], full.bse[tested_columns[0]]]) / np.log(2)
        np.testing.assert_allclose(wald.loc[gene, ["log2FoldChange", "lfcSE"]].astype(float), expected, rtol=1e-5)


def test_genewise_dispersions_maximize_the_cox_reid_likelihood():
    adata = simulate_bulk_samples(4, 40)
    run_test(adata, method="wald", size_factors=None)
    estimates = adata.uns[RESULTS_KEY]["dispersions"]["gene"]
    counts_by_condition = adata.X.reshape(2, 4, -1)

    def compute_negative_adjusted_loglik(phi, counts):
        """Return minus the Cox-Reid log-likelihood of `counts` (conditions × replicates) at the dispersion `phi`."""
        mean = counts.mean(axis=1, keepdims=True)
        loglik = stats.nbinom.logpmf(counts, 1 / phi, 1 / (1 + phi * mean)).sum()
        return np.log(mean / (1 + phi * mean)).sum() / 2 - loglik

    for gene in np.flatnonzero(estimates > 0.01)[:8]:
        counts = counts_by_condition[..., gene]
        optimum = optimize.minimize_scalar(
            compute_negative_adjusted_loglik, args=(counts,), bounds=(1e-4, 10), options={"xatol": 1e-8}
        )
        assert estimates[gene] == pytest.approx(optimum.x, rel=1e-3)


def test_deseq_returns_the_papers_quantities_and_its_exact_test():
    adata = simulate_bulk_samples(10, 60)
    table = run_test(adata, method="deseq", size_factors="size")
    size_factors = adata.obs["size"].to_numpy()
    condition_rows = {"reference": slice(0, 10), "test": slice(10, 20)}
    for name, rows in condition_rows.items():
        normalized_counts = adata.X[rows] / size_factors[rows, None]
        q = normalized_counts.mean(axis=0)
        w = normalized_counts.var(axis=0, ddof=1)
        z = q * (1 / size_factors[rows]).mean()
        columns = table[[f"{quantity}_{name}" for quantity in ("mean", "w", "z", "raw_variance")]]
        np.testing.assert_allclose(columns.T, [q, w, z, np.maximum(w - z, 1e-8 * q**2)])
    for gene in range(12):
        total = adata.X[:, gene].sum()
        pmfs = {}
        for name, rows in condition_rows.items():
            exposure = size_factors[rows].sum()
            dispersion = table[f"raw_variance_{name}"][gene] / table[f"mean_{name}"][gene] ** 2
            phi = dispersion / max(1 - dispersion / 10, 0.1) * (size_factors[rows] ** 2).sum() / exposure**2
            distribution = stats.nbinom(1 / phi, 1 / (1 + phi * table["baseMean"][gene] * exposure))
            pmfs[name] = distribution.pmf(np.arange(total + 1))
        joint_pmf = pmfs["reference"] * pmfs["test"][::-1]
        observed = adata.X[:10, gene].sum()
        expected = total * size_factors[:10].sum() / size_factors.sum()
        tail = joint_pmf[: observed + 1] if observed < expected else joint_pmf[observed:]
        assert table["pvalue"][gene] == pytest.approx(min(2 * tail.sum() / joint_pmf.sum(), 1), rel=1e-4)


def test_deseq_uses_the_trend_for_few_replicates_and_the_other_condition_for_one():
    adata = simulate_bulk_samples(3, 2000, changed_fraction=0)
    table = run_test(adata, method="deseq", size_factors="size").query("baseMean > 100")
    fitted_dispersion = table["raw_variance_test"] / table["mean_test"] ** 2
    genewise_dispersion = (table["w_test"] - table["z_test"]) / table["mean_test"] ** 2
    assert fitted_dispersion.mean() == pytest.approx(0.045, rel=0.15)
    assert fitted_dispersion.std() < genewise_dispersion.std() / 5
    unreplicated = run_test(adata, method="deseq", mask_obs=np.arange(6) < 4).query("status == 'ok'")
    assert unreplicated["w_test"].isna().all()
    assert 0.02 < (unreplicated["pvalue"] < 0.05).mean() < 0.08


# Calibration


def test_the_default_method_controls_type_i_error_between_control_donors():
    adata = uf.pp.pseudobulk(read_dataset("kang_ctrl_null"), "donor")
    pvalues = []
    for donors in combinations(range(1, 8), 3):
        adata.obs["condition"] = np.where(np.isin(np.arange(8), [0, *donors]), "a", "b")
        pvalues.append(run_test(adata)["pvalue"].dropna())
    assert 0.025 < (pd.concat(pvalues) < 0.05).mean() < 0.06
    assert (pd.concat(pvalues) < 0.001).mean() <= 0.004


@pytest.mark.parametrize("n_per_group", [2, 3, 8])
def test_the_default_method_controls_the_false_discovery_rate(n_per_group):
    significant = np.array(
        [run_test(simulate_bulk_samples(n_per_group, 2000, seed=seed))["padj"] < 0.05 for seed in range(8)]
    )
    assert (significant[:, 200:].sum(axis=1) / significant.sum(axis=1)).mean() <= 0.07
    assert significant[:, :200].mean() > 0.6


@pytest.mark.parametrize(
    ("design", "contrast"), [("~ batch + dose", "dose"), ("~ condition * batch", ["batch", "condition:batch"])]
)
def test_numeric_and_joint_tests_are_uniform_under_the_null(design, contrast):
    table = run_test(simulate_bulk_samples(4, 3000, changed_fraction=0), design, contrast)
    assert stats.kstest(table["pvalue"].dropna(), "uniform").statistic < 0.035


def test_shrinkage_reduces_the_error_and_preserves_significant_effects():
    adata = simulate_bulk_samples(3, 2000)
    table = run_test(adata, shrink=True)
    true_effect = adata.var["effect"].to_numpy()
    raw = table["log2FoldChange"]
    shrunk = table["log2FoldChange_shrunk"]
    assert ((shrunk - true_effect) ** 2).mean() < 0.5 * ((raw - true_effect) ** 2).mean()
    assert (shrunk / raw).dropna().between(0, 1).all()
    assert (shrunk / raw)[table["pvalue"] < 1e-7].min() > 0.9


@pytest.mark.parametrize(("effect", "standard_error"), [(0.1, 0.3), (-1.0, 0.3), (9.0, 0.02)])
def test_the_posterior_matches_quadrature(effect, standard_error):
    grid = np.linspace(effect - 10 * standard_error, effect + 10 * standard_error, 20001)
    density = stats.norm.pdf(grid, effect, standard_error) * stats.cauchy.pdf(grid, 0, 0.05)
    mean = integrate.trapezoid(density * grid) / integrate.trapezoid(density)
    sd = np.sqrt(integrate.trapezoid(density * (grid - mean) ** 2) / integrate.trapezoid(density))
    np.testing.assert_allclose(
        compute_posterior_moments(np.array(effect), np.array(standard_error), 0.05), [mean, sd], rtol=1e-6
    )


# Edge cases in genes and samples


@pytest.mark.parametrize("method", METHODS)
def test_a_gene_with_no_counts_in_one_condition_gets_a_plausible_pvalue(method):
    adata = simulate_bulk_samples()
    adata.X[:, :4] = 0
    adata.X[4:, 0] = [90, 120, 100, 80]
    adata.X[:4, 1] = [2, 1, 2, 1]
    adata.X[5, 2] = 1
    table = run_test(adata, method=method, shrink=True)
    assert 1e-100 < table["pvalue"][0] < 1e-4 < table["pvalue"][1] < 0.1 < table["pvalue"][2]
    assert 6 < table["log2FoldChange_shrunk"][0] <= table["log2FoldChange"][0] < 12
    assert table["unbounded"][:5].tolist() == [True, True, True, False, False]
    assert (table["status"][3], table["baseMean"][3]) == ("all_zero", 0)


@pytest.mark.parametrize(("n_per_group", "status", "is_replaced"), [(4, "outlier", False), (7, "ok", True)])
def test_an_outlier_is_flagged_or_replaced(n_per_group, status, is_replaced):
    adata = simulate_bulk_samples(n_per_group)
    adata.X[:, -1] = np.round(200 * adata.obs["size"])
    adata.X[0, -1] = 50_000
    gene = run_test(adata, method="wald").iloc[-1]
    assert (gene["status"], gene["outlier_replaced"]) == (status, is_replaced)
    assert gene["pvalue"] > 0.2 if is_replaced else np.isnan(gene["pvalue"])


def test_independent_filtering_increases_discoveries():
    adata = simulate_bulk_samples(3, 3000)
    adata.X[:, 1000:] = np.random.default_rng(0).poisson(0.3, (6, 2000))
    table = run_test(adata, method="wald").dropna(subset="pvalue")
    assert (table["status"][table["baseMean"] < 0.3] == "low_count").all()
    assert (table["padj"] < 0.05).sum() > (stats.false_discovery_control(table["pvalue"]) < 0.05).sum()


@pytest.mark.parametrize("method", METHODS)
def test_results_are_invariant_to_order_threads_scale_and_empty_rows(method):
    adata = simulate_bulk_samples()
    expected = run_test(adata, method=method, size_factors="size", n_jobs=1)
    padded = anndata.AnnData(
        np.pad(adata.X, (0, 1)), obs=pd.concat([adata.obs, adata.obs[:1].set_axis(["8"]).assign(size=0.0)])
    )
    actual = run_test(padded[::-1, ::-1].copy(), method=method, size_factors="size", n_jobs=3)
    assert_tables_close(actual[:0:-1].reset_index(drop=True), expected)
    adata.obs["size"] *= 1e6
    scaled = run_test(adata, method=method, size_factors="size")
    np.testing.assert_allclose(scaled["pvalue"], expected["pvalue"], rtol=1e-3)


@settings(max_examples=16)
@given(st.integers(0, 10_000), st.sampled_from(METHODS), st.sampled_from([0.3, 30, 1e9]), st.sampled_from([1, 2, 30]))
def test_any_counts_give_pvalues_and_swapping_levels_flips_the_sign(seed, method, mean, n_genes):
    rng = np.random.default_rng(seed)
    adata = simulate_bulk_samples(3, n_genes)
    adata.X = rng.poisson(rng.gamma(0.7, mean, adata.shape)) * (rng.random(adata.shape) < 0.7)
    forward, reverse = (
        run_test(adata, contrast=("condition", *levels), method=method, size_factors="size", shrink=True)
        for levels in ("ab", "ba")
    )
    assert forward["pvalue"][~forward["status"].isin(["all_zero", "outlier"])].between(0, 1).all()
    np.testing.assert_allclose(forward["log2FoldChange"], -reverse["log2FoldChange"], atol=1e-4)
    np.testing.assert_allclose(forward["pvalue"], reverse["pvalue"], atol=1e-2 if mean > 1e6 else 1e-4)  # rounding


def test_zeros_in_every_gene_switch_to_poscounts():
    adata = simulate_bulk_samples()
    adata.X[np.arange(300) % 8, np.arange(300)] = 0
    run_test(adata)
    assert adata.uns[RESULTS_KEY]["groups"]["size_factors"].tolist() == ["poscounts"]
    uf.pp.size_factors(adata, "poscounts")
    np.testing.assert_allclose(adata.uns[RESULTS_KEY]["samples"]["size_factor"], adata.obs["size_factors"])


def test_masked_genes_contribute_to_the_size_factors():
    adata = simulate_bulk_samples()
    unmasked = run_test(adata, size_factors="total")
    masked = run_test(adata, size_factors="total", mask_var=np.arange(300) < 30)
    np.testing.assert_allclose(masked["baseMean"][:30], unmasked["baseMean"][:30])
    assert (masked["status"][30:] == "masked").all()


# Single-cell input


def test_each_cell_type_is_tested_as_a_separate_pseudobulk_or_reported_as_skipped(tmp_path):
    adata = simulate_cells()
    adata.obs["size_factors"] = np.nan
    before = adata.obs.copy()
    with pytest.warns(UserWarning, match="Skipped 'rare'.*Skipped 'pair'.*no replicates"):
        table = run_pseudobulk_test(adata, groupby="cell type")
    pd.testing.assert_frame_equal(adata.obs, before)
    groups = adata.uns[RESULTS_KEY]["groups"]
    assert groups["group"].tolist() == ["T/NK", "pair", "rare", "é +"]
    assert groups["status"].tolist() == ["ok", "no_replicates", "too_few_samples", "ok"]
    assert (groups["n_samples"].tolist(), groups["n_cells"].tolist()) == ([8, 2, 0, 6], [368, 20, 0, 90])
    assert (table.query("group == 'pair'")["status"] == "no_replicates").all()
    for cell_type in ("T/NK", "é +"):
        pseudobulk = uf.pp.pseudobulk(adata, ["donor", "condition"], mask_obs=adata.obs["cell type"] == cell_type)
        group_table = table[table["group"] == cell_type].drop(columns="group").reset_index(drop=True)
        assert_tables_close(group_table, run_test(pseudobulk, "~ donor + condition"))
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata.write_zarr(tmp_path / "a.zarr")
    for saved in (anndata.read_h5ad(tmp_path / "a.h5ad"), anndata.read_zarr(tmp_path / "a.zarr")):
        assert_tables_close(uf.get.results(saved, RESULTS_KEY), table)
        assert len(uf.pl.volcano(saved).axes) == len(uf.pl.dispersion(saved).axes) == 2


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("storage_format", ["csc", "dense", "dask", "backed", "lazy", "view", "layer"])
def test_results_are_invariant_to_the_storage_format(storage_format, tmp_path):
    adata = simulate_cells()
    options = {}
    expected = run_pseudobulk_test(adata)
    if storage_format == "backed":
        adata.write_h5ad(tmp_path / "a.h5ad")
        adata = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    elif storage_format == "lazy":
        adata.write_zarr(tmp_path / "a.zarr")
        adata = anndata.experimental.read_lazy(tmp_path / "a.zarr")
    elif storage_format == "view":
        adata = adata[::-1]
    elif storage_format == "layer":
        adata.layers["counts"] = adata.X
        adata.X = adata.X.log1p()
        options = {"layer": "counts"}
    else:
        converters = {
            "csc": sparse.csc_array,
            "dense": np.asfortranarray,
            "dask": lambda x: da.from_array(x, (200, 25)),
        }
        adata.X = converters[storage_format](to_dense(adata.X).astype(np.uint8))
    assert_tables_close(run_pseudobulk_test(adata, **options), expected)
    assert uf.pp.pseudobulk(adata, "donor", **options).X.sum() == simulate_cells().X.sum()


def make_obs_setter(column, value):
    """Return a function that sets `obs[column]` of one cell of an AnnData to `value`."""

    def set_value(adata):
        adata.obs[column] = adata.obs[column].astype(object).where(np.arange(480) != 7, value)

    return set_value


def make_batch_column_setter(column, dtype):
    """Return a function that copies `obs[column]` of an AnnData to a new column "batch" of type `dtype`."""
    return lambda adata: adata.obs.insert(0, "batch", adata.obs[column].astype(dtype))


def make_count_setter(value):
    """Return a function that sets one count of an AnnData to `value`."""

    def set_count(adata):
        adata.X = to_dense(adata.X)
        adata.X[-1, 3] = value

    return set_count


@pytest.mark.parametrize(
    ("modify_adata", "options", "message"),
    [
        (make_obs_setter("donor", None), {}, r"'donor'.* no label for the cells"),
        (make_obs_setter("cell type", None), {"groupby": "cell type"}, r"'cell type'.* no label"),
        (make_obs_setter("mito", None), {"design": "~ mito + condition"}, "'mito' is missing for the cells"),
        (make_count_setter(np.nan), {}, "NaN for the genes"),
        (make_count_setter(-1), {}, "negative"),
        (make_count_setter(0.5), {}, "non-integer"),
        (make_batch_column_setter("donor", int), {"design": "~ batch + condition"}, "slope"),
        (
            make_batch_column_setter("condition", str),
            {"design": "~ batch + condition"},
            "'batch', 'condition' are confounded",
        ),
        (None, {"sample_key": "donor"}, r"disagree on 'condition'.*sample_key=\['donor', 'condition'\]"),
        (None, {"sample_key": "condition"}, "'condition' on at most 2 samples.*no replicates"),
        (None, {"sample_key": "donors"}, "sample_key='donors'.*Did you mean"),
        (None, {"min_cells": 100}, "below min_cells"),
        (None, {"size_factors": "mito"}, "positive and finite"),
        (
            make_obs_setter("mito", 3.0),
            {"size_factors": "mito", "mask_obs": np.arange(480) > 0},
            "one value for each sample",
        ),
        (None, {"method": "deseq", "design": "~ donor + condition"}, "one factor"),
        (None, {"design": "~ donor", "contrast": "donor", "shrink": True}, "joint test"),
        (None, {"method": "edger"}, "method must be"),
        (None, {"alpha": 5}, "alpha"),
    ],
)
def test_invalid_input_raises_an_error_with_the_cause_and_writes_nothing(modify_adata, options, message):
    adata = simulate_cells()
    if modify_adata:
        modify_adata(adata)
    before = capture_annotation_state(adata)
    with pytest.raises((ValueError, KeyError), match=message):
        run_test(adata, **{"sample_key": ["donor", "condition"]} | options)
    assert capture_annotation_state(adata) == before


def test_too_few_genes_require_explicit_size_factors():
    with pytest.raises(ValueError, match="size_factors=None"):
        run_test(simulate_bulk_samples(4, 3))


@pytest.mark.parametrize("n_per_group", [3, 10])
def test_one_outlier_causes_no_false_discovery_and_hides_no_true_one(n_per_group):
    rng = np.random.default_rng(0)
    condition = np.repeat([0, 1], n_per_group)
    mean = rng.lognormal(5, 1, 1000) * np.where(np.arange(1000) < 100, 8.0, 1) ** condition[:, None]
    dispersion = 0.05 * rng.lognormal(0, 0.4, 1000)
    counts = rng.poisson(rng.gamma(1 / dispersion, mean * dispersion))
    counts[-1, 90:120] *= 100
    adata = anndata.AnnData(counts, obs={"condition": np.array(["a", "b"])[condition]})
    table = run_test(adata)
    assert (table["padj"][100:120] < 0.05).sum() <= 1
    assert (table["padj"][:90] < 0.05).all()
    assert table["outlier_replaced"][120:].mean() < 0.008
    if n_per_group == 10:  # with three, the outlier makes its gene's variance too large for any discovery
        assert table["outlier_replaced"][100:120].mean() > 0.8
        assert (table["padj"][90:100] < 0.05).all()


@pytest.mark.parametrize("n_per_group", [4, 8])
def test_hypervariable_genes_are_not_shrunk_to_the_prior(n_per_group):
    rng = np.random.default_rng(0)
    condition = np.repeat([0, 1], n_per_group)
    mean = rng.lognormal(5, 1, 2000) * np.where(np.arange(2000) < 100, 4.0, 1) ** condition[:, None]
    counts = rng.poisson(rng.gamma(20, mean / 20))
    counts[-2:, 100:105] *= 100  # as contaminating cells in two samples do
    adata = anndata.AnnData(counts, obs={"condition": np.array(["a", "b"])[condition]})
    table = run_test(adata)
    assert table["pvalue"][100:105].min() > 1e-3
    assert (table["padj"][:100] < 0.05).all()


@pytest.mark.parametrize("library_size_column", ["total_counts", "size_factors"])
def test_size_factors_do_not_absorb_the_effect_in_a_subset_of_changed_genes(library_size_column):
    rng = np.random.default_rng(0)
    condition = np.repeat([0, 1], 4)
    mean = np.outer(rng.lognormal(0, 0.3, 8), rng.lognormal(5, 0.5, 2000))
    mean[condition == 1, :20] *= 8
    adata = anndata.AnnData(rng.poisson(mean), obs={"condition": np.array(["a", "b"])[condition]})
    if library_size_column == "size_factors":
        uf.pp.size_factors(adata)
    else:
        adata.obs[library_size_column] = adata.X.sum(axis=1)
    for genes, expected_change, expected_method in ((slice(20), 3, "total"), (slice(20, 200), 0, "ratio")):
        subset = adata[:, genes].copy()
        table = run_test(subset)
        assert table["log2FoldChange"].median() == pytest.approx(expected_change, abs=0.15)
        assert subset.uns[RESULTS_KEY]["groups"]["size_factors"].item() == expected_method
