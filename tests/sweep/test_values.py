"""Empty, huge and missing counts, and values that are not counts."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import umifit as uf
from umifit_testing.calls import (
    CALLS,
    CELL_EXPOSURE_CALLS,
    FLUCTUATION_CALLS,
    MOST_EXPRESSED_GENE,
    N_CELLS,
    N_GENES,
    STANDALONE_CALLS,
    assert_call_fails_atomically,
    assert_tables_close,
    get_baseline_results,
    make_example_adata,
)
from umifit_testing.support import to_dense


def normalize_counts(counts):
    """Scale each row of `counts` to a total that is not a round number."""
    return counts / counts.sum(axis=1, keepdims=True) * 1234.5


def replace_last_entry(counts, value):
    """Set the last entry of `counts` to `value` in place, and return `counts`."""
    counts[-1, -1] = value
    return counts


# By case: a function that corrupts dense counts, and the pattern of the expected error.
CORRUPTIONS = {
    "log-normalized": (lambda counts: np.log1p(normalize_counts(counts)), "normalized"),
    "log2": (lambda counts: np.log2(1 + normalize_counts(counts)), "normalized"),
    "normalized": (normalize_counts, "normalized"),
    "late rows": (
        lambda counts: np.r_[counts[:-2], np.log1p(normalize_counts(counts[-2:]))],
        "cell_11[89].*normalized",
    ),
    "scaled": (lambda counts: (counts - counts.mean(0)) / counts.std(0), "negative.*scaled"),
    "negative": (lambda counts: replace_last_entry(counts, -1), f"negative.*cell_119.*{MOST_EXPRESSED_GENE}"),
    "infinite": (lambda counts: replace_last_entry(counts, np.inf), "infinite.*cell_119"),
    "too large": (lambda counts: replace_last_entry(counts, 1e15), "limit of 1e\\+12"),
    "alevin": (lambda counts: replace_last_entry(counts, 2.5), "fractional expected counts.*np.round"),
    "soupx": (lambda counts: counts * np.random.default_rng(0).uniform(0.8, 1, counts.shape), "fractional.*np.round"),
}


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("name", STANDALONE_CALLS)
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_the_error_for_invalid_values_names_their_cause(name, corruption):
    corrupt, message = CORRUPTIONS[corruption]
    adata = make_example_adata()
    case_index = STANDALONE_CALLS.index(name) + list(CORRUPTIONS).index(corruption)
    matrix_type = (np.array, sparse.csr_matrix, sparse.csc_matrix)[case_index % 3]
    adata.X = matrix_type(corrupt(to_dense(adata.X)).astype(np.float32))
    if case_index % 2:  # so that the error arises in the call's main pass, not while computing size factors
        adata.obs["size_factors"] = 1.0
    assert_call_fails_atomically(name, adata, message)


@pytest.mark.parametrize("name", STANDALONE_CALLS)
def test_errors_point_to_counts_in_another_slot(name):
    adata = make_example_adata()
    adata.raw = adata.copy()
    adata.X = np.log1p(normalize_counts(to_dense(adata.X)))
    assert_call_fails_atomically(name, adata, r"adata = adata\.raw\.to_adata\(\)")
    adata.layers.update(scaled=adata.X - 1, spliced=adata.raw.X, counts=adata.raw.X)
    assert_call_fails_atomically(name, adata, 'layer="counts"')
    adata.X = None
    assert_call_fails_atomically(name, adata, 'X is None.*layer="counts"')


@pytest.mark.parametrize("name", [name for name in CALLS if name != "pl.mixture"])  # which draws the empty ones
def test_empty_cells_and_genes_change_nothing_for_the_others(name):
    n_empty_cells = 0 if name in [*FLUCTUATION_CALLS, "pl.fluctuation"] else 2  # a culture with no mutants is data
    example = make_example_adata()
    call = CALLS[name]
    obs = pd.concat([example.obs[:n_empty_cells].rename(lambda cell: f"empty {cell}"), example.obs])
    var = pd.DataFrame(index=["empty", *example.var_names])
    results = call(anndata.AnnData(np.pad(to_dense(example.X), [(n_empty_cells, 0), (1, 0)]), obs=obs, var=var))
    for key, table in results.items():
        if key.startswith(("obs", "layers")) or key.endswith(("residual_variance", "residual_variances")):
            assert "clusters" in key or not table.isna().any(axis=None), key
        if key.startswith("layers"):
            assert not table["empty"].any()
            assert not table[:n_empty_cells].any(axis=None)
        labels = table.index.get_level_values(0).astype(str)
        results[key] = table[~labels.str.startswith("empty")].drop(columns="empty", errors="ignore")
    actual, expected = (
        {key: table.drop(columns="n_cells", errors="ignore") for key, table in tables.items()}
        for tables in (results, get_baseline_results(name))
    )
    assert_tables_close(actual, expected, call.rtol)


@pytest.mark.filterwarnings("ignore:Could not fit.*counts_too_large")
@pytest.mark.parametrize("name", [name for name in STANDALONE_CALLS if name not in FLUCTUATION_CALLS])
@pytest.mark.parametrize(("dtype", "offset"), [(np.int64, 2**33 + 1), (np.float32, 2**23 + 1)])
def test_huge_counts_and_sums_lose_no_precision(name, dtype, offset):
    counts = to_dense(make_example_adata().X)
    counts[:, 0] += offset
    results = []
    for matrix in (sparse.csr_matrix(counts.astype(dtype)), counts):
        results.append(CALLS[name](anndata.AnnData(matrix, obs=make_example_adata().obs, var=make_example_adata().var)))
    assert_tables_close(*results, CALLS[name].rtol)
    if name == "pp.pseudobulk":
        assert results[0]["X"]["gene_0"].sum() == counts[:, 0].sum()
    for key in [key for key in results[0] if key.endswith(("poisson_mean", "binomial_mean"))]:
        assert results[0][key].iloc[0, 0] == pytest.approx(counts[:, 0].mean(), rel=1e-13)


NAN_REJECTING_PREFIXES = (
    "pp.highly",
    "pp.pca",
    "pp.pseudobulk",
    "pp.size_factors pooling",
    "tl.differential_e",
    "tl.mix",
    "tl.cla",
)


@pytest.mark.parametrize("name", STANDALONE_CALLS)
def test_a_missing_count_is_excluded_or_named_in_an_error(name):
    adata = make_example_adata()
    adata.X = replace_last_entry(to_dense(adata.X), np.nan)
    if name.startswith(NAN_REJECTING_PREFIXES):
        assert_call_fails_atomically(name, adata, f"NaN.*({MOST_EXPRESSED_GENE}|cell_119)")
        return
    for key, table in CALLS[name](adata).items():
        is_newly_nan = table.isna().to_numpy() & get_baseline_results(name)[key].notna().to_numpy()
        if "telegraph" not in name and "bursting" not in name:  # there the regime determines which columns are NaN
            assert is_newly_nan.sum() == key.startswith("layers"), key


@pytest.mark.parametrize("name", STANDALONE_CALLS)
def test_empty_or_absent_counts_are_rejected(name):
    assert_call_fails_atomically(name, make_example_adata()[:, :0].copy(), "no genes|Only 0")
    assert_call_fails_atomically(name, make_example_adata()[:0].copy(), "no cells")
    assert_call_fails_atomically(
        name, anndata.AnnData(obs=make_example_adata().obs, var=make_example_adata().var), "X is None"
    )
    assert_call_fails_atomically(name, make_example_adata(), "There are none", KeyError, layer="count")


@pytest.mark.parametrize("name", [name for name in CALLS if name != "pl.mixture"])
def test_a_bare_matrix_is_rejected(name):
    with pytest.raises((TypeError, ValueError), match=r"AnnData|DataFrame"):
        CALLS[name].call_function(np.ones((3, 3)))


def is_raised_by_umifit(error):
    """Return whether the `pytest.ExceptionInfo` comes from a `raise` statement in umifit, not from a library."""
    frame = error.traceback[-1]
    return uf.__path__[0] in str(frame.path) and str(frame.statement).lstrip().startswith("raise")


DEGENERATE_INPUTS = {
    "one cell": lambda adata: adata[:1].copy(),
    "one gene": lambda adata: adata[:, MOST_EXPRESSED_GENE].copy(),
    "all zero": lambda adata: anndata.AnnData(0 * adata.X, adata.obs, adata.var),
    "all equal": lambda adata: anndata.AnnData(np.full((N_CELLS, N_GENES), 3), adata.obs, adata.var),
}


@pytest.mark.filterwarnings("ignore:(Skipped|Some results are missing)")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("case", DEGENERATE_INPUTS)
def test_degenerate_input_gives_a_result_or_an_explicit_error(name, case):
    adata = DEGENERATE_INPUTS[case](make_example_adata())
    uses_size_factors = {name, *CALLS[name].prerequisites} & {*CELL_EXPOSURE_CALLS, "tl.differential_expression"}
    options = {"size_factors": None} if uses_size_factors else {}
    try:
        results = CALLS[name](adata, **options)
    except ValueError, KeyError:
        error = pytest.ExceptionInfo.from_current()
        assert is_raised_by_umifit(error), error.getrepr()
    else:
        assert results


@pytest.mark.parametrize("name", [name for name in STANDALONE_CALLS if CALLS[name].has_parameter("key_added")])
def test_key_added_cannot_break_saving_or_replace_another_entry(name):
    adata = make_example_adata()
    adata.uns["mine"] = {"precious": 1}
    assert_call_fails_atomically(name, adata, "slashes", key_added="T/NK")
    if name != "pp.residuals":  # which writes only a layer
        assert_call_fails_atomically(name, adata, "'mine'", key_added="mine")
        if not name.startswith("pp.size"):
            assert_call_fails_atomically(name, adata, "'size_factors'", key_added="size_factors")


@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name].has_parameter("n_jobs")])
def test_invalid_n_jobs_and_masks_are_rejected(name):
    adata = CALLS[name].run_prerequisites(make_example_adata())
    assert_call_fails_atomically(name, adata, "n_jobs", n_jobs=0)
    if CALLS[name].has_parameter("mask_var") and name in STANDALONE_CALLS:
        assert_call_fails_atomically(name, adata, "True or False", mask_var=["gene_1"])
        assert_call_fails_atomically(name, adata, "True or False", mask_obs="cell type")
        assert_call_fails_atomically(name, adata, "selects nothing", mask_obs=np.zeros(N_CELLS, dtype=bool))
