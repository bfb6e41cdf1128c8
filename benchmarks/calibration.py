"""Measure the type I error and the power of the tests of fit, in simulations of 2,000 cells × 2,000 genes."""

import anndata
import numpy as np
import pandas as pd

import umifit as uf

N_CELLS = 2000
N_GENES = 2000
TESTS = ("fit", "zeros", "tail", "depth")


def measure_rejection_rates(adata: anndata.AnnData, model: str) -> pd.Series:
    """Fit and diagnose `model` on `adata`, and return the percentage of genes with p < 0.05 in each test.

    The test of zeros gets a second entry, for the genes with five or more expected zeros.
    """
    getattr(uf.tl, f"fit_{model}")(adata)
    uf.tl.diagnose(adata, model)
    rejections = {test: adata.var[f"{model}_{test}_pvalue"] < 0.05 for test in TESTS}
    rejections["zeros, 5+ expected"] = rejections["zeros"][adata.var[f"{model}_zeros_expected"] >= 5]
    return pd.Series({test: 100 * is_rejected.mean() for test, is_rejected in rejections.items()})


def measure_type_i_error() -> pd.DataFrame:
    """Return the rejection rates under the true model, with a row for each model and range of mean counts."""
    rows = {}
    for seed, min_mean in enumerate((0.01, 0.1, 1, 10), 100):
        mean = np.geomspace(min_mean, 10 * min_mean, N_GENES)
        mean_range = f"{min_mean:g} to {10 * min_mean:g}"
        for model, dispersion in (("poisson", 0), ("nb", 0.1), ("nb", 1)):
            adata = uf.datasets.simulate_nb(N_CELLS, N_GENES, mean=mean, dispersion=dispersion, rng=seed)
            rows[f"{model}, φ = {dispersion}", mean_range] = measure_rejection_rates(adata, model)
        adata = uf.datasets.simulate_telegraph(N_CELLS, N_GENES, k_on=1, k_off=2, k_syn=3 * mean, rng=seed)
        rows["telegraph (1, 2)", mean_range] = measure_rejection_rates(adata, "telegraph")
    return pd.DataFrame(rows).T.sort_index()


def measure_power() -> pd.DataFrame:
    """Return the rejection rates of the negative binomial, with a row for each kind of misspecification."""
    rng = np.random.default_rng(0)
    exposure = rng.lognormal(0, 0.4, (N_CELLS, 1))
    uniform = rng.random((N_CELLS, N_GENES))
    rate = 10 * exposure * rng.gamma(10, 0.1, (N_CELLS, N_GENES))
    rate_multipliers = {
        "20% added zeros": uniform > 0.2,
        "0.5% added zeros": uniform > 0.005,
        "1% of cells × 5": 1 + 4 * (uniform < 0.01),
        "1% of cells × 3": 1 + 2 * (uniform < 0.01),
        "mean ∝ size factor^1.1": exposure**0.1,
        "mean ∝ size factor^1.05": exposure**0.05,
    }
    rows = {}
    for name, multiplier in rate_multipliers.items():
        adata = anndata.AnnData(rng.poisson(rate * multiplier), obs={"size_factors": exposure.ravel()})
        rows[name] = measure_rejection_rates(adata, "nb")
    return pd.DataFrame(rows).T[list(TESTS)]


if __name__ == "__main__":
    print(measure_type_i_error().round(1).to_string(), measure_power().round(1).to_string(), sep="\n\n")
