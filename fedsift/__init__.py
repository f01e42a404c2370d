"""Federated learning on Flower, for sites whose data differ and whose links are slow.

Each function imports what it needs when it is called, so opening a model loads no strategy.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsift.errors import RunError, UserError

if TYPE_CHECKING:
    from fedsift.api.results import ComparisonResult, RunResult
    from fedsift.api.site import Site
    from fedsift.inference.predictor import Predictor

__all__ = ["RunError", "Site", "UserError", "compare", "load", "run"]

# Libraries read these when they are imported, and every process that we start inherits them.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_PathLike = str | os.PathLike[str]
_Data = _PathLike | Mapping[str, Any]
USUAL_COMPARISON = ("sift", "fmcl", "mfedmc", "fedavg", "local")


def __getattr__(name: str) -> Any:
    if name != "Site":
        raise AttributeError(f"module 'fedsift' has no attribute '{name}'")
    from fedsift.api.site import Site

    return Site


def load(path: _PathLike) -> "Predictor":
    """Open a model's folder."""
    from fedsift.inference.predictor import Predictor

    return Predictor(path)


def run(
    data: _Data | None = None, *, study: _PathLike | None = None, **settings: Any
) -> "RunResult":
    """Simulate a federation in this process, as `fedsift run` does. With no data, the demo.

    `data` is a path, or a dict with a data frame or a dict of arrays for each site.

    A keyword is any setting, with underscores for hyphens. `strategy` may be a class, and a
    strategy's options are a dict under its name: `strategy="fedprox", fedprox={"mu": 1}`.
    """
    from fedsift.api import runs, studies

    with studies.data_setting(data) as source:
        overrides = source | studies.config_from(settings)
        return runs.run(Path(study) if study else None, overrides)


def compare(
    data: _Data | None = None,
    strategies: Sequence[str | type] = USUAL_COMPARISON,
    *,
    seeds: int = 3,
    link_speed: float = 1.0,
    study: _PathLike | None = None,
    **settings: Any,
) -> "ComparisonResult":
    """Run each strategy with each of `seeds` seeds on identical splits, as `fedsift compare` does.

    A strategy is a class, a name, or a name with settings of its own: "fedavg,codec=int4".
    """
    from fedsift.api import runs, studies

    if isinstance(strategies, str | type):
        strategies = [strategies]
    entries = {}
    for strategy in strategies:
        if isinstance(strategy, str):
            entries[strategy] = runs.entry_of(strategy)
        else:
            name = getattr(strategy, "name", getattr(strategy, "__name__", repr(strategy)))
            entries[name] = studies.config_from({"strategy": strategy})
    with studies.data_setting(data) as source:
        overrides = source | studies.config_from(settings)
        return runs.compare(Path(study) if study else None, overrides, entries, seeds, link_speed)
