"""The estimates of a stored fit or mixture as a table."""

import pandas as pd

from umifit._core.fits.io.storage import load_fit, to_column_values
from umifit._core.glm.model import NegativeBinomialRegression
from umifit._core.storage.containers import MultimodalData
from umifit._core.storage.results import build_gene_group_columns
from umifit._core.storage.transaction import require_anndata
from umifit._mixture.io.block_locations import validate_multimodal_target
from umifit._mixture.io.storage import build_component_table, has_mixture


def params(adata: MultimodalData, model: str = "nb") -> pd.DataFrame:
    """Return the estimates of a stored fit as a table, whose column names omit the prefix that they have in `.var`.

    There is a row for each gene, in the order of `.var` and indexed by its name, which is also in the column `gene`.
    A fit made with `groupby` has those rows for each `group`, and one made with `design` has a column
    `coef_<name>` for each coefficient.

    Parameters
    ----------
    adata
        The AnnData that stores the fit, or the AnnData or MuData that stores the mixture.
    model
        The key of a fit or a mixture. A mixture's table has the mean and the dispersion of each block, cluster and
        feature.

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_nb(100, 3)
    >>> adata.obs["batch"] = ["a", "b"] * 50
    >>> uf.tl.fit_poisson(adata, groupby="batch")
    >>> table = uf.get.params(adata, "poisson")
    >>> list(table.columns), len(table)
    (['gene', 'group', 'mean', 'loglik', 'status'], 6)
    """
    validate_multimodal_target(adata, copy=False)
    if has_mixture(adata, model):
        return build_component_table(adata, model)
    fit = load_fit(require_anndata(adata), model, with_masked=True)
    table = build_gene_group_columns(adata.var_names, fit.cell_selection.group_labels)
    for name, values in fit.model.get_report_columns(fit.record["params"]).items():
        table[name] = to_column_values(values.ravel())
    if isinstance(fit.model, NegativeBinomialRegression):
        coefficient_names = fit.record["params"]["coefficients"]
        for name, values in zip(coefficient_names, fit.model.coefficients[0].T, strict=True):
            table[f"coef_{name}"] = values
    return pd.DataFrame(table, index=table["gene"])
