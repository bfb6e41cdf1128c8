"""Tests of how the command checks, stages and replaces its output files."""

from pathlib import Path

import pandas as pd
import pytest

from umifit._cli.errors import CommandError
from umifit._cli.gene_table import write_gene_table
from umifit._cli.outputs import check_output_paths, stage_outputs

NAMES = ["a", "b", "c"]


def read_directory(directory):
    """Return the text of each file in `directory`, by name."""
    return {path.name: path.read_text() for path in directory.iterdir()}


def write_outputs(directory, names, text):
    """Stage a file that holds `text` for each of `names`, and replace the outputs in `directory` with them."""
    with stage_outputs(directory, NAMES) as staging_directory:
        for name in names:
            (staging_directory / name).write_text(text)


def test_a_run_replaces_all_earlier_outputs_and_no_other_file(tmp_path):
    (tmp_path / "notes").write_text("notes")
    write_outputs(tmp_path, ["a", "b"], "old")
    write_outputs(tmp_path, ["a", "c"], "new")
    assert read_directory(tmp_path) == {"a": "new", "c": "new", "notes": "notes"}


@pytest.mark.parametrize("failing_call", range(4))
def test_an_interrupt_between_renames_restores_the_earlier_outputs(tmp_path, monkeypatch, failing_call):
    write_outputs(tmp_path, ["a", "b"], "old")
    replace = Path.replace
    calls = []

    def replace_or_interrupt(source, target):
        calls.append(source)
        if len(calls) == failing_call + 1:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_outputs(tmp_path, ["a", "c"], "new")
    assert read_directory(tmp_path) == {"a": "old", "b": "old"}


def test_a_failure_removes_the_directories_that_it_created(tmp_path):
    with pytest.raises(FileNotFoundError):
        write_outputs(tmp_path / "new" / "results", ["a", "absent/b"], "new")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("input_name", ["a", "link"])
def test_an_output_that_is_the_input_is_rejected(tmp_path, input_name):
    (tmp_path / "a").touch()
    (tmp_path / "link").symlink_to(tmp_path / "a")
    with pytest.raises(CommandError, match="would replace the input"):
        check_output_paths(tmp_path, NAMES, tmp_path / input_name)


def test_an_output_directory_inside_a_zarr_input_is_rejected(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "zarr.json").touch()
    (tmp_path / "link").symlink_to(tmp_path / "store")
    with pytest.raises(CommandError, match="inside the input"):
        check_output_paths(tmp_path / "link" / "results", NAMES, tmp_path / "store")


def test_a_directory_with_the_name_of_an_output_is_not_replaced(tmp_path):
    (tmp_path / "b").mkdir()
    with pytest.raises(CommandError, match="is a directory"):
        check_output_paths(tmp_path, NAMES, None)


def test_only_formulas_are_escaped_in_the_gene_table(tmp_path):
    ordinary = ["CD4", "HLA-A", "1-Mar", "007", "NA", 'a,"b"', "é"]
    formulas = ["=1+1", "+A", "-A", "@A", "'A", " =A"]
    write_gene_table(pd.DataFrame({"gene": ordinary + formulas, "nb_loglik": -1.5}), tmp_path / "genes.csv")
    actual = pd.read_csv(tmp_path / "genes.csv", dtype={"gene": str}, keep_default_na=False, na_values="")
    assert actual["gene"].tolist() == ordinary + [f"'{name}" for name in formulas]
    assert (actual["nb_loglik"] == -1.5).all()
