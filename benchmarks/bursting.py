"""Measure the coverage of burst intervals, the regimes' error rates, and the type I error and power of the test.

python benchmarks/bursting.py [coverage] [regimes] [differences]
"""

import sys

import anndata
import numpy as np
import pandas as pd

import umifit as uf

type Rates = tuple[float | np.ndarray, ...]  # k_on, k_off and k_syn

N_GENES = 1000
RATE_SETTINGS = ((0.5, 50, 400), (2, 10, 40), (5, 5, 20), (1, 1, 20), (0.3, 0.3, 20))  # from bursty to bimodal
TWO_COPY_RATES = (1, 1, 20)
# The test condition's burst frequency, burst size and library size, relative to the reference condition's.
FOLD_CHANGES = {
    "none": (1, 1, 1),
    "half the library size": (1, 1, 0.5),
    "frequency × 2": (2, 1, 1),
    "size × 2": (1, 2, 1),
}
# The number of samples in a condition, the number of cells in a sample, and the SD of log rates between samples.
DESIGNS = {"cells": (1, 500, 0), "samples": (4, 200, 0.15)}


def simulate_counts(
    n_cells: int, rates: Rates, rng: int | np.random.Generator, **options: np.ndarray
) -> anndata.AnnData:
    """Simulate `N_GENES` telegraph genes with `rates`, passing `options` to `simulate_telegraph`."""
    k_on, k_off, k_syn = rates
    return uf.datasets.simulate_telegraph(n_cells, N_GENES, k_on=k_on, k_off=k_off, k_syn=k_syn, **options, rng=rng)


def estimate_rates(adata: anndata.AnnData, **options: int | None) -> pd.DataFrame:
    """Return the table of estimates of `fit_telegraph` with `options`, run on a copy of `adata`."""
    return uf.get.params(uf.tl.fit_telegraph(adata, **options, copy=True), "telegraph")


def summarize_estimates(table: pd.DataFrame, true_rates: Rates) -> dict[str, float]:
    """Return the percentage of two-state genes, the intervals' coverage and width, and the median rates in `table`."""
    k_on, k_off, k_syn = true_rates
    row = {"two_state %": 100 * (table["regime"] == "two_state").mean()}
    for name, true_value in (("frequency", k_on), ("size", k_syn / k_off)):
        low = table[f"burst_{name}_low"]
        high = table[f"burst_{name}_high"]
        row[f"{name} covered %"] = 100 * ((low <= true_value) & (true_value <= high)).mean()
        row[f"{name} high/low"] = (high / low).median()
    return row | dict(table[["k_on", "k_off", "k_syn"]].median())


def benchmark_coverage() -> None:
    """Print the coverage of the intervals for each of `RATE_SETTINGS`, and for two alleles fitted as one or two."""
    rows = {}
    for rates in RATE_SETTINGS:
        for n_cells in (200, 2000):
            adata = simulate_counts(n_cells, rates, rng=n_cells)
            rows[rates, n_cells] = summarize_estimates(estimate_rates(adata), rates)
    table = pd.DataFrame(rows).T
    print(table.round(2).to_string(), "pooled", table.filter(like="covered").mean().round(1).to_string(), sep="\n")

    diploid = simulate_counts(500, TWO_COPY_RATES, rng=1)
    diploid.X += simulate_counts(500, TWO_COPY_RATES, rng=2, size_factors=diploid.obs["size_factors"]).X
    rows = {copies: summarize_estimates(estimate_rates(diploid, copies=copies), TWO_COPY_RATES) for copies in (1, 2)}
    print(pd.DataFrame(rows).T.round(2).to_string())


def benchmark_regimes() -> None:
    """Print the percentage of Poisson and negative binomial genes that are assigned to each regime."""
    for n_cells in (200, 2000):
        for dispersion in (0, 0.1, 0.5, 2):
            adata = uf.datasets.simulate_nb(n_cells, 3000, mean=np.geomspace(1, 20, 3000), dispersion=dispersion, rng=1)
            percentages = 100 * estimate_rates(adata, intervals=None)["regime"].value_counts(normalize=True)
            print(f"{n_cells} cells, φ = {dispersion}:", percentages.round(1).to_dict(), flush=True)


def benchmark_differences() -> None:
    """Print the percentage of genes with p < 0.05 in `differential_bursting`, for `DESIGNS` and `FOLD_CHANGES`."""
    rng = np.random.default_rng(0)
    rows = {}
    for design, (n_samples, n_cells, log_rate_sd) in DESIGNS.items():
        for name, fold_changes in FOLD_CHANGES.items():
            samples = []
            for sample_index in range(2 * n_samples):
                condition = sample_index % 2
                frequency, size, library_size = fold_changes if condition else (1, 1, 1)
                k_on, k_syn = np.array([[frequency], [30 * size]]) * rng.lognormal(0, log_rate_sd, (2, N_GENES))
                exposure = library_size * rng.lognormal(0, 0.4, n_cells)
                sample = simulate_counts(n_cells, (k_on, 4, k_syn), rng, size_factors=exposure)
                sample.obs["condition"] = condition
                sample.obs["sample"] = sample_index
                samples.append(sample)
            adata = anndata.concat(samples, index_unique="-")
            sample_key = "sample" if n_samples > 1 else None
            table = uf.tl.differential_bursting(adata, ("condition", 1, 0), sample_key=sample_key)
            rows[design, name] = 100 * (table[["frequency_pvalue", "size_pvalue"]] < 0.05).mean()
    print(pd.DataFrame(rows).T.round(1).to_string())


BENCHMARKS = {"coverage": benchmark_coverage, "regimes": benchmark_regimes, "differences": benchmark_differences}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
