"""A registry of the public calls, which the sweeps run on every kind of input.

`CALLS[name](adata, **options)` runs a call and its prerequisites on an object like `make_example_adata()`. It returns
tables indexed by cell and gene, which `assert_tables_close` compares regardless of their order.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import umifit as uf
from umifit_testing.support import capture_annotation_state

N_CELLS = 120
N_GENES = 16
CELL_TYPES = ["B $\\alpha", "T/NK é+$"]  # with characters that are special to matplotlib, HDF5 and formulas
MOST_EXPRESSED_GENE = f"gene_{N_GENES - 1}"


def make_example_adata(rng=0):
    """Return valid CSR counts, without size factors, of two cell types from three donors under two conditions."""
    rng = np.random.default_rng(rng)
    cell_indices = np.arange(N_CELLS)
    is_second_type = (cell_indices % 2 == 1) & (cell_indices < N_CELLS - 4)
    obs = pd.DataFrame(
        {
            "cell type": np.array(CELL_TYPES)[is_second_type.astype(int)],
            "condition": np.array(["ctrl", "stim"])[cell_indices // 2 % 2],
            "donor": np.array(["a", "b", "c"])[cell_indices // 4 % 3],
            "mito": rng.uniform(0, 1, N_CELLS),
        },
        index=[f"cell_{i}" for i in cell_indices],
    )
    obs["sample"] = obs["donor"] + "/" + obs["condition"]
    mean = np.outer(rng.lognormal(0, 0.3, N_CELLS), np.geomspace(0.7, 12, N_GENES))
    mean[~is_second_type, 4:7] *= 6
    mean[is_second_type, 7:10] *= 5
    mean[obs["condition"] == "stim", 11] *= 3
    counts = rng.poisson(mean * rng.gamma(4, 1 / 4, mean.shape)).astype(np.float32)
    var = pd.DataFrame(index=[f"gene_{i}" for i in range(N_GENES)])
    return anndata.AnnData(sparse.csr_matrix(counts), obs=obs, var=var)


@dataclass(frozen=True)
class ApiCall:
    """A public function with arguments that suit `make_example_adata()`."""

    name: str  # "module.function", optionally followed by a space and the name of a variant
    arguments: Mapping = field(default_factory=dict)  # keyword arguments
    prerequisites: tuple[str, ...] = ()  # the names of the calls whose results it reads
    rtol: float = 1e-6  # for comparing its results

    @property
    def function(self):
        """The public function."""
        module, name = self.name.split()[0].split(".")
        return getattr(getattr(uf, module), name)

    def has_parameter(self, parameter):
        """Return whether the function's signature has a parameter of this name."""
        return parameter in inspect.signature(self.function).parameters

    def select_supported_options(self, options):
        """Return the entries of the dict `options` whose keys are parameters of the function."""
        return {name: value for name, value in options.items() if self.has_parameter(name)}

    def run_prerequisites(self, adata, **options):
        """Run each prerequisite on `adata` in place, with those `options` that it supports, and return `adata`."""
        for prerequisite in map(CALLS.get, self.prerequisites):
            prerequisite.call_function(adata, **prerequisite.select_supported_options(options))
        return adata

    def call_function(self, adata, **options):
        """Call the function without its prerequisites and return its result. `options` override `arguments`."""
        return self.function(adata, **{**self.arguments, **options})

    def run_and_collect_tables(self, adata, **options):
        """Call the function without its prerequisites, and return tables of what it returns, draws or adds."""
        tables_before = _collect_annotation_tables(adata)
        returned = _convert_result_to_tables(self.call_function(adata, **options))
        added = {name: table for name, table in _collect_annotation_tables(adata).items() if name not in tables_before}
        return added | returned

    def __call__(self, adata, **options):
        """Run the prerequisites and the function, each with the `options` it supports, and return the latter's tables.

        The layer, size factors and masks are inherited from any prerequisites' results, so they are not passed.
        """
        inherited = {"layer", "size_factors", "mask_obs", "mask_var"} if self.prerequisites else set()
        supported = self.select_supported_options(options)
        call_options = {name: value for name, value in supported.items() if name not in inherited}
        return self.run_and_collect_tables(self.run_prerequisites(adata, **options), **call_options)


_CONTRAST_ARGUMENTS = {"contrast": ("condition", "stim", "ctrl")}
_EXPRESSION_TEST_ARGUMENTS = _CONTRAST_ARGUMENTS | {"design": "~ donor + condition", "sample_key": "sample"}
_REQUIRES_NB = ("tl.fit_nb",)
_REQUIRES_TELEGRAPH = ("tl.fit_telegraph",)
_REQUIRES_DE = ("tl.differential_expression",)
# Telegraph and zero-inflated likelihoods are nearly flat along a ridge, which limits the precision of derived results.
_FLAT_LIKELIHOOD_RTOL = 5e-3

CALLS = {
    call.name: call
    for call in [
        ApiCall("pp.size_factors"),
        ApiCall("pp.size_factors poscounts", {"method": "poscounts"}),
        ApiCall("pp.size_factors pooling", {"method": "pooling"}),
        ApiCall("pp.residuals"),
        ApiCall("pp.residuals quantile", {"kind": "quantile", "model": "nb"}, _REQUIRES_NB, 1e-4),
        ApiCall("pp.highly_variable_genes", {"n_top_genes": 8, "batch_key": "donor"}),
        ApiCall("pp.highly_variable_genes deviance", {"n_top_genes": 8, "flavor": "deviance"}),
        ApiCall("pp.pca", {"n_comps": 3}, rtol=1e-4),
        ApiCall("pp.pca model", {"n_comps": 3, "model": "nb"}, _REQUIRES_NB, 1e-4),
        ApiCall("pp.pseudobulk", {"sample_key": "sample", "groupby": "cell type"}),
        ApiCall("tl.fit_poisson"),
        ApiCall("tl.fit_binomial"),
        ApiCall("tl.fit_nb"),
        ApiCall("tl.fit_nb groups", {"groupby": "cell type", "dispersion": "shrunk"}, rtol=1e-4),
        ApiCall("tl.fit_nb design", {"design": "~ condition + mito"}, rtol=1e-4),
        ApiCall("tl.fit_zinb", rtol=_FLAT_LIKELIHOOD_RTOL),
        ApiCall("tl.fit_telegraph", rtol=_FLAT_LIKELIHOOD_RTOL),
        ApiCall("tl.compare_models", prerequisites=("tl.fit_poisson", *_REQUIRES_NB)),
        ApiCall("tl.diagnose", {"groupby": "sample"}, _REQUIRES_NB, 1e-5),
        ApiCall("tl.differential_expression", _EXPRESSION_TEST_ARGUMENTS | {"groupby": "cell type"}, rtol=1e-4),
        ApiCall(
            "tl.differential_expression wald",
            _EXPRESSION_TEST_ARGUMENTS | {"method": "wald", "shrink": True},
            rtol=1e-4,
        ),
        ApiCall(
            "tl.differential_expression deseq",
            _EXPRESSION_TEST_ARGUMENTS | {"method": "deseq", "design": "~ condition"},
        ),
        ApiCall("tl.differential_bursting", _CONTRAST_ARGUMENTS | {"sample_key": None}, rtol=_FLAT_LIKELIHOOD_RTOL),
        ApiCall("tl.mixture", {"n_clusters": 2}, rtol=1e-4),
        ApiCall("tl.classify", {"reference": make_example_adata(rng=1), "groupby": "cell type"}, rtol=1e-4),
        ApiCall("tl.fit_fluctuation", {"groupby": []}, rtol=1e-5),
        ApiCall(
            "tl.differential_mutation",
            _CONTRAST_ARGUMENTS | {"design": "~ condition", "final_cells": "equal"},
            rtol=1e-4,
        ),
        ApiCall("get.params", prerequisites=("tl.fit_nb groups",), rtol=1e-4),
        ApiCall("get.params mixture", {"model": "mixture"}, ("tl.mixture",), 1e-4),
        ApiCall("get.results", {"key": "differential_expression"}, _REQUIRES_DE, 1e-4),
        ApiCall("pl.size_factors", {"groupby": "cell type"}, ("pp.size_factors",)),
        ApiCall("pl.highly_variable_genes", prerequisites=("pp.highly_variable_genes",)),
        ApiCall("pl.diagnostics", prerequisites=_REQUIRES_NB, rtol=1e-4),
        ApiCall("pl.mean_variance", prerequisites=_REQUIRES_NB),
        ApiCall("pl.dispersion", prerequisites=_REQUIRES_NB, rtol=1e-4),
        ApiCall("pl.dispersion test", {"model": "differential_expression", "group": CELL_TYPES[1]}, _REQUIRES_DE, 1e-4),
        ApiCall("pl.zeros", prerequisites=_REQUIRES_NB),
        ApiCall("pl.residuals", {"by": "cell type"}, _REQUIRES_NB),
        ApiCall("pl.qq", prerequisites=_REQUIRES_NB, rtol=1e-4),
        ApiCall("pl.gene_fit", {"genes": MOST_EXPRESSED_GENE}, _REQUIRES_NB),
        ApiCall("pl.residual_correlation", prerequisites=_REQUIRES_NB, rtol=1e-4),
        ApiCall("pl.bursting", {"genes": MOST_EXPRESSED_GENE}, _REQUIRES_TELEGRAPH, _FLAT_LIKELIHOOD_RTOL),
        ApiCall("pl.telegraph_profile", {"gene": MOST_EXPRESSED_GENE}, _REQUIRES_TELEGRAPH, _FLAT_LIKELIHOOD_RTOL),
        ApiCall("pl.ma", {"group": CELL_TYPES[0]}, _REQUIRES_DE, 1e-4),
        ApiCall("pl.volcano", {"group": CELL_TYPES[0], "n_labels": 0}, _REQUIRES_DE, 1e-4),
        ApiCall("pl.mixture", prerequisites=("tl.mixture",), rtol=1e-4),
        ApiCall("pl.fluctuation", {"group": MOST_EXPRESSED_GENE}, ("tl.fit_fluctuation",), 1e-4),
    ]
}


def _collect_annotation_tables(adata):
    """Return a table for each column, 2-D aligned array and residual layer of `adata`, keyed as "obs.<name>".

    The 3-D arrays of fits are omitted, since `get.params` covers them.
    """
    tables = {}
    for axis in ("obs", "var"):
        row_names = getattr(adata, f"{axis}_names")
        table = getattr(adata, axis)
        table = table if isinstance(table, pd.DataFrame) else table.to_memory()
        tables |= {f"{axis}.{name}": table[[name]] for name in table}
        for name, values in getattr(adata, f"{axis}m").items():
            if isinstance(values, np.ndarray) and values.ndim == 2:
                tables[f"{axis}m.{name}"] = pd.DataFrame(values, row_names, copy=True)
    for name in adata.layers:
        if name is not None and name.endswith("_residuals"):
            tables[f"layers.{name}"] = pd.DataFrame(np.asarray(adata.layers[name]), adata.obs_names, adata.var_names)
    return tables


def _convert_result_to_tables(value):
    """Return a dict of tables for a return value: None, an AnnData, a DataFrame, an Axes or a Figure."""
    if value is None:
        return {}
    if isinstance(value, anndata.AnnData):
        return {"X": value.to_df(), "obs": value.obs}
    if isinstance(value, pd.DataFrame):
        return {"table": value.set_index([name for name in ("gene", "agent", "group") if name in value])}
    return {f"axes {i}": _collect_plot_coordinates(ax) for i, ax in enumerate(value.figure.axes)}


def _collect_plot_coordinates(ax):
    """Return the x and y coordinates of all artists in `ax`, each sorted, since the drawing order is irrelevant."""
    points = [np.empty((0, 2))]
    points += [line.get_xydata() for line in ax.lines] + [patch.get_path().vertices for patch in ax.patches]
    for collection in ax.collections:
        is_scatter = type(collection).__name__ == "PathCollection"
        points += [collection.get_offsets()] if is_scatter else [path.vertices for path in collection.get_paths()]
    points += [np.ma.filled(image.get_array(), np.nan).reshape(-1, 1).repeat(2, axis=1) for image in ax.images]
    return pd.DataFrame(np.sort(np.concatenate(points), axis=0), columns=["x", "y"])


def assert_tables_close(actual, expected, rtol=1e-6):
    """Assert that two dicts of tables have the same keys, rows and columns, in any order, and values within `rtol`."""
    assert expected
    assert set(actual) == set(expected)
    for name, table in expected.items():
        assert actual[name].shape == table.shape, name
        aligned = actual[name] if actual[name].index.equals(table.index) else actual[name].loc[table.index]
        for column in table:
            location = f"{name}[{column!r}]"
            if pd.api.types.is_float_dtype(table[column]):
                np.testing.assert_allclose(aligned[column], table[column], rtol=rtol, atol=rtol / 10, err_msg=location)
            else:
                assert list(map(str, aligned[column])) == list(map(str, table[column])), location


def filter_call_names(predicate):
    """Return the names of the calls in `CALLS` for whose `ApiCall` the `predicate` is true."""
    return [name for name, call in CALLS.items() if predicate(call)]


@cache
def get_baseline_results(name):
    """Return the cached tables of the call `name` on `make_example_adata()`. Callers must not modify them."""
    return CALLS[name](make_example_adata())


def assert_call_fails_atomically(name, adata, message, error=ValueError, **options):
    """Assert that the call `name` raises `error` matching the pattern `message`, and leaves `adata` unchanged."""
    before = capture_annotation_state(adata)
    with pytest.raises(error, match=message):
        CALLS[name].call_function(adata, **options)
    assert capture_annotation_state(adata) == before


STANDALONE_CALLS = filter_call_names(lambda call: not call.prerequisites)  # these need only the counts
FLUCTUATION_CALLS = filter_call_names(lambda call: call.has_parameter("plating"))
# Differential expression, whose size factors are per sample.
EXPRESSION_TEST_CALLS = filter_call_names(lambda call: call.has_parameter("min_cells"))
# The calls that use a size factor for each cell.
CELL_EXPOSURE_CALLS = [
    name
    for name in STANDALONE_CALLS
    if CALLS[name].has_parameter("size_factors") and name not in EXPRESSION_TEST_CALLS and "deviance" not in name
]
