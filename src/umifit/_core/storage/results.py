"""Storing and loading the tables that statistical tests and fluctuation fits return."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.utils.messages import format_suggestion

from . import keys
from .records import load_record
from .schema import Params, ResultsRecord
from .transaction import Changes, validate_adata


def build_gene_group_columns(genes: pd.Index, groups: np.ndarray | None) -> dict[str, Any]:
    """Return the columns `gene` and `group` of a table that lists all `genes` for each label of `groups` in turn.

    If `groups` is None, the genes are listed once and there is no `group` column.
    """
    gene_names = np.asarray(genes, dtype=object)
    if groups is None:
        return {"gene": gene_names}
    codes = np.arange(len(groups)).repeat(len(gene_names))
    return {"gene": np.tile(gene_names, len(groups)), "group": pd.Categorical.from_codes(codes, pd.Index(groups))}


def list_result_keys(adata: AnnData) -> list[str]:
    """Return the keys of the result tables in `adata.uns`."""
    validate_adata(adata, copy=False)
    return [key for key in adata.uns if keys.has_record(adata.uns, key, keys.RESULTS_TYPE_KEY)]


def build_result_changes(key: str, function: str, table: pd.DataFrame, params: Params, **extras: object) -> Changes:
    """Return the changes that store in `uns[key]` a copy of the `table` of `tl.<function>`, called with `params`.

    `extras` are the optional entries of `ResultsRecord`.
    """
    record: ResultsRecord = {
        "umifit_results": keys.FORMAT_VERSION,
        "function": function,
        "params": params,
        "table": table.copy(),
    }
    return Changes(uns={key: {**record, **extras}})


def load_results(adata: AnnData, key: str) -> ResultsRecord:
    """Return the whole result record `uns[key]` in memory."""
    _validate_results_key(adata, key)
    return load_record(adata.uns, key)


def load_results_table(adata: AnnData, key: str) -> pd.DataFrame:
    """Return the table of the result record `uns[key]` in memory, without loading the record's other entries."""
    _validate_results_key(adata, key)
    return load_record(adata.uns[key], "table")


def _validate_results_key(adata: AnnData, key: str) -> None:
    """Raise unless `uns[key]` is a readable result record. The KeyError for an absent one names the function to run."""
    validate_adata(adata, copy=False)
    if not keys.has_record(adata.uns, key, keys.RESULTS_TYPE_KEY):
        result_keys = list_result_keys(adata)
        function = f"umifit.tl.{key}" if str(key).startswith(("differential_", "fit_")) else "the test"
        raise KeyError(f"adata has no results {key!r}. Run {function} first. {format_suggestion(key, result_keys)}")
    keys.check_format_version(key, adata.uns[key][keys.RESULTS_TYPE_KEY])
