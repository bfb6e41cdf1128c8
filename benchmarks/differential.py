"""Compare differential expression and the regression on cells with other tools. Needs R with those tools installed.

Arguments: agreement | null | outliers |
           simulations [SIZES] | bulk [PYTHON WITH PYDESEQ2] | deseq | cells DESIGN [STRIDE]
"""

import subprocess
import sys
import tempfile
from functools import partial
from itertools import combinations
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import umifit as uf
from umifit_testing.benchmarking import measure_min_time, print_timing_row, run_r_script
from umifit_testing.support import REFERENCE_OUTPUTS_DIRECTORY, read_dataset

CONTRAST = ("condition", "b", "a")
METHODS = ("ql", "wald", "lrt", "deseq")

EDGER_DEFINITION = """run_edger <- function(counts, design) {
    y <- edgeR::estimateDisp(edgeR::calcNormFactors(edgeR::DGEList(counts)), design)
    edgeR::glmQLFTest(edgeR::glmQLFit(y, design))$table$PValue
}
"""
PYDESEQ2_SCRIPT = """
import sys, time
from pydeseq2.dds import DeseqDataSet
from pydeseq2.ds import DeseqStats
import pandas as pd
counts, obs = (pd.read_csv(f"{sys.argv[1]}/{name}.csv", index_col=0) for name in ("counts", "obs"))
start = time.perf_counter()
data = DeseqDataSet(counts=counts, metadata=obs, design="~ batch + condition", quiet=True, n_cpus=2)
data.deseq2()
DeseqStats(data, ["condition", "b", "a"], quiet=True, n_cpus=2).summary()
print(time.perf_counter() - start)
"""


def simulate_bulk_counts(n_per_group: int, n_genes: int, seed: int) -> tuple[anndata.AnnData, np.ndarray]:
    """Simulate two conditions with dispersions scattered around a trend, in which the first tenth of the genes change.

    Return the counts and the mask of the changed genes.
    """
    rng = np.random.default_rng(seed)
    condition = np.repeat([0, 1], n_per_group)
    mean = rng.lognormal(4, 1.8, n_genes)
    dispersion = (0.05 + 1 / mean) * rng.lognormal(0, 0.5, n_genes)
    is_changed = np.arange(n_genes) < n_genes // 10
    log_fold_change = is_changed * rng.choice([-1, 1], n_genes) * rng.uniform(0.5, 3, n_genes)
    expected = rng.lognormal(0, 0.3, (len(condition), 1)) * mean * 2 ** np.outer(condition - 0.5, log_fold_change)
    obs = {"condition": np.array(["a", "b"])[condition], "batch": np.resize(["x", "y", "z"], len(condition))}
    counts = rng.poisson(rng.gamma(1 / dispersion, expected * dispersion))
    return anndata.AnnData(counts, obs=obs), is_changed


def read_tagseq() -> anndata.AnnData:
    """Read the Tag-Seq data set without its sample T1a, as the reference outputs do."""
    adata = read_dataset("bulk_tagseq")
    return adata[adata.obs_names != "T1a"].copy()


def run_condition_test(adata: anndata.AnnData, method: str, contrast: tuple[str, str, str] = CONTRAST) -> pd.DataFrame:
    """Test `contrast` under the design `~ condition` by `method`, with each row of `adata` as a sample."""
    return uf.tl.differential_expression(adata, "~ condition", contrast, sample_key=None, method=method)


def format_r_factor(values: pd.Series) -> str:
    """Return R code for a factor of the category codes of `values`."""
    return f"factor(c({','.join(map(str, pd.Categorical(values).codes))}))"


def compute_jaccard_index(left: pd.Series, right: pd.Series) -> float:
    """Return the size of the intersection of two boolean masks divided by the size of their union."""
    return (left & right).sum() / (left | right).sum()


def benchmark_agreement() -> None:
    """Print the agreement of significant genes and fold changes with the reference outputs of DESeq2 and DESeq."""
    kang = read_dataset("kang_8v8")
    monocyte_options = {"sample_key": "sample", "mask_obs": kang.obs["cell_type"] == "CD14+ Monocytes"}
    cases = {
        "pasilla": (read_dataset("bulk_pasilla"), "~ condition", ("treated", "untreated"), {"sample_key": None}),
        "monocytes": (kang, "~ donor + condition", ("stim", "ctrl"), monocyte_options),
    }
    for name, (adata, design, levels, options) in cases.items():
        run_test = partial(uf.tl.differential_expression, adata, design, ("condition", *levels), **options)
        reference = pd.read_csv(REFERENCE_OUTPUTS_DIRECTORY / f"deseq2_{name}.csv.gz", index_col=0)
        for method in ("wald", "lrt"):
            table = run_test(method=method).loc[reference.index]
            close_fraction = ((table["log2FoldChange"] - reference["log2FoldChange"]).abs() < 0.01).mean()
            jaccard_index = compute_jaccard_index(table["padj"] < 0.05, reference[method] == 1)
            print(f"{name} {method}: Jaccard {jaccard_index:.3f}, {close_fraction:.2%} of fold changes within 0.01")
        print(f"{name} ql: {(run_test()['padj'] < 0.05).sum()} genes at 5% FDR")
    table = run_condition_test(read_tagseq(), "deseq", ("condition", "T", "N"))
    reference = pd.read_csv(REFERENCE_OUTPUTS_DIRECTORY / "deseq_tagseq.csv.gz", index_col=0)
    is_significant = reference["called"].reindex(table.index) == 1
    print(f"tagseq deseq: Jaccard {compute_jaccard_index(table['padj'] < 0.1, is_significant):.3f}")


def benchmark_type_i_error() -> None:
    """Print the rates of small p-values and the numbers of discoveries, over all splits of eight control donors."""
    adata = read_dataset("kang_ctrl_null")
    first_donor, *other_donors = adata.obs["donor"].unique()
    for cell_type in (None, "CD14+ Monocytes", "CD4 T cells"):
        cells = adata if cell_type is None else adata[adata.obs["cell_type"] == cell_type]
        pseudobulk = uf.pp.pseudobulk(cells, "donor")
        for method in METHODS if cell_type is None else ("ql",):
            tables = []
            for donors in combinations(other_donors, 3):
                pseudobulk.obs["condition"] = np.where(pseudobulk.obs["donor"].isin([first_donor, *donors]), "a", "b")
                tables.append(run_condition_test(pseudobulk, method))
            pvalues = pd.concat(tables)["pvalue"].dropna()
            n_discoveries = [(table["padj"] < 0.05).sum() for table in tables]
            print(
                f"{cell_type or 'all cells'} {method}: {(pvalues < 0.05).mean():.2%} under 0.05, "
                f"{(pvalues < 0.001).mean():.3%} under 0.001, {min(n_discoveries)} to {max(n_discoveries)} discoveries"
            )


def benchmark_outliers() -> None:
    """Print how many of 100 unchanged genes are significant under `ql` after one count of each is raised 100-fold."""
    for n_per_group in (2, 3, 8, 20):
        adata, _ = simulate_bulk_counts(n_per_group, 4000, 0)
        samples = np.arange(100) % (2 * n_per_group)
        genes = np.arange(400, 500)
        adata.X[samples, genes] = 100 * (adata.X[samples, genes] + 1)
        n_significant = (run_condition_test(adata, "ql")["padj"].iloc[genes] < 0.05).sum()
        print(f"{n_per_group} a group: {n_significant} of 100 genes with an outlier are significant")


def benchmark_simulations(*group_sizes: str, n_runs: int = 50) -> None:
    """Print the false discovery rate and power of each method and of edgeR, over `n_runs` simulations a group size."""
    for n_per_group in map(int, group_sizes or (2, 3, 8)):
        datasets, masks = zip(*(simulate_bulk_counts(n_per_group, 2000, seed) for seed in range(n_runs)), strict=True)
        is_changed = masks[0]
        n_samples = 2 * n_per_group
        script = f"""design <- model.matrix(~ {format_r_factor(datasets[0].obs["condition"])})
        for (run in 1:{n_runs})
            cat(p.adjust(run_edger(counts[, (run - 1) * {n_samples} + 1:{n_samples}], design), "BH"), "")"""
        counts = sparse.csr_array(np.vstack([adata.X for adata in datasets]))
        padj_by_method = {"edgeR": np.reshape(run_r_script(EDGER_DEFINITION + script, counts), (n_runs, -1))}
        for method in METHODS:
            padj_by_method[method] = np.array([run_condition_test(adata, method)["padj"] for adata in datasets])
        for method, padj in padj_by_method.items():
            is_significant = padj < 0.05
            fdr = (is_significant[:, ~is_changed].sum(axis=1) / np.maximum(is_significant.sum(axis=1), 1)).mean()
            power = is_significant[:, is_changed].mean()
            print(f"{n_per_group} a group, {method}: FDR {fdr:.1%}, power {power:.1%}", flush=True)


def benchmark_bulk_speed(pydeseq2_python: str | None = None) -> None:
    """Print the times on 20 samples against edgeR and DESeq2, and against PyDESeq2 in `pydeseq2_python` if given."""
    adata, _ = simulate_bulk_counts(10, 15_000, 0)
    script = f"""obs <- data.frame(batch = {format_r_factor(adata.obs["batch"])},
        condition = {format_r_factor(adata.obs["condition"])})
    for (name in c("edgeR", "DESeq2")) suppressMessages(loadNamespace(name))
    cat(system.time(run_edger(counts, model.matrix(~ batch + condition, obs)))[3], "")
    cat(system.time(DESeq2::results(DESeq2::DESeq(
        DESeq2::DESeqDataSetFromMatrix(counts, obs, ~ batch + condition), quiet = TRUE)))[3])"""
    edger_seconds, deseq2_seconds = run_r_script(EDGER_DEFINITION + script, sparse.csr_array(adata.X))
    seconds_by_tool = {"edgeR": edger_seconds, "DESeq2": deseq2_seconds}
    if pydeseq2_python is not None:
        with tempfile.TemporaryDirectory() as directory:
            adata.to_df().to_csv(Path(directory, "counts.csv"))
            adata.obs.to_csv(Path(directory, "obs.csv"))
            output = subprocess.check_output([pydeseq2_python, "-c", PYDESEQ2_SCRIPT, directory])
            seconds_by_tool["PyDESeq2"] = float(output.split()[-1])
    run_test = partial(uf.tl.differential_expression, adata, "~ batch + condition", CONTRAST, sample_key=None)
    for method in ("ql", "wald", "lrt"):
        seconds = measure_min_time(partial(run_test, method=method))
        for tool, tool_seconds in seconds_by_tool.items():
            print_timing_row(f"{method}, 20 × 15,000", seconds, tool, tool_seconds)


def benchmark_deseq_speed() -> None:
    """Print the time of `method="deseq"` on the Tag-Seq data against DESeq's."""
    adata = read_tagseq()
    script = f"""suppressMessages(library(DESeq))
    cat(system.time(nbinomTest(estimateDispersions(
        estimateSizeFactors(newCountDataSet(counts, {format_r_factor(adata.obs["condition"])})),
        method = "per-condition", sharingMode = "fit-only", fitType = "local"), "0", "1"))[3])"""
    seconds = measure_min_time(lambda: run_condition_test(adata, "deseq", ("condition", "T", "N")))
    deseq_seconds = run_r_script(script, sparse.csr_array(adata.X))[0]
    print_timing_row("deseq, bulk_tagseq", seconds, "DESeq", deseq_seconds)


def benchmark_cell_regression(design: str, stride: str | int = 1) -> None:
    """Print the time of `fit_nb` with `design` against glmGamPoi's, on every `stride`-th expressed gene of pbmc3k.

    `design` may use `cell_type`, `mito` and `batch`, which is arbitrary.
    """
    adata = read_dataset("pbmc3k")
    adata = adata[adata.obs["cell_type"].notna()].copy()
    uf.pp.size_factors(adata)
    adata.obs["mito"] = np.ravel(adata[:, adata.var_names.str.startswith("MT-")].X.sum(axis=1) / adata.X.sum(axis=1))
    adata.obs["batch"] = np.resize(["x", "y"], adata.n_obs)
    adata = adata[:, np.flatnonzero(np.ravel(adata.X.sum(axis=0)))[:: int(stride)]].copy()
    with tempfile.TemporaryDirectory() as directory:
        obs_path = Path(directory, "obs.csv")
        adata.obs.to_csv(obs_path)
        script = f"""obs <- read.csv("{obs_path}"); invisible(loadNamespace("glmGamPoi"))
        cat(system.time(glmGamPoi::glm_gp(counts, {design}, obs, size_factors = obs$size_factors,
            overdispersion_shrinkage = FALSE, do_cox_reid_adjustment = FALSE))[3])"""
        glmgampoi_seconds = run_r_script(script, adata.X)[0]
    seconds = measure_min_time(lambda: uf.tl.fit_nb(adata, design=design))
    print_timing_row(f"{design}, {adata.n_vars:,} genes", seconds, "glmGamPoi", glmgampoi_seconds)


BENCHMARKS = {
    "agreement": benchmark_agreement,
    "null": benchmark_type_i_error,
    "outliers": benchmark_outliers,
    "simulations": benchmark_simulations,
    "bulk": benchmark_bulk_speed,
    "deseq": benchmark_deseq_speed,
    "cells": benchmark_cell_regression,
}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]](*sys.argv[2:])
