"""The public per-gene fits: Poisson, negative binomial, zero-inflated negative binomial and binomial."""

from typing import get_args

from anndata import AnnData

from umifit._core.fits import fit
from umifit._core.fits.io.inputs import add_design_covariates, with_library_size_exposures
from umifit._core.fits.io.steps import prepare_fit, store_fit
from umifit._core.models.nb_fit import DispersionMode
from umifit._core.storage import keys
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.columns import Mask
from umifit._core.utils.validation import validate_choice, validate_dispersion
from umifit._docs import add_shared_docs


@accept_accessors()
@add_shared_docs
def fit_poisson(
    adata: AnnData,
    *,
    groupby: Key | None = None,
    size_factors: Key | None = keys.SIZE_FACTORS_KEY,
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Fit a Poisson distribution to each gene, with mean μ = size factor × mean.

    Writes `var["poisson_mean"]` (Σ counts / Σ size factors), `"poisson_loglik"` and `"poisson_status"`, and stores the
    fit itself in `varm["poisson_fit"]` and `uns["poisson"]`.

    Parameters
    ----------
    adata
        Raw counts, cells × genes. NaN marks an entry that was not observed.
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
    >>> import anndata, numpy as np, umifit as uf
    >>> adata = anndata.AnnData(np.array([[12], [18], [10]]), obs={"volume": [1, 1.5, 0.75]})
    >>> uf.tl.fit_poisson(adata, size_factors="volume")
    >>> adata.var["poisson_mean"].round(2).item()
    12.31
    """
    inputs, key = prepare_fit(
        adata,
        "poisson",
        key_added,
        copy,
        layer=layer,
        size_factors=size_factors,
        groupby=groupby,
        mask_obs=mask_obs,
        mask_var=mask_var,
        n_jobs=n_jobs,
    )
    model = fit.fit_poisson_by_group(inputs.counts, inputs.cell_selection.cells)
    return store_fit(adata, key, inputs, model, copy)


@accept_accessors()
@add_shared_docs
def fit_nb(
    adata: AnnData,
    *,
    dispersion: DispersionMode | float = "gene",
    groupby: Key | None = None,
    design: str | None = None,
    size_factors: Key | None = keys.SIZE_FACTORS_KEY,
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Fit a negative binomial distribution to each gene, with mean μ = size factor × mean and variance μ + φμ².

    Writes `var["nb_mean"]`, `"nb_dispersion"` (φ), `"nb_dispersion_se"`, `"nb_dispersion_trend"`, `"nb_loglik"` and
    `"nb_status"`, and stores the fit itself in `varm["nb_fit"]` and `uns["nb"]`. A gene that cannot be fitted, such as
    one with no counts, gets NaN and a reason in its status.

    Parameters
    ----------
    adata
        Raw counts, cells × genes. NaN marks an entry that was not observed.
    dispersion
        `"gene"` is each gene's maximum-likelihood estimate, which is exactly 0 where the Poisson fits best. `"trend"`
        is a smooth function of the mean, and `"shrunk"` is the posterior mode under a log-normal prior around that
        trend. `"shared"` is the maximum-likelihood estimate of one value for all genes. A number fixes φ.
    $groupby
    design
        A formula of `.obs` columns, such as `"~ batch + pct_mito"`, for μ = size factor × exp(x·β) with one dispersion
        for each gene. β is written to `varm["nb_coef"]`, in natural logs, and its names to
        `uns["nb"]["params"]["coefficients"]`. `nb_mean` is then Σ μ / Σ size factors. It excludes `groupby`.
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
    >>> adata = uf.datasets.simulate_nb(2000, 50, mean=5, dispersion=0.4)
    >>> uf.tl.fit_nb(adata)
    >>> round(float(adata.var["nb_dispersion"].median()), 1)
    0.4
    """
    if isinstance(dispersion, str):
        validate_choice("dispersion", dispersion, get_args(DispersionMode.__value__))
    else:
        dispersion = validate_dispersion(dispersion)
    inputs, key = prepare_fit(
        adata,
        "nb",
        key_added,
        copy,
        layer=layer,
        size_factors=size_factors,
        groupby=groupby,
        mask_obs=mask_obs,
        mask_var=mask_var,
        n_jobs=n_jobs,
    )
    if design is not None:
        inputs = add_design_covariates(adata, inputs, design)
    model = fit.fit_nb_by_group(inputs.counts, inputs.cell_selection.cells, dispersion)
    return store_fit(adata, key, inputs, model, copy, dispersion=dispersion)


@accept_accessors()
@add_shared_docs
def fit_zinb(
    adata: AnnData,
    *,
    groupby: Key | None = None,
    size_factors: Key | None = keys.SIZE_FACTORS_KEY,
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Fit a zero-inflated negative binomial distribution to each gene.

    A fraction of the cells are structural zeros, whatever their size factors. Writes `var["zinb_mean"]` (over all
    cells, including the structural zeros), `"zinb_dispersion"` (of the other cells), `"zinb_zero_fraction"`,
    `"zinb_loglik"` and `"zinb_status"`, and stores the fit itself in `varm["zinb_fit"]` and `uns["zinb"]`.

    Parameters
    ----------
    adata
        Raw counts, cells × genes. NaN marks an entry that was not observed.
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
    >>> adata = uf.datasets.simulate_nb(2000, 1, mean=20, dispersion=0.1)
    >>> adata.X.data[::4] = 0
    >>> uf.tl.fit_zinb(adata)
    >>> adata.var["zinb_zero_fraction"].round(2).item()
    0.25
    """
    inputs, key = prepare_fit(
        adata,
        "zinb",
        key_added,
        copy,
        layer=layer,
        size_factors=size_factors,
        groupby=groupby,
        mask_obs=mask_obs,
        mask_var=mask_var,
        n_jobs=n_jobs,
    )
    model = fit.fit_zinb_by_group(inputs.counts, inputs.cell_selection.cells)
    return store_fit(adata, key, inputs, model, copy)


@accept_accessors()
@add_shared_docs
def fit_binomial(
    adata: AnnData,
    *,
    groupby: Key | None = None,
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Fit a binomial distribution to each gene's counts out of each cell's library size: the multinomial's marginal.

    Writes `var["binomial_mean"]` (at the mean library size), `"binomial_deviance"`, `"binomial_loglik"` and
    `"binomial_status"`, and the library sizes divided by their mean to `obs["binomial_size_factors"]`. Stores the fit
    itself in `varm["binomial_fit"]` and `uns["binomial"]`. Library sizes are defined as in
    :func:`umifit.pp.size_factors`.

    Parameters
    ----------
    adata
        Raw counts, cells × genes. NaN marks an entry that was not observed.
    $groupby
    $layer
    $mask_obs
    mask_var
        The genes to fit: a boolean array, or the name of a boolean `.var` column. It does not change the library sizes.
        Features that `var["feature_types"]` marks as other than genes are excluded.
    $key_added
    $n_jobs
    $copy

    Examples
    --------
    >>> import anndata, numpy as np, umifit as uf
    >>> adata = anndata.AnnData(np.array([[1, 3], [2, 6]]))
    >>> uf.tl.fit_binomial(adata)
    >>> adata.var["binomial_mean"].round(6).tolist()
    [1.5, 4.5]
    """
    inputs, key = prepare_fit(
        adata,
        "binomial",
        key_added,
        copy,
        layer=layer,
        size_factors=None,
        groupby=groupby,
        mask_obs=mask_obs,
        mask_var=mask_var,
        n_jobs=n_jobs,
    )
    inputs, mean_library_size = with_library_size_exposures(
        adata, inputs, keys.format_fit_size_factors_key(key), n_jobs
    )
    model = fit.fit_binomial_by_group(inputs.counts, inputs.cell_selection.cells, mean_library_size)
    return store_fit(adata, key, inputs, model, copy)
