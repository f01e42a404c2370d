import logging
import os

# Results are equal across processes at one thread count, and Ray gives each actor one thread.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

import fedsift  # noqa: F401 (switches telemetry off before Flower is imported)
from fedsift.data.federation import forget
from tests.support.data import write_signals

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr-home"))
    monkeypatch.chdir(tmp_path)
    logging.getLogger("fedsift").setLevel(logging.INFO)
    forget()


@pytest.fixture
def signals(tmp_path):
    return write_signals(tmp_path / "signals")
