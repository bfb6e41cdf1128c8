"""anndata's accessors give the same results as the equivalent names."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from anndata.acc import A

import umifit as uf
from umifit_testing.calls import (
    CALLS,
    N_CELLS,
    N_GENES,
    STANDALONE_CALLS,
    assert_call_fails_atomically,
    assert_tables_close,
    filter_call_names,
    make_example_adata,
)

NAME_ARGUMENTS = {
    "layer": "counts",
    "size_factors": "volume",
    "mask_obs": "healthy",
    "mask_var": "coding",
    "copies": "alleles",
}
ACCESSORS_BY_ARGUMENT = {"layer": A.layers, "mask_var": A.var, "copies": A.var, "half_life": A.var}  # else A.obs
OBS_COLUMN_ARGUMENTS = ("groupby", "batch_key", "sample_key", "by", "totals")


def make_adata_with_named_inputs():
    """Return the example with its counts in a layer, and with the columns of `NAME_ARGUMENTS`."""
    adata = make_example_adata()
    adata.layers["counts"] = adata.X
    adata.X = adata.X * 0.3  # not counts, so a call that ignores layer= fails
    adata.obs["volume"] = np.repeat(np.linspace(0.8, 1.25, N_CELLS // 4), 4)
    adata.obs["healthy"] = np.arange(N_CELLS) > 5
    adata.var["coding"] = np.arange(N_GENES) > 1
    adata.var["alleles"] = np.resize([1, 2], N_GENES)
    return adata


def to_accessors(arguments):
    """Return a copy of the dict `arguments` with an accessor in place of each column or layer name."""
    converted = dict(arguments)
    for argument in arguments.keys() & {*NAME_ARGUMENTS, *ACCESSORS_BY_ARGUMENT, *OBS_COLUMN_ARGUMENTS}:
        if arguments[argument] is not None:
            converted[argument] = ACCESSORS_BY_ARGUMENT.get(argument, A.obs)[arguments[argument]]
    if "contrast" in arguments:
        converted["contrast"] = (A.obs[arguments["contrast"][0]], *arguments["contrast"][1:])
    return converted


@pytest.mark.parametrize("name", [name for name in STANDALONE_CALLS if "deviance" not in name])
def test_accessors_give_the_results_of_names_and_can_be_saved(name, tmp_path):
    call = CALLS[name]
    arguments = dict(call.arguments) | call.select_supported_options(NAME_ARGUMENTS)
    if name == "tl.classify":
        arguments["reference"] = make_adata_with_named_inputs()
    if call.has_parameter("min_cells"):  # a sample's size factor is one number
        del arguments["size_factors"]
    adata = make_adata_with_named_inputs()
    assert_tables_close(
        call(adata, **to_accessors(arguments)), call(make_adata_with_named_inputs(), **arguments), rtol=0
    )
    adata.write_h5ad(tmp_path / "saved.h5ad")


@pytest.mark.parametrize(
    "name", filter_call_names(lambda call: call.prerequisites and {"groupby", "by"} & set(call.arguments))
)
def test_calls_that_read_stored_results_take_accessors(name):
    call = CALLS[name]
    adata = call.run_prerequisites(make_example_adata())
    assert_tables_close(
        call.run_and_collect_tables(adata.copy(), **to_accessors(call.arguments)),
        call.run_and_collect_tables(adata),
        rtol=0,
    )


@pytest.mark.parametrize(
    ("name", "accessors", "names"),
    [
        ("tl.fit_nb", {"layer": A.layers["counts"][:, :]}, {"layer": "counts"}),
        ("pp.size_factors", {"totals": A.obs["volume"]}, {"totals": "volume"}),
        ("pp.pseudobulk", {"sample_key": A.obs[["donor", "condition"]]}, {"sample_key": ["donor", "condition"]}),
        ("tl.fit_telegraph", {"half_life": A.var["alleles"]}, {"half_life": "alleles"}),
        ("tl.fit_fluctuation", {"final_cells": A.obs["volume"]}, {"final_cells": "volume"}),
        ("tl.fit_fluctuation", {"fitness": A.var["alleles"]}, {"fitness": "alleles"}),
        ("pl.size_factors", {"key": A.obs["volume"]}, {"key": "volume"}),
        ("pl.fluctuation", {"fitness": A.var["alleles"]}, {"fitness": "alleles"}),
    ],
)
def test_other_arguments_take_accessors(name, accessors, names):
    results = []
    for options in (accessors, names):
        adata = make_adata_with_named_inputs()
        if "final_cells" in names:
            adata.obs["volume"] *= 1e9
        layer = {"layer": "counts"} if CALLS[name].has_parameter("layer") else {}
        CALLS[name].run_prerequisites(adata, layer="counts")
        results.append(CALLS[name].run_and_collect_tables(adata, **layer | options))
    assert_tables_close(*results, rtol=0)


def test_a_contrast_of_layers_takes_accessors():
    adata = make_example_adata()[:, -3:].copy()
    adata.layers["first"] = adata.X
    adata.layers["second"] = make_example_adata(rng=1).X[:, -3:]
    tables = [
        uf.tl.differential_bursting(adata, contrast, sample_key=None, size_factors=None)
        for contrast in [(A.layers, A.X, A.layers["second"]), ("layers", "first", "second")]
    ]
    pd.testing.assert_frame_equal(*tables)


def test_blocks_and_their_settings_take_accessors():
    by_accessor = make_example_adata()
    by_accessor.obsm["levels"] = np.random.default_rng(0).normal(size=(N_CELLS, 3))
    by_name = by_accessor.copy()
    uf.tl.mixture(by_accessor, 2, blocks=[A.X, A.obsm["levels"]], likelihood={A.obsm["levels"]: "gaussian"})
    uf.tl.mixture(by_name, 2, blocks=["X", "levels"], likelihood={"levels": "gaussian"})
    pd.testing.assert_frame_equal(uf.get.params(by_accessor, "mixture"), uf.get.params(by_name, "mixture"))
    assert uf.pl.mixture(by_accessor, panel="profiles", block=A.obsm["levels"]).get_title().endswith("levels")


def test_a_modality_takes_an_accessor():
    from mudata.acc import A

    other = anndata.AnnData(make_example_adata(rng=1).to_df().add_prefix("other_"))
    mdata = mudata.MuData({"rna": make_example_adata(), "other": other})
    uf.tl.mixture(mdata, 2, blocks=[A.mod["rna"]])
    assert set(uf.get.params(mdata, "mixture")["block"]) == {"rna"}


@pytest.mark.parametrize("options", [{"groupby": A.var["coding"]}, {"layer": A.obs["donor"]}, {"groupby": A.obs.index}])
def test_an_accessor_of_another_slot_is_rejected(options):
    assert_call_fails_atomically(
        "tl.fit_nb", make_adata_with_named_inputs(), "Pass a name, or an accessor such as", TypeError, **options
    )


def test_an_accessor_never_selects_an_option_or_another_slot_of_the_same_name():
    adata = make_example_adata()
    adata.obs["depth"] = adata.obs["donor"]
    adata.obs["total"] = 1.0
    adata.layers["protein"] = adata.obsm["protein"] = adata.X
    assert_call_fails_atomically("tl.differential_expression", adata, "name of the option", size_factors=A.obs["total"])
    assert_call_fails_atomically("tl.mixture", adata, r"same name as an entry of \.layers", blocks=[A.obsm["protein"]])
    uf.tl.fit_nb(adata)
    assert [label.get_text() for label in uf.pl.residuals(adata, by=A.obs["depth"]).get_yticklabels()] == list("abc")
