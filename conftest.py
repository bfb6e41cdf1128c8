"""Settings that tests and doctests share, applied before matplotlib is imported."""

import os

import pytest

os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(autouse=True)
def _close_figures():
    """Close all matplotlib figures after each test."""
    yield
    from matplotlib import pyplot

    pyplot.close("all")
