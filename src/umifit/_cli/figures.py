"""Draw and save the figures of `umifit fit`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anndata import AnnData

from umifit import get, pl

_DOTS_PER_INCH = 150


@dataclass(frozen=True)
class Caption:
    """A figure's title, and how to read it."""

    title: str
    explanation: str


CAPTIONS = {
    "diagnostics_nb": Caption(
        "Does the negative binomial fit?",
        "A model that fits follows the dashed line in each subplot. In a mixture of cell types, expect abundant genes "
        "to be rejected and the leading eigenvalues to lie above the line.",
    ),
    "diagnostics_poisson": Caption(
        "Does the Poisson fit?",
        "The same subplots for sampling noise alone. Residual variances above 1 show overdispersion, which is "
        "detectable mainly in abundant genes.",
    ),
    "mean_variance": Caption(
        "Mean and variance",
        "Each point is a gene. Poisson counts at equal library sizes lie on the dashed line, and genes far above "
        "the model's curve vary more than others of their mean.",
    ),
    "dispersion": Caption(
        "Dispersion",
        "Each gene's φ in variance = μ + φμ², with the trend. Genes far above the trend are highly variable, and "
        "estimates of 0 lie along the bottom.",
    ),
    "bursting": Caption(
        "Burst size and frequency",
        "Each point is a gene with evidence of bursts: more frequent to the right, larger toward the top. Bars are "
        "95% intervals, which leave the axes where the data set no bound.",
    ),
    "gene_fit": Caption(
        "Example genes",
        "The most abundant gene of each telegraph regime, in the cells of the telegraph fit. A model that fits "
        "follows the histogram. The Poisson and the negative binomial were fitted to all cells.",
    ),
    "size_factors": Caption(
        "Size factors",
        "A cell's size factor multiplies all of its expected counts. Values far below the others suggest empty "
        "droplets or damaged cells, and values far above them doublets or large cells.",
    ),
}


def save_figures(
    adata: AnnData, directory: Path, cell_type_column: str | None, *, equal_exposures: bool
) -> dict[str, Path]:
    """Save each figure that applies to `adata` as a PNG file in `directory`, and return the paths by name."""
    from matplotlib import pyplot

    pyplot.switch_backend("agg")  # needs no display
    example_genes = _select_example_genes(adata)
    # Models are named because the input may hold other fits.
    plots: dict[str, Callable[[], Any]] = {
        "diagnostics_nb": lambda: pl.diagnostics(adata, "nb"),
        "diagnostics_poisson": lambda: pl.diagnostics(adata, "poisson"),
        "mean_variance": lambda: pl.mean_variance(adata, "nb"),
        "dispersion": lambda: pl.dispersion(adata, "nb"),
        "bursting": lambda: pl.bursting(adata, genes=example_genes or None),
    }
    if example_genes:
        plots["gene_fit"] = lambda: pl.gene_fit(adata, example_genes, model=["poisson", "nb", "telegraph"])
    if not equal_exposures:
        plots["size_factors"] = lambda: pl.size_factors(adata, groupby=cell_type_column)

    paths = {}
    for name, draw_plot in plots.items():
        figure = draw_plot().figure
        paths[name] = directory / f"{name}.png"
        figure.savefig(paths[name], dpi=_DOTS_PER_INCH)
        pyplot.close(figure)
    return paths


def _select_example_genes(adata: AnnData) -> list[str]:
    """Return the most abundant gene of each telegraph regime, among the genes that a name identifies."""
    genes = get.params(adata, "telegraph").drop_duplicates("gene", keep=False)
    fitted_genes = genes.dropna(subset="loglik").sort_values(["regime", "mean"])
    return fitted_genes.groupby("regime", observed=True).tail(1)["gene"].tolist()
