"""The loop that tests each group of an experiment, and the tables that it assembles."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.messages import format_truncated_list
from umifit._core.utils.threads import iter_with_progress

from .experiment import Experiment
from .expression import (
    SKIP_REASONS,
    ExpressionTestSettings,
    create_untested_table,
    get_skip_reason,
    run_expression_test,
    select_compared_samples,
)

logger = logging.getLogger("umifit")


@dataclass(frozen=True)
class ExpressionTables:
    """The tables that `tl.differential_expression` stores."""

    results: pd.DataFrame  # a row for each group and gene
    groups: pd.DataFrame  # a `_GroupSummary` for each group
    samples: pd.DataFrame  # each sample's number of cells, its size factor, and whether it was used
    dispersions: pd.DataFrame  # the steps of the variance estimation, row for row with `results`


class _GroupSummary(NamedTuple):
    """A row of the table of groups. The field names are stored as its column names."""

    status: str  # "ok", or a key of `SKIP_REASONS`
    n_samples: int  # that enter the test
    n_cells: int  # in those samples
    n_samples_left_out: int
    size_factors: str  # the method or column that they came from; empty for a skipped group


def run_tests_by_group(experiment: Experiment, gene_mask: Bools, settings: ExpressionTestSettings) -> ExpressionTables:
    """Compute size factors and test the genes in `gene_mask`, separately within each group of `experiment`.

    A group that cannot be tested keeps its rows, with the reason as their status. Raise a ValueError if no group can.
    """
    design_matrix = experiment.design.matrix
    contrast = experiment.contrast
    is_compared = select_compared_samples(experiment.design, contrast, settings)
    size_factors = np.full(len(design_matrix), np.nan)
    result_tables = []
    dispersion_tables = []
    summaries = []
    for group in iter_with_progress(iter(range(experiment.n_groups)), experiment.n_groups, "Testing groups"):
        is_in_group = experiment.group_index == group
        is_usable = is_in_group & experiment.usable_mask
        is_tested = is_usable & is_compared
        skip_reason = get_skip_reason(design_matrix[is_tested], contrast)
        if skip_reason is None:
            size_factors[is_usable], size_factor_method = experiment.compute_size_factors(is_usable)
            counts = experiment.counts[is_tested]
            results, dispersions = run_expression_test(
                counts, size_factors[is_tested], design_matrix[is_tested], contrast, gene_mask, settings
            )
        else:
            size_factor_method = ""
            results = create_untested_table(np.full(len(gene_mask), skip_reason))
            dispersions = pd.DataFrame(index=range(len(gene_mask)))
        result_tables.append(results)
        dispersion_tables.append(dispersions)
        summary = _GroupSummary(
            status=skip_reason or "ok",
            n_samples=int(is_tested.sum()),
            n_cells=int(experiment.n_cells[is_tested].sum()),
            n_samples_left_out=int((is_in_group & ~is_tested).sum()),
            size_factors=size_factor_method,
        )
        summaries.append(summary)

    groups = pd.DataFrame(summaries)
    if (groups["status"] != "ok").all():
        raise _build_untestable_error(experiment, groups)
    if experiment.fixed_size_factors is None and (groups["size_factors"] == "total").any():
        logger.warning(
            "The genes in adata are a subset that changes as a whole, so size factors are the recorded library sizes."
        )
    _insert_group_column(groups, 0, np.arange(experiment.n_groups), experiment.group_labels)
    return ExpressionTables(
        results=_concatenate_result_tables(experiment, result_tables),
        groups=groups,
        samples=_build_sample_table(experiment, size_factors, is_compared),
        dispersions=pd.concat(dispersion_tables, ignore_index=True),
    )


def _concatenate_result_tables(experiment: Experiment, tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Return the groups' result `tables` stacked, with a `gene` column and, if there are groups, a `group` column."""
    table = pd.concat(tables, ignore_index=True).astype({"status": "category"})
    for flag in table.columns.intersection(["unbounded", "outlier_replaced"]):
        table[flag] = table[flag].eq(True)  # skipped groups lack these columns, and so have NaN
    table.insert(0, "gene", np.tile(np.asarray(experiment.gene_names, dtype=object), experiment.n_groups))
    group_index = np.arange(experiment.n_groups).repeat(len(experiment.gene_names))
    _insert_group_column(table, 1, group_index, experiment.group_labels)
    return table


def _build_sample_table(experiment: Experiment, size_factors: Floats, is_compared: Bools) -> pd.DataFrame:
    """Return a row for each sample. It is `used` if it is in `is_compared` and its size factor is not NaN."""
    table = pd.DataFrame(
        {
            "sample": experiment.sample_names,
            "n_cells": experiment.n_cells,
            "size_factor": size_factors,
            "used": is_compared & np.isfinite(size_factors),
        }
    )
    _insert_group_column(table, 1, experiment.group_index, experiment.group_labels)
    return table


def _insert_group_column(table: pd.DataFrame, position: int, group_index: Ints, labels: np.ndarray | None) -> None:
    """Insert `labels[group_index]` into `table` as the categorical column `group`, unless `labels` is None."""
    if labels is not None:
        group = pd.Categorical.from_codes(group_index, pd.Index(labels))
        table.insert(position, "group", pd.Series(group, index=table.index))


def _build_untestable_error(experiment: Experiment, groups: pd.DataFrame) -> ValueError:
    """Return the error for an experiment in which every row of `groups` was skipped, with the reasons and remedies."""
    reasons = "; or ".join(SKIP_REASONS[status] for status in groups["status"].unique())
    excluded = experiment.sample_names[~experiment.usable_mask]
    hint = f" The samples {format_truncated_list(excluded, 3)} are empty or below min_cells." if len(excluded) else ""
    return ValueError(
        f"Nothing can be tested with {format_truncated_list(experiment.design.formula.columns)} on at most "
        f"{groups['n_samples'].max()} samples: {reasons}.{hint} A test needs more samples than coefficients, so "
        "check that sample_key names the biological replicates, simplify the design, or lower min_cells."
    )
