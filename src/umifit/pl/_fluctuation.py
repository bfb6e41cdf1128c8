"""Plots of fluctuation assays: the survival function of one assay's counts, and the mutation rates of several."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.storage.accessors import accept_accessors
from umifit._core.utils.arrays import Floats
from umifit._core.utils.messages import format_truncated_list
from umifit._core.utils.validation import validate_choice
from umifit._docs import add_shared_docs
from umifit._fluctuation.cultures import Cultures
from umifit._fluctuation.distribution import GrowthParameters
from umifit._fluctuation.induced_mutation import N_BOOTSTRAP_DRAWS
from umifit._fluctuation.io import keys
from umifit._fluctuation.io.arguments import EQUAL_FINAL_CELLS, ESTIMATE_FITNESS, AssayInput, FitArguments
from umifit._fluctuation.io.assay_fits import fit_assays
from umifit._fluctuation.io.results_table import find_group_indices, format_result_names
from umifit._fluctuation.io.storage import merge_stored_arguments
from umifit._fluctuation.survival import (
    compute_empirical_survival,
    compute_induced_survival,
    compute_luria_delbruck_survival,
)

from . import _utils

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_N_CURVE_POINTS = 120
_N_POISSON_CURVE_POINTS = 8 * _N_CURVE_POINTS  # that curve is much steeper
_MAX_FIGURE_ROWS = 100  # a new figure gets taller with the number of assays, up to this many
_MIN_POSITIVE_PROBABILITY = 1e-300  # replaces 0 before a logarithm is taken


@accept_accessors(final_cells=[EQUAL_FINAL_CELLS], fitness=[ESTIMATE_FITNESS])
@add_shared_docs
def fluctuation(
    data: AssayInput,
    kind: str | None = None,
    *,
    group: object = None,
    key: str = keys.FLUCTUATION_FIT_KEY,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot one assay's counts against the fitted Luria-Delbrück and Poisson distributions, or several assays' rates.

    Parameters
    ----------
    data
        The input of :func:`umifit.tl.fit_fluctuation`, which is fitted for the plot. Rates can also be drawn from the
        table that it returns.
    kind
        `"tail"`, the default for one assay, draws the fraction of cultures with at least each count. `"rates"` draws
        each assay's rate with its interval, or m if no assay has cell numbers.
    group
        The label of the one assay to show, or a tuple of labels if it has several.
    key
        For an AnnData, the key of the stored fit whose arguments are reused.
    $ax
    **options
        Arguments of :func:`umifit.tl.fit_fluctuation` other than `key_added`. They override the stored ones.

    Examples
    --------
    >>> import umifit as uf
    >>> assay = uf.datasets.simulate_fluctuation(50, m=5)
    >>> tail = uf.pl.fluctuation(assay)
    >>> rates = uf.pl.fluctuation(uf.tl.fit_fluctuation(assay))
    """
    if kind is not None:
        validate_choice("kind", kind, ("tail", "rates"))
    if isinstance(data, pd.DataFrame) and {"m", "m_low", "m_high", "rate"} <= set(data.columns):
        if kind == "tail" or options:
            raise ValueError(
                'data is a table of results and holds no counts, so it supports only kind="rates", with no fitting '
                "options. Pass the assay's counts."
            )
        return _draw_mutation_rates(data.iloc[find_group_indices(format_result_names(data), group)], ax)
    if isinstance(data, AnnData):
        options = merge_stored_arguments(data, key, options)
    fits = fit_assays(data, FitArguments.from_options(options), group)
    names = format_result_names(fits.table)
    if kind == "rates" or (kind is None and len(names) > 1):
        return _draw_mutation_rates(fits.table, ax)
    if len(names) > 1:
        raise ValueError(f'kind="tail" shows one assay. Pass group=, one of {format_truncated_list(names)}.')
    return _draw_survival_curves(fits.assays[0], fits.settings.growth, fits.table.iloc[0], names[0], ax)


def _draw_survival_curves(
    cultures: Cultures, growth: GrowthParameters, fit: pd.Series, assay_name: str, ax: Axes | None
) -> Axes:
    """Draw the observed and the two fitted P(Y ≥ count) of one assay on log axes. `fit` is its row of the results."""
    if np.isnan(fit["poisson_pvalue"]):
        raise ValueError(
            f"The assay was not fitted (status {fit['status']!r}), so it cannot be drawn. Correct its input data."
        )
    ax = _utils.get_axes(ax)
    ax.set(xscale="log", yscale="log")
    floor = min(0.3 / len(cultures), 0.03)  # the smallest probability that is drawn
    min_count = max(float(cultures.counts.min()) / 2, 1)
    max_count = max(2 * float(cultures.counts.max()), 10)

    grid = _build_count_grid(min_count, max_count, _N_CURVE_POINTS)
    _draw_luria_delbruck_curve(ax, cultures, growth, fit, grid, floor)
    if cultures.counts.any():
        grid = _build_count_grid(min_count, max_count, _N_POISSON_CURVE_POINTS)
        _draw_poisson_curve(ax, cultures, growth.cv, fit["poisson_pvalue"], grid, floor)
    counts, survival, is_censored = compute_empirical_survival(cultures)
    for mask, marker, size, label in ((~is_censored, "o", 3.5, "observed"), (is_censored, ">", 5.5, "censored")):
        if mask.any():
            ax.plot(counts[mask], survival[mask], marker, color="black", markersize=size, label=label)

    ax.set(xlim=(min_count / 1.15, max_count), ylim=(floor**1.5, 1.25))  # leaves space for the legend below the floor
    title = f"{len(cultures):,} cultures, {np.sum(cultures.counts == 0):,} with no mutants"
    if assay_name:
        title = f"{assay_name}: {title}"
    return _utils.label_axes(ax, title, "Mutant colonies", "Fraction of cultures with at least as many", "lower left")


def _build_count_grid(min_count: float, max_count: float, n_points: int) -> Floats:
    """Return up to `n_points` distinct integer counts from `min_count` to `max_count`, evenly spaced on a log axis."""
    return np.unique(np.geomspace(min_count, max_count, n_points).round())


def _draw_luria_delbruck_curve(
    ax: Axes, cultures: Cultures, growth: GrowthParameters, fit: pd.Series, counts: Floats, floor: float
) -> None:
    """Draw the Luria-Delbrück P(Y ≥ `counts`) of the results row `fit`, down to the probability `floor`.

    Unless fitness was estimated, a band shows the curves at the endpoints of the interval of m.
    """
    estimated_fitness = fit["fitness"] if "fitness_low" in fit else None

    def compute_survival(m: float) -> Floats:
        """Return P(Y ≥ `counts`) at `m`."""
        return compute_luria_delbruck_survival(cultures, growth, m, estimated_fitness, counts)

    if np.isfinite([fit["m_low"], fit["m_high"]]).any() and not np.isfinite(fit.get("fitness_low", np.nan)):
        low = compute_survival(fit["m_low"]).clip(floor)
        high = compute_survival(fit["m_high"]).clip(floor)
        label = f"95% interval of m: {_format_compact_number(fit['m_low'])} to {_format_compact_number(fit['m_high'])}"
        ax.fill_between(counts, low, high, color=_utils.SKY_BLUE, alpha=0.35, linewidth=0, label=label)
    if 0 < fit["m"] < np.inf:
        label = f"Luria-Delbrück, m = {_format_compact_number(fit['m'])}"
        if abs(fit["fitness"] - 1) > 0:  # false for NaN
            label += f", fitness {fit['fitness']:.2g}"
        ax.plot(*_truncate_curve_at_floor(floor, counts, compute_survival(fit["m"])), color=_utils.BLUE, label=label)


def _draw_poisson_curve(ax: Axes, cultures: Cultures, cv: float, pvalue: float, counts: Floats, floor: float) -> None:
    """Draw P(Y ≥ `counts`) under induced mutation down to the probability `floor`, labeled with the test's `pvalue`."""
    model_name = "Poisson with variable cell number" if cv > 0 else "Poisson"
    relation = "≤" if pvalue <= 1 / (N_BOOTSTRAP_DRAWS + 1) else "="
    x, y = _truncate_curve_at_floor(floor, counts, compute_induced_survival(cultures, cv, counts))
    ax.plot(x, y, color=_utils.VERMILION, linestyle="--", label=f"{model_name}, p {relation} {pvalue:.2g}")


def _truncate_curve_at_floor(floor: float, x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return the decreasing curve (`x`, `y`) up to where it crosses `floor`, which is interpolated on log-log axes."""
    n_above = np.count_nonzero(y > floor)
    if n_above in {0, len(y)}:
        return x[:n_above], y[:n_above]
    log_y_bracket = np.log([max(y[n_above], _MIN_POSITIVE_PROBABILITY), y[n_above - 1]])
    log_crossing = np.interp(np.log(floor), log_y_bracket, np.log([x[n_above], x[n_above - 1]]))
    return np.append(x[:n_above], np.exp(log_crossing)), np.append(y[:n_above], floor)


def _draw_mutation_rates(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw the rate and its interval for each row of the results `table`, or m if no row has a rate.

    An arrowhead marks an interval that extends to 0 or to infinity.
    """
    has_rates = table["rate_low"].notna().any()
    quantity = "rate" if has_rates else "m"
    has_interval = table[f"{quantity}_low"].notna().to_numpy()
    if not has_interval.any():
        raise ValueError("No assay was fitted, so there is nothing to draw. See the status column of the results.")
    names = [name for name, is_drawn in zip(format_result_names(table), has_interval, strict=True) if is_drawn]
    values = table.loc[has_interval, [quantity, f"{quantity}_low", f"{quantity}_high"]].to_numpy(np.float64)
    drawable_values = values[np.isfinite(values) & (values > 0)]
    left = drawable_values.min() / 2 if len(drawable_values) else 0.1
    right = drawable_values.max() * 2 if len(drawable_values) else 10

    can_label_all_rows = ax is None and len(names) <= _MAX_FIGURE_ROWS
    if ax is None:
        ax = _utils.get_axes(None)
        figure = cast("Figure", ax.figure)  # new axes are never in a subfigure
        figure.set_figheight(1.6 + 0.18 * min(len(names), _MAX_FIGURE_ROWS))
    ax.set(xscale="log", xlim=(left / 1.1, right * 1.1), ylim=(len(names) - 0.5, -0.5))
    rows = np.arange(len(names))
    estimate, low, high = values.T
    ax.hlines(rows, low.clip(left, right), high.clip(left, right), color=_utils.BLUE, linewidth=1.4)
    has_estimate = (estimate > 0) & (estimate < np.inf)
    ax.plot(estimate[has_estimate], rows[has_estimate], "o", color=_utils.BLUE, markersize=4)
    for marker, x, is_unbounded in (("<", left, low == 0), (">", right, high == np.inf)):
        ax.plot(np.full(is_unbounded.sum(), x), rows[is_unbounded], marker, color=_utils.BLUE, markersize=5)

    if can_label_all_rows:
        ax.set_yticks(rows, names, fontsize="small", parse_math=False)
    else:
        _utils.set_tick_labels(ax.yaxis, names)
    ax.grid(axis="x", color="#e6e6e6")
    ax.set_axisbelow(True)
    title = "Estimates with 95% intervals"
    if not has_interval.all():
        reason = "no cell numbers or no fit" if has_rates else "no fit"
        title += f"\nnot shown: {np.sum(~has_interval):,} with {reason}"
    return _utils.label_axes(ax, title, "Mutations per cell division" if has_rates else "Mutations per culture", "")


def _format_compact_number(value: float) -> str:
    """Return `value` as an integer with thousands separators from 100 to 1e6, and otherwise to 3 significant digits."""
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
