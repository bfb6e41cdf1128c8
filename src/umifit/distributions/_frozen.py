"""The public constructors. Each imports its class when it is called, since `scipy.stats` is slow to import."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from umifit._core.utils.arrays import Floats
from umifit._fluctuation.io.validation import validate_parameter_range

type FrozenDistribution = Any  # SciPy's `rv_discrete_frozen`, which has no public name


def nb(mean: ArrayLike, dispersion: ArrayLike) -> FrozenDistribution:
    """Return the negative binomial distribution with variance mean + dispersion × mean².

    Parameters
    ----------
    mean
        The expected count.
    dispersion
        The dispersion φ. Results are accurate down to the Poisson distribution at 0.

    Examples
    --------
    >>> import umifit as uf
    >>> distribution = uf.distributions.nb(4, 0.5)
    >>> float(distribution.var()), round(float(distribution.pmf(8)), 5)
    (12.0, 0.03902)
    """
    from ._rv_discrete import NegativeBinomialDistribution

    mean = _validate_nonnegative_array("mean", mean)
    dispersion = _validate_nonnegative_array("dispersion", dispersion)
    return NegativeBinomialDistribution(name="nb")(mean, dispersion)


def telegraph(k_on: ArrayLike, k_off: ArrayLike, k_syn: ArrayLike) -> FrozenDistribution:
    """Return the stationary count distribution of a two-state promoter: Poisson(k_syn × p) with p ~ Beta(k_on, k_off).

    Parameters
    ----------
    k_on
        The rate at which the promoter switches on. All rates are per mRNA lifetime.
    k_off
        The rate at which the promoter switches off.
    k_syn
        The transcription rate while the promoter is on.

    Examples
    --------
    >>> import umifit as uf
    >>> distribution = uf.distributions.telegraph(1, 3, 20)
    >>> float(distribution.mean()), float(distribution.var())
    (5.0, 20.0)
    """
    from ._rv_discrete import TelegraphDistribution

    k_on = _validate_nonnegative_array("k_on", k_on)
    k_off = _validate_nonnegative_array("k_off", k_off)
    k_syn = _validate_nonnegative_array("k_syn", k_syn)
    if (k_on + k_off == 0).any():
        raise ValueError(
            "k_on and k_off are both 0, so there is no stationary distribution. Make one of them positive."
        )
    return TelegraphDistribution(name="telegraph")(k_on, k_off, k_syn)


def luria_delbruck(m: ArrayLike, plating: ArrayLike = 1, fitness: ArrayLike = 1) -> FrozenDistribution:
    """Return the distribution of the mutant colony count of one culture, in Lea and Coulson's model.

    Probabilities have a small relative error in both tails, and cost the same for any count above 128.

    Parameters
    ----------
    m
        The expected number of mutations in the whole culture.
    plating
        The fraction of the culture that is plated.
    fitness
        The mutants' growth rate over the wild type's, from 0.1 to 10. The mean is infinite if it is at least 1.

    Examples
    --------
    >>> import umifit as uf
    >>> distribution = uf.distributions.luria_delbruck(1)
    >>> distribution.pmf([0, 1, 2]).round(5).tolist(), round(float(distribution.sf(99)), 5)
    ([0.36788, 0.18394, 0.1073], 0.01042)
    """
    from ._rv_discrete import LuriaDelbruckDistribution

    m = validate_parameter_range("m", m)
    plating = validate_parameter_range("plating", plating)
    fitness = validate_parameter_range("fitness", fitness)
    return LuriaDelbruckDistribution(name="luria_delbruck")(m, plating, fitness)


def _validate_nonnegative_array(name: str, value: ArrayLike) -> Floats:
    """Return `value` as a float array, or raise `ValueError` naming `name` if an entry is negative or infinite."""
    values = np.asarray(value, dtype=np.float64)
    is_invalid = (values < 0) | np.isinf(values)  # NaN is accepted, as for a gene that was not fitted
    if is_invalid.any():
        raise ValueError(f"{name} must be finite and non-negative, not {values[is_invalid][0]:g}.")
    return values
