"""The public function for differential expression between samples."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import get_args

import pandas as pd
from anndata import AnnData

from umifit._core.glm.design import Contrast
from umifit._core.storage import feature_types, keys, results, transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.columns import Mask
from umifit._core.utils.messages import format_truncated_list, warn_caller
from umifit._core.utils.threads import resolve_n_threads
from umifit._core.utils.validation import validate_choice
from umifit._differential.deseq import RawVarianceMode
from umifit._differential.expression import SKIP_REASONS, ExpressionTestMethod, ExpressionTestSettings
from umifit._differential.groups import ExpressionTables, run_tests_by_group
from umifit._differential.io import SIZE_FACTOR_ESTIMATORS, is_size_factor_estimator, resolve_experiment
from umifit._docs import add_shared_docs

_FUNCTION_NAME = keys.DIFFERENTIAL_EXPRESSION_KEY


@accept_accessors(size_factors=SIZE_FACTOR_ESTIMATORS)
@add_shared_docs
def differential_expression(
    adata: AnnData,
    design: str,
    contrast: Contrast,
    *,
    sample_key: Key | Sequence[Key] | None,
    groupby: Key | None = None,
    method: ExpressionTestMethod = "ql",
    size_factors: Key | None = "ratio",
    min_cells: int = 5,
    shrink: bool = False,
    alpha: float = 0.05,
    raw_variance: RawVarianceMode = "auto",
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Test every gene for a difference between samples, in bulk data or in each cell type.

    Returns a table with a row for each gene and group: `gene`, `group` (with `groupby`), `baseMean`, `log2FoldChange`,
    `lfcSE`, `stat`, `pvalue`, `padj` (within the group), `status`, and `unbounded`, which marks fold changes that would
    be infinite and are computed with a pseudocount of 1/8. `uns["differential_expression"]` holds it as `"table"`, with
    the `"groups"`, `"samples"` and `"dispersions"` that were used. Nothing else in `adata` changes.

    Parameters
    ----------
    adata
        Raw counts: cells × genes, or samples × genes.
    design
        A formula of `.obs` columns, such as `"~ donor + condition"`.
    contrast
        `("condition", "stim", "ctrl")` for the first level over the second; the name of a coefficient, such as a
        numeric column; or a vector of weights. The name of a term, a list of names or a matrix is a joint test, which
        has no fold change.
    sample_key
        The `.obs` column or columns that identify the cells to sum into a pseudobulk sample. None assumes that each row
        is an independent sample, which cells from one donor are not.
    groupby
        An `.obs` column, such as the cell type, whose groups are tested separately. A group that cannot be tested
        keeps its rows, with the reason as their status, and is named in a warning.
    method
        `"ql"`: quasi-likelihood F-tests. `"wald"` and `"lrt"`: the tests of DESeq2. `"deseq"`: the exact test of Anders
        and Huber (2010) for two levels of a single factor, which adds the columns `mean_`, `w_`, `z_` and
        `raw_variance_` for `test` and `reference`.
    size_factors
        `"ratio"` is the median of ratios within each group, or `"poscounts"` if nearly every gene has a zero. `"total"`
        is the library size, and None makes them equal. Any other name is an `.obs` column with one value for each
        sample.
    min_cells
        A sample with fewer cells in a group is excluded from that group. It has no effect without a `sample_key`.
    shrink
        Add `log2FoldChange_shrunk` and `lfcSE_shrunk`: posterior means and standard deviations under a Cauchy
        prior fitted to the group's genes.
    alpha
        The false discovery rate for which `"wald"` and `"lrt"` optimize their independent filtering on the mean.
    raw_variance
        For `"deseq"`: the variance w in the raw variance w − z is the sample variance of each `"gene"`, or a local
        regression `"fit"` over all genes. `"auto"` is `"gene"` with at least 10 replicates, and otherwise `"fit"`.
    $layer
    $mask_obs
    mask_var
        The genes to test: a boolean array, or the name of a boolean `.var` column. Size factors are still estimated
        from all genes. Features that `var["feature_types"]` marks as other than genes are excluded, unless
        `size_factors` is a column or None.
    key_added
        The key in `.uns`, instead of `"differential_expression"`. Pass it to :func:`umifit.get.results` and the plots.
    $n_jobs

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_nb(600, 200, mean=2)
    >>> adata.obs["mouse"] = list("abcdef") * 100
    >>> adata.obs["treated"] = adata.obs["mouse"].isin(["a", "b", "c"])
    >>> adata.X = adata.X.toarray()
    >>> adata.X[adata.obs["treated"], 0] *= 4
    >>> table = uf.tl.differential_expression(adata, "~ treated", ("treated", True, False), sample_key="mouse")
    >>> int(table["padj"].idxmin()), round(table["log2FoldChange"][0])
    (0, 2)
    """
    settings = _build_test_settings(method, shrink, alpha, raw_variance, min_cells, n_jobs)
    transaction.validate_adata(adata, copy=False)
    key = keys.validate_output_key(adata.uns, _FUNCTION_NAME if key_added is None else key_added, keys.RESULTS_TYPE_KEY)
    has_custom_exposures = not is_size_factor_estimator(size_factors)
    gene_mask = feature_types.resolve_feature_mask(adata, mask_var, has_custom_exposures=has_custom_exposures)
    experiment = resolve_experiment(
        adata,
        design,
        contrast,
        sample_key=sample_key,
        groupby=groupby,
        size_factors=size_factors,
        min_cells=min_cells,
        layer=layer,
        mask_obs=mask_obs,
        gene_mask=gene_mask,
        n_jobs=n_jobs,
    )
    tables = run_tests_by_group(experiment, gene_mask, settings)
    params = {
        "groupby": groupby,
        "size_factors": size_factors,
        "min_cells": min_cells,
        "layer": layer,
        "design": design,
        "contrast": _format_contrast_title(contrast, is_joint_test=len(experiment.contrast) > 1),
        "coefficients": experiment.design.coefficient_names,
        "weights": experiment.contrast,
        "sample_key": sample_key if sample_key is None or isinstance(sample_key, str) else list(sample_key),
        "method": method,
        "shrink": bool(shrink),
        "alpha": alpha,
        "raw_variance": raw_variance,
    }
    _warn_skipped_or_failed_tests(tables, key)
    extra_tables = {"groups": tables.groups, "samples": tables.samples, "dispersions": tables.dispersions}
    changes = results.build_result_changes(key, _FUNCTION_NAME, tables.results, params, **extra_tables)
    transaction.apply_changes(adata, changes, copy=False)
    return tables.results


def _build_test_settings(
    method: ExpressionTestMethod,
    shrink: bool,
    alpha: float,
    raw_variance: RawVarianceMode,
    min_cells: int,
    n_jobs: int | None,
) -> ExpressionTestSettings:
    """Validate the arguments that do not depend on `adata`, and return those that configure the test."""
    validate_choice("method", method, get_args(ExpressionTestMethod.__value__))
    validate_choice("raw_variance", raw_variance, get_args(RawVarianceMode.__value__))
    resolve_n_threads(n_jobs)
    if not isinstance(alpha, Real) or not 0 < alpha < 1:
        raise ValueError(f"alpha must be a false discovery rate between 0 and 1, not {alpha!r}.")
    if not isinstance(min_cells, Integral) or min_cells < 0:
        raise ValueError(f"min_cells must be a non-negative integer, not {min_cells!r}.")
    return ExpressionTestSettings(method, shrink, alpha, raw_variance, n_jobs)


def _format_contrast_title(contrast: Contrast, *, is_joint_test: bool) -> str:
    """Return `contrast` as the text that is stored for plot titles, such as "condition: stim v ctrl"."""
    if isinstance(contrast, str):
        return contrast
    items = list(contrast)
    if len(items) == 3 and isinstance(items[0], str) and not is_joint_test:
        column, test_level, reference_level = items
        return f"{column}: {test_level} v {reference_level}"
    return ", ".join(map(str, items))


def _warn_skipped_or_failed_tests(tables: ExpressionTables, key: str) -> None:
    """Warn once about any skipped groups and unconverged fits in `tables`, which are stored in `uns[key]`."""
    problems = []
    for status, reason in SKIP_REASONS.items():
        skipped = tables.groups[tables.groups["status"] == status]
        if len(skipped) > 0:
            problems.append(f"Skipped {format_truncated_list(skipped['group'].tolist(), 10)}: {reason}.")
    n_failed = (tables.results["status"] == "not_converged").sum()
    if n_failed > 0:
        problems.append(f"{n_failed:,} fit(s) did not converge; check their counts for extreme values.")
    if problems:
        warn_caller(f"{' '.join(problems)} See the column 'status' and adata.uns[{key!r}]['groups'].")
