"""End-to-end tests of `umifit fit`."""

import io
import re
import subprocess
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse

import umifit as uf
from umifit._cli import arrays, fit_command, main
from umifit_testing.support import make_small_adata, to_dense

FIGURES = {
    *("bursting", "diagnostics_nb", "diagnostics_poisson", "dispersion"),
    *("gene_fit", "mean_variance", "size_factors"),
}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    """Run each test in its own temporary directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _skip_rendering(monkeypatch):
    """Write empty figure files, since rendering takes most of the time of a run on small data."""
    monkeypatch.setattr(Figure, "savefig", lambda _figure, path, **_options: path.touch())


def run_successfully(capsys, *arguments):
    """Run `umifit fit` with `arguments`, assert that it succeeds with an empty stderr, and return its stdout."""
    status = main(["fit", *arguments, "--out", "out"])
    output = capsys.readouterr()
    assert (status, output.err) == (0, "")
    return output.out


def get_error_line(capsys, *arguments):
    """Run `umifit fit` with `arguments`, assert that it fails with one line on stderr, and return that line."""
    assert main(["fit", *arguments, "--out", "out"]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "adata" not in line
    return line


def create_normalized_adata():
    """Return an AnnData with log-transformed X, and its counts in both `.raw` and the layer `counts`."""
    adata = make_small_adata()
    adata.X = sparse.csr_matrix(to_dense(adata.X))
    adata.raw = adata.copy()
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.log1p()
    return adata


def test_the_example_gives_all_outputs(tmp_path, capsys):
    output = run_successfully(capsys)
    assert "700 cells × 765 genes" in output
    assert ".obs['cell_type']" in output
    expected = {"pbmc700_umifit.h5ad", "genes.csv", "report.html", *(f"{name}.png" for name in FIGURES)}
    assert {path.name for path in (tmp_path / "out").iterdir()} == expected

    saved = anndata.read_h5ad("out/pbmc700_umifit.h5ad")
    assert (uf.get.params(saved, "telegraph")["regime"] == "bursty").any()
    genes = pd.read_csv("out/genes.csv")
    assert genes["gene"].tolist() == saved.var_names.tolist()
    np.testing.assert_allclose(genes["nb_dispersion"], uf.get.params(saved)["dispersion"])
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert re.findall(r'(?:src|href)="(.{14})', report) == ["data:image/png"] * len(FIGURES)
    assert f">{genes['gene'][genes['nb_fit_pvalue'].idxmin()]}<" in report


def test_names_and_labels_stay_text(tmp_path, capsys):
    adata = make_small_adata(60, 12)
    adata.var_names = [f"=<b>$\\x{index}^$" for index in range(12)]
    adata.obs["cell_type"] = pd.Categorical(np.resize(["<i>$\\y^$", None, "<i>$\\y^$", "B"], 60))
    adata.write_h5ad("a&b.h5ad")
    run_successfully(capsys, "a&b.h5ad")
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert not re.search("<b>|<i>|a&b", report)
    assert "=&lt;b&gt;$\\x11^$" in report


@pytest.mark.usefixtures("_skip_rendering")
@pytest.mark.parametrize(
    ("name", "option", "gene_count"),
    [("a.h5ad", "--raw", 24), ("a.zarr", "--raw", 5), ("a.zarr", "--layer=counts", 24)],
)
def test_streamed_counts_give_the_library_s_results_also_on_a_rerun(capsys, name, option, gene_count):
    adata = create_normalized_adata()[:, :gene_count].copy()
    getattr(adata, f"write_{name.removeprefix('a.')}")(name)
    expected = make_small_adata()
    uf.tl.fit_nb(expected)

    run_successfully(capsys, name, option, "--cell-type", "type")
    run_successfully(capsys, "out/a_umifit.h5ad", option)
    for output_name in ("a_umifit", "a_umifit_umifit"):
        saved = anndata.read_h5ad(f"out/{output_name}.h5ad")
        np.testing.assert_allclose(uf.get.params(saved)["mean"], expected.var["nb_mean"], rtol=1e-6)
        assert uf.pl.mean_variance(saved, "nb").has_data()
        original_x = saved.X if gene_count == 24 else saved.uns["umifit_original"]["X"]
        np.testing.assert_array_equal(to_dense(original_x), to_dense(adata.X))


@pytest.mark.usefixtures("_skip_rendering")
def test_a_single_gene_needs_equal_exposures(tmp_path, capsys):
    make_small_adata()[:, -1].to_df().to_csv("fish.csv")
    assert "Pass --equal-exposures" in get_error_line(capsys, "fish.csv", "--rows", "cells")
    assert "150 cells × 1 genes" in run_successfully(capsys, "fish.csv", "--rows", "cells", "--equal-exposures")
    assert not (tmp_path / "out/size_factors.png").exists()


@pytest.mark.usefixtures("_skip_rendering")
def test_duplicate_names_and_antibodies_are_reported_on_stdout(capsys):
    adata = make_small_adata()
    adata.var["feature_types"] = ["Antibody Capture"] * 4 + ["Gene Expression"] * 20
    adata.var_names = ["same"] * 24
    adata.write_h5ad("a.h5ad")
    output = run_successfully(capsys, "a.h5ad")
    assert output.count("Antibody Capture") == 1
    assert "duplicate names stay separate: 'same'" in output
    assert pd.read_csv("out/genes.csv")["nb_mean"].notna().tolist() == [False] * 4 + [True] * 20


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["absent.h5ad"], "does not exist"),
        (["."], "neither a Zarr store nor a matrix.mtx"),
        (["text.h5ad"], "Cannot read text.h5ad"),
        (["text.h5"], "Cannot read text.h5"),
        (["text.rds"], "suffix"),
        (["text.csv"], "--rows cells or --rows genes"),
        (["a.h5ad", "--rows", "cells"], "only to .csv and .tsv"),
        (["a.h5ad"], "pass --layer counts or pass --raw"),
        (["a.h5ad", "--layer", "count"], "which has 'counts'"),
        (["a.h5ad", "--raw", "--layer", "counts"], "not allowed with"),
        (["a.h5ad", "--raw", "--cell-type", "kind"], "Choose from 'type'"),
        (["--raw"], "no .raw"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(tmp_path, capsys, arguments, expected):
    create_normalized_adata().write_h5ad("a.h5ad")
    for suffix in ("h5ad", "h5", "rds", "csv"):
        (tmp_path / f"text.{suffix}").write_text("text")
    assert expected in get_error_line(capsys, *arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("value", "expected"), [(0.5, "non-integer"), (-1, "negative"), (np.inf, "infinite")])
def test_an_invalid_value_in_the_last_chunk_is_explained(capsys, monkeypatch, value, expected):
    monkeypatch.setattr(arrays, "_CHUNK_ENTRY_COUNT", 100)
    counts = to_dense(make_small_adata().X)
    counts[-1, -1] = value
    anndata.AnnData(counts).write_h5ad("a.h5ad")
    assert f"X holds {expected} values" in get_error_line(capsys, "a.h5ad")


def test_an_empty_matrix_and_invalid_size_factors_are_explained(capsys):
    anndata.AnnData(sparse.csr_matrix((20, 20))).write_h5ad("zeros.h5ad")
    assert "no count above 0" in get_error_line(capsys, "zeros.h5ad")
    adata = make_small_adata()
    adata.obs["size_factors"] = np.nan
    adata.write_h5ad("a.h5ad")
    assert "or pass --equal-exposures" in get_error_line(capsys, "a.h5ad")


def test_size_factors_from_a_shallower_layer_are_explained(capsys):
    adata = make_small_adata()
    adata.layers["unspliced"] = to_dense(adata.X)
    adata.X = to_dense(adata.X) * np.resize([1, 8], adata.n_obs)[:, None]
    uf.tl.fit_poisson(adata, layer="unspliced")
    adata.write_h5ad("a.h5ad")
    assert "computed from layer 'unspliced'" in get_error_line(capsys, "a.h5ad")


def test_an_anndata_with_the_10x_suffix_is_explained(capsys):
    make_small_adata().write_h5ad("a.h5")
    assert "suffix .h5ad" in get_error_line(capsys, "a.h5")


def test_an_input_named_like_an_output_is_kept(tmp_path, capsys):
    (tmp_path / "out").mkdir()
    make_small_adata().to_df().to_csv("out/genes.csv")
    expected = (tmp_path / "out/genes.csv").read_bytes()
    assert "would replace the input" in get_error_line(capsys, "out/genes.csv", "--rows", "cells")
    assert (tmp_path / "out/genes.csv").read_bytes() == expected


@pytest.mark.usefixtures("_skip_rendering")
def test_an_interrupt_keeps_the_earlier_results(tmp_path, capsys, monkeypatch):
    def raise_interrupt(*_arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(fit_command, "write_h5ad", raise_interrupt)
    make_small_adata().write_h5ad("a.h5ad")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/genes.csv").write_text("earlier")
    assert main(["fit", "a.h5ad", "--out", "out"]) == 130
    assert capsys.readouterr().err == "umifit: interrupted\n"
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"genes.csv": "earlier"}


@pytest.mark.usefixtures("_skip_rendering")
def test_the_summary_is_printed_in_an_ascii_locale(monkeypatch):
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, encoding="ascii"))
    make_small_adata().write_h5ad("a.h5ad")
    assert main(["fit", "a.h5ad"]) == 0
    assert rb"150 cells \xd7 24 genes" in output.getvalue()


def test_the_module_prints_its_version():
    result = subprocess.run([sys.executable, "-m", "umifit", "--version"], capture_output=True, text=True, check=True)
    assert result.stdout == f"umifit {uf.__version__}\n"
