"""The table of results by gene, and its CSV file."""

import csv
from pathlib import Path
from typing import cast

import pandas as pd
from anndata import AnnData

IDENTIFIER_COLUMNS = ("gene_ids", "feature_name")  # of Cell Ranger and of CELLxGENE
_RESULT_PREFIXES = ("poisson_", "nb_", "telegraph_")
# A spreadsheet evaluates a field that starts with one of these. Listing the apostrophe makes escaping reversible.
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def create_gene_table(adata: AnnData) -> pd.DataFrame:
    """Return a row for each gene, in the input's order: `gene`, other identifiers, and the results in `.var`."""
    var = cast("pd.DataFrame", adata.var)
    columns = [name for name in IDENTIFIER_COLUMNS if name in var]
    columns += [name for name in var.columns if name.startswith(_RESULT_PREFIXES)]
    return var[columns].reset_index(names="gene")


def write_gene_table(genes: pd.DataFrame, path: Path) -> None:
    """Write `genes` as CSV, with an apostrophe before any text that a spreadsheet would evaluate."""
    escaped = genes.copy()
    for name in genes.select_dtypes(exclude="number").columns:
        escaped[name] = genes[name].astype(object).map(_escape_formula)
    escaped.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to `value` if it is text that a spreadsheet would evaluate, or already has one."""
    if isinstance(value, str) and value.lstrip(" ").startswith(_ESCAPED_PREFIXES):
        return f"'{value}"
    return value
