"""Design formulas, and the conversion of a table's columns to their variables.

A formula is parsed and never evaluated: each of its factors must be a column, or one of a few functions of a column.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from umifit._core.utils.arrays import Floats
from umifit._core.utils.messages import format_suggestion, format_truncated_list

if TYPE_CHECKING:
    from formulaic.parser.types import Factor

_TRANSFORMS: dict[str, Callable[[Floats], Floats]] = {
    "I": np.positive,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
}
_CALL_PATTERN = re.compile(r"(?:np\.)?(?P<function>\w+)\((?:`(?P<quoted_column>[^`]+)`|(?P<column>[\w.]+))\)")
_CATEGORICAL_NAME_PATTERN = re.compile(
    r"(.*[_ .-])?(donor|patient|participant|subject|individual|ind|mouse|mice|rat|animal|litter|cage|sample|"
    r"batche?|replicate|rep|pair|block|lane|plate|well|run|pool|library|experiment|cluster|leiden|louvain|id)s?"
    r"([_ .-]?(id|no|nr|num|number|index|idx|code))?",
    re.IGNORECASE,
)
_NUMERIC_NAME_PATTERN = re.compile(
    r"(.*[_ .-])?(dose|conc|concentration|age|counts?|depth|time|(minute|hour|week|month)s?|days|years|temperature"
    r"|weight|bmi|score)|(n|num|number)[_ .-].*",
    re.IGNORECASE,
)
_MAX_INTEGER_LEVELS = 100  # an integer column with more distinct values than this is assumed to be numeric


@dataclass(frozen=True)
class FormulaVariable:
    """One factor of a formula's term: a column, or a function of a column."""

    column: str
    function: str | None = None  # "C", a key of `_TRANSFORMS`, or None for the bare column

    @property
    def name(self) -> str:
        """The variable's name in coefficient names. `C` and `I` only declare a type, so they are omitted."""
        return self.column if self.function in {None, "C", "I"} else f"{self.function}({self.column})"


@dataclass(frozen=True)
class Formula:
    """A parsed design formula."""

    terms: tuple[tuple[FormulaVariable, ...], ...]  # the intercept is the term with no variables

    @classmethod
    def from_string(cls, text: str, columns: Iterable[object]) -> Formula:
        """Parse a formula such as `"~ donor + condition"`, whose variables must be among a table's `columns`."""
        import formulaic
        from formulaic.errors import FormulaicError

        if not isinstance(text, str):
            raise TypeError(f'design must be a formula such as "~ donor + condition", not a {type(text).__name__}.')
        names = [name for name in columns if isinstance(name, str)]
        try:
            parsed = formulaic.Formula(_quote_names_with_spaces(text, names))
        except (FormulaicError, SyntaxError) as error:
            raise ValueError(
                f"design={text!r} is not a formula: {str(error).splitlines()[0]} Join column names with +, : and *, "
                "and put unusual names in `backticks`."
            ) from None
        if not isinstance(parsed, formulaic.SimpleFormula) or len(parsed) == 0:
            raise ValueError(f'design={text!r} must be one list of terms after "~", as in "~ donor + condition".')
        terms = []
        for term in parsed:
            is_intercept = str(term) == "1" and not term.degree  # a column named "1" has degree 1
            factors = [] if is_intercept else term.factors
            terms.append(tuple(_parse_variable(factor, names) for factor in factors))
        return cls(tuple(terms))

    @property
    def variables(self) -> list[FormulaVariable]:
        """The distinct variables, in order of first appearance."""
        return list(dict.fromkeys(variable for term in self.terms for variable in term))

    @property
    def columns(self) -> list[str]:
        """The distinct columns that the variables read, in order of first appearance."""
        return list(dict.fromkeys(variable.column for variable in self.variables))


def check_no_missing_values(table: pd.DataFrame, columns: Iterable[str], *, row_description: str) -> None:
    """Raise ValueError if `columns` of `table` have missing values, whose rows formula libraries would silently drop.

    `row_description` is the term for the table's rows in the message, such as "cells".
    """
    for column in columns:
        missing_rows = table.index[table[column].isna().to_numpy()]
        if len(missing_rows):
            raise ValueError(
                f"{column!r} is missing for the {row_description} {format_truncated_list(missing_rows, 3)}. "
                f"Fill in the values, or exclude those {row_description}."
            )


def is_categorical(variable: FormulaVariable, values: pd.Series) -> bool:
    """Return whether `variable` is categorical: if it is written `C(column)`, or is bare with non-numeric `values`."""
    if variable.function is not None:
        return variable.function == "C"
    return pd.api.types.infer_dtype(values) not in {"integer", "floating", "mixed-integer-float"}


def check_unambiguous_type(variable: FormulaVariable, values: pd.Series) -> None:
    """Raise ValueError if the numeric `values` of a bare `variable` are integers that may be category codes.

    A slope through such codes gives plausible but meaningless results. With two distinct values the type makes no
    difference. Otherwise the column's name decides, or else whether an integer column repeats few values.
    """
    name = variable.column
    distinct = np.unique(values.to_numpy(np.float64))
    if variable.function or _NUMERIC_NAME_PATTERN.fullmatch(name):
        return
    if len(distinct) <= 2 or (distinct != distinct.round()).any():
        return
    is_consecutive = np.ptp(distinct) == len(distinct) - 1
    max_levels = min(len(values) - 1 if is_consecutive else len(values) / 2, _MAX_INTEGER_LEVELS)
    resembles_codes = len(distinct) <= max_levels and pd.api.types.infer_dtype(values) == "integer"
    if _CATEGORICAL_NAME_PATTERN.fullmatch(name) or resembles_codes:
        raise ValueError(
            f"{name!r} has integer values, which would be fitted as a slope. Write C({name}) in the design if it is "
            f"categorical, or I({name}) if it is numeric."
        )


def evaluate_numeric_variable(variable: FormulaVariable, values: pd.Series, row_description: str) -> Floats:
    """Convert `values` to floats and apply the function of `variable`, raising ValueError if a result is not finite.

    `row_description` is the term for the rows in the message, such as "cells".
    """
    numbers = values if pd.api.types.is_numeric_dtype(values) else pd.to_numeric(values.astype(object), errors="coerce")
    with np.errstate(all="ignore"):
        transformed = _TRANSFORMS[variable.function or "I"](numbers.to_numpy(np.float64, na_value=np.nan))
    invalid_rows = values.index[~np.isfinite(transformed)]
    if len(invalid_rows):
        raise ValueError(
            f"{variable.name!r} is not a finite number for the {row_description} "
            f"{format_truncated_list(invalid_rows, 3)}. Correct the values, or write C({variable.column}) in the "
            "design if the column is categorical."
        )
    return transformed


def _quote_names_with_spaces(text: str, columns: list[str]) -> str:
    """Return the formula `text` with backticks around the `columns` whose spaces would otherwise be a syntax error."""
    spaced_names = sorted((name for name in columns if re.search(r"[\w%)] +[\w%(]", name)), key=len, reverse=True)
    pattern = "|".join(["`[^`]*`", *(rf"(?<![\w.]){re.escape(name)}(?![\w.])" for name in spaced_names)])
    return re.sub(pattern, lambda match: f"`{match[0].strip('`')}`", text)


def _parse_variable(factor: Factor, columns: list[str]) -> FormulaVariable:
    """Convert a formulaic `factor` to a variable, raising unless it is one of `columns` or a known function of one."""
    call = _CALL_PATTERN.fullmatch(factor.expr)
    if factor.expr in columns or factor.eval_method.value == "lookup":
        variable = FormulaVariable(factor.expr)
    elif call and call["function"] in {"C", *_TRANSFORMS}:
        variable = FormulaVariable(call["quoted_column"] or call["column"], call["function"])
    else:
        raise ValueError(
            f"The design's {factor.expr!r} is not a column, and formulas are not run as code. Store it as a column, or "
            f"apply one of C, {', '.join(_TRANSFORMS)} to a column. A factor's first category is its reference."
        )
    if variable.column not in columns:
        hint = format_suggestion(variable.column, columns)
        raise KeyError(f"The design names {variable.column!r}, which is not a column. {hint}")
    return variable
