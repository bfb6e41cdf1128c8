"""Tests of the plots of differential expression."""

from itertools import combinations

import anndata
import numpy as np
import pytest
from matplotlib import pyplot

import umifit as uf


def simulate_and_test(contrast=("condition", "b", "a"), **options):
    """Simulate 16 samples in which 30 of 200 genes change, test `contrast`, and return the AnnData and the results."""
    rng = np.random.default_rng(0)
    is_b = np.resize([0, 1], 16)
    mean = rng.lognormal(5, 0.3, 200) * 8.0 ** np.outer(is_b, np.arange(200) < 30)
    obs = {"condition": np.array(["a", "b"])[is_b], "type": np.repeat(["B", "$T/NK$"], 8)}
    adata = anndata.AnnData(rng.poisson(mean * rng.gamma(20, 0.05, mean.shape)), obs=obs)
    adata.var_names = [f"GENE_${gene}" for gene in range(200)]
    design = "~ condition + type" if isinstance(contrast, list) else "~ condition"
    return adata, uf.tl.differential_expression(adata, design, contrast, sample_key=None, **options)


def get_scatter_points(ax):
    """Return the scatter points of `ax`, of shape (n, 2)."""
    return np.vstack([points.get_offsets() for points in ax.collections])


def test_volcano_labels_the_top_genes_of_each_group_without_overlap():
    adata, table = simulate_and_test(groupby="type")
    figure = uf.pl.volcano(adata)
    figure.canvas.draw()
    for ax, (group, group_table) in zip(figure.axes, table.groupby("group", observed=True), strict=True):
        assert ax.get_title() == group
        assert {text.get_text() for text in ax.texts} == set(group_table.nsmallest(10, "pvalue")["gene"])
        assert not any(a.overlaps(b) for a, b in combinations([text.get_window_extent() for text in ax.texts], 2))
        np.testing.assert_allclose(np.sort(get_scatter_points(ax)[:, 1]), np.sort(-np.log10(group_table["pvalue"])))


def test_ma_draws_shrunk_fold_changes_on_the_passed_axes():
    adata, table = simulate_and_test(groupby="type", shrink=True, key_added="custom")
    _, ax = pyplot.subplots()
    group_table = table.query("group == 'B'")
    assert uf.pl.ma(adata, "custom", group="B", genes="GENE_$99", ax=ax) is ax
    np.testing.assert_allclose(
        np.sort(get_scatter_points(ax), axis=0), np.sort(group_table[["baseMean", "log2FoldChange_shrunk"]], axis=0)
    )
    assert [text.get_text() for text in ax.texts] == ["GENE_$99"]


@pytest.mark.parametrize("method", ["ql", "wald", "deseq"])
def test_about_half_of_the_dispersion_estimates_are_below_the_trend(method):
    ax = uf.pl.dispersion(simulate_and_test(method=method)[0])
    x, y = np.array(ax.collections[0].get_offsets()).T
    assert 0.3 < (y < np.interp(x, *ax.lines[0].get_data())).mean() < 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [({"group": "b"}, "not in the results"), ({"genes": ["GENE_1"]}, "Did you mean"), ({"key": "other"}, "no results")],
)
def test_unknown_names_raise_key_errors(options, message):
    with pytest.raises(KeyError, match=message):
        uf.pl.volcano(simulate_and_test(groupby="type")[0], **options)


def test_several_groups_on_one_axes_and_joint_tests_are_rejected():
    with pytest.raises(ValueError, match="Pass group="):
        uf.pl.ma(simulate_and_test(groupby="type")[0], ax=pyplot.subplots()[1])
    with pytest.raises(ValueError, match="joint test"):
        uf.pl.ma(simulate_and_test(["condition", "type"])[0])


@pytest.mark.parametrize("method", ["ql", "deseq"])
def test_all_zero_counts_give_empty_plots(method):
    adata = anndata.AnnData(np.zeros((4, 3)), obs={"condition": list("aabb")})
    uf.tl.differential_expression(adata, "~ condition", "condition", sample_key=None, size_factors=None, method=method)
    assert len(get_scatter_points(uf.pl.volcano(adata))) == len(uf.pl.dispersion(adata).collections) == 0
