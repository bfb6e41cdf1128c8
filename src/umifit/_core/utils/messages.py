"""Warnings, and parts of error messages."""

import os
import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib import resources

import numpy as np
import pandas as pd


def warn_caller(message: str) -> None:
    """Issue a UserWarning that is attributed to the first caller outside this package."""
    warnings.warn(message, skip_file_prefixes=(f"{resources.files('umifit')}{os.sep}",))


def format_truncated_list(names: Sequence[object] | np.ndarray | pd.Index, max_names: int = 5) -> str:
    """Join the first `max_names` names in quotes and count the rest, as in `'a', 'b' and 3 more`."""
    text = ", ".join(repr(str(name)) for name in names[:max_names])
    return text if len(names) <= max_names else f"{text} and {len(names) - max_names:,} more"


def format_suggestion(name: object, options: Iterable[object]) -> str:
    """Return a sentence for an error about an unknown `name`: the closest of `options`, or else a list of them."""
    option_names = [str(option) for option in options]
    if not option_names:
        return "There are none."
    # Case is ignored, since gene symbols differ by case between species: Cd4 in mouse is CD4 in human.
    by_lowercase = {option.lower(): option for option in option_names}
    if matches := get_close_matches(str(name).lower(), by_lowercase, n=1):
        return f"Did you mean {by_lowercase[matches[0]]!r}?"
    return f"Choose from {format_truncated_list(option_names)}."
