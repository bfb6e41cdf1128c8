"""Simulated fluctuation assays."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from umifit._core.utils.arrays import Floats, Seed, create_rng
from umifit._core.utils.validation import validate_positive_integer
from umifit._docs import add_shared_docs
from umifit._fluctuation.distribution import LuriaDelbruck
from umifit._fluctuation.io import keys
from umifit._fluctuation.io.validation import build_growth_parameters, validate_parameter_range
from umifit._fluctuation.sampling import sample_mutant_counts


@add_shared_docs
def simulate_fluctuation(
    n_cultures: int = 30,
    m: ArrayLike = 4.0,
    *,
    plating: ArrayLike = 1.0,
    final_cells: ArrayLike = 1e9,
    censor_at: ArrayLike | None = None,
    fitness: ArrayLike = 1.0,
    death: float = 0.0,
    cv: float = 0.0,
    rng: Seed = None,
) -> pd.DataFrame:
    """Simulate a fluctuation assay clone by clone, as a table that :func:`umifit.tl.fit_fluctuation` reads.

    Parameters
    ----------
    n_cultures
        The number of rows.
    m
        The expected number of mutations in a culture of the mean size. This and the next four take a number or a value
        for each culture.
    plating
        The fraction of each culture that is plated.
    final_cells
        The final number of cells in each whole culture, to which its number of mutations is proportional.
    censor_at
        The censoring threshold, at which counts are capped; by default there is none.
    fitness
        The mutants' growth rate over the wild type's, from 0.1 to 10.
    death
        The probability that a cell dies rather than divides. `m` then counts the mutations whose clones would never
        become extinct.
    cv
        The coefficient of variation of the final cell number about `final_cells`.
    $rng

    Returns
    -------
    A row for each culture, with the columns `culture`, `mutants`, `plating`, `final_cells`, `censor_at` if given, and
    the true parameters `true_m`, `true_rate` and `true_fitness`.

    Examples
    --------
    >>> import umifit as uf
    >>> assay = uf.datasets.simulate_fluctuation(500, m=20, plating=0.1)
    >>> round(uf.tl.fit_fluctuation(assay)["m"][0], -1).item()
    20.0
    """
    validate_positive_integer("n_cultures", n_cultures)
    cell_numbers = _broadcast_parameter("final_cells", final_cells, n_cultures)
    true_m = _broadcast_parameter("m", m, n_cultures)
    distribution = LuriaDelbruck(
        plating=_broadcast_parameter("plating", plating, n_cultures),
        fitness=_broadcast_parameter("fitness", fitness, n_cultures),
        growth=build_growth_parameters(death, cv),
    )
    thresholds = None if censor_at is None else _broadcast_parameter("censor_at", censor_at, n_cultures)

    counts = sample_mutant_counts(true_m * cell_numbers / cell_numbers.mean(), distribution, create_rng(rng))
    table: dict[str, np.ndarray] = {
        keys.CULTURE_COLUMN: np.arange(1, n_cultures + 1),
        keys.MUTANTS_COLUMN: counts,
        keys.PLATING_COLUMN: distribution.plating,
        keys.FINAL_CELLS_COLUMN: cell_numbers,
    }
    if thresholds is not None:
        table[keys.MUTANTS_COLUMN] = np.minimum(counts, thresholds).astype(np.int64)
        table[keys.CENSOR_AT_COLUMN] = thresholds
    table |= {"true_m": true_m, "true_rate": true_m / cell_numbers.mean(), "true_fitness": distribution.fitness}
    return pd.DataFrame(table)


def _broadcast_parameter(name: str, value: ArrayLike, n_cultures: int) -> Floats:
    """Validate `value` for the parameter `name`, and return it with shape (`n_cultures`,). NaN raises `ValueError`."""
    values = validate_parameter_range(name, value)
    if values.shape not in {(), (n_cultures,)} or np.isnan(values).any():
        raise ValueError(f"{name} must be one number or {n_cultures:,} of them (n_cultures), with none missing.")
    return np.full(n_cultures, values)
