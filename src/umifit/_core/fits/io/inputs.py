"""Resolving a user's arguments to the counts, cells and size factors of a fit."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.counts.counts import Counts
from umifit._core.glm.design import Design
from umifit._core.glm.formula import Formula
from umifit._core.size_factors import io as size_factor_io
from umifit._core.size_factors.estimators import normalize_library_sizes
from umifit._core.storage import columns, feature_types, keys
from umifit._core.storage.columns import Mask
from umifit._core.storage.counts import get_counts
from umifit._core.storage.schema import Params
from umifit._core.storage.transaction import Changes
from umifit._core.summaries.cells import Cells, Covariates
from umifit._core.utils.arrays import Bools, Floats
from umifit._core.utils.hashing import hash_array
from umifit._core.utils.threads import resolve_n_threads


@dataclass(frozen=True)
class CellSelection:
    """The cells of an AnnData that a fit uses."""

    obs_mask: Bools  # (all cells,) the user's `mask_obs`
    fitted_mask: Bools  # (all cells,) the cells of `obs_mask` with a positive exposure
    cells: Cells  # the exposures, group indices and covariates of the fitted cells
    group_labels: np.ndarray | None  # (groups,) None without `groupby`

    @classmethod
    def from_exposures(
        cls, adata: AnnData, obs_mask: Bools, exposure: np.ndarray, groupby: str | None
    ) -> CellSelection:
        """Select the cells of `obs_mask` whose `exposure` (all cells) is positive, grouped by `obs[groupby]`."""
        fitted_mask = obs_mask & (exposure > 0)
        if not fitted_mask.any():
            raise ValueError("None of the selected cells has any counts. Check mask_obs and the size factors.")
        if groupby is None:
            return cls(obs_mask, fitted_mask, Cells.from_exposures(exposure[fitted_mask]), None)
        group_indices, labels = columns.encode_group_labels(adata, groupby, fitted_mask)
        return cls(obs_mask, fitted_mask, Cells(exposure[fitted_mask], group_indices, len(labels)), labels)

    def with_design(
        self, adata: AnnData, formula: str, level_order: np.ndarray | None = None
    ) -> tuple[CellSelection, Design]:
        """Return this selection with the covariates that `formula` builds from `adata.obs`, and their design.

        Pass a stored fit's `level_order` to reproduce the columns of its design matrix.
        """
        obs = columns.get_annotation_frame(adata, "obs")
        parsed_formula = Formula.from_string(formula, obs.columns)
        table = obs[parsed_formula.columns][self.fitted_mask]
        design = Design.from_table(parsed_formula, table, row_description="cells", level_order=level_order)
        cells = replace(self.cells, covariates=Covariates(design.unique_rows, design.unique_row_index))
        return replace(self, cells=cells), design

    @property
    def fingerprint(self) -> str:
        """The number of fitted cells and an order-independent hash of their exposures, labels and covariates."""
        hashes = hash_array(self.cells.exposure)
        if self.group_labels is not None:
            label_hashes = hash_array(self.group_labels.astype(str).astype(object))
            hashes = hash_array(hashes + label_hashes[self.cells.group])
        covariates = self.cells.covariates
        if covariates is not None:
            # Single precision, since a logarithm can differ in its last bit between machines.
            row_hashes = pd.util.hash_pandas_object(pd.DataFrame(covariates.matrix.astype(np.float32)), index=False)
            hashes = hash_array(hashes + row_hashes.to_numpy()[covariates.design_row])
        return f"{len(hashes)}:{hashes.sum():016x}"


@dataclass(frozen=True)
class FitInputs:
    """The validated inputs of a per-gene fit, and what must be stored with its result."""

    counts: Counts  # fitted cells × selected genes
    cell_selection: CellSelection
    gene_mask: Bools  # (all genes,) the selected genes
    params: Params  # the arguments to record
    size_factor_changes: Changes  # stores the default size factors if they were computed; otherwise empty
    extra_obs_columns: dict[str, np.ndarray] = field(default_factory=dict)  # written and removed with the fit


def resolve_fit_inputs(
    adata: AnnData,
    *,
    layer: str | None,
    size_factors: str | None,
    groupby: str | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    n_jobs: int | None,
) -> FitInputs:
    """Validate the public arguments that all fits share, and return the counts, cells and genes that they select.

    The default size factors are computed if they are absent, but `adata` is not modified.
    """
    resolve_n_threads(n_jobs)
    counts = get_counts(adata, layer, n_jobs)
    obs_mask = columns.resolve_mask(adata, "obs", mask_obs)
    has_custom_exposures = not is_default_size_factor_key(size_factors)
    gene_mask = feature_types.resolve_feature_mask(adata, mask_var, has_custom_exposures=has_custom_exposures)
    if groupby is not None:
        columns.get_column(adata, "obs", groupby, "groupby")  # report a typo before any pass over the counts
    exposure, size_factor_changes = resolve_exposures(adata, [counts], size_factors, obs_mask, layer, gene_mask)
    selection = CellSelection.from_exposures(adata, obs_mask, exposure, groupby)
    counts = counts.select(cells=selection.fitted_mask, genes=gene_mask)
    params = {"layer": layer, "size_factors": size_factors, "groupby": groupby}
    return FitInputs(counts, selection, gene_mask, params, size_factor_changes)


def add_design_covariates(adata: AnnData, inputs: FitInputs, formula: str) -> FitInputs:
    """Return `inputs` with the covariates of the design `formula`, which is also added to the recorded parameters.

    Raise a ValueError if the fit has groups, or if the design leaves no residual degrees of freedom.
    """
    if inputs.cell_selection.group_labels is not None:
        raise ValueError(
            "design= fits all cells together, so it cannot be combined with groupby=. Add "
            f"{inputs.params['groupby']!r} to the design, or fit each group with mask_obs= and key_added=."
        )
    selection, design = inputs.cell_selection.with_design(adata, formula)
    if len(design.coefficient_names) >= len(selection.cells):
        raise ValueError(
            f"design={formula!r} has a coefficient for each of the {len(selection.cells):,} cells, which leaves no "
            "replicates. Remove the term that has a level for each cell."
        )
    params = inputs.params | {"design": formula, "coefficients": design.coefficient_names, "coding": design.level_order}
    return replace(inputs, cell_selection=selection, params=params)


def with_library_size_exposures(
    adata: AnnData, inputs: FitInputs, column: str, n_jobs: int | None
) -> tuple[FitInputs, float]:
    """Return `inputs` with library size / mean library size as the exposure, and that mean over the non-empty cells.

    The binomial fit needs these exposures whatever size factors are stored. They will be written to `obs[column]`.
    """
    layer = inputs.params["layer"]
    counts = get_counts(adata, layer, n_jobs)
    gene_mask = feature_types.resolve_feature_mask(adata, inputs.gene_mask)
    library_sizes = size_factor_io.resolve_binomial_trials(adata, counts, layer, min_genes=2)
    exposure = normalize_library_sizes(library_sizes)
    selection = CellSelection.from_exposures(adata, inputs.cell_selection.obs_mask, exposure, inputs.params["groupby"])
    counts = counts.select(cells=selection.fitted_mask, genes=gene_mask)
    params = inputs.params | {"size_factors": column}
    mean_library_size = float(library_sizes[library_sizes > 0].mean())
    return FitInputs(counts, selection, gene_mask, params, Changes(), {column: exposure}), mean_library_size


def is_default_size_factor_key(size_factors: object) -> bool:
    """Return whether the argument `size_factors` names the default column, which is computed if it is absent."""
    return isinstance(size_factors, str) and size_factors == keys.SIZE_FACTORS_KEY


def resolve_exposures(
    adata: AnnData,
    matrices: list[Counts],
    size_factors: str | None,
    obs_mask: Bools,
    layer: str | None,
    gene_mask: Bools | None = None,
) -> tuple[Floats, Changes]:
    """Return the exposure of every cell of `adata`, and the changes that store the exposures if they were computed.

    `size_factors` is an `.obs` column, or None for exposures of 1. The default column is computed from `matrices` if it
    is absent or was concatenated from separately normalized objects. Otherwise the column is validated against each of
    `matrices` (all cells × all genes), in the cells of `obs_mask` and the genes of `gene_mask` (None for all). `layer`
    is the user's argument of that name.
    """
    if size_factors is None:
        return np.ones(adata.n_obs), Changes()
    if is_default_size_factor_key(size_factors) and (
        size_factors not in adata.obs or size_factor_io.detect_separate_normalization(adata, size_factors)
    ):
        return size_factor_io.compute_automatic_size_factors(adata, matrices, layer)
    exposure = columns.get_numeric_column(adata, size_factors, "size_factors")
    feature_types.check_size_factor_feature_type(adata, size_factors)
    for counts in matrices:
        size_factor_io.validate_exposures(adata, counts.select(genes=gene_mask), exposure, size_factors, obs_mask)
        size_factor_io.check_not_downsampled(adata, counts, exposure, size_factors)
    size_factor_io.check_size_factor_layer(adata, matrices, exposure, size_factors, layer)
    return exposure, Changes()
