"""The manual, the tutorials and the release metadata agree with the code."""

import json
import re
from pathlib import Path

import pytest

import umifit as uf

ROOT = Path(__file__).parents[1]
SLOTS = ("obs", "var", "obsm", "varm", "layers", "uns")


def parse_documented_keys():
    """Return a dict from each call in docs/keys.md, in order, to the set of (slot, key) listed for it."""
    keys_by_call = {}
    for line in (ROOT / "docs/keys.md").read_text(encoding="utf-8").splitlines():
        if line.startswith(("| `", "| |")):
            call, slot, names = (cell.strip() for cell in line.split("|")[1:-1])
            if call:
                call_keys = keys_by_call[call.strip("`")] = set()
            call_keys |= {(slot, name) for name in re.findall(r"`(.+?)`", names)}
    return keys_by_call


def collect_keys(adata):
    """Return the set of (slot, key) for all annotations of `adata`."""
    return {(slot, name) for slot in SLOTS for name in getattr(adata, slot)}


def test_the_keys_page_lists_every_function():
    public = {f"{name}.{function}" for name in ("pp", "tl") for function in getattr(uf, name).__all__}
    assert {call.split("(")[0] for call in parse_documented_keys()} == public


def test_the_keys_page_lists_what_each_call_writes():
    adata = uf.datasets.simulate_experiment(2, 60, 20)
    adata.obs["healthy"] = adata.obs["donor"] == "donor_1"
    for call, expected in parse_documented_keys().items():
        keys_before = collect_keys(adata)
        eval(f"uf.{call}", {"uf": uf, "adata": adata})
        assert collect_keys(adata) - keys_before == expected, call


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_a_tutorial_has_no_outputs_and_one_line_to_change(path):
    code_cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code_cells)
    assert sum("# your own:" in line for cell in code_cells for line in cell["source"]) == 1


def test_the_citation_and_the_changelog_name_this_version():
    assert f"\nversion: {uf.__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert f"\n## {uf.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
