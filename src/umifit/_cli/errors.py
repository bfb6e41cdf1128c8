"""Error messages: one line each, in terms of the command's options."""

from collections.abc import Iterable

from umifit._core.utils.messages import format_truncated_list

_MAX_LISTED_NAMES = 8
_OPTIONS_BY_ARGUMENT = {
    "size_factors=None": "--equal-exposures",
    "mask_obs": "--cell-type",
    "groupby=": "--cell-type ",
    "layer=": "--layer ",
    "adata.obs[": ".obs[",
    "adata.var[": ".var[",
    "adata.uns[": ".uns[",
    "adata.layers[": ".layers[",
    "adata.X": "X",
}


class CommandError(Exception):
    """A failure whose message already names its cause and remedy in command-line terms."""


def describe_error(error: Exception) -> str:
    """Return the message of `error` on one line, with options for the library's argument names."""
    if isinstance(error, MemoryError):
        return "Out of memory. Convert the input to h5ad or Zarr, which are streamed, or use fewer cells."
    # str() of a KeyError is the repr of its message.
    message = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    if not isinstance(error, CommandError):
        for argument, option in _OPTIONS_BY_ARGUMENT.items():
            message = message.replace(argument, option)
    return " ".join(message.splitlines()) or type(error).__name__


def format_names(names: Iterable[object]) -> str:
    """List the first few `names`, quoted, and the number of the others."""
    return format_truncated_list(list(names), _MAX_LISTED_NAMES) or "none"
