"""The comparison of umifit's results on published assays with those of rSalvador, mlemur and flan."""

import numpy as np
import pandas as pd

import umifit as uf

_METHOD_BY_REFERENCE_NAME = {"p0": "p0", "Lea-Coulson median": "median", "Jones median": "jones", "GF": "gf"}


def compute_reference_differences(assays, reference):
    """Return the rows of `reference` whose model umifit supports, with a column "difference".

    It is the maximum relative difference between the row's values and umifit's results on the table `assays`.
    """
    is_flan = reference["tool"].str.startswith("flan")
    is_supported = (reference["lag"] == 0) & (~is_flan | (reference["method"] == "GF"))
    has_result = reference[["estimate", "lrt_statistic"]].notna().any(axis=1)
    rows = reference[is_supported & has_result]
    return rows.assign(difference=[_compute_max_relative_difference(assays, row) for row in rows.itertuples()])


def _compute_max_relative_difference(assays, row):
    """Repeat the analysis of the reference `row` on `assays`, and return the maximum relative difference from it.

    A test is compared by its statistic, and a fit by its estimate and, unless that is a Wald interval, its interval.
    """
    data = assays[assays["assay"].isin([row.assay, row.assay2])]
    fitness = "estimate" if np.isnan(row.fitness) else row.fitness
    model = {"plating": row.plating, "fitness": fitness, "death": row.death, "cv": row.cv}
    if row.method == "LRT":
        final_cells = np.where(data["assay"] == row.assay2, row.cells_ratio, 1)
        test = uf.tl.differential_mutation(data, "~ assay", "assay", final_cells=final_cells, **model)
        return abs(test["stat"].item() / row.lrt_statistic - 1)
    final_cells = None if row.quantity == "rate" else "equal"
    method = _METHOD_BY_REFERENCE_NAME.get(row.method, "ml")
    fit = uf.tl.fit_fluctuation(data, method=method, final_cells=final_cells, **model)
    actual = fit[[row.quantity + suffix for suffix in ("", "_low", "_high")]].to_numpy()[0]
    expected = np.array([row.estimate, row.lower, row.upper])
    is_compared = pd.notna(expected) & [True, row.interval != "wald", row.interval != "wald"]
    return np.abs(actual / expected - 1)[is_compared].max()
