"""`pp.size_factors`: medians of ratios, and the source of the library sizes."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import umifit as uf
from umifit_testing.support import REFERENCE_OUTPUTS_DIRECTORY, make_adata, make_small_adata, read_dataset, to_dense


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("matrix_type", [np.array, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("method", ["ratio", "poscounts"])
def test_median_of_ratios_matches_deseq2(pbmc700, method, matrix_type):
    counts = np.r_[to_dense(pbmc700.X[:100]) + (method == "ratio"), np.zeros((1, 765))]
    factors = uf.pp.size_factors(make_adata(matrix_type(counts)), method, copy=True).obs["size_factors"]
    np.testing.assert_allclose(
        factors, [*pd.read_csv(REFERENCE_OUTPUTS_DIRECTORY / "deseq2_pbmc700.csv")[method], 0], rtol=1e-10
    )


def test_median_of_ratios_matches_the_known_factors_of_the_tag_seq_example():
    adata = read_dataset("bulk_tagseq")[1:].copy()
    uf.pp.size_factors(adata, "ratio")
    np.testing.assert_allclose(
        adata.obs["size_factors"], [0.5587394, 1.5823096, 1.1270425, 1.2869337, 0.8746998], atol=1e-7
    )


def test_ratio_suggests_poscounts_when_every_gene_has_a_zero():
    with pytest.raises(ValueError, match='"poscounts"'):
        uf.pp.size_factors(make_adata(1 - np.eye(4)), "ratio")


def test_totals_names_a_column_of_library_sizes():
    adata = make_small_adata()
    adata.obs["library_size"] = np.arange(1, 151)
    uf.pp.size_factors(adata, totals="library_size", key_added="exposure")
    np.testing.assert_allclose(adata.obs["exposure"], np.arange(1, 151) / 75.5)
    adata.obs["library_size"] -= 1
    with pytest.raises(ValueError, match=r"'library_size'.*cell_0"):
        uf.pp.size_factors(adata, totals="library_size")


def assert_size_factors_match(adata, library_sizes):
    """Assert that explicit and automatic size factors both equal `library_sizes` divided by their mean."""
    library_sizes = np.ravel(library_sizes).astype(float)
    for call in (uf.pp.size_factors, uf.tl.fit_poisson):
        np.testing.assert_allclose(call(adata, copy=True).obs["size_factors"], library_sizes / library_sizes.mean())


def test_a_subset_of_genes_uses_the_recorded_library_sizes(pbmc700, caplog):
    assert_size_factors_match(pbmc700, pbmc700.obs["n_counts"])
    assert "n_counts" in caplog.text
    assert_size_factors_match(pbmc700[:, :3].copy(), pbmc700.obs["n_counts"])


@pytest.mark.parametrize("has_gene_totals", [False, True])
def test_a_large_subset_of_real_genes_uses_the_recorded_library_sizes(pbmc3k, has_gene_totals):
    pbmc3k.obs["total_counts"] = np.ravel(pbmc3k.X.sum(1))
    if has_gene_totals:
        pbmc3k.var["total_counts"] = np.ravel(pbmc3k.X.sum(0))
    assert_size_factors_match(pbmc3k[:, ::16].copy(), pbmc3k.obs["total_counts"])


@pytest.mark.parametrize("downsampling", ["thinned", "capped", "half the cells", "thinned per cell"])
def test_downsampled_counts_use_their_row_sums(pbmc700, downsampling):
    counts = to_dense(pbmc700.X).astype(int)
    rng = np.random.default_rng(0)
    pbmc700.obs["n_counts"] = counts.sum(axis=1)
    if downsampling == "capped":
        counts = np.array([rng.multivariate_hypergeometric(row, min(row.sum(), 150)) for row in counts])
    elif downsampling == "thinned per cell":
        pbmc700.var["n_counts"] = counts.sum(axis=0)
        counts = rng.binomial(counts, rng.uniform(0.2, 0.9, (700, 1)))
    else:
        counts = rng.binomial(counts, 0.5 if downsampling == "thinned" else np.resize([0.5, 1], (700, 1)))
    pbmc700.X = counts
    assert_size_factors_match(pbmc700, counts.sum(axis=1))


def test_stored_size_factors_are_used_after_subsetting_genes():
    adata = uf.pp.size_factors(make_small_adata(), copy=True)
    subset = uf.tl.fit_nb(adata[:, :2].copy(), copy=True)
    np.testing.assert_allclose(subset.var["nb_loglik"], uf.tl.fit_nb(adata, copy=True).var["nb_loglik"][:2])
