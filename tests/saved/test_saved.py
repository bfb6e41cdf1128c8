"""The files of `make.py`, one for each release, must stay readable."""

import runpy
from collections.abc import Mapping
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import umifit as uf
from umifit_testing.support import to_dense

DIRECTORY = Path(__file__).parent
FIT_KEYS = ("poisson", "binomial", "nb", "zinb", "telegraph", "regression")


@pytest.fixture(params=sorted(DIRECTORY.glob("*.h5ad")), ids=lambda path: path.stem)
def path(request):
    """The path of each release's saved file."""
    return request.param


@pytest.fixture
def saved(path):
    """That file, read into memory."""
    return anndata.read_h5ad(path)


def test_this_version_has_a_file():
    assert (DIRECTORY / f"umifit_{uf.__version__}.h5ad").exists()


def list_keys(value, prefix=""):
    """Return the path of every key and column within `value`."""
    if isinstance(value, pd.DataFrame):
        return {f"{prefix}/{column}" for column in value}
    if isinstance(value, Mapping):
        return {prefix}.union(*(list_keys(item, f"{prefix}/{key}") for key, item in value.items()))
    return {prefix}


def test_the_same_calls_still_write_the_released_keys_and_codes(saved):
    current = runpy.run_path(DIRECTORY / "make.py")["make_annotated_adata"]()
    for slot in ("obs", "var", "obsm", "varm", "uns"):
        assert list_keys(getattr(saved, slot)) <= list_keys(getattr(current, slot)), slot
    for model in FIT_KEYS:
        assert set(saved.uns[model]["fields"]) <= set(current.uns[model]["fields"])
        assert uf.get.params(saved, model)["status"].tolist() == saved.var[f"{model}_status"].tolist()
    assert uf.get.params(saved, "telegraph")["regime"].tolist() == saved.var["telegraph_regime"].tolist()


@pytest.mark.parametrize("model", FIT_KEYS)
def test_fits_load_as_they_were_reported(saved, model):
    table = uf.get.params(saved, model)
    reported = [name for name in table.select_dtypes("float") if f"{model}_{name}" in saved.var]
    assert {"mean", "loglik"} <= set(reported)
    for name in reported:
        np.testing.assert_allclose(table[name], saved.var[f"{model}_{name}"], rtol=1e-9, err_msg=name)


def test_a_grouped_fit_has_each_groups_estimates(saved):
    for group, rows in uf.get.params(saved, "grouped").groupby("group", observed=True):
        cells = saved[saved.obs["cell_type"] == group]
        mean = np.outer(cells.obs["size_factors"], rows["mean"])
        distribution = uf.distributions.nb(mean, rows["dispersion"].to_numpy())
        np.testing.assert_allclose(distribution.logpmf(to_dense(cells.X)).sum(axis=0), rows["loglik"], rtol=1e-8)


def test_stored_test_results_load_as_tables(saved):
    table = uf.get.results(saved, "differential_expression")
    assert len(table) == 3 * saved.n_vars
    assert table["pvalue"].between(0, 1).tolist() == (table["status"] == "ok").tolist()
    assert uf.get.results(saved, "differential_bursting")["gene"].tolist() == saved.var_names.tolist()
    np.testing.assert_array_equal(uf.get.results(saved, "fit_fluctuation")["m"], saved.var["fluctuation_m"])
    assert uf.get.results(saved, "differential_mutation")["pvalue"].between(0, 1).all()


def test_a_saved_mixture_reproduces_its_cluster_labels(saved):
    assert uf.get.params(saved, "mixture")["group"].nunique() == saved.obs["mixture"].nunique() > 1
    uf.tl.classify(saved, saved)
    assert (saved.obs["predicted"].astype(str) == saved.obs["mixture"].astype(str)).mean() > 0.9


@pytest.mark.parametrize("read", [anndata.read_h5ad, anndata.experimental.read_lazy], ids=["memory", "lazy"])
def test_every_plot_draws_the_saved_results(saved, path, read):
    gene = saved.var["nb_mean"].idxmax()
    options = {"gene_fit": {"genes": gene}, "telegraph_profile": {"gene": gene}, "fluctuation": {"group": gene}}
    adata = read(path)
    for name in uf.pl.__all__:
        figure = getattr(uf.pl, name)(adata, **options.get(name, {})).figure
        assert all(ax.has_data() for ax in figure.axes if ax.axison), name


def test_read_lazy_gives_the_same_tables(saved, path):
    lazy = anndata.experimental.read_lazy(path)
    for model in (*FIT_KEYS, "grouped", "mixture"):
        pd.testing.assert_frame_equal(uf.get.params(lazy, model), uf.get.params(saved, model))
    for key in ("differential_expression", "differential_bursting", "fit_fluctuation", "differential_mutation"):
        pd.testing.assert_frame_equal(uf.get.results(lazy, key), uf.get.results(saved, key), check_dtype=False)
