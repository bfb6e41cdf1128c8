"""The arguments that take either one value for all blocks or a dict by block, and their validation."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from umifit._core.storage import keys
from umifit._core.storage.columns import Mask
from umifit._core.utils.arrays import Floats
from umifit._core.utils.messages import format_suggestion
from umifit._core.utils.validation import validate_choice, validate_dispersion
from umifit._mixture.components import DispersionMode

type PerBlock[Value] = Value | Mapping[str, Value]

DEFAULT_LIKELIHOOD = "nb"
DEFAULT_DISPERSION_MODE = "gene"


@dataclass(frozen=True)
class BlockSettings:
    """The user's arguments. A block that a dict omits gets the default."""

    likelihood: PerBlock[str] = DEFAULT_LIKELIHOOD
    dispersion: PerBlock[object] = DEFAULT_DISPERSION_MODE  # `resolve_dispersion_mode` checks its type
    size_factors: PerBlock[str | None] = keys.SIZE_FACTORS_KEY
    mask_var: PerBlock[Mask] = None

    def validate_block_names(self, block_names: list[str]) -> None:
        """Raise a KeyError if any argument is a dict with a key that is not in `block_names`."""
        for argument, value in vars(self).items():
            _validate_dict_keys(argument, value, block_names)

    def get_likelihood(self, block_name: str) -> str:
        """Return the block's `likelihood` argument."""
        return _get_block_value(self.likelihood, block_name, DEFAULT_LIKELIHOOD)

    def get_size_factors(self, block_name: str) -> str | None:
        """Return the block's `size_factors` argument: an `.obs` column, or None for equal size factors."""
        return _get_block_value(self.size_factors, block_name, keys.SIZE_FACTORS_KEY)

    def get_mask_var(self, block_name: str) -> Mask:
        """Return the block's `mask_var` argument."""
        return _get_block_value(self.mask_var, block_name, None)

    def resolve_dispersion_mode(self, block_name: str) -> DispersionMode:
        """Validate the block's `likelihood` and `dispersion`, and return its dispersion mode: 0 for Poisson."""
        likelihood = self.get_likelihood(block_name)
        dispersion = _get_block_value(self.dispersion, block_name, DEFAULT_DISPERSION_MODE)
        validate_choice("likelihood", likelihood, ("poisson", "nb", "gaussian"))
        if isinstance(dispersion, str):
            validate_choice("dispersion", dispersion, ("gene", "shared", "cluster"))
        mode = dispersion if isinstance(dispersion, str) else validate_dispersion(dispersion)
        if mode == 0 and likelihood == "gaussian":
            raise ValueError(f"dispersion is the variance of the Gaussian block {block_name!r}, and must be above 0.")
        return 0.0 if likelihood == "poisson" else mode


def resolve_block_weights(block_weights: Mapping[str, float] | None, block_names: list[str]) -> Floats:
    """Validate `block_weights`, and return them in the order of `block_names`, with 1 for each omitted block."""
    _validate_dict_keys("block_weights", block_weights, block_names)
    if block_weights is None:
        return np.ones(len(block_names))
    values = (
        [block_weights.get(name, 1) for name in block_names] if isinstance(block_weights, Mapping) else block_weights
    )
    weights = np.array(values, np.float64)
    if weights.shape != (len(block_names),) or not is_finite_and_nonnegative(weights) or not weights.any():
        raise ValueError(
            f"block_weights must map blocks to finite, non-negative numbers, not all 0, but it is {block_weights!r}."
        )
    return weights


def is_finite_and_nonnegative(values: Floats) -> bool:
    """Return whether all `values` are finite and at least 0."""
    return bool((np.isfinite(values) & (values >= 0)).all())


def _get_block_value[Value](argument: Value | Mapping[str, Value], block_name: str, default: Value) -> Value:
    """Return the entry for `block_name`, or else `default`, if `argument` is a dict; otherwise `argument` itself."""
    return argument.get(block_name, default) if isinstance(argument, Mapping) else argument


def _validate_dict_keys(argument: str, value: object, block_names: list[str]) -> None:
    """Raise a KeyError that names `argument` if `value` is a dict with a key that is not in `block_names`."""
    if not isinstance(value, Mapping):
        return
    for name in value:
        if name not in block_names:
            raise KeyError(f"{argument} names {name!r}, which is not a block. {format_suggestion(name, block_names)}")
