"""Read a delimited table of counts, with names in its first row and first column, and reject ambiguous ones."""

import csv
import logging
import math
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .errors import CommandError

type Orientation = Literal["cells", "genes"]

logger = logging.getLogger("umifit")

_CHUNK_FIELD_COUNT = 2**21  # fields held as strings at one time
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")
_COUNT = re.compile(r"(0|[1-9][0-9]*)(\.0*)?")  # "007" is a name
_DOTTED_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_MISSING_VALUES = {"NA", "NaN", "nan"}
_INVALID = -1.0
# First fields of a header that state that the first row and column hold names, even if those are numbers.
_NAME_HEADERS = {"", "barcode", "cell", "cell_id", "gene", "gene_id", "id", "index", "sample", "sample_id"}
# Spreadsheets' totals, per-cell and per-gene statistics, and the summary rows of HTSeq and STAR.
_SUMMARY_NAMES = {
    *("total", "totals", "grand total", "subtotal", "sum", "mean", "average"),
    *("total_counts", "n_counts", "ncount_rna", "nfeature_rna", "n_genes", "length"),
    *("__no_feature", "__ambiguous", "__too_low_aqual", "__not_aligned", "__alignment_not_unique"),
    *("n_unmapped", "n_multimapping", "n_nofeature", "n_ambiguous"),
}


def read_table(path: Path, separator: str, rows: Orientation) -> AnnData:
    """Read the table at `path` as cells × genes; `rows` states which of the two its rows are."""
    try:
        header = _read_header(path, separator)
        row_names, column_names, counts = _read_body(path, separator, header)
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text ({error.reason}). Save it with the UTF-8 encoding.") from error
    except pd.errors.EmptyDataError as error:
        raise CommandError(f"{path} lacks a header in line 1 or counts below it. Add them.") from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise CommandError(
            f"{path} is not a rectangular table ({error}). Remove title lines, close all quotes, and write counts "
            "without thousands separators."
        ) from error

    if len(column_names) < len(header):
        _check_names_exist(path, header[0], row_names, column_names)
    _check_no_summary(path, "row", row_names, counts)
    _check_no_summary(path, "column", column_names, counts.T.tocsr())
    if missing_count := np.isnan(counts.data).sum():
        logger.warning("%s NA or NaN entries are treated as not observed.", f"{missing_count:,}")

    row_table = pd.DataFrame(index=pd.Index(row_names))
    column_table = pd.DataFrame(index=pd.Index(column_names))
    if rows == "cells":
        return AnnData(counts, obs=row_table, var=column_table)
    return AnnData(counts.T.tocsr(), obs=column_table, var=row_table)


def _get_csv_options(separator: str) -> dict[str, Any]:
    """Return options under which pandas converts and renames nothing."""
    return {
        "sep": separator,
        "header": None,
        "dtype": object,
        "na_filter": False,
        "skipinitialspace": True,
        "encoding": "utf-8-sig",
        "engine": "python",  # the C engine pads short rows, and truncates a long row that starts a chunk
    }


def _read_header(path: Path, separator: str) -> list[str]:
    """Return the fields of line 1 of the table `path`, stripped of whitespace."""
    first_row = pd.read_csv(path, nrows=1, skip_blank_lines=False, **_get_csv_options(separator))
    header = [str(field).strip() for field in first_row.to_numpy().ravel()]
    if not any(header):
        raise CommandError(f"Line 1 of {path} is empty. Remove the lines above the header.")
    return header


def _read_body(path: Path, separator: str, header: list[str]) -> tuple[list[str], list[str], sparse.csr_matrix]:
    """Return the row names, the column names and the counts."""
    row_names: list[str] = []
    column_names: list[str] = []
    count_chunks = []
    chunk_row_count = max(_CHUNK_FIELD_COUNT // len(header), 1)
    with pd.read_csv(path, skiprows=1, chunksize=chunk_row_count, **_get_csv_options(separator)) as chunks:
        for chunk in chunks:
            column_names = _get_column_names(path, separator, header, chunk.shape[1])
            fields = chunk.to_numpy()
            is_blank = (pd.isna(fields) | (fields == "")).all(axis=1)
            fields = fields[~is_blank]
            chunk_row_names = [name.strip() for name in fields[:, 0]]
            count_chunks.append(_parse_counts(path, fields[:, 1:], chunk_row_names, column_names))
            row_names += chunk_row_names
    if not row_names:
        raise CommandError(f"{path} has no counts below its header. Pass a non-empty table.")
    if "" in row_names:
        raise CommandError(
            f"Row {row_names.index('') + 1:,} below the header of {path} has no name. Name or remove it."
        )
    return row_names, column_names, sparse.csr_matrix(sparse.vstack(count_chunks))


def _get_column_names(path: Path, separator: str, header: list[str], field_count: int) -> list[str]:
    """Return the names of the columns of counts, given the number of fields in the rows below `header`."""
    if field_count == 1:
        raise CommandError(
            f"The first row of counts in {path} has no separator {separator!r}. Use commas in a .csv file and tabs "
            "in a .tsv file, and remove title lines."
        )
    # R's write.table gives the column of row names no header field.
    omits_first_field = field_count == len(header) + 1 and header[0].casefold() not in _NAME_HEADERS
    if field_count != len(header) and not omits_first_field:
        raise CommandError(
            f"Line 1 of {path} has {len(header):,} field(s), but the next row has {field_count:,}. Remove title and "
            f"comment lines, name every column, and separate fields with {separator!r}, without thousands separators."
        )
    column_names = header[1:] if field_count == len(header) else header
    if "" in column_names:
        raise CommandError(
            f"Column {column_names.index('') + 2:,} of {path} has no name in line 1. Remove title lines above the "
            "header, empty columns and trailing separators."
        )
    return column_names


def _parse_counts(path: Path, fields: np.ndarray, row_names: list[str], column_names: list[str]) -> sparse.csr_matrix:
    """Convert `fields`, strings of shape (rows, columns), parsing each distinct string once."""
    codes, distinct_fields = pd.factorize(fields.ravel(), use_na_sentinel=False)
    distinct_counts = np.array([_parse_count(field) for field in distinct_fields], dtype=np.float64)
    counts = distinct_counts[codes].reshape(fields.shape)
    is_invalid = counts == _INVALID
    if is_invalid.any():
        row_index, column_index = np.argwhere(is_invalid)[0]
        location = f"Row {row_names[row_index]!r}, column {column_names[column_index]!r} of {path}"
        raise CommandError(f"{location} {_describe_invalid_field(fields[row_index, column_index])}")
    return sparse.csr_matrix(counts)


def _parse_count(field: object) -> float:
    """Return the count in `field`: NaN for a missing value, and `_INVALID` for anything but a plain count."""
    text = field.strip() if isinstance(field, str) else ""
    if text in _MISSING_VALUES:
        return math.nan
    if not _NUMBER.fullmatch(text) or _DOTTED_THOUSANDS.fullmatch(text):
        return _INVALID
    return float(text) if float(text).is_integer() else _INVALID


def _describe_invalid_field(field: object) -> str:
    """Return the cause and the remedy for an invalid `field`, as the text that follows its location."""
    if not isinstance(field, str):
        return "is absent: the row has fewer fields than the first row of counts. Complete or remove the shorter rows."
    if not field.strip():
        return "is empty. Write 0 for no counts, or NA for not observed."
    if _DOTTED_THOUSANDS.fullmatch(field.strip()):
        return f"holds {field!r}, a decimal or a thousands separator. Write raw counts as plain integers."
    return (
        f"holds {field!r}, which is not a count. Write raw counts as non-negative integers without thousands "
        "separators, and remove annotation rows and columns."
    )


def _check_names_exist(path: Path, first_field: str, row_names: list[str], column_names: list[str]) -> None:
    """Reject a first row or column that may be counts, which would be lost as names."""
    if first_field.casefold() in _NAME_HEADERS:
        return
    for axis, names in (("row", column_names), ("column", row_names)):
        if all(_COUNT.fullmatch(name) or name in _MISSING_VALUES for name in names):
            raise CommandError(
                f"The first {axis} of {path} holds numbers, which may be counts or names. Add a {axis} of names or, "
                f"if these are names, replace the table's first field, {first_field!r}, with 'id'."
            )


def _check_no_summary(path: Path, axis: str, names: list[str], counts: sparse.csr_matrix) -> None:
    """Reject a row of `counts` that is named like a summary statistic, or is the sum of the other rows."""
    for name in names:
        if name.casefold().removesuffix(":") in _SUMMARY_NAMES:
            raise CommandError(
                f"The {axis} {name!r} of {path} is a summary, not a cell or a gene. Remove or rename it."
            )
    observed = counts.copy()
    observed.data = np.nan_to_num(observed.data)
    row_sums = np.asarray(observed.sum(axis=1)).ravel()
    column_sums = np.asarray(observed.sum(axis=0)).ravel()
    # With fewer rows or columns than this, the equality often holds by chance.
    if np.count_nonzero(row_sums) < 3 or np.count_nonzero(column_sums) < 2:
        return
    for index in np.flatnonzero(2 * row_sums == row_sums.sum()):
        if np.array_equal(2 * observed[[index]].toarray().ravel(), column_sums):
            raise CommandError(f"The {axis} {names[index]!r} of {path} is the sum of the other {axis}s. Remove it.")
