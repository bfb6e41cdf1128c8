"""The argument checks and sampling steps that the simulations of counts share."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from scipy import sparse

from umifit._core.storage import keys
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import iter_with_progress, split_by_cost
from umifit._core.utils.validation import validate_positive_integer

_SIMULATION_CHUNK_ENTRIES = 2**22  # bounds the memory of the dense intermediate arrays
_FLOAT32_INTEGER_LIMIT = 2**24  # float32 represents every integer below this exactly


def check_positive_sizes(**sizes: int) -> None:
    """Raise a ValueError that names the first keyword argument that is not a positive integer."""
    for argument, size in sizes.items():
        validate_positive_integer(argument, size)


def sample_default_means(n_genes: int, rng: np.random.Generator) -> Floats:
    """Draw a mean count for each gene, log-uniformly from 0.05 to 20."""
    return 0.05 * 400 ** rng.random(n_genes)


def broadcast_nonnegative_values(argument: str, values: ArrayLike, length: int) -> Floats:
    """Return `values`, one number or `length` of them, as a new float array of that length.

    Raise a ValueError that cites `argument` for any other shape, or for a negative or non-finite value.
    """
    array = np.asarray(values, dtype=np.float64)
    if array.shape not in {(), (length,)} or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{argument} must be one number or {length:,} numbers, all finite and non-negative.")
    return np.full(length, array)


def resolve_or_sample_exposures(
    size_factors: ArrayLike | None, depth_sd: float, n_cells: int, rng: np.random.Generator
) -> Floats:
    """Return each cell's exposure: `size_factors`, or if None log-normal draws of log-scale SD `depth_sd`, mean 1."""
    if size_factors is not None:
        return broadcast_nonnegative_values("size_factors", size_factors, n_cells)
    exposure = rng.lognormal(0, broadcast_nonnegative_values("depth_sd", depth_sd, n_cells))
    return exposure / exposure.mean()


def sample_gamma_poisson(mean: Floats, dispersion: Floats, rng: np.random.Generator) -> Ints:
    """Draw negative binomial counts from `mean` (cells × genes), which is overwritten, and each gene's `dispersion`."""
    is_overdispersed = dispersion > 0
    scale = dispersion[is_overdispersed]
    mean[:, is_overdispersed] *= rng.gamma(1 / scale, scale, (len(mean), len(scale)))
    return rng.poisson(mean)


def build_simulated_anndata(
    sample_counts: Callable[[slice], Ints], exposure: Floats, true_parameters: dict[str, Floats]
) -> AnnData:
    """Return an AnnData of CSR counts, with `exposure` as its size factors and `true_parameters` as `var["true_*"]`.

    `sample_counts` draws the dense counts (cells × genes) of a slice of cells. It is called on one chunk at a time, so
    that the full matrix is never dense.
    """
    var = pd.DataFrame({f"true_{name}": values for name, values in true_parameters.items()})
    var = var.rename(index="gene_{}".format)
    obs = pd.DataFrame({keys.SIZE_FACTORS_KEY: exposure}).rename(index="cell_{}".format)
    cell_slices = split_by_cost(np.full(len(obs), float(len(var))), _SIMULATION_CHUNK_ENTRIES)
    chunks = (sparse.csr_matrix(sample_counts(cells)) for cells in cell_slices)
    counts = sparse.vstack(list(iter_with_progress(chunks, len(cell_slices), "Simulating")), format="csr")
    dtype = np.float32 if counts.max() < _FLOAT32_INTEGER_LIMIT else np.float64
    return AnnData(counts.astype(dtype), obs=obs, var=var)
