"""Time every public function on inputs of extreme shapes, after a warm-up; plots include drawing and saving.

python benchmarks/sweep.py [--inputs small plate ...] [--calls fit_nb pl. ...] [--cpu]

The calls are those of the tests' table, whose completeness a test checks, and two more with groups.
"""

import argparse
import copy
import io
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial

import anndata
import numpy as np
import pandas as pd
from matplotlib import pyplot
from scipy import sparse

import umifit as uf
from umifit_testing.calls import CALLS, CELL_TYPES, ApiCall, make_example_adata

type Clock = Callable[[], float]

N_CELL_TYPES = 6  # with distinct rates; further labels only subdivide them
CULTURE_CALL_NAMES = ("tl.fit_fluctuation", "tl.differential_mutation", "pl.fluctuation")  # timed on cultures instead
GROUPED_CALLS = (
    ApiCall("tl.fit_telegraph groups", {"groupby": "cell type", "intervals": None}),
    ApiCall("tl.diagnose groups", prerequisites=("tl.fit_nb groups",)),
)
CALLS.update({call.name: call for call in GROUPED_CALLS})
MATRIX_FREE_SIZES = (2000, 200_000)


def simulate_input(n_cells: int, n_genes: int, log_mean: float, log_sd: float, n_labels: int = 2) -> anndata.AnnData:
    """Simulate negative binomial counts of several cell types, with the `.obs` columns that the calls use.

    The genes' means are log-normal with `log_mean` and `log_sd`. `obs["cell type"]` has `n_labels` levels.
    """
    rng = np.random.default_rng([n_cells, n_genes])
    mean = rng.lognormal(log_mean, log_sd, n_genes)
    adata = uf.datasets.simulate_mixture(
        n_cells, n_genes, N_CELL_TYPES, mean=mean, dispersion=0.35, depth_sd=0.6, rng=rng
    )
    true_cluster = adata.obs["true_cluster"].cat.codes.to_numpy().astype(int)
    labels = np.array([*CELL_TYPES, *map(str, range(2, n_labels))])
    label_indices = (true_cluster + N_CELL_TYPES * rng.integers(n_labels, size=n_cells)) % n_labels
    cell_indices = np.arange(n_cells)
    obs = pd.DataFrame(index=adata.obs_names)
    obs["cell type"] = pd.Categorical(labels[label_indices])
    obs["condition"] = np.array(["ctrl", "stim"])[cell_indices % 2]
    obs["donor"] = np.array(list("abcd"))[cell_indices // 2 % 4]
    obs["mito"] = rng.random(n_cells)
    obs["sample"] = obs["donor"] + "/" + obs["condition"]
    return anndata.AnnData(adata.X, obs=obs, var=adata.var[[]])


@cache
def get_typical_input() -> anndata.AnnData:
    """Return the cached CSR input of 12,000 cells × 8,000 genes."""
    return simulate_input(12_000, 8000, -3.2, 1.8)


def convert_typical_input(convert: Callable[[sparse.csr_matrix], object]) -> anndata.AnnData:
    """Return the typical input with its matrix replaced by `convert(X)`."""
    adata = get_typical_input()
    return anndata.AnnData(convert(adata.X), obs=adata.obs, var=adata.var)


INPUTS = {
    "small": partial(simulate_input, 300, 500, -1, 1.5),
    "wide": partial(simulate_input, 120, 60_000, -3, 2),
    "tall": partial(simulate_input, 400_000, 40, 0, 1),
    "plate": partial(simulate_input, 400, 6000, 1.5, 2),
    "groups": partial(simulate_input, 60_000, 300, -1.5, 1.5, 1000),
    "peaks": partial(simulate_input, 1500, 200_000, -4.4, 1),
    "csr": get_typical_input,
    "csc": partial(convert_typical_input, sparse.csc_matrix),
    "dense": partial(convert_typical_input, sparse.csr_matrix.toarray),
}


def create_culture_calls(n_cultures: int, m: float) -> dict[str, Callable[[], object]]:
    """Return the fluctuation calls by name, on `n_cultures` simulated cultures with `m` expected mutations each."""
    table = uf.datasets.simulate_fluctuation(n_cultures, m, plating=0.3)
    table["condition"] = np.resize(["ctrl", "stim"], n_cultures)
    fit_by_condition = partial(uf.tl.fit_fluctuation, table, groupby="condition")
    contrast = ("condition", "stim", "ctrl")
    return {
        "tl.fit_fluctuation": fit_by_condition,
        "tl.fit_fluctuation bayes": partial(fit_by_condition, method="bayes"),
        "tl.differential_mutation": partial(uf.tl.differential_mutation, table, "~ condition", contrast),
        "pl.fluctuation": lambda: uf.pl.fluctuation(table.drop(columns="condition")),
    }


def create_matrix_free_calls(size: int) -> dict[str, Callable[[], object]]:
    """Return the calls that take no count matrix, by name, with problem sizes proportional to `size`."""
    counts = np.arange(size) % 2000
    probabilities = np.linspace(0.001, 0.999, size)

    def evaluate_distribution(distribution) -> object:
        """Call `pmf`, `sf`, `ppf` and `rvs` of the frozen `distribution`, each for `size` values."""
        return (
            distribution.pmf(counts),
            distribution.sf(counts),
            distribution.ppf(probabilities),
            distribution.rvs(size),
        )

    distributions = {
        "nb": uf.distributions.nb(30, 0.4),
        "telegraph": uf.distributions.telegraph(0.7, 2, 150),
        "luria_delbruck": uf.distributions.luria_delbruck(12, 0.4),
    }
    calls = create_culture_calls(size // 100, 40)
    for name, distribution in distributions.items():
        calls[f"distributions.{name}"] = partial(evaluate_distribution, distribution)
    for name in ("nb", "telegraph", "mixture", "citeseq"):
        calls[f"datasets.simulate_{name}"] = partial(getattr(uf.datasets, f"simulate_{name}"), size // 10, 200)
    calls["datasets.simulate_experiment"] = partial(uf.datasets.simulate_experiment, 5, size // 100, 200)
    calls["datasets.simulate_fluctuation"] = partial(uf.datasets.simulate_fluctuation, size)
    return calls | {"datasets.pbmc700": uf.datasets.pbmc700, "datasets.luria1943": uf.datasets.luria1943}


def copy_annotations(adata: anndata.AnnData) -> anndata.AnnData:
    """Return an AnnData that shares the arrays of `adata`, and can be annotated without changing it."""
    slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "varm")}
    return anndata.AnnData(adata.X, obs=adata.obs.copy(), var=adata.var.copy(), uns=copy.deepcopy(adata.uns), **slots)


def get_argument_overrides(call: ApiCall, adata: anndata.AnnData) -> dict[str, object]:
    """Return typical values for `adata` that replace those arguments of `call` that suit only the tests' tiny input."""
    gene = adata.var_names[np.argsort(np.ravel(adata.X.sum(axis=0)))[-10]]
    overrides = {"n_top_genes": 2000, "n_comps": 50, "n_clusters": N_CELL_TYPES, "n_labels": 10}
    overrides |= {"reference": adata, "gene": gene, "genes": gene}
    return {name: value for name, value in overrides.items() if name in call.arguments}


def time_call_and_rendering(call: Callable[[], object], clock: Clock) -> float:
    """Return the seconds of `clock` to run `call` and, if it returns a plot, to save that to memory."""
    start = clock()
    result = call()
    if hasattr(result, "figure"):
        result.figure.savefig(io.BytesIO(), dpi=150)
        pyplot.close("all")
    return clock() - start


def iter_call_times(adata: anndata.AnnData, names: list[str], clock: Clock) -> Iterator[tuple[str, float]]:
    """Yield (name, seconds) for a column sum of `adata`, and then for each call in `names`.

    The size factors and the results of a call's prerequisites are stored before it is timed.
    """
    yield "X.sum(0)", time_call_and_rendering(partial(adata.X.sum, 0), clock)
    initial_state = uf.pp.size_factors(copy_annotations(adata), copy=True)
    initial_state.X = adata.X
    states = {(): initial_state}  # by the names of the calls that have run on each
    for call in map(CALLS.get, names):
        if call.prerequisites not in states:
            states[call.prerequisites] = copy_annotations(initial_state)
            for prerequisite in map(CALLS.get, call.prerequisites):
                prerequisite.call_function(states[call.prerequisites], **get_argument_overrides(prerequisite, adata))
        state = copy_annotations(states[call.prerequisites])
        run_call = partial(call.call_function, state, **get_argument_overrides(call, adata))
        yield call.name, time_call_and_rendering(run_call, clock)
        if not call.prerequisites and any(other.prerequisites == (call.name,) for other in CALLS.values()):
            states[(call.name,)] = state


def print_time_table(columns: dict[str, dict[str, float]]) -> None:
    """Print a Markdown table of `columns`, each of which maps the names of calls to seconds."""
    table = pd.DataFrame(columns)
    print("", f"| call | {' | '.join(table)} |", "|---" * (1 + table.shape[1]) + "|", sep="\n")
    for name, times in table.iterrows():
        rounded = (np.format_float_positional(round(value, 3), 2, fractional=False, trim="-") for value in times)
        print(f"| `{name}` | {' | '.join(rounded)} |", flush=True)


def main() -> None:
    """Print the times of the requested calls on the requested inputs, and then of those that take no matrix."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="*", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--calls", nargs="+", default=[""], help="substrings of the names of the calls")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, as on a machine with other load")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    pyplot.switch_backend("Agg")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    def is_requested(name: str) -> bool:
        """Return whether `name` contains one of the substrings in `--calls`."""
        return any(substring in name for substring in options.calls)

    def time_matrix_free_calls(size: int) -> dict[str, float]:
        """Return the seconds of each requested call that takes no matrix, at `size`."""
        calls = create_matrix_free_calls(size)
        return {name: time_call_and_rendering(call, clock) for name, call in calls.items() if is_requested(name)}

    names = [name for name in CALLS if is_requested(name) and name not in CULTURE_CALL_NAMES]
    # Two warm-up runs, which compile the kernels.
    for name in names:
        CALLS[name](make_example_adata())
    list(iter_call_times(INPUTS["small"](), names, clock))

    columns = {}
    for input_name in options.inputs:
        adata = INPUTS[input_name]()
        print(f"{input_name}: {adata.shape}, {(adata.X != 0).sum():,} non-zeros", file=sys.stderr)
        columns[input_name] = {}
        for name, seconds in iter_call_times(adata, names, clock):
            columns[input_name][name] = seconds
            print(f"  {name}: {seconds:.3f}", file=sys.stderr, flush=True)
    print_time_table(columns)

    time_matrix_free_calls(MATRIX_FREE_SIZES[0])  # a warm-up run
    print_time_table({f"n = {size:,}": time_matrix_free_calls(size) for size in MATRIX_FREE_SIZES})


if __name__ == "__main__":
    main()
