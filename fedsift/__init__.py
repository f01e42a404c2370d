"""Federated learning on Flower, for sites whose data differ and whose links are slow."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedsift.predictor import Predictor

__all__ = ["load"]

# Flower reads these when it is imported, and every process that we start inherits them.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def load(path: str | os.PathLike[str]) -> "Predictor":
    """Open a site's model folder."""
    from fedsift.predictor import Predictor

    return Predictor(path)
