"""Stochastic simulation of the telegraph model, as an independent check on its stationary distribution."""

import numpy as np

from umifit._core.numerics.jit import kernel
from umifit._core.utils.arrays import Bools, Floats, Ints

# The simulated time, in mRNA lifetimes. A molecule from before the start would survive it with probability 1e-11.
SIMULATED_LIFETIMES = 25.0
_DRAWS_PER_BATCH = 2**20

# The columns of the array of rates.
_K_ON = 0
_K_OFF = 1
_K_SYN = 2


def simulate_gillespie_counts(k_on: Floats, k_off: Floats, k_syn: Floats, rng: np.random.Generator) -> Ints:
    """Simulate one steady-state mRNA count for each element of the 1-D rate arrays, by Gillespie's direct method.

    The rates are relative to the mRNA degradation rate, which is 1.
    """
    counts = np.zeros(len(k_on), dtype=np.int64)
    # Draw the initial state from the stationary distribution, to which a slow promoter would not converge in time.
    is_active = rng.random(len(k_on)) * (k_on + k_off) < k_on
    rates = np.column_stack([k_on, k_off, k_syn])
    index = 0
    time = 0.0
    while index < len(counts):
        exponential_draws = rng.standard_exponential(_DRAWS_PER_BATCH)
        uniform_draws = rng.random(_DRAWS_PER_BATCH)
        index, time = _simulate_reactions(rates, is_active, counts, index, time, exponential_draws, uniform_draws)
    return counts


@kernel
def _simulate_reactions(
    rates: Floats,
    is_active: Bools,
    counts: Ints,
    index: int,
    time: float,
    exponential_draws: Floats,
    uniform_draws: Floats,
) -> tuple[int, float]:
    """Resume trajectory `index` at `time`, and simulate it and the next ones until they or the draws are exhausted.

    `rates` is trajectories × (k_on, k_off, k_syn). Each reaction consumes one exponential draw for its waiting time and
    one uniform draw for its type. Update each trajectory's promoter state `is_active` and its mRNA count `counts` in
    place, and return the index and the time at which to resume.
    """
    for draw in range(len(exponential_draws)):
        if is_active[index]:
            switching_rate = rates[index, _K_OFF]
            synthesis_rate = rates[index, _K_SYN]
        else:
            switching_rate = rates[index, _K_ON]
            synthesis_rate = 0.0
        total_rate = switching_rate + synthesis_rate + counts[index]
        if exponential_draws[draw] >= (SIMULATED_LIFETIMES - time) * total_rate:
            index += 1
            time = 0.0
            if index == len(counts):
                break
            continue
        time += exponential_draws[draw] / total_rate
        selector = uniform_draws[draw] * total_rate
        if selector < switching_rate:
            is_active[index] = not is_active[index]
        elif selector < switching_rate + synthesis_rate:
            counts[index] += 1
        else:
            counts[index] -= 1
    return index, time
