"""Simulated counts of one population, under the negative binomial and the telegraph model."""

from typing import Literal

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike

from umifit._bursting import gillespie
from umifit._core.utils.arrays import Ints, Seed, create_rng
from umifit._core.utils.validation import validate_choice
from umifit._docs import add_shared_docs

from ._sampling import (
    broadcast_nonnegative_values,
    build_simulated_anndata,
    check_positive_sizes,
    resolve_or_sample_exposures,
    sample_default_means,
    sample_gamma_poisson,
)


@add_shared_docs
def simulate_nb(
    n_cells: int = 1000,
    n_genes: int = 200,
    *,
    mean: ArrayLike | None = None,
    dispersion: ArrayLike = 0.2,
    size_factors: ArrayLike | None = None,
    depth_sd: float = 0.4,
    rng: Seed = None,
) -> AnnData:
    """Simulate negative binomial counts.

    The true values are in `var["true_mean"]`, `var["true_dispersion"]` and `obs["size_factors"]`.

    Parameters
    ----------
    n_cells, n_genes
        The numbers of cells and genes.
    mean
        The mean count at size factor 1, for all genes or for each; by default log-uniform from 0.05 to 20.
    dispersion
        φ in variance = μ + φμ², for all genes or for each; 0 gives Poisson counts.
    size_factors
        The size factor of all cells or of each cell; by default log-normal, scaled to mean 1.
    depth_sd
        The standard deviation of the logarithms of the default size factors.
    $rng

    Examples
    --------
    >>> import umifit as uf
    >>> uf.datasets.simulate_nb(100, 2, mean=[1, 10]).var["true_mean"].tolist()
    [1.0, 10.0]
    """
    check_positive_sizes(n_cells=n_cells, n_genes=n_genes)
    rng = create_rng(rng)
    if mean is None:
        mean = sample_default_means(n_genes, rng)
    means = broadcast_nonnegative_values("mean", mean, n_genes)
    dispersions = broadcast_nonnegative_values("dispersion", dispersion, n_genes)
    exposure = resolve_or_sample_exposures(size_factors, depth_sd, n_cells, rng)

    def sample_counts(cells: slice) -> Ints:
        return sample_gamma_poisson(exposure[cells, None] * means, dispersions, rng)

    return build_simulated_anndata(sample_counts, exposure, {"mean": means, "dispersion": dispersions})


@add_shared_docs
def simulate_telegraph(
    n_cells: int = 1000,
    n_genes: int = 20,
    *,
    k_on: ArrayLike = 1.0,
    k_off: ArrayLike = 3.0,
    k_syn: ArrayLike = 40.0,
    method: Literal["stationary", "gillespie"] = "stationary",
    size_factors: ArrayLike | None = None,
    depth_sd: float = 0.4,
    rng: Seed = None,
) -> AnnData:
    """Simulate counts from the telegraph model of a two-state promoter.

    The true values are in `obs["size_factors"]` and in the `.var` columns `true_k_on`, `true_k_off`, `true_k_syn`,
    `true_mean`, `true_burst_frequency` and `true_burst_size`.

    Parameters
    ----------
    n_cells, n_genes
        The numbers of cells and genes.
    k_on, k_off, k_syn
        The positive rates of activation, inactivation and transcription per mRNA lifetime, for all genes or for each.
        A cell's size factor multiplies `k_syn`.
    method
        `"stationary"` draws from the Poisson-beta distribution. `"gillespie"` simulates every reaction for 25 lifetimes
        without using that distribution, in time proportional to the rates.
    size_factors
        The size factor of all cells or of each cell; by default log-normal, scaled to mean 1.
    depth_sd
        The standard deviation of the logarithms of the default size factors.
    $rng

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_telegraph(2000, 1, k_on=1, k_off=3, k_syn=40, method="gillespie")
    >>> round(float(adata.X.mean()))
    10
    """
    validate_choice("method", method, ("stationary", "gillespie"))
    check_positive_sizes(n_cells=n_cells, n_genes=n_genes)
    rng = create_rng(rng)
    on_rates = broadcast_nonnegative_values("k_on", k_on, n_genes)
    off_rates = broadcast_nonnegative_values("k_off", k_off, n_genes)
    synthesis_rates = broadcast_nonnegative_values("k_syn", k_syn, n_genes)
    if not (on_rates.all() and off_rates.all()):
        raise ValueError(
            "k_on and k_off must be positive, not 0. For a gene that is always on, use simulate_nb(dispersion=0)."
        )
    exposure = resolve_or_sample_exposures(size_factors, depth_sd, n_cells, rng)

    def sample_counts(cells: slice) -> Ints:
        """Draw the counts (cells × genes) of a slice of cells by `method`."""
        on, off, synthesis = np.broadcast_arrays(on_rates, off_rates, exposure[cells, None] * synthesis_rates)
        if method == "gillespie":
            counts = gillespie.simulate_gillespie_counts(on.ravel(), off.ravel(), synthesis.ravel(), rng)
            return counts.reshape(-1, n_genes)
        return rng.poisson(synthesis * rng.beta(on, off))

    true_parameters = {
        "k_on": on_rates,
        "k_off": off_rates,
        "k_syn": synthesis_rates,
        "mean": synthesis_rates * on_rates / (on_rates + off_rates),
        "burst_frequency": on_rates,
        "burst_size": synthesis_rates / off_rates,
    }
    return build_simulated_anndata(sample_counts, exposure, true_parameters)
