"""The speed, accuracy and calibration of the fluctuation analysis.

Usage: fluctuation.py [speed | accuracy | agreement | coverage | level | poisson] [N_ASSAYS [M ...]]

With no argument, all benchmarks run. For `accuracy`, the number is that of the distributions.
"""

import sys
from collections.abc import Mapping
from functools import partial
from unittest import mock

import numba
import numpy as np
import pandas as pd
from scipy import optimize

import umifit as uf
from umifit_testing.benchmarking import measure_min_time, print_timing_row
from umifit_testing.support import DATA_DIRECTORY

N_CULTURES = 30  # in each simulated assay
M_VALUES = (1, 10, 100, 1000)
PLATING_FRACTIONS = (1, 0.1, 0.01)
LOGLIK_THRESHOLD = 1.9207294  # half the 95% quantile of χ² with one degree of freedom


@numba.njit(fastmath=True)
def compute_baseline_pmf(m: float, max_count: int) -> np.ndarray:
    """Return P(Y = 0) to P(Y = `max_count`) by the Ma-Sandri-Sarkar recursion, with a vectorizable inner loop."""
    weights = 1 / np.arange(max_count + 1.0, 1, -1)
    pmf = np.empty(max_count + 1)
    pmf[0] = np.exp(-m)
    for n in range(1, max_count + 1):
        aligned_weights = weights[max_count - n :]
        total = 0.0
        for i in range(n):
            total += pmf[i] * aligned_weights[i]
        pmf[n] = m / n * total
    return pmf


def fit_baseline(counts: np.ndarray) -> list[float]:
    """Return m and its interval as the exact R packages do, by the recursion, here with tight search brackets."""

    def compute_loglik(log_m: float) -> float:
        return np.log(compute_baseline_pmf(np.exp(log_m), counts.max())[counts]).sum()

    start = np.log((np.median(counts) - 0.693) / (np.log(np.median(counts)) + 0.367))  # Jones's estimate
    optimum = optimize.minimize_scalar(
        lambda log_m: -compute_loglik(log_m), bounds=(start - 1, start + 1), options={"xatol": 1e-6}
    )

    def compute_threshold_slack(log_m: float) -> float:
        return compute_loglik(log_m) + optimum.fun + LOGLIK_THRESHOLD

    endpoints = [optimize.brentq(compute_threshold_slack, optimum.x, optimum.x + side, xtol=1e-6) for side in (-1, 1)]
    return np.exp([optimum.x, *endpoints]).tolist()


def measure_fit_time(data: np.ndarray | pd.Series | pd.DataFrame, n_repeats: int, **options: object) -> float:
    """Return the minimum time of `n_repeats` calls of `fit_fluctuation(data, **options)`."""
    return measure_min_time(partial(uf.tl.fit_fluctuation, data, **options), n_repeats)


def benchmark_speed() -> None:
    """Print the time of a fit against the baseline, by the size of the largest count, and by method."""
    assays = dict(list(pd.read_csv(DATA_DIRECTORY / "fluctuation_simulated.csv").groupby("assay")["mutants"]))
    for name in ("sim_jackpot5k", "sim_jackpot20k"):
        counts = assays[name].to_numpy()
        np.testing.assert_allclose(uf.tl.fit_fluctuation(counts).iloc[0, :3].tolist(), fit_baseline(counts), rtol=1e-5)
        fit_time = measure_fit_time(counts, 20)
        baseline_time = measure_min_time(partial(fit_baseline, counts), 3)
        print_timing_row(f"largest count {counts.max():,}", fit_time, "the recursion", baseline_time)
    table = pd.DataFrame(
        {"assay": "a", "culture": range(len(counts)), "mutants": counts, "plating": 1, "final_cells": 1e9}
    )
    print_timing_row("the same from a table", measure_fit_time(table, 20), "the recursion", baseline_time)

    typical_counts = np.sort(assays["sim_jackpot20k"])[:-1].clip(max=1000)
    times = {jackpot: measure_fit_time(np.r_[typical_counts, jackpot], 20) for jackpot in (1e3, 1e9)}
    print_timing_row("a jackpot of 1e9", times[1e9], "a jackpot of 1,000", times[1e3])
    for options in ({}, {"method": "bayes"}, {"fitness": "estimate"}):
        print_timing_row(f"m = 800, {options}", measure_fit_time(assays["sim_m800"], 3, **options))


def benchmark_accuracy(n_distributions: int = 300) -> None:
    """Print the maximum relative error over random parameters: to 1,500 by the recursion, and at 1e9 by mpmath."""
    from umifit_testing.fluctuation_oracles import compute_luria_delbruck_pmf, integrate_far_tail_probability

    rng = np.random.default_rng(0)
    counts = np.unique(np.geomspace(1, 1500, 150).astype(int)) - 1
    errors = []
    for _ in range(n_distributions):
        m = 10 ** rng.uniform(-3, 4)
        plating = 10 ** min(rng.uniform(-3, 1), 0)
        fitness = rng.choice([1, 10 ** rng.uniform(-1, 1), 10 ** rng.uniform(-0.5, 0.1)])
        distribution = uf.distributions.luria_delbruck(m, plating, fitness)
        pmf = compute_luria_delbruck_pmf(1500, m, plating, fitness)
        sf = distribution.sf(1500) + pmf[::-1].cumsum()[::-1][counts + 1]
        expected = np.log([pmf[counts], pmf.cumsum()[counts], sf])
        actual = np.array([distribution.logpmf(counts), distribution.logcdf(counts), distribution.logsf(counts)])
        far_tail_errors = [np.nan] * 2
        if fitness < 1.4:  # for a higher fitness, 1e9 need not be far above the median
            far_tail_errors = [
                abs(method(1e9) / integrate_far_tail_probability(10**9, m, plating, fitness, is_tail) - 1)
                for method, is_tail in ((distribution.pmf, False), (distribution.sf, True))
            ]
        errors.append([*np.abs(actual - expected).max(axis=1), *far_tail_errors])
    print(pd.DataFrame(errors, columns=["pmf", "cdf", "sf", "pmf at 1e9", "sf at 1e9"], dtype=float).max())


def benchmark_agreement() -> None:
    """Print the maximum relative difference from each R package and method, on the published assays."""
    from umifit_testing.fluctuation_reference import compute_reference_differences

    assays = pd.read_csv(DATA_DIRECTORY / "fluctuation_assays.csv")
    reference = pd.read_csv(DATA_DIRECTORY / "fluctuation_reference.csv")
    rows = compute_reference_differences(assays, reference)
    print(rows.groupby(["tool", "method"])["difference"].agg(["count", "max"]))


def simulate_assays(n_assays: int, m: float, rng: np.random.Generator, **options: object) -> pd.DataFrame:
    """Return a table of `n_assays` assays of `N_CULTURES` cultures, numbered in the column "assay"."""
    table = uf.datasets.simulate_fluctuation(n_assays * N_CULTURES, m, rng=rng, **options)
    return table.assign(assay=np.arange(len(table)) // N_CULTURES)


def fit_assays(table: pd.DataFrame, **options: object) -> pd.DataFrame:
    """Return the results of `fit_fluctuation` with `options` for each assay of `table`."""
    return uf.tl.fit_fluctuation(table, groupby="assay", **options)


def print_percentages(label: str, fractions: Mapping[str, float]) -> None:
    """Print one line with `label` and each case's entry of `fractions` as a percentage."""
    print(f"{label}:", ", ".join(f"{case}: {100 * fraction:.1f}" for case, fraction in fractions.items()), flush=True)


def benchmark_coverage(n_assays: int = 2000, *m_values: int) -> None:
    """Print the percentage of 95% intervals that contain m. The censored case censors about 20% of the cultures."""
    for m in m_values or M_VALUES:
        coverage = {}
        for plating in PLATING_FRACTIONS:
            table = simulate_assays(n_assays, m, np.random.default_rng([m, round(1 / plating)]), plating=plating)
            censor_at = uf.distributions.luria_delbruck(m, plating).ppf(0.8) + 1
            cases = {"ml": {}, "censored": {"censor_at": censor_at}}
            if plating == 1:
                cases["bayes"] = {"method": "bayes"}
            for case, options in cases.items():
                with mock.patch("umifit._fluctuation.induced_mutation.N_BOOTSTRAP_DRAWS", 1):  # p-values are unused
                    fits = fit_assays(table, **options)
                coverage[f"{case} {plating}"] = ((fits["m_low"] <= m) & (m <= fits["m_high"])).mean()
        print_percentages(f"m = {m}", coverage)


def benchmark_rate_comparison(n_assays: int = 2000, *m_values: int) -> None:
    """Print the type I error and the power at p ≤ 0.05, for two strains that differ in plating and cell number."""
    for m in m_values or M_VALUES:
        rng = np.random.default_rng(m + 1)
        rejection_rates = {}
        for fold_change, n_tests in ((1, n_assays), (1.5, n_assays // 4), (2, n_assays // 4)):
            strain_a = simulate_assays(n_tests, m, rng, final_cells=2e9)
            strain_b = simulate_assays(n_tests, fold_change * m / 2, rng, final_cells=1e9, plating=0.4)
            table = pd.concat([strain_a.assign(strain="a"), strain_b.assign(strain="b")])
            tests = uf.tl.differential_mutation(table, "~ strain", "strain", groupby="assay")
            rejection_rates[f"{fold_change}-fold"] = (tests["pvalue"] <= 0.05).mean()
        print_percentages(f"m = {m}", rejection_rates)


def benchmark_poisson_test(n_assays: int = 2000, *means: int) -> None:
    """Print the type I error and the power of the test against induced mutation at p ≤ 0.05.

    Each of `means` is the mean count under the null hypothesis, and m under the alternative.
    """
    n_rows = n_assays * N_CULTURES
    assay = np.arange(n_rows) // N_CULTURES
    for mean in means or M_VALUES:
        rng = np.random.default_rng(mean + 2)
        cells = rng.gamma(1 / 0.3**2, 0.3**2, n_rows)
        equal_table = pd.DataFrame({"assay": assay, "mutants": rng.poisson(mean, n_rows)})
        varied_table = pd.DataFrame({"assay": assay, "mutants": rng.poisson(mean * cells, n_rows)})
        cases = {
            "equal cells": fit_assays(equal_table, method="gf"),
            "known cells": fit_assays(varied_table, final_cells=cells, method="gf"),
            "cv 0.3": fit_assays(varied_table, cv=0.3, method="gf"),
            "censored": fit_assays(varied_table, final_cells=cells, censor_at=np.ceil(1.25 * mean) + 1),
            "power": fit_assays(simulate_assays(n_assays // 4, mean, rng), method="gf"),
            "power at plating 0.1": fit_assays(simulate_assays(n_assays // 4, mean, rng, plating=0.1), method="gf"),
        }
        print_percentages(str(mean), {case: (fits["poisson_pvalue"] <= 0.05).mean() for case, fits in cases.items()})


BENCHMARKS = {
    "speed": benchmark_speed,
    "accuracy": benchmark_accuracy,
    "agreement": benchmark_agreement,
    "coverage": benchmark_coverage,
    "level": benchmark_rate_comparison,
    "poisson": benchmark_poisson_test,
}

if __name__ == "__main__":
    for name in sys.argv[1:2] or BENCHMARKS:
        BENCHMARKS[name](*map(int, sys.argv[2:]))
