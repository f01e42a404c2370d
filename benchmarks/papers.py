"""The papers' protocols, shrunk to fit two cores: python -m benchmarks.papers DATA STUDY"""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.tasks import print_table, run
from fedsift.common.words import percent, size
from fedsift.config.settings import Config
from fedsift.config.study import read_study

SHRUNK: dict[str, tuple[str, list[str], Config]] = {
    "fmcl-medical": ("busi", ["fedavg", "fmcl"], {"rounds": 20, "image-size": 32}),
    "fmcl-imagenette": (
        "imagenette",
        ["fedavg", "fmcl"],
        {"rounds": 10, "image-size": 32, "embedder": "facebook/dinov2-small"},
    ),
    "mfedmc": ("uci-har", ["fl-fd", "mfedmc"], {"rounds": 10}),
}


def rows(data: Path, study: str) -> Iterator[list[object]]:
    folder, strategies, smaller = SHRUNK[study]
    config = read_study(Path(__file__).parent / "studies" / study).config | smaller
    for name in strategies:
        summary, history, _ = run(
            f"papers/{study}/{name}", config | {"data": str(data / folder), "strategy": name}
        )
        scores = [summary["accuracy"], max(entry["accuracy"] for entry in history)]
        scores += [summary["macro_f1"], summary["majority_accuracy"]]
        yield [
            folder,
            name,
            *map(percent, scores),
            size(summary["bytes_up"] / len(summary["sites"])),
        ]


if __name__ == "__main__":
    header = ["data", "strategy", "last round", "best round", "macro-F1", "majority", "up per site"]
    print_table(header, rows(Path(sys.argv[1]), sys.argv[2]))
