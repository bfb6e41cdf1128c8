"""Validation of the arguments that can be checked without the data."""

from numbers import Integral, Real
from typing import Literal, TypeGuard

import numpy as np

type ClipOption = Literal["auto"] | float | None


def validate_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise a ValueError that names the parameter `name` unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def validate_positive_integer(name: str, value: object) -> int:
    """Return `value` as an int, or raise a ValueError that names the parameter `name` unless it is an integer ≥ 1."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


def validate_fraction(name: str, value: object, description: str, *, allow_one: bool) -> float:
    """Return `value` as a float if it is in (0, 1), or in (0, 1] with `allow_one`.

    Otherwise raise a ValueError that names the parameter `name` and gives the `description` of its valid values.
    """
    if not (_is_real_number(value) and (0 < value < 1 or (allow_one and value == 1))):
        raise ValueError(f"{name} is {description}, not {value!r}.")
    return float(value)


def validate_dispersion(value: object) -> float:
    """Return a fixed dispersion as a float, or raise a ValueError unless it is finite and non-negative."""
    if not (_is_real_number(value) and 0 <= value < np.inf):
        raise ValueError(
            f"A fixed dispersion (φ in variance = μ + φμ²) must be a finite, non-negative number, not {value!r}."
        )
    return float(value)


def validate_clip(clip: ClipOption) -> float | None:
    """Return the maximum absolute residual that `clip` requests, or raise a ValueError if it is invalid.

    `clip=None` gives infinity. `clip="auto"` gives None, since that limit depends on the number of cells.
    """
    if clip is None:
        return np.inf
    if isinstance(clip, str) and clip == "auto":
        return None
    if not (_is_real_number(clip) and clip > 0):
        raise ValueError(f'clip must be "auto", None or a positive number, not {clip!r}.')
    return float(clip)


def _is_real_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is a Python or NumPy real number, and not a bool."""
    return isinstance(value, Real) and not isinstance(value, bool)
