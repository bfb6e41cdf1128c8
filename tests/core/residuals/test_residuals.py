"""`pp.residuals` against SciPy and scanpy, and its errors."""

import warnings

import numpy as np
import pytest
from scipy import sparse, stats

import umifit as uf
from umifit_testing.support import make_adata, make_small_adata, to_dense


def fit_nb_distribution(adata):
    """Fit a negative binomial in place; return the dense counts, the means, 1 / φ and SciPy's distribution."""
    uf.tl.fit_nb(adata)
    mean = np.outer(adata.obs["size_factors"], adata.var["nb_mean"])
    size = 1 / adata.var["nb_dispersion"].to_numpy().clip(1e-7)
    return to_dense(adata.X), mean, size, stats.nbinom(size, size / (size + mean))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_default_residuals_match_scanpy(pbmc700):
    import scanpy

    adata = make_adata(to_dense(pbmc700.X))
    expected = scanpy.experimental.pp.normalize_pearson_residuals(adata, theta=100, inplace=False)["X"]
    uf.pp.residuals(adata)
    np.testing.assert_allclose(adata.layers["pearson_residuals"], expected, rtol=1e-6, atol=1e-7)
    assert expected.max() == pytest.approx(np.sqrt(700))


@pytest.mark.usefixtures("tiny_tiles")
def test_residuals_of_a_stored_fit_match_scipy():
    adata = make_small_adata()
    counts, mean, size, distribution = fit_nb_distribution(adata)
    for kind in ("pearson", "deviance", "quantile"):
        uf.pp.residuals(adata, kind, model="nb", clip=None)
    np.testing.assert_allclose(adata.layers["pearson_residuals"], (counts - mean) / distribution.std(), atol=1e-5)
    deviance = 2 * (stats.nbinom.logpmf(counts, size, size / (size + counts)) - distribution.logpmf(counts))
    np.testing.assert_allclose(
        adata.layers["deviance_residuals"], np.sign(counts - mean) * deviance.clip(0) ** 0.5, atol=1e-4
    )
    cdf_value = stats.norm.cdf(adata.layers["quantile_residuals"].astype(float))
    assert ((cdf_value > distribution.cdf(counts - 1) - 1e-6) & (cdf_value < distribution.cdf(counts) + 1e-6)).all()


@pytest.mark.parametrize("model", ["nb", "telegraph"])
def test_quantile_residuals_are_independent_normals(model):
    options = {"nb": {"mean": np.geomspace(0.01, 100, 40)}, "telegraph": {"k_on": 0.4, "k_off": 0.6}}[model]
    adata = getattr(uf.datasets, f"simulate_{model}")(1500, 40, **options)
    getattr(uf.tl, f"fit_{model}")(adata)
    uf.pp.residuals(adata, "quantile", model=model)
    residuals = adata.layers["quantile_residuals"]
    assert stats.kstest(residuals.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(residuals.T) - np.eye(40)).max() < 0.12
    reseeded = uf.pp.residuals(adata, "quantile", model=model, rng=1, copy=True).layers["quantile_residuals"]
    assert (reseeded != residuals).mean() > 0.99


@pytest.mark.parametrize("kind", ["pearson", "deviance", "quantile"])
def test_residuals_are_zero_where_empty_and_finite_for_outliers(kind):
    counts = np.pad(to_dense(make_small_adata().X), (0, 1))
    counts[0, 0] = 40_000
    adata = make_adata(counts, np.r_[np.ones(150), 0])
    uf.tl.fit_poisson(adata)
    uf.pp.residuals(adata, kind, model="poisson", clip=None)
    residuals = adata.layers[f"{kind}_residuals"]
    assert np.isfinite(residuals).all()
    assert residuals[0, 0] > 30
    assert not residuals[-1].any()
    assert not residuals[:, -1].any()


def test_overwriting_the_counts_or_passing_an_unused_dispersion_raises():
    adata = make_small_adata()
    adata.layers["counts"] = adata.X
    uf.tl.fit_nb(adata, layer="counts")
    with pytest.raises(ValueError, match="overwrite"):
        uf.pp.residuals(adata, model="nb", key_added="counts")
    with pytest.raises(ValueError, match="determines the dispersions"):
        uf.pp.residuals(adata, model="nb", dispersion=0.1)


def test_a_layer_that_cannot_fit_in_memory_raises():
    with pytest.raises(MemoryError, match=r"4,000\.0 GB.*diagnose"):
        uf.pp.residuals(make_adata(sparse.csr_matrix((10**6, 10**6), dtype=np.float32)))


@pytest.mark.parametrize("model", ["nb", "zinb", "telegraph"])
@pytest.mark.parametrize("sparse_type", [sparse.csr_matrix, sparse.csc_matrix])
def test_the_pearson_fast_path_matches_direct_evaluation(model, sparse_type, monkeypatch):
    adata = make_small_adata()
    counts = to_dense(adata.X)
    counts[::3, 0] = 0
    counts[1::3, 1] = np.nan
    counts[5, 7] = np.nan
    counts[9, 9] = 60_000
    adata.X = sparse_type(counts)
    with warnings.catch_warnings(action="ignore"):  # the telegraph fit fails for one gene
        getattr(uf.tl, f"fit_{model}")(adata, groupby="type", size_factors=None)
    uf.pp.residuals(adata, model=model, clip=3, key_added="fast_path")
    monkeypatch.setattr("umifit._core.residuals.residuals.ResidualSpec.pearson_fast_path", None)
    uf.pp.residuals(adata, model=model, clip=3, key_added="direct")
    assert np.isnan(adata.layers["direct"][5, 7])
    np.testing.assert_allclose(adata.layers["fast_path"], adata.layers["direct"], atol=1e-6)
