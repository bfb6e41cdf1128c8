"""The survival function P(Y ≥ count) of an assay's mutant counts: as observed, and under each hypothesis."""

import numpy as np

from umifit._core.models.nb_distribution import compute_nb_cdf
from umifit._core.utils.arrays import Bools, Floats

from .cultures import Cultures
from .distribution import EVENT_GREATER, VALUE_ROW, GrowthParameters, LuriaDelbruck
from .induced_mutation import estimate_induced_means


def compute_empirical_survival(cultures: Cultures) -> tuple[Floats, Floats, Bools]:
    """Return the distinct positive counts, the Kaplan-Meier P(Y ≥ count), and whether a culture is censored there."""
    counts, count_index, n_cultures = np.unique(cultures.counts, return_inverse=True, return_counts=True)
    n_uncensored = np.bincount(count_index, ~cultures.is_censored)
    # A culture with "n or more" is not at risk at n, since it is unknown whether its count is n.
    n_at_risk = n_cultures[::-1].cumsum()[::-1] - (n_cultures - n_uncensored)
    survival = np.cumprod(np.r_[1, 1 - n_uncensored / np.maximum(n_at_risk, 1)], dtype=np.float64)[:-1]
    is_positive = counts > 0
    return counts[is_positive], survival[is_positive], (n_uncensored < n_cultures)[is_positive]


def compute_luria_delbruck_survival(
    cultures: Cultures, growth: GrowthParameters, m: float, fitness: float | None, counts: Floats
) -> Floats:
    """Return P(Y ≥ count) for each of the positive `counts` under the Luria-Delbrück model, averaged over `cultures`.

    `m` is for a culture of the mean size. `fitness` replaces `cultures.fitness`, unless it is None or NaN.
    """
    if not 0 < m < np.inf:
        return np.full(len(counts), float(m > 0))
    culture_fitness = cultures.fitness if fitness is None or np.isnan(fitness) else np.full(len(cultures), fitness)
    parameters = np.column_stack([cultures.relative_size, cultures.plating, culture_fitness])
    distinct_parameters, multiplicities = np.unique(parameters, axis=0, return_counts=True)
    n_distinct = len(distinct_parameters)
    relative_size, plating, repeated_fitness = np.repeat(distinct_parameters, len(counts), axis=0).T
    distribution = LuriaDelbruck(plating, repeated_fitness, growth)
    results = distribution.compute_log_probability(np.tile(counts - 1, n_distinct), m * relative_size, EVENT_GREATER)
    return np.average(np.exp(results[VALUE_ROW]).reshape(n_distinct, -1), axis=0, weights=multiplicities)


def compute_induced_survival(cultures: Cultures, cv: float, counts: Floats) -> Floats:
    """Return P(Y ≥ count) for each of `counts` under induced mutation, averaged over `cultures`.

    The counts are then Poisson, or negative binomial if the cell number has a positive coefficient of variation `cv`.
    """
    means, multiplicities = np.unique(estimate_induced_means(cultures, cv), return_counts=True)
    survival = compute_nb_cdf(counts - 1, means[:, None], np.array(cv**2), upper=True)
    return np.average(survival, axis=0, weights=multiplicities)
