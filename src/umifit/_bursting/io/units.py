"""The per-gene arguments that set the units of burst kinetics: `copies` and `half_life`."""

from numbers import Real
from typing import cast

import numpy as np
from anndata import AnnData

from umifit._core.storage import columns
from umifit._core.utils.arrays import Bools, Floats
from umifit._core.utils.messages import format_truncated_list


def resolve_copy_numbers(adata: AnnData, copies: int | str, gene_mask: Bools) -> Floats:
    """Return the number of alleles, 1 or 2, of each gene in `gene_mask`, from a number or a `.var` column."""
    values = _resolve_per_gene_values(adata, copies, "copies", gene_mask)
    if isinstance(copies, bool) or (isinstance(copies, str) and adata.var[copies].dtype == bool):
        raise ValueError(f"copies must be 1 or 2, not True or False. Try np.where(adata.var[{copies!r}], 1, 2).")
    _require_valid_gene_values(adata, gene_mask, np.isin(values, (1, 2)), "copies must be 1 or 2", copies)
    return values


def resolve_half_lives(adata: AnnData, half_life: float | str | None, gene_mask: Bools) -> Floats:
    """Return the half-life in hours of each gene in `gene_mask`, from a number or a `.var` column; NaN if unknown."""
    values = _resolve_per_gene_values(adata, np.nan if half_life is None else half_life, "half_life", gene_mask)
    is_valid = np.isnan(values) | ((values > 0) & (values < np.inf))
    requirement = "half_life must be a positive number of hours, or NaN if unknown"
    _require_valid_gene_values(adata, gene_mask, is_valid, requirement, half_life)
    return values


def _resolve_per_gene_values(adata: AnnData, value: float | str, parameter_name: str, gene_mask: Bools) -> Floats:
    """Return a float for each gene in `gene_mask`: `value` if it is a number, or the `.var` column that it names."""
    if isinstance(value, Real):
        return np.full(np.count_nonzero(gene_mask), float(value))
    # mypy does not know that a float is a Real.
    return columns.get_numeric_column(adata, cast("str", value), parameter_name, "var")[gene_mask]


def _require_valid_gene_values(
    adata: AnnData, gene_mask: Bools, is_valid: Bools, requirement: str, value: float | str | None
) -> None:
    """Raise a ValueError that states `requirement`, unless `is_valid` is true for all genes in `gene_mask`.

    `value` is the user's argument. If it names a `.var` column, the message lists the invalid genes.
    """
    if is_valid.all():
        return
    if isinstance(value, str):
        invalid_genes = format_truncated_list(adata.var_names[gene_mask][~is_valid], 3)
        raise ValueError(f"{requirement}. Correct adata.var[{value!r}] for {invalid_genes}.")
    raise ValueError(f"{requirement}, or the name of a .var column of such values, not {value!r}.")
