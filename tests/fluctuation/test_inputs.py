"""The parsing and validation of manually entered culture tables."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from umifit._fluctuation.io import parsing
from umifit.tl import fit_fluctuation

CLEAN_TABLE = pd.DataFrame(
    {
        "assay": [1] * 4 + [2] * 4,
        "culture": [1, 2, 3, 4] * 2,
        "mutants": [0, 12, 1200, 3, 7, 0, 1, 45],
        "final_cells": [2.3e8] * 4 + [1e9, 1e9, 2e9, 2e9],
        "plating": [0.1] * 4 + [0.5] * 4,
    }
)
MANUALLY_ENTERED_CSV = """\
Assay ,culture,Mutants,Final cells,PLATING,notes
2,4,45.0,2 x 10^9,50%,
1,1,0,2.3E8,0.1,cloudy
,,,,,
1,2, 12 ,"230,000,000","0,1",

1,3,"1,200",2.3×10⁸,1/10,
1,5,,2.3E8,,dropped
2,1,7,10^9,.5,
2,2,0,1.000.000.000,0.5,
1,4,3,"2,3E+08",1e-1,
2,3,1,2 000 000 000,0.5,
"""


def read_csv_text(text):
    """Return the DataFrame that pandas reads from the CSV `text`."""
    return pd.read_csv(io.StringIO(text))


@pytest.mark.parametrize(
    "table",
    [
        read_csv_text(MANUALLY_ENTERED_CSV),
        CLEAN_TABLE.iloc[::-1],
        CLEAN_TABLE.astype(float),
        CLEAN_TABLE.astype(object),
        CLEAN_TABLE.astype(str),
        CLEAN_TABLE.astype("category"),
        CLEAN_TABLE.convert_dtypes().reindex(range(10)),
        CLEAN_TABLE.set_index(["assay", "culture"]),
        CLEAN_TABLE.set_axis([0] * 8),
        CLEAN_TABLE.astype({"mutants": np.uint16}),
    ],
)
def test_results_do_not_depend_on_table_formatting_or_dtypes(table):
    original = table.copy()
    assert fit_fluctuation(table).to_csv() == fit_fluctuation(CLEAN_TABLE).to_csv()
    pd.testing.assert_frame_equal(table, original)


@given(st.integers(0, 10**12), st.sampled_from(["{}", "{:,}", "{:.1f}", "{:.12e}", "{:.12E}", " {}\xa0", "{:,.2f}"]))
def test_numbers_are_parsed_in_any_format(value, pattern):
    assert parsing.parse_colony_count(parsing.normalize_text(pattern.format(value))) == (value, False)


def test_parameter_columns_are_used_by_default_and_can_be_overridden():
    assay = CLEAN_TABLE[:4]
    counts = CLEAN_TABLE["mutants"][:4].tolist()
    default_fit = fit_fluctuation(assay).drop(columns="assay")
    assert default_fit.equals(fit_fluctuation(counts, plating=0.1, final_cells="2.3E8"))
    assert default_fit.equals(fit_fluctuation(assay.rename(columns={"plating": "e"}), plating="e", groupby=[]))
    assert fit_fluctuation(assay, plating=1, final_cells="equal", groupby=[]).equals(fit_fluctuation(counts))
    assert fit_fluctuation(CLEAN_TABLE, plating=CLEAN_TABLE["plating"][::-1]).equals(fit_fluctuation(CLEAN_TABLE))


@pytest.mark.parametrize("entry", [">499", "> 499", ">=500", "≥500", "500+", "500 or more", "TNTC", "t.n.t.c.", 731])
def test_all_notations_of_a_censored_count_are_equivalent(entry):
    censor_at = None if "499" in str(entry) or "500" in str(entry) else 500
    result = fit_fluctuation([0, 4, 19, entry], censor_at=censor_at).drop(columns="censor_at")
    assert result.equals(fit_fluctuation([0, 4, 19, 500], censor_at=500).drop(columns="censor_at"))
    assert result["n_censored"].item() == 1


def test_blanks_affect_only_the_results_that_depend_on_them():
    table = pd.concat([CLEAN_TABLE[:4].assign(assay=name) for name in "abcde"], ignore_index=True)
    table.loc[4:7, "final_cells"] = table.loc[8, "final_cells"] = table.loc[12, "plating"] = np.nan
    table["mutants"] = table["mutants"].where(table["assay"] != "e")
    with pytest.warns(UserWarning, match="no_counts.*'e'.*no_plating.*'d'.*only some cultures.*'c'") as warning_records:
        fits = fit_fluctuation(table)
    assert len(warning_records) == 1
    assert fits["status"].tolist() == ["ok", "ok", "ok", "no_plating", "no_counts"]
    assert fits["rate"].notna().tolist() == [True, False, False, False, False]
    assert fits["m"][:3].nunique() == 1


def test_labels_keep_their_values_and_categories_their_order():
    labels = pd.Categorical(["é/+ "] * 4 + ["b"] * 4, ["unused", "é/+ ", "b"])
    fits = fit_fluctuation(CLEAN_TABLE.assign(**{"my strain": labels, "ok": True}), groupby=["my strain", "ok"])
    assert fits[["my strain", "ok"]].to_numpy().tolist() == [["é/+", True], ["b", True]]


@pytest.mark.parametrize(
    "table",
    [
        CLEAN_TABLE.rename(columns={"assay": "strain"}).drop(columns="culture"),
        CLEAN_TABLE.drop(columns="assay"),
        CLEAN_TABLE.drop(columns="culture").assign(assay="one day", strain=list("aaaabbbb")),
        CLEAN_TABLE[["mutants"]].assign(strain=["a", None, None, None, "b", None, None, None]),
    ],
)
def test_several_assays_are_not_pooled_by_default(table):
    with pytest.raises(ValueError, match=r"several assays.*groupby="):
        fit_fluctuation(table)
    assert fit_fluctuation(table, groupby=[])["n_cultures"].tolist() == [8]


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([3, "TNTC"], ValueError, "'TNTC' in row '1'.*censor_at"),
        ([3, "-"], ValueError, "'-' in row '1' cannot be parsed"),
        ([3, "1.200"], ValueError, "cannot be parsed"),
        ([3, "<5"], ValueError, "cannot be parsed"),
        ([True, False], ValueError, "cannot be parsed"),
        ([3, 2.5], ValueError, "integer.*2.5 in row '1'"),
        ([3, -1], ValueError, "-1 in row '1'"),
        ([3, np.inf], ValueError, "inf in row '1'"),
        ([], ValueError, "no counts"),
        ([[1, 2], [3, 4]], ValueError, "DataFrame"),
        (np.zeros(2_000_000), ValueError, "above the limit"),
        ("assay.csv", TypeError, "read_csv"),
        (CLEAN_TABLE.assign(plating=10), ValueError, r"Did you mean 0\.1\?"),
        (CLEAN_TABLE.assign(plating=40), ValueError, r"0\.025 .* or 0\.4 "),
        (CLEAN_TABLE.assign(culture=[*"1234123", "Total"]), ValueError, "'Total' in the column 'culture'"),
        (CLEAN_TABLE.assign(plating=0), ValueError, "fraction"),
        (CLEAN_TABLE.assign(plating="100 µl"), ValueError, "'100 µl' in row '0'"),
        (CLEAN_TABLE.assign(final_cells=0), ValueError, "positive"),
        (CLEAN_TABLE.assign(assay=[1, *[None] * 7]), ValueError, "blank in the rows '1'.*ffill"),
        (CLEAN_TABLE.rename(columns={"plating": "Plating fraction"}), ValueError, "plating='Plating fraction'"),
        (CLEAN_TABLE.assign(Plating=1, PLATING=1).drop(columns="plating"), ValueError, "Keep one"),
        (CLEAN_TABLE.rename(columns={"mutants": "mutant"}), KeyError, "Did you mean 'mutant'"),
        (read_csv_text(CLEAN_TABLE.to_csv(sep=";", index=False)), KeyError, "sep="),
        (read_csv_text("My assay,,\nassay,mutants,plating\na,1,1"), KeyError, "skiprows="),
    ],
)
def test_invalid_input_raises_an_error_that_identifies_it(data, error, message):
    with pytest.raises(error, match=message):
        fit_fluctuation(data)
