"""Each paper's tables: the task, what is shrunk, and a row for each variant."""

from pathlib import Path
from typing import NamedTuple

import strategies
from fedsift.config.settings import Config
from fedsift.config.study import read_study


class Table(NamedTuple):
    title: str
    task: str
    settings: Config
    rows: dict[str, str]
    """Each row's title, and its strategy as `fedsift compare` takes it."""


class SimplyJoined(strategies.FMCL, strategies.MFedMC):  # type: ignore[misc]
    """FMCL's groups, and MFedMC's choice as it is."""


def _study(name: str) -> Config:
    """A paper's protocol at full size."""
    config = read_study(Path(__file__).parents[1] / "studies" / name).config
    return {key: value for key, value in config.items() if key not in ("data", "out")}


def _named(*entries: str) -> dict[str, str]:
    return {entry: entry for entry in entries}


_SHORT: Config = {"rounds": 20}
_SMALL_PICTURES: Config = _SHORT | {
    "encoder": "benchmarks.papers.networks:small_cnn",
    "image-size": 32,
    "optimizer": "adam",
    "learning-rate": 0.003,
}


def _fmcl_rows(k: int) -> dict[str, str]:
    return {
        "FedAvg": "fedavg",
        "Each site alone": "local",
        "IFCA": f"ifca,ifca.k={k}",
        "PACFL": f"pacfl,pacfl.k={k}",
        "FECFL": f"fecfl,fecfl.k={k}",
        f"FMCL, no overlap, K = {k}": f"fmcl,fmcl.overlap=false,fmcl.k={k}",
        f"FMCL, K = {k}": f"fmcl,fmcl.k={k}",
        "FMCL, automatic K": "fmcl",
    }


FMCL = [
    Table("BUSI", "busi", _study("fmcl-medical") | _SMALL_PICTURES, _fmcl_rows(k=3)),
    Table(
        "Imagenette",
        "imagenette",
        _study("fmcl-imagenette") | _SMALL_PICTURES | {"embedder": "resnet18.a1_in1k"},
        _fmcl_rows(k=5),
    ),
]


def _weights(impact: int, size: int, recency: int) -> str:
    weights = {"impact": impact, "size": size, "recency": recency}
    return "mfedmc" + "".join(f",mfedmc.{key}-weight={value}" for key, value in weights.items())


def _on_uneven_dsa(title: str, rows: dict[str, str], settings: Config | None = None) -> Table:
    return Table(title, "dsa-uneven", _SHORT | (settings or {}), {"MFedMC": "mfedmc"} | rows)


_ONE_ENCODER: Config = {"round-budget-up": "65kB"}
MFEDMC = [
    _on_uneven_dsa(
        "Baselines",
        {
            "FL-FD": "fl-fd",
            "MMFed": "mmfed",
            "FedMultimodal": "fedmultimodal",
            "FLASH": "flash",
            "Harmony": "harmony",
            "MFedMC, linear fusion": "mfedmc,fusion=linear",
        },
    ),
    _on_uneven_dsa(
        "The three weights",
        {
            "Impact only": _weights(1, 0, 0),
            "Size only": _weights(0, 1, 0),
            "Recency only": _weights(0, 0, 1),
            "Random modalities": "mfedmc,mfedmc.modalities=random",
        },
    ),
    _on_uneven_dsa(
        "Gamma and delta",
        {
            "gamma = 3": "mfedmc,mfedmc.gamma=3",
            "delta = 1": "mfedmc,mfedmc.delta=1",
            "Everything chosen": "mfedmc,mfedmc.gamma=5,mfedmc.delta=1",
        },
    ),
    _on_uneven_dsa(
        "Which sites upload",
        {
            "Highest loss": "mfedmc,mfedmc.sites=highest-loss",
            "Random sites": "mfedmc,mfedmc.sites=random",
            "Lowest loss and longest wait": "mfedmc,mfedmc.staleness-weight=0.8",
        },
    ),
    _on_uneven_dsa("Missing modalities", {"MMFed": "mmfed"}, {"missing-modalities": 0.5}),
    _on_uneven_dsa("Limited uplinks", {"MMFed": "mmfed", "FedAvg": "fedavg"}, _ONE_ENCODER),
    Table(
        "UCI-HAR",
        "har",
        _SHORT,
        {
            "MFedMC": "mfedmc",
            "Random modalities": "mfedmc,mfedmc.modalities=random",
            "Random sites": "mfedmc,mfedmc.sites=random",
            "Linear fusion": "mfedmc,fusion=linear",
            "A head for the CNN": "mfedmc,encoder=head",
        },
    ),
]

_JOINED = _named("fmcl", "mfedmc", "fmcl-mfedmc", "fmcl-mfedmc,codec=none") | {
    "simply joined": "benchmarks.papers.protocols:SimplyJoined,encoder=head,fusion=linear"
}
BOTH = [
    Table("DSA, turned legs and 3 labels a class", "dsa-turned-few", _SHORT, _JOINED),
    Table("UCI-HAR", "har", _SHORT, _JOINED),
    Table("PACS", "pacs", _SHORT, _JOINED),
    Table(
        "The demo: 4 of 7 classes at a site",
        "demo",
        _SHORT,
        _named("fmcl-mfedmc", "fmcl-mfedmc,fmcl.overlap=false"),
    ),
]

PAPERS = {"fmcl": FMCL, "mfedmc": MFEDMC, "fmcl-mfedmc": BOTH}
