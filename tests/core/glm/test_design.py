"""Design matrices from formulas, and their contrasts."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from umifit._core.glm.design import Design, reparameterize_for_contrast


@pytest.fixture
def table():
    """A table of 12 rows with categorical, integer, continuous and boolean columns."""
    return pd.DataFrame(
        {
            "condition": pd.Categorical(["ctrl", "stim"] * 6, ["unused", "ctrl", "stim"]),
            "cell type": np.repeat(["B", "T/NK", "é +"], 4),
            "donor": np.repeat([1, 2, 3, 4, 5, 6], 2),
            "dose": np.tile([0, 1, 5], 4),
            "x": np.geomspace(1, 9, 12),
            "flag": np.repeat([True, False], 6),
        },
        index=list("abcdefghijkl"),
    )


@pytest.mark.parametrize(
    "formula", ["~ 1", "~ 0 + condition + x", "~ `cell type` * condition + flag:x", "condition / x"]
)
def test_matrices_match_formulaic_without_unused_levels(table, formula):
    design = Design.from_table(formula, table)
    object_table = table.astype({"condition": str, "flag": str}).astype({"condition": object, "cell type": object})
    expected = formulaic.model_matrix(formula, object_table.astype({"flag": object}))
    assert design.coefficient_names == list(expected.columns)
    np.testing.assert_array_equal(design.matrix, expected.to_numpy(float))


def test_spaces_need_no_backticks_and_functions_apply(table):
    design = Design.from_table("~ C(cell type) + np.log(x)", table)
    assert design.coefficient_names == ["Intercept", "cell type[T.T/NK]", "cell type[T.é +]", "log(x)"]
    np.testing.assert_allclose(design.matrix[:, -1], np.log(table["x"]))


@pytest.mark.parametrize("formula", ["~ print(x)", "~ {x + 1}", "~ I(x * 2)", "~ C(x.sum())", "~ 2:x"])
def test_formulas_are_not_evaluated_as_code(table, formula):
    with pytest.raises(ValueError, match="not run as code"):
        Design.from_table(formula, table)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("~ conditoin", "Did you mean 'condition'"),
        ("x ~ condition", "one list of terms"),
        ("~ condition +", "not a formula"),
        ("~ donor + condition", r"slope. Write C\(donor\)"),
        ("~ C(donor) + cell type", "'donor', 'cell type' are confounded"),
        ("~ log(dose)", r"'log\(dose\)' is not a finite number for the rows 'a', 'd'"),
    ],
)
def test_errors_for_invalid_designs_name_the_cause(table, formula, message):
    with pytest.raises((ValueError, KeyError), match=message):
        Design.from_table(formula, table)


def test_error_for_missing_values_names_their_rows(table):
    table.loc["c", "condition"] = None
    with pytest.raises(ValueError, match="'condition' is missing for the cells 'c'"):
        Design.from_table("~ condition", table, row_description="cells")


@pytest.mark.parametrize("values", [[0, 1, 5] * 4, [1, 1, 2, 2, 3], [7, 8, 9] * 2])
def test_repeated_integers_must_be_declared_categorical_or_numeric(values):
    table = pd.DataFrame({"chip": values})
    with pytest.raises(ValueError, match=r"slope. Write C\(chip\).*I\(chip\)"):
        Design.from_table("~ chip", table)
    assert [len(Design.from_table(f"~ {function}(chip)", table).coefficient_names) for function in "CI"] == [3, 2]


@pytest.mark.parametrize(
    ("name", "values"),
    [("dose", [0, 1, 5] * 4), ("n_samples", [1, 2, 3] * 4), ("x", [0.0, 1, 2] * 4), ("x", [31, 44, 44, 58, 72])],
)
def test_unambiguously_numeric_integers_are_fitted_as_a_slope(name, values):
    np.testing.assert_array_equal(Design.from_table(f"~ {name}", pd.DataFrame({name: values})).matrix[:, 1], values)


def test_contrast_of_two_of_several_doses_requires_an_explicit_type(table):
    with pytest.raises(ValueError, match=r"C\(dose\).*I\(dose\)"):
        Design.from_table("~ dose", table).build_contrast_matrix(("dose", 5, 0))
    np.testing.assert_array_equal(Design.from_table("~ I(dose)", table).build_contrast_matrix(("dose", 5, 0)), [[0, 5]])


@pytest.mark.parametrize(
    ("formula", "contrast", "expected"),
    [
        ("~ condition", ("condition", "ctrl", "stim"), [[0, -1]]),
        ("~ 0 + condition", ["condition", "stim", "ctrl"], [[-1, 1]]),
        ("~ 0 + condition", "condition", [[-1, 1]]),
        ("~ C(dose)", ("dose", "5", 1), [[0, -1, 1]]),
        ("~ C(dose)", "C(dose)", [[0, 1, 0], [0, 0, 1]]),
        ("~ flag", ("flag", True, False), [[0, 1]]),
        ("~ log2(x)", ("x", 8, 2), [[0, 2]]),
        ("~ condition * x", "x:condition", [[0, 0, 0, 1]]),
        ("~ condition * x", ["x", "condition[T.stim]:x"], [[0, 0, 1, 0], [0, 0, 0, 1]]),
        ("~ condition * x", ("condition", "stim", "ctrl"), [[0, 1, 0, 0]]),
        ("~ condition", np.array([0, 2]), [[0, 2]]),
    ],
)
def test_each_form_of_contrast_gives_the_expected_matrix(table, formula, contrast, expected):
    np.testing.assert_array_equal(Design.from_table(formula, table).build_contrast_matrix(contrast), expected)


@pytest.mark.parametrize(
    "contrast", ["stim", ("condition", "stim", "stim"), ("condition", "stim", "unused"), ("x", 1, 2), [0, 0], [1], None]
)
def test_invalid_contrasts_raise(table, contrast):
    with pytest.raises((ValueError, TypeError), match="contrast"):
        Design.from_table("~ condition", table).build_contrast_matrix(contrast)


@given(st.integers(0, 1000), st.integers(1, 4))
def test_reparameterizing_for_a_contrast_preserves_the_model(seed, n_tested):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(9, 4)) * np.geomspace(0.01, 1e4, 4)
    contrast = rng.normal(size=(n_tested, 4))
    coefficients = rng.normal(size=4)
    reparameterized = reparameterize_for_contrast(matrix, contrast)
    new_coefficients = np.linalg.lstsq(reparameterized, matrix @ coefficients)[0]
    np.testing.assert_allclose(reparameterized @ new_coefficients, matrix @ coefficients, rtol=1e-5)
    np.testing.assert_allclose(new_coefficients[-n_tested:], contrast @ coefficients, rtol=1e-4)


def test_reparameterizing_a_subset_of_rows_returns_none_unless_the_contrast_is_estimable(table):
    design = Design.from_table("~ C(donor) + condition", table)
    contrast = design.build_contrast_matrix("condition")
    assert reparameterize_for_contrast(design.matrix[4:], contrast).shape == (8, 5)
    assert reparameterize_for_contrast(design.matrix[::2], contrast) is None
    assert reparameterize_for_contrast(design.matrix[[0, 3, 4, 7]], contrast) is None
