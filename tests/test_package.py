"""The conventions of the public API, and the cost of importing it."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import umifit as uf

PUBLIC_FUNCTIONS = {
    f"{name}.{function}": getattr(getattr(uf, name), function)
    for name in uf.__all__[1:]
    for function in getattr(uf, name).__all__
}
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_functions_follow_the_conventions(name):
    parameters = inspect.signature(PUBLIC_FUNCTIONS[name]).parameters
    assert sum(parameter.kind != parameter.KEYWORD_ONLY for parameter in parameters.values()) <= 3
    assert ">>>" in PUBLIC_FUNCTIONS[name].__doc__
    assert f"`{name}`" in (ROOT / "docs/using.md").read_text(encoding="utf-8")
    if name.startswith("pl.") and name != "pl.diagnostics":
        assert "ax" in parameters


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_every_parameter_of_a_public_function_is_documented(name):
    section = re.search(
        r"^Parameters\n-+\n(.*?)(?=^\w+\n-+$|\Z)", PUBLIC_FUNCTIONS[name].__doc__, re.MULTILINE | re.DOTALL
    )
    entries = re.findall(r"^(\S.*)\n    \S", section[1], re.MULTILINE) if section else []
    documented = [parameter.lstrip("*") for entry in entries for parameter in entry.split(", ")]
    assert sorted(documented) == sorted(inspect.signature(PUBLIC_FUNCTIONS[name]).parameters)


def test_importing_loads_no_heavy_library():
    script = "import anndata, sys; before = set(sys.modules); import umifit; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scanpy", "matplotlib", "dask", "scipy.stats", "scipy.optimize", "scipy.cluster"} & set(loaded)
