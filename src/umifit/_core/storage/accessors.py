"""anndata's accessors, such as `A.obs["donor"]`, converted to the names that the rest of the package takes."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from anndata.acc import AdAcc, AdRef, LayerAcc, LayerMapAcc, MapAcc, MetaAcc, MultiAcc, RefAcc

# A name, or an accessor. A type checker cannot see that `accept_accessors` leaves only names in a function's body, and
# `Any` lets it accept both the caller's accessor and the body's use of a string.
type Key = str | Any

_ACCESSOR_TYPES = AdRef | RefAcc | MapAcc | AdAcc
_BLOCK_SLOTS = ("layers", "obsm", "var", "mod")
# The slots that each argument can refer to, in the order in which a name is looked up.
_SLOTS_BY_ARGUMENT: dict[str, tuple[str, ...]] = {
    "layer": ("layers",),
    "batch_key": ("obs",),
    "by": ("obs",),
    "groupby": ("obs",),
    "key": ("obs",),
    "mask_obs": ("obs",),
    "mutants": ("obs",),
    "sample_key": ("obs",),
    "size_factors": ("obs",),
    "totals": ("obs",),
    "copies": ("var",),
    "half_life": ("var",),
    "mask_var": ("var",),
    "censor_at": ("obs", "var"),
    "final_cells": ("obs", "var"),
    "fitness": ("obs", "var"),
    "plating": ("obs", "var"),
    "contrast": ("obs", "layers"),
    "block": _BLOCK_SLOTS,
    "blocks": _BLOCK_SLOTS,
}
# The arguments of the mixture that can be a dict from block to setting.
_PER_BLOCK_ARGUMENTS = frozenset({"block_weights", "dispersion", "likelihood", "mask_var", "size_factors"})


def accept_accessors[**Parameters, Result](
    **option_names: Collection[str],
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Return a decorator that lets a public function take an accessor in place of a column or layer name.

    `option_names` lists, by argument, the strings that select an option and therefore cannot name a column.
    """

    def wrap_function(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """Wrap `function`, whose first parameter is the AnnData or MuData."""
        parameter_names = list(inspect.signature(function).parameters)

        @wraps(function)
        def call_with_names(*args: Any, **kwargs: Any) -> Result:
            """Replace the accessors among the arguments with names, and call `function`."""
            data = args[0] if args else kwargs.get(parameter_names[0])

            def resolve_argument(argument: str, value: object) -> Any:
                return resolve_accessors(data, argument, value, option_names.get(argument, ()))

            positional = [*map(resolve_argument, parameter_names, args, strict=False), *args[len(parameter_names) :]]
            keywords = {name: resolve_argument(name, value) for name, value in kwargs.items()}
            return function(*positional, **keywords)

        return call_with_names

    return wrap_function


def resolve_accessors(data: object, argument: str, value: object, option_names: Collection[str] = ()) -> Any:
    """Return `value`, passed for the parameter `argument`, with each accessor into `data` replaced by its name.

    Lists, tuples and dicts by block are converted recursively. `option_names` are the strings that select an option of
    `argument`; an accessor with such a name raises a ValueError.
    """
    if isinstance(value, dict) and argument in _PER_BLOCK_ARGUMENTS:
        return {
            resolve_accessors(data, "block", block): resolve_accessors(data, argument, setting, option_names)
            for block, setting in value.items()
        }
    if argument not in _SLOTS_BY_ARGUMENT:
        return value
    if isinstance(value, _ACCESSOR_TYPES):
        return _get_accessor_name(data, argument, value, option_names)
    if isinstance(value, list | tuple) and any(isinstance(item, _ACCESSOR_TYPES) for item in value):
        return type(value)(resolve_accessors(data, argument, item, option_names) for item in value)
    return value


def _get_accessor_name(data: object, argument: str, accessor: object, option_names: Collection[str]) -> str | None:
    """Return the value of `argument` that selects the same element of `data` as `accessor`.

    `X` is `"X"` as a block and None as a layer. Raise if `argument` cannot refer to the accessor's slot, or if the name
    would instead select one of `option_names` or an entry of a slot that is searched earlier.
    """
    if argument == "contrast" and isinstance(accessor, LayerMapAcc):
        return "layers"
    slots = _SLOTS_BY_ARGUMENT[argument]
    slot, name = _parse_accessor(accessor)
    if slot not in slots:
        examples = " or ".join(f'A.{allowed}["name"]' for allowed in slots)
        raise TypeError(f"{argument}={accessor!r} is not supported. Pass a name, or an accessor such as {examples}.")
    if name is None:
        return "X" if slots == _BLOCK_SLOTS else None
    if name in option_names:
        raise ValueError(f"{argument}={accessor!r} has the name of the option {argument}={name!r}. Rename the column.")
    if argument == "contrast" or slot == "mod":  # their names are never looked up in another slot
        return name
    for earlier_slot in slots[: slots.index(slot)]:
        if name in getattr(data, earlier_slot, ()):
            raise ValueError(f"{argument}={accessor!r} has the same name as an entry of .{earlier_slot}. Rename one.")
    return name


def _parse_accessor(accessor: object) -> tuple[str | None, str | None]:
    """Return the slot and the name that `accessor` refers to. The name of `X` is None; if unsupported, both are."""
    match accessor:
        case AdRef(MetaAcc(scope=None, dim=dimension), str(column)):
            return dimension, column
        case LayerAcc(scope=None, k=layer):
            return "layers", layer
        case AdRef(LayerAcc(scope=None, k=layer), (slice(), slice())):
            return "layers", layer
        case MultiAcc(scope=None, dim="obs", k=key):
            return "obsm", key
        case AdAcc() if isinstance(modality := getattr(accessor, "mod", None), str):  # mudata is optional
            return "mod", modality
    return None, None
