"""`pl.fluctuation`: the drawn coordinates, the selection of an assay, and errors."""

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import umifit as uf

COUNTS = np.array([0, 3, 1, 0, 27, 2, 0, 5, 140, 1])
TABLE = pd.DataFrame({"assay": ["$a_$"] * 10 + ["_b"] * 10, "mutants": [*COUNTS, *[0] * 10], "final_cells": 1e8})


def get_line_data(ax, label_prefix):
    """Return the x and y coordinates of the one line of `ax` whose label starts with `label_prefix`."""
    (matching_line,) = (line for line in ax.lines if line.get_label().startswith(label_prefix))
    return matching_line.get_xydata().T


def test_the_tail_plot_shows_the_counts_and_both_distributions():
    ax = pyplot.subplots()[1]
    assert uf.pl.fluctuation(COUNTS, plating=0.5, ax=ax) is ax
    x, y = get_line_data(ax, "observed")
    np.testing.assert_allclose(y, (x[:, None] <= COUNTS).mean(axis=1))
    distribution = uf.distributions.luria_delbruck(uf.tl.fit_fluctuation(COUNTS, plating=0.5)["m"][0], 0.5)
    for name, expected in (("Luria", distribution), ("Poisson", stats.poisson(COUNTS.mean()))):
        x, y = get_line_data(ax, name)[:, :-1]
        np.testing.assert_allclose(y, expected.sf(x - 1))


def test_censored_counts_give_the_kaplan_meier_estimate():
    ax = uf.pl.fluctuation([1, "2+", 3, 4])
    np.testing.assert_allclose(get_line_data(ax, "observed"), [[1, 3, 4], [1, 3 / 4, 3 / 8]])
    assert get_line_data(ax, "censored")[0].tolist() == [2]


@pytest.mark.parametrize("pass_results", [False, True])
def test_the_rates_plot_shows_intervals_bounds_and_literal_names(pass_results):
    fits = uf.tl.fit_fluctuation(TABLE)
    ax = uf.pl.fluctuation(fits if pass_results else TABLE)
    ax.figure.canvas.draw()
    endpoints = np.array(ax.collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(endpoints.ravel()[[0, 1, 3]], [fits["rate_low"][0], *fits["rate_high"]])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a_$", "_b"]
    assert [len(line.get_xdata()) for line in ax.lines] == [1, 1, 0]  # one estimate, one interval to 0, none to ∞


@pytest.mark.parametrize(("group", "options"), [("$a_$", {"fitness": "estimate"}), ("_b", {"cv": 0.3})])
def test_a_group_is_selected_by_its_label(group, options):
    ax = uf.pl.fluctuation(TABLE, group=group, **options)
    ax.figure.canvas.draw()
    assert ax.get_title().startswith(f"{group}: 10 cultures")


def test_an_anndata_is_drawn_with_its_stored_arguments_and_its_current_cultures():
    adata = anndata.AnnData(COUNTS[:, None])
    uf.tl.fit_fluctuation(adata, plating=0.1, groupby=[])
    expected = get_line_data(uf.pl.fluctuation(COUNTS[:7], plating=0.1), "Luria")
    np.testing.assert_allclose(get_line_data(uf.pl.fluctuation(adata[:7]), "Luria"), expected)
    uf.tl.fit_fluctuation(adata, plating=np.linspace(0.1, 1, 10))
    with pytest.raises(ValueError, match="plating="):
        uf.pl.fluctuation(adata[::-1])


def test_invalid_arguments_raise_before_a_figure_is_created():
    with pytest.raises(ValueError, match="group="):
        uf.pl.fluctuation(TABLE, "tail")
    with pytest.raises(KeyError, match="Did you mean '_b'"):
        uf.pl.fluctuation(TABLE, group="b")
    with pytest.raises(ValueError, match="no counts"):
        uf.pl.fluctuation(uf.tl.fit_fluctuation(TABLE), "tail")
    assert not pyplot.get_fignums()


def test_an_unknown_option_raises_with_a_suggestion():
    with pytest.raises(TypeError, match=r"platng= is not a fitting option.*Did you mean 'plating'"):
        uf.pl.fluctuation(COUNTS, platng=0.5)
