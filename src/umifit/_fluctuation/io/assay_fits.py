"""The fits of all assays in a user's data, which `tl.fit_fluctuation` stores and `pl.fluctuation` draws."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from umifit._core.utils.arrays import create_rng
from umifit._fluctuation.cultures import Cultures
from umifit._fluctuation.fit import FluctuationSettings, fit_single_assay

from .arguments import AssayInput, FitArguments
from .inputs import read_culture_table
from .results_table import build_results_table, find_group_indices, format_group_name, warn_about_failed_results
from .validation import build_fluctuation_settings


@dataclass(frozen=True)
class AssayFits:
    """The fits of some assays."""

    table: pd.DataFrame  # the results, with a row for each assay
    assays: list[Cultures]  # the cultures of each row
    settings: FluctuationSettings


def fit_assays(data: AssayInput, arguments: FitArguments, group: object = None) -> AssayFits:
    """Fit every assay in `data`, or only the one labeled `group`, and warn about incomplete results. Store nothing."""
    settings = build_fluctuation_settings(arguments)
    culture_table = read_culture_table(data, arguments)
    group_labels, group_rows = culture_table.split_into_assays(arguments.groupby)
    if group is not None:
        names = [format_group_name(labels) for labels in zip(*group_labels.values(), strict=True)]
        selected = find_group_indices(names, group)
        group_labels = {column: labels[selected] for column, labels in group_labels.items()}
        group_rows = [group_rows[index] for index in selected]
    assays = [culture_table.cultures[rows] for rows in group_rows]
    seed = int(create_rng(arguments.rng).integers(2**63))  # shared, so that no assay's result depends on the others
    result_rows = (fit_single_assay(cultures, settings, seed) for cultures in assays)
    table = build_results_table(group_labels, result_rows, len(assays), "Fitting assays")
    is_partly_known = np.array([0 < np.isnan(cultures.final_cells).sum() < len(cultures) for cultures in assays])
    warn_about_failed_results(table, {"final_cells for only some cultures, so no rate (fill it in)": is_partly_known})
    return AssayFits(table, assays, settings)
