"""The Hypothesis settings and the fixtures that all tests share."""

import pytest
from hypothesis import HealthCheck, settings

import umifit as uf
from umifit_testing.support import read_dataset

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def _shared_pbmc700():
    """The pbmc700 data set, loaded once for the session."""
    return uf.datasets.pbmc700()


@pytest.fixture
def pbmc700(_shared_pbmc700):
    """A copy of the pbmc700 data set that a test may modify."""
    return _shared_pbmc700.copy()


@pytest.fixture
def pbmc3k():
    """The pbmc3k data set from the data directory."""
    return read_dataset("pbmc3k")


@pytest.fixture
def tiny_tiles(monkeypatch):
    """Lower the size limits, so that even a small matrix is split into many tiles, chunks and batches."""
    monkeypatch.setattr("umifit._core.counts.backends.TILE_ENTRIES", 150)
    monkeypatch.setattr("umifit._core.counts.backends._READ_ENTRIES", 700)
    monkeypatch.setattr("umifit._core.counts.counts._ENTRIES_PER_TABLE_ELEMENT", 0)
    monkeypatch.setattr("umifit._core.counts.spool._CHUNK_ENTRIES", 1000)
    monkeypatch.setattr("umifit._core.summaries.batches.MAX_TABLE_ROWS", 100)
    monkeypatch.setattr("umifit._core.summaries.keyed_sums._MIN_ROWS_TO_MERGE", 10)


@pytest.fixture
def few_bootstrap_draws(monkeypatch):
    """Reduce the bootstrap of the test for induced mutation to 39 draws."""
    monkeypatch.setattr("umifit._fluctuation.induced_mutation.N_BOOTSTRAP_DRAWS", 39)
