"""Extreme fluctuation assays, through every function that takes one."""

import numpy as np
import pandas as pd
import pytest

import umifit as uf


def simulate_assay(m, plating=1.0, rng=0):
    """Return a table of 40 cultures with `m` expected mutations each."""
    return uf.datasets.simulate_fluctuation(40, m, plating=plating, rng=rng)


def simulate_jackpot_assay(rng):
    """Return an assay with m = 4 whose largest count is replaced by 10⁹."""
    table = simulate_assay(4, rng=rng)
    return table.assign(mutants=table["mutants"].where(table.index != table["mutants"].idxmax(), 10**9))


# By case: the true m, and a function from a seed to the table.
ASSAYS = {
    "all zeros": (0, lambda rng: simulate_assay(4, rng=rng).assign(mutants=0)),
    "m = 800": (800, lambda rng: simulate_assay(800, rng=rng)),
    "plating 0.005": (400, lambda rng: simulate_assay(400, 0.005, rng)),
    "jackpot": (4, simulate_jackpot_assay),
}


@pytest.mark.parametrize("method", ["ml", "bayes", "gf"])
@pytest.mark.parametrize("case", ASSAYS)
def test_each_estimator_recovers_m_with_a_close_upper_bound(case, method):
    m, simulate = ASSAYS[case]
    fit = uf.tl.fit_fluctuation(simulate(0), method=method).iloc[0]
    assert fit["m"] == pytest.approx(m, rel=0.3, abs=0.01)
    assert fit["m"] < fit["m_high"] < max(1.6 * m, 0.1)


@pytest.mark.parametrize("case", ASSAYS)
def test_a_comparison_finds_the_true_fold_change_and_both_plots_are_finite(case):
    m, simulate = ASSAYS[case]
    table = pd.concat([simulate(1).assign(assay="$odd^{$"), simulate_assay(2, rng=2).assign(assay="usual")])
    result = uf.tl.differential_mutation(table, "~ assay", ("assay", "$odd^{$", "usual")).iloc[0]
    assert result["log2FoldChange"] == pytest.approx(np.log2(m / 2) if m else -np.inf, abs=0.7)
    assert 0 <= result["pvalue"] < 0.05
    for ax in (uf.pl.fluctuation(table, group="$odd^{$"), uf.pl.fluctuation(table)):
        assert np.isfinite([ax.get_xlim(), ax.get_ylim()]).all()
