"""Descriptions of the parameters that several public functions share."""

from collections.abc import Callable
from string import Template
from typing import Any

_DESCRIPTIONS = {
    "ax": "The axes to draw on; by default those of a new figure.",
    "clip": 'The maximum absolute Pearson residual. `"auto"` is √n for n cells with counts, and None is no limit.',
    "copy": "Return an annotated copy, and do not modify the input.",
    "group": "The label of the group to show, for results computed with `groupby`; by default all groups.",
    "groupby": (
        "An `.obs` column whose groups are fitted separately. `.var` then gets only the total log-likelihood and the "
        "status; :func:`umifit.get.params` has the estimates."
    ),
    "key_added": "Replaces the model's name as the prefix of the stored keys, and is what `model=` then takes.",
    "layer": "The layer of raw counts; by default `X`.",
    "mask_obs": "The cells to use: a boolean array, or the name of a boolean `.obs` column. By default all.",
    "mask_var": (
        "The genes to use: a boolean array, or the name of a boolean `.var` column. Features that "
        '`var["feature_types"]` marks as other than genes are excluded, unless `size_factors` is given too.'
    ),
    "model": 'The key of a stored fit or mixture. By default `"nb"`, or else another fit that is not stale.',
    "n_jobs": "The number of threads; by default all cores. Results do not depend on it.",
    "rng": "A seed or a NumPy generator. The default is a fixed seed, so results are reproducible.",
    "size_factors": (
        "The `.obs` column of size factors, or None for equal ones. If the default column is absent, it is computed as "
        "by :func:`umifit.pp.size_factors` and stored."
    ),
}


def add_shared_docs[Function: Callable[..., Any]](function: Function) -> Function:
    """Replace each line `$name` in the docstring of `function` with the shared entry for the parameter `name`."""
    if function.__doc__ is not None:  # None under `python -OO`
        entries = {name: f"{name}\n    {description}" for name, description in _DESCRIPTIONS.items()}
        function.__doc__ = Template(function.__doc__).substitute(entries)
    return function
