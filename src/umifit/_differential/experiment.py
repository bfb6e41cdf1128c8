"""The samples, design and groups of a differential expression analysis, and their size factors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from umifit._core.counts.counts import Counts
from umifit._core.glm.design import Design
from umifit._core.size_factors.estimators import compute_median_of_ratios
from umifit._core.utils.arrays import Bools, Floats, Ints

_MIN_GENES_WITHOUT_ZEROS = 20  # a median of fewer ratios is noise
# The largest log fold change, along the contrast, between a gene subset's size factors and the full library sizes.
_MAX_COMPOSITION_BIAS = np.log(1.5)


@dataclass(frozen=True)
class Experiment:
    """Bulk or pseudobulk samples, each of which belongs to one group."""

    counts: Floats  # samples × all features, with zeros for the untested features of other types
    sample_names: pd.Index
    gene_names: pd.Index
    n_cells: Ints  # by sample
    design: Design
    contrast: Floats  # tested combinations × coefficients
    group_index: Ints  # by sample
    group_labels: np.ndarray | None  # None without `groupby`
    usable_mask: Bools  # the samples with a positive size factor and enough cells
    size_factor_method: str | None  # the `size_factors` argument: an estimator, an `.obs` column or None
    fixed_size_factors: Floats | None  # by sample: size factors or library sizes; None if they come from ratios
    full_library_sizes: Floats | None  # by sample, over all genes, if `counts` is known to be a small subset of those

    @property
    def n_groups(self) -> int:
        """The number of groups; 1 without `groupby`."""
        return int(self.group_index.max()) + 1

    def compute_size_factors(self, sample_mask: Bools) -> tuple[Floats, str]:
        """Return the size factors of the samples in `sample_mask`, and the name of the method or column they came from.

        The median of ratios assumes that most genes do not change. If the genes are a subset that changes as a whole,
        the ratios would absorb the effect, so the full library sizes are used instead.
        """
        if self.fixed_size_factors is not None:
            size_factors = self.fixed_size_factors[sample_mask]
            if self.size_factor_method == "total":
                size_factors = size_factors / size_factors.mean()
            return size_factors, self.size_factor_method or "none"
        allow_zeros = self.size_factor_method == "poscounts"
        size_factors, method = _estimate_ratio_size_factors(self.counts[sample_mask], allow_zeros=allow_zeros)
        if self.full_library_sizes is not None:
            library_sizes = self.full_library_sizes[sample_mask]
            coefficients = np.linalg.lstsq(self.design.matrix[sample_mask], np.log(size_factors / library_sizes))[0]
            if np.abs(self.contrast @ coefficients).max() > _MAX_COMPOSITION_BIAS:
                return library_sizes / library_sizes.mean(), "total"
        return size_factors, method


def _estimate_ratio_size_factors(counts: Floats, *, allow_zeros: bool) -> tuple[Floats, str]:
    """Return the median-of-ratios size factors of `counts` (non-empty samples × genes), and the variant's name.

    The variant is "poscounts" if `allow_zeros` or if too few genes are positive in all samples, and otherwise "ratio".
    """
    if not allow_zeros:
        n_genes_without_zeros = counts.all(axis=0).sum()
        allow_zeros = bool(n_genes_without_zeros < min(_MIN_GENES_WITHOUT_ZEROS, counts.any(axis=0).sum() / 2))
    size_factors = compute_median_of_ratios(Counts.from_matrix(counts, n_jobs=1), allow_zeros=allow_zeros)
    return size_factors, "poscounts" if allow_zeros else "ratio"
