"""The estimation and comparison of mutation rates from fluctuation assays."""

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.glm.design import Contrast
from umifit._core.numerics.pvalues import adjust_pvalues
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.keys import RESULTS_TYPE_KEY, validate_output_key
from umifit._core.utils.arrays import Seed
from umifit._docs import add_shared_docs
from umifit._fluctuation.differential import compare_mutation_rates
from umifit._fluctuation.io import keys
from umifit._fluctuation.io.arguments import (
    DEFAULTS,
    EQUAL_FINAL_CELLS,
    ESTIMATE_FITNESS,
    AssayInput,
    FitArguments,
    GroupByArgument,
    PerCultureArgument,
)
from umifit._fluctuation.io.assay_fits import fit_assays
from umifit._fluctuation.io.culture_table import normalize_groupby
from umifit._fluctuation.io.design import build_culture_design, check_cultures_comparable
from umifit._fluctuation.io.inputs import read_culture_table
from umifit._fluctuation.io.results_table import build_results_table, warn_about_failed_results
from umifit._fluctuation.io.storage import store_results
from umifit._fluctuation.io.validation import build_fluctuation_settings
from umifit._fluctuation.posterior import Prior


@accept_accessors(final_cells=[EQUAL_FINAL_CELLS], fitness=[ESTIMATE_FITNESS])
@add_shared_docs
def fit_fluctuation(
    data: AssayInput,
    *,
    mutants: Key = DEFAULTS.mutants,
    groupby: GroupByArgument = DEFAULTS.groupby,
    method: str = DEFAULTS.method,
    plating: PerCultureArgument = DEFAULTS.plating,
    final_cells: PerCultureArgument = DEFAULTS.final_cells,
    censor_at: PerCultureArgument = DEFAULTS.censor_at,
    fitness: PerCultureArgument = DEFAULTS.fitness,
    death: float = DEFAULTS.death,
    cv: float = DEFAULTS.cv,
    prior: Prior | None = DEFAULTS.prior,
    layer: Key | None = DEFAULTS.layer,
    key_added: str = keys.FLUCTUATION_FIT_KEY,
    rng: Seed = DEFAULTS.rng,
) -> pd.DataFrame:
    """Estimate the number of mutations per culture, and the mutation rate, from a Luria-Delbrück fluctuation assay.

    Parameters
    ----------
    data
        Mutant counts, a table with a row for each culture, or an AnnData of cultures × selective agents. Numbers may
        be text. `">500"` is 501 or more, `"500+"` is 500 or more, and `"TNTC"` is `censor_at` or more. Cultures with
        a blank count are excluded.
    mutants
        The table's column of counts.
    groupby
        The column or columns that identify an assay; by default `"assay"`, if there is one. Without it, a table with
        other columns that appear to hold labels raises `ValueError`. `[]` pools all rows.
    method
        `"ml"`: maximum likelihood, with a profile likelihood interval. `"bayes"`: the posterior median, with an
        equal-tailed credible interval. `"p0"`, `"median"` (Lea and Coulson's), `"jones"` and `"gf"` match the fraction
        of zeros, the median or the generating function, and are less precise.
    plating
        The fraction of each culture that was plated. This and the next two take a number, a column name or a value
        for each culture, and default to the column of the same name. With no such column, plating is 1.
    final_cells
        The final number of cells in each whole culture, to which its m is proportional. `"equal"` ignores the table's
        column. An assay's rate is NaN unless the number is known for all of its cultures.
    censor_at
        The censoring threshold: a count of at least this value is only known to be this value or more.
    fitness
        The mutants' growth rate over the wild type's, from 0.1 to 10: a number, a column name, or `"estimate"`.
    death
        The probability that a cell dies rather than divides. m then counts the mutations whose clones would never
        become extinct, so that `rate` is still per division.
    cv
        The coefficient of variation of the final cell number about `final_cells`.
    prior
        For `"bayes"`, a frozen SciPy distribution of m; by default `lognorm(4, scale=3)`.
    $layer
    key_added
        For an AnnData, the table is stored in `uns[key_added]`. With one assay for each agent, `.var` also gets its
        columns, as `"fluctuation_m"` and so on; a key other than the default replaces that prefix.
    $rng

    Returns
    -------
    A row for each assay, with its labels and:

    - `m`, `m_low`, `m_high`: the expected mutations in a whole culture of the mean size, with the 95% interval.
    - `rate`, `rate_low`, `rate_high`: the same, divided by the mean final cell number.
    - `loglik`, at `m`.
    - `poisson_pvalue`: against mutation induced by selection, by a bootstrap that `rng` seeds. It is at least 0.0005.
    - `n_cultures`, `n_censored`, and the parameters, as means if they vary; `fitness_low` and `_high` if estimated.
    - `status`: `"ok"`, `"all_zero"` (`m_high` is an upper bound), or the reason that a result is missing.

    Examples
    --------
    >>> import umifit as uf
    >>> fit = uf.tl.fit_fluctuation([0, 3, 1, 0, 27, 2, 0, 5, ">500", 1], final_cells=2e8)
    >>> fit[["m", "m_low", "m_high", "poisson_pvalue"]].round(4)
            m  m_low  m_high  poisson_pvalue
    0  1.1773  0.524  2.1894          0.0005
    """
    arguments = FitArguments(
        mutants=mutants, groupby=groupby, method=method, plating=plating, final_cells=final_cells, censor_at=censor_at,
        fitness=fitness, death=death, cv=cv, prior=prior, layer=layer, rng=rng,
    )  # fmt: skip
    if isinstance(data, AnnData):
        validate_output_key(data.uns, key_added, RESULTS_TYPE_KEY)
    table = fit_assays(data, arguments).table
    if isinstance(data, AnnData):
        store_results(data, key_added, keys.FLUCTUATION_FIT_KEY, table, arguments.stored_params)
    return table


@accept_accessors(final_cells=[EQUAL_FINAL_CELLS], fitness=[ESTIMATE_FITNESS])
@add_shared_docs
def differential_mutation(
    data: AssayInput,
    design: str,
    contrast: Contrast,
    *,
    mutants: Key = DEFAULTS.mutants,
    groupby: GroupByArgument = DEFAULTS.groupby,
    plating: PerCultureArgument = DEFAULTS.plating,
    final_cells: PerCultureArgument = DEFAULTS.final_cells,
    censor_at: PerCultureArgument = DEFAULTS.censor_at,
    fitness: PerCultureArgument = DEFAULTS.fitness,
    death: float = DEFAULTS.death,
    cv: float = DEFAULTS.cv,
    layer: Key | None = DEFAULTS.layer,
    key_added: str = keys.MUTATION_TEST_KEY,
) -> pd.DataFrame:
    """Test whether the mutation rate differs between strains or depends on a dose, by a likelihood-ratio test.

    The logarithm of the rate is linear in the design, and each culture has its own plating and cell number. Cultures
    are assumed to be independent, so include the day or batch in the design if assays were repeated.

    Parameters
    ----------
    data
        A table with a row for each culture, or an AnnData of cultures × selective agents. Counts are parsed as by
        :func:`fit_fluctuation`.
    design
        A formula such as `"~ strain"` or `"~ day + I(dose)"`.
    contrast
        `("strain", "mutS", "wild type")`, a coefficient's name, a vector, or a term's name for a joint test.
    mutants
        The table's column of counts.
    groupby
        The column or columns whose groups are tested separately. By default there is one test for the whole table, or
        for each agent.
    plating
        The fraction of each culture that was plated. This and the next two take a number, a column name or a value
        for each culture, and default to the column of the same name. With no such column, plating is 1.
    final_cells
        The final number of cells in each whole culture. It is required, as a higher m can be a lower rate. `"equal"`
        states that all cultures grew to the same size.
    censor_at
        The censoring threshold: a count of at least this value is only known to be this value or more.
    fitness
        The mutants' growth rate over the wild type's: a number, a column name, or `"estimate"` for one fitness that
        all cultures share.
    death
        The probability that a cell dies rather than divides.
    cv
        The coefficient of variation of the final cell number about `final_cells`.
    $layer
    key_added
        For an AnnData, the table is stored in `uns[key_added]`. With one test for each agent, `.var` also gets its
        columns, with this key as their prefix.

    Returns
    -------
    A row for each test, with its labels and:

    - `log2FoldChange` of the rate, `log2FoldChange_low` and `_high`: its 95% profile interval. For a slope, they are
      per unit; for a joint test, NaN.
    - `stat`, which is χ² on `df` degrees of freedom; `pvalue`; `padj`, adjusted over the rows with mutants;
      `n_cultures`.
    - `status`: `"ok"`, `"unbounded"` (as when one strain has no mutants: the test and one endpoint of the interval are
      valid), or the reason that a result is missing.

    Examples
    --------
    >>> import pandas as pd, umifit as uf
    >>> wild = uf.datasets.simulate_fluctuation(40, 8, final_cells=4e8, rng=1).assign(strain="wild")
    >>> mutator = uf.datasets.simulate_fluctuation(40, 4, final_cells=5e7, rng=2).assign(strain="mutator")
    >>> test = uf.tl.differential_mutation(pd.concat([wild, mutator]), "~ strain", ("strain", "mutator", "wild"))
    >>> bool(test["log2FoldChange_low"][0] < 2 < test["log2FoldChange_high"][0])
    True
    """
    arguments = FitArguments(
        mutants=mutants, plating=plating, final_cells=final_cells, censor_at=censor_at, fitness=fitness, death=death,
        cv=cv, layer=layer,
    )  # fmt: skip
    settings = build_fluctuation_settings(arguments)
    if isinstance(data, AnnData):
        validate_output_key(data.uns, key_added, RESULTS_TYPE_KEY)
    culture_table = read_culture_table(data, arguments)
    check_cultures_comparable(culture_table, final_cells)
    model = build_culture_design(culture_table, design, contrast)
    contrast_matrix = model.build_contrast_matrix(contrast)
    design_row = np.cumsum(culture_table.has_count) - 1  # the design omits the rows with no count
    group_labels, group_rows = culture_table.split_by_columns(normalize_groupby(groupby))

    result_rows = (
        compare_mutation_rates(culture_table.cultures[rows], model.matrix[design_row[rows]], contrast_matrix, settings)
        for rows in group_rows
    )
    table = build_results_table(group_labels, result_rows, len(group_rows), "Testing")
    table["padj"] = adjust_pvalues(table["pvalue"].where(table["status"] != "all_zero").to_numpy())
    warn_about_failed_results(table, {})

    if isinstance(data, AnnData):
        params = {"design": design, "contrast": contrast, "groupby": groupby, "death": death, "cv": cv}
        store_results(data, key_added, keys.MUTATION_TEST_KEY, table, params | arguments.per_culture | {"layer": layer})
    return table
