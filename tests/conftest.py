import gc
import logging
import os
from functools import cache

# Results are equal across processes at one thread count, and Ray gives each actor one thread.
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pytest
from hypothesis import settings

import fedsift  # noqa: F401 (switches telemetry off before Flower is imported)
from fedsift.data.federation import forget
from fedsift.models import alone, bank, probe
from fedsift.privacy import noise
from fedsift.schema import frame
from tests.support.data import write_signals

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# At the usual 700, walking the objects of torch and the like takes 4 % of the tests' time.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr-home"))
    monkeypatch.chdir(tmp_path)
    logging.getLogger("fedsift").setLevel(logging.INFO)
    forget()


@pytest.fixture(autouse=True)
def no_wait_for_the_disk(monkeypatch):
    """Only a power cut could tell. Tests of crashes and full disks still see each call."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """The real sampler has no seed, so a score under its noise would fail now and then."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        noise, "discrete_gaussian", lambda n, sigma: rng.normal(0, sigma, n).round().astype("i8")
    )


@pytest.fixture
def signals(tmp_path):
    return write_signals(tmp_path / "signals")


@pytest.fixture
def two_sites(tmp_path):
    """For tests that repeat a run under many strategies. A run's time is nearly all its sites'."""
    return write_signals(tmp_path / "two-sites", 2)


_narrow_directions = cache(probe._directions.__wrapped__)


@pytest.fixture
def narrow(monkeypatch):
    """Embeddings a quarter as wide, for tests of the protocol, which spend their time on those.

    And the yardstick of training alone picks its model on one fold.
    """
    monkeypatch.setattr(alone, "ENOUGH_HELD_OUT", 1)
    monkeypatch.setattr(bank, "KERNELS", bank.KERNELS // 4)
    monkeypatch.setattr(bank, "IDENTITY", "narrow")
    monkeypatch.setattr(frame, "WIDE_WIDTHS", (128,))
    monkeypatch.setattr(probe, "_directions", _narrow_directions)
    bank.bank_for.cache_clear()
    yield
    bank.bank_for.cache_clear()
