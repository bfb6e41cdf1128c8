"""The simulation of mutant counts, clone by clone."""

import numpy as np

from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import iter_with_progress

from .distribution import LuriaDelbruck

type AnyGenerator = np.random.Generator | np.random.RandomState  # SciPy passes either

_CLONES_PER_BATCH = 2**20
_MAX_CLONES = 2e9  # about a minute of computation
_MAX_MUTANTS = 2.0**62  # the clones of fast-growing mutants can overflow a 64-bit integer


def sample_mutant_counts(m: Floats, distribution: LuriaDelbruck, rng: AnyGenerator) -> Ints:
    """Draw one colony count for each culture of `distribution`, given its expected number of mutations `m`.

    A mutation arises when the culture has a uniform fraction U of its final size, so its clone has mean size 1/x with
    x = U^fitness. A birth-death process with survival probability s is then alive with probability s / (1 − (1 − s) x),
    and its size is geometric with success probability x times that.
    """
    n_cultures = len(m)
    survival_probability = distribution.growth.survival_probability
    cv = distribution.growth.cv
    expected_clones = m.sum() / survival_probability
    if expected_clones > _MAX_CLONES:
        raise ValueError(
            f"The simulation would draw {expected_clones:.2g} clones, above the limit of {_MAX_CLONES:g}. "
            "Simulate fewer cultures, or lower m."
        )
    relative_size = rng.gamma(cv**-2, cv**2, n_cultures) if cv else 1.0
    clone_offsets = np.cumsum(np.r_[0, rng.poisson(m * relative_size / survival_probability)])
    mutant_cells = np.zeros(n_cultures)
    batch_starts = range(0, clone_offsets[-1], _CLONES_PER_BATCH)
    for start in iter_with_progress(iter(batch_starts), len(batch_starts), "Simulating"):
        clones_per_culture = np.diff(clone_offsets.clip(start, start + _CLONES_PER_BATCH))
        culture_index = np.repeat(np.arange(n_cultures), clones_per_culture)
        n_clones = len(culture_index)
        x = (1 - rng.random(n_clones)) ** distribution.fitness[culture_index]
        alive_probability = survival_probability / (1 - (1 - survival_probability) * x)
        with np.errstate(divide="ignore"):
            exponential_rate = -np.log1p(-np.minimum(alive_probability * x, 1))
            clone_sizes = 1 + np.floor(rng.standard_exponential(n_clones) / exponential_rate)
        is_alive = rng.random(n_clones) < alive_probability
        mutant_cells += np.bincount(culture_index, clone_sizes * is_alive, n_cultures)
    return rng.binomial(np.minimum(mutant_cells, _MAX_MUTANTS).astype(np.int64), distribution.plating)
