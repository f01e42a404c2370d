"""The federations that are attacked."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.rebuild import windows
from benchmarks.rebuild.listening import Listener
from benchmarks.rebuild.solving import Nearness
from benchmarks.rebuild.tables import Attack, Sitting
from fedsift import protocol
from fedsift.common.records import Array
from fedsift.config.settings import Config
from fedsift.schema import frame


def made_up(rows: int, seed: int) -> pd.DataFrame:
    """Five correlated measurements, three flags and an outcome. All are training rows."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, 5)) + 0.7 * rng.normal(size=(rows, 1))
    flags = rng.random((rows, 3)) < [0.5, 0.3, 0.1]
    table = pd.DataFrame(np.c_[50 + 10 * values, flags].round(2), columns=[*"abcdefgh"])
    is_ill = rng.random(rows) < expit(values[:, 0] + flags[:, 1] - 0.3)
    return table.assign(label=is_ill.astype(int), split="train")


def with_others(victim: pd.DataFrame, folder: Path) -> dict[str, Path]:
    """The victim's site, and three that are large enough for the additive model."""
    tables = [victim, *(made_up(400, 1000 + index) for index in range(3))]
    return {f"s{index}": saved(table, folder / f"s{index}") for index, table in enumerate(tables)}


def saved(table: pd.DataFrame, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    table.to_csv(folder / "samples.csv", index=False)
    return folder


def in_a_run(sites: dict[str, Path], folder: Path, config: Config) -> Attack:
    listener = Listener(sites, folder, config)
    listener.run_together()
    return Attack([Sitting(listener.heard, listener.site())])


def over_visits(table: pd.DataFrame, sizes: range, folder: Path, config: Config) -> Attack:
    """The victim visits with ever more of the table's rows."""
    sites = with_others(table[: sizes[0]], folder / "data")
    listener = Listener(sites, folder, config)
    for name in [*sites][1:] * 2:
        listener.visit(name)

    def sittings() -> Iterator[Sitting]:
        for size in sizes:
            saved(table[:size], sites[listener.victim])
            listener.heard = []
            listener.visit(listener.victim)
            yield Sitting(listener.heard, listener.site())

    return Attack([*sittings()])


def of_windows(
    signals: Array, labels: Array, folder: Path, config: Config, steps: int = 300
) -> tuple[Nearness, Nearness]:
    """A site with only these windows, whose labels count from zero."""
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "site.npz", x=signals, label=labels, split=["train"] * len(labels))
    listener = Listener({"site": folder / "site.npz"}, folder, config | {"rounds": 0})
    listener.run_together()
    request, reply = listener.heard[-1]
    assert isinstance(request, protocol.Sign) and isinstance(reply, protocol.Signatures)
    standardised = frame.standardise(signals, request.schema_.moments["x"])
    return windows.attack(standardised, labels, reply.contributions["x"], steps=steps)
