"""The design matrix of a comparison of mutation rates, and the validation of its cultures."""

import numpy as np
import pandas as pd

from umifit._core.glm.design import Contrast, Design
from umifit._core.glm.formula import Formula
from umifit._core.utils.messages import format_truncated_list

from . import keys, parsing
from .arguments import EQUAL_FINAL_CELLS, PerCultureArgument
from .culture_table import CultureTable


def check_cultures_comparable(culture_table: CultureTable, final_cells: PerCultureArgument) -> None:
    """Raise `ValueError` if a culture with a count lacks its plating, its fitness or its final cell number.

    The argument `final_cells="equal"` waives the last. To impute a value, or to drop the culture, would bias the test.
    """
    cultures = culture_table.cultures
    required_values = {keys.PLATING_COLUMN: cultures.plating, "fitness": cultures.fitness}
    if not (isinstance(final_cells, str) and final_cells == EQUAL_FINAL_CELLS):
        required_values = {keys.FINAL_CELLS_COLUMN: cultures.final_cells} | required_values
    for name, values in required_values.items():
        is_missing = np.isnan(values) & culture_table.has_count
        if not is_missing.any():
            continue
        row_names = format_truncated_list(culture_table.frame.index[is_missing].unique(), 3)
        if name == keys.FINAL_CELLS_COLUMN:
            hint = (
                "Rates cannot be compared without cell numbers, as a larger culture has more mutations. Pass their "
                f'column as final_cells=, or final_cells="{EQUAL_FINAL_CELLS}" if all cultures grew to the same size.'
            )
        else:
            hint = f"Fill it in, drop those rows, or pass a number as {name}=."
        raise ValueError(f"{name} is missing in the rows {row_names}. {hint}")


def build_culture_design(culture_table: CultureTable, design: str, contrast: Contrast) -> Design:
    """Return the design of the formula `design` for the rows of `culture_table` that have a count.

    `contrast` only determines whether a column of numbers stored as text is numeric or categorical.
    """
    frame = culture_table.frame
    has_count = culture_table.has_count
    formula = Formula.from_string(design, [name.strip() for name in frame.columns if isinstance(name, str)])
    covariates = pd.DataFrame(index=frame.index[has_count])
    for name in formula.columns:
        values = culture_table.get_column(name, "design")
        codes, labels = culture_table.encode_column(name, "design")
        if isinstance(values.dtype, pd.CategoricalDtype):
            covariates[name] = pd.Categorical.from_codes(codes[has_count], pd.Index(labels))
        elif pd.api.types.is_float_dtype(values) and values.notna().all():  # not integers that blanks made floats
            covariates[name] = values.to_numpy(np.float64)[has_count]
        else:
            covariates[name] = _parse_numeric_covariate(labels, name, contrast)[codes[has_count]]
    return Design.from_table(formula, covariates, row_description="cultures")


def _parse_numeric_covariate(labels: np.ndarray, name: str, contrast: Contrast) -> np.ndarray:
    """Return the distinct `labels` of the column `name` as numbers if they are numeric text, and otherwise unchanged.

    They stay text if `contrast` gives levels of the column as strings, or if they are integers, which may be
    identifiers, and `contrast` does not test the column.
    """
    if labels.dtype != object:
        return labels
    try:
        parsed_labels = [parsing.parse_number(parsing.normalize_text(label)) for label in labels]
    except ValueError:
        return labels
    codes, numbers = parsing.factorize_labels(pd.Series(parsed_labels))
    terms = {name, f"I({name})"}
    match contrast:
        case str(term) if term in terms:
            is_numeric = True
        case [str(term), *levels] if term in terms:
            is_numeric = not any(isinstance(level, str) for level in levels)
        case _:
            is_numeric = numbers.dtype.kind == "f"
    return numbers[codes] if is_numeric and (codes >= 0).all() else labels
