"""`tl.diagnose`: goodness-of-fit tests of a stored fit."""

from anndata import AnnData

from umifit._core.diagnostics.io import compute_diagnostics_changes
from umifit._core.storage import transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.utils.arrays import Seed
from umifit._docs import add_shared_docs
from umifit._mixture.io import storage


@accept_accessors()
@add_shared_docs
def diagnose(
    adata: AnnData,
    model: str = "nb",
    *,
    groupby: Key | None = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Test the goodness of fit of a stored model, with a correction for the parameters that were estimated.

    Writes, with the model's key as prefix:

    - `var["nb_residual_variance"]` and `obs["nb_residual_variance"]`: the variance of the Pearson residuals.
    - `var["nb_zeros_observed"]`, `"nb_zeros_expected"` and `"nb_zeros_pvalue"`: a one-sided test for excess zeros.
    - `var["nb_tail_pvalue"]`: a one-sided test for too many high counts, or one outlier.
    - `var["nb_depth_pvalue"]`: a two-sided test for a trend of the residuals with the size factor.
    - `var["nb_fit_pvalue"]`: Simes' combination of the two-sided versions of these three tests and, unless a positive
      dispersion was estimated, a two-sided test of the variance. `"nb_fit_padj"` is its Benjamini-Hochberg adjustment.
    - `varm["nb_diagnosis"]`: those `.var` columns as one array.
    - `uns["nb"]["diagnosis"]["correlation"]`: the residual correlation `matrix` of the 200 most expressed `genes` in
      up to 5,000 cells, with its leading `eigenvalues` and the `null_eigenvalues` of independent genes.
    - `uns["nb"]["diagnosis"]["samples"]`, with `groupby`: for each `sample` the `mean` and `variance` of its residuals,
      and its `effect`, the mean squared z-score of those genes' mean residuals, which is about 1 with no sample effect.

    Parameters
    ----------
    adata
        An AnnData with the fit and the counts that were fitted.
    model
        The key of the fit. For a :func:`mixture`, a negative binomial is fitted to each gene of the first block within
        each cluster, and that fit is tested.
    groupby
        An `.obs` column of samples or batches, whose residuals are summarized.
    $rng
        It determines the sample of cells and the permutations for the null eigenvalues.
    $n_jobs
    $copy

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_nb(1000, 20, mean=5, dispersion=0.5)
    >>> uf.tl.fit_poisson(adata)
    >>> uf.tl.diagnose(adata, "poisson")
    >>> bool((adata.var["poisson_fit_padj"] < 0.05).all())
    True
    """
    transaction.validate_adata(adata, copy=copy)
    fit = storage.load_gene_fit_or_mixture(adata, model, n_jobs)
    changes = compute_diagnostics_changes(adata, fit, groupby, rng, n_jobs)
    return transaction.apply_changes(adata, changes, copy=copy)
