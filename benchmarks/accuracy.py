"""Compare every gene of the real data with reference implementations. Needs R with glmGamPoi and DESeq2.

Takes a few minutes.
"""

import math

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import umifit as uf
from umifit_testing import oracles
from umifit_testing.benchmarking import run_r_script
from umifit_testing.support import DATA_DIRECTORY, read_dataset

GLMGAMPOI_SCRIPT = """s <- colSums(counts) / mean(colSums(counts)); fit <- glmGamPoi::glm_gp(counts, size_factors = s,
overdispersion_shrinkage = FALSE, do_cox_reid_adjustment = FALSE, on_disk = FALSE);
cat(sprintf("%.17g", c(exp(fit$Beta), fit$overdispersions)))""".replace("\n", " ")
DESEQ2_SCRIPT = """data <- DESeq2::DESeqDataSetFromMatrix(counts, data.frame(row.names = seq_len(ncol(counts))), ~1);
cat(sprintf("%.17g", DESeq2::sizeFactors(DESeq2::estimateSizeFactors(data, type = "{}"))))""".replace("\n", " ")
MAX_SCIPY_GENES = 1000  # evenly spaced over each data set, since SciPy's optimizer is slow
MAX_ORACLE_K_SYN = 3000  # the telegraph oracle's series has about k_syn terms


def drop_empty_cells_and_genes(adata: anndata.AnnData) -> anndata.AnnData:
    """Return the counts of the cells and genes of `adata` that have any, as CSC and without annotations."""
    adata = adata[np.ravel(adata.X.sum(1)) > 0, np.ravel(adata.X.sum(0)) > 0].copy()
    return anndata.AnnData(sparse.csc_matrix(adata.X))


def create_thinned_plate_data() -> anndata.AnnData:
    """Return plate counts thinned by factors from 1e-5 to 1, plus one cell that sums the 20 least thinned."""
    plate = read_dataset("mixology_celseq2_3cl")[:, ::4].copy()
    retention_probability = np.geomspace(1e-5, 1, plate.n_obs)[:, None]
    thinned = np.random.default_rng(0).binomial(plate.X.toarray().astype(int), retention_probability)
    return anndata.AnnData(np.r_[thinned, [thinned[-20:].sum(0)]])


def check_nb_fit(name: str, adata: anndata.AnnData) -> None:
    """Print how far `fit_nb` on `adata` is below glmGamPoi's and SciPy's log-likelihoods, and the error of its own."""
    uf.tl.fit_nb(adata)
    exposure = adata.obs["size_factors"].to_numpy()
    glmgampoi_estimates = np.reshape(run_r_script(GLMGAMPOI_SCRIPT, adata.X), (2, -1)).T
    scipy_stride = math.ceil(adata.n_vars / MAX_SCIPY_GENES)
    reported_errors = []
    glmgampoi_deficits = []
    scipy_deficits = []
    for gene, row in enumerate(adata.var.itertuples()):
        counts = adata.X[:, gene].toarray().ravel().astype(float)
        loglik = oracles.compute_nb_loglik(counts, exposure, row.nb_mean, row.nb_dispersion)
        reported_errors.append(abs(row.nb_loglik - loglik) - oracles.compute_rounding_tolerance(counts))
        glmgampoi_deficits.append(oracles.compute_nb_loglik(counts, exposure, *glmgampoi_estimates[gene]) - loglik)
        if gene % scipy_stride == 0:
            scipy_estimates = oracles.find_nb_mle(counts, exposure)
            scipy_deficits.append(oracles.compute_nb_loglik(counts, exposure, *scipy_estimates) - loglik)
    print(
        f"{name}, {adata.n_vars:,} genes, size factors spanning {exposure.max() / exposure.min():.2g}: at most "
        f"{max(glmgampoi_deficits):.1e} below glmGamPoi and {max(scipy_deficits):.1e} below SciPy; the error of the "
        f"reported value is at most {max(reported_errors):.1e} beyond rounding"
    )


def check_size_factors(name: str, method: str) -> None:
    """Print the maximum relative difference from DESeq2 of the size factors of the data set `name` by `method`."""
    adata = drop_empty_cells_and_genes(read_dataset(name))
    uf.pp.size_factors(adata, method)
    error = np.abs(adata.obs["size_factors"] / run_r_script(DESEQ2_SCRIPT.format(method), adata.X) - 1).max()
    print(f"{name}, {method}: at most {error:.1e} from DESeq2")


def check_telegraph_fit() -> None:
    """Print how far `fit_telegraph` is below txburst's log-likelihoods, and the error of its own with size factors."""
    adata = read_dataset("larsson2019_fibroblast_cast")
    txburst_loglik = pd.read_csv(DATA_DIRECTORY / "txburst_reference.csv", index_col="gene")["best_loglik"]
    uf.tl.fit_telegraph(adata, size_factors=None)
    deficits = txburst_loglik - adata.var["telegraph_loglik"][txburst_loglik.index]
    print(f"telegraph: at most {deficits.max():.1e} below txburst's best")

    uf.tl.fit_telegraph(adata)
    table = uf.get.params(adata, "telegraph")
    exposure = adata.obs["size_factors"].to_numpy()
    genes = np.flatnonzero((table["on_fraction"] == 0) | (table["mean"] / table["on_fraction"] < MAX_ORACLE_K_SYN))
    expected = [
        oracles.compute_loglik_at_reported_rates(adata.X[:, gene].astype(float), exposure, table.iloc[gene])
        for gene in genes
    ]
    error = np.abs(expected - table["loglik"].iloc[genes]).max()
    print(f"with size factors, {len(genes):,} genes: an error of at most {error:.1e}")


def check_telegraph_log_pmf() -> None:
    """Print the maximum error against mpmath of the telegraph log-probabilities, over 500 random rate triples."""
    rng = np.random.default_rng(0)
    errors = []
    for k_on, k_off, k_syn in np.exp(rng.uniform([-7, -7, -3], [7, 7, 8.5], (500, 3))):
        mean = k_syn * k_on / (k_on + k_off)
        counts = np.round(rng.uniform(0, 1.3, 4) * [0, 10, k_syn, mean])
        expected = [oracles.compute_telegraph_log_pmf(count, k_on, k_off, k_syn) for count in counts]
        errors.append(np.abs(uf.distributions.telegraph(k_on, k_off, k_syn).logpmf(counts) - expected).max())
    print(f"log-probabilities of 500 random distributions: at most {max(errors):.1e} from mpmath")


if __name__ == "__main__":
    for name in ("pbmc3k", "bulk_pasilla", "bulk_tagseq"):
        check_nb_fit(name, drop_empty_cells_and_genes(read_dataset(name)))
    check_nb_fit("mixology_celseq2_3cl, thinned", drop_empty_cells_and_genes(create_thinned_plate_data()))
    check_size_factors("bulk_pasilla", "ratio")
    check_size_factors("pbmc3k", "poscounts")
    check_telegraph_fit()
    check_telegraph_log_pmf()
