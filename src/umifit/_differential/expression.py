"""Differential expression within one group of samples: from their counts to the columns of the result table."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from umifit._core.glm.design import Design, reparameterize_for_contrast
from umifit._core.numerics.pvalues import adjust_pvalues
from umifit._core.utils.arrays import Bools, Floats

from .contrast_fit import ContrastData, TestResult
from .deseq import RawVarianceMode, run_exact_test
from .deseq2 import compute_independent_filter, run_deseq2_test
from .lfc_shrinkage import shrink_log_fold_changes
from .quasi_likelihood import run_quasi_likelihood_test

type ExpressionTestMethod = Literal["ql", "wald", "lrt", "deseq"]

# The status of a group that cannot be tested, and its explanation in messages.
SKIP_REASONS = {
    "too_few_samples": "the contrast is not estimable from the samples with enough cells",
    "no_replicates": "the design leaves no replicates to estimate the variance from",
}
_DESEQ_COLUMN_PREFIXES = ("mean_", "w_", "z_", "raw_variance_")  # these columns are 0, not NaN, for an all-zero gene
_WEIGHT_DECIMALS = 9  # removes the rounding error of the pseudoinverse from a contrast's weights


@dataclass(frozen=True)
class ExpressionTestSettings:
    """The arguments of `tl.differential_expression` that select and configure the test."""

    method: ExpressionTestMethod
    shrink: bool
    alpha: float
    raw_variance: RawVarianceMode
    n_jobs: int | None


def select_compared_samples(design: Design, contrast: Floats, settings: ExpressionTestSettings) -> Bools:
    """Return a mask of the samples that enter the test: all, or for `method="deseq"` those of the two compared levels.

    Raise a ValueError if `settings` do not support `design` or `contrast` (tested combinations × coefficients).
    """
    if settings.shrink and len(contrast) > 1:
        raise ValueError(
            "shrink=True needs a single fold change, but contrast is a joint test. "
            "Test one contrast, or remove shrink=True."
        )
    if settings.method != "deseq":
        return np.ones(len(design.unique_row_index), dtype=bool)
    if design.is_categorical and len(design.levels) == 1 and len(contrast) == 1:
        level_weights = (contrast @ np.linalg.pinv(design.unique_rows)).ravel().round(_WEIGHT_DECIMALS)
        if sorted(level_weights[level_weights != 0]) == [-1, 1]:
            return level_weights[design.unique_row_index] != 0
    raise ValueError(
        'method="deseq" compares two levels of one factor, as with "~ condition" and ("condition", "stim", "ctrl"). '
        'For covariates and other contrasts, use method="ql" or "wald".'
    )


def get_skip_reason(design_matrix: Floats, contrast: Floats) -> str | None:
    """Return the key of `SKIP_REASONS` for which `contrast` cannot be tested on the rows `design_matrix`, or None."""
    if len(design_matrix) < 2:
        return "too_few_samples"
    contrast_design = reparameterize_for_contrast(design_matrix, contrast)
    if contrast_design is None:
        return "too_few_samples"
    n_samples, n_coefficients = contrast_design.shape
    return "no_replicates" if n_samples == n_coefficients else None


def run_expression_test(
    counts: Floats,
    size_factors: Floats,
    design_matrix: Floats,
    contrast: Floats,
    gene_mask: Bools,
    settings: ExpressionTestSettings,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Test `contrast` for the genes in `gene_mask`, on the `counts` (samples × genes) of one group.

    The group must have no skip reason. Return the result table and the table of dispersion estimates, each with a row
    for every gene, tested or not.
    """
    contrast_design = reparameterize_for_contrast(design_matrix, contrast)
    assert contrast_design is not None
    n_genes = len(gene_mask)
    table = create_untested_table(np.where(gene_mask, "all_zero", "masked"))
    table["baseMean"] = np.where(gene_mask, (counts / size_factors[:, None]).mean(axis=0), np.nan)
    tested_genes = np.flatnonzero(gene_mask & counts.any(axis=0))
    if len(tested_genes) == 0:
        return table, pd.DataFrame(index=range(n_genes))

    data = ContrastData(counts[:, tested_genes], size_factors, contrast_design, len(contrast), settings.n_jobs)
    result = _run_test_method(data, settings)
    for name, values in _build_result_columns(data, result, settings).items():
        if name in table:
            column = table[name].to_numpy(copy=True)
        else:
            column = np.full(n_genes, False if values.dtype == bool else np.nan)
        if name.startswith(_DESEQ_COLUMN_PREFIXES):
            column[gene_mask] = 0
        column[tested_genes] = values
        table[name] = column
    dispersions = pd.DataFrame(result.dispersion_estimates | {"dispersion": result.dispersion}, index=tested_genes)
    return table, dispersions.reindex(pd.RangeIndex(n_genes))


def create_untested_table(status: np.ndarray) -> pd.DataFrame:
    """Return a result table with a row for each element of `status`, and NaN in all numeric columns."""
    numeric_columns = dict.fromkeys(["baseMean", "log2FoldChange", "lfcSE", "stat", "pvalue", "padj"], np.nan)
    return pd.DataFrame(numeric_columns | {"status": pd.Series(status, dtype=object)})


def _run_test_method(data: ContrastData, settings: ExpressionTestSettings) -> TestResult:
    """Test every gene of `data` with `settings.method`."""
    match settings.method:
        case "ql":
            return run_quasi_likelihood_test(data)
        case "deseq":
            tested_column = data.design_matrix[:, -1]
            return run_exact_test(data, tested_column > tested_column.mean(), settings.raw_variance)
        case "wald" | "lrt":
            return run_deseq2_test(data, use_wald=settings.method == "wald")


def _build_result_columns(
    data: ContrastData, result: TestResult, settings: ExpressionTestSettings
) -> dict[str, np.ndarray]:
    """Return the table's columns for the tested genes: `result` in log2, with the status and the adjusted p-values.

    Apply independent filtering and fold change shrinkage where `settings` call for them.
    """
    status = np.where(np.isfinite(result.pvalue), "ok", "not_converged").astype(object)
    if result.outlier_mask is not None:
        status[result.outlier_mask] = "outlier"
    pvalue = np.where(status == "ok", result.pvalue, np.nan)
    if settings.method in {"wald", "lrt"}:
        passes_filter = compute_independent_filter(pvalue, data.base_mean, settings.alpha)
        status[(status == "ok") & ~passes_filter] = "low_count"
    columns = {
        "log2FoldChange": result.effect / np.log(2),
        "lfcSE": result.standard_error / np.log(2),
        "stat": result.statistic,
        "pvalue": pvalue,
        "padj": adjust_pvalues(np.where(status == "ok", pvalue, np.nan)),
        "status": status,
        "unbounded": result.unbounded,
    }
    if settings.shrink:
        posterior_mean, posterior_sd = shrink_log_fold_changes(result.effect, result.standard_error, result.pvalue)
        columns |= {"log2FoldChange_shrunk": posterior_mean / np.log(2), "lfcSE_shrunk": posterior_sd / np.log(2)}
    return columns | result.extra_columns
