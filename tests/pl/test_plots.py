"""Tests of the plots of per-gene fits and their diagnostics."""

import io

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import umifit as uf
from umifit.pl._point_labels import annotate_points
from umifit_testing.support import (
    capture_annotation_state,
    make_adata,
    make_small_adata,
    run_fits_and_diagnostics,
    to_dense,
)

PLOTS = {
    "size_factors": lambda adata, group=None, **options: uf.pl.size_factors(adata, groupby="type", **options),
    "mean_variance": uf.pl.mean_variance,
    "dispersion": uf.pl.dispersion,
    "zeros": uf.pl.zeros,
    "by mean": uf.pl.residuals,
    "by size factor": lambda adata, **options: uf.pl.residuals(adata, by="depth", **options),
    "by category": lambda adata, **options: uf.pl.residuals(adata, by="type", **options),
    "by number": lambda adata, **options: uf.pl.residuals(adata, by="size_factors", **options),
    "qq": lambda adata, **options: uf.pl.qq(adata, genes=adata.var_names[-2:], **options),
    "gene_fit": lambda adata, **options: uf.pl.gene_fit(adata, adata.var_names[-1], **options),
    "residual_correlation": uf.pl.residual_correlation,
    "bursting": lambda adata, **options: uf.pl.bursting(adata, genes=adata.var_names[-1], **options),
}
INVALID_MATHTEXT = r"_$\frac{$"


@pytest.fixture(scope="module")
def fitted_adata():
    """Return a small AnnData with every fit and its diagnostics."""
    return run_fits_and_diagnostics(make_small_adata(400))


@pytest.fixture(scope="module")
def edge_case_adata():
    """Return grouped and masked fits of data with invalid mathtext in its names, an all-zero gene and NaN entries."""
    adata = make_small_adata()
    adata.var_names = [INVALID_MATHTEXT + name for name in adata.var_names]
    adata.obs["type"] = adata.obs["type"].replace("B", INVALID_MATHTEXT)
    adata.X = to_dense(adata.X) * (np.arange(24) != 3)
    adata.X[5, 20:] = np.nan
    return run_fits_and_diagnostics(adata, groupby="type", mask_obs=np.arange(150) != 8, mask_var=np.arange(24) != 6)


def render_figure(figure):
    """Render `figure` to memory, which raises if it has invalid mathtext."""
    figure.savefig(io.BytesIO(), format="png", dpi=40)


@pytest.mark.parametrize("name", PLOTS)
def test_plots_draw_on_the_passed_axes_and_do_not_modify_adata(name, fitted_adata):
    before = capture_annotation_state(fitted_adata)
    _, ax = pyplot.subplots()
    assert PLOTS[name](fitted_adata, ax=ax) is ax
    assert ax.has_data()
    assert len(pyplot.get_fignums()) == 1
    assert capture_annotation_state(fitted_adata) == before


@pytest.mark.parametrize("group", [None, INVALID_MATHTEXT])
@pytest.mark.parametrize("name", PLOTS)
def test_names_are_not_parsed_as_mathtext_with_groups_masks_and_missing_entries(name, group, edge_case_adata):
    ax = PLOTS[name](edge_case_adata, group=group)
    render_figure(ax.figure)
    if group is not None and name != "size_factors":
        assert INVALID_MATHTEXT in ax.get_title()


@pytest.mark.parametrize("model", ["poisson", "nb", "telegraph"])
def test_diagnostics_title_counts_the_genes_that_do_not_fit(model, fitted_adata):
    figure = uf.pl.diagnostics(fitted_adata, model)
    render_figure(figure)
    assert len(figure.axes) == 6
    assert f": {(fitted_adata.var[f'{model}_fit_padj'] < 0.05).sum()} of 24 genes" in figure.get_suptitle()


@pytest.mark.parametrize(
    "counts", [np.full((1, 1), 3), np.eye(3, 2), np.full((30, 3), 2)], ids=["one", "sparse", "flat"]
)
def test_plots_render_for_minimal_data(counts):
    adata = run_fits_and_diagnostics(make_adata(counts), size_factors=None)
    for figure in (
        uf.pl.diagnostics(adata),
        *(plot(adata).figure for plot in (uf.pl.bursting, uf.pl.dispersion, uf.pl.mean_variance)),
    ):
        render_figure(figure)
        assert figure.axes


def test_points_are_the_stored_values(fitted_adata):
    def get_sorted_points(ax):
        """Return the scatter points of `ax`, of shape (n, 2), sorted by y and then x."""
        points = np.concatenate([collection.get_offsets() for collection in ax.collections])
        return points[np.lexsort(points.T)]

    def sort_points(x, y):
        """Return the points (`x`, `y`), of shape (n, 2), sorted by y and then x."""
        return np.column_stack([x, y])[np.lexsort([x, y])]

    counts = to_dense(fitted_adata.X)
    var = fitted_adata.var
    np.testing.assert_allclose(
        get_sorted_points(uf.pl.mean_variance(fitted_adata)), sort_points(counts.mean(0), counts.var(0))
    )
    np.testing.assert_allclose(
        get_sorted_points(uf.pl.zeros(fitted_adata)), sort_points(var["nb_zeros_expected"] / 400, (counts == 0).mean(0))
    )
    np.testing.assert_allclose(
        get_sorted_points(uf.pl.residuals(fitted_adata)), sort_points(counts.mean(0), var["nb_residual_variance"])
    )


def test_gene_fit_draws_the_expected_histogram_of_each_model(fitted_adata):
    ax = uf.pl.gene_fit(fitted_adata, "gene_12")
    assert [line.get_label() for line in ax.lines] == ["Poisson", "Negative binomial", "Zero-inflated NB", "Telegraph"]
    gene = fitted_adata.var.loc["gene_12"]
    counts, expected_cell_counts = ax.lines[1].get_data()
    distribution = uf.distributions.nb(gene.nb_mean * fitted_adata.obs["size_factors"], gene.nb_dispersion)
    np.testing.assert_allclose(expected_cell_counts, distribution.pmf(counts[:, None]).sum(axis=1), atol=0.02)
    figure = uf.pl.gene_fit(fitted_adata, list(fitted_adata.var_names[:4]))
    assert isinstance(figure, Figure)
    assert len(figure.axes) == 4


@pytest.mark.parametrize("genes", ["gene_0", ["gene_0", "gene_1", "gene_2"]])
def test_the_legend_of_gene_fit_is_above_the_curves(genes):
    adata = uf.datasets.simulate_nb(400, 12, mean=60, dispersion=0.02, depth_sd=0.1)
    uf.tl.fit_poisson(adata)
    uf.tl.fit_nb(adata)
    uf.tl.fit_nb(adata, mask_obs=np.arange(400) < 300, key_added="subset")
    figure = uf.pl.gene_fit(adata, genes).figure
    figure.draw_without_rendering()
    ax = figure.axes[0]
    legend_box = ax.get_legend().get_window_extent()
    assert [legend_box.count_contains(ax.transData.transform(line.get_xydata())) for line in ax.lines] == [0] * 3


def test_correlations_follow_renamed_genes(fitted_adata):
    renamed = fitted_adata.copy()
    renamed.var_names = renamed.var_names.str.upper()
    before, after = (uf.pl.residual_correlation(adata) for adata in (fitted_adata, renamed))
    names = [sorted(label.get_text().upper() for label in ax.get_yticklabels()) for ax in (before, after)]
    assert names[0] == names[1] == sorted(renamed.var_names)
    np.testing.assert_allclose(*(np.sort(ax.images[0].get_array().compressed()) for ax in (before, after)), atol=1e-6)


def test_labels_avoid_dense_points():
    _, ax = pyplot.subplots()
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 2000)
    y = rng.uniform(-0.05, 0.05, 2000)
    ax.scatter(x, y)
    ax.set_ylim(-1, 1)
    annotate_points(ax, x[:4], y[:4], ["CD3E", "NKG7", "LYZ", "MS4A1"])
    marker_positions = ax.transData.transform(np.column_stack([x, y]))
    assert [text.get_window_extent().count_contains(marker_positions) for text in ax.texts] == [0] * 4


def test_many_cells_are_drawn_as_a_density():
    adata = uf.tl.fit_nb(uf.datasets.simulate_nb(30_000, 12), copy=True)
    (mesh,) = uf.pl.residuals(adata, by="depth").collections
    assert mesh.get_array().sum() == 30_000


def test_invalid_arguments_raise_informative_errors(fitted_adata, edge_case_adata):
    with pytest.raises(KeyError, match="Did you mean 'gene_1'"):
        uf.pl.gene_fit(fitted_adata, "Gene_1")
    with pytest.raises(ValueError, match="groupby"):
        uf.pl.zeros(fitted_adata, group="B")
    with pytest.raises(KeyError, match="T/NK"):
        uf.pl.zeros(edge_case_adata, group="NK")
    with pytest.raises(ValueError, match="no counts"):
        uf.pl.gene_fit(edge_case_adata, edge_case_adata.var_names[3])
    with pytest.raises(ValueError, match="fit_telegraph"):
        uf.pl.bursting(fitted_adata, "nb")
    with pytest.raises(KeyError, match=r"pp\.size_factors"):
        uf.pl.size_factors(make_small_adata())
