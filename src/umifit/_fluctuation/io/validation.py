"""The valid ranges of the parameters of a fluctuation model, and the error messages for values outside them."""

from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from umifit._core.utils.arrays import Floats
from umifit._core.utils.validation import validate_choice
from umifit._fluctuation.distribution import (
    FITNESS_RANGE,
    MAX_CV,
    MAX_DEATH_PROBABILITY,
    MAX_MUTATIONS,
    MIN_PLATING,
    GrowthParameters,
)
from umifit._fluctuation.fit import ESTIMATION_METHODS, FluctuationSettings
from umifit._fluctuation.posterior import Prior

from .arguments import ESTIMATE_FITNESS, FitArguments

MAX_COLONIES = 2.0**63
_INTEGER_TOLERANCE = 1e-12  # relative; accepts rounding errors such as that of count / volume * volume
_MIN_NONZERO_CV = 1e-6  # a smaller coefficient of variation changes no digit of a result
_MIN_PLAUSIBLE_M = 1e-6  # a prior with all its mass below this is probably a prior for the rate


class _ParameterRange(NamedTuple):
    """The valid values of a parameter, with both bounds included."""

    minimum: float
    maximum: float
    description: str  # for error messages
    is_integer: bool = False


_PARAMETER_RANGES = {
    "m": _ParameterRange(0, MAX_MUTATIONS, "the expected number of mutations in a culture"),
    "mutants": _ParameterRange(0, MAX_COLONIES, "the number of colonies", is_integer=True),
    "plating": _ParameterRange(MIN_PLATING, 1, "the fraction of the culture that was plated"),
    "final_cells": _ParameterRange(1e-30, 1e30, "the number of cells in the whole culture"),
    "censor_at": _ParameterRange(1, np.inf, "the smallest count that is censored", is_integer=True),
    "fitness": _ParameterRange(*FITNESS_RANGE, "the mutants' growth rate over the wild type's"),
    "death": _ParameterRange(0, MAX_DEATH_PROBABILITY, "the probability that a cell dies rather than divides"),
    "cv": _ParameterRange(0, MAX_CV, "the coefficient of variation of the final cell number"),
}


def validate_parameter_range(
    name: str, values: ArrayLike, format_location: Callable[[int], str] | None = None
) -> Floats:
    """Return `values` as a float array, or raise `ValueError` if one is outside the range of the parameter `name`.

    NaN is accepted. For values from a table, `format_location` maps an index to the text that locates it in the error.
    """
    array = np.asarray(values, dtype=np.float64)
    valid_range = _PARAMETER_RANGES[name]
    if valid_range.is_integer:
        array = np.where(np.isclose(array, array.round(), rtol=_INTEGER_TOLERANCE, atol=0), array.round(), array)
    is_out_of_range = (array < valid_range.minimum) | (array > valid_range.maximum)
    is_invalid = is_out_of_range | (valid_range.is_integer & (array > np.floor(array)))
    if not is_invalid.any():
        return array
    index = int(is_invalid.argmax())
    value = array.flat[index]
    location = format_location(index) if format_location else ""
    default_hint = "Correct it, or leave it blank if it is unknown." if location else "Correct it."
    raise ValueError(
        f"{name}, {valid_range.description}, must be {_describe_range(name, value)}, but is {value:.10g}{location}. "
        f"{_format_unit_hint(name, value) or default_hint}"
    )


def _describe_range(name: str, value: float) -> str:
    """Return the requirement on the parameter `name` that the invalid `value` violates, such as "from 0.1 to 10"."""
    valid_range = _PARAMETER_RANGES[name]
    if name == "final_cells":
        return "a positive number"
    if valid_range.is_integer and value <= valid_range.maximum:
        return f"an integer of at least {valid_range.minimum:g}"
    return f"from {valid_range.minimum:g} to {valid_range.maximum:g}"


def _format_unit_hint(name: str, value: float) -> str | None:
    """Return a hint if the invalid `value` of `name` appears to be in another unit, such as percent; otherwise None."""
    if name == "plating" and 1 < value < np.inf:  # a dilution factor, or a percentage
        if value == 100:
            return "Did you mean 1 (100%) or 0.01?"
        if value == 10 or value > 100:
            return f"Did you mean {1 / value:.3g}?"
        return f"Did you mean {1 / value:.3g} (one part in {value:g}) or {value / 100:g} ({value:g}%)?"
    if name in {"death", "cv"} and 2 < value < 100:
        return f"Did you mean {value / 100:g}?"
    if name == "mutants" and 0 < value < MAX_COLONIES:
        return "Enter the colonies as counted, with no period between thousands, and pass the dilution as plating=."
    return None


def validate_scalar_parameter(name: str, value: object) -> float:
    """Return `value` as a float, or raise `ValueError` unless it is one number in the range of the parameter `name`."""
    if isinstance(value, bool) or not isinstance(value, Real) or value != value:
        raise ValueError(f"{name}, {_PARAMETER_RANGES[name].description}, must be a number, not {value!r}.")
    return float(validate_parameter_range(name, float(value)))


def build_growth_parameters(death: float, cv: float) -> GrowthParameters:
    """Validate `death` and `cv`, and return them as `GrowthParameters`. A negligible `cv` becomes 0."""
    cv = validate_scalar_parameter("cv", cv)
    death = validate_scalar_parameter("death", death)
    return GrowthParameters(death, cv if cv >= _MIN_NONZERO_CV else 0.0)


def build_fluctuation_settings(arguments: FitArguments) -> FluctuationSettings:
    """Validate the `arguments` that do not depend on the data, and return them as settings."""
    method = arguments.method
    validate_choice("method", method, ESTIMATION_METHODS)
    free_fitness = isinstance(arguments.fitness, str) and arguments.fitness == ESTIMATE_FITNESS
    if free_fitness and method != "ml":
        raise ValueError(
            f'fitness="{ESTIMATE_FITNESS}" requires method="ml", not method={method!r}. Use that method, or pass a '
            "known fitness."
        )
    if arguments.prior is not None:
        if method != "bayes":
            raise ValueError(f'method={method!r} would ignore the prior. Pass method="bayes" too.')
        _validate_prior(arguments.prior)
    growth = build_growth_parameters(arguments.death, arguments.cv)
    return FluctuationSettings(growth, free_fitness, method, arguments.prior)


def _validate_prior(prior: Prior) -> None:
    """Raise unless `prior` is a frozen continuous SciPy distribution of positive values with mass at a plausible m."""
    examples = "such as scipy.stats.lognorm(2, scale=5) or scipy.stats.loguniform(0.01, 1000)"
    if not hasattr(getattr(prior, "dist", None), "logpdf"):
        raise TypeError(f"prior must be a frozen continuous SciPy distribution of m, {examples}, not {prior!r}.")
    low, high = map(float, prior.support())
    if not (low >= 0 and prior.cdf(MAX_MUTATIONS) > prior.cdf(_MIN_PLAUSIBLE_M)):
        raise ValueError(
            f"prior must be a proper distribution of m, the positive number of mutations in a culture, {examples}; "
            f"its support is {(low, high)}. Multiply a prior for the rate by the final cell number."
        )
