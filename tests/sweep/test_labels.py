"""Unusual names, labels and covariates, also after saving and reloading."""

from contextlib import nullcontext

import anndata
import numpy as np
import pandas as pd
import pytest

import umifit as uf
from umifit_testing.calls import (
    CALLS,
    CELL_TYPES,
    EXPRESSION_TEST_CALLS,
    MOST_EXPRESSED_GENE,
    N_CELLS,
    STANDALONE_CALLS,
    assert_call_fails_atomically,
    assert_tables_close,
    filter_call_names,
    get_baseline_results,
    make_example_adata,
)
from umifit_testing.support import to_dense

GROUPED_CALLS = filter_call_names(
    lambda call: call.has_parameter("groupby") and call.name.split()[0] not in {"pp.size_factors", "tl.classify"}
)


def make_adata_with_special_names():
    """Return the example with duplicate names, names that resemble mathtext, and nullable string columns."""
    adata = make_example_adata()
    adata.obs = adata.obs.astype(dict.fromkeys(adata.obs.columns.drop("mito"), "string"))
    adata.obs_names = ["twin", "twin", *adata.obs_names[2:]]
    adata.var_names = ["twin", "twin", "_a/b", *(f"${name}^{{$" for name in adata.var_names[3:-1]), MOST_EXPRESSED_GENE]
    return adata


def make_reference_option(name, adata):
    """Return `{"reference": ...}` with the gene names of `adata` if the call `name` is `tl.classify`, else `{}`."""
    if name != "tl.classify":
        return {}
    reference = make_example_adata(rng=1)
    reference.var_names = adata.var_names
    return {"reference": reference}


@pytest.fixture(scope="module", params=["h5ad", "zarr"])
def reloaded(request, tmp_path_factory):
    """A pair of objects with every result: before saving, and after reloading."""
    adata = make_adata_with_special_names()
    path = tmp_path_factory.mktemp("saved") / "results"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("umifit._fluctuation.induced_mutation.N_BOOTSTRAP_DRAWS", 39)
        for name in [*STANDALONE_CALLS, "tl.fit_nb", "tl.differential_expression", "tl.compare_models", "tl.diagnose"]:
            CALLS[name].call_function(adata, **make_reference_option(name, adata))
        uf.tl.fit_nb(adata, groupby="cell type", mask_obs=np.arange(N_CELLS) != 9, key_added="by type")
        uf.tl.diagnose(adata, "by type", groupby="sample")
    if request.param == "zarr":  # Zarr is slow for each array, so drop the numeric columns that nothing reads back
        numeric_columns = adata.var.select_dtypes("number").columns
        adata.var = adata.var.drop(
            columns=numeric_columns[~numeric_columns.str.match("highly|means|residual_var|by type")]
        )
    with anndata.settings.override(allow_write_nullable_strings=True):
        getattr(adata, f"write_{request.param}")(path)
    return adata, getattr(anndata, f"read_{request.param}")(path)


@pytest.mark.filterwarnings("ignore:.*names are not unique")
@pytest.mark.parametrize("name", filter_call_names(lambda call: call.name.startswith(("pl.", "get."))))
def test_results_with_special_names_are_unchanged_after_saving(name, reloaded):
    assert_tables_close(*(CALLS[name].run_and_collect_tables(adata) for adata in reloaded))


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_a_saved_fit_of_groups_is_read_diagnosed_and_replaced(reloaded):
    before, after = (adata.copy() for adata in reloaded)
    pd.testing.assert_frame_equal(uf.get.params(after, "by type"), uf.get.params(before, "by type"))
    assert CELL_TYPES[1] in uf.pl.zeros(after, "by type", group=CELL_TYPES[1]).get_title()
    uf.tl.diagnose(after, "by type")
    np.testing.assert_allclose(after.var["by type_fit_pvalue"], before.var["by type_fit_pvalue"])
    uf.tl.fit_nb(after, key_added="by type")
    assert not {"by type_fit_pvalue", "by type_fitted"} & {*after.var, *after.obs}


@pytest.mark.filterwarnings("ignore:.*names are not unique")
@pytest.mark.parametrize("name", filter_call_names(lambda call: call.name.startswith("pl.")))
def test_names_are_never_parsed_as_mathtext(name):
    adata = CALLS[name].run_prerequisites(make_adata_with_special_names())
    figure = CALLS[name].call_function(adata).figure
    texts = [text for text in figure.findobj(lambda artist: hasattr(artist, "get_parse_math")) if text.get_parse_math()]
    assert not [text for text in texts if any(part in text.get_text() for part in ("^{$", *CELL_TYPES))]


LABEL_FACTORIES = {
    "integers": lambda is_second: 10 - 8 * is_second.astype(int),
    "booleans": lambda is_second: is_second,
    "nullable booleans": lambda is_second: pd.array(is_second, "boolean"),
    "floats": lambda is_second: 0.5 + is_second,
    "mixed": lambda is_second: np.array([1, "one"], dtype=object)[is_second.astype(int)],
    "intervals": lambda is_second: pd.cut(is_second.astype(int), 2),
    "dates": lambda is_second: pd.to_datetime(np.where(is_second, "2021-01-01", "2020-01-01")),
}


@pytest.mark.parametrize("label_type", LABEL_FACTORIES)
def test_labels_of_any_type_give_the_same_groups_and_can_be_saved(label_type, tmp_path):
    adata = make_example_adata()
    labels = LABEL_FACTORIES[label_type](np.array(adata.obs["cell type"] == CELL_TYPES[1]))
    adata.obs["a label"] = labels
    uf.tl.fit_nb(adata, groupby="a label", dispersion="shrunk")
    uf.tl.diagnose(adata, groupby="a label")
    CALLS["tl.differential_expression"].call_function(adata, groupby="a label")
    for name in ("tl.differential_bursting", "tl.fit_fluctuation"):
        assert len(CALLS[name].call_function(adata[:, -1:], groupby="a label")) == 2
    uf.tl.classify(adata, adata, groupby="a label")
    uf.pp.highly_variable_genes(adata, batch_key="a label")
    assert uf.pp.pseudobulk(adata, "a label").n_obs == 2
    assert adata.var["nb_loglik"].to_numpy() == pytest.approx(
        get_baseline_results("tl.fit_nb groups")["var.nb_loglik"].squeeze()
    )
    del adata.obs["a label"]  # anndata cannot write some of these types
    adata.write_h5ad(tmp_path / "results.h5ad")
    adata = anndata.read_h5ad(tmp_path / "results.h5ad")
    adata.obs["a label"] = labels
    for plot in (uf.pl.mean_variance, uf.pl.volcano):
        assert str(labels[0]) in plot(adata, group=labels[0]).get_title()


@pytest.mark.parametrize(
    "name", [name for name in GROUPED_CALLS if not name.startswith("pl.") and "design" not in name]
)
def test_the_error_for_a_missing_label_names_its_column_and_cell(name):
    adata = CALLS[name].run_prerequisites(make_example_adata())
    adata.obs.loc["cell_3", "cell type"] = None
    assert_call_fails_atomically(name, adata, "'cell type'.*cell_3", groupby="cell type")
    assert_call_fails_atomically(name, adata, "Did you mean 'cell type'", KeyError, groupby="cell typ")


DESIGN_CALLS = filter_call_names(lambda call: "design" in call.arguments)


@pytest.mark.parametrize("name", DESIGN_CALLS)
def test_the_error_for_an_invalid_design_names_its_columns(name):
    adata = make_example_adata()
    adata.obs["copy"] = adata.obs["condition"] + "!"
    adata.obs["number"] = pd.factorize(adata.obs["donor"])[0] + 1
    assert_call_fails_atomically(name, adata, "copy.*condition|condition.*copy", design="~ condition + copy")
    assert_call_fails_atomically(name, adata, r"C\(number\)", design="~ number + condition")
    for column in ("donor", "PatientID", "mouse_no", "rep", "batches", "seurat_clusters"):
        adata.obs[column] = 1.0 * adata.obs["number"]
        assert_call_fails_atomically(name, adata, rf"C\({column}\)", design=f"~ {column} + condition")
    adata.obs.loc["cell_3", "condition"] = None
    assert_call_fails_atomically(name, adata, "'condition'.*cell_3", design="~ condition")


@pytest.mark.parametrize("name", [*EXPRESSION_TEST_CALLS, "tl.differential_bursting"])
def test_samples_must_be_replicates(name):
    design = {"design": "~ condition"} if name in EXPRESSION_TEST_CALLS else {}
    assert_call_fails_atomically(name, make_example_adata(), "replicates", sample_key="condition", **design)
    if name in EXPRESSION_TEST_CALLS:
        assert_call_fails_atomically(
            name, make_example_adata(), "disagree on 'condition'", sample_key="donor", **design
        )


@pytest.mark.parametrize("name", [*EXPRESSION_TEST_CALLS, "tl.differential_mutation"])
def test_a_rare_gene_absent_from_one_contrast_group_is_not_significant(name):
    adata = make_example_adata()
    adata.X = to_dense(adata.X)
    adata.X[:, 0] = np.arange(N_CELLS) % 41 == 2  # one count in each donor's stimulated cells
    adata.X[adata.obs["condition"] == "ctrl", 0] = 0
    pvalues = CALLS[name](adata)["table"].loc[["gene_0"], "pvalue"].dropna()
    assert len(pvalues)
    assert pvalues.between(0.01, 1).all()


@pytest.mark.parametrize("name", [*EXPRESSION_TEST_CALLS, "tl.differential_bursting"])
def test_an_untestable_cell_type_does_not_affect_the_others(name):
    adata = make_example_adata()
    adata = adata[(adata.obs["cell type"] == CELL_TYPES[0]) | (adata.obs_names == "cell_1")].copy()
    adata.obs["size_factors"] = 1.0
    with pytest.warns(UserWarning, match="Skipped") if name in EXPRESSION_TEST_CALLS else nullcontext():
        table = CALLS[name].call_function(adata, groupby="cell type")
    expected = CALLS[name].call_function(adata[adata.obs_names != "cell_1"], groupby="cell type")
    assert_tables_close({"": table[table["group"] == CELL_TYPES[0]]}, {"": expected})
    assert set(table["status"][table["group"] == CELL_TYPES[1]]) <= {"too_few_samples", "absent"}


@pytest.mark.parametrize("name", [name for name in STANDALONE_CALLS if CALLS[name].has_parameter("mask_obs")])
def test_a_mask_made_from_nullable_labels_excludes_unlabeled_cells(name):
    donor = make_example_adata().obs["donor"].astype("string").where(np.arange(N_CELLS) > 1)
    assert_tables_close(
        *(CALLS[name](make_example_adata(), mask_obs=mask) for mask in (donor != "z", np.arange(N_CELLS) > 1))
    )


def test_a_continuous_column_is_rejected_as_labels():
    assert_call_fails_atomically("tl.fit_nb", make_example_adata(), "'mito'.*qcut", groupby="mito")


def test_a_gene_name_in_another_letter_case_is_suggested():
    assert_call_fails_atomically(
        "pl.gene_fit",
        CALLS["pl.gene_fit"].run_prerequisites(make_example_adata()),
        "mean 'gene_3'",
        KeyError,
        genes="GENE_3",
    )
