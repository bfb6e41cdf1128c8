"""The public functions for burst kinetics."""

from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

from umifit._bursting import fit
from umifit._bursting.io.contrast import compare_contrast_groups, resolve_contrast_groups
from umifit._bursting.io.units import resolve_copy_numbers, resolve_half_lives
from umifit._core.fits.io.inputs import is_default_size_factor_key, resolve_exposures
from umifit._core.fits.io.steps import prepare_fit, store_fit
from umifit._core.storage import columns, feature_types, keys, results, transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.columns import Mask
from umifit._core.utils.validation import validate_fraction
from umifit._docs import add_shared_docs


@accept_accessors()
@add_shared_docs
def fit_telegraph(
    adata: AnnData,
    *,
    intervals: float | None = 0.95,
    copies: int | Key = 1,
    capture: float = 1.0,
    half_life: Key | float | None = None,
    groupby: Key | None = None,
    size_factors: Key | None = keys.SIZE_FACTORS_KEY,
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Fit the two-state promoter model to each gene: y ~ Poisson(size factor × k_syn × p), p ~ Beta(k_on, k_off).

    Writes `var["telegraph_mean"]`, `_k_on`, `_k_off` and `_k_syn` (per mRNA lifetime), `_on_fraction`,
    `_burst_frequency` (k_on) and `_burst_size` (k_syn / k_off, at size factor 1), each of those two with `_low` and
    `_high`, `_n_cells`, `_loglik`, `_status` and `_regime`:

    - `"poisson"`: no evidence of bursts. All point estimates of rates are NaN.
    - `"bursty"`: the negative binomial limit is not rejected, so the data do not bound k_off and k_syn, which are NaN.
    - `"two_state"`: that limit is rejected.

    The fit itself is stored in `varm["telegraph_fit"]` and `uns["telegraph"]`. A gene with over 20% of its entries
    missing is fitted, with the status `"many_missing"`. Genes with counts above 50,000 are not fitted. A mixture of
    cell types is confounded with bursting, so fit within one type, with `groupby` or `mask_obs`.

    Parameters
    ----------
    adata
        Raw counts, cells × genes. NaN marks an entry that was not observed.
    intervals
        The confidence level of the profile-likelihood intervals, or None to skip them. An unbounded end is 0 or
        infinity.
    copies
        1 gives the rates of the gene as a whole. 2 models the counts as the sum of two independent alleles, and gives
        the rates of each. A `.var` column sets this by gene.
    capture
        The fraction of molecules detected in a cell with size factor 1. k_syn and burst size are divided by it.
    half_life
        The mRNA half-life in hours: a `.var` column, or one number for all genes. It adds `_k_on_per_hour` and the
        corresponding columns for the other rates.
    $groupby
    $size_factors
    $layer
    $mask_obs
    $mask_var
    $key_added
    $n_jobs
    $copy

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_telegraph(5000, 1, k_on=0.5, k_off=0.5, k_syn=40)
    >>> uf.tl.fit_telegraph(adata)
    >>> gene = uf.get.params(adata, "telegraph").iloc[0]
    >>> gene["regime"], bool(gene["burst_size_low"] < 40 / 0.5 < gene["burst_size_high"])
    ('two_state', True)
    """
    if intervals is not None:
        intervals = validate_fraction(
            "intervals", intervals, "a confidence level such as 0.95, or None", allow_one=False
        )
    capture = validate_fraction("capture", capture, "a fraction in (0, 1], such as 0.1 for 10%", allow_one=True)
    inputs, key = prepare_fit(
        adata,
        "telegraph",
        key_added,
        copy,
        layer=layer,
        size_factors=size_factors,
        groupby=groupby,
        mask_obs=mask_obs,
        mask_var=mask_var,
        n_jobs=n_jobs,
    )
    model = fit.fit_telegraph(
        inputs.counts,
        inputs.cell_selection.cells,
        confidence_level=intervals,
        copies=resolve_copy_numbers(adata, copies, inputs.gene_mask),
        half_life=resolve_half_lives(adata, half_life, inputs.gene_mask),
    )
    settings = {"intervals": intervals, "copies": copies, "capture": capture, "half_life": half_life}
    size_unit = "detected molecules at exposure 1" if capture == 1 else "molecules at exposure 1"
    units = {"rates": "per mRNA lifetime", "burst_size": size_unit}
    return store_fit(adata, key, inputs, model, copy, **settings, units=units)


@accept_accessors()
@add_shared_docs
def differential_bursting(
    adata: AnnData,
    contrast: tuple[str, object, object],
    *,
    sample_key: Key | Sequence[Key] | None,
    groupby: Key | None = None,
    copies: int | Key = 1,
    size_factors: Key | None = keys.SIZE_FACTORS_KEY,
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Test whether burst frequency or burst size differs between two conditions, cell types or alleles.

    The table is also stored in `uns["differential_bursting"]`, for :func:`umifit.get.results`.

    Parameters
    ----------
    adata
        Raw counts, cells × genes.
    contrast
        `("condition", "stim", "ctrl")` compares the cells with two labels of an `.obs` column, the first against the
        second. `("layers", "cast", "c57")` compares two layers of the same cells, whose sum gives the default size
        factors. Both use the same size factors, so that library size is not confounded with burst size.
    sample_key
        The `.obs` column or columns that identify samples. Each sample is fitted separately, and the difference is
        tested against the variation between samples, in pairs if they occur in both the test and the reference. None
        assumes that the cells are independent replicates, and runs likelihood-ratio tests.
    groupby
        An `.obs` column whose groups are tested separately. P-values are adjusted within each group.
    copies
        1 compares the rates of the gene as a whole. 2 models the counts as the sum of two independent alleles, and
        compares the rates of each. A `.var` column sets this by gene.
    $size_factors
    $layer
    $mask_obs
    $mask_var
    key_added
        The key in `.uns`, instead of `"differential_bursting"`.
    $n_jobs

    Returns
    -------
    A row for each `gene` and `group`, with `log2FoldChange`, its 95% interval `_low` and `_high`, `pvalue` and `padj`
    under each of the prefixes `frequency_` and `size_`. `status` is `"ok"`, or the reason why there is no fold change.

    Examples
    --------
    >>> import anndata, umifit as uf
    >>> parts = {k_on: uf.datasets.simulate_telegraph(1000, 1, k_on=k_on, k_off=10, k_syn=100) for k_on in (0.5, 2)}
    >>> adata = anndata.concat(parts, label="k_on", index_unique="-")
    >>> test = uf.tl.differential_bursting(adata, ("k_on", 2, 0.5), sample_key=None).iloc[0]
    >>> round(test["frequency_log2FoldChange"]), bool(test["size_pvalue"] > 0.05)
    (2, True)
    """
    transaction.validate_adata(adata, copy=False)
    function_name = keys.DIFFERENTIAL_BURSTING_KEY
    key = keys.validate_output_key(adata.uns, function_name if key_added is None else key_added, keys.RESULTS_TYPE_KEY)
    obs_mask = columns.resolve_mask(adata, "obs", mask_obs)
    test, reference = resolve_contrast_groups(adata, contrast, layer, obs_mask, n_jobs)
    has_custom_exposures = not is_default_size_factor_key(size_factors)
    gene_mask = feature_types.resolve_feature_mask(adata, mask_var, has_custom_exposures=has_custom_exposures)
    matrices = [test.counts] if test.counts is reference.counts else [test.counts, reference.counts]
    compared_mask = test.obs_mask | reference.obs_mask
    exposure, size_factor_changes = resolve_exposures(adata, matrices, size_factors, compared_mask, layer, gene_mask)
    copy_numbers = resolve_copy_numbers(adata, copies, gene_mask)
    table = compare_contrast_groups(
        adata, [test, reference], exposure, gene_mask, copy_numbers, sample_key=sample_key, groupby=groupby
    )
    params = {
        "contrast": [str(part) for part in contrast],
        "sample_key": sample_key if sample_key is None or isinstance(sample_key, str) else list(sample_key),
        "groupby": groupby,
        "copies": copies,
        "size_factors": size_factors,
        "layer": layer,
    }
    changes = size_factor_changes | results.build_result_changes(key, function_name, table, params)
    transaction.apply_changes(adata, changes, copy=False)
    return table
