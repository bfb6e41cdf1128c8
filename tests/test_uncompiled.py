"""Kernels give the same results as plain Python, where every index is checked and coverage can be measured."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import umifit as uf
from umifit_testing.calls import CALLS, assert_tables_close, make_example_adata

SLOW_CALLS = (
    "tl.fit_telegraph",
    "tl.fit_zinb",
    "tl.differential_bursting",
    "tl.fit_fluctuation",
    "tl.differential_mutation",
)


def to_tables(**arrays):
    """Return each keyword argument as a DataFrame of floats, for `assert_tables_close`."""
    return {name: pd.DataFrame(np.asarray(values, dtype=float)) for name, values in arrays.items()}


def compute_kernel_results():
    """Return, by case name, the tables of calls that together run every kernel on minimal input."""
    results_by_case = {
        name: call(make_example_adata())
        for name, call in CALLS.items()
        if name[:2] in ("pp", "tl") and name not in SLOW_CALLS
    }
    small = make_example_adata()[:60, [0, 5, 15]].copy()
    small.obs["size_factors"] = np.linspace(0.8, 1.25, small.n_obs)
    small.X = sparse.csc_matrix(np.c_[small.X[:, :2].toarray(), np.resize([0, 0, 1, 35, 40], small.n_obs)])
    small.X[7, 1] = np.nan
    for name in ("tl.fit_zinb", "tl.fit_telegraph"):
        results_by_case[name] = CALLS[name](small)
    for model in ("zinb", "telegraph"):
        results_by_case[f"diagnose {model}"] = CALLS["tl.diagnose"].run_and_collect_tables(small, model=model)
        results_by_case[f"residuals {model}"] = CALLS["pp.residuals quantile"].run_and_collect_tables(
            small.copy(), model=model
        )
    results_by_case["two copies"] = CALLS["tl.fit_telegraph"](
        small[:, :1].copy(), copies=2, key_added="two", intervals=None
    )
    for design in ("~ condition", "~ mito"):
        adata = make_example_adata()[:, :12].copy()
        adata.X = adata.X.toarray()
        uf.tl.fit_nb(adata, design=design)
        results_by_case[design] = CALLS["tl.diagnose"].run_and_collect_tables(adata)
    results_by_case["gillespie"] = to_tables(X=uf.datasets.simulate_telegraph(5, 2, method="gillespie").X.toarray())

    counts = np.array([0, 1, 5, 40, 3000])
    for plating, fitness in ((1, 1), (0.2, 0.7)):
        distribution = uf.distributions.luria_delbruck(6, plating, fitness)
        results_by_case[f"mutants {plating}"] = to_tables(pmf=distribution.logpmf(counts), sf=distribution.sf(counts))
    assay = uf.datasets.simulate_fluctuation(12, 3, plating=0.5, cv=0.1, death=0.1)
    results_by_case["assay"] = to_tables(m=uf.tl.fit_fluctuation(assay, cv=0.1, death=0.1)[["m", "m_low", "m_high"]])
    return results_by_case


def test_compilation_changes_no_result(tmp_path):
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-W", "ignore", __file__, tmp_path / "results"], check=True, env=environment)
    uncompiled = pickle.loads((tmp_path / "results").read_bytes())
    for name, expected in compute_kernel_results().items():
        assert_tables_close(uncompiled[name], expected, CALLS[name].rtol if name in CALLS else 5e-3)


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(compute_kernel_results()))
