"""The comparison of stored per-gene fits."""

from collections.abc import Sequence
from typing import Literal

from anndata import AnnData

from umifit._core.fits.io.model_comparison import (
    build_comparison_changes,
    compute_comparison_columns,
    load_comparable_fits,
)
from umifit._core.storage import keys, transaction
from umifit._core.utils.validation import validate_choice
from umifit._docs import add_shared_docs


@add_shared_docs
def compare_models(
    adata: AnnData, *, models: Sequence[str] | None = None, criterion: Literal["bic", "aic"] = "bic", copy: bool = False
) -> AnnData | None:
    """Compare the stored fits gene by gene, with information criteria and likelihood-ratio tests.

    Writes `var["best_model"]`, `var["<model>_aic"]` and `"<model>_bic"` for each fit, and `uns["compare_models"]`.
    Where both models were fitted by maximum likelihood with the same size factors and groups, it also writes the
    likelihood-ratio tests `"nb_vs_poisson_pvalue"`, `"zinb_vs_nb_pvalue"` and `"telegraph_vs_nb_pvalue"`, each with its
    `_padj`. These account for the null value being on the boundary. Refitting one of the models removes the comparison.

    Parameters
    ----------
    adata
        An AnnData with two or more fits of the same counts.
    models
        The keys of the fits to compare; by default all that are not stale.
    criterion
        The information criterion that selects the best model. AIC favors larger models more than BIC does.
    $copy

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_nb(1000, 2, mean=5, dispersion=[0, 1])
    >>> uf.tl.fit_poisson(adata)
    >>> uf.tl.fit_nb(adata)
    >>> uf.tl.compare_models(adata)
    >>> adata.var["best_model"].tolist()
    ['poisson', 'nb']
    """
    validate_choice("criterion", criterion, ("bic", "aic"))
    transaction.validate_adata(adata, copy=copy)
    keys.validate_output_key(adata.uns, keys.COMPARISON_KEY, keys.COMPARISON_TYPE_KEY)
    fits = load_comparable_fits(adata, models)
    var_columns = compute_comparison_columns(fits, criterion)
    changes = build_comparison_changes(adata, fits, criterion, var_columns)
    return transaction.apply_changes(adata, changes, copy=copy)
