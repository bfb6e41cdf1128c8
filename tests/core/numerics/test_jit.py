"""The cache of compiled kernels, in a copy of the package whose sources the test edits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import umifit
from umifit._core.numerics import jit

HELPER_SOURCE = f"""
from {jit.__name__} import {jit.inline_jitable.__name__} as compile_inline

@compile_inline
def get_value():
    return {{value}}
"""
KERNEL_SOURCE = f"""
from {jit.__name__} import kernel
from .example_helper import get_value

@kernel
def call_helper():
    return get_value()
"""


def run_kernel(directory):
    """Return the kernel's result in a new process, and whether that process reported a compilation."""
    script = f"from {jit.__package__}.example_kernel import call_helper; print(call_helper())"
    environment = os.environ | {"PYTHONPATH": str(directory), "NUMBA_CACHE_DIR": str(directory / "cache")}
    process = subprocess.run(
        [sys.executable, "-B", "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    return int(process.stdout), "Compiling" in process.stderr


def test_a_changed_helper_is_recompiled_under_an_existing_cache(tmp_path):
    shutil.copytree(Path(umifit.__file__).parent, tmp_path / "umifit", ignore=shutil.ignore_patterns("__pycache__"))
    package = tmp_path.joinpath(*jit.__package__.split("."))
    (package / "example_kernel.py").write_text(KERNEL_SOURCE)
    (package / "example_helper.py").write_text(HELPER_SOURCE.format(value=1))
    assert run_kernel(tmp_path) == (1, True)
    assert run_kernel(tmp_path) == (1, False)
    (package / "example_helper.py").write_text(HELPER_SOURCE.format(value=2))
    assert run_kernel(tmp_path) == (2, True)
