"""Settings that make the sweeps faster."""

import pytest


@pytest.fixture(autouse=True)
def _low_precision(few_bootstrap_draws, monkeypatch):
    """Use fewer bootstrap draws and grid points, since the sweeps compare results only with each other."""
    monkeypatch.setattr("umifit._bursting.confidence_region._N_GRID_POINTS", 8)
