"""The registry of calls is complete, and its comparison can fail."""

import pytest

import umifit as uf
from umifit_testing.calls import CALLS, assert_tables_close, get_baseline_results, make_example_adata


def test_every_public_function_of_an_anndata_is_in_the_registry():
    public = {f"{module}.{name}" for module in ("pp", "tl", "get", "pl") for name in getattr(uf, module).__all__}
    assert {name.split()[0] for name in CALLS} == public


@pytest.mark.parametrize("name", CALLS)
def test_the_comparison_detects_different_counts(name):
    call = CALLS[name]
    baseline = get_baseline_results(name)
    other_results = call(make_example_adata(rng=2))
    with pytest.raises(AssertionError):
        assert_tables_close(baseline, other_results, call.rtol)
