"""Tests of how the command reads CSV and TSV tables of counts."""

import gzip

import numpy as np
import pytest

from umifit._cli import table_reader
from umifit._cli.errors import CommandError
from umifit._cli.inputs import open_input

TABLE = "gene,c1,c2,c3\nA,0,5,2\nB,7,0,1\nC,3,4,9\n"
COUNTS = [[0, 5, 2], [7, 0, 1], [3, 4, 9]]


def read_text(directory, text, rows="genes", name="counts.csv"):
    """Write `text` to the file `name` in `directory`, gzipped if the name says so, and read it as an AnnData."""
    content = text.encode()
    (directory / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with open_input(directory / name, rows) as adata:
        return adata


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz", "a.tsv.gz", "A.CSV"])
def test_the_suffix_selects_the_separator_and_the_compression(tmp_path, name):
    adata = read_text(tmp_path, TABLE.replace(",", "\t") if ".tsv" in name else TABLE, name=name)
    assert adata.X.T.toarray().tolist() == COUNTS


def test_rows_states_the_orientation(tmp_path):
    adata = read_text(tmp_path, TABLE, rows="cells")
    assert adata.obs_names.tolist() == ["A", "B", "C"]
    assert adata.X.toarray().tolist() == COUNTS


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE,
        TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", " , "),
        TABLE.removeprefix("gene"),
        TABLE.removeprefix("gene,"),
        TABLE.replace("\nB", "\n\n,,,\nB") + "\n",
        TABLE.replace("5", "5.0").replace("7", "7.000000e+00"),
    ],
    ids=["bom", "crlf", "spaces", "empty_corner", "r_header", "blank_rows", "floats"],
)
def test_equivalent_spellings_give_the_same_counts(tmp_path, text):
    adata = read_text(tmp_path, text)
    assert adata.obs_names.tolist() == ["c1", "c2", "c3"]
    assert adata.var_names.tolist() == ["A", "B", "C"]
    assert adata.X.T.toarray().tolist() == COUNTS


@pytest.mark.filterwarnings("ignore:.*names are not unique")
@pytest.mark.parametrize("names", [["NA", "1-Mar", "1-Mar"], ["007", "010", "1e5"], ["nan", "None", "TRUE"]])
def test_names_stay_as_written(tmp_path, names):
    lines = [",".join(["name", *names]), *(f"{name},1,2,4" for name in names)]
    adata = read_text(tmp_path, "\n".join(lines))
    assert adata.obs_names.tolist() == names
    assert adata.var_names.tolist() == names


def test_numbers_are_names_under_an_identifier_header(tmp_path):
    assert read_text(tmp_path, "id,1,2\n10,0,4\n11,5,1\n").var_names.tolist() == ["10", "11"]


def test_na_is_not_observed(tmp_path, caplog):
    adata = read_text(tmp_path, TABLE.replace("5", "NA"))
    assert np.isnan(adata.X[1, 0])
    assert "1 NA or NaN entries" in caplog.text


@pytest.mark.parametrize("chunk_field_count", [4, 1000])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "header"),
        ("gene,c1\n", "counts below"),
        (TABLE.replace("4", ""), "Row 'C', column 'c2' .* is empty"),
        (TABLE.replace(",9", ""), "fewer fields"),
        (TABLE.replace("9", "9,1"), "not a rectangular table"),
        (TABLE.replace("C", '"C'), "not a rectangular table"),
        (TABLE.replace("5", "1,005"), "thousands separators"),
        (TABLE.replace(",c3", ""), "name every column"),
        (TABLE.replace("9", '"1,009"'), "'1,009', which is not a count"),
        (TABLE.replace("9", "1.000"), "thousands separator"),
        (TABLE.replace("9", "1 000"), "not a count"),
        (TABLE.replace("9", "0.5"), "not a count"),
        (TABLE.replace("9", "-1"), "not a count"),
        (TABLE.replace("B", ""), "Row 2 .* has no name"),
        (TABLE.replace(",", ";"), "no separator ','"),
        ("Experiment 4\n" + TABLE, "Remove title"),
        ("Experiment 4,,,\n" + TABLE, "Remove title"),
        ("\n" + TABLE, "Line 1 .* is empty"),
        (TABLE + "Total,1,1,1\n", "row 'Total' .* is a summary"),
        (TABLE + "Summe,10,9,12\n", "row 'Summe' .* sum of the other rows"),
        ("gene,c1,c2,all\nA,1,2,3\nB,4,0,4\n", "column 'all' .* sum of the other columns"),
        (TABLE.partition("\n")[2], "first row .* holds numbers"),
        ("c1,c2,c3\n0,5,2\n7,0,1\n", "first column .* holds numbers"),
    ],
)
def test_an_ambiguous_table_is_rejected(tmp_path, monkeypatch, text, expected, chunk_field_count):
    monkeypatch.setattr(table_reader, "_CHUNK_FIELD_COUNT", chunk_field_count)
    with pytest.raises(CommandError, match=expected):
        read_text(tmp_path, text)


def test_chunks_are_joined_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(table_reader, "_CHUNK_FIELD_COUNT", 4)
    adata = read_text(tmp_path, TABLE.replace("\nB", "\n\n,,,\nB"))
    assert adata.var_names.tolist() == ["A", "B", "C"]
    assert adata.X.T.toarray().tolist() == COUNTS
