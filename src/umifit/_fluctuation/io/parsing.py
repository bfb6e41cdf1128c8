"""The parsing of numbers, colony counts and labels that were entered manually in a spreadsheet."""

import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from umifit._core.utils.arrays import Floats, Ints

_MISSING_VALUE_STRINGS = {"", "na", "n/a", "#n/a", "nan"}  # not "-", "ND" or "none", which may mean zero colonies
_ASCII_TRANSLATION = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻−’", "0123456789--'")
_POWER_OF_TEN_PATTERN = re.compile(r"(?:(?P<mantissa>.+?) ?[x×*·] ?)?10(?:\^|\*\*|(?=[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]))(?P<exponent>.+)")
_FRACTION_PATTERN = re.compile(r"(?P<numerator>[\d.]+) ?/ ?(?P<denominator>[\d.,]+)")
_THOUSANDS_PATTERN = re.compile(
    r"[1-9]\d{0,2}(?P<separator>[, '])\d{3}((?P=separator)\d{3})*(\.\d+)?|[1-9]\d{0,2}(\.\d{3}){2,}"
)
_AMBIGUOUS_PERIOD_PATTERN = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # a thousands separator or a decimal point
_DECIMAL_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
_LOWER_BOUND_PATTERN = re.compile(r"(?P<operator>>=|≥|>) ?(?P<operand>.+)|(?P<minimum>.+?) ?(?:\+|or more)")
_UNCOUNTABLE_STRINGS = {"tntc", "tmtc", "too numerous to count", "too many to count", "confluent", "lawn"}
_MAX_EXACT_INTEGER = 2**53  # in float64


def normalize_text(value: object) -> str:
    """Return `value` as lowercase text with single spaces, or "" if it denotes a missing value."""
    text = "" if pd.isna(value) else " ".join(str(value).lower().split())
    return "" if text in _MISSING_VALUE_STRINGS else text


def parse_number(text: str) -> float:
    """Parse normalized `text` such as `2.3e8`, `2.3 x 10^8`, `1,200`, `0,1`, `10%` or `1/10`.

    Return NaN for empty text, and raise `ValueError` for text that is not a number.
    """
    if not text:
        return np.nan
    if power := _POWER_OF_TEN_PATTERN.fullmatch(text):
        mantissa = parse_number((power["mantissa"] or "1").replace(",", "."))
        exponent = int(power["exponent"].translate(_ASCII_TRANSLATION))
        return float(f"{mantissa:f}e{exponent}")
    text = text.translate(_ASCII_TRANSLATION)
    if text.endswith("%") and text != "%":
        return parse_number(text[:-1].strip()) / 100
    fraction = _FRACTION_PATTERN.fullmatch(text)
    if fraction and parse_number(fraction["denominator"]) > 0:
        return parse_number(fraction["numerator"]) / parse_number(fraction["denominator"])
    if grouped_digits := _THOUSANDS_PATTERN.fullmatch(text):
        return float(text.replace(grouped_digits["separator"] or ".", ""))
    if _DECIMAL_PATTERN.fullmatch(text) or text == "inf":
        return float(text.replace(",", "."))
    raise ValueError(text)


def parse_colony_count(text: str) -> tuple[float, bool]:
    """Return the count in normalized `text`, and whether it is a lower bound, or raise `ValueError`.

    `>500` gives (501, True), and an uncountable plate such as `tntc` gives (inf, True).
    """
    if text.replace(".", "") in _UNCOUNTABLE_STRINGS:
        return np.inf, True
    if _AMBIGUOUS_PERIOD_PATTERN.fullmatch(text):
        raise ValueError(text)
    if bound := _LOWER_BOUND_PATTERN.fullmatch(text):
        min_count, _ = parse_colony_count(bound["operand"] or bound["minimum"])
        if bound["operator"] == ">":
            min_count += 1
        if not 1 <= min_count < np.inf:
            raise ValueError(text)
        return min_count, True
    return parse_number(text), False


def parse_column(
    values: pd.Series, parse_text: Callable[[str], float | tuple[float, bool]], format_error: Callable[[int], str]
) -> Floats:
    """Return `parse_text` of each normalized entry of `values` as a float array, parsing each distinct entry once.

    If `parse_text` raises `ValueError`, raise one whose message is `format_error` of the first such row's position.
    """
    codes, distinct_texts = pd.factorize(values.astype(object).map(_format_for_parsing))
    parsed_values = []
    for code, text in enumerate(distinct_texts):
        try:
            parsed_values.append(parse_text(normalize_text(text)))
        except ValueError:
            raise ValueError(format_error(int(np.argmax(codes == code)))) from None
    return np.array(parsed_values, dtype=np.float64)[codes]


def _format_for_parsing(value: object) -> str:
    """Return `value` as text. A float gets scientific notation, so its period cannot be a thousands separator."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating) and not np.isnan(value):
        return f"{value:.17e}"
    return normalize_text(value)


def factorize_labels(values: pd.Series) -> tuple[Ints, np.ndarray]:
    """Return each entry's index among the distinct labels of `values`, −1 for a blank, and those labels.

    Labels are sorted, except that categories keep their order. Extra whitespace is removed, and floats become integers
    if all are integral, as when blanks turned an integer column into floats.
    """
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    raw_codes, distinct_values = pd.factorize(values, sort=is_categorical)
    raw_labels = distinct_values.tolist()
    normalized_labels: list[Any]  # all numbers or all strings
    if all(isinstance(label, float) and label.is_integer() and abs(label) < _MAX_EXACT_INTEGER for label in raw_labels):
        normalized_labels = list(map(int, raw_labels))
    elif all(isinstance(label, Real) for label in raw_labels):
        normalized_labels = raw_labels
    else:
        normalized_labels = [" ".join(str(label).split()) for label in raw_labels]
    labels = [label for label in dict.fromkeys(normalized_labels) if label != ""]
    if not is_categorical:
        labels.sort()
    code_by_label = {label: code for code, label in enumerate(labels)}
    # The last entry maps the raw code of a missing value, −1, to itself.
    codes = np.array([*(code_by_label.get(label, -1) for label in normalized_labels), -1])[raw_codes]
    return codes, np.array(labels, dtype=object if labels and isinstance(labels[0], str) else None)
