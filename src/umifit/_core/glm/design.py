"""Design matrices of tables, and contrasts of their coefficients.

formulaic sees only placeholder names and level indices, so no column name or label can be mistaken for code.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.labels import find_label_indices
from umifit._core.utils.messages import format_truncated_list

from .formula import (
    Formula,
    FormulaVariable,
    check_no_missing_values,
    check_unambiguous_type,
    evaluate_numeric_variable,
    is_categorical,
)

logger = logging.getLogger("umifit")

# (column, test, reference), the name of a coefficient or a term, several names, a vector, or a matrix of vectors.
type Contrast = str | Sequence[Any] | np.ndarray
type _Levels = dict[FormulaVariable, list[object]]

_RANK_TOLERANCE = 1e-9  # for unit columns: far above rounding error, far below any real difference between covariates
_ALIASING_TOLERANCE = 1e-6  # a coefficient with less weight than this in the null space is there by rounding error
_PLACEHOLDER_PATTERN = re.compile(r"v(?P<variable>\d+)(?:\[(?P<prefix>T\.|)(?P<level>\d+)\])?")


class _ModelMatrix(NamedTuple):
    """A matrix that formulaic built, with the user's names restored."""

    coefficient_names: list[str]
    term_indices: dict[str, list[int]]  # the columns of each term
    values: Floats  # rows × coefficients


@dataclass(frozen=True)
class Design:
    """A design matrix of full rank, held as its distinct rows."""

    formula: Formula
    levels: _Levels  # of each categorical variable, with the reference level first
    coefficient_names: list[str]  # such as "condition[T.stim]"
    term_indices: dict[str, list[int]]  # the indices of each term's coefficients
    unique_rows: Floats  # distinct rows × coefficients, in an order that does not depend on the table's
    unique_row_index: Ints  # for each row of the table, its index in `unique_rows`

    @classmethod
    def from_table(
        cls,
        formula: Formula | str,
        table: pd.DataFrame,
        *,
        row_description: str = "rows",
        level_order: np.ndarray | None = None,
    ) -> Design:
        """Build the design of `formula` for `table`, raising ValueError for missing values or a rank deficiency.

        `row_description` is the term for the table's rows in error messages. Passing the :attr:`level_order` of an
        earlier design of the same data reproduces its columns, and skips the check for ambiguous integer columns.
        """
        if not isinstance(formula, Formula):
            formula = Formula.from_string(formula, table.columns)
        check_no_missing_values(table, formula.columns, row_description=row_description)
        levels: _Levels = {}
        encoded = pd.DataFrame(index=range(len(table)))
        for i, variable in enumerate(formula.variables):
            values = table[variable.column]
            if is_categorical(variable, values):
                categorical = _to_categorical(values, variable.column, level_order)
                levels[variable] = categorical.categories.tolist()
                encoded[i] = categorical.codes
            else:
                if level_order is None:
                    check_unambiguous_type(variable, values)
                encoded[i] = evaluate_numeric_variable(variable, values, row_description)
        if formula.variables:
            unique_row_index = encoded.groupby(list(encoded)).ngroup().to_numpy().astype(np.int64)
        else:
            unique_row_index = np.zeros(len(table), np.int64)
        _, first_occurrences = np.unique(unique_row_index, return_index=True)
        matrix = _build_model_matrix(formula, levels, encoded.iloc[first_occurrences])
        design = cls(formula, levels, matrix.coefficient_names, matrix.term_indices, matrix.values, unique_row_index)
        design._check_rank(row_description)
        return design

    @cached_property
    def matrix(self) -> Floats:
        """The full design matrix: the table's rows × coefficients."""
        return self.unique_rows[self.unique_row_index]

    @property
    def level_order(self) -> np.ndarray:
        """The order of the levels in a form that can be saved: one row of (column, level) strings for each."""
        pairs = [(variable.column, str(level)) for variable, levels in self.levels.items() for level in levels]
        return np.array(pairs, dtype=object).reshape(-1, 2)

    @property
    def is_categorical(self) -> bool:
        """Whether the design has no numeric covariate."""
        return len(self.levels) == len(self.formula.variables)

    def build_contrast_matrix(self, contrast: Contrast) -> Floats:
        """Build the matrix C of the null hypothesis Cβ = 0: one row for a single effect, several for a joint test.

        `contrast` is (column, test, reference), one or several names of coefficients or terms, or one or several
        vectors of coefficient weights. Raise ValueError unless C is finite and has full row rank.
        """
        if isinstance(contrast, str):
            weights = self._build_named_contrast(contrast)
        elif not isinstance(contrast, Sequence | np.ndarray | pd.Series) or len(contrast) == 0:
            raise TypeError(f"contrast cannot be {contrast!r}. {self._format_contrast_hint()}")
        else:
            items = list(contrast)
            if all(isinstance(item, str) and self._find_coefficients(item) for item in items):
                weights = np.vstack([self._build_named_contrast(item) for item in items])
            elif isinstance(items[0], str) and len(items) == 3:
                weights = self._build_pairwise_contrast(*items)
            else:
                weights = self._parse_contrast_vectors(contrast)
        if not np.isfinite(weights).all() or np.linalg.matrix_rank(weights) < max(len(weights), 1):
            raise ValueError(
                f"contrast={contrast!r} gives coefficient weights that are all zero, not finite or linearly dependent. "
                f"{self._format_contrast_hint()}"
            )
        return weights

    def _find_coefficients(self, name: str) -> list[int]:
        """Return the coefficient indices of the coefficient or term `name`, or an empty list if there is none.

        Backticks, `C()`, `I()` and the order of an interaction's factors are ignored unless a name matches exactly.
        """
        indices_by_name = {coefficient: [i] for i, coefficient in enumerate(self.coefficient_names)} | self.term_indices
        if name in indices_by_name:
            return indices_by_name[name]
        normalized_name = _normalize_term_name(name)
        for candidate, indices in indices_by_name.items():
            if _normalize_term_name(candidate) == normalized_name:
                return indices
        return []

    def _build_named_contrast(self, name: str) -> Floats:
        """Build the contrast matrix of the hypothesis that the coefficient or term `name` has no effect."""
        indices = self._find_coefficients(name)
        if not indices:
            raise ValueError(
                f"contrast={name!r} is not a coefficient or a term of the design. {self._format_contrast_hint()}"
            )
        weights = np.eye(len(self.coefficient_names))[indices]
        # With no intercept a factor has a coefficient for each level, and no effect means that they are equal.
        spans_intercept = len(indices) > 1 and (self.unique_rows[:, indices].sum(axis=1) == 1).all()
        return weights[1:] - weights[0] if spans_intercept else weights

    def _build_pairwise_contrast(self, column: str, test: object, reference: object) -> Floats:
        """Build the one-row contrast matrix of the value `test` against the value `reference` of `column`.

        All other variables are at their reference level or at 0. Log a warning if `column` interacts with any of them.
        """
        if column not in self.formula.columns:
            raise ValueError(f"contrast names {column!r}, which is not in the design. {self._format_contrast_hint()}")
        encoded = pd.DataFrame(0, index=range(2), columns=range(len(self.formula.variables)))
        for i, variable in enumerate(self.formula.variables):
            if variable.column != column:
                continue
            if variable in self.levels:
                encoded[i] = [_find_level_index(self.levels[variable], label, column) for label in (test, reference)]
            else:
                values = pd.Series([test, reference], index=["test", "reference"])
                encoded[i] = evaluate_numeric_variable(variable, values, "contrast's")
                self._check_slope_contrast(variable, encoded[i].to_numpy())
        self._warn_about_interactions(column)
        return -np.diff(_build_model_matrix(self.formula, self.levels, encoded).values, axis=0)

    def _warn_about_interactions(self, column: str) -> None:
        """Log a warning if `column` shares a term with other variables, on which its effect then depends."""
        terms = [term for term in self.formula.terms if any(variable.column == column for variable in term)]
        column_variables = {variable.name for variable in self.formula.variables if variable.column == column}
        other_variables = {variable.name for term in terms for variable in term} - column_variables
        if other_variables:
            message = "%r interacts with %s, so the contrast is its effect where those are at their first level, or 0."
            logger.warning(message, column, format_truncated_list(sorted(other_variables)))

    def _check_slope_contrast(self, variable: FormulaVariable, contrast_values: Floats) -> None:
        """Raise ValueError if both `contrast_values` occur in a numeric `variable` that has other values too.

        Such a contrast looks like a comparison of two groups, but would test a slope through all values. A variable
        with an explicit function, such as `I(dose)`, passes.
        """
        values = np.unique(self.unique_rows[:, self.term_indices.get(variable.name, [])])
        if variable.function is None and len(values) > 2 and np.isin(contrast_values, values).all():
            name = variable.column
            raise ValueError(
                f"contrast names two values of {name!r}, which is fitted as a slope through all {len(values):,} of "
                f"them. Write C({name}) in the design to compare those two, or I({name}) for the slope between them."
            )

    def _parse_contrast_vectors(self, contrast: Contrast) -> Floats:
        """Convert one or several vectors of weights to a matrix with one column for each coefficient."""
        try:
            weights = np.atleast_2d(np.array(contrast, dtype=np.float64))
        except TypeError, ValueError:
            raise ValueError(f"contrast={contrast!r} has no supported form. {self._format_contrast_hint()}") from None
        if weights.shape[1:] != (len(self.coefficient_names),):
            raise ValueError(
                f"contrast has shape {np.shape(contrast)}, but a contrast vector needs {len(self.coefficient_names)} "
                f"numbers, for {format_truncated_list(self.coefficient_names, 30)}."
            )
        return weights

    def _format_contrast_hint(self) -> str:
        """Format the sentence of an error message that lists the valid forms of a contrast for this design."""
        terms = format_truncated_list(list(self.term_indices), 12)
        coefficients = format_truncated_list(self.coefficient_names, 12)
        return (
            f"Pass (column, test, reference), a vector, one of the terms {terms}, or one of the coefficients "
            f"{coefficients}."
        )

    def _check_rank(self, row_description: str) -> None:
        """Raise ValueError, naming the aliased terms and coefficients, unless the design has full column rank."""
        if not self.coefficient_names:
            raise ValueError("The design has no coefficients. Keep its intercept, or add a term.")
        normalized = self.unique_rows / _compute_column_norms(self.unique_rows)
        null_space = linalg.null_space(np.linalg.qr(normalized, mode="r"), _RANK_TOLERANCE)
        is_aliased = np.abs(null_space).sum(axis=1) > _ALIASING_TOLERANCE
        if not is_aliased.any():
            return
        terms = [name for name, columns in self.term_indices.items() if is_aliased[columns].any()]
        terms = [name for name in terms if name != "Intercept"]
        if len(terms) > 1:
            cause = f"The terms {format_truncated_list(terms)} are confounded"
        else:
            cause = f"The term {format_truncated_list(terms)} is redundant"
        coefficients = format_truncated_list(np.array(self.coefficient_names)[is_aliased])
        raise ValueError(
            f"{cause} in these {row_description}, so the design is not of full rank: the coefficients {coefficients} "
            "are not identifiable. A term may be constant, or determined by another (as a condition is by the donor, "
            "unless donors are paired), or lack a combination of levels. Remove it."
        )


def reparameterize_for_contrast(matrix: Floats, contrast: Floats) -> Floats | None:
    """Return a design matrix of the same model whose last coefficients are Cβ, for the contrast matrix C = `contrast`.

    Its other columns are then the null model. `matrix` may be a rank-deficient subset of a design's rows; the result
    has full rank. Return None if the contrast is not estimable from those rows.
    """
    # Eliminating coefficients, instead of rotating them, keeps indicator columns sparse.
    _, pivots = linalg.qr(contrast / _compute_column_norms(matrix), mode="r", pivoting=True)
    eliminated = pivots[: len(contrast)]
    remaining = np.sort(pivots[len(contrast) :])
    tested_columns = np.linalg.solve(contrast[:, eliminated].T, matrix[:, eliminated].T).T
    null_columns = matrix[:, remaining] - tested_columns @ contrast[:, remaining]
    rounding_bound = _RANK_TOLERANCE * np.abs(tested_columns) @ np.abs(contrast[:, remaining])
    null_columns[np.abs(null_columns) < rounding_bound] = 0
    columns = np.column_stack([null_columns, tested_columns])

    independent_indices: list[int] = []
    basis = np.empty((len(matrix), 0))
    for j, residual in enumerate((columns / _compute_column_norms(columns)).T):
        for _ in range(2):  # Gram-Schmidt needs a second pass to be accurate
            residual = residual - basis @ (basis.T @ residual)
        norm = np.linalg.norm(residual)
        if norm > _RANK_TOLERANCE:
            basis = np.column_stack([basis, residual / norm])
            independent_indices.append(j)
        elif j >= len(remaining):
            return None
    return columns[:, independent_indices]


def _to_categorical(values: pd.Series, column: str, level_order: np.ndarray | None) -> pd.Categorical:
    """Convert the `values` of `column` to a categorical with no unused levels.

    If a saved :attr:`Design.level_order` is given, the levels follow it, and those that it lacks come last.
    """
    categorical = pd.Categorical(values).remove_unused_categories()
    if level_order is None:
        return categorical
    rank = {level: index for index, (name, level) in enumerate(level_order) if name == column}
    levels = sorted(categorical.categories, key=lambda level: rank.get(str(level), len(level_order)))
    return categorical.reorder_categories(levels)


def _normalize_term_name(name: str) -> list[str]:
    """Return the sorted factors of a term's or coefficient's `name`, without backticks, `C()` or `I()`."""
    unwrapped = re.sub(r"\b[CI]\((.*?)\)", r"\1", name.replace("`", ""))
    return sorted(factor.strip() for factor in unwrapped.split(":"))


def _find_level_index(levels: Sequence[object], label: object, column: str) -> int:
    """Return the index of a contrast's `label` in the `levels` of `column`, where 1 matches "1"; raise if absent."""
    indices = find_label_indices(levels, label)
    if not indices:
        raise ValueError(
            f"contrast names {label!r}, which does not occur in {column!r}. "
            f"Choose from {format_truncated_list(levels, 12)}."
        )
    return indices[0]


def _build_model_matrix(formula: Formula, levels: _Levels, encoded: pd.DataFrame) -> _ModelMatrix:
    """Build the design matrix of `formula` with formulaic, with its coefficient names and terms.

    Column i of `encoded` holds `formula.variables[i]`: its numeric values, or indices into its `levels`.
    """
    import formulaic

    variables = formula.variables
    data = pd.DataFrame(index=range(len(encoded)))
    for i, variable in enumerate(variables):
        values = encoded[i].to_numpy()
        data[f"v{i}"] = pd.Categorical(values, range(len(levels[variable]))) if variable in levels else values * 1.0

    def replace_placeholder(match: re.Match[str]) -> str:
        """Return the user's name for one placeholder, such as "condition[T.stim]" for "v0[T.1]"."""
        variable = variables[int(match["variable"])]
        if not match["level"]:
            return variable.name
        return f"{variable.name}[{match['prefix']}{levels[variable][int(match['level'])]}]"

    def restore_name(name: str) -> str:
        """Return the user's name for formulaic's `name` of a term or a coefficient."""
        return "Intercept" if name == "1" else _PLACEHOLDER_PATTERN.sub(replace_placeholder, name)

    terms = [":".join(f"v{variables.index(variable)}" for variable in term) or "1" for term in formula.terms]
    matrix = formulaic.Formula(" + ".join(["0", *terms])).get_model_matrix(data, output="numpy", context={})
    spec = matrix.model_spec
    return _ModelMatrix(
        [restore_name(name) for name in spec.column_names],
        {restore_name(str(term)): list(indices) for term, indices in spec.term_indices.items() if indices},
        np.array(matrix, np.float64, order="C"),
    )


def _compute_column_norms(matrix: Floats) -> Floats:
    """Compute the Euclidean norm of each column, with 1 for a column of zeros so that it is safe to divide by."""
    norms = np.linalg.norm(matrix, axis=0)
    return np.where(norms > 0, norms, 1)
